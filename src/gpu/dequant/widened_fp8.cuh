// FP8 inputs as bf16 operands, exactly. Hopper's `mma` has no FP8 arithmetic: it converts both operands to 16
// bits for each instruction, so weights that must be decoded anyway are better decoded to bf16.
#pragma once

#include "gpu/dequant/decoder.cuh"
#include "gpu/dequant/e4m3_pairs.cuh"

namespace turnout::gpu {

/// A scale's power of two goes into the values, so their products have the range that bf16 inputs' have.
struct WidenedFp8 {
  /// Of eight codes, in nibble order.
  static __device__ uint4 values(uint2 codes, float scale) {
    const uint32_t power = bits_of(scale) & infinity_bits;
    const auto pair = [&](uint32_t word, int half) {
      return Pair<DType::bf16>::multiply(e4m3_pair<DType::bf16>(word, half), power | power >> 16);
    };
    return in_nibble_order({pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)});
  }

  /// What is left of the scale.
  static __device__ float scale(float scale) {
    return float_from_bits(select_bits(infinity_bits, bits_of(1.0F), bits_of(scale)));
  }
};

}  // namespace turnout::gpu
