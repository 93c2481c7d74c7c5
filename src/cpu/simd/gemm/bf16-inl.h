// The GEMM of bf16 inputs with a dense bf16 weight whose rows are contiguous. It follows kernels-inl.h, in an
// instruction set that has `multiply_add_pairs` and `load_first_pairs`.
//
// A vector holds 32 columns as they are stored, so nothing is decoded or copied. Otherwise it works as
// row_major-inl.h does, and its two paths add in the same order.
//
// The instruction takes subnormal operands and results for 0. So each input carries a threshold, above which
// an accumulator cannot have lost anything that counts. Those below it are computed again in fp32.

constexpr int pair_bytes = sizeof(Vec);
/// `panel_rows` rows of a K tile must stay in the L1 cache.
constexpr int bf16_k_tile_columns = 1024;
constexpr int bf16_streams = 4;
/// As many as there are registers for, beside `bf16_streams` rows.
constexpr int max_bf16_streamed_tokens = 6;
constexpr float least_normal = 0x1p-126F;

/// It follows an input's codes, which are padded with zeros to whole blocks.
constexpr int threshold_index(int columns) { return round_up(columns, block_columns) / 2; }

inline void round_to_bf16(Format /*format*/, float* input, int columns) {
  const int padded = round_up(columns, block_columns);
  Vec largest{};
  for (int i = 0; i < padded; i += lanes) {
    // Nothing bounds what a subnormal input would have added, since the weights are not known.
    const Vec sizes = magnitudes(load(input + i));
    largest = larger(largest, sizes < least_normal ? (sizes > 0 ? splat(INFINITY) : sizes) : sizes);
  }
  std::array<float, lanes> sizes{};
  store(sizes.data(), largest);
  const float bound = amax(sizes.data(), lanes);
  row_from_float<DType::bf16>(input, {DType::bf16, padded}, reinterpret_cast<uint8_t*>(input));
  // A column loses less than 2^-126 times its input to a subnormal weight, and 2^-126 to a subnormal sum. The
  // threshold is 2^24 times what all of them can lose.
  input[threshold_index(columns)] = bound == 0 ? 0 : (bound + 1) * 0x1p-102F * static_cast<float>(columns);
}

/// Some columns of one row, in bytes.
struct ByteRange {
  int64_t begin;
  int64_t end;
};

template <int Count>
using BytePointers = std::array<const uint8_t*, Count>;

/// Meanwhile it prefetches the same range of the rows `ahead`.
template <int Rows, int Tokens, int Ahead>
TURNOUT_INLINE RegisterTile<Rows, Tokens> multiply_bf16(const BytePointers<Rows>& rows,
                                                        const float* const* inputs, ByteRange range,
                                                        const BytePointers<Ahead>& ahead) {
  BytePointers<Tokens> tokens;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) tokens[token] = as<uint8_t>(inputs[token]);
  RegisterTile<Rows, Tokens> tile{};
  int64_t at = range.begin;
  for (; at + pair_bytes <= range.end; at += pair_bytes) {
    TURNOUT_UNROLL for (const uint8_t* row : ahead) __builtin_prefetch(row + at, 0, 2);
    std::array<Vec, Tokens> input;
    TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) input[token] =
        in_register(load(tokens[token] + at));
    TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec values = in_register(load(rows[row] + at));
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        tile[token][row] = multiply_add_pairs(values, input[token], tile[token][row]);
      }
    }
  }
  if (at < range.end) [[unlikely]] {
    TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec values = load_first_pairs(rows[row] + at, static_cast<int>(range.end - at) / 4);
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        tile[token][row] = multiply_add_pairs(values, load(tokens[token] + at), tile[token][row]);
      }
    }
  }
  return tile;
}

/// `first` counts from the GEMM's first row.
template <int Rows>
TURNOUT_INLINE BytePointers<Rows> rows_from(const Gemm& gemm, int first, int spacing) {
  BytePointers<Rows> rows;
  TURNOUT_UNROLL for (int row = 0; row < Rows; ++row) {
    rows[row] =
        gemm.weight->values.row(gemm.expert, clamped_row(gemm, gemm.first_row + first + row * spacing));
  }
  return rows;
}

TURNOUT_INLINE ByteRange k_tile_at(const Gemm& gemm, int column) {
  return {int64_t{2} * column, int64_t{2} * std::min(column + bf16_k_tile_columns, gemm.weight->columns)};
}

/// As `gemm_streaming`.
template <int Tokens>
void bf16_streaming(const Gemm& gemm) {
  if constexpr (Tokens > 1) {
    if (gemm.tokens < Tokens) return bf16_streaming<Tokens - 1>(gemm);
  }
  const int stream_rows = ceil_div(gemm.rows, bf16_streams);
  for (int first = 0; first < stream_rows; ++first) {
    const auto rows = rows_from<bf16_streams>(gemm, first, stream_rows);
    for (int column = 0; column < gemm.weight->columns; column += bf16_k_tile_columns) {
      reduce_into_streams<bf16_streams, Tokens>(
          multiply_bf16<bf16_streams, Tokens, 0>(rows, gemm.inputs, k_tile_at(gemm, column), {}),
          gemm.acc + first, gemm.acc_stride, stream_rows);
    }
  }
}

