// One decoder for each weight format. Part of kernels-inl.h.
//
// `seek` points a decoder's `Cursor` at a span of one row. `decode` gives a block of that span in fp32, with
// its block scale applied, divided by `unit`. The unit keeps the largest code times the largest scale finite.

/// At most `span_blocks` whole blocks of one row.
struct Span {
  int expert;
  int row;
  int first_block;
  int blocks;
};

template <int BlockBytes>
TURNOUT_INLINE const uint8_t* values_of(const WeightData& weight, const Span& span) {
  return weight.values.row(span.expert, span.row) + int64_t{span.first_block} * BlockBytes;
}

template <DType Type>
TURNOUT_INLINE Vec load_dense(const uint8_t* bytes) {
  if constexpr (Type == DType::bf16) return load_bf16(bytes);
  if constexpr (Type == DType::fp16) return load_fp16(bytes);
  return load(bytes);
}

template <DType Type>
struct Dense {
  static constexpr int block_bytes = block_columns * size_of(Type);
  static constexpr float unit = 1;

  struct Cursor {
    const uint8_t* values;
    TURNOUT_INLINE void seek(const WeightData& weight, const Span& span) {
      values = values_of<block_bytes>(weight, span);
    }
  };

  [[nodiscard]] TURNOUT_INLINE Block decode(const Cursor& cursor, int64_t block) const {
    Block values;
    TURNOUT_UNROLL for (int64_t i = 0; i < block_vectors; ++i) {
      values[i] = load_dense<Type>(cursor.values + block * block_bytes + i * lanes * size_of(Type));
    }
    return values;
  }
};

/// MXFP4 and NVFP4: e2m1 codes under one-byte scales. Each scale has its own table of the 16 products, so a
/// scale costs no arithmetic.
template <DType ScaleType, int ScalesPerBlock, int Unit>
class ScaledE2m1 {
 public:
  static constexpr int block_bytes = block_columns / 2;
  static constexpr float unit = Unit;

  struct Cursor {
    const uint8_t* values;
    const uint8_t* scales;
    TURNOUT_INLINE void seek(const WeightData& weight, const Span& span) {
      values = values_of<block_bytes>(weight, span);
      scales = weight.scales.row(span.expert, span.row) + int64_t{span.first_block} * ScalesPerBlock;
      prefetch(scales, 16 * weight.scales.row_stride);
    }
  };

  ScaledE2m1() {
    static const Tables shared = make_tables();
    tables_ = shared.data();
  }

  [[nodiscard]] TURNOUT_INLINE Block decode(const Cursor& cursor, int64_t block) const {
    const uint8_t* scales = cursor.scales + block * ScalesPerBlock;
    return look_up(cursor.values + block * block_bytes, tables_[scales[0]],
                   tables_[scales[ScalesPerBlock - 1]]);
  }

 private:
  using Tables = std::array<NibbleTable, 256>;

  static Tables make_tables() {
    Tables tables{};
    for (uint32_t byte = 0; byte < tables.size(); ++byte) {
      const float scale = ScaleType == DType::e8m0 ? e8m0_value(byte) : e4m3_value(byte);
      NibbleValues values{};
      for (uint32_t code = 0; code < values.size(); ++code) values[code] = e2m1_value(code) / unit * scale;
      tables[byte] = make_table(values);
    }
    return tables;
  }

  const NibbleTable* tables_;
};

using Mxfp4 = ScaledE2m1<DType::e8m0, 1, 4>;
using Nvfp4 = ScaledE2m1<DType::e4m3, 2, 1>;

/// Gives each block of a span its scale, from scales that each cover `block_columns / 32` blocks.
template <DType Type>
TURNOUT_INLINE void spread_scales(const WeightData& weight, const Span& span, float* out) {
  const uint8_t* scales = weight.scales.row(span.expert, span.row / weight.block_rows);
  prefetch(scales, 16 * weight.scales.row_stride);
  const int covered = weight.block_columns / block_columns;
  if (covered == 1) {
    for (int block = 0; block < span.blocks; ++block) {
      out[block] = load_float(scales, Type, int64_t{span.first_block} + block);
    }
    return;
  }
  // Each store is a whole vector; the next scale overwrites any excess.
  int index = span.first_block / covered;
  int end = covered - span.first_block % covered;
  const int blocks = span.blocks;
  for (int block = 0; block < blocks; block = end, end += covered) {
    const Vec scale = splat(load_float(scales, Type, index++));
    store(out + block, scale);
    if (covered > lanes) [[unlikely]] {
      while ((block += lanes) < std::min(end, blocks)) store(out + block, scale);
    }
  }
}

inline void spread_scales(const WeightData& weight, const Span& span, float* out) {
  switch (weight.scales.dtype) {
    case DType::bf16:
      return spread_scales<DType::bf16>(weight, span, out);
    case DType::fp16:
      return spread_scales<DType::fp16>(weight, span, out);
    case DType::e8m0:
      return spread_scales<DType::e8m0>(weight, span, out);
    default:
      return spread_scales<DType::fp32>(weight, span, out);
  }
}

/// For FP8 and int4, whose scales have any float dtype and cover any whole number of blocks.
template <int BlockBytes>
struct ScaledCursor {
  const uint8_t* values;
  std::array<float, span_blocks + lanes> scales;

  TURNOUT_INLINE void seek(const WeightData& weight, const Span& span) {
    values = values_of<BlockBytes>(weight, span);
    spread_scales(weight, span, scales.data());
  }

  [[nodiscard]] TURNOUT_INLINE Block scaled(Block codes, int64_t block) const {
    const Vec scale = splat(scales[block]);
    TURNOUT_UNROLL for (Vec& vector : codes) vector *= scale;
    return codes;
  }
};

struct Fp8 {
  static constexpr int block_bytes = block_columns;
  static constexpr float unit = e4m3_over_fp16;
  using Cursor = ScaledCursor<block_bytes>;

  [[nodiscard]] TURNOUT_INLINE static Block decode(const Cursor& cursor, int64_t block) {
    return cursor.scaled(load_e4m3_as_fp16(cursor.values + block * block_bytes), block);
  }
};

class Int4 {
 public:
  static constexpr int block_bytes = block_columns / 2;
  static constexpr float unit = 1;
  using Cursor = ScaledCursor<block_bytes>;

  Int4() : table_(make_table({-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7})) {}

  [[nodiscard]] TURNOUT_INLINE Block decode(const Cursor& cursor, int64_t block) const {
    return cursor.scaled(look_up(cursor.values + block * block_bytes, table_, table_), block);
  }

 private:
  NibbleTable table_;
};
