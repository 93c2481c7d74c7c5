// The SIMD layer for AVX2 with FMA and F16C: 16 registers of 8 floats. generic.cpp says what each name means.
#include "cpu/simd/prelude.h"

#ifdef __x86_64__
TURNOUT_BEGIN_TARGET("avx2,fma,f16c")
namespace turnout::cpu {
namespace {

constexpr int lanes = 8;
constexpr int panel_rows = 4;
constexpr int panel_tokens = 3;
constexpr int span_columns = 1024;

using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Quad = float __attribute__((vector_size(16)));
using Block = std::array<Vec, block_columns / lanes>;

TURNOUT_INLINE Vec splat(float value) { return _mm256_set1_ps(value); }
TURNOUT_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

TURNOUT_INLINE Quad sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const Vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const Vec all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

/// Costs a load, and no arithmetic.
TURNOUT_INLINE __m256i in_both_halves(const uint8_t* bytes) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(as<__m128i>(bytes)));
}

TURNOUT_INLINE Vec load_bf16(const uint8_t* bytes) {
  const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(in_both_halves(bytes), spread));
}

TURNOUT_INLINE Vec load_fp16(const uint8_t* bytes) {
  return _mm256_cvtph_ps(_mm_loadu_si128(as<__m128i>(bytes)));
}

TURNOUT_INLINE Block load_e4m3_as_fp16(const uint8_t* bytes) {
  Block values;
  TURNOUT_UNROLL for (int64_t half = 0; half < 2; ++half) {
    const __m128i codes = _mm_loadu_si128(as<__m128i>(bytes + 16 * half));
    // Bit 14 starts as a copy of the sign, and must end as 1 for NaN alone: only NaN carries into it.
    const __m256i fields = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
    const __m256i fp16 =
        fields ^ (_mm256_add_epi16(fields, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000));
    values[2 * half] = _mm256_cvtph_ps(_mm256_castsi256_si128(fp16));
    values[2 * half + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(fp16, 1));
  }
  return values;
}

/// The two bytes of each value in bf16, apart, since a shuffle looks up single bytes.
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
  return _mm256_shuffle_epi8(in_both_halves(table.data()), codes);
}

TURNOUT_INLINE Block look_up(const uint8_t* bytes, const NibbleTable& first, const NibbleTable& second) {
  const __m256i codes = _mm256_srlv_epi32(in_both_halves(bytes), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) &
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

#include "cpu/simd/kernels-inl.h"

#include "cpu/simd/int8-inl.h"

}  // namespace

const IntegerProducts avx2_integer_products{int8_position, pack_int8, multiply_int8};
const InstructionSet avx2_set{position, multiply, activate, tile_steps, &avx2_integer_products};

}  // namespace turnout::cpu
TURNOUT_END_TARGET
#endif
