// The SIMD layer for AVX2 with FMA and F16C: 16 registers of 8 floats. generic.cpp says what each name means.
#include "cpu/simd/target.h"

#ifdef __x86_64__
TURNOUT_BEGIN_TARGET("avx2,fma,f16c")
namespace turnout::cpu {
namespace {

#include "cpu/simd/vec256-inl.h"

constexpr int lanes = 8;
constexpr int panel_rows = 4;
constexpr int panel_tokens = 3;
constexpr int k_tile_columns = 1024;

using Vec = F32x8;
using Ints = I32x8;
using Fragment = std::array<Vec, block_columns / lanes>;

TURNOUT_INLINE Vec splat(float value) { return _mm256_set1_ps(value); }
TURNOUT_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

/// Costs a load, and no arithmetic.
TURNOUT_INLINE __m256i broadcast_128(const uint8_t* bytes) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(as<__m128i>(bytes)));
}

TURNOUT_INLINE Vec load_bf16(const uint8_t* bytes) {
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(broadcast_128(bytes), spread));
}

TURNOUT_INLINE Vec load_fp16(const uint8_t* bytes) {
  return _mm256_cvtph_ps(_mm_loadu_si128(as<__m128i>(bytes)));
}

template <DType Fp8>
TURNOUT_INLINE Fragment load_fp8_as_fp16(const uint8_t* bytes) {
  Fragment values;
  TURNOUT_UNROLL for (int64_t half = 0; half < 2; ++half) {
    const __m256i fp16 = fp8_to_fp16<Fp8>(bytes + 16 * half);
    values[2 * half] = _mm256_cvtph_ps(_mm256_castsi256_si128(fp16));
    values[2 * half + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(fp16, 1));
  }
  return values;
}

/// The low and the high byte of each value in bf16, since a shuffle looks up single bytes.
struct alignas(32) NibbleTable {
  std::array<uint8_t, 16> low;
  std::array<uint8_t, 16> high;
};

NibbleTable make_table(const NibbleValues& values) {
  NibbleTable table{};
  for (size_t code = 0; code < values.size(); ++code) {
    table.low[code] = static_cast<uint8_t>(bits_of(values[code]) >> 16);
    table.high[code] = static_cast<uint8_t>(bits_of(values[code]) >> 24);
  }
  return table;
}

TURNOUT_INLINE __m256i shuffle(const std::array<uint8_t, 16>& table, __m256i codes) {
  return _mm256_shuffle_epi8(broadcast_128(table.data()), codes);
}

TURNOUT_INLINE Fragment lookup(const uint8_t* bytes, const NibbleTable& first, const NibbleTable& second) {
  const __m256i codes = _mm256_srlv_epi32(broadcast_128(bytes), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) &
                        _mm256_set1_epi8(15);
  const __m256i a = _mm256_unpacklo_epi8(shuffle(first.low, codes), shuffle(first.high, codes));
  const __m256i b = _mm256_unpackhi_epi8(shuffle(second.low, codes), shuffle(second.high, codes));
  const __m256i top = _mm256_set1_epi32(~0xFFFF);
  return {_mm256_castsi256_ps(_mm256_slli_epi32(a, 16)), _mm256_castsi256_ps(a & top),
          _mm256_castsi256_ps(_mm256_slli_epi32(b, 16)), _mm256_castsi256_ps(b & top)};
}

constexpr int nibble_position(int column) {
  return column / 16 * 16 + column / 2 % 2 * 8 + column % 2 * 4 + column % 16 / 4;
}

// The rest is for gemm/int8-inl.h. A vector holds one row here, and two in AVX-512.

constexpr int int8_tile_tokens = 2;

TURNOUT_INLINE Ints join_rows(const std::array<I32x8, 1>& rows) { return rows[0]; }
TURNOUT_INLINE F32x8 row_of(Vec values, int /*row*/) { return values; }
/// The same 256 bits for every row of a vector.
TURNOUT_INLINE Vec load_for_each_row(const void* bytes) { return _mm256_loadu_ps(as<float>(bytes)); }

/// Within each 128 bits, interleaves the 32-bit words of one half of `a` and of `b`.
TURNOUT_INLINE Ints interleave_words(Ints a, Ints b, int half) {
  return ints(half == 0 ? _mm256_unpacklo_epi32(raw(a), raw(b)) : _mm256_unpackhi_epi32(raw(a), raw(b)));
}

/// The same for pairs of words.
TURNOUT_INLINE Ints interleave_pairs(Ints a, Ints b, int half) {
  return ints(half == 0 ? _mm256_unpacklo_epi64(raw(a), raw(b)) : _mm256_unpackhi_epi64(raw(a), raw(b)));
}

TURNOUT_INLINE Ints lookup_bytes(const std::array<uint8_t, 16>& table, Ints codes) {
  return ints(shuffle(table, raw(codes)));
}

/// Multiplies unsigned by signed bytes, and adds two neighbouring results to each 16-bit lane.
TURNOUT_INLINE Ints multiply_add_bytes(Ints acc, Ints weights, Ints inputs) {
  return ints(_mm256_add_epi16(raw(acc), _mm256_maddubs_epi16(raw(weights), raw(inputs))));
}

/// Adds the two 16-bit halves of each lane.
TURNOUT_INLINE Vec sum_halves(Ints acc) {
  return _mm256_cvtepi32_ps(_mm256_madd_epi16(raw(acc), _mm256_set1_epi16(1)));
}

#include "cpu/simd/kernels-inl.h"

#include "cpu/simd/gemm/int8-inl.h"

}  // namespace

const InstructionSet avx2_set{position, run_gemm,       activate,     rms_norm_row,
                              tile_ops, dequantize_row, &integer_gemm};

}  // namespace turnout::cpu
TURNOUT_END_TARGET
#endif
