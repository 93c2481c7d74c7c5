// The wide MLA kernel's slow path for a cache with four scales a key, where some are no power of two.
#pragma once

#include "gpu/sm90/attention/softmax.cuh"

namespace turnout::gpu::sm90::mla {

inline constexpr int keys = tile.keys;
inline constexpr int steps = keys / 16;
using Scores = float[keys / 2];

/// What is left of a tile's scales without their powers of two. Scores are summed by Horner's rule, in the
/// units of one group after another, and weights take the same steps backwards.
struct Remainders {
  static constexpr int groups = GroupedRow::latent / GroupedRow::group;
  static constexpr uint32_t mantissa = (1U << 23) - 1;

  /// A key's remainder of a group over that of the next, or of the last group alone. A thread has four keys
  /// of each 16.
  float4 ratios[groups][steps][4];
  /// For each eight keys, whether any remainder is not 1.
  alignas(8) bool odd[keys / 8];

  /// The bf16 of a scale's power of two, twice.
  static __device__ uint32_t powers_of(uint32_t scale) { return pick_bytes(scale & ~mantissa, 0, 0x3232); }

  /// For a warp with eight keys, each with its `scales` in four lanes.
  __device__ __forceinline__ void set(int key, uint4 scales) {
    const bool any = __any_sync(whole_warp, ((scales.x | scales.y | scales.z | scales.w) & mantissa) != 0);
    const int group = lane_index() % groups;
    float ratio = 1;
    if (__builtin_expect(any, 0)) {
      const uint32_t scale =
          group < 2 ? (group == 0 ? scales.x : scales.y) : (group == 2 ? scales.z : scales.w);
      const float own = float_from_bits((scale & mantissa) | bits_of(1.0F));
      const float next = __shfl_down_sync(whole_warp, own, 1);
      ratio = group == groups - 1 ? own : own * fast_reciprocal(next);
    }
    reinterpret_cast<float*>(&ratios[group][key / 16][key % 8 / 2])[key % 16 / 8 * 2 + key % 2] = ratio;
    if (lane_index() == 0) odd[key / 8] = any;
  }

  [[nodiscard]] __device__ bool any() const {
    return any_in_wave(*reinterpret_cast<const uint64_t*>(odd) != 0);
  }

  [[nodiscard]] __device__ float4 of(int group, int step) const {
    return ratios[group][step][lane_index() % 4];
  }

  /// Multiplies this thread's eight scores or weights of 16 keys.
  static __device__ __forceinline__ void apply(float4 by, Scores& scores, int step) {
    const float four[4] = {by.x, by.y, by.z, by.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[8 * step + i] *= four[i / 4 * 2 + i % 2];
  }
};

}  // namespace turnout::gpu::sm90::mla
