// One warp finds the best of a token's experts by their `rank_key`s. Lane l holds those of the `PerLane`
// experts from l * `PerLane` on. A warp on its own takes some five cycles an instruction, so every
// instruction counts.
#pragma once

#include "base/calls/route.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu::routing {

/// `lane_index`. AMD's compiler would hoist all that depends on it out of a loop over tokens, and spill.
__device__ inline int own_lane() { return no_hoist(lane_index()); }

/// The inverse of `rank_key`.
__device__ inline float key_value(uint32_t key) {
  return float_from_bits(key >= 0x80000000U ? key & 0x7FFFFFFFU : 0 - key);
}

struct Best {
  uint32_t key;
  int expert;
};

/// The largest key among the experts that the filter accepts; the lower expert in a tie.
template <int PerLane, class Filter>
__device__ inline Best best_of(const uint32_t (&keys)[PerLane], Filter accepts) {
  uint32_t key = 0;
  int expert = 0;
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int candidate = own_lane() * PerLane + i;
    if (keys[i] > key && accepts(candidate)) {
      key = keys[i];
      expert = candidate;
    }
  }
  const uint32_t best = warp_max(key);
  return {best, static_cast<int>(warp_min(key == best ? expert : max_experts))};
}

/// Zeroes the keys of the experts outside the best groups.
template <int PerLane>
__device__ inline void mask_any_groups(const Router& router, uint32_t (&keys)[PerLane]) {
  const int size = router.experts / router.groups;
  const auto within = [size](int first, int expert) { return expert >= first && expert < first + size; };
  uint32_t group_keys[PerLane] = {};
  const auto set_group = [&](int first, uint32_t key) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      if (within(first, own_lane() * PerLane + i)) group_keys[i] = key;
    }
  };
  for (int first = 0; first < router.experts; first += size) {
    const Best best = best_of(keys, [&](int expert) { return within(first, expert); });
    uint32_t key = best.key;
    if (!router.ranks_by_logit() && size > 1) {
      const Best second =
          best_of(keys, [&](int expert) { return within(first, expert) && expert != best.expert; });
      key = rank_key(key_value(best.key) + key_value(second.key));
    }
    set_group(first, key);
  }
  // The lowest expert with the best group key is its group's first. A chosen group's key becomes 0.
  for (int place = 0; place < router.top_groups; ++place) {
    set_group(best_of(group_keys, [](int) { return true; }).expert, 0);
  }
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    if (group_keys[i] != 0) keys[i] = 0;
  }
}

/// The same where the groups fill the warp and each is some whole lanes, as DeepSeek's are.
template <int PerLane>
__device__ inline void mask_groups_of_lanes(const Router& router, uint32_t (&keys)[PerLane]) {
  uint32_t best = 0;
  uint32_t second = 0;
  const auto join = [&](uint32_t other_best, uint32_t other_second) {
    second = max(max(second, other_second), min(best, other_best));
    best = max(best, other_best);
  };
#pragma unroll
  for (const uint32_t key : keys) join(key, 0);
  int lanes = 1;
#pragma unroll 1
  for (; lanes * router.groups < warp_size; lanes *= 2)
    join(shuffle_xor(best, lanes), shuffle_xor(second, lanes));
  const uint32_t own_key = router.ranks_by_logit() ? best : rank_key(key_value(best) + key_value(second));
  // A group's lanes share the counting of the groups that are ahead of it.
  int ahead = 0;
  const int own_first = own_lane() & -lanes;
#pragma unroll 1
  for (int group = own_lane() - own_first, left = router.groups; left > 0; group += lanes, left -= lanes) {
    const uint32_t key = shuffle(own_key, group * lanes);
    ahead += group < router.groups && key > own_key - (group * lanes < own_first ? 1 : 0) ? 1 : 0;
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) ahead += shuffle_xor(ahead, distance);
#pragma unroll
  for (uint32_t& key : keys) key = ahead < router.top_groups ? key : 0;
}

template <int PerLane>
__device__ inline void mask_groups(const Router& router, uint32_t (&keys)[PerLane]) {
  if (router.experts == PerLane * warp_size && router.groups <= warp_size)
    return mask_groups_of_lanes(router, keys);
  mask_any_groups(router, keys);
}

/// Lane j < `top_k` gets the j-th best expert, and the others some number below `PerLane` * 32.
template <int PerLane>
__device__ inline int choose_one_by_one(uint32_t (&keys)[PerLane], int top_k) {
  int id = 0;
#pragma unroll 1
  for (int place = 0; place < top_k; ++place) {
    const int expert = best_of(keys, [](int) { return true; }).expert;
    if (own_lane() == place) id = expert;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      if (own_lane() * PerLane + i == expert) keys[i] = 0;
    }
  }
  return id;
}

/// The same in fewer instructions. An expert's number replaces the low bits of its key, so that one
/// reduction finds both, and chosen keys need no masking: subtracting the last choice wraps them round to the
/// largest values. Where the lost bits could matter, it chooses again.
template <int PerLane>
__device__ inline int choose(uint32_t (&keys)[PerLane], int top_k) {
  constexpr uint32_t id_bits = PerLane * warp_size - 1;
  uint32_t ranks[PerLane];
#pragma unroll
  for (int i = 0; i < PerLane; ++i) ranks[i] = select_bits(id_bits, own_lane() * PerLane + i, ~keys[i]);
  uint32_t own = 0;
  uint32_t last = ~0U;
  uint32_t min_difference = ~0U;
#pragma unroll 1
  for (int place = 0; place <= top_k; ++place) {
    uint32_t gaps[2] = {~0U, ~0U};
#pragma unroll
    for (int i = 0; i < PerLane; ++i) gaps[i % 2] = min(gaps[i % 2], ranks[i] + ~last);
    const uint32_t next = last + 1 + warp_min(min(gaps[0], gaps[1]));
    min_difference = min(min_difference, next ^ last);
    if (own_lane() == place) own = next;
    last = next;
  }
  if (__builtin_expect(min_difference <= id_bits, 0)) {
    // Logits of 16 bits often tie, but lose no bits.
    uint32_t all = 0;
#pragma unroll
    for (const uint32_t key : keys) all |= key;
    if (ballot((all & id_bits) != 0) != 0) return choose_one_by_one(keys, top_k);
  }
  return static_cast<int>(own & id_bits);
}

}  // namespace turnout::gpu::routing
