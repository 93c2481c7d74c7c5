// The SIMD layer for any CPU, in the compiler's own vectors of 4 floats: SSE2 on x86-64, NEON on aarch64.
//
// The layer is Turnout's own, and not Google Highway, because a source install from PyPI could not get that.
#include "cpu/simd/target.h"

namespace turnout::cpu {
namespace {

constexpr int lanes = 4;
/// The GEMM's register tile: `panel_rows` x `panel_tokens` accumulators. That must leave one register for
/// each token's input, and one for the weights.
constexpr int panel_rows = 4;
constexpr int panel_tokens = 2;
/// The width of a K tile, after which lanes are summed. `panel_rows` of them must stay in the L1 cache.
constexpr int k_tile_columns = 1024;

using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using F32x4 = Vec;
/// One decoded block of a row, in registers.
using Fragment = std::array<Vec, block_columns / lanes>;

TURNOUT_INLINE Vec splat(float value) { return Vec{value, value, value, value}; }

/// a * b + c, rounded once where the CPU can.
TURNOUT_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#ifdef __aarch64__
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

/// The sum of each argument's lanes, in the same order for all four.
TURNOUT_INLINE F32x4 sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  return (F32x4{a[0], b[0], c[0], d[0]} + F32x4{a[2], b[2], c[2], d[2]}) +
         (F32x4{a[1], b[1], c[1], d[1]} + F32x4{a[3], b[3], c[3], d[3]});
}

/// Four 16-bit codes, each in the top half of its lane.
TURNOUT_INLINE Ints load_top_halves(const uint8_t* bytes) {
#ifdef __x86_64__
  return std::bit_cast<Ints>(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadl_epi64(as<__m128i>(bytes))));
#else
  using Codes = int16_t __attribute__((vector_size(8)));
  Codes codes;
  std::memcpy(&codes, bytes, sizeof codes);
  return __builtin_convertvector(codes, Ints) * 0x10000;
#endif
}

TURNOUT_INLINE Vec load_bf16(const uint8_t* bytes) { return std::bit_cast<Vec>(load_top_halves(bytes)); }

/// As `fp16_value`, on four codes.
TURNOUT_INLINE Vec load_fp16(const uint8_t* bytes) {
  const Ints codes = load_top_halves(bytes);
  const Ints magnitude = codes >> 16 & 0x7FFF;
  const auto subnormal = std::bit_cast<Ints>(__builtin_convertvector(magnitude, Vec) * 0x1p-24F);
  const Ints normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7C00) & 0x7F800000);
  return std::bit_cast<Vec>((magnitude < 0x400 ? subnormal : normal) | (codes & INT32_MIN));
}

/// 32 FP8 values, each divided by `fp8_over_fp16`.
template <DType Fp8>
TURNOUT_INLINE Fragment load_fp8_as_fp16(const uint8_t* bytes) {
  static const std::array<float, 256> table = [] {
    std::array<float, 256> all{};
    for (uint32_t code = 0; code < all.size(); ++code) all[code] = fp8_value(code, Fp8) / fp8_over_fp16<Fp8>;
    return all;
  }();
  Fragment values;
  TURNOUT_UNROLL for (Vec& four : values) {
    four = Vec{table[bytes[0]], table[bytes[1]], table[bytes[2]], table[bytes[3]]};
    bytes += lanes;
  }
  return values;
}

/// `NibbleValues` in whatever form `lookup` reads fastest.
using NibbleTable = NibbleValues;

NibbleTable make_table(const NibbleValues& values) { return values; }

/// The values of 32 nibbles, 16 from each table. Nibble c lands at `nibble_position(c)`.
TURNOUT_INLINE Fragment lookup(const uint8_t* bytes, const NibbleTable& first, const NibbleTable& second) {
  Fragment values;
  TURNOUT_UNROLL for (size_t i = 0; i < values.size(); ++i) {
    const NibbleTable& table = i < values.size() / 2 ? first : second;
    uint64_t sixteen = 0;
    std::memcpy(&sixteen, bytes + i / 4 * sizeof sixteen, sizeof sixteen);
    const uint64_t four = sixteen >> i % 4 * 16;
    values[i] =
        Vec{table[four & 15U], table[four >> 4 & 15U], table[four >> 8 & 15U], table[four >> 12 & 15U]};
  }
  return values;
}

constexpr int nibble_position(int column) { return column; }

#include "cpu/simd/kernels-inl.h"

}  // namespace

const InstructionSet generic_set{position, run_gemm,       activate, rms_norm_row,
                                 tile_ops, dequantize_row, nullptr};

}  // namespace turnout::cpu
