// The SIMD layer for AVX-512F and BW: 32 registers of 16 floats. generic.cpp says what each name means.
#include "cpu/simd/target.h"

#ifdef __x86_64__
TURNOUT_BEGIN_TARGET("avx512f,avx512bw,avx2,fma,f16c")
namespace turnout::cpu {
namespace {

#include "cpu/simd/vec256-inl.h"

constexpr int lanes = 16;
constexpr int panel_rows = 8;
constexpr int panel_tokens = 3;
constexpr int k_tile_columns = 768;

using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Fragment = std::array<Vec, block_columns / lanes>;

TURNOUT_INLINE Vec splat(float value) { return _mm512_set1_ps(value); }
TURNOUT_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

TURNOUT_INLINE F32x4 sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Vec all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
  const Vec halved = all + _mm512_shuffle_f32x4(all, all, 0xEE);
  return _mm512_castps512_ps128(halved) + _mm512_extractf32x4_ps(halved, 1);
}

TURNOUT_INLINE Vec load_bf16(const uint8_t* bytes) {
  const __m512i codes = _mm512_cvtepu16_epi32(_mm256_loadu_si256(as<__m256i>(bytes)));
  return _mm512_castsi512_ps(_mm512_slli_epi32(codes, 16));
}

TURNOUT_INLINE Vec load_fp16(const uint8_t* bytes) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(as<__m256i>(bytes)));
}

template <DType Fp8>
TURNOUT_INLINE Fragment load_fp8_as_fp16(const uint8_t* bytes) {
  return {_mm512_cvtph_ps(fp8_to_fp16<Fp8>(bytes)), _mm512_cvtph_ps(fp8_to_fp16<Fp8>(bytes + 16))};
}

struct alignas(64) NibbleTable {
  NibbleValues values;
};

NibbleTable make_table(const NibbleValues& values) { return {values}; }

/// 16 nibbles. The permutation reads only the low four bits of a lane, so none needs masking.
TURNOUT_INLINE Vec lookup_half(const uint8_t* bytes, const NibbleTable& table) {
  int64_t nibbles = 0;
  std::memcpy(&nibbles, bytes, sizeof nibbles);
  const __m512i shifts = _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28);
  return _mm512_permutexvar_ps(_mm512_srlv_epi32(_mm512_set1_epi64(nibbles), shifts),
                               _mm512_load_ps(table.values.data()));
}

TURNOUT_INLINE Fragment lookup(const uint8_t* bytes, const NibbleTable& first, const NibbleTable& second) {
  return {lookup_half(bytes, first), lookup_half(bytes + 8, second)};
}

constexpr int nibble_position(int column) { return column / 16 * 16 + column % 8 * 2 + column / 8 % 2; }

// The rest is for gemm/int8-inl.h. avx2.cpp says what each name means.

constexpr int int8_tile_tokens = 4;

TURNOUT_INLINE __m512i raw(Ints values) { return __builtin_bit_cast(__m512i, values); }
TURNOUT_INLINE Ints ints(__m512i values) { return __builtin_bit_cast(Ints, values); }

TURNOUT_INLINE Ints join_rows(const std::array<I32x8, 2>& rows) {
  return ints(_mm512_inserti64x4(_mm512_castsi256_si512(raw(rows[0])), raw(rows[1]), 1));
}

TURNOUT_INLINE F32x8 row_of(Vec values, int row) {
  return row == 0 ? _mm512_castps512_ps256(values)
                  : _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(values), 1));
}

TURNOUT_INLINE Vec load_for_each_row(const void* bytes) {
  return _mm512_castsi512_ps(_mm512_broadcast_i64x4(_mm256_loadu_si256(as<__m256i>(bytes))));
}

TURNOUT_INLINE Ints interleave_words(Ints a, Ints b, int half) {
  return ints(half == 0 ? _mm512_unpacklo_epi32(raw(a), raw(b)) : _mm512_unpackhi_epi32(raw(a), raw(b)));
}

TURNOUT_INLINE Ints interleave_pairs(Ints a, Ints b, int half) {
  return ints(half == 0 ? _mm512_unpacklo_epi64(raw(a), raw(b)) : _mm512_unpackhi_epi64(raw(a), raw(b)));
}

TURNOUT_INLINE Ints lookup_bytes(const std::array<uint8_t, 16>& table, Ints codes) {
  return ints(
      _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(as<__m128i>(table.data()))), raw(codes)));
}

TURNOUT_INLINE Ints multiply_add_bytes(Ints acc, Ints weights, Ints inputs) {
  return ints(_mm512_add_epi16(raw(acc), _mm512_maddubs_epi16(raw(weights), raw(inputs))));
}

TURNOUT_INLINE Vec sum_halves(Ints acc) {
  return _mm512_cvtepi32_ps(_mm512_madd_epi16(raw(acc), _mm512_set1_epi16(1)));
}

#include "cpu/simd/kernels-inl.h"

#include "cpu/simd/gemm/int8-inl.h"

}  // namespace

const InstructionSet avx512_set{position, run_gemm,       activate,     rms_norm_row,
                                tile_ops, dequantize_row, &integer_gemm};

}  // namespace turnout::cpu
TURNOUT_END_TARGET

// AVX-512 BF16 and AMX each add one GEMM to that.
TURNOUT_BEGIN_TARGET("avx512bf16,avx512f,avx512bw,avx2,fma,f16c")
namespace turnout::cpu {
namespace {

/// Each lane of `a` and `b` is a pair of bf16. Adds both their products to `c`.
TURNOUT_INLINE Vec multiply_add_pairs(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
}

/// The other lanes are zeros, and their memory is not read.
TURNOUT_INLINE Vec load_first_pairs(const uint8_t* bytes, int pairs) {
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << pairs) - 1), bytes);
}

/// Alternates the lanes of one half of `a` and of `b`.
TURNOUT_INLINE Vec zip(Vec a, Vec b, int half) {
  const Ints first{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return _mm512_permutex2var_ps(a, raw(first + 8 * half), b);
}

#include "cpu/simd/amx-inl.h"
#include "cpu/simd/gemm/bf16-inl.h"

#include "cpu/simd/gemm/bf16_amx-inl.h"

}  // namespace

const InstructionSet avx512_bf16_set{position, run_gemm,       activate,      rms_norm_row,
                                     tile_ops, dequantize_row, &integer_gemm, &bf16_gemm};
const InstructionSet amx_set{position, run_gemm,       activate,      rms_norm_row,
                             tile_ops, dequantize_row, &integer_gemm, &amx_gemm};

}  // namespace turnout::cpu
TURNOUT_END_TARGET
#endif
