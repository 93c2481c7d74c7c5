// Products with a weight whose rows are contiguous, or that has no contiguous axis. Part of kernels-inl.h.
//
// Vectors run along the columns. For each row and token, one accumulator takes a span's vectors in order, and
// its lanes are then added to the sum. Both paths keep that order, so they give the same bits.
//
// Streaming (few tokens): decodes into registers. Bound by memory, or by the decoder for 4-bit formats.
// Panels (more tokens): decodes `panel_rows` spans into the L1 cache, and passes all the tokens over them in
// tiles of `panel_tokens`. Bound by the multiply-adds.

/// An MXFP4 block streams in about 3 cycles a token; a panel takes 5, and then 2.3 a token (Zen 3).
constexpr int max_streamed_tokens = 4;
/// How many bytes past its rows the streaming path prefetches. From 1 to 12 KiB, the speed is the same.
constexpr int prefetch_distance = 2048;

/// Asks for the first `row_bytes` of each row in the order of their addresses, which memory serves fastest.
class Prefetcher {
 public:
  Prefetcher(const uint8_t* start, int64_t offset, int64_t row_bytes, int64_t row_stride)
      : start_(start),
        offset_(offset),
        row_end_(row_bytes == row_stride ? INT64_MAX : offset + row_bytes),
        row_stride_(row_stride),
        gap_(row_stride - row_bytes) {}

  TURNOUT_INLINE void advance(int64_t bytes) {
    prefetch(start_, offset_);
    offset_ += bytes;
    if (offset_ >= row_end_) [[unlikely]] {
      offset_ += gap_;
      row_end_ += row_stride_;
    }
  }

 private:
  const uint8_t* start_;
  int64_t offset_;
  int64_t row_end_;
  int64_t row_stride_;
  int64_t gap_;
};

template <int Rows, int Tokens, class Vector = Vec>
using Tile = std::array<std::array<Vector, Rows>, Tokens>;

template <int Rows, int Tokens, class Vector>
TURNOUT_INLINE void add_to_sums(const Tile<Rows, Tokens, Vector>& tile, float* sums, int64_t stride) {
  constexpr int width = std::min(Rows, 4);
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    TURNOUT_UNROLL for (int row = 0; row < Rows; row += width) {
      const Vector* vectors = &tile[token][row];
      float* to = sums + token * stride + row;
      Quad total{};
      std::memcpy(&total, to, width * sizeof(float));
      total += sum_lanes(vectors[0], vectors[1], vectors[2 % width], vectors[3 % width]);
      std::memcpy(to, &total, width * sizeof(float));
    }
  }
}

/// Hides where a pointer points. The compiler then reads inputs again for each row, as operands in memory,
/// where it would otherwise hold them in registers and spill the accumulators.
TURNOUT_INLINE const float* forget(const float* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class Decoder, int Rows, int Tokens>
void stream(const Product& product) {
  const Decoder decoder;
  const WeightData& weight = *product.weight;
  const int blocks = weight.columns / block_columns;
  const int row_bytes = blocks * Decoder::block_bytes;
  const int64_t rows_ahead = Rows + prefetch_distance / row_bytes;
  Prefetcher prefetcher(weight.values.row(product.expert, product.first_row),
                        rows_ahead * weight.values.row_stride, row_bytes, weight.values.row_stride);
  std::array<typename Decoder::Cursor, Rows> cursors;
  for (int first_row = 0; first_row < product.rows; first_row += Rows) {
    for (int first_block = 0; first_block < blocks; first_block += span_blocks) {
      const int count = std::min(span_blocks, blocks - first_block);
      TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) {
        cursors[row].seek(weight, {product.expert, product.first_row + first_row + row, first_block, count});
      }
      std::array<const float*, Tokens> inputs;
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        inputs[token] = product.inputs[token] + int64_t{first_block} * block_columns;
      }
      Tile<Rows, Tokens> tile{};
      for (int64_t block = 0; block < count; ++block) {
        constexpr int bytes = Rows * Decoder::block_bytes;
        TURNOUT_UNROLL for (int line = 0; line < bytes; line += cache_line)
            prefetcher.advance(std::min(bytes, cache_line));
        TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) {
          const Block values = decoder.decode(cursors[row], block);
          TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
            if (Tokens * block_vectors > panel_rows) inputs[token] = forget(inputs[token]);
            TURNOUT_UNROLL for (int64_t i = 0; i < block_vectors; ++i) {
              tile[token][row] = multiply_add(values[i], load(inputs[token] + i * lanes), tile[token][row]);
            }
          }
        }
        TURNOUT_UNROLL for (const float*& input : inputs) input += block_columns;
      }
      add_to_sums<Rows, Tokens>(tile, product.sums + first_row, product.sums_stride);
    }
  }
}

/// Decoded weights, in the order in which a tile reads them: each row's first vector, then each row's second.
struct alignas(cache_line) Panel {
  std::array<std::array<Vec, panel_rows>, span_columns / lanes> vectors;

  TURNOUT_INLINE void set(int row, int64_t block, const Block& values) {
    TURNOUT_UNROLL for (int i = 0; i < block_vectors; ++i) vectors[block * block_vectors + i][row] =
        values[i];
  }
};

