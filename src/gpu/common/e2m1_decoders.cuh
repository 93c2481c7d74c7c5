// The decoders of MXFP4 and NVFP4. Both lay a code on the bits of a wider float, where it reads as its value
// times a tiny power of two, the subnormal code too.
#pragma once

#include <cuda_fp8.h>

#include "gpu/common/decoder.cuh"

namespace turnout::gpu {

/// The bits of `set` under `mask`, and of `clear` elsewhere. Left to itself, the compiler folds the mask into
/// later ones and spends more instructions.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t bits = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(set), "r"(mask), "r"(clear));
  return bits;
}

/// Each even nibble, then each odd one, as a byte: its sign on top, its magnitude from bit `Shift` up.
template <int Shift>
__device__ inline uint2 e2m1_bytes(uint32_t word) {
  constexpr uint32_t signs = 0x80808080U;
  constexpr uint32_t magnitudes = 0x07070707U << Shift;
  return {(word << Shift & magnitudes) | (word << 4 & signs),
          (word >> (4 - Shift) & magnitudes) | (word & signs)};
}

/// Eight codes in nibble order, times 2^-126 in bf16 or 2^-14 in fp16; or the even then the odd ones, times
/// 2^-6, in e4m3.
template <DType Type>
__device__ inline void spread_e2m1(uint32_t word, uint32_t (&out)[4]) {
  if constexpr (Type == DType::bf16) {
    // Of each byte: the high nibble's sign goes to bit 15 and its magnitude to bits 6 to 8, where bf16 wants
    // them, and the low nibble's go four bits lower.
    const uint32_t low = select_bits(0x88008800U, word << 8, word << 2);
    const uint32_t high = select_bits(0x88008800U, word, word >> 6);
    const uint32_t spread[4] = {low << 4, low, high << 4, high};
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i] = spread[i] & 0x81C081C0U;
  } else if constexpr (Type == DType::fp16) {
    const uint2 bytes = e2m1_bytes<1>(word);
    out[0] = __byte_perm(bytes.x, 0, 0x2404);
    out[1] = __byte_perm(bytes.y, 0, 0x2404);
    out[2] = bytes.x & 0xFF00FF00U;
    out[3] = bytes.y & 0xFF00FF00U;
  } else {
    const uint2 bytes = e2m1_bytes<2>(word);
    out[0] = bytes.x;
    out[1] = bytes.y;
  }
}

/// A span whose four scales a row multiply its decoded codes.
template <DType Type, int Rows>
class FoldingSpan {
 public:
  __device__ void decode(const BlockWords (&words)[Rows], int block, uint32_t (&out)[Rows][4]) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      spread_e2m1<Type>(words[row].x, out[row]);
      scale(out[row], Pair<Type>::repeat(block % 2 == 0 ? factors_[row][0] : factors_[row][1], block / 2));
    }
  }

 protected:
  static __device__ void scale(uint32_t (&pairs)[4], uint32_t factor) {
#pragma unroll
    for (uint32_t& pair : pairs) pair = Pair<Type>::multiply(pair, factor);
  }

  /// Blocks 0 and 2, then 1 and 3.
  uint32_t factors_[Rows][2];
};

/// Neither fp16 nor e4m3 can hold every scale, so there they are applied to the sums.
template <DType Type, DType Operand = Type>
struct Mxfp4 : DecoderTraits<Type, 4, Scaling::promoted, span_blocks, Operand> {
  static constexpr float output_factor = Operand == DType::fp16 ? 0x1p14F : 0x1p6F;

  template <int Rows>
  class Span {
   public:
    Span() = default;
    __device__ explicit Span(const ScaleWindow (&windows)[Rows]) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) bytes_[row] = windows[row].four_bytes();
    }

    __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) spread_e2m1<Operand>(words[row].x, out[row]);
    }

    [[nodiscard]] __device__ float factor(int row, int block) const {
      return e8m0_value(bytes_[row] >> 8 * block & 255U);
    }

   private:
    uint32_t bytes_[Rows];
  };
};

template <>
struct Mxfp4<DType::bf16, DType::bf16> : DecoderTraits<DType::bf16, 4, Scaling::folded, span_blocks> {
  /// For a scale byte below 128, one multiply by 2^126 * scale finishes a code. A warp that meets a larger
  /// byte takes two multiplies for that span.
  template <int Rows>
  class Span : public FoldingSpan<dtype, Rows> {
   public:
    Span() = default;
    __device__ explicit Span(const ScaleWindow (&windows)[Rows]) {
      uint32_t all = 0;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        bytes_[row] = windows[row].four_bytes();
        all |= bytes_[row];
      }
      large_ = __any_sync(whole_warp, static_cast<int>((all & 0x80808080U) != 0)) != 0;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const uint32_t exponents = large_ ? 0xFDFDFDFDU : bytes_[row] + 0x7E7E7E7EU;
        this->factors_[row][0] = exponents << 7 & 0x7F807F80U;
        this->factors_[row][1] = exponents >> 1 & 0x7F807F80U;
      }
    }

    /// The same for a whole warp.
    [[nodiscard]] __device__ bool needs_rescale() const { return large_; }

    __device__ void rescale(int block, uint32_t (&pairs)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        this->scale(pairs[row], Pair<dtype>::repeat(bits_of(e8m0_value(bytes_[row] >> 8 * block & 255U)), 1));
      }
    }

   private:
    uint32_t bytes_[Rows];
    bool large_;
  };
};

/// A code times an e4m3 scale has six significant bits, and with these powers of two is always in range.
template <DType Type>
struct Nvfp4 : DecoderTraits<Type, 4, Scaling::folded, 2 * span_blocks> {
  static constexpr bool has_global_scale = true;
  static constexpr float output_factor = Type == DType::bf16 ? 0x1p8F : 0x1p7F;

  template <int Rows>
  class Span : public FoldingSpan<Type, Rows> {
   public:
    Span() = default;
    __device__ explicit Span(const ScaleWindow (&windows)[Rows]) {
      // A block has two scales, and threads 2 and 3 of a quad hold its second 16 columns.
      const uint32_t own = lane_index() % 4 < 2 ? 0x6240U : 0x7351U;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const uint32_t codes = __byte_perm(windows[row].four_bytes(0), windows[row].four_bytes(1), own);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float2 scales = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes >> 16 * i, __NV_E4M3));
          constexpr float lift = Type == DType::bf16 ? 0x1p118F : 0x1p7F;
          this->factors_[row][i] = Pair<Type>::pack(scales.x * lift, scales.y * lift);
        }
      }
    }
  };
};

}  // namespace turnout::gpu
