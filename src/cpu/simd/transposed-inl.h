// Products with a dense weight whose neighbouring rows lie side by side. Part of kernels-inl.h.
//
// Vectors run along the rows, four to a strip, and each input value is broadcast. Every sum takes its columns
// one after another, whichever path it is on. Few tokens read the weight in place; more share a panel, a
// strip's columns widened to fp32 in the L1 cache.

constexpr int strip_vectors = 4;
constexpr int strip_rows = strip_vectors * lanes;
constexpr int strip_tokens = panel_rows * panel_tokens / strip_vectors;
/// Columns read side by side in place. Each is a stream of its own for the memory system.
constexpr int streamed_columns = 16;
constexpr int strip_panel_columns = 128;

/// Some columns of one strip.
struct Strip {
  const uint8_t* values;
  int64_t column_bytes;
  int first_column;
  int columns;
};

/// Adds a strip times some tokens to their sums, and prefetches one line of `next` for each column.
template <DType Type, int Tokens>
TURNOUT_INLINE void multiply_strip(const Strip& strip, const Strip& next, const float* const* token_inputs,
                                   float* sums, int64_t sums_stride) {
  std::array<const float*, Tokens> inputs;
  std::array<std::array<Vec, strip_vectors>, Tokens> tile;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    inputs[token] = token_inputs[token] + strip.first_column;
    TURNOUT_UNROLL for (int64_t i = 0; i < strip_vectors; ++i) {
      tile[token][i] = load(sums + token * sums_stride + i * lanes);
    }
  }
  for (int64_t column = 0; column < strip.columns; ++column) {
    prefetch(next.values, column * next.column_bytes);
    std::array<Vec, Tokens> input;
    TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) input[token] = splat(inputs[token][column]);
    TURNOUT_UNROLL for (int64_t i = 0; i < strip_vectors; ++i) {
      const Vec values = in_register(
          load_dense<Type>(strip.values + column * strip.column_bytes + i * lanes * size_of(Type)));
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        tile[token][i] = multiply_add(values, input[token], tile[token][i]);
      }
    }
  }
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    TURNOUT_UNROLL for (int64_t i = 0; i < strip_vectors; ++i) {
      store(sums + token * sums_stride + i * lanes, tile[token][i]);
    }
  }
}

/// Passes the tokens from `token` on over a strip, in tiles of `Tokens` and then in smaller ones.
template <DType Type, int Tokens>
TURNOUT_INLINE void multiply_strip_by_tokens(const Product& product, const Strip& strip, const Strip& next,
                                             int row, int token = 0) {
  for (; token + Tokens <= product.tokens; token += Tokens) {
    multiply_strip<Type, Tokens>(strip, next, product.inputs + token,
                                 product.sums + token * product.sums_stride + row, product.sums_stride);
  }
  if constexpr (Tokens > 1)
    multiply_strip_by_tokens<Type, ceil_div(Tokens, 2)>(product, strip, next, row, token);
}

/// The rows of a last, partial strip are copied first, so that no load passes the end of the tensor.
template <DType Type>
void widen_strip(const Strip& strip, int rows, float* panel) {
  std::array<uint8_t, size_t{strip_rows} * size_of(Type)> partial{};
  for (int64_t column = 0; column < strip.columns; ++column) {
    const uint8_t* values = strip.values + column * strip.column_bytes;
    if (rows < strip_rows) {
      std::copy_n(values, rows * size_of(Type), partial.data());
      values = partial.data();
    }
    TURNOUT_UNROLL for (int64_t i = 0; i < strip_vectors; ++i) {
      store(panel + column * strip_rows + i * lanes, load_dense<Type>(values + i * lanes * size_of(Type)));
    }
  }
}

inline void multiply_strip_panel(const Product& product, const float* panel, const Strip& strip,
                                 const Strip& next, int row) {
  const Strip widened{as<uint8_t>(panel), strip_rows * sizeof(float), strip.first_column, strip.columns};
  multiply_strip_by_tokens<DType::fp32, strip_tokens>(product, widened, next, row);
}

template <DType Type>
void multiply_transposed(const Product& product) {
  const WeightData& weight = *product.weight;
  const bool in_place = product.tokens <= max_streamed_tokens;
  const int depth = in_place ? streamed_columns : strip_panel_columns;
  const int64_t column_bytes = weight.column_stride * size_of(Type);
  alignas(cache_line) std::array<float, size_t{strip_panel_columns} * strip_rows> panel;
  for (int column = 0; column < weight.columns; column += depth) {
    const int columns = std::min(depth, weight.columns - column);
    for (int row = 0; row < product.rows; row += strip_rows) {
      const uint8_t* values =
          weight.values.row(product.expert, product.first_row + row) + column * column_bytes;
      const Strip strip{values, column_bytes, column, columns};
      Strip next = strip;
      const int ahead = in_place ? 4 * strip_rows : strip_rows;
      if (row + ahead < product.rows)
        next.values += ahead * size_of(Type);
      else
        next.values += depth * column_bytes + (ahead - product.rows) * size_of(Type);
      const int rows = std::min(strip_rows, product.rows - row);
      if (in_place && rows == strip_rows) {
        multiply_strip_by_tokens<Type, 2>(product, strip, next, row);
      } else {
        widen_strip<Type>(strip, rows, panel.data());
        multiply_strip_panel(product, panel.data(), strip, next, row);
      }
    }
  }
}
