// The mainloop for FP8 weights. Each wgmma's result is waited for and promoted: scaled, and added to the
// accumulators. The other warpgroup keeps the tensor cores busy meanwhile.
#pragma once

#include "gpu/moe/sm90/prefill/mainloops/outliers.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class PromotedMainloop : public MainloopBase<Decoder> {
  using Fragment = typename Decoder::template Fragment<2>;
  /// wgmmas in a block.
  static constexpr int steps = Decoder::fp8_inputs ? 1 : 2;

 public:
  __device__ __forceinline__ PromotedMainloop(SharedStorage<Decoder>& shared,
                                              typename Config<Decoder>::State& state, const Gemm& gemm,
                                              const WorkTile& work, int warp)
      : MainloopBase<Decoder>(shared, state, gemm),
        gemm_(gemm),
        scales_(gemm.block_scales),
        gemm_index_(work.gemm),
        warp_(warp),
        static_inputs_(Decoder::fp8_inputs &&
                       any_in_wave(is_usable_scale(static_scale_of(gemm.in.static_scales, work.expert)))),
        expert_scales_(scales_.of_expert(uniform(work.expert))),
        ldmatrix_offsets_{ldmatrix_offset<Decoder>(work.gemm, warp, 0),
                          ldmatrix_offset<Decoder>(work.gemm, warp, 1)} {}

  __device__ __forceinline__ void start_tile(int row_tile) {
    const int quad = (reread_thread_index() & 31) / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scale_offsets_[i] =
          scales_.row_offset(gemm_.weight_row(row_tile, tile_row<Decoder>(gemm_index_, warp_, quad, i)));
    }
  }

  template <int Width>
  __device__ __forceinline__ void multiply(Accumulators<Width>& acc, const Outliers<Decoder>& /*outliers*/) {
    fetch_scales(0);
#pragma unroll 1
    for (int first = 0; first < this->blocks(); first += k_tile_blocks) {
      const Stage<Decoder>& stage = this->wait();
      const int quarter = first / k_tile_blocks % 4;
      const Fragment fragments[2] = {fragment_of(0), fragment_of(1)};
      if (!scale_covers_k_tile() || quarter == 3) fetch_scales((first + k_tile_blocks) * block_columns);
      const int blocks = min(this->blocks() - first, k_tile_blocks);
      if (blocks == k_tile_blocks && scale_covers_k_tile()) {
        multiply_blocks<Width, k_tile_blocks>(stage, fragments, 0, quarter, acc);
      } else {
#pragma unroll 1
        for (int block = 0; block < blocks; ++block)
          multiply_blocks<Width, 1>(stage, fragments, block, scale_covers_k_tile() ? quarter : block, acc);
      }
      this->release(this->advance());
    }
  }

 protected:
  /// The lanes of a quad load the scales of the next four blocks, or K tiles if one scale covers a K tile.
  __device__ __forceinline__ void fetch_scales(int column) {
    const uint32_t index =
        scales_.index(column + lane_index() % 4 * (scale_covers_k_tile() ? k_tile_columns : block_columns));
    const uint32_t offset = index * scales_.reader.bytes();
    scales_.reader.load(scale_bits_,
                        [&](int i) TURNOUT_INLINE { return expert_scales_ + (scale_offsets_[i] + offset); });
  }

  [[nodiscard]] __device__ __forceinline__ Fragment fragment_of(int m) const {
    return Fragment(scales_.reader, {scale_bits_[2 * m], scale_bits_[2 * m + 1]});
  }

  [[nodiscard]] __device__ bool scale_covers_k_tile() const { return scales_.covers_k_tile; }

  /// Adds `Blocks` blocks that share their scales, the fragments' `scale`-th, to the accumulators.
  template <int Width, int Blocks>
  __device__ __forceinline__ void multiply_blocks(const Stage<Decoder>& stage, const Fragment (&fragments)[2],
                                                  int first, int scale, Accumulators<Width>& acc) const {
    // Where registers allow, the second wgmma's operands are decoded while the first runs.
    constexpr bool decodes_ahead = Blocks * steps <= 4;
    uint32_t operands[2][Blocks * steps][4];
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m == 0 || !decodes_ahead) decode<Blocks>(stage, fragments[m], m, first, operands[m]);
      float unscaled[Width / 2];
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < Blocks * steps; ++step) {
        wgmma<Decoder::operand_type, Width>(unscaled, operands[m][step],
                                            b_descriptor(stage, first * steps + step), step > 0);
      }
      wgmma_commit();
      if (m == 0 && decodes_ahead) decode<Blocks>(stage, fragments[1], 1, first, operands[1]);
      promote<Width>(stage, {fragments[m].factor(0, scale), fragments[m].factor(1, scale)}, unscaled, acc[m]);
    }
  }

  template <int Blocks>
  __device__ __forceinline__ void decode(const Stage<Decoder>& stage, const Fragment& fragment, int m,
                                         int first, uint32_t (&operands)[Blocks * steps][4]) const {
    constexpr int block_vectors = Decoder::bits / 4;
    uint32_t words[ceil_div(Blocks * block_vectors, 2)][4];
#pragma unroll
    for (int i = 0; i < ceil_div(Blocks * block_vectors, 2); ++i) {
      const uint32_t weights = shared_address(stage.weights);
      const uint32_t flip = (first * block_vectors + 2 * i) * 16;
      // ptxas keeps each flipped offset in a register, and the wide tiles of FP8 inputs have none to spare.
      ldmatrix(words[i], Decoder::fp8_inputs ? (weights + ldmatrix_offsets_[m]) ^ flip
                                             : weights + (ldmatrix_offsets_[m] ^ flip));
    }
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      uint32_t decoded[2][4];
      fragment.decode({block_words<Decoder>(words, block, 0), block_words<Decoder>(words, block, 1)},
                      first + block, decoded);
#pragma unroll
      for (int i = 0; i < 4 * steps; ++i) {
        operands[block * steps + i / 4][i % 4] = decoded[i % 2][i / 2];
        fence_operand(operands[block * steps + i / 4][i % 4]);
      }
    }
  }

  /// Waits for `unscaled`. `factors` are those of its two rows.
  template <int Width>
  __device__ __forceinline__ void promote(const Stage<Decoder>& stage, float2 factors,
                                          float (&unscaled)[Width / 2], float (&acc)[Width / 2]) const {
    const auto add = [&](auto slot_scale) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) {
        const float factor = i / 2 % 2 == 0 ? factors.x : factors.y;
        acc[i] = fmaf(unscaled[i], factor * slot_scale(i / 4 * 8 + lane_index() % 4 * 2 + i % 2), acc[i]);
      }
    };
    const float common_scale = Decoder::fp8_inputs ? stage.input_scales[0] : 1.0F;
    wgmma_wait<0>();
#pragma unroll
    for (float& each : unscaled) fence_operand(each);
    if (Decoder::fp8_inputs && !static_inputs_) {
      add([&](int slot) { return stage.input_scales[slot]; });
    } else {
      add([&](int) { return common_scale; });
    }
  }

  const Gemm& gemm_;
  const BlockScales& scales_;
  int gemm_index_;
  int warp_;
  /// All of the tile's slots then have one scale, which saves a multiply per accumulator. It comes from a
  /// vote, since ptxas spills if it cannot see that the warp agrees.
  bool static_inputs_;
  const uint8_t* expert_scales_;
  /// Of each wgmma, and of each of this thread's four rows.
  uint32_t ldmatrix_offsets_[2];
  uint32_t scale_offsets_[4];
  /// Read ahead.
  uint32_t scale_bits_[4] = {};
};

}  // namespace turnout::gpu::sm90::prefill
