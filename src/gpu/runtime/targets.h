// Which cards a build has code for.
#pragma once

#include <sstream>
#include <string>

#include "base/device_facts.h"

namespace turnout::gpu {

struct Card {
  /// As the compilers name it: sm_86, gfx942.
  std::string architecture;
  DeviceFacts facts;
};

inline Card nvidia_card(int compute_capability, int multiprocessors, int shared_bytes) {
  return {"sm_" + std::to_string(compute_capability),
          {true, compute_capability, multiprocessors, shared_bytes}};
}

/// HIP's `name` lists features too, as in gfx942:sramecc+:xnack-.
inline Card amd_card(const std::string& name, int multiprocessors, int shared_bytes) {
  const std::string architecture = name.substr(0, name.find(':'));
  const int number = architecture == "gfx942" ? 942 : architecture == "gfx950" ? 950 : 0;
  return {architecture, {true, number, multiprocessors, shared_bytes, true}};
}

/// NVIDIA's code also runs on the later cards of its generation.
inline bool runs(const Card& card, const std::string& target) {
  if (card.facts.is_amd || !target.starts_with("sm_")) return card.architecture == target;
  const int built = std::stoi(target.substr(3));
  return card.facts.compute_capability >= built && card.facts.compute_capability / 10 == built / 10;
}

/// Why a build for the targets in `built`, with spaces between, cannot use this card. Empty if it can.
inline std::string missing_code(const Card& card, const std::string& built) {
  std::string names;
  std::istringstream words(built);
  for (std::string target; words >> target;) {
    if (runs(card, target)) return "";
    names += (names.empty() ? "" : ", ") + target;
  }
  std::string text = "which is " + card.architecture +
                     "; expected the CPU, or a card that this build has code for: " + names + '.';
  for (const char* target : {"sm_89", "sm_80", "sm_90a", "sm_100", "sm_120", "gfx942", "gfx950"}) {
    if (runs(card, target)) return text + " Build Turnout again with TURNOUT_TARGETS=" + target + '.';
  }
  return text + " Turnout has no kernels for this one.";
}

}  // namespace turnout::gpu
