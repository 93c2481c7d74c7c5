// MXFP4 weights: E2M1 codes with an E8M0 scale for each 32 columns.
#pragma once

#include "gpu/dequant/e2m1_pairs.cuh"

namespace turnout::gpu {

/// To fp16, which cannot hold every scale, so scales are promoted.
template <>
struct FormatDecoder<Format::mxfp4, DType::fp16>
    : DecoderTraits<Format::mxfp4, DType::fp16, Scaling::promoted, 1> {
  static constexpr float output_factor = 0x1p14F;

  template <int Rows>
  using Fragment = PromotedFragment<FormatDecoder, Rows>;

  static __device__ void convert(BlockWords words, uint32_t (&out)[4]) { e2m1_pairs<dtype>(words.x, out); }
  static __device__ float scale_value(uint32_t bits) { return e8m0_value(bits); }
};

/// To e4m3, by an `E2m1Table`.
template <DType Type>
struct FormatDecoder<Format::mxfp4, Type, DType::e4m3>
    : DecoderTraits<Format::mxfp4, Type, Scaling::promoted, 1, DType::e4m3> {
  static constexpr float output_factor = 0x1p-6F;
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
