// A row of a packed weight in bf16, fp16 or fp32. Part of kernels-inl.h.
//
// The GEMM's decoders will not do: they permute the columns, and round a code times its scale to fp32.

/// Stores the nearest value to `codes * scale`. Codes have at most 12 significant bits.
template <DType Type>
TURNOUT_INLINE void store_products(Vec codes, float scale, uint8_t* out) {
  const Vec products = codes * scale;
  if constexpr (Type == DType::fp32) {
    std::memcpy(out, &products, sizeof products);
  } else {
    // An inexact product goes to its odd neighbour, which is no tie of a narrower type. Each half of the
    // scale multiplies exactly, so the error needs no fused multiply-add.
    const float high = float_from_bits(bits_of(scale) & 0xFFFFF000U);
    const Vec errors = (codes * high - products) + codes * (scale - high);
    const Ints bits = as_ints(products);
    const Ints inexact = (magnitudes(errors) > 0) & (magnitudes(errors) < magnitudes(products));
    const Ints odd = (bits + ((bits ^ as_ints(errors)) >> 31 & inexact)) | 1;
    using Halves = uint16_t __attribute__((vector_size(2 * lanes)));
    const Halves halves =
        __builtin_convertvector(nearest_codes<Type>(__builtin_bit_cast(Vec, inexact ? odd : bits)), Halves);
    std::memcpy(out, &halves, sizeof halves);
  }
}

/// A vector of 4-bit codes, in order and before any scale.
template <Code C>
TURNOUT_INLINE Vec nibble_values(const uint8_t* bytes, int zero_point) {
  std::array<int32_t, 2> words{};
  std::memcpy(words.data(), bytes, lanes / 2);
  Ints indices{};
  TURNOUT_UNROLL for (int lane = 0; lane < lanes; ++lane) indices[lane] = lane;
  const Ints codes = (indices < 8 ? Ints{} + words[0] : Ints{} + words[1]) >> (indices % 8 * 4) & 15;
  if constexpr (C == Code::int4) return __builtin_convertvector(codes - zero_point, Vec);
  constexpr int32_t half = 0x3F000000;
  const Ints magnitude = codes & 7;
  const Ints bits = magnitude < 2 ? -magnitude & half : (magnitude << 22) + half;
  return __builtin_bit_cast(Vec, bits | ((codes > 7) & INT32_MIN));
}

template <Format F, DType Type>
void dequantize_row_as(const WeightData& given, int expert, int row, uint8_t* out) {
  constexpr FormatTraits traits = traits_of(F);
  const WeightData weight = given;  // stores through `out` might otherwise change it
  const uint8_t* values = weight.values.row(expert, row);
  const uint8_t* scales = weight.scales.row(expert, row / weight.block_rows);
  const float row_scale = weight.row_scale(expert, row);
  for (int64_t column = 0, group = 0; column < weight.columns; ++group) {
    const int64_t end = std::min<int64_t>(column + weight.block_columns, weight.columns);
    const float scale = load_float(scales, weight.scales.dtype, group);
    if constexpr (traits.bits == 8) {
      const bool fnuz = weight.fp8_dtype() == DType::e4m3fnuz;
      const float factor = fnuz ? fp8_over_fp16<DType::e4m3fnuz> : fp8_over_fp16<DType::e4m3>;
      for (; column < end; column += block_columns) {
        const Fragment codes = fnuz ? load_fp8_as_fp16<DType::e4m3fnuz>(values + column)
                                    : load_fp8_as_fp16<DType::e4m3>(values + column);
        TURNOUT_UNROLL for (int i = 0; i < block_vectors; ++i) {
          store_products<Type>(codes[i] * factor, scale, out + (column + i * lanes) * size_of(Type));
        }
      }
    } else {
      const int zero_point = traits.has_zero_points ? weight.zeros.row(expert, row)[group] & 15 : 8;
      for (; column < end; column += lanes) {
        const Vec codes = nibble_values<traits.code>(values + column / 2, zero_point);
        store_products<Type>(traits.has_global_scale ? codes * scale : codes,
                             traits.has_global_scale ? row_scale : scale, out + column * size_of(Type));
      }
    }
  }
}

inline void dequantize_row(const WeightData& weight, int expert, int row, DType dtype, uint8_t* out) {
  visit_format(weight.format, [&]<Format F>(FormatConstant<F>) {
    if constexpr (traits_of(F).has_scales) {
      if (dtype == DType::bf16) return dequantize_row_as<F, DType::bf16>(weight, expert, row, out);
      if (dtype == DType::fp16) return dequantize_row_as<F, DType::fp16>(weight, expert, row, out);
      dequantize_row_as<F, DType::fp32>(weight, expert, row, out);
    }
  });
}
