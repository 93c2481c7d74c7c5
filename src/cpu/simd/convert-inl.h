// Converts rows of bf16, fp16 or FP8 to fp32, and back. Part of kernels-inl.h.

template <DType Type>
TURNOUT_INLINE void block_to_float(const uint8_t* bytes, Vec scale, float* to) {
  if constexpr (is_fp8(Type)) {
    const Fragment values = load_fp8_as_fp16<Type>(bytes);
    TURNOUT_UNROLL for (int i = 0; i < block_vectors; ++i) store(to + i * lanes, values[i] * scale);
  } else {
    TURNOUT_UNROLL for (int i = 0; i < block_vectors; ++i) {
      store(to + i * lanes, load_dense<Type>(bytes + i * lanes * size_of(Type)));
    }
  }
}

template <DType Type>
TURNOUT_INLINE void row_to_float(const uint8_t* bytes, int dim, float scale, float* to) {
  constexpr int block_bytes = block_columns * size_of(Type);
  const Vec factor = splat(scale * fp8_over_fp16<Type>);
  for (; dim >= block_columns; dim -= block_columns, bytes += block_bytes, to += block_columns) {
    block_to_float<Type>(bytes, factor, to);
  }
  if (dim > 0) [[unlikely]] {
    std::array<uint8_t, block_bytes> padded{};
    std::memcpy(padded.data(), bytes, dim * size_of(Type));
    block_to_float<Type>(padded.data(), factor, to);
  }
}

template <DType Type>
void rows_to_float(RowList rows, RowFormat format, float* tile) {
  const int stride = padded_stride(format.dim);
  for (int row = 0; row < rows.count; ++row, tile += stride) {
    if constexpr (Type == DType::uint8) {
      const auto* scales = as<float>(rows[row] + GroupedRow::scales_offset);
      for (int first = 0; first < GroupedRow::latent; first += GroupedRow::group) {
        row_to_float<DType::e4m3>(rows[row] + first, GroupedRow::group, *scales++, tile + first);
      }
      row_to_float<DType::bf16>(rows[row] + GroupedRow::rope_offset, format.dim - GroupedRow::latent, 1,
                                tile + GroupedRow::latent);
    } else if constexpr (Type == DType::e8m0) {
      for (int group = 0; group < E8m0Row::groups; ++group) {
        const int first = group * E8m0Row::group;
        row_to_float<DType::e4m3>(rows[row] + first, E8m0Row::group, e8m0_value(rows.scales[row][group]),
                                  tile + first);
      }
      row_to_float<DType::bf16>(rows[row] + E8m0Row::codes, E8m0Row::dim - E8m0Row::codes, 1,
                                tile + E8m0Row::codes);
    } else {
      row_to_float<Type>(rows[row], format.dim, format.scale, tile);
    }
  }
}

inline void to_float(RowList rows, const RowFormat& format, float* tile) {
  switch (format.dtype) {
    case DType::bf16:
      return rows_to_float<DType::bf16>(rows, format, tile);
    case DType::fp16:
      return rows_to_float<DType::fp16>(rows, format, tile);
    case DType::e4m3:
      return rows_to_float<DType::e4m3>(rows, format, tile);
    case DType::e4m3fnuz:
      return rows_to_float<DType::e4m3fnuz>(rows, format, tile);
    case DType::e8m0:
      return rows_to_float<DType::e8m0>(rows, format, tile);
    default:
      return rows_to_float<DType::uint8>(rows, format, tile);
  }
}

TURNOUT_INLINE Ints as_ints(Vec values) { return __builtin_bit_cast(Ints, values); }
TURNOUT_INLINE Vec magnitudes(Vec values) { return __builtin_bit_cast(Vec, as_ints(values) & INT32_MAX); }

/// As `nearest_magnitude_code`. Magnitudes past `largest`, and NaN, get its code.
template <int MantissaBits, int Bias>
TURNOUT_INLINE Ints nearest_magnitude_codes(Vec values, float largest) {
  constexpr int dropped = 23 - MantissaBits;
  const Vec magnitude = magnitudes(values) < largest ? magnitudes(values) : splat(largest);
  // The last place of this number is the smallest subnormal, so adding it rounds to one.
  const Vec rounder = splat(float_from_bits(uint32_t{128 - Bias + dropped} << 23));
  const Ints bits = as_ints(magnitude) - ((127 - Bias) << 23);
  return bits < (1 << 23) ? as_ints(magnitude + rounder) - as_ints(rounder)
                          : (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
}

/// As `bf16_code`, `fp16_code` and `fp8_code`.
template <DType Type>
TURNOUT_INLINE Ints nearest_codes(Vec values) {
  const Ints is_nan = as_ints(magnitudes(values)) > int32_t{infinity_bits};
  const Ints sign = as_ints(values) >> 31 & 1 << (8 * size_of(Type) - 1);
  if constexpr (Type == DType::e4m3) {
    return is_nan ? 0x7F : nearest_magnitude_codes<3, 7>(values, e4m3_max) | sign;
  } else if constexpr (Type == DType::e4m3fnuz) {
    const Ints codes = nearest_magnitude_codes<3, 8>(values, e4m3fnuz_max);
    return is_nan ? 0x80 : codes | (sign & (codes != 0));
  } else if constexpr (Type == DType::fp16) {
    return is_nan ? 0x7E00 : nearest_magnitude_codes<10, 15>(values, 0x1p16F) | sign;
  } else {
    const Ints bits = as_ints(magnitudes(values)) & ~is_nan;
    return is_nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 | sign;
  }
}

template <DType Type>
void row_from_float(const float* values, RowFormat format, uint8_t* row) {
  using Halves = uint16_t __attribute__((vector_size(2 * lanes)));
  using Bytes = uint8_t __attribute__((vector_size(lanes)));
  constexpr int step = std::min(lanes, 8);  // a row may end halfway through the widest vector
  for (int first = 0; first < format.dim; first += lanes) {
    const Vec scaled = is_fp8(Type) ? load(values + first) / format.scale : load(values + first);
    const Halves halves = __builtin_convertvector(nearest_codes<Type>(scaled), Halves);
    const Bytes bytes = __builtin_convertvector(halves, Bytes);
    const auto* codes = is_fp8(Type) ? as<uint8_t>(&bytes) : as<uint8_t>(&halves);
    TURNOUT_UNROLL for (int i = 0; i < lanes; i += step) {
      if (first + i < format.dim) {
        std::memcpy(row + (first + i) * size_of(Type), codes + i * size_of(Type), step * size_of(Type));
      }
    }
  }
}

inline void from_float(const float* values, const RowFormat& format, uint8_t* row) {
  if (format.dtype == DType::bf16) return row_from_float<DType::bf16>(values, format, row);
  if (format.dtype == DType::fp16) return row_from_float<DType::fp16>(values, format, row);
  if (format.dtype == DType::e4m3fnuz) return row_from_float<DType::e4m3fnuz>(values, format, row);
  row_from_float<DType::e4m3>(values, format, row);
}

/// `a`, if `b` is NaN.
TURNOUT_INLINE Vec larger(Vec a, Vec b) { return b > a ? b : a; }

inline float amax(const float* values, int count) {
  Vec largest{};
  for (int i = 0; i < count; i += lanes) largest = larger(largest, magnitudes(load(values + i)));
  float result = 0;
  TURNOUT_UNROLL for (int lane = 0; lane < lanes; ++lane) {
    result = largest[lane] > result ? largest[lane] : result;
  }
  return result;
}
