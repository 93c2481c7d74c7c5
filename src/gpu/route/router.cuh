// One warp routes one token.
#pragma once

#include "gpu/dequant/pairs.cuh"
#include "gpu/route/ranking.cuh"

namespace turnout::gpu {

struct Choice {
  int id;
  float gate;
};

namespace routing {

/// As exact as a division, but with no branch, so that a lane's experts overlap.
__device__ inline float sigmoid(float logit) {
  const float divisor = min_nan(1 + expf(-logit), 0x1p126F);
  const float guess = fast_reciprocal(divisor);
  return fmaf(fmaf(-divisor, guess, 1), guess, guess);
}

/// Loads a row's values for this lane's experts, the first `count` of which exist. The others' bits are left
/// as they are.
template <class Bits, int PerLane>
__device__ inline void load_own(const Array2d& array, int64_t row, int count, uint32_t (&bits)[PerLane]) {
  const Bits* from = static_cast<const Bits*>(array.data) + array.index(row, own_lane() * PerLane);
#pragma unroll
  for (int i = 0; i < PerLane; ++i, from += array.column_stride) {
    if (i < count) bits[i] = *from;
  }
}

/// Loads are issued together, before any is converted.
template <int PerLane>
__device__ inline void load_logits(const Array2d& array, int64_t token, int count, float (&logits)[PerLane]) {
  uint32_t bits[PerLane] = {};
  const auto convert = [&](DType dtype) TURNOUT_INLINE {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) logits[i] = float_of(bits[i], dtype);
  };
  if (array.dtype == DType::fp32) {
    load_own<uint32_t>(array, token, count, bits);
    return convert(DType::fp32);
  }
  load_own<uint16_t>(array, token, count, bits);
  if (array.dtype == DType::bf16) return convert(DType::bf16);
  convert(DType::fp16);
}

}  // namespace routing

/// Lane j < top_k returns the token's j-th choice. `PerLane` * 32 covers the experts.
template <int PerLane>
__device__ __forceinline__ Choice route_token(const Router& router, int64_t token) {
  const int lane = routing::own_lane();
  const int count = router.experts - lane * PerLane;
  // Used last, so that the logits' loads need not wait for this one.
  const bool is_padding = router.is_padding(token);
  uint32_t biases[PerLane] = {};
  if (!router.ranks_by_logit()) routing::load_own<uint32_t>(router.bias, 0, count, biases);
  float logits[PerLane];
  routing::load_logits(router.logits, token, count, logits);

  float largest = -INFINITY;
  float exp_sum = 1;
  if (router.score == Score::softmax) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) largest = i < count ? fmaxf(largest, logits[i]) : largest;
    largest = routing::key_value(warp_max(rank_key(largest)));
    if (const bool sum_cancels = router.normalize && router.epsilon == 0 && router.ranks_by_logit();
        !sum_cancels) {
      exp_sum = 0;
#pragma unroll
      for (int i = 0; i < PerLane; ++i) exp_sum += expf(i < count ? logits[i] - largest : -INFINITY);
      exp_sum = warp_sum(exp_sum);
    }
  }

  uint32_t keys[PerLane];
  const auto rank_by = [&](auto value_of) TURNOUT_INLINE {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const uint32_t key = rank_key(value_of(logits[i], float_from_bits(biases[i])));
      keys[i] = i < count ? key : 0;
    }
  };
  if (router.ranks_by_logit()) {
    rank_by([](float logit, float /*bias*/) { return logit; });
  } else if (__builtin_expect(router.score == Score::sigmoid, 1)) {
    rank_by([](float logit, float bias) { return routing::sigmoid(logit) + bias; });
  } else {
    rank_by([&](float logit, float bias) { return router.score_of(logit, largest, exp_sum) + bias; });
  }
  if (router.top_groups < router.groups) routing::mask_groups(router, keys);
  const int id = routing::choose(keys, router.top_k);

  float logit = 0;
#pragma unroll
  for (int i = 0; i < PerLane; ++i) {
    const float candidate = shuffle(logits[i], id / PerLane);
    if (i == id % PerLane) logit = candidate;
  }
  const float score = lane < router.top_k ? router.score_of(logit, largest, exp_sum) : 0.0F;
  const float sum = warp_sum(score);
  if (is_padding) return {-1, 0};
  if (__builtin_expect(!router.may_underflow(sum), 1)) return {id, router.gate_of(score, sum)};
  if (lane >= router.top_k) logit = -INFINITY;
  const float top = max_over_lanes<1, warp_size>(logit);
  const float ratio = router.ratio_to_top(logit, top);
  return {id, router.gate_of_ratio(ratio, warp_sum(ratio), top, largest, exp_sum)};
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
