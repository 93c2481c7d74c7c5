// FP8 (e4m3) weights, whose scales come in any block size and float type.
#pragma once

#include "gpu/dequant/e4m3_pairs.cuh"
#include "gpu/dequant/fragments.cuh"

namespace turnout::gpu {

template <DType Type, DType Operand>
struct FormatDecoder<Format::fp8, Type, Operand>
    : DecoderTraits<Format::fp8, Type, Scaling::promoted, 0, Operand> {
  template <int Rows>
  using Fragment = PromotedFragment<FormatDecoder, Rows>;

  static __device__ void convert(BlockWords words, uint32_t (&out)[4]) {
    if constexpr (Operand == DType::e4m3) {
      out[0] = words.x;
      out[1] = words.y;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) out[i] = e4m3_pair<Type>(i < 2 ? words.x : words.y, i % 2);
    }
  }
};

template <DType Type, DType Operand = Type>
using Fp8 = FormatDecoder<Format::fp8, Type, Operand>;

/// For the portable kernels only: see `with_portable_decoder`.
template <DType Type>
struct E4m3fnuzDecoder : DecoderTraits<Format::fp8, Type, Scaling::promoted> {
  static __device__ void convert(BlockWords words, uint32_t (&out)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = e4m3_pair<Type, DType::e4m3fnuz>(i < 2 ? words.x : words.y, i % 2);
  }
};

}  // namespace turnout::gpu
