// One warp routes one token. Lane l holds the keys of experts l, l + 32, and so on.
#pragma once

#include "common/routing.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

struct Choice {
  int id;
  float gate;
};

namespace routing {

/// `lane_index`. AMD's compiler would keep all that follows from it across a loop over tokens, and spill.
__device__ inline int own_lane() { return unhoisted(lane_index()); }

/// The inverse of `rank_key`.
__device__ inline float key_value(uint32_t key) {
  return float_from_bits(key >= 0x80000000U ? key & 0x7FFFFFFFU : ~key);
}

/// As exact as a division, but with no branch, so that a lane's experts overlap.
__device__ inline float sigmoid(float logit) {
  const float divisor = at_most(1 + expf(-logit), 0x1p126F);
  const float guess = fast_reciprocal(divisor);
  return fmaf(fmaf(-divisor, guess, 1), guess, guess);
}

struct Best {
  uint32_t key;
  int expert;
};

/// The largest key among the experts that `counts` accepts; the lower expert in a tie.
template <int PerLane, class Filter>
__device__ inline Best best_of(const uint32_t (&keys)[PerLane], Filter counts) {
  uint32_t key = 0;
  int expert = 0;
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const int candidate = i * warp_size + own_lane();
    if (keys[i] > key && counts(candidate)) {
      key = keys[i];
      expert = candidate;
    }
  }
  const uint32_t best = warp_max(key);
  return {best, static_cast<int>(warp_min(key == best ? expert : max_experts))};
}

/// Zeroes the keys of the experts outside the best groups.
template <int PerLane>
__device__ inline void close_groups(const Router& router, uint32_t (&keys)[PerLane]) {
  const int size = router.experts / router.groups;
  const auto within = [size](int first, int expert) { return expert >= first && expert < first + size; };
  uint32_t group_keys[PerLane] = {};
  const auto set_group = [&](int first, uint32_t key) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      if (within(first, i * warp_size + own_lane())) group_keys[i] = key;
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

/// The same for DeepSeek's groups of 32, each of which is one key of every lane.
template <int PerLane>
__device__ inline void close_warp_wide_groups(const Router& router, uint32_t (&keys)[PerLane]) {
  uint32_t group_keys[PerLane];
  uint32_t own_key = 0;
#pragma unroll
  for (int group = 0; group < PerLane; ++group) {
    const uint32_t best = warp_max(keys[group]);
    const bool tied = __popc(ballot(keys[group] == best)) > 1;
    const uint32_t second = warp_max(keys[group] == best && !tied ? 0 : keys[group]);
    const uint32_t key = router.ranks_by_logit() ? best : rank_key(key_value(best) + key_value(second));
    group_keys[group] = group < router.groups ? key : 0;
    if (own_lane() == group) own_key = group_keys[group];
  }
  int ahead = 0;
#pragma unroll
  for (int group = 0; group < PerLane; ++group) {
    ahead += group_keys[group] > own_key || (group_keys[group] == own_key && group < own_lane()) ? 1 : 0;
  }
  const uint32_t open = ballot(ahead < router.top_groups);
#pragma unroll
  for (int group = 0; group < PerLane; ++group) {
    if ((open >> group & 1U) == 0) keys[group] = 0;
  }
}

/// Loads are issued together, before any is converted.
template <int PerLane>
__device__ inline void load_logits(const Router& router, int64_t token, float (&logits)[PerLane]) {
  const auto load = [&](const auto* data, auto convert) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      logits[i] =
          convert(data[router.logits.index(token, min(i * warp_size + own_lane(), router.experts - 1))]);
    }
  };
  const void* data = router.logits.data;
  if (router.logits.dtype == DType::fp32) {
    load(static_cast<const float*>(data), [](float value) { return value; });
  } else if (router.logits.dtype == DType::bf16) {
    load(static_cast<const uint16_t*>(data), [](uint16_t code) { return bf16_value(code); });
  } else {
    load(static_cast<const uint16_t*>(data), [](uint16_t code) { return fp16_value(code); });
  }
}

}  // namespace routing

/// Lane j < top_k returns the token's j-th choice. `PerLane` * 32 covers the experts.
template <int PerLane>
__device__ __forceinline__ Choice route_token(const Router& router, int64_t token) {
  const int lane = routing::own_lane();
  const auto exists = [&](int i) { return i * warp_size + lane < router.experts; };
  float logits[PerLane];
  routing::load_logits(router, token, logits);
  float steers[PerLane] = {};
  if (!router.ranks_by_logit()) {
    const auto* bias = static_cast<const float*>(router.bias.data);
#pragma unroll
    for (int i = 0; i < PerLane; ++i)
      steers[i] = bias[router.bias.index(0, min(i * warp_size + lane, router.experts - 1))];
  }
  uint32_t keys[PerLane];
  uint32_t top_key = 0;
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    keys[i] = exists(i) ? rank_key(logits[i]) : 0;
    top_key = max(top_key, keys[i]);
  }
  const float largest = routing::key_value(warp_max(top_key));

  float exp_sum = 1;
  const bool sum_cancels = router.normalize && router.epsilon == 0 && router.ranks_by_logit();
  if (router.score == Score::softmax && !sum_cancels) {
    exp_sum = 0;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) exp_sum += exists(i) ? expf(logits[i] - largest) : 0.0F;
    exp_sum = warp_sum(exp_sum);
  }
  const auto rank_by = [&](auto score_of) TURNOUT_INLINE {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keys[i] = exists(i) ? rank_key(score_of(logits[i]) + steers[i]) : 0;
  };
  if (!router.ranks_by_logit() && router.score == Score::sigmoid) {
    rank_by(routing::sigmoid);
  } else if (!router.ranks_by_logit()) {
    rank_by([&](float logit) { return router.score_of(logit, largest, exp_sum); });
  }

  if (router.top_groups < router.groups) {
    if (router.experts == router.groups * warp_size) {
      routing::close_warp_wide_groups(router, keys);
    } else {
      routing::close_groups(router, keys);
    }
  }

  int id = 0;
  for (int place = 0; place < router.top_k; ++place) {
    const int expert = routing::best_of(keys, [](int) { return true; }).expert;
    if (lane == place) id = expert;
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      if (i * warp_size + lane == expert) keys[i] = 0;
    }
  }

  float logit = 0;
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const float candidate = shuffle(logits[i], id % warp_size);
    if (i == id / warp_size) logit = candidate;
  }
  const float score = lane < router.top_k ? router.score_of(logit, largest, exp_sum) : 0.0F;
  return {id, router.gate_of(score, warp_sum(score))};
}

/// Calls `body` with the smallest `PerLane` that covers `experts`, as an integral constant.
template <class Body>
void with_keys_per_lane(int experts, Body body) {
  if (experts <= 4 * warp_size) return body(std::integral_constant<int, 4>{});
  if (experts <= 8 * warp_size) return body(std::integral_constant<int, 8>{});
  if (experts <= 16 * warp_size) return body(std::integral_constant<int, 16>{});
  body(std::integral_constant<int, max_experts / warp_size>{});
}

}  // namespace turnout::gpu
