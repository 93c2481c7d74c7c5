// The 256-bit vectors that AVX2 and AVX-512 share. Each includes this before its SIMD layer.

using F32x8 = float __attribute__((vector_size(32)));
using I32x8 = int32_t __attribute__((vector_size(32)));
using F32x4 = float __attribute__((vector_size(16)));

TURNOUT_INLINE __m256i raw(I32x8 values) { return __builtin_bit_cast(__m256i, values); }
TURNOUT_INLINE I32x8 ints(__m256i values) { return __builtin_bit_cast(I32x8, values); }

TURNOUT_INLINE F32x4 sum_lanes(F32x8 a, F32x8 b, F32x8 c, F32x8 d) {
  const F32x8 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const F32x8 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const F32x8 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

/// 16 FP8 codes as fp16, each divided by `fp8_over_fp16`.
template <DType Fp8>
TURNOUT_INLINE __m256i fp8_to_fp16(const uint8_t* bytes) {
  // Bit 14 starts as a copy of the sign, and must end as 1 for NaN alone.
  const __m256i fields = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(as<__m128i>(bytes))), 7);
  if constexpr (Fp8 == DType::e4m3fnuz) {
    return (fields & _mm256_set1_epi16(~0x4000)) | _mm256_cmpeq_epi16(fields, _mm256_set1_epi16(-0x4000));
  }
  // Only NaN carries into it.
  return fields ^ (_mm256_add_epi16(fields, _mm256_set1_epi16(0x80)) & _mm256_set1_epi16(0x4000));
}
