// int4 weights, stored as value + 8 or value + a zero point. Their scales come in any block size and float
// type.
#pragma once

#include "gpu/dequant/fragments.cuh"

namespace turnout::gpu {

/// A code goes into the mantissa of 128 in bf16, or of 1024 in fp16, whose last bit is worth 1.
template <DType Type>
struct Int4Codes {
  static constexpr uint32_t base = Type == DType::bf16 ? 0x43004300U : 0x64006400U;

  /// What `convert` subtracts for the zero point in a byte's low four bits.
  static __device__ uint32_t offsets_of(uint32_t byte) {
    return select_bits(0x000F000FU, byte * 0x10001U, base);
  }

  static __device__ void convert(BlockWords words, uint32_t (&out)[4],
                                 uint32_t offsets = base + 0x00080008U) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = Pair<Type>::subtract(select_bits(0x000F000FU, words.x >> 4 * i, base), offsets);
  }
};

template <DType Type>
struct FormatDecoder<Format::int4, Type> : DecoderTraits<Format::int4, Type, Scaling::promoted>,
                                           Int4Codes<Type> {
  template <int Rows>
  using Fragment = PromotedFragment<FormatDecoder, Rows>;
};

template <DType Type>
struct FormatDecoder<Format::int4_zeros, Type> : DecoderTraits<Format::int4_zeros, Type, Scaling::promoted>,
                                                 Int4Codes<Type> {
  template <int Rows>
  class Fragment : public PromotedFragment<FormatDecoder, Rows> {
   public:
    /// Lane t of each four brings the scale and the zero point of block t.
    __device__ Fragment(const FloatReader& reader, const uint32_t (&bits)[Rows],
                        const uint32_t (&zeros)[Rows])
        : PromotedFragment<FormatDecoder, Rows>(reader, bits) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) offsets_[row] = Int4Codes<Type>::offsets_of(zeros[row]);
    }

    [[nodiscard]] __device__ Fragment for_block(int block) const {
      Fragment fragment = *this;
#pragma unroll
      for (uint32_t& offsets : fragment.offsets_) offsets = matrix::from_quarter(offsets, block);
      return fragment;
    }

    __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) Int4Codes<Type>::convert(words[row], out[row], offsets_[row]);
    }

   private:
    uint32_t offsets_[Rows];
  };
};

}  // namespace turnout::gpu