/// Multiplies a panel by tokens from `first_token` on. Meanwhile it prefetches `step` bytes for each vector.
template <int Tokens>
Prefetcher multiply_tile(const Product& product, const Panel& panel, const Span& span, int first_token,
                         Prefetcher prefetcher, int64_t step) {
  std::array<const float*, Tokens> inputs;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    inputs[token] = product.inputs[first_token + token] + int64_t{span.first_block} * block_columns;
  }
  Tile<panel_rows, Tokens> tile{};
  const int64_t vectors = int64_t{span.blocks} * block_vectors;
  for (int64_t i = 0; i < vectors; ++i) {
    prefetcher.advance(step);
    std::array<Vec, Tokens> input;
    TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) input[token] =
        in_register(load(inputs[token] + i * lanes));
    TURNOUT_UNROLL for (int row = 0; row < panel_rows; ++row) {
      const Vec values = in_register(panel.vectors[i][row]);
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        tile[token][row] = multiply_add(values, input[token], tile[token][row]);
      }
    }
  }
  add_to_sums<panel_rows, Tokens>(
      tile, product.sums + first_token * product.sums_stride + (span.row - product.first_row),
      product.sums_stride);
  return prefetcher;
}

/// Passes every token over a panel, and spreads the prefetching of the next panel over that time.
inline void multiply_panel(const Product& product, const Panel& panel, const Span& span, int block_bytes) {
  const ByteRows& values = product.weight->values;
  Prefetcher prefetcher(values.row(span.expert, span.row),
                        panel_rows * values.row_stride + int64_t{span.first_block} * block_bytes,
                        int64_t{span.blocks} * block_bytes, values.row_stride);
  const int tiles = ceil_div(product.tokens, panel_tokens);
  const int step = std::min(cache_line, ceil_div(panel_rows * block_bytes / block_vectors, tiles));
  constexpr std::array kernels{multiply_tile<1>, multiply_tile<2>, multiply_tile<panel_tokens>};
  static_assert(panel_tokens <= kernels.size());
  for (int token = 0; token < product.tokens;) {
    // A tile of one token has too few accumulators to hide the latency, so 4 tokens go as 2 and 2.
    const int left = product.tokens - token;
    const int count = left == 4 ? 2 : std::min(left, panel_tokens);
    prefetcher = kernels[count - 1](product, panel, span, token, prefetcher, step);
    token += count;
  }
}

/// For what no decoder can load: a last, partial block, or columns that are not side by side.
inline void decode_one_by_one(const WeightData& weight, const Span& span, int block, float unit, int row,
                              Panel& panel) {
  std::array<float, block_columns> values{};
  const int first = (span.first_block + block) * block_columns;
  for (int i = 0; i < std::min(block_columns, weight.columns - first); ++i) {
    float value = weight.code_value(span.expert, span.row, first + i) / unit;
    if (weight.format != Format::dense) value *= weight.block_scale(span.expert, span.row, first + i);
    values[position(weight.format, i)] = value;
  }
  Block vectors;
  std::memcpy(vectors.data(), values.data(), sizeof values);
  panel.set(row, block, vectors);
}

template <class Decoder>
void multiply_by_panels(const Product& product) {
  const Decoder decoder;
  const WeightData& weight = *product.weight;
  const int blocks = ceil_div(weight.columns, block_columns);
  const int loadable_blocks = weight.column_stride == 1 ? weight.columns / block_columns : 0;
  Panel panel;
  typename Decoder::Cursor cursor;
  // Spans are the outer loop, so that the tokens' share of one stays in the L2 cache.
  for (int first_block = 0; first_block < blocks; first_block += span_blocks) {
    const int count = std::min(span_blocks, blocks - first_block);
    const int loadable = std::clamp(loadable_blocks - first_block, 0, count);
    for (int first = product.first_row; first < product.first_row + product.rows; first += panel_rows) {
      for (int row = 0; row < panel_rows; ++row) {
        const Span span{product.expert, first + row, first_block, loadable};
        if (loadable > 0) cursor.seek(weight, span);
        for (int64_t block = 0; block < loadable; ++block)
          panel.set(row, block, decoder.decode(cursor, block));
        for (int block = loadable; block < count; ++block) {
          decode_one_by_one(weight, span, block, Decoder::unit, row, panel);
        }
      }
      multiply_panel(product, panel, {product.expert, first, first_block, count}, Decoder::block_bytes);
    }
  }
}

/// Applies what the decoder left out: its unit, and NVFP4's global scales.
inline void scale_sums(const Product& product, float unit) {
  const WeightData& weight = *product.weight;
  const int first_half = std::clamp(weight.rows / 2 - product.first_row, 0, product.rows);
  const float first_scale = unit * weight.row_scale(product.expert, 0);
  const float second_scale = unit * weight.row_scale(product.expert, weight.rows - 1);
  if (first_scale == 1 && second_scale == 1) return;
  for (int token = 0; token < product.tokens; ++token) {
    float* sums = product.sums + token * product.sums_stride;
    for (int row = 0; row < first_half; ++row) sums[row] *= first_scale;
    for (int row = first_half; row < product.rows; ++row) sums[row] *= second_scale;
  }
}

template <class Decoder>
void multiply_row_major(const Product& product) {
  const WeightData& weight = *product.weight;
  if (product.tokens > max_streamed_tokens || weight.column_stride != 1 ||
      weight.columns % block_columns != 0) {
    multiply_by_panels<Decoder>(product);
  } else if (product.tokens == 1) {
    stream<Decoder, 4, 1>(product);
  } else if (product.tokens == 2) {
    stream<Decoder, 4, 2>(product);
  } else if (product.tokens == 3) {
    stream<Decoder, panel_rows / 2, 3>(product);
  } else {
    stream<Decoder, panel_rows / 2, 4>(product);
  }
  scale_sums(product, Decoder::unit);
}
