// A prefill consumer's products of MXFP4 weights and FP8 inputs.
//
// Each weight row keeps its sums in units of one reference scale, and e4m3's exponent takes how far a block's
// scale falls short of it. A span then costs one multiply-add for each sum, by the slot's scale. A span with
// a scale outside that window goes block by block, and moves the reference up if that helps.
#pragma once

#include "gpu/moe/sm90/prefill/mainloops/promoted.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class ReferencedMainloop : public PromotedMainloop<Decoder> {
  using Operands = uint32_t[k_tile_blocks][4];

 public:
  __device__ __forceinline__ ReferencedMainloop(SharedStorage<Decoder>& shared,
                                                PipelineState<Config<Decoder>::stages>& at,
                                                const Gemm& product, const Job& job, int warp)
      : PromotedMainloop<Decoder>(shared, at, product, job, warp), vote_(Barrier::scale_vote, warp / 4) {}

  __device__ __forceinline__ void aim(int row_tile) {
#pragma unroll
    for (int m = 0; m < 2; ++m) inside_[m] = this->product_.holds(row_tile, this->own_row(0, 2 * m));
  }

  template <int Width>
  __device__ __forceinline__ void multiply(Sums<Width>& sums) {
    int remaining = this->blocks();
    this->await_stage();
#pragma unroll
    for (int row = 0; row < 4; ++row)
      references_[row] =
          remaining >= k_tile_blocks ? raised(least_reference * each_byte, row) : unit * each_byte;
#pragma unroll 1
    while (remaining > 0) {
      if (remaining >= k_tile_blocks && open(this->await_stage()))
        remaining = multiply_run<Width>(sums, remaining);
      if (remaining == 0) break;
      multiply_by_blocks<Width>(sums, min(remaining, k_tile_blocks));
      remaining -= k_tile_blocks;
    }
    rescale<Width>(sums, [&](int row) { return e8m0_value(references_[row] & 255U); });
  }

 private:
  static constexpr uint32_t each_byte = 0x01010101U;
  /// The scale byte of 1.
  static constexpr uint32_t unit = 127;
  /// Within these, no drop wraps round into the window, and the change of units loses no normal value.
  static constexpr uint32_t least_reference = 16;
  static constexpr uint32_t most_reference = 150;
  /// Of the window's 11 binades, those left above the largest scale seen.
  static constexpr uint32_t headroom = 4;

  [[nodiscard]] __device__ __forceinline__ uint32_t scale_bytes(const Stage<Decoder>& stage, int row) const {
    return StagedScales::at(stage.scales[0], this->scale_offsets_[row]).four_bytes();
  }

  /// `reference`, or a higher one that suits the current stage.
  [[nodiscard]] __device__ __forceinline__ uint32_t raised(uint32_t reference, int row) const {
    const uint32_t bytes = scale_bytes(this->stage(), row);
    const uint32_t pair = __vmaxu2(bytes & 0x00FF00FFU, __byte_perm(bytes, 0, 0x4341));
    const uint32_t largest = max(pair & 0xFFFFU, pair >> 16);
    return largest + headroom > (reference & 255U) ? min(largest + headroom, most_reference) * each_byte
                                                   : reference;
  }

  /// Finds a stage's drops, and whether they all lie in the window. The warps of a warpgroup must issue the
  /// same wgmmas. Rows past the weight's end have stale scales, and no vote: the choice sets the result's
  /// bits.
  __device__ __forceinline__ bool open(const Stage<Decoder>& stage) {
    uint32_t outside[2] = {};
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      drops_[row] = references_[row] - scale_bytes(stage, row);
      outside[row / 2] |= drops_[row] | (drops_[row] + (127 - max_fp8_drop) * each_byte);
    }
    const uint32_t all = (inside_[0] ? outside[0] : 0) | (inside_[1] ? outside[1] : 0);
    return uniform(static_cast<int>(vote_.sync_and(warpgroup_size, (all & 0x80808080U) == 0))) != 0;
  }

  __device__ __forceinline__ void decode(const Stage<Decoder>& stage, int m, Operands& operands) const {
    uint32_t words[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ldmatrix(words[i], shared_address(stage.weights) + (this->matrices_[m] ^ 32 * i));
#pragma unroll
    for (int i = 0; i < 2 * k_tile_blocks; ++i) {
      const int block = i / 2;
      uint32_t codes[4];
      // A dot product picks the byte, since the pipe that would permute it is the busiest.
      e2m1_to_fp8(block_words<Decoder>(words, block, i % 2).x,
                  __dp4a(drops_[2 * m + i % 2], 1U << 8 * block, 0U), codes);
      operands[block][i % 2] = codes[0];
      operands[block][2 + i % 2] = codes[1];
    }
    fence_operand(operands);
  }

  /// Takes the opened stage and those after it, as far as they are whole and in the window. Each wgmma's
  /// operands are decoded while the one before it runs. The branches between a decode and the next wait keep
  /// ptxas from moving the wait up.
  template <int Width>
  __device__ __forceinline__ int multiply_run(Sums<Width>& sums, int remaining) {
    Operands operands[2];
    decode(this->stage(), 0, operands[0]);
#pragma unroll 1
    for (bool goes_on = true; goes_on;) {
      const Stage<Decoder>& stage = this->stage();
      const int index = this->advance();
      remaining -= k_tile_blocks;
      float bare[Width / 2];
      this->issue_span(stage, operands[0], bare);
      decode(stage, 1, operands[1]);
      float2 scales[Width / 8];
      this->read_slot_scales(stage, scales);
      goes_on = remaining >= k_tile_blocks && open(this->await_stage());
      this->add_span(scales, bare, sums[0]);
      this->issue_span(stage, operands[1], bare);
      if (goes_on) decode(this->stage(), 0, operands[0]);
      this->add_span(scales, bare, sums[1]);
      this->release(index);
    }
    return remaining;
  }

  template <int Width, class Factor>
  static __device__ __forceinline__ void rescale(Sums<Width>& sums, Factor factor) {
    const float factors[4] = {factor(0), factor(1), factor(2), factor(3)};
#pragma unroll
    for (int i = 0; i < Width; ++i) sums[i % 2][i / 2] *= factors[i % 2 * 2 + i / 4 % 2];
  }

  template <int Width>
  __device__ __forceinline__ void multiply_by_blocks(Sums<Width>& sums, int blocks) {
    const Stage<Decoder>& stage = this->await_stage();
    rescale<Width>(sums, [&](int row) { return e8m0_value(references_[row] & 255U); });
    const typename Decoder::template Fragment<2> spans[2] = {this->span_of(stage, 0),
                                                             this->span_of(stage, 1)};
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) this->template promote<Width, 1>(stage, spans, block, sums);
#pragma unroll
    for (int row = 0; row < 4; ++row)
      references_[row] = blocks == k_tile_blocks ? raised(references_[row], row) : unit * each_byte;
    if (blocks == k_tile_blocks)
      rescale<Width>(sums, [&](int row) { return e8m0_value(2 * unit - (references_[row] & 255U)); });
    this->release(this->advance());
  }

  /// The name of this warpgroup's barrier.
  NamedBarrier vote_;
  /// Whether this warp's rows of each wgmma lie within the weight.
  bool inside_[2];
  /// Of this thread's four rows, in each byte.
  uint32_t references_[4];
  /// By row and block.
  uint32_t drops_[4];
};

}  // namespace turnout::gpu::sm90::prefill
