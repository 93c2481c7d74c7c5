// The decoders of MXFP4 and NVFP4. Both lay a code on the bits of a wider float, where it reads as its value
// times a tiny power of two, the subnormal code too.
#pragma once

#include <cuda_fp8.h>

#include "gpu/dequant/decoder.cuh"
#include "gpu/dequant/nibbles.cuh"

namespace turnout::gpu {

/// Byte i of the result is the byte of {low, high} that nibble i of `selector` names.
__device__ inline uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

/// Past this, a code's e4m3 form would be subnormal.
inline constexpr uint32_t max_fp8_drop = 11;

/// Eight codes in order as e4m3, times 2^(6 - drop).
__device__ inline void e2m1_to_fp8(uint32_t word, uint32_t drop, uint32_t (&out)[4]) {
  const uint32_t small = 0x6C686000U - drop * 0x08080800U;
  const uint32_t large = 0x7C787470U - drop * 0x08080808U;
  const uint32_t magnitudes = word & 0x77777777U;
  out[0] =
      select_bits(0x80808080U, __byte_perm(word << 4, word, 0x5140), look_up_bytes(small, large, magnitudes));
  out[1] = select_bits(0x80808080U, __byte_perm(word << 4, word, 0x7362),
                       look_up_bytes(small, large, magnitudes >> 16));
}

/// A span whose four E8M0 scales a row multiply its sums.
template <int Rows>
class E8m0Span {
 public:
  E8m0Span() = default;
  __device__ explicit E8m0Span(const StagedScales (&windows)[Rows]) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) bytes_[row] = windows[row].four_bytes();
  }

  [[nodiscard]] __device__ float factor(int row, int block) const {
    return e8m0_value(bytes_[row] >> 8 * block & 255U);
  }

 protected:
  uint32_t bytes_[Rows];
};

/// Not const, so that no compiler knows them; a template, so that only the modules that use them hold them.
template <int Rows>
static __constant__ uint32_t powers_of_two[9] = {1, 2, 4, 8, 16, 32, 64, 128, 256};

/// Prefill, which takes four rows at once, shifts by multiplying. ptxas would give some of its shifts to the
/// pipe that all the masks go through, which costs 2 to 3%.
template <int Rows>
struct ShiftsFor {
  static __device__ uint32_t left(uint32_t value, int bits) {
    if constexpr (Rows == 4) {
      return value * powers_of_two<Rows>[bits];
    } else {
      return value << bits;
    }
  }
};

/// A span whose four scales a row multiply its decoded codes.
template <DType Type, int Rows>
class FoldingSpan {
 public:
  __device__ void decode(const BlockWords (&words)[Rows], int block, uint32_t (&out)[Rows][4]) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      spread_e2m1<Type, ShiftsFor<Rows>>(words[row].x, out[row]);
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

/// fp16 cannot hold every scale, so they are applied to the sums.
template <DType Type>
struct Mxfp4 : DecoderTraits<Type, 4, Scaling::promoted, k_tile_blocks> {
  static constexpr float output_factor = 0x1p14F;

  template <int Rows>
  struct Fragment : E8m0Span<Rows> {
    using E8m0Span<Rows>::E8m0Span;

    __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) spread_e2m1<Type>(words[row].x, out[row]);
    }
  };
};

/// MXFP4 for the FP8 tensor cores.
template <DType Type>
struct Mxfp4ToFp8 : DecoderTraits<Type, 4, Scaling::promoted, k_tile_blocks, DType::e4m3> {
  static constexpr float output_factor = 0x1p-6F;

  template <int Rows>
  struct Fragment : E8m0Span<Rows> {
    using E8m0Span<Rows>::E8m0Span;

    __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) e2m1_to_fp8(words[row].x, 0, out[row]);
    }
  };
};

template <>
struct Mxfp4<DType::bf16> : DecoderTraits<DType::bf16, 4, Scaling::folded, k_tile_blocks> {
  /// For a scale byte below 128, one multiply by 2^126 * scale finishes a code. A warp that meets a larger
  /// byte takes a second multiply for that span, by what each scale has above 1.
  template <int Rows>
  class Fragment : public FoldingSpan<dtype, Rows> {
   public:
    Fragment() = default;
    __device__ explicit Fragment(const StagedScales (&windows)[Rows]) {
      uint32_t all = 0;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        bytes_[row] = windows[row].four_bytes();
        all |= bytes_[row];
      }
      large_ = __any_sync(full_mask, static_cast<int>((all & 0x80808080U) != 0)) != 0;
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
        this->scale(pairs[row], rest == 255 ? 0x7FC07FC0U : rest * 0x00800080U);
      }
    }

   private:
    /// Of the byte in each half, capped at 127.
    static __device__ uint32_t capped_factors(uint32_t bytes) {
      return __vminu2(ShiftsFor<Rows>::left(bytes, 7) + 0x3F003F00U, 0x7E807E80U);
    }

    uint32_t bytes_[Rows];
    bool large_;
  };
};

/// A code times an e4m3 scale has six significant bits, and with these powers of two is always in range.
template <DType Type>
struct Nvfp4 : DecoderTraits<Type, 4, Scaling::folded, 2 * k_tile_blocks> {
  static constexpr bool has_global_scale = true;
  static constexpr float output_factor = Type == DType::bf16 ? 0x1p8F : 0x1p7F;

  template <int Rows>
  class Fragment : public FoldingSpan<Type, Rows> {
   public:
    Fragment() = default;
    __device__ explicit Fragment(const StagedScales (&windows)[Rows]) {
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
