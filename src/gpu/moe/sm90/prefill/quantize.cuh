// Quantises a tile's intermediate to FP8. A half of a tile is one group of 128 channels, so each slot's scale
// depends on all eight consumer warps. Each calls `record_amax`, then `compute_scales`, then `codes`.
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
struct TileQuantizer {
  static constexpr InputOrder order = Config<Decoder>::order;

  const Gemm& gemm;
  SharedStorage<Decoder>& shared;
  const WorkTile& work;
  int row_tile;
  int warp;
  int lane;

  /// A whole warp calls this, for slots past the count too.
  __device__ __forceinline__ void record_amax(int half, int slot, float2 values) const {
    const float amax = max_over_lanes<4, warp_size>(in_bounds(half) ? own_amax(values) : 0.0F);
    if (lane < 4) shared.amax[half][slot][warp] = amax;
  }

  /// The same for a thread's four of the first half's 16 slots from `first` on, in a third of the shuffles:
  /// at each step, a lane hands half of its slots to its partner.
  __device__ __forceinline__ void record_four_amax(int first, const float2* values) const {
    const auto halved = [&](float low, float high, int distance) {
      const bool keeps_high = (lane & distance) != 0;
      return fmaxf(keeps_high ? high : low, shuffle_xor(keeps_high ? low : high, distance));
    };
    float own[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) own[i] = in_bounds(0) ? own_amax(values[i]) : 0.0F;
    const float amax =
        max_over_lanes<4, 8>(halved(halved(own[0], own[2], 16), halved(own[1], own[3], 16), 8));
    if ((lane & 4) == 0) shared.amax[0][first + lane / 16 * 8 + lane % 4 * 2 + lane / 8 % 2][warp] = amax;
  }

  __device__ __forceinline__ void compute_scales() const {
    NamedBarrier(Barrier::quantize).sync(consumer_warps * warp_size);
    const int slot = warp * warp_size + lane;
#pragma unroll 1
    for (int half = 0; half < (gemm.gated ? 1 : 2); ++half) {
      const int first_channel = gemm.first_row(row_tile) + half * half_rows;
      if (slot >= work.count || first_channel >= gemm.rows) break;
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

  /// Of this thread's two channels, in the order that they are stored; zeros past the end. Values that come
  /// from an exponential have no `Ties` to mind.
  template <bool Ties>
  [[nodiscard]] __device__ __forceinline__ uint16_t codes(int half, int slot, float2 values) const {
    const Fp8Quantizer& quantizer = shared.quantizers[half][slot];
    const uint32_t unswizzle = gate_up_swizzle(lane / 4, order) == 0 ? 0x10U : 0x01U;
    return prmt(Ties ? quantizer.pair(values.x, values.y) : quantizer.pair_by_inverse(values.x, values.y), 0,
                in_bounds(half) ? unswizzle : 0x44U);
  }

  /// Where they go in a row of the intermediate, which may have room for channels past the end.
  [[nodiscard]] __device__ int column(int half) const {
    return gemm.first_row(row_tile) + half * half_rows + 16 * warp + lane / 4 * 2;
  }
  [[nodiscard]] __device__ bool has_room(int half) const {
    return column(half) < static_cast<int>(gemm.out.row_bytes);
  }

  [[nodiscard]] __device__ bool in_bounds(int half) const {
    return gemm.first_row(row_tile) + half * half_rows + gate_up_channel(warp, lane / 4, 0, order) <
           gemm.rows;
  }

  static __device__ float own_amax(float2 values) { return fmaxf(fabsf(values.x), fabsf(values.y)); }
};

}  // namespace turnout::gpu::sm90::prefill
