// A prefill consumer's products of FP8 weights and FP8 inputs. Where one scale covers all of a wgmma's
// weights, as DeepSeek's blocks of 128 x 128 do, a sum costs one multiply-add a stage, and all else is done
// while a wgmma runs.
#pragma once

#include "gpu/moe/sm90/prefill/mainloops/promoted.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class CoarseMainloop : public PromotedMainloop<Decoder> {
  using Base = PromotedMainloop<Decoder>;
  using Operands = uint32_t[k_tile_blocks][4];

 public:
  using Base::Base;

  template <int Width>
  __device__ __forceinline__ void multiply(Sums<Width>& sums) {
    int remaining = this->blocks();
    if (!this->product_.coarse_scales || remaining % k_tile_blocks != 0)
      return Base::template multiply<Width>(sums);
    Operands operands[2];
    uint32_t scale_bits[2];
    int column = 0;
    const auto fetch_scales = [&]() TURNOUT_INLINE {
      const uint8_t* scales = this->expert_scales_ + this->scales_.offset(column);
      this->scales_.reader.load(scale_bits,
                                [&](int m) TURNOUT_INLINE { return scales + this->scale_offsets_[2 * m]; });
      column += k_tile_columns;
    };
    fetch_scales();
    read(this->await_stage(), 0, operands[0]);
#pragma unroll 1
    while (remaining > 0) {
      const Stage<Decoder>& stage = this->stage();
      const int index = this->advance();
      remaining -= k_tile_blocks;
      float bare[Width / 2];
      float2 scales[Width / 8];
      this->issue_span(stage, operands[0], bare);
      read(stage, 1, operands[1]);
      scale_slots(stage, this->scales_.reader.scale(scale_bits[0]), scales);
      const float second_scale = this->scales_.reader.scale(scale_bits[1]);
      // The branches before each wait keep ptxas from moving it up.
      if (remaining > 0) {
        fetch_scales();
        this->await_stage();
      }
      this->add_span(scales, bare, sums[0]);
      this->issue_span(stage, operands[1], bare);
      scale_slots(stage, second_scale, scales);
      if (remaining > 0) read(this->stage(), 0, operands[0]);
      this->add_span(scales, bare, sums[1]);
      this->release(index);
    }
  }

 private:
  __device__ __forceinline__ void read(const Stage<Decoder>& stage, int m, Operands& operands) const {
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block)
      ldmatrix(operands[block], shared_address(stage.weights) + (this->matrices_[m] ^ 32 * block));
  }

  template <int Count>
  static __device__ __forceinline__ void scale_slots(const Stage<Decoder>& stage, float factor,
                                                     float2 (&scales)[Count]) {
    Base::read_slot_scales(stage, scales);
#pragma unroll
    for (float2& pair : scales) {
      pair = {pair.x * factor, pair.y * factor};
      fence_operand(pair.x);
      fence_operand(pair.y);
    }
  }
};

}  // namespace turnout::gpu::sm90::prefill
