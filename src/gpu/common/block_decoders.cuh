// The decoders of FP8 and int4, whose scales come in any block size and float type.
#pragma once

#include <cuda_fp8.h>

#include "gpu/common/decoder.cuh"

namespace turnout::gpu {

/// Divides by multiplying. Exact for a dividend and a divisor of up to 2^19.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint64_t divisor) : inverse_(ceil_div(uint64_t{1} << 40, divisor)) {}

  [[nodiscard]] __device__ uint32_t divide(uint32_t value) const { return value * inverse_ >> 40; }

 private:
  uint64_t inverse_;
};

/// Finds a weight's scales. Thread t of a quad reads that of block t of a span.
struct BlockScales {
  ByteRows scales;
  Divisor block_rows;
  Divisor block_width;
  int last_column;
  int scale_bytes;
  /// One scale covers a whole span of a row.
  bool span_wide;

  static BlockScales of(const WeightData& weight) {
    return {weight.scales,
            Divisor(weight.block_rows),
            Divisor(weight.block_columns),
            weight.columns - 1,
            size_of(weight.scales.dtype),
            weight.block_columns % span_columns == 0 || weight.block_columns >= weight.columns};
  }

  [[nodiscard]] __device__ const uint8_t* row(int expert, int index) const {
    return scales.data + expert * scales.expert_stride +
           uint64_t{block_rows.divide(index)} * static_cast<uint32_t>(scales.row_stride);
  }

  /// From a row's first scale to that of `column`, or of the last column.
  [[nodiscard]] __device__ uint32_t offset(int column) const {
    return block_width.divide(min(column, last_column)) * scale_bytes;
  }

  [[nodiscard]] __device__ uint32_t own_offset(int span_column) const {
    return offset(span_column + lane_index() % 4 * block_columns);
  }

  /// The bits at `address`, to be read well before their value is needed.
  [[nodiscard]] __device__ uint32_t load(const uint8_t* address) const {
    if (scale_bytes == 4) return __ldg(reinterpret_cast<const uint32_t*>(address));
    return scale_bytes == 2 ? __ldg(reinterpret_cast<const uint16_t*>(address)) : __ldg(address);
  }

  [[nodiscard]] __device__ float value(uint32_t bits) const {
    return scale_bytes == 1 ? e8m0_value(bits) : float_of(bits, scales.dtype);
  }
};

template <class Decoder, int Rows>
class DirectSpan {
 public:
  DirectSpan() = default;
  __device__ DirectSpan(const BlockScales& scales, const uint32_t (&bits)[Rows]) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) own_[row] = scales.value(bits[row]);
  }

  __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) Decoder::decode(words[row], out[row]);
  }

  [[nodiscard]] __device__ float factor(int row, int block) const {
    return __shfl_sync(whole_warp, own_[row], block, 4);
  }

 private:
  float own_[Rows];
};

template <DType Type, DType Operand = Type>
struct Fp8 : DecoderTraits<Type, 8, Scaling::promoted, 0, Operand> {
  template <int Rows>
  using Span = DirectSpan<Fp8, Rows>;

  static __device__ void decode(BlockWords words, uint32_t (&out)[4]) {
    if constexpr (Operand == DType::e4m3) {
      out[0] = words.x;
      out[1] = words.y;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const __half2 pair = __nv_cvt_fp8x2_to_halfraw2((i < 2 ? words.x : words.y) >> i % 2 * 16, __NV_E4M3);
        const float2 wide = __half22float2(pair);
        // Four significant bits, so the top of an fp32 is the bf16.
        out[i] = Type == DType::fp16 ? Pair<DType::fp16>::bits(pair)
                                     : __byte_perm(bits_of(wide.x), bits_of(wide.y), 0x7632);
      }
    }
  }
};

template <DType Type>
struct Int4 : DecoderTraits<Type, 4, Scaling::promoted> {
  template <int Rows>
  using Span = DirectSpan<Int4, Rows>;

  static __device__ void decode(BlockWords words, uint32_t (&out)[4]) {
    // 128 in bf16 and 1024 in fp16, whose last mantissa bit is worth 1.
    constexpr uint32_t base = Type == DType::bf16 ? 0x43004300U : 0x64006400U;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = Pair<Type>::subtract((words.x >> 4 * i & 0x000F000FU) | base, base + 0x00080008U);
  }
};

}  // namespace turnout::gpu
