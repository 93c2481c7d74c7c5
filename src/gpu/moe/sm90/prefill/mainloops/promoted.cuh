// The mainloop for formats whose scales cannot go into the weights. Each wgmma's result is waited for and
// promoted: scaled, and added to the accumulators. The other warpgroup keeps the tensor cores busy meanwhile.
#pragma once

#include "gpu/moe/sm90/prefill/consumer.cuh"

namespace turnout::gpu::sm90::prefill {

/// The e4m3 A operands of one wgmma's rows, for a whole K tile.
using KTileOperands = uint32_t[k_tile_blocks][4];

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
        ldmatrix_offsets_{ldmatrix_offset<Decoder>(work.gemm, warp, 0),
                          ldmatrix_offset<Decoder>(work.gemm, warp, 1)} {
    if constexpr (Decoder::staged_scales) {
#pragma unroll
      for (int i = 0; i < 4; ++i) scale_offsets_[i] = staged_scale_offset<Decoder>(gemm, work.gemm, warp, i);
    } else {
      expert_scales_ = scales_.of_expert(uniform(work.expert));
      if constexpr (Decoder::has_zero_points) expert_zeros_ = gemm.weight.zeros.row(uniform(work.expert), 0);
    }
  }

  __device__ __forceinline__ void start_tile(int row_tile) {
    if constexpr (Decoder::direct_scales) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = gemm_.weight_row(row_tile, own_row(lane_index() / 4, i));
        scale_offsets_[i] = scales_.row_offset(row);
        if constexpr (Decoder::has_zero_points)
          zero_offsets_[i] = row * static_cast<uint32_t>(gemm_.weight.zeros.row_stride);
      }
    }
  }

  template <int Width>
  __device__ __forceinline__ void multiply(Accumulators<Width>& acc) {
    fetch_scales(0);
#pragma unroll 1
    for (int first = 0; first < this->blocks(); first += k_tile_blocks) {
      const Stage<Decoder>& stage = this->wait();
      const int quarter = first / k_tile_blocks % 4;
      if (Decoder::has_zero_points && (!scale_covers_k_tile() || quarter == 0))
        zeros_ = zero_points_of(next_zeros_);
      const Fragment fragments[2] = {fragment_of(stage, 0), fragment_of(stage, 1)};
      if (!scale_covers_k_tile() || quarter == 3) fetch_scales((first + k_tile_blocks) * block_columns);
      const int blocks = min(this->blocks() - first, k_tile_blocks);
      if (blocks == k_tile_blocks && scale_covers_k_tile()) {
        if constexpr (Decoder::direct_scales)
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
  [[nodiscard]] __device__ __forceinline__ int own_row(int quad, int index) const {
    return tile_row<Decoder>(gemm_index_, warp_, quad, index);
  }

  /// The lanes of a quad load the scales of the next four blocks, or K tiles if one scale covers a K tile.
  __device__ __forceinline__ void fetch_scales(int column) {
    const uint32_t index =
        scales_.index(column + lane_index() % 4 * (scale_covers_k_tile() ? k_tile_columns : block_columns));
    if constexpr (Decoder::direct_scales) {
      const uint32_t offset = index * scales_.reader.bytes();
      scales_.reader.load(
          scale_bits_, [&](int i) TURNOUT_INLINE { return expert_scales_ + (scale_offsets_[i] + offset); });
    }
    if constexpr (Decoder::has_zero_points) {
#pragma unroll
      for (int i = 0; i < 4; ++i) next_zeros_[i] = __ldg(expert_zeros_ + (zero_offsets_[i] + index));
    }
  }

  [[nodiscard]] __device__ __forceinline__ Fragment fragment_of(const Stage<Decoder>& stage, int m) const {
    if constexpr (Decoder::staged_scales) {
      return Fragment({StagedScales::at(stage.scales[0], scale_offsets_[2 * m]),
                       StagedScales::at(stage.scales[0], scale_offsets_[2 * m + 1])});
    } else if constexpr (Decoder::has_zero_points) {
      return Fragment(scales_.reader, {scale_bits_[2 * m], scale_bits_[2 * m + 1]}, zeros_ >> 16 * m);
    } else {
      return Fragment(scales_.reader, {scale_bits_[2 * m], scale_bits_[2 * m + 1]});
    }
  }

  [[nodiscard]] __device__ bool scale_covers_k_tile() const {
    return Decoder::direct_scales && scales_.covers_k_tile;
  }

  /// Adds `Blocks` blocks that share their scales, the fragments' `scale`-th, to the accumulators.
  template <int Width, int Blocks>
  __device__ __forceinline__ void multiply_blocks(const Stage<Decoder>& stage, const Fragment (&fragments)[2],
                                                  int first, int scale, Accumulators<Width>& acc) const {
    // Where registers allow, the second wgmma's operands are decoded while the first runs.
    constexpr bool decodes_ahead = Blocks * steps <= 4;
    uint32_t operands[2][Blocks * steps][4];
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m == 0 || !decodes_ahead)
        decode<Blocks>(stage, fragments[m].for_block(scale), m, first, operands[m]);
      float unscaled[Width / 2];
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < Blocks * steps; ++step) {
        wgmma<Decoder::operand_type, Width>(unscaled, operands[m][step],
                                            b_descriptor(stage, first * steps + step), step > 0);
      }
      wgmma_commit();
      if (m == 0 && decodes_ahead)
        decode<Blocks>(stage, fragments[1].for_block(scale), 1, first, operands[1]);
      promote<Width>(stage, {fragments[m].factor(0, scale), fragments[m].factor(1, scale)}, unscaled, acc[m]);
    }
  }

  template <int Blocks>
  __device__ __forceinline__ void decode(const Stage<Decoder>& stage, const auto& fragment, int m, int first,
                                         uint32_t (&operands)[Blocks * steps][4]) const {
    constexpr int block_vectors = Decoder::bits / 4;
    uint32_t words[ceil_div(Blocks * block_vectors, 2)][4];
#pragma unroll
    for (int i = 0; i < ceil_div(Blocks * block_vectors, 2); ++i) {
      ldmatrix(words[i],
               shared_address(stage.weights) + (ldmatrix_offsets_[m] ^ (first * block_vectors + 2 * i) * 16));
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

  // The steps of the two derived mainloops, which take FP8 inputs a K tile at a time.

  template <int Count>
  static __device__ __forceinline__ void issue_k_tile(const Stage<Decoder>& stage,
                                                      const KTileOperands& operands,
                                                      float (&unscaled)[Count]) {
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block)
      wgmma<DType::e4m3, 2 * Count>(unscaled, operands[block], b_descriptor(stage, block), block > 0);
    wgmma_commit();
  }

  template <int Count>
  static __device__ __forceinline__ void promote_k_tile(const float2 (&scales)[Count / 4],
                                                        float (&unscaled)[Count], float (&acc)[Count]) {
    wgmma_wait<0>();
    fence_operand(unscaled);
#pragma unroll
    for (int i = 0; i < Count; ++i)
      acc[i] = fmaf(unscaled[i], i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y, acc[i]);
    fence_operand(acc);
  }

  /// Of this thread's slots.
  template <int Count>
  static __device__ __forceinline__ void read_slot_scales(const Stage<Decoder>& stage,
                                                          float2 (&scales)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      scales[i] = reinterpret_cast<const float2*>(stage.input_scales)[4 * i + lane_index() % 4];
  }

  const Gemm& gemm_;
  const BlockScales& scales_;
  int gemm_index_;
  int warp_;
  /// All of the tile's slots then have one scale, which saves a multiply per accumulator. It comes from a
  /// vote, since ptxas spills if it cannot see that the warp agrees.
  bool static_inputs_;
  const uint8_t* expert_scales_ = nullptr;
  /// Of each wgmma, and of each of this thread's four rows.
  uint32_t ldmatrix_offsets_[2];
  uint32_t scale_offsets_[4];
  /// Read ahead.
  uint32_t scale_bits_[4] = {};
  /// The same for zero points.
  const uint8_t* expert_zeros_ = nullptr;
  uint32_t zero_offsets_[4] = {};
  uint32_t next_zeros_[4] = {};
  uint32_t zeros_ = 0;
};

}  // namespace turnout::gpu::sm90::prefill
