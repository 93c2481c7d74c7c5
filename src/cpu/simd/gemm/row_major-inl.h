// The GEMM with a weight whose rows are contiguous, or that has no contiguous axis. Part of kernels-inl.h.
//
// Vectors run along the columns. For each row and token, one register accumulates a K tile's vectors in
// order, and its lanes are then added to `Gemm::acc`. Both paths keep that order, so they give the same bits.
//
// Streaming (few tokens): decodes into registers. Bound by memory, or by the decoder for 4-bit formats.
// Panels (more tokens): decodes a K tile of `panel_rows` rows into the L1 cache, and multiplies it by all the
// tokens, `panel_tokens` at a time. Bound by the multiply-adds.

/// On Zen 3 an MXFP4 block streams in 3 cycles a token. A panel takes 5 to decode it, then 2.3 a token.
constexpr int max_streamed_tokens = 4;

/// Prefetches the first `row_bytes` of each row in the order of their addresses, which memory serves fastest.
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
using RegisterTile = std::array<std::array<Vector, Rows>, Tokens>;

/// Sums the lanes of each register, and adds that to its place in `acc`.
template <int Rows, int Tokens, class Vector>
TURNOUT_INLINE void reduce_into(const RegisterTile<Rows, Tokens, Vector>& tile, float* acc, int64_t stride) {
  constexpr int width = std::min(Rows, 4);
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    TURNOUT_UNROLL for (int row = 0; row < Rows; row += width) {
      const Vector* vectors = &tile[token][row];
      float* to = acc + token * stride + row;
      F32x4 total{};
      std::memcpy(&total, to, width * sizeof(float));
      total += sum_lanes(vectors[0], vectors[1], vectors[2 % width], vectors[3 % width]);
      std::memcpy(to, &total, width * sizeof(float));
    }
  }
}

/// As `reduce_into`, for up to 4 rows that lie `spacing` apart.
template <int Rows, int Tokens>
TURNOUT_INLINE void reduce_into_streams(const RegisterTile<Rows, Tokens>& tile, float* acc, int64_t stride,
                                        int64_t spacing) {
  static_assert(Rows <= 4);
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    const auto& rows = tile[token];
    const F32x4 sums = sum_lanes(rows[0], rows[1], rows[2 % Rows], rows[3 % Rows]);
    TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) acc[token * stride + row * spacing] += sums[row];
  }
}

/// Hides where a pointer points. The compiler then reads inputs again for each row, as operands in memory,
/// where it would otherwise hold them in registers and spill the accumulators.
TURNOUT_INLINE const float* opaque(const float* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

/// A register tile that passes the GEMM's last row repeats it, into the padding of `Gemm::acc`.
TURNOUT_INLINE int clamped_row(const Gemm& gemm, int row) {
  return std::min(row, gemm.first_row + gemm.rows - 1);
}

/// A register tile takes one row from each of `Rows` equal parts, so that the hardware prefetcher follows
/// that many sequential streams. On two Zen 3 cores, bf16 is then read at 29 GB/s; neighbouring rows gave 15,
/// or 19 with software prefetches. Those gain nothing on separate streams, and nor do 8 streams.
template <class Decoder, int Rows, int Tokens>
void gemm_streaming(const Gemm& gemm) {
  const Decoder decoder;
  const WeightData& weight = *gemm.weight;
  const int blocks = weight.columns / block_columns;
  const int stream_rows = ceil_div(gemm.rows, Rows);
  std::array<typename Decoder::Cursor, Rows> cursors;
  for (int first_row = 0; first_row < stream_rows; ++first_row) {
    for (int first_block = 0; first_block < blocks; first_block += k_tile_blocks) {
      const int count = std::min(k_tile_blocks, blocks - first_block);
      TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) {
        const int index = clamped_row(gemm, gemm.first_row + first_row + row * stream_rows);
        cursors[row].seek(weight, {gemm.expert, index, first_block, count});
      }
      std::array<const float*, Tokens> inputs;
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        inputs[token] = gemm.inputs[token] + int64_t{first_block} * block_columns;
      }
      RegisterTile<Rows, Tokens> tile{};
      for (int64_t block = 0; block < count; ++block) {
        TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) {
          const Fragment values = decoder.decode(cursors[row], block);
          TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
            if (Tokens * block_vectors > panel_rows) inputs[token] = opaque(inputs[token]);
            TURNOUT_UNROLL for (int64_t i = 0; i < block_vectors; ++i) {
              tile[token][row] = multiply_add(values[i], load(inputs[token] + i * lanes), tile[token][row]);
            }
          }
        }
        TURNOUT_UNROLL for (const float*& input : inputs) input += block_columns;
      }
      reduce_into_streams<Rows, Tokens>(tile, gemm.acc + first_row, gemm.acc_stride, stream_rows);
    }
  }
}

/// Decoded weights, in the order in which a tile reads them: each row's first vector, then each row's second.
struct alignas(cache_line) Panel {
  std::array<std::array<Vec, panel_rows>, k_tile_columns / lanes> vectors;

  TURNOUT_INLINE void set(int row, int64_t block, const Fragment& values) {
    TURNOUT_UNROLL for (int i = 0; i < block_vectors; ++i) vectors[block * block_vectors + i][row] =
        values[i];
  }
};

