// The mainloop for MXFP4 weights and FP8 inputs.
//
// Each weight row keeps its accumulators in units of one shared exponent. A block's drop, how far its scale
// lies below that, goes into its e4m3 codes. A K tile then needs one promotion, by the slot's scale. One with
// a drop outside 0 to `max_fp8_drop` goes block by block, and raises the shared exponent if that helps.
#pragma once

#include "gpu/moe/sm90/prefill/mainloops/promoted.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class SharedExponentMainloop : public PromotedMainloop<Decoder> {
 public:
  __device__ __forceinline__ SharedExponentMainloop(SharedStorage<Decoder>& shared,
                                                    typename Config<Decoder>::State& state, const Gemm& gemm,
                                                    const WorkTile& work, int warp)
      : PromotedMainloop<Decoder>(shared, state, gemm, work, warp), vote_(Barrier::scale_vote, warp / 4) {}

  __device__ __forceinline__ void start_tile(int row_tile) {
#pragma unroll
    for (int m = 0; m < 2; ++m) in_bounds_[m] = this->gemm_.in_bounds(row_tile, this->own_row(0, 2 * m));
  }

  template <int Width>
  __device__ __forceinline__ void multiply(Accumulators<Width>& acc) {
    int remaining = this->blocks();
    this->wait();
#pragma unroll
    for (int row = 0; row < 4; ++row)
      exponents_[row] = remaining >= k_tile_blocks ? raised(min_exponent * each_byte, row) : bias * each_byte;
#pragma unroll 1
    while (remaining > 0) {
      if (remaining >= k_tile_blocks && find_drops(this->wait()))
        remaining = fast_path<Width>(acc, remaining);
      if (remaining == 0) break;
      slow_path<Width>(acc, min(remaining, k_tile_blocks));
      remaining -= k_tile_blocks;
    }
    rescale<Width>(acc, [&](int row) { return e8m0_value(exponents_[row] & 255U); });
  }

 private:
  static constexpr uint32_t each_byte = 0x01010101U;
  /// E8M0's: the scale byte of 1.
  static constexpr uint32_t bias = 127;
  /// Within these, no drop wraps round into the valid range, and the change of units loses no normal value.
  static constexpr uint32_t min_exponent = 16;
  static constexpr uint32_t max_exponent = 150;
  /// Of the 11 binades that drops may cover, those left above the largest scale seen.
  static constexpr uint32_t headroom = 4;

  [[nodiscard]] __device__ __forceinline__ uint32_t scale_bytes(const Stage<Decoder>& stage, int row) const {
    return StagedScales::at(stage.scales[0], this->scale_offsets_[row]).four_bytes();
  }

  /// `exponent`, or a higher one that suits the current stage.
  [[nodiscard]] __device__ __forceinline__ uint32_t raised(uint32_t exponent, int row) const {
    const uint32_t bytes = scale_bytes(this->stage(), row);
    const uint32_t pair = __vmaxu2(bytes & 0x00FF00FFU, __byte_perm(bytes, 0, 0x4341));
    const uint32_t largest = max(pair & 0xFFFFU, pair >> 16);
    return largest + headroom > (exponent & 255U) ? min(largest + headroom, max_exponent) * each_byte
                                                  : exponent;
  }

  /// Returns whether all of a stage's drops are valid, by a vote: a warpgroup must issue the same wgmmas.
  /// Rows past the weight's end have stale scales, and no vote, since the choice sets the result's bits.
  __device__ __forceinline__ bool find_drops(const Stage<Decoder>& stage) {
    uint32_t invalid[2] = {};
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      drops_[row] = exponents_[row] - scale_bytes(stage, row);
      invalid[row / 2] |= drops_[row] | (drops_[row] + (127 - max_fp8_drop) * each_byte);
    }
    const uint32_t any = (in_bounds_[0] ? invalid[0] : 0) | (in_bounds_[1] ? invalid[1] : 0);
    return uniform(static_cast<int>(vote_.sync_and(warpgroup_size, (any & 0x80808080U) == 0))) != 0;
  }

  __device__ __forceinline__ void decode(const Stage<Decoder>& stage, int m, KTileOperands& operands) const {
    uint32_t words[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      ldmatrix(words[i], shared_address(stage.weights) + (this->ldmatrix_offsets_[m] ^ 32 * i));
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

  /// Takes the current stage and those after it, while they are whole and their drops valid, and returns the
  /// blocks left. Each wgmma's operands are decoded while the one before it runs. The branch between a decode
  /// and the next wgmma's wait keeps ptxas from moving the wait up.
  template <int Width>
  __device__ __forceinline__ int fast_path(Accumulators<Width>& acc, int remaining) {
    KTileOperands operands[2];
    decode(this->stage(), 0, operands[0]);
#pragma unroll 1
    for (bool more = true; more;) {
      const Stage<Decoder>& stage = this->stage();
      const auto state = this->advance();
      remaining -= k_tile_blocks;
      float unscaled[Width / 2];
      this->issue_k_tile(stage, operands[0], unscaled);
      decode(stage, 1, operands[1]);
      float2 scales[Width / 8];
      this->read_slot_scales(stage, scales);
      more = remaining >= k_tile_blocks && find_drops(this->wait());
      this->promote_k_tile(scales, unscaled, acc[0]);
      this->issue_k_tile(stage, operands[1], unscaled);
      if (more) decode(this->stage(), 0, operands[0]);
      this->promote_k_tile(scales, unscaled, acc[1]);
      this->release(state);
    }
    return remaining;
  }

  template <int Width, class Factor>
  static __device__ __forceinline__ void rescale(Accumulators<Width>& acc, Factor factor) {
    const float factors[4] = {factor(0), factor(1), factor(2), factor(3)};
#pragma unroll
    for (int i = 0; i < Width; ++i) acc[i % 2][i / 2] *= factors[i % 2 * 2 + i / 4 % 2];
  }

  /// Takes one stage block by block, with the accumulators in plain units meanwhile.
  template <int Width>
  __device__ __forceinline__ void slow_path(Accumulators<Width>& acc, int blocks) {
    const Stage<Decoder>& stage = this->wait();
    rescale<Width>(acc, [&](int row) { return e8m0_value(exponents_[row] & 255U); });
    const typename Decoder::template Fragment<2> fragments[2] = {this->fragment_of(stage, 0),
                                                                 this->fragment_of(stage, 1)};
#pragma unroll 1
    for (int block = 0; block < blocks; ++block)
      this->template multiply_blocks<Width, 1>(stage, fragments, block, block, acc);
#pragma unroll
    for (int row = 0; row < 4; ++row)
      exponents_[row] = blocks == k_tile_blocks ? raised(exponents_[row], row) : bias * each_byte;
    if (blocks == k_tile_blocks)
      rescale<Width>(acc, [&](int row) { return e8m0_value(2 * bias - (exponents_[row] & 255U)); });
    this->release(this->advance());
  }

  NamedBarrier vote_;
  /// Whether this warp's rows of each wgmma lie within the weight.
  bool in_bounds_[2];
  /// The shared exponents of this thread's four rows, repeated in each byte.
  uint32_t exponents_[4];
  /// By row, with a byte for each block.
  uint32_t drops_[4];
};

}  // namespace turnout::gpu::sm90::prefill
