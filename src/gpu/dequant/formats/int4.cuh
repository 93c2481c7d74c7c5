// int4 weights, stored as value + 8, whose scales come in any block size and float type.
#pragma once

#include "gpu/dequant/fragments.cuh"

namespace turnout::gpu {

template <DType Type>
struct FormatDecoder<Format::int4, Type> : DecoderTraits<Format::int4, Type, Scaling::promoted> {
  template <int Rows>
  using Fragment = PromotedFragment<FormatDecoder, Rows>;

  /// A code goes into the mantissa of 128 in bf16, or of 1024 in fp16, whose last bit is worth 1.
  static __device__ void convert(BlockWords words, uint32_t (&out)[4]) {
    constexpr uint32_t base = Type == DType::bf16 ? 0x43004300U : 0x64006400U;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = Pair<Type>::subtract(select_bits(0x000F000FU, words.x >> 4 * i, base), base + 0x00080008U);
  }
};

}  // namespace turnout::gpu
