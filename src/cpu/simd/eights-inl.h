// The 256-bit vectors that AVX2 and AVX-512 share. Each includes this before its SIMD layer.

using EightFloats = float __attribute__((vector_size(32)));
using EightInts = int32_t __attribute__((vector_size(32)));
using Quad = float __attribute__((vector_size(16)));

TURNOUT_INLINE __m256i raw(EightInts values) { return __builtin_bit_cast(__m256i, values); }
TURNOUT_INLINE EightInts ints(__m256i values) { return __builtin_bit_cast(EightInts, values); }

TURNOUT_INLINE Quad sum_lanes(EightFloats a, EightFloats b, EightFloats c, EightFloats d) {
  const EightFloats ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const EightFloats cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const EightFloats all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}
