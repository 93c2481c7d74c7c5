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

  template <int Width>
  __device__ __forceinline__ void multiply(Accumulators<Width>& acc, const Outliers<Decoder>& outliers) {
    int remaining = this->blocks();
    if (!this->gemm_.blockwise_scales || remaining % k_tile_blocks != 0)
      return Base::template multiply<Width>(acc, outliers);
    KTileOperands operands[2];
    uint32_t scale_bits[2];
    int column = 0;
    const auto fetch_scales = [&]() TURNOUT_INLINE {
      const uint8_t* scales = this->expert_scales_ + this->scales_.offset(column);
      this->scales_.reader.load(scale_bits,
                                [&](int m) TURNOUT_INLINE { return scales + this->scale_offsets_[2 * m]; });
      column += k_tile_columns;
    };
    fetch_scales();
    read(this->wait(), 0, operands[0]);
#pragma unroll 1
    while (remaining > 0) {
      const Stage<Decoder>& stage = this->stage();
      const auto state = this->advance();
      remaining -= k_tile_blocks;
      float unscaled[Width / 2];
      float2 scales[Width / 8];
      issue_k_tile(stage, operands[0], unscaled);
      read(stage, 1, operands[1]);
      scale_slots(stage, this->scales_.reader.scale(scale_bits[0]), scales);
      const float second_scale = this->scales_.reader.scale(scale_bits[1]);
      // The branch before each wgmma's wait keeps ptxas from moving it up.
      if (remaining > 0) {
        fetch_scales();
        this->wait();
      }
      promote_k_tile(scales, unscaled, acc[0]);
      issue_k_tile(stage, operands[1], unscaled);
      scale_slots(stage, second_scale, scales);
      if (remaining > 0) read(this->stage(), 0, operands[0]);
      promote_k_tile(scales, unscaled, acc[1]);
      this->release(state);
    }
  }

 private:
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

  __device__ __forceinline__ void read(const Stage<Decoder>& stage, int m, KTileOperands& operands) const {
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block)
      ldmatrix(operands[block], shared_address(stage.weights) + (this->ldmatrix_offsets_[m] ^ 32 * block));
  }

  template <int Count>
  static __device__ __forceinline__ void scale_slots(const Stage<Decoder>& stage, float factor,
                                                     float2 (&scales)[Count]) {
    read_slot_scales(stage, scales);
#pragma unroll
    for (float2& pair : scales) {
      pair = {pair.x * factor, pair.y * factor};
      fence_operand(pair.x);
      fence_operand(pair.y);
    }
  }
};

}  // namespace turnout::gpu::sm90::prefill
