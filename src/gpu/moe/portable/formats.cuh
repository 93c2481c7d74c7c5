// The weight formats of the portable kernel.
//
// A lane holds eight neighbouring values of each block of 32 columns, as `Codes`, and `decode` makes four
// pairs of them. A block's scale is read by `load_scale` and readied once by `prepare`. It is then either
// folded into the values, where that is exact, or promoted: the block's fp32 sums are multiplied by `factor`.
#pragma once

#include "gpu/dequant/block_scales.cuh"
#include "gpu/dequant/e4m3_pairs.cuh"
#include "gpu/dequant/nibbles.cuh"
#include "gpu/runtime/matrix_tile.cuh"

namespace turnout::gpu::portable::formats {

template <DType Type, class LaneCodes>
struct Traits {
  using Codes = LaneCodes;
  static constexpr DType dtype = Type;
  static constexpr int bits = sizeof(Codes);
  static constexpr bool transposed = false;
  static constexpr bool always_promoted = true;
  /// Then `must_promote` says which scales cannot be folded.
  static constexpr bool may_be_unfoldable = false;
  /// Undoes a power of two that decoding leaves in every weight.
  static constexpr float output_factor = 1.0F;

  static __device__ uint32_t scale_offset(const BlockScales& scales, int column) {
    return scales.offset(column);
  }
  static __device__ uint32_t load_scale(const BlockScales& scales, const uint8_t* address) {
    return scales.reader.load(address);
  }
  static __device__ bool must_promote(uint32_t /*scale*/) { return false; }
  static __device__ uint32_t prepare(const BlockScales& scales, uint32_t scale, bool /*promoted*/) {
    return bits_of(scales.reader.scale(scale));
  }
  static __device__ float factor(uint32_t prepared) { return float_from_bits(prepared); }
};

template <DType Type>
__device__ inline uint4 times(const uint32_t (&pairs)[4], uint32_t factors) {
  return {Pair<Type>::multiply(pairs[0], factors), Pair<Type>::multiply(pairs[1], factors),
          Pair<Type>::multiply(pairs[2], factors), Pair<Type>::multiply(pairs[3], factors)};
}

template <DType Type, bool Transposed>
struct Dense : Traits<Type, uint4> {
  static constexpr bool transposed = Transposed;
  static constexpr bool always_promoted = false;
};

template <DType Type>
struct Fp8 : Traits<Type, uint2> {
  static __device__ uint4 decode(uint2 codes, uint32_t /*prepared*/, bool /*promoted*/) {
    return e4m3_pairs<Type>(codes.x, codes.y);
  }
};

template <DType Type>
struct Int4 : Traits<Type, uint32_t> {
  static __device__ uint4 decode(uint32_t codes, uint32_t /*prepared*/, bool /*promoted*/) {
    uint32_t pairs[4];
    spread_int4<Type>(codes, pairs);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

/// In bf16, one multiply by 2^126 x scale finishes a code whose scale byte is below 128. fp16 holds too few
/// scales.
template <DType Type>
struct Mxfp4 : Traits<Type, uint32_t> {
  static constexpr bool always_promoted = Type == DType::fp16;
  static constexpr bool may_be_unfoldable = !always_promoted;
  static constexpr float output_factor = Type == DType::fp16 ? 0x1p14F : 1.0F;

  static __device__ uint32_t scale_offset(const BlockScales& /*scales*/, uint32_t column) {
    return column / 32;
  }
  static __device__ uint32_t load_scale(const BlockScales& /*scales*/, const uint8_t* address) {
    return __ldg(address);
  }
  static __device__ bool must_promote(uint32_t scale) { return scale >= 128; }
  static __device__ uint32_t prepare(const BlockScales& /*scales*/, uint32_t scale, bool promoted) {
    return promoted ? bits_of(e8m0_value(scale)) : (scale + 126) * 0x00800080U;
  }

  static __device__ uint4 decode(uint32_t codes, uint32_t prepared, bool promoted) {
    uint32_t pairs[4];
    spread_e2m1<Type>(codes, pairs);
    if constexpr (Type == DType::fp16) return {pairs[0], pairs[1], pairs[2], pairs[3]};
    return times<Type>(pairs, promoted ? 0x7E807E80U : prepared);
  }
};

/// A block has two scales. A code times one has six significant bits, and with these powers of two is in
/// range.
template <DType Type>
struct Nvfp4 : Traits<Type, uint32_t> {
  static constexpr bool always_promoted = false;
  static constexpr float output_factor = Type == DType::bf16 ? 0x1p8F : 0x1p7F;

  static __device__ uint32_t scale_offset(const BlockScales& /*scales*/, uint32_t column) {
    return column / 16;
  }
  static __device__ uint32_t load_scale(const BlockScales& /*scales*/, const uint8_t* address) {
    return __ldg(reinterpret_cast<const uint16_t*>(address));
  }
  static __device__ uint32_t prepare(const BlockScales& /*scales*/, uint32_t scale, bool /*promoted*/) {
    constexpr float lift = Type == DType::bf16 ? 0x1p118F : 0x1p7F;
    const float2 values = e4m3_values(scale, 0);
    return Pair<Type>::pack(values.x * lift, values.y * lift);
  }

  static __device__ uint4 decode(uint32_t codes, uint32_t prepared, bool /*promoted*/) {
    uint32_t pairs[4];
    spread_e2m1<Type>(codes, pairs);
    return times<Type>(pairs, byte_perm(prepared, 0, matrix::own_quarter() < 2 ? 0x1010 : 0x3232));
  }
  static __device__ float factor(uint32_t /*prepared*/) { return 1.0F; }
};

/// Calls `body` with a value of the weight's format.
template <class Body>
void with_format(const WeightData& weight, DType dtype, Body body) {
  with_dtype(dtype, [&]<DType Type>(std::integral_constant<DType, Type>) {
    switch (weight.format) {
      case Format::dense:
        return weight.column_stride == 1 ? body(Dense<Type, false>{}) : body(Dense<Type, true>{});
      case Format::mxfp4:
        return body(Mxfp4<Type>{});
      case Format::fp8:
        return body(Fp8<Type>{});
      case Format::nvfp4:
        return body(Nvfp4<Type>{});
      case Format::int4:
        return body(Int4<Type>{});
    }
  });
}

}  // namespace turnout::gpu::portable::formats
