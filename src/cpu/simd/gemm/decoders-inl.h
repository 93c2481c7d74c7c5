// One decoder for each weight format. Part of kernels-inl.h.
//
// `seek` points a decoder's `Cursor` at a K tile of one row. `decode` gives one block of that tile in fp32,
// times its block scale and divided by `post_scale`, which the GEMM applies to the accumulators at the end.
// That keeps the largest code times the largest scale finite.

/// Each 4-bit format specialises this. One that does not fails to compile in `run_gemm`.
template <Format F>
struct FormatDecoder;

/// At most `k_tile_blocks` whole blocks of one row.
struct KTile {
  int expert;
  int row;
  int first_block;
  int blocks;
};

template <int BlockBytes>
TURNOUT_INLINE const uint8_t* values_of(const WeightData& weight, const KTile& k_tile) {
  return weight.values.row(k_tile.expert, k_tile.row) + int64_t{k_tile.first_block} * BlockBytes;
}

template <DType Type>
TURNOUT_INLINE Vec load_dense(const uint8_t* bytes) {
  if constexpr (Type == DType::bf16) return load_bf16(bytes);
  if constexpr (Type == DType::fp16) return load_fp16(bytes);
  return load(bytes);
}

template <DType Type>
struct DenseDecoder {
  static constexpr int block_bytes = block_columns * size_of(Type);
  static constexpr float post_scale = 1;

  struct Cursor {
    const uint8_t* values;
    TURNOUT_INLINE void seek(const WeightData& weight, const KTile& k_tile) {
      values = values_of<block_bytes>(weight, k_tile);
    }
  };

  [[nodiscard]] TURNOUT_INLINE Fragment decode(const Cursor& cursor, int64_t block) const {
    Fragment values;
    TURNOUT_UNROLL for (int64_t i = 0; i < block_vectors; ++i) {
      values[i] = load_dense<Type>(cursor.values + block * block_bytes + i * lanes * size_of(Type));
    }
    return values;
  }
};

/// For e2m1 codes under one-byte scales. Each scale has its own table of the 16 scaled values, so applying it
/// costs no arithmetic.
template <Format F, DType ScaleType, int PostScale>
class E2m1Decoder {
 public:
  static constexpr int scales_per_block = block_columns / traits_of(F).block_columns;
  static constexpr int block_bytes = block_columns / 2;
  static constexpr float post_scale = PostScale;

  struct Cursor {
    const uint8_t* values;
    const uint8_t* scales;
    TURNOUT_INLINE void seek(const WeightData& weight, const KTile& k_tile) {
      values = values_of<block_bytes>(weight, k_tile);
      scales = weight.scales.row(k_tile.expert, k_tile.row) + int64_t{k_tile.first_block} * scales_per_block;
      prefetch(scales, 16 * weight.scales.row_stride);
    }
  };

  E2m1Decoder() {
    static const Tables shared = make_tables();
    tables_ = shared.data();
  }

  [[nodiscard]] TURNOUT_INLINE Fragment decode(const Cursor& cursor, int64_t block) const {
    const uint8_t* scales = cursor.scales + block * scales_per_block;
    return lookup(cursor.values + block * block_bytes, tables_[scales[0]],
                  tables_[scales[scales_per_block - 1]]);
  }

 private:
  using Tables = std::array<NibbleTable, 256>;

  static Tables make_tables() {
    Tables tables{};
    for (uint32_t byte = 0; byte < tables.size(); ++byte) {
      const float scale = ScaleType == DType::e8m0 ? e8m0_value(byte) : e4m3_value(byte);
      NibbleValues values{};
      for (uint32_t code = 0; code < values.size(); ++code)
        values[code] = e2m1_value(code) / post_scale * scale;
      tables[byte] = make_table(values);
    }
    return tables;
  }

  const NibbleTable* tables_;
};

template <>
struct FormatDecoder<Format::mxfp4> : E2m1Decoder<Format::mxfp4, DType::e8m0, 4> {};
template <>
struct FormatDecoder<Format::nvfp4> : E2m1Decoder<Format::nvfp4, DType::e4m3, 1> {};

