// MXFP4's scales folded into fp16 operands, as far as those hold them. Only Hopper's prefill has this.
#pragma once

#include "gpu/dequant/e2m1_pairs.cuh"

namespace turnout::gpu {

/// What `FoldedFragment` needs of a decoder.
struct E2m1ToFp16 {
  static constexpr DType dtype = DType::fp16;

  template <class Shifts>
  static __device__ void convert(BlockWords words, uint32_t (&out)[4]) {
    e2m1_pairs<dtype>(words.x, out);
  }
};

/// Of four rows. The 25 scales from 2^-16 to 2^8 go into the operands, which are then the weights times 2^-7.
/// The least of those are subnormal, but exact. Any other block is an outlier, and gives zeros.
class WindowedFragment : public FoldedFragment<E2m1ToFp16, 4> {
 public:
  static constexpr DType dtype = E2m1ToFp16::dtype;
  /// What the accumulators count in, beside the decoder's `output_factor`.
  static constexpr float unit = 0x1p-7F;

  WindowedFragment() = default;
  __device__ explicit WindowedFragment(const StagedScales (&staged)[4]) {
    uint32_t outliers = 0;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const uint32_t bytes = staged[row].four_bytes();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // A byte in each half. The first sum's top bit says that it is not too small, the second's too large.
        const uint32_t pair = byte_perm(bytes, 0, 0x4240 + 0x0101 * i);
        const uint32_t within =
            (pair + (0x8000U - least) * each_half) & ~(pair + (0x7FFFU - most) * each_half);
        outliers |= ~within;
        const uint32_t exponents = (pair + (256 - zero_exponent) * each_half) & 31 * each_half;
        factors_[row][i] = (exponents & prmt(within, 0, 0xBB99)) << 10;
      }
    }
    has_outliers_ = any_in_wave((outliers & 0x80008000U) != 0);
  }

  /// The same for a whole warp.
  [[nodiscard]] __device__ bool has_outliers() const { return has_outliers_; }

  /// For `Outliers::add`.
  static __device__ float convert_outlier(uint32_t word, uint32_t scale, uint32_t (&out)[4]) {
    e2m1_pairs<dtype>(word, out);
    multiply_pairs<dtype>(out, Pair<dtype>::pack(1 / unit, 1 / unit));
    return scale >= least && scale <= most ? 0.0F : e8m0_value(scale);
  }

 private:
  static constexpr uint32_t each_half = 0x00010001U;
  /// As scale bytes.
  static constexpr uint32_t least = 111;
  static constexpr uint32_t most = 135;
  static constexpr uint32_t zero_exponent = most - 30;

  bool has_outliers_;
};

}  // namespace turnout::gpu
