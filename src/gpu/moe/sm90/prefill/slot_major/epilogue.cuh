// The epilogues of slot-major tiles. They give the bits of those in ../epilogue.cuh.
#pragma once

#include "gpu/moe/sm90/prefill/slot_major/mainloop.cuh"
#include "gpu/runtime/quad_transpose.cuh"

namespace turnout::gpu::sm90::prefill::slot_major {

template <class Decoder>
struct Epilogue {
  const Params& params;
  SharedStorage<Decoder>& shared;
  const WorkTile& work;
  int row_tile;
  int warp;

  /// Each warpgroup has half of a group of 128 channels, so the two exchange their largest magnitudes. They
  /// do so in one of two buffers, which `buffer` must alternate.
  template <int SlotBlocks>
  __device__ __forceinline__ void store_gate_up(const BlockAccumulators (&acc)[SlotBlocks],
                                                int buffer) const {
    constexpr int channels = half_rows / 8;
    const Rows& out = params.gemms[gate_up_gemm].out;
    float values[2 * SlotBlocks][channels];
#pragma unroll
    for (int index = 0; index < 2 * SlotBlocks; ++index) {
      float amax = 0;
#pragma unroll
      for (int i = 0; i < channels; ++i) {
        const float* gate = &acc[index / 2][i / 2 * 4 + index % 2 * 2 + i % 2];
        values[index][i] = params.activation.gated_swish(gate[0], gate[half_rows / 4]);
        amax = fmaxf(amax, fabsf(values[index][i]));
      }
      amax = max_over_lanes<1, 4>(amax);
      if (lane_index() % 4 == 0) shared.amax[buffer][slot_of(warp, index)][warp / 4] = amax;
    }
    NamedBarrier(Barrier::amax_exchanged, warp % 4).sync(2 * warp_size);
    // Each lane of a quad works out one slot's scale.
    const int own_slot = slot_of(warp, lane_index() % (2 * SlotBlocks));
    const float* both = shared.amax[buffer][own_slot];
    const float scale = fp8_input_scale(out.static_scales, work.expert, fmaxf(both[0], both[1]));
    if (warp < 4 && lane_index() % 4 < 2 * SlotBlocks && own_slot < work.count)
      out.scales[int64_t{work.first + own_slot} * out.scales_per_row + row_tile] = scale;
    const Fp8Quantizer own(scale);
#pragma unroll
    for (int index = 0; index < 2 * SlotBlocks; ++index) {
      const Fp8Quantizer quantizer = own.of_lane(lane_index() / 4 * 4 + index);
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* four = values[index] + 4 * i;
        words[i] = prmt(quantizer.pair_by_inverse(four[0], four[1]),
                        quantizer.pair_by_inverse(four[2], four[3]), 0x5410U);
      }
      // Each word then has two codes of the lane's first eight channels, and two of its other eight.
      transpose_in_quads(words);
      const int slot = slot_of(warp, index);
      if (slot < work.count) {
        reinterpret_cast<uint4*>(out.data + (work.first + slot) * out.row_bytes +
                                 row_tile * half_rows)[warp / 4 * 4 + lane_index() % 4] = {
            prmt(words[0], words[1], 0x5410U), prmt(words[2], words[3], 0x5410U),
            prmt(words[0], words[1], 0x7632U), prmt(words[2], words[3], 0x7632U)};
      }
    }
  }

  template <int SlotBlocks>
  __device__ __forceinline__ void store_down(const BlockAccumulators (&acc)[SlotBlocks]) const {
    const Gemm& gemm = params.gemms[down_gemm];
    const int first_row = warp / 4 * half_rows;
    if (!gemm.in_bounds(row_tile, first_row)) return;
    const uint64_t policy = params.evict_outputs_last ? evict_last_policy() : evict_normal_policy();
    const int count = uniform(work.count);
#pragma unroll
    for (int index = 0; index < 2 * SlotBlocks; ++index) {
      const int slot = slot_of(warp, index);
      if (!any_in_wave(slot < count)) return;
      uint8_t* to = gemm.out.data + (work.first + slot) * gemm.out.row_bytes +
                    2 * (row_tile * tile_rows + first_row + lane_index() % 4 * 8);
#pragma unroll
      for (int first = 0; first < half_rows / 8; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = &acc[index / 2][4 * (first + i) + index % 2 * 2];
          words[i] = Pair<Decoder::dtype>::pack(pair[0], pair[1]);
        }
        transpose_in_quads(words);
        if (slot < count)
          store_with_policy(policy, to + 16 * first, uint4{words[0], words[1], words[2], words[3]});
      }
    }
  }
};

}  // namespace turnout::gpu::sm90::prefill::slot_major
