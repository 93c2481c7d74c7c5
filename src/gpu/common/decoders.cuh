// A weight format is one decoder type, which the tensor-core kernels are templated on.
//
// Rows are decoded in blocks of 32 columns. Thread t of a quad holds word t of each 16 bytes, and a decoder
// turns a word into pairs of x's dtype. A decoder object serves `Rows` rows over one span of up to 128
// columns, whose scales it reads from shared memory.
#pragma once

#include "common/codes.h"
#include "gpu/common/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "turnout/weight.h"

namespace turnout::gpu {

inline constexpr int block_columns = 32;
inline constexpr int span_blocks = 4;

enum class Scaling : uint8_t {
  none,
  /// Code times scale is exact in x's dtype, so `decode` applies the scale.
  folded,
  /// `decode` gives bare codes, and each block's fp32 sums are multiplied by `factor`.
  promoted,
};

/// A row's scales as they were copied: whole aligned words, the span's first scale `offset` bytes in.
struct ScaleWindow {
  const uint32_t* words;
  uint32_t offset;

  [[nodiscard]] __device__ uint32_t four_bytes() const {
    return __funnelshift_r(words[offset / 4], words[offset / 4 + 1], 8 * offset);
  }
};

/// A word of eight 4-bit codes decodes to the pairs (0, 4), (1, 5), (2, 6), (3, 7), since those lie 16 bits
/// apart. This puts eight inputs in the same order.
__device__ inline uint4 in_nibble_order(uint4 inputs) {
  return {__byte_perm(inputs.x, inputs.z, 0x5410), __byte_perm(inputs.x, inputs.z, 0x7632),
          __byte_perm(inputs.y, inputs.w, 0x5410), __byte_perm(inputs.y, inputs.w, 0x7632)};
}

/// The bits of `set` under `mask`, and of `clear` elsewhere. Left to itself, the compiler folds the mask into
/// later ones and spends more instructions.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t bits = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(bits) : "r"(set), "r"(mask), "r"(clear));
  return bits;
}

/// A span whose `decode` may have to be followed by `rescale`.
template <class Span>
concept Rescales = requires(const Span& span) {
  span.needs_rescale();
};

template <DType Type>
struct Dense {
  static constexpr DType dtype = Type;
  static constexpr int bits = 16;
  static constexpr Scaling scaling = Scaling::none;
  static constexpr float output_factor = 1.0F;
};

struct Mxfp4Layout {
  static constexpr int bits = 4;

  /// The bytes of a row's scales that come before `column`, which starts a block.
  static constexpr __device__ int scale_bytes_before(unsigned column) { return column / block_columns; }
};

template <DType Type>
struct Mxfp4;

template <>
struct Mxfp4<DType::bf16> : Mxfp4Layout {
  static constexpr DType dtype = DType::bf16;
  static constexpr Scaling scaling = Scaling::folded;
  static constexpr float output_factor = 1.0F;

  /// A code laid on bf16's bits reads as value * 2^-126. For a scale byte below 128, one multiply by
  /// 2^126 * scale finishes it. A warp that meets a larger byte takes two multiplies for that span.
  template <int Rows>
  class Span {
   public:
    Span() = default;
    __device__ explicit Span(const ScaleWindow (&windows)[Rows]) {
      uint32_t all = 0;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        bytes_[row] = windows[row].four_bytes();
        all |= bytes_[row];
      }
      large_ = __any_sync(whole_warp, (all & 0x80808080U) != 0) != 0;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const uint32_t exponents = large_ ? 0xFDFDFDFDU : bytes_[row] + 0x7E7E7E7EU;
        factors_[row][0] = exponents << 7 & 0x7F807F80U;
        factors_[row][1] = exponents >> 1 & 0x7F807F80U;
      }
    }

    __device__ void decode(const uint32_t (&words)[Rows], int block, uint32_t (&pairs)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        // Of each byte: the high nibble's sign goes to bit 15 and its magnitude to bits 6 to 8, where bf16
        // wants them, and the low nibble's go four bits lower.
        const uint32_t word = words[row];
        const uint32_t low = select_bits(0x88008800U, word << 8, word << 2);
        const uint32_t high = select_bits(0x88008800U, word, word >> 6);
        const uint32_t spread[4] = {low << 4, low, high << 4, high};
        const uint32_t factor =
            Pair<dtype>::repeat(block % 2 == 0 ? factors_[row][0] : factors_[row][1], block / 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[row][i] = Pair<dtype>::multiply(spread[i] & 0x81C081C0U, factor);
      }
    }

    /// The same for a whole warp.
    [[nodiscard]] __device__ bool needs_rescale() const { return large_; }

    __device__ void rescale(int block, uint32_t (&pairs)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const uint32_t scale = Pair<dtype>::repeat(bits_of(e8m0_value(bytes_[row] >> 8 * block & 255U)), 1);
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[row][i] = Pair<dtype>::multiply(pairs[row][i], scale);
      }
    }

   private:
    uint32_t bytes_[Rows];
    /// Blocks 0 and 2, then 1 and 3.
    uint32_t factors_[Rows][2];
    bool large_;
  };
};

/// fp16 cannot hold every scale, so they are applied to the sums.
template <>
struct Mxfp4<DType::fp16> : Mxfp4Layout {
  static constexpr DType dtype = DType::fp16;
  static constexpr Scaling scaling = Scaling::promoted;
  /// A code laid on fp16's bits reads as value * 2^-14.
  static constexpr float output_factor = 0x1p14F;

  template <int Rows>
  class Span {
   public:
    Span() = default;
    __device__ explicit Span(const ScaleWindow (&windows)[Rows]) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) bytes_[row] = windows[row].four_bytes();
    }

    __device__ void decode(const uint32_t (&words)[Rows], int /*block*/, uint32_t (&pairs)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const uint32_t word = words[row];
        const uint32_t even = (word << 1 & 0x0E0E0E0EU) | (word << 4 & 0x80808080U);
        const uint32_t odd = (word >> 3 & 0x0E0E0E0EU) | (word & 0x80808080U);
        pairs[row][0] = __byte_perm(even, 0, 0x2404);
        pairs[row][1] = __byte_perm(odd, 0, 0x2404);
        pairs[row][2] = even & 0xFF00FF00U;
        pairs[row][3] = odd & 0xFF00FF00U;
      }
    }

    [[nodiscard]] __device__ float factor(int row, int block) const {
      return e8m0_value(bytes_[row] >> 8 * block & 255U);
    }

   private:
    uint32_t bytes_[Rows];
  };
};

/// Calls `body` with a value of the decoder for this format and dtype.
template <class Body>
void with_decoder(Format format, DType dtype, Body body) {
  with_dtype(dtype, [&](auto type) {
    if (format == Format::mxfp4) return body(Mxfp4<type.value>{});
    body(Dense<type.value>{});
  });
}

}  // namespace turnout::gpu
