// MXFP4 weights: E2M1 codes with an E8M0 scale for each 32 columns.
#pragma once

#include "gpu/dequant/e2m1_pairs.cuh"

namespace turnout::gpu {

/// With a larger `drop`, a code's e4m3 form would be subnormal.
inline constexpr uint32_t max_fp8_drop = 11;

/// Eight codes in order as e4m3, times 2^(6 - drop). Two registers are a table of the eight magnitudes.
__device__ inline void e2m1_to_fp8(uint32_t word, uint32_t drop, uint32_t (&out)[4]) {
  const uint32_t small = 0x6C686000U - drop * 0x08080800U;
  const uint32_t large = 0x7C787470U - drop * 0x08080808U;
  const uint32_t magnitudes = word & 0x77777777U;
  out[0] = select_bits(0x80808080U, byte_perm(word << 4, word, 0x5140), prmt(small, large, magnitudes));
  out[1] = select_bits(0x80808080U, byte_perm(word << 4, word, 0x7362), prmt(small, large, magnitudes >> 16));
}

/// To fp16 or e4m3. Neither can hold every scale, so scales are promoted.
template <DType Type, DType Operand>
struct FormatDecoder<Format::mxfp4, Type, Operand>
    : DecoderTraits<Format::mxfp4, Type, Scaling::promoted, 1, Operand> {
  static constexpr float output_factor = Operand == DType::e4m3 ? 0x1p-6F : 0x1p14F;

  template <int Rows>
  using Fragment = PromotedFragment<FormatDecoder, Rows>;

  static __device__ void convert(BlockWords words, uint32_t (&out)[4]) {
    if constexpr (Operand == DType::e4m3) {
      e2m1_to_fp8(words.x, 0, out);
    } else {
      e2m1_pairs<Type>(words.x, out);
    }
  }

  static __device__ float scale_value(uint32_t bits) { return e8m0_value(bits); }
};

/// To bf16. For a scale byte below 128, one multiply by 2^126 x scale finishes a code.
template <>
struct FormatDecoder<Format::mxfp4, DType::bf16>
    : DecoderTraits<Format::mxfp4, DType::bf16, Scaling::folded, 1> {
  static constexpr bool has_unfoldable_scales = true;
  static constexpr uint32_t folded_one = 0x7E807E80U;

  template <class Shifts = ShiftsFor<1>>
  static __device__ void convert(BlockWords words, uint32_t (&out)[4]) {
    e2m1_pairs<dtype, Shifts>(words.x, out);
  }

  static __device__ float scale_value(uint32_t bits) { return e8m0_value(bits); }
  static __device__ bool can_fold(uint32_t bits) { return bits < 128; }
  static __device__ uint32_t folded_scales(uint32_t bits) { return (bits + 126) * 0x00800080U; }

  /// Folds each scale up to 1. A warp that finds a larger one in a K tile multiplies again, by the rest.
  template <int Rows>
  class Fragment : public FoldedFragment<FormatDecoder, Rows> {
   public:
    Fragment() = default;
    __device__ explicit Fragment(const StagedScales (&staged)[Rows]) {
      uint32_t all = 0;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        bytes_[row] = staged[row].four_bytes();
        all |= bytes_[row];
      }
      large_ = any_in_wave((all & 0x80808080U) != 0);
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        this->factors_[row][0] = capped_factors(bytes_[row] & 0x00FF00FFU);
        this->factors_[row][1] = capped_factors(byte_perm(bytes_[row], 0, 0x4341));
      }
    }

    /// The same for a whole warp.
    [[nodiscard]] __device__ bool needs_rescale() const { return large_; }

    __device__ void rescale(int block, uint32_t (&pairs)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const uint32_t rest = max(byte_perm(bytes_[row], 0, 0x4440 + block), 127U);
        multiply_pairs<dtype>(pairs[row], rest == 255 ? 0x7FC07FC0U : rest * 0x00800080U);
      }
    }

   private:
    /// `folded_scales` of the byte in each half, capped at 127.
    static __device__ uint32_t capped_factors(uint32_t bytes) {
      return min_u16x2(ShiftsFor<Rows>::left(bytes, 7) + 0x3F003F00U, folded_one);
    }

    uint32_t bytes_[Rows];
    bool large_;
  };
};

template <DType Type>
using Mxfp4ToFp8 = FormatDecoder<Format::mxfp4, Type, DType::e4m3>;

}  // namespace turnout::gpu
