// The scheduler warp brings a slot-major work tile's weight scales to shared memory, as floats. The consumers
// have no time to load and convert them between their wgmmas.
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill::slot_major {

/// Fills one of `SharedStorage::weight_scales`. `meanwhile` runs once, while the first loads are in flight.
template <class Meanwhile>
__device__ __forceinline__ void load_weight_scales(const Gemm& gemm, const WorkTileInfo& info, float* to,
                                                   Meanwhile meanwhile) {
  constexpr int in_flight = 4;
  static_assert(2 * max_slot_major_stages % (in_flight * warp_size) == 0, "whole rounds are stored");
  const BlockScales& scales = gemm.block_scales;
  const int count = 2 * (info.end_tile - info.first_tile) * gemm.k_iters;
#pragma unroll 1
  for (int first = 0; first < count; first += in_flight * warp_size) {
    uint32_t bits[in_flight];
    scales.reader.load(bits, [&](int i) TURNOUT_INLINE {
      const int index = min(first + i * warp_size + lane_index(), count - 1);
      const int tile = index / 2 / gemm.k_iters;
      return scales.row(info.expert, gemm.weight_row(info.first_tile + tile, index % 2 * half_rows)) +
             scales.offset((index / 2 - tile * gemm.k_iters) * k_tile_columns);
    });
    if (first == 0) meanwhile();
#pragma unroll
    for (int i = 0; i < in_flight; ++i)
      to[first + i * warp_size + lane_index()] = scales.reader.scale(bits[i]);
  }
}

}  // namespace turnout::gpu::sm90::prefill::slot_major
