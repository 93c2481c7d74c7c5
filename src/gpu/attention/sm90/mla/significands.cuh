// The MLA kernel's slow path for a cache with four scales a key, where some are not powers of two.
#pragma once

#include "gpu/attention/sm90/mla/plan.h"
#include "gpu/attention/sm90/softmax.cuh"

namespace turnout::gpu::sm90::mla {

inline constexpr int keys = tile.keys;
inline constexpr int steps = keys / 16;
using Scores = float[keys / 2];

/// The significands of a tile's scales. The producer applies only each scale's power of two, which is exact
/// in bf16; rounding the rest into the keys errs by 1.6e-2 at scores of deviation 15. Scores accumulate by
/// Horner's rule, in the units of one group after another, and probabilities take the same steps backwards.
class Significands {
 public:
  static constexpr int groups = GroupedRow::latent / GroupedRow::group;

  /// The bf16 of a scale's power of two, twice.
  static __device__ uint32_t powers_of(uint32_t scale) { return byte_perm(scale & ~mantissa, 0, 0x3232); }

  /// Each producer warp has 16 keys. It parks the scales of each eight here, a key's from four lanes, and
  /// calls `finish` once it has registers to spare. Returns whether any is not a power of two.
  __device__ __forceinline__ bool park(int half, uint4 scales) {
    reinterpret_cast<uint4*>(ratios_)[threadIdx.x / warp_size * 16 + 8 * half + lane_index() / 4] = scales;
    return ((scales.x | scales.y | scales.z | scales.w) & mantissa) != 0;
  }

  __device__ __forceinline__ void finish(bool non_power_of_two) {
    const auto thread = static_cast<uint32_t>(reread_thread_index());
    const bool any = any_in_wave(non_power_of_two);
    float pair[2] = {1, 1};
    __syncwarp();
    if (__builtin_expect(any, 0)) {
      const uint32_t group = thread / 8 % groups;
      const uint32_t key = thread / warp_size * 16 + thread % 2 * 8 + (thread & 6);
      const uint32_t* scales = reinterpret_cast<const uint32_t*>(ratios_) + key * groups + group;
#pragma unroll
      for (int i = 0; i < 2; ++i, scales += groups)
        pair[i] =
            significand_of(scales[0]) * (group + 1 < groups ? fast_reciprocal(significand_of(scales[1])) : 1);
      __syncwarp();
    }
    reinterpret_cast<float2*>(ratios_)[thread] = {pair[0], pair[1]};
    if (thread % warp_size == 0) any_[thread / warp_size] = any;
  }

  [[nodiscard]] __device__ bool any() const {
    return any_in_wave(*reinterpret_cast<const uint32_t*>(any_) != 0);
  }

  [[nodiscard]] __device__ float4 of(int group, int step) const {
    return ratios_[step][group][lane_index() % 4];
  }

  /// Multiplies this thread's eight scores or probabilities of 16 keys.
  static __device__ __forceinline__ void apply(float4 by, Scores& scores, int step) {
    const float four[4] = {by.x, by.y, by.z, by.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[8 * step + i] *= four[i / 4 * 2 + i % 2];
  }

 private:
  static constexpr uint32_t mantissa = (1U << 23) - 1;

  static __device__ float significand_of(uint32_t scale) {
    return float_from_bits((scale & mantissa) | bits_of(1.0F));
  }

  /// A key's significand of a group over that of the next, or the last group's alone. A thread has four keys
  /// of each 16.
  float4 ratios_[steps][groups][4];
  alignas(4) bool any_[steps];
};

}  // namespace turnout::gpu::sm90::mla