/// Multiplies some rows, which the first tile of tokens brings into the L1 cache, by all the tokens. Each
/// tile prefetches one or two of the rows `next`.
template <int Rows, int Tokens>
TURNOUT_INLINE void multiply_bf16_panel(const Gemm& gemm, int first_row, ByteRange range,
                                        const BytePointers<Rows>& next, int first_token = 0) {
  const auto rows = rows_from<Rows>(gemm, first_row, 1);
  const int step = gemm.tokens >= Rows * panel_tokens ? 1 : 2;
  int token = first_token;
  for (int ahead = token / panel_tokens * step; token + Tokens <= gemm.tokens;
       token += Tokens, ahead += step) {
    const BytePointers<2> prefetched{ahead < Rows ? next[ahead] : rows[0],
                                     ahead < Rows ? next[ahead + step - 1] : rows[0]};
    reduce_into<Rows, Tokens>(multiply_bf16<Rows, Tokens, 2>(rows, gemm.inputs + token, range, prefetched),
                              gemm.acc + token * gemm.acc_stride + first_row, gemm.acc_stride);
  }
  if constexpr (Tokens > 1) {
    if (token < gemm.tokens) multiply_bf16_panel<Rows, Tokens - 1>(gemm, first_row, range, next, token);
  }
}

inline void bf16_by_panels(const Gemm& gemm) {
  const WeightData& weight = *gemm.weight;
  // K tiles are the outer loop, so that the inputs of one stay in the L2 cache.
  for (int column = 0; column < weight.columns; column += bf16_k_tile_columns) {
    for (int first = 0; first < gemm.rows; first += panel_rows) {
      // After the GEMM's last rows come those of the next task.
      BytePointers<panel_rows> next;
      for (int row = 0; row < panel_rows; ++row) {
        next[row] = weight.values.row(gemm.expert,
                                      std::min(gemm.first_row + first + panel_rows + row, weight.rows - 1));
      }
      multiply_bf16_panel<panel_rows, panel_tokens>(gemm, first, k_tile_at(gemm, column), next);
    }
  }
}

TURNOUT_INLINE Vec as_floats(Ints bits) { return __builtin_bit_cast(Vec, bits); }

/// A row times an input, by multiply-adds that keep subnormals.
inline float dot_in_fp32(const uint8_t* row, const uint8_t* input, int64_t bytes) {
  Vec even{};
  Vec odd{};
  for (int64_t at = 0; at < bytes; at += pair_bytes) {
    const Ints weights =
        as_ints(load_first_pairs(row + at, static_cast<int>(std::min<int64_t>(bytes - at, pair_bytes)) / 4));
    const Ints inputs = as_ints(load(input + at));
    even = multiply_add(as_floats(weights << 16), as_floats(inputs << 16), even);
    odd = multiply_add(as_floats(weights & ~0xFFFF), as_floats(inputs & ~0xFFFF), odd);
  }
  return sum_lanes(even + odd, Vec{}, Vec{}, Vec{})[0];
}

inline void recompute_small_sums(const Gemm& gemm) {
  const WeightData& weight = *gemm.weight;
  const int threshold = threshold_index(weight.columns);
  Ints small{};
  for (int token = 0; token < gemm.tokens; ++token) {
    const float* acc = gemm.acc + token * gemm.acc_stride;
    for (int row = 0; row < gemm.rows; row += lanes)
      small |= magnitudes(load(acc + row)) < gemm.inputs[token][threshold];
  }
  int32_t any = 0;
  TURNOUT_UNROLL for (int lane = 0; lane < lanes; ++lane) any |= small[lane];
  for (int row = 0; row < gemm.rows && any != 0; ++row) {
    const uint8_t* values = weight.values.row(gemm.expert, gemm.first_row + row);
    const int64_t bytes = int64_t{2} * weight.columns;
    // Engines pad weights with rows of zeros, whose sums are right.
    if (values[0] == 0 && std::memcmp(values, values + 1, bytes - 1) == 0) continue;
    for (int token = 0; token < gemm.tokens; ++token) {
      float& sum = gemm.acc[token * gemm.acc_stride + row];
      if (std::fabs(sum) < gemm.inputs[token][threshold])
        sum = dot_in_fp32(values, as<uint8_t>(gemm.inputs[token]), bytes);
    }
  }
}

inline void run_bf16_gemm(const Gemm& gemm) {
  clear_acc(gemm);
  if (gemm.weight->columns == 0) return;
  gemm.tokens <= max_bf16_streamed_tokens ? bf16_streaming<max_bf16_streamed_tokens>(gemm)
                                          : bf16_by_panels(gemm);
  recompute_small_sums(gemm);
}

inline int bf16_position(int column) { return column; }

constexpr NarrowGemm bf16_gemm{bf16_position, round_to_bf16, run_bf16_gemm};