/// Multiplies a panel by tokens from `first_token` on. Meanwhile it prefetches `step` bytes for each vector.
template <int Tokens>
Prefetcher multiply_tile(const Gemm& gemm, const Panel& panel, const KTile& k_tile, int first_token,
                         Prefetcher prefetcher, int64_t step) {
  std::array<const float*, Tokens> inputs;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    inputs[token] = gemm.inputs[first_token + token] + int64_t{k_tile.first_block} * block_columns;
  }
  RegisterTile<panel_rows, Tokens> tile{};
  const int64_t vectors = int64_t{k_tile.blocks} * block_vectors;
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
  reduce_into<panel_rows, Tokens>(
      tile, gemm.acc + first_token * gemm.acc_stride + (k_tile.row - gemm.first_row), gemm.acc_stride);
  return prefetcher;
}

/// Multiplies a panel by every token, and spreads the prefetching of the next panel over that time.
inline void multiply_panel(const Gemm& gemm, const Panel& panel, const KTile& k_tile, int block_bytes) {
  const ByteRows& values = gemm.weight->values;
  Prefetcher prefetcher(values.row(k_tile.expert, k_tile.row),
                        panel_rows * values.row_stride + int64_t{k_tile.first_block} * block_bytes,
                        int64_t{k_tile.blocks} * block_bytes, values.row_stride);
  const int tiles = ceil_div(gemm.tokens, panel_tokens);
  const int step = std::min(cache_line, ceil_div(panel_rows * block_bytes / block_vectors, tiles));
  constexpr std::array kernels{multiply_tile<1>, multiply_tile<2>, multiply_tile<panel_tokens>};
  static_assert(panel_tokens <= kernels.size());
  for (int token = 0; token < gemm.tokens;) {
    // A tile of one token has too few accumulators to hide the latency, so 4 tokens go as 2 and 2.
    const int left = gemm.tokens - token;
    const int count = left == 4 ? 2 : std::min(left, panel_tokens);
    prefetcher = kernels[count - 1](gemm, panel, k_tile, token, prefetcher, step);
    token += count;
  }
}

/// For what no decoder can load: a last, partial block, or columns that are not side by side.
inline void decode_scalar(const WeightData& weight, const KTile& k_tile, int block, float post_scale, int row,
                          Panel& panel) {
  std::array<float, block_columns> values{};
  const int first = (k_tile.first_block + block) * block_columns;
  for (int i = 0; i < std::min(block_columns, weight.columns - first); ++i) {
    float value = weight.code_value(k_tile.expert, k_tile.row, first + i) / post_scale;
    if (weight.has_scales()) value *= weight.block_scale(k_tile.expert, k_tile.row, first + i);
    values[position(weight.format, i)] = value;
  }
  Fragment vectors;
  std::memcpy(vectors.data(), values.data(), sizeof values);
  panel.set(row, block, vectors);
}

template <class Decoder>
void gemm_by_panels(const Gemm& gemm) {
  const Decoder decoder;
  const WeightData& weight = *gemm.weight;
  const int blocks = ceil_div(weight.columns, block_columns);
  const int loadable_blocks = weight.column_stride == 1 ? weight.columns / block_columns : 0;
  Panel panel;
  typename Decoder::Cursor cursor;
  // K tiles are the outer loop, so that the inputs of one stay in the L2 cache.
  for (int first_block = 0; first_block < blocks; first_block += k_tile_blocks) {
    const int count = std::min(k_tile_blocks, blocks - first_block);
    const int loadable = std::clamp(loadable_blocks - first_block, 0, count);
    for (int first = gemm.first_row; first < gemm.first_row + gemm.rows; first += panel_rows) {
      for (int row = 0; row < panel_rows; ++row) {
        const KTile k_tile{gemm.expert, clamped_row(gemm, first + row), first_block, loadable};
        if (loadable > 0) cursor.seek(weight, k_tile);
        for (int64_t block = 0; block < loadable; ++block)
          panel.set(row, block, decoder.decode(cursor, block));
        for (int block = loadable; block < count; ++block) {
          decode_scalar(weight, k_tile, block, Decoder::post_scale, row, panel);
        }
      }
      multiply_panel(gemm, panel, {gemm.expert, first, first_block, count}, Decoder::block_bytes);
    }
  }
}

/// Applies what the decoder left out: its `post_scale`, and any global scales.
inline void scale_acc(const Gemm& gemm, float post_scale) {
  const WeightData& weight = *gemm.weight;
  const int first_half = std::clamp(weight.rows / 2 - gemm.first_row, 0, gemm.rows);
  const float first_scale = post_scale * weight.row_scale(gemm.expert, 0);
  const float second_scale = post_scale * weight.row_scale(gemm.expert, weight.rows - 1);
  if (first_scale == 1 && second_scale == 1) return;
  for (int token = 0; token < gemm.tokens; ++token) {
    float* acc = gemm.acc + token * gemm.acc_stride;
    for (int row = 0; row < first_half; ++row) acc[row] *= first_scale;
    for (int row = first_half; row < gemm.rows; ++row) acc[row] *= second_scale;
  }
}

template <class Decoder>
void gemm_row_major(const Gemm& gemm) {
  const WeightData& weight = *gemm.weight;
  if (gemm.tokens > max_streamed_tokens || weight.column_stride != 1 || weight.columns % block_columns != 0) {
    gemm_by_panels<Decoder>(gemm);
  } else if (gemm.tokens == 1) {
    gemm_streaming<Decoder, 4, 1>(gemm);
  } else if (gemm.tokens == 2) {
    gemm_streaming<Decoder, 4, 2>(gemm);
  } else if (gemm.tokens == 3) {
    gemm_streaming<Decoder, panel_rows / 2, 3>(gemm);
  } else {
    gemm_streaming<Decoder, panel_rows / 2, 4>(gemm);
  }
  scale_acc(gemm, Decoder::post_scale);
}
