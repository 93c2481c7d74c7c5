// For caches whose keys have scales of their own, which the decode kernel applies to the probabilities.
#pragma once

#include "gpu/attention/sm90/softmax.cuh"

namespace turnout::gpu::sm90::decode_attention {

/// Keeps probabilities within fp16's range after their keys' scales, which may be any float, have multiplied
/// them. Each row's are counted in a unit that changes as lazily as the running max.
class ProbUnits {
 public:
  /// Takes the softmax's factors, and returns those for the accumulators.
  template <int Count>
  __device__ __forceinline__ RowFactors adjust(float (&probs)[Count], RowFactors factors) {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) largest[half_of(i)] = fmaxf(largest[half_of(i)], fabsf(probs[i]));
    const auto fits = [&](int half) {
      return factors.of[half] == 1 && largest[half] * gains_[half] <= max_prob;
    };
    if (!__all_sync(full_mask, fits(0) && fits(1))) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float old = unit(half) * factors.of[half];
        gains_[half] = fast_reciprocal(fmaxf(fmaxf(old, min_unit), max_over_lanes<1, 4>(largest[half])));
        factors.of[half] = old * gains_[half];
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) probs[i] *= gains_[half_of(i)];
    return factors;
  }

  [[nodiscard]] __device__ float unit(int half) const { return fast_reciprocal(gains_[half]); }

 private:
  static constexpr float max_prob = 0x1p14F;
  static constexpr float min_unit = 0x1p-120F;

  float gains_[2] = {1 / min_unit, 1 / min_unit};
};

}  // namespace turnout::gpu::sm90::decode_attention
