// The products and the softmax of attention and the indexer. Part of kernels-inl.h.
//
// Scores lie by key, with vectors across the query rows, so the softmax sums no lanes. Both products are then
// one kernel, which broadcasts its left operand: keys times transposed queries, and weights times values.
// Rows too few to fill a vector are scored by dot products, into the same layout.

/// Asks for the cache lines of a `Lookahead` in `steps` equal shares.
class Fetcher {
 public:
  Fetcher(const Lookahead& ahead, int steps)
      : ahead_(ahead), step_bytes_(ceil_div(ahead.rows.count * (ahead.bytes + cache_line), steps)) {}

  TURNOUT_INLINE void advance(int steps) {
    int owed = owed_ + steps * step_bytes_;
    while (owed > 0) {
      if (line_ >= end_) {
        if (row_ == ahead_.rows.count) break;
        const auto start = std::bit_cast<uintptr_t>(ahead_.rows[row_++]);
        line_ = start - start % cache_line;
        end_ = start + ahead_.bytes;
      }
      for (; line_ < end_ && owed > 0; line_ += cache_line, owed -= cache_line) {
        __builtin_prefetch(std::bit_cast<const void*>(line_), 0, 2);  // into the L2 cache
      }
    }
    owed_ = owed;
  }

 private:
  Lookahead ahead_;
  int step_bytes_;
  int owed_ = 0;
  int row_ = 0;
  uintptr_t line_ = 0;
  uintptr_t end_ = 0;
};

/// out[m] = the sum over k of left(m, k) * right[k]. If `Adds`, left(m, k) is left[k * left_stride + m] and
/// factors[m] * out[m] joins the sum; if not, it is left[m * left_stride + k].
template <bool Adds>
struct Broadcasting {
  const float* left;
  int64_t left_stride;
  const float* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
  const float* factors;
  int rows;
  int vectors;
  int depth;

  /// The register tile is 6 rows of this many vectors.
  static constexpr int tile_vectors = panel_rows / 2;

  void run(const Lookahead& ahead) const {
    Fetcher fetcher(ahead, rows * vectors);
    // Fewer rows take more vectors, since 8 accumulators are needed to hide the latency.
    if (rows == 1) return columns_from<8>(0, fetcher);
    if (rows == 2) return columns_from<4>(0, fetcher);
    columns_from<tile_vectors>(0, fetcher);
  }

  template <int Vectors>
  void columns_from(int vector, Fetcher& fetcher) const {
    constexpr int tallest = Vectors == 1 ? 8 : (Vectors <= tile_vectors ? 6 : 8 / Vectors);
    for (; vector + Vectors <= vectors; vector += Vectors) rows_from<tallest, Vectors>(0, vector, fetcher);
    if constexpr (Vectors > 1) columns_from<Vectors / 2>(vector, fetcher);
  }

