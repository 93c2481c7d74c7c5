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

  /// The same for one of four zero points, whose bytes hold nothing else.
  static __device__ uint32_t offsets_in(uint32_t bytes, uint32_t index) {
    return byte_perm(bytes, base, selector_of(index));
  }

  static __device__ uint32_t selector_of(uint32_t index) { return 0x5050 + 0x0101 * index; }

  static __device__ void convert(BlockWords words, uint32_t (&out)[4],
                                 uint32_t offsets = base + 0x00080008U) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = Pair<Type>::subtract(select_bits(0x000F000FU, words.x >> 4 * i, base), offsets);
  }
};

/// Of four loaded bytes, for `offsets_in`.
__device__ inline uint32_t zero_points_of(const uint32_t (&bytes)[4]) {
  return byte_perm(byte_perm(bytes[0], bytes[1], 0x40), byte_perm(bytes[2], bytes[3], 0x40), 0x5410) &
         0x0F0F0F0FU;
}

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
    /// Lane t of each four brings block t's scales, and its zero points in a byte for each row.
    __device__ Fragment(const FloatReader& reader, const uint32_t (&bits)[Rows], uint32_t zeros)
        : PromotedFragment<FormatDecoder, Rows>(reader, bits), zeros_(zeros) {}

    [[nodiscard]] __device__ Fragment for_block(int block) const {
      Fragment fragment = *this;
      fragment.zeros_ = matrix::from_quarter(zeros_, block);
      return fragment;
    }

    __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row)
        Int4Codes<Type>::convert(words[row], out[row], Int4Codes<Type>::offsets_in(zeros_, row));
    }

   private:
    uint32_t zeros_;
  };
};

}  // namespace turnout::gpu
