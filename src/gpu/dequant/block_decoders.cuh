// The decoders of FP8 and int4, whose scales come in any block size and float type.
#pragma once

#include "gpu/dequant/block_scales.cuh"
#include "gpu/dequant/e4m3_pairs.cuh"
#include "gpu/dequant/nibbles.cuh"

namespace turnout::gpu {

template <class Decoder, int Rows>
class DirectSpan {
 public:
  DirectSpan() = default;
  __device__ DirectSpan(const FloatReader& reader, const uint32_t (&bits)[Rows]) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) own_[row] = reader.scale(bits[row]);
  }

  __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) Decoder::decode(words[row], out[row]);
  }

  [[nodiscard]] __device__ float factor(int row, int block) const {
    return __shfl_sync(full_mask, own_[row], block, 4);
  }

  /// Where one scale covers the span.
  [[nodiscard]] __device__ float k_tile_factor(int row) const { return own_[row]; }

 private:
  float own_[Rows];
};

template <DType Type, DType Operand = Type>
struct Fp8 : DecoderTraits<Type, 8, Scaling::promoted, 0, Operand> {
  template <int Rows>
  using Fragment = DirectSpan<Fp8, Rows>;

  static __device__ void decode(BlockWords words, uint32_t (&out)[4]) {
    if constexpr (Operand == DType::e4m3) {
      out[0] = words.x;
      out[1] = words.y;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) out[i] = e4m3_pair<Type>(i < 2 ? words.x : words.y, i % 2);
    }
  }
};

template <DType Type>
struct Int4 : DecoderTraits<Type, 4, Scaling::promoted> {
  template <int Rows>
  using Fragment = DirectSpan<Int4, Rows>;

  static __device__ void decode(BlockWords words, uint32_t (&out)[4]) { spread_int4<Type>(words.x, out); }
};

}  // namespace turnout::gpu