  template <int Rows, int Vectors>
  void rows_from(int row, int vector, Fetcher& fetcher) const {
    for (; row + Rows <= rows && (Rows != 6 || rows - row != 8); row += Rows) {  // 8 go as 4 and 4
      fetcher.advance(Rows * Vectors);
      multiply<Rows, Vectors>(row, vector * lanes);
    }
    if constexpr (Rows > 1) rows_from<Rows == 6 ? 4 : Rows / 2, Vectors>(row, vector, fetcher);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void multiply(int64_t row, int64_t column) const {
    float* const to = out + row * out_stride + column;
    const int64_t to_stride = out_stride;
    Tile<Vectors, Rows> tile{};
    const float* a = left + (Adds ? row : row * left_stride);
    const float* b = right + column;
    for (int k = depth; k > 0; --k, a += Adds ? left_stride : 1, b += right_stride) {
      std::array<Vec, Vectors> values;
      TURNOUT_UNROLL for (int i = 0; i < Vectors; ++i) {
        values[i] = Rows > 1 ? in_register(load(b + i * lanes)) : load(b + i * lanes);
      }
      TURNOUT_UNROLL for (int m = 0; m < Rows; ++m) {
        const Vec factor = splat(a[Adds ? m : m * left_stride]);
        TURNOUT_UNROLL for (int i = 0; i < Vectors; ++i) {
          tile[m][i] = multiply_add(factor, values[i], tile[m][i]);
        }
      }
    }
    TURNOUT_UNROLL for (int m = 0; m < Rows; ++m) {
      TURNOUT_UNROLL for (int i = 0; i < Vectors; ++i) {
        // The earlier sum joins last, so that a long one is rounded once a tile and not once a key.
        float* const at = to + m * to_stride + i * lanes;
        store(at, Adds ? multiply_add(load(at), splat(factors[row + m]), tile[m][i]) : tile[m][i]);
      }
    }
  }
};

/// Eight scores at a time. The keys past the last are whatever the tile holds, and so are their scores.
template <int Width>
void score_by_dot_products(const Scoring& scoring, const Lookahead& ahead) {
  if constexpr (2 * Width < lanes) {
    if (scoring.width > Width) return score_by_dot_products<2 * Width>(scoring, ahead);
  }
  constexpr int keys = 8 / Width;
  const int64_t stride = stride_of(scoring.dim);
  Fetcher fetcher(ahead, ceil_div(scoring.count, keys));
  for (int first = 0; first < scoring.count; first += keys) {
    fetcher.advance(1);
    const float* rows = scoring.keys + first * stride;
    std::array<Vec, 8> sums{};
    for (int64_t i = 0; i < scoring.dim; i += lanes) {
      std::array<Vec, Width> queries;
      TURNOUT_UNROLL for (int row = 0; row < Width; ++row) {
        queries[row] = in_register(load(scoring.queries + row * stride + i));
      }
      TURNOUT_UNROLL for (int key = 0; key < keys; ++key) {
        const Vec values = in_register(load(rows + key * stride + i));
        TURNOUT_UNROLL for (int row = 0; row < Width; ++row) {
          sums[key * Width + row] = multiply_add(values, queries[row], sums[key * Width + row]);
        }
      }
    }
    TURNOUT_UNROLL for (int i = 0; i < 8; i += 4) {
      const Quad four = sum_lanes(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
      std::memcpy(scoring.scores + first * Width + i, &four, sizeof four);
    }
  }
}

TURNOUT_INLINE Vec capped(Vec scores, float softcap) {
  const Vec x = scores / softcap;
  const Vec square = x * x;
  // Near 0 the exponential's form cancels, so the series of tanh(x) / x takes over, within 4e-7.
  Vec series = splat(-17.0F / 315);
  for (const float term : {2.0F / 15, -1.0F / 3, 1.0F}) series = multiply_add(series, square, splat(term));
  return square < 0.0625F ? scores * series : softcap * (1.0F - 2.0F / (exponential(x + x) + 1.0F));
}

inline void score(const Scoring& scoring, Lookahead ahead) {
  if (scoring.width < lanes) {
    score_by_dot_products<1>(scoring, ahead);
  } else {
    Broadcasting<false>{scoring.keys,  stride_of(scoring.dim), scoring.queries,
                        scoring.width, scoring.scores,         scoring.width,
                        nullptr,       scoring.count,          scoring.width / lanes,
                        scoring.dim}
        .run(ahead);
  }
  if (scoring.softcap == 0) return;
  for (int i = 0; i < scoring.count * scoring.width; i += lanes) {
    store(scoring.scores + i, capped(load(scoring.scores + i), scoring.softcap));
  }
}

inline void weigh(const Weighing& weighing, Lookahead ahead) {
  Broadcasting<true>{weighing.weights,       weighing.width, weighing.values,
                     weighing.values_stride, weighing.sums,  stride_of(weighing.dim),
                     weighing.factors,       weighing.rows,  ceil_div(weighing.dim, lanes),
                     weighing.count}
      .run(ahead);
}

/// 2^x for x of at most 0, within 4e-6; exactly 1 at 0, and exactly 0 from -127 down. See `exponential`.
TURNOUT_INLINE Vec power_of_two(Vec x) {
  x = at_least(x, -127.0F);
  constexpr float rounder = 0x1.8p23F + 127;
  const Vec rounded = x + rounder;
  const Vec r = x - (rounded - rounder);
  Vec series = splat(1.33335581e-3F);
  for (const float term : {9.61812911e-3F, 5.55041087e-2F, 0.240226507F, 0.693147181F, 1.0F}) {
    series = multiply_add(series, r, splat(term));
  }
  return series * __builtin_bit_cast(Vec, (bits_in(rounded) & 255) << 23);
}

/// Gives each lane the largest of the lanes that hold its row.
TURNOUT_INLINE Vec largest_of_each_row(Vec values, int width) {
  std::array<float, 2 * lanes> twice;
  for (int step = width; step < lanes; step *= 2) {
    store(twice.data(), values);
    store(twice.data() + lanes, values);
    values = larger(values, load(twice.data() + step));
  }
  return values;
}

inline void soften(const Softmax& softmax) {
  const int span = std::max(softmax.width, lanes);
  const int size = softmax.count * softmax.width;
  float* const scores = softmax.scores;
  if (size % lanes != 0) store(scores + size, splat(-INFINITY));
  for (int first = 0; first < span; first += lanes) {
    const Vec before = load(softmax.largest + first);
    Vec largest = before;
    for (int i = first; i < size; i += span) largest = larger(largest, load(scores + i));
    largest = largest_of_each_row(largest, softmax.width);
    Vec total{};
    for (int i = first; i < size; i += span) {
      const Vec weights = power_of_two(load(scores + i) - largest);
      store(scores + i, weights);
      total += weights;
    }
    const Vec factor = power_of_two(before - largest);
    store(softmax.largest + first, largest);
    store(softmax.totals + first, multiply_add(load(softmax.totals + first), factor, total));
    store(softmax.factors + first, factor);
  }
}

inline void sum_heads(const float* scores, int width, int count, const float* weights, int rows,
                      float* sums) {
  for (int first = 0; first < count; first += 4) {
    std::array<Vec, 4> totals{};
    for (int row = 0; row < rows; row += lanes) {
      TURNOUT_UNROLL for (int key = 0; key < 4; ++key) {
        totals[key] = multiply_add(at_least(load(scores + (first + key) * width + row), 0),
                                   load(weights + row), totals[key]);
      }
    }
    const Quad four = sum_lanes(totals[0], totals[1], totals[2], totals[3]);
    std::memcpy(sums + first, &four, sizeof four);
  }
}

constexpr TileSteps tile_steps{lanes, widen, narrow, largest_magnitude, score, soften, weigh, sum_heads};
