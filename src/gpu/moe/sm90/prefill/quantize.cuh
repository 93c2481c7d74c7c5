// Quantises a tile's intermediate to FP8. A half of a tile is one group of 128 channels, so each slot's scale
// depends on all eight consumer warps. Each calls `record_amax`, then `compute_scales`, then `store`.
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
struct TileQuantizer {
  static_assert(!Decoder::fp8_inputs || Config<Decoder>::width <= 4 * warp_size,
                "a thread for each half and slot");

  const Gemm& gemm;
  SharedStorage<Decoder>& shared;
  const WorkTile& work;
  int row_tile;
  int warp;
  /// Where this thread's two channels of the first half go, and whether they come swapped.
  int column;
  bool swapped;

  /// A whole warp calls this, for slots past the count too.
  __device__ __forceinline__ void record_amax(int half, int slot, float2 values) const {
    const float own = in_bounds(half) ? fmaxf(fabsf(values.x), fabsf(values.y)) : 0.0F;
    const float amax = max_over_lanes<4, warp_size>(own);
    if (lane_index() < 4) shared.amax[half][slot][warp] = amax;
  }

  __device__ __forceinline__ void compute_scales() const {
    NamedBarrier(Barrier::quantize).sync(consumer_warps * warp_size);
    const int half = warp / 4;
    const int slot = warp % 4 * warp_size + lane_index();
    const int first_channel = gemm.first_row(row_tile) + half * half_rows;
    if (slot < work.count && first_channel < gemm.rows && (half == 0 || !gemm.gated)) {
      float amax = 0;
#pragma unroll
      for (const float each : shared.amax[half][slot]) amax = fmaxf(amax, each);
      const float scale = fp8_input_scale(gemm.out.static_scales, work.expert, amax);
      shared.quantizers[half][slot] = Fp8Quantizer(scale);
      gemm.out.scales[int64_t{work.first + slot} * gemm.out.scales_per_row + first_channel / half_rows] =
          scale;
    }
    NamedBarrier(Barrier::quantize).sync(consumer_warps * warp_size);
  }

  /// `row` is the slot's in the intermediate.
  __device__ __forceinline__ void store(int half, int slot, bool valid, uint8_t* row, float2 values) const {
    const uint16_t codes =
        shared.quantizers[half][slot].pair(swapped ? values.y : values.x, swapped ? values.x : values.y);
    if (valid && in_bounds(half)) *reinterpret_cast<uint16_t*>(row + column + half * half_rows) = codes;
  }

  [[nodiscard]] __device__ bool in_bounds(int half) const { return column + half * half_rows < gemm.rows; }
};

}  // namespace turnout::gpu::sm90::prefill