/// Writes one scale for each block of a K tile. Each of the weight's own scales may cover several blocks.
template <DType Type>
TURNOUT_INLINE void expand_scales(const WeightData& weight, const KTile& k_tile, float* out) {
  const uint8_t* scales = weight.scales.row(k_tile.expert, k_tile.row / weight.block_rows);
  prefetch(scales, 16 * weight.scales.row_stride);
  const int covered = weight.block_columns / block_columns;
  if (covered == 1) {
    for (int block = 0; block < k_tile.blocks; ++block) {
      out[block] = load_float(scales, Type, int64_t{k_tile.first_block} + block);
    }
    return;
  }
  // Each store is a whole vector; the next scale overwrites any excess.
  int index = k_tile.first_block / covered;
  int end = covered - k_tile.first_block % covered;
  const int blocks = k_tile.blocks;
  for (int block = 0; block < blocks; block = end, end += covered) {
    const Vec scale = splat(load_float(scales, Type, index++));
    store(out + block, scale);
    if (covered > lanes) [[unlikely]] {
      while ((block += lanes) < std::min(end, blocks)) store(out + block, scale);
    }
  }
}

inline void expand_scales(const WeightData& weight, const KTile& k_tile, float* out) {
  switch (weight.scales.dtype) {
    case DType::bf16:
      return expand_scales<DType::bf16>(weight, k_tile, out);
    case DType::fp16:
      return expand_scales<DType::fp16>(weight, k_tile, out);
    case DType::e8m0:
      return expand_scales<DType::e8m0>(weight, k_tile, out);
    default:
      return expand_scales<DType::fp32>(weight, k_tile, out);
  }
}

/// For FP8 and int4, whose scales have any float dtype and cover any whole number of blocks.
template <int BlockBytes>
struct ScaledCursor {
  const uint8_t* values;
  std::array<float, k_tile_blocks + lanes> scales;

  TURNOUT_INLINE void seek(const WeightData& weight, const KTile& k_tile) {
    values = values_of<BlockBytes>(weight, k_tile);
    expand_scales(weight, k_tile, scales.data());
  }

  [[nodiscard]] TURNOUT_INLINE Fragment scaled(Fragment codes, int64_t block) const {
    const Vec scale = splat(scales[block]);
    TURNOUT_UNROLL for (Vec& vector : codes) vector *= scale;
    return codes;
  }
};

template <DType Fp8>
struct Fp8Decoder {
  static constexpr int block_bytes = block_columns;
  static constexpr float post_scale = fp8_over_fp16<Fp8>;
  using Cursor = ScaledCursor<block_bytes>;

  [[nodiscard]] TURNOUT_INLINE static Fragment decode(const Cursor& cursor, int64_t block) {
    return cursor.scaled(load_fp8_as_fp16<Fp8>(cursor.values + block * block_bytes), block);
  }
};

inline NibbleTable int4_table(int zero_point) {
  NibbleValues values{};
  for (int code = 0; float& value : values) value = static_cast<float>(code++ - zero_point);
  return make_table(values);
}

template <>
struct FormatDecoder<Format::int4> {
  static constexpr int block_bytes = block_columns / 2;
  static constexpr float post_scale = 1;
  using Cursor = ScaledCursor<block_bytes>;

  FormatDecoder() : table_(int4_table(8)) {}

  [[nodiscard]] TURNOUT_INLINE Fragment decode(const Cursor& cursor, int64_t block) const {
    return cursor.scaled(lookup(cursor.values + block * block_bytes, table_, table_), block);
  }

 private:
  NibbleTable table_;
};

/// Each zero point has its own table.
template <>
struct FormatDecoder<Format::int4_zeros> {
  static constexpr int block_bytes = block_columns / 2;
  static constexpr float post_scale = 1;

  struct Cursor {
    ScaledCursor<block_bytes> codes;
    std::array<uint8_t, k_tile_blocks> zeros;

    TURNOUT_INLINE void seek(const WeightData& weight, const KTile& k_tile) {
      codes.seek(weight, k_tile);
      const int covered = weight.block_columns / block_columns;
      const uint8_t* from = weight.zeros.row(k_tile.expert, k_tile.row) + k_tile.first_block / covered;
      prefetch(from, 16 * weight.zeros.row_stride);
      for (int block = 0, used = k_tile.first_block % covered; block < k_tile.blocks; ++block) {
        zeros[block] = *from & 15;
        if (++used < covered) continue;
        used = 0;
        ++from;
      }
    }
  };

  FormatDecoder() {
    static const Tables shared = [] {
      Tables tables{};
      for (int zero_point = 0; NibbleTable & table : tables) table = int4_table(zero_point++);
      return tables;
    }();
    tables_ = shared.data();
  }

  [[nodiscard]] TURNOUT_INLINE Fragment decode(const Cursor& cursor, int64_t block) const {
    const NibbleTable& table = tables_[cursor.zeros[block]];
    return cursor.codes.scaled(lookup(cursor.codes.values + block * block_bytes, table, table), block);
  }

 private:
  using Tables = std::array<NibbleTable, 16>;
  const NibbleTable* tables_;
};
