// The host side of the trailing combine, which runs beside down on the SMs that the GEMMs' blocks leave.
#pragma once

#include <algorithm>
#include <cmath>

#include "gpu/moe/sm90/prefill/plan.h"

namespace turnout::gpu::sm90::prefill {

/// It gains where down leaves memory idle. On an H100 that is 1 to 4% of a call within these bounds, and
/// beyond them it loses up to 2%.
inline bool combine_trails(const MoeProblem& problem) {
  constexpr int64_t min_output_bytes = 32 << 20;
  const ExpertsData& experts = *problem.experts;
  if (int64_t{2} * problem.slots() * experts.hidden < min_output_bytes) return false;
  const int slots_per_expert = problem.slots() / experts.map.global_count;
  if (traits_of(experts.down.format).bits == 4) return slots_per_expert >= 64;
  return slots_per_expert >= 384 && experts.intermediate >= 512;
}

/// When the first blocks of the GEMMs, or their first clusters, leave their SMs to the combine.
struct Handover {
  static constexpr int max_sms = 32;

  int leaving = 0;
  /// The share of down's work tiles that have been taken by then.
  float at[max_sms] = {};

  /// Under even routing, a share u of down finishes u^top_k of the tokens. SMs leave as that rate calls for
  /// them.
  static Handover of(const MoeProblem& problem, const DeviceFacts& device, int cluster) {
    // An SM's picoseconds for one channel of one slot.
    constexpr double combine_time = 26;
    const double down_time = 45 + 0.36 * problem.experts->intermediate;
    const double sms_at_end = device.multiprocessors * problem.top_k * combine_time / down_time;
    const double sms = std::min<double>(sms_at_end, std::min(max_sms, device.multiprocessors / 4));
    Handover handover{static_cast<int>(std::lround(sms / cluster))};
    for (int i = 0; i < handover.leaving; ++i) {
      handover.at[i] = static_cast<float>(
          std::pow((i + 0.5) * cluster / sms_at_end, 1.0 / std::max(problem.top_k - 1, 1)));
    }
    return handover;
  }
};

/// A token whose slots all lie in the first `slot_tiles`.
struct CombineTask {
  int32_t token;
  int32_t slot_tiles;
};

/// In `Region::merge_tasks`.
struct TrailingCombineRegion {
  /// [tokens], roughly by rising `slot_tiles`.
  CombineTask* tasks;
  /// [the GEMMs' blocks]: each has finished all of its work tiles of down below this one.
  int32_t* watermarks;

  static void lay_out(const MoeProblem& problem, const DeviceFacts& device, WorkspaceLayout& layout) {
    layout.add<int32_t>(Region::merge_tasks, int64_t{2} * problem.tokens + device.multiprocessors);
  }

  static TrailingCombineRegion of(const MoeCall& call) {
    return {call.region<CombineTask>(Region::merge_tasks),
            call.region<int32_t>(Region::merge_tasks) + int64_t{2} * call.problem.tokens};
  }
};

/// Takes `launch_combine`'s place, and gives the same bits. Each slot tile makes `work_tiles` of down's.
void launch_trailing_combine(const MoeCall& call, int work_tiles);

}  // namespace turnout::gpu::sm90::prefill
