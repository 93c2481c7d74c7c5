// The GEMM with a dense weight whose columns are contiguous. Part of kernels-inl.h.
//
// Vectors run along the rows, and each input value is broadcast. A strip is four vectors of rows. Few tokens
// read the weight in place. More tokens share a panel: some columns of a strip, converted to fp32 in the L1
// cache. Both paths accumulate the columns in order, so they give the same bits.

constexpr int strip_vectors = 4;
constexpr int strip_rows = strip_vectors * lanes;
/// Of one column, in a 16-bit dtype.
constexpr int strip_bytes = 2 * strip_rows;
constexpr int strip_tokens = panel_rows * panel_tokens / strip_vectors;
/// Columns that are read together in place, each from its own address range: 16 gave 17 GB/s, 8 gave 16 and
/// 32 gave 12.
constexpr int streamed_columns = 16;
constexpr int prefetched_strips = 4;
constexpr int strip_panel_columns = 128;

/// Some columns of one strip.
struct Strip {
  const uint8_t* values;
  int64_t column_bytes;
  int first_column;
  int columns;
  /// Counted from the GEMM's first row.
  int first_row;
};

/// Adds a strip times `Tokens` inputs to their accumulators, and prefetches the columns of `next`.
template <DType Type, int Tokens>
TURNOUT_INLINE void multiply_strip_tile(const Gemm& gemm, const Strip& strip, const Strip& next,
                                        int first_token) {
  float* acc = gemm.acc + first_token * gemm.acc_stride + strip.first_row;
  std::array<const float*, Tokens> inputs;
  RegisterTile<strip_vectors, Tokens> tile;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    inputs[token] = gemm.inputs[first_token + token] + strip.first_column;
    TURNOUT_UNROLL for (int64_t i = 0; i < strip_vectors; ++i) {
      tile[token][i] = load(acc + token * gemm.acc_stride + i * lanes);
    }
  }
  for (int64_t column = 0; column < strip.columns; ++column) {
    TURNOUT_UNROLL for (int line = 0; line < strip_bytes; line += cache_line) {
      prefetch(next.values, column * next.column_bytes + line);
    }
    std::array<Vec, Tokens> input;
    TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) input[token] = splat(inputs[token][column]);
    const uint8_t* bytes = strip.values + column * strip.column_bytes;
    TURNOUT_UNROLL for (int64_t i = 0; i < strip_vectors; ++i) {
      const Vec values = in_register(load_dense<Type>(bytes + i * lanes * size_of(Type)));
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        tile[token][i] = multiply_add(values, input[token], tile[token][i]);
      }
    }
  }
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    TURNOUT_UNROLL for (int64_t i = 0; i < strip_vectors; ++i) {
      store(acc + token * gemm.acc_stride + i * lanes, tile[token][i]);
    }
  }
}

/// Multiplies a strip by the tokens from `token` on, in tiles of `Tokens` and then in smaller ones.
template <DType Type, int Tokens>
TURNOUT_INLINE void multiply_strip(const Gemm& gemm, const Strip& strip, const Strip& next, int token = 0) {
  for (; token + Tokens <= gemm.tokens; token += Tokens) {
    multiply_strip_tile<Type, Tokens>(gemm, strip, next, token);
  }
  if constexpr (Tokens > 1) multiply_strip<Type, ceil_div(Tokens, 2)>(gemm, strip, next, token);
}

/// The rows of a last, partial strip are copied first, so that no load passes the end of the tensor.
template <DType Type>
Strip pack_strip(const Strip& strip, int rows, float* panel) {
  std::array<uint8_t, size_t{strip_rows} * size_of(Type)> partial{};
  for (int64_t column = 0; column < strip.columns; ++column) {
    const uint8_t* bytes = strip.values + column * strip.column_bytes;
    if (rows < strip_rows) {
      std::copy_n(bytes, rows * size_of(Type), partial.data());
      bytes = partial.data();
    }
    TURNOUT_UNROLL for (int64_t i = 0; i < strip_vectors; ++i) {
      store(panel + column * strip_rows + i * lanes, load_dense<Type>(bytes + i * lanes * size_of(Type)));
    }
  }
  return {as<uint8_t>(panel), strip_rows * sizeof(float), strip.first_column, strip.columns, strip.first_row};
}

inline void multiply_packed_strip(const Gemm& gemm, const Strip strip, const Strip next) {
  multiply_strip<DType::fp32, strip_tokens>(gemm, strip, next);
}

template <DType Type>
void gemm_transposed(const Gemm& gemm) {
  const WeightData& weight = *gemm.weight;
  const bool in_place = gemm.tokens <= max_streamed_tokens;
  const int depth = in_place ? streamed_columns : strip_panel_columns;
  const int rows_ahead = std::min(gemm.rows, (in_place ? prefetched_strips : 1) * strip_rows);
  const int64_t column_bytes = weight.column_stride * size_of(Type);
  const uint8_t* start = weight.values.row(gemm.expert, gemm.first_row);
  const auto strip_at = [&](int row, int column) {
    return Strip{start + int64_t{row} * size_of(Type) + column * column_bytes, column_bytes, column,
                 std::min(depth, weight.columns - column), row};
  };
  alignas(cache_line) std::array<float, size_t{strip_panel_columns} * strip_rows> panel;
  for (int column = 0; column < weight.columns; column += depth) {
    const int next_column = column + depth < weight.columns ? column + depth : column;
    for (int row = 0; row < gemm.rows; row += strip_rows) {
      const Strip strip = strip_at(row, column);
      const int next_row = row + rows_ahead;
      const Strip next =
          next_row < gemm.rows ? strip_at(next_row, column) : strip_at(next_row - gemm.rows, next_column);
      const int rows = std::min(strip_rows, gemm.rows - row);
      if (in_place && rows == strip_rows) {
        multiply_strip<Type, 2>(gemm, strip, next);
      } else {
        multiply_packed_strip(gemm, pack_strip<Type>(strip, rows, panel.data()), next);
      }
    }
  }
}
