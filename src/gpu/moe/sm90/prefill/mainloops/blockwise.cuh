// The mainloop for FP8 weights and FP8 inputs. Where one scale covers all of a wgmma's weights, as with
// DeepSeek's 128 x 128 blocks, promotion is one FMA per accumulator and stage, and all else overlaps a wgmma.
#pragma once

#include "gpu/moe/sm90/prefill/mainloops/promoted.cuh"

namespace turnout::gpu::sm90::prefill {

/// The e4m3 A operands of one wgmma's rows, for a whole K tile.
using KTileOperands = uint32_t[k_tile_blocks][4];

template <class Decoder>
class BlockwiseMainloop : public PromotedMainloop<Decoder> {
  using Base = PromotedMainloop<Decoder>;

 public:
  using Base::Base;

  __device__ __forceinline__ void start_tile(int row_tile) { row_tile_ = row_tile; }

  /// Beside a wgmma, a register takes some 15 cycles to load from shared memory. So a chunk of slots has its
  /// scales read once, for both of its wgmmas.
  template <int Width>
  __device__ __forceinline__ void multiply(Accumulators<Width>& acc, const Outliers<Decoder>& outliers) {
    // The plan makes wider tiles only for blockwise scales.
    if constexpr (Width <= promoted_width) {
      if (!this->gemm_.blockwise_scales) {
        Base::start_tile(row_tile_);
        return Base::template multiply<Width>(acc, outliers);
      }
    }
    // The slots that are promoted at once: as many as the accumulators leave registers for.
    constexpr int chunk = Width <= promoted_width ? Width : (Width < max_width ? 64 : 48);
    const int k_tiles = this->blocks() / k_tile_blocks;
    KTileOperands operands[2];
    uint32_t scale_bits = fetch_block_scales(0);
    read(this->wait(), 0, operands[0]);
    int k = 0;
#pragma unroll 1
    do {
      const Stage<Decoder>& stage = this->stage();
      const auto state = this->advance();
      float unscaled[chunk / 2];
      float factors[2];
      const auto multiply_chunk = [&]<int First>(auto& self) TURNOUT_INLINE {
        constexpr int count = chunk < Width - First ? chunk : Width - First;
        constexpr bool last = First + count == Width;
        float2 scales[count / 8];
        issue_k_tile<count>(stage, operands[0], First, unscaled);
        read_slot_scales(stage, First, scales);
        if constexpr (First == 0) {
          read(stage, 1, operands[1]);
          // ptxas would otherwise wait for the scales between two wgmmas.
          this->end_basic_block(state);
          const float own = this->scales_.reader.scale(scale_bits);
          for (int m = 0; m < 2; ++m) factors[m] = shuffle(own, 2 * (k % fetched_k_tiles) + m);
          if (++k % fetched_k_tiles == 0) scale_bits = fetch_block_scales(k);
        } else {
          // The branch before each wgmma's wait keeps ptxas from moving it up.
          this->end_basic_block(state);
        }
        wgmma_wait<0>();
        promote_k_tile<First>(scales, factors[0], unscaled, acc[0]);
        issue_k_tile<count>(stage, operands[1], First, unscaled);
#pragma unroll
        for (float2& pair : scales) {
          pair = {pair.x * factors[1], pair.y * factors[1]};
          fence_operand(pair.x);
          fence_operand(pair.y);
        }
        if (!last) {
          this->end_basic_block(state);
        } else if (k < k_tiles) {
          read(this->wait(), 0, operands[0]);
        }
        wgmma_wait<0>();
        promote_k_tile<First>(scales, 1.0F, unscaled, acc[1]);
        if constexpr (!last) self.template operator()<First + count>(self);
      };
      multiply_chunk.template operator()<0>(multiply_chunk);
      this->release(state);
    } while (k < k_tiles);
  }

 private:
  static constexpr int fetched_k_tiles = warp_size / 2;

  /// Lane 2 i + m gets the scale of wgmma m in K tile `first` + i.
  [[nodiscard]] __device__ __forceinline__ uint32_t fetch_block_scales(int first) const {
    const int lane = reread_thread_index() & 31;
    const int half = this->gemm_index_ == down_gemm ? this->warp_ / 4 : lane % 2;
    const uint32_t row = this->scales_.row_offset(this->gemm_.weight_row(row_tile_, half * half_rows));
    return this->scales_.reader.load(this->expert_scales_ +
                                     (row + this->scales_.offset((first + lane / 2) * k_tile_columns)));
  }

  /// For `Count` slots from `first` on.
  template <int Count, int Capacity>
  static __device__ __forceinline__ void issue_k_tile(const Stage<Decoder>& stage,
                                                      const KTileOperands& operands, int first,
                                                      float (&unscaled)[Capacity]) {
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block) {
      wgmma<DType::e4m3, Count>(unscaled, operands[block],
                                b_descriptor(stage, block) + first * panel_bytes / 16, block > 0);
    }
    wgmma_commit();
  }

  template <int First, int Pairs, int Capacity, int All>
  static __device__ __forceinline__ void promote_k_tile(const float2 (&scales)[Pairs], float factor,
                                                        float (&unscaled)[Capacity], float (&acc)[All]) {
    fence_operand(unscaled);
#pragma unroll
    for (int i = 0; i < 4 * Pairs; ++i) {
      float& sum = acc[First / 2 + i];
      sum = fmaf(unscaled[i], (i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y) * factor, sum);
      fence_operand(sum);
    }
  }

  /// Of this thread's slots from `first` on.
  template <int Count>
  static __device__ __forceinline__ void read_slot_scales(const Stage<Decoder>& stage, int first,
                                                          float2 (&scales)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      scales[i] = reinterpret_cast<const float2*>(stage.input_scales + first)[4 * i + lane_index() % 4];
  }

  __device__ __forceinline__ void read(const Stage<Decoder>& stage, int m, KTileOperands& operands) const {
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block)
      ldmatrix(operands[block], (shared_address(stage.weights) + this->ldmatrix_offsets_[m]) ^ 32 * block);
  }

  int row_tile_ = 0;
};

}  // namespace turnout::gpu::sm90::prefill
