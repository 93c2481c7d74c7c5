// Products with a weight whose rows are contiguous, or that has no contiguous axis. Part of kernels-inl.h.
//
// Vectors run along the columns. For each row and token, one accumulator takes a span's vectors in order, and
// its lanes are then added to the sum. Both paths keep that order, so they give the same bits.
//
// Streaming (few tokens): decodes into registers. Bound by memory, or by the decoder for 4-bit formats.
// Panels (more tokens): decodes `panel_rows` spans into the L1 cache, and passes all the tokens over them in
// tiles of `panel_tokens`. Bound by the multiply-adds.

constexpr int max_streamed_tokens = 4;
/// How far the streaming path's prefetches run ahead, in bytes.
constexpr int prefetch_distance = 4096;
constexpr int cache_line = 64;

template <int Rows, int Tokens>
using Tile = std::array<std::array<Vec, Rows>, Tokens>;

template <int Rows, int Tokens>
TURNOUT_INLINE void add_to_sums(const Tile<Rows, Tokens>& tile, float* sums, int64_t stride) {
  constexpr int width = std::min(Rows, 4);
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    TURNOUT_UNROLL for (int row = 0; row < Rows; row += width) {
      const Vec* vectors = &tile[token][row];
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
  const int64_t rows_ahead = round_up(ceil_div(prefetch_distance, blocks * Decoder::block_bytes), Rows);
  const int64_t ahead = rows_ahead * weight.values.row_stride;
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
        TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) {
          TURNOUT_UNROLL for (int line = 0; line < Decoder::block_bytes; line += cache_line) {
            prefetch(cursors[row].values, ahead + block * Decoder::block_bytes + line);
          }
          const Block values = decoder.decode(cursors[row], block);
          TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
            if (Tokens > 1) inputs[token] = forget(inputs[token]);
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

/// Decoded weights, in the order in which a tile reads them.
struct alignas(cache_line) Panel {
  std::array<std::array<Block, panel_rows>, span_blocks> blocks;
};

/// Walks the next panel's bytes while this one is multiplied, so that they arrive in time.
struct Prefetcher {
  const uint8_t* first_row;
  int64_t row_stride;
  int64_t offset;
  int64_t step;
};

template <int Tokens>
__attribute__((noinline)) void multiply_tile(const Panel& panel, int blocks, const float* const* token_inputs,
                                             int64_t first_column, float* sums, int64_t sums_stride,
                                             Prefetcher& prefetcher) {
  std::array<const float*, Tokens> inputs;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) inputs[token] =
      token_inputs[token] + first_column;
  Prefetcher next = prefetcher;
  Tile<panel_rows, Tokens> tile{};
  for (int64_t block = 0; block < blocks; ++block) {
    TURNOUT_UNROLL for (int row = 0; row < panel_rows; ++row) {
      prefetch(next.first_row, next.offset + row * next.row_stride);
    }
    next.offset += next.step;
    TURNOUT_UNROLL for (int64_t i = 0; i < block_vectors; ++i) {
      std::array<Vec, Tokens> input;
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        input[token] = load(inputs[token] + block * block_columns + i * lanes);
      }
      TURNOUT_UNROLL for (int row = 0; row < panel_rows; ++row) {
        const Vec values = in_register(panel.blocks[block][row][i]);
        TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
          tile[token][row] = multiply_add(values, input[token], tile[token][row]);
        }
      }
    }
  }
  prefetcher.offset = next.offset;
  add_to_sums<panel_rows, Tokens>(tile, sums, sums_stride);
}

/// Passes every token over a panel.
inline void multiply_panel(const Product& product, const Panel& panel, const Span& span, int block_bytes) {
  const WeightData& weight = *product.weight;
  const int tiles = ceil_div(product.tokens, panel_tokens);
  Prefetcher prefetcher{weight.values.row(span.expert, span.row), weight.values.row_stride,
                        panel_rows * weight.values.row_stride + int64_t{span.first_block} * block_bytes,
                        block_bytes / tiles + 1};
  for (int tile = 0, token = 0; tile < tiles; ++tile) {
    // A tile of one token has too few accumulators to hide the latency, so 4 tokens go as 2 and 2.
    const int left = product.tokens - token;
    const int count = left == 4 ? 2 : std::min(left, panel_tokens);
    const auto kernel = count == 1   ? multiply_tile<1>
                        : count == 2 ? multiply_tile<2>
                                     : multiply_tile<panel_tokens>;
    kernel(panel, span.blocks, product.inputs + token, int64_t{span.first_block} * block_columns,
           product.sums + token * product.sums_stride + (span.row - product.first_row), product.sums_stride,
           prefetcher);
    token += count;
  }
}

/// For what no decoder can load: a last, partial block, or columns that are not side by side.
inline void decode_one_by_one(const WeightData& weight, const Span& span, int block, float unit, Block& out) {
  std::array<float, block_columns> values{};
  const int first = (span.first_block + block) * block_columns;
  for (int i = 0; i < std::min(block_columns, weight.columns - first); ++i) {
    float value = weight.code_value(span.expert, span.row, first + i) / unit;
    if (weight.format != Format::dense) value *= weight.block_scale(span.expert, span.row, first + i);
    values[position(weight.format, i)] = value;
  }
  std::memcpy(out.data(), values.data(), sizeof values);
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
        for (int64_t block = 0; block < loadable; ++block) {
          const Block values = decoder.decode(cursor, block);
          TURNOUT_UNROLL for (int i = 0; i < block_vectors; ++i) panel.blocks[block][row][i] = values[i];
        }
        for (int block = loadable; block < count; ++block) {
          decode_one_by_one(weight, span, block, Decoder::unit, panel.blocks[block][row]);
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
    stream<Decoder, 2, 3>(product);
  } else {
    stream<Decoder, 2, 4>(product);
  }
  scale_sums(product, Decoder::unit);
}
