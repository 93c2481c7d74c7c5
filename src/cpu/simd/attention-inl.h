// The GEMMs and the softmax of attention and the indexer. Part of kernels-inl.h.
//
// Scores are stored as [key, query row], with vectors along the rows, so the softmax never reduces over
// lanes. Both GEMMs are then one kernel, which broadcasts its left operand: keys times transposed queries,
// and probabilities times values. Rows too few to fill a vector use dot products, in the same layout.

/// Prefetches the cache lines of a `PrefetchList` in `steps` equal parts.
class RowPrefetcher {
 public:
  RowPrefetcher(const PrefetchList& ahead, int steps)
      : ahead_(ahead), step_bytes_(ceil_div(ahead.rows.count * (ahead.bytes + cache_line), steps)) {}

  TURNOUT_INLINE void advance(int steps) {
    int due = due_ + steps * step_bytes_;
    while (due > 0) {
      if (line_ >= end_) {
        if (row_ == ahead_.rows.count) break;
        const auto start = std::bit_cast<uintptr_t>(ahead_.rows[row_++]);
        line_ = start - start % cache_line;
        end_ = start + ahead_.bytes;
      }
      for (; line_ < end_ && due > 0; line_ += cache_line, due -= cache_line) {
        __builtin_prefetch(std::bit_cast<const void*>(line_), 0, 2);  // into the L2 cache
      }
    }
    due_ = due;
  }

 private:
  PrefetchList ahead_;
  int step_bytes_;
  int due_ = 0;
  int row_ = 0;
  uintptr_t line_ = 0;
  uintptr_t end_ = 0;
};

/// out[m] = the sum over k of left(m, k) * right[k]. If `Accumulates`, left(m, k) is left[k * left_stride +
/// m] and rescale[m] * out[m] is added too; if not, it is left[m * left_stride + k].
template <bool Accumulates>
struct BroadcastGemm {
  const float* left;
  int64_t left_stride;
  const float* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
  const float* rescale;
  int rows;
  int vectors;
  int depth;

  /// The register tile is 6 rows of this many vectors.
  static constexpr int tile_vectors = panel_rows / 2;

  void run(const PrefetchList& ahead) const {
    RowPrefetcher prefetcher(ahead, rows * vectors);
    // Fewer rows take more vectors, since 8 accumulators are needed to hide the latency.
    if (rows == 1) return columns_from<8>(0, prefetcher);
    if (rows == 2) return columns_from<4>(0, prefetcher);
    columns_from<tile_vectors>(0, prefetcher);
  }

  template <int Vectors>
  void columns_from(int vector, RowPrefetcher& prefetcher) const {
    constexpr int max_rows = Vectors == 1 ? 8 : (Vectors <= tile_vectors ? 6 : 8 / Vectors);
    for (; vector + Vectors <= vectors; vector += Vectors)
      rows_from<max_rows, Vectors>(0, vector, prefetcher);
    if constexpr (Vectors > 1) columns_from<Vectors / 2>(vector, prefetcher);
  }

  template <int Rows, int Vectors>
  void rows_from(int row, int vector, RowPrefetcher& prefetcher) const {
    for (; row + Rows <= rows && (Rows != 6 || rows - row != 8); row += Rows) {  // 8 rows run as 4 + 4
      prefetcher.advance(Rows * Vectors);
      multiply<Rows, Vectors>(row, vector * lanes);
    }
    if constexpr (Rows > 1) rows_from<Rows == 6 ? 4 : Rows / 2, Vectors>(row, vector, prefetcher);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void multiply(int64_t row, int64_t column) const {
    float* const to = out + row * out_stride + column;
    const int64_t to_stride = out_stride;
    RegisterTile<Vectors, Rows> tile{};
    const float* a = left + (Accumulates ? row : row * left_stride);
    const float* b = right + column;
    for (int k = depth; k > 0; --k, a += Accumulates ? left_stride : 1, b += right_stride) {
      std::array<Vec, Vectors> values;
      TURNOUT_UNROLL for (int i = 0; i < Vectors; ++i) {
        values[i] = Rows > 1 ? in_register(load(b + i * lanes)) : load(b + i * lanes);
      }
      TURNOUT_UNROLL for (int m = 0; m < Rows; ++m) {
        const Vec factor = splat(a[Accumulates ? m : m * left_stride]);
        TURNOUT_UNROLL for (int i = 0; i < Vectors; ++i) {
          tile[m][i] = multiply_add(factor, values[i], tile[m][i]);
        }
      }
    }
    TURNOUT_UNROLL for (int m = 0; m < Rows; ++m) {
      TURNOUT_UNROLL for (int i = 0; i < Vectors; ++i) {
        // The old accumulator is added last, so that it is rounded once a tile and not once a key.
        float* const at = to + m * to_stride + i * lanes;
        store(at, Accumulates ? multiply_add(load(at), splat(rescale[row + m]), tile[m][i]) : tile[m][i]);
      }
    }
  }
};

/// Eight scores at a time. Past the last key the tile holds stale data, whose scores are never used.
template <int Width>
void score_by_dot_products(const QkGemm& qk, const PrefetchList& ahead) {
  if constexpr (2 * Width < lanes) {
    if (qk.width > Width) return score_by_dot_products<2 * Width>(qk, ahead);
  }
  constexpr int keys = 8 / Width;
  const int64_t stride = padded_stride(qk.dim);
  RowPrefetcher prefetcher(ahead, ceil_div(qk.count, keys));
  for (int first = 0; first < qk.count; first += keys) {
    prefetcher.advance(1);
    const float* rows = qk.keys + first * stride;
    std::array<Vec, 8> acc{};
    for (int64_t i = 0; i < qk.dim; i += lanes) {
      std::array<Vec, Width> queries;
      TURNOUT_UNROLL for (int row = 0; row < Width; ++row) {
        queries[row] = in_register(load(qk.queries + row * stride + i));
      }
      TURNOUT_UNROLL for (int key = 0; key < keys; ++key) {
        const Vec values = in_register(load(rows + key * stride + i));
        TURNOUT_UNROLL for (int row = 0; row < Width; ++row) {
          acc[key * Width + row] = multiply_add(values, queries[row], acc[key * Width + row]);
        }
      }
    }
    TURNOUT_UNROLL for (int i = 0; i < 8; i += 4) {
      const F32x4 four = sum_lanes(acc[i], acc[i + 1], acc[i + 2], acc[i + 3]);
      std::memcpy(qk.scores + first * Width + i, &four, sizeof four);
    }
  }
}

inline void qk_gemm(const QkGemm& qk, PrefetchList ahead) {
  if (qk.width < lanes) {
    score_by_dot_products<1>(qk, ahead);
  } else {
    BroadcastGemm<false>{qk.keys,  padded_stride(qk.dim), qk.queries, qk.width, qk.scores, qk.width, nullptr,
                         qk.count, qk.width / lanes,      qk.dim}
        .run(ahead);
  }
  if (qk.softcap == 0) return;
  for (int i = 0; i < qk.count * qk.width; i += lanes) {
    store(qk.scores + i, soft_capped(load(qk.scores + i), qk.softcap));
  }
}

inline void pv_gemm(const PvGemm& pv, PrefetchList ahead) {
  BroadcastGemm<true>{pv.probabilities,      pv.width,   pv.values, pv.values_stride,        pv.acc,
                      padded_stride(pv.dim), pv.rescale, pv.rows,   ceil_div(pv.dim, lanes), pv.count}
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
  return series * __builtin_bit_cast(Vec, (as_ints(rounded) & 255) << 23);
}

/// Gives each lane the largest of the lanes that hold its row.
TURNOUT_INLINE Vec row_max(Vec values, int width) {
  std::array<float, 2 * lanes> twice;
  for (int step = width; step < lanes; step *= 2) {
    store(twice.data(), values);
    store(twice.data() + lanes, values);
    values = larger(values, load(twice.data() + step));
  }
  return values;
}

inline void softmax_step(const SoftmaxStep& softmax) {
  const int stride = std::max(softmax.width, lanes);
  const int size = softmax.count * softmax.width;
  float* const scores = softmax.scores;
  if (size % lanes != 0) store(scores + size, splat(-INFINITY));
  for (int first = 0; first < stride; first += lanes) {
    const Vec before = load(softmax.running_max + first);
    Vec max = before;
    for (int i = first; i < size; i += stride) max = larger(max, load(scores + i));
    max = row_max(max, softmax.width);
    Vec total{};
    for (int i = first; i < size; i += stride) {
      const Vec probabilities = power_of_two(load(scores + i) - max);
      store(scores + i, probabilities);
      total += probabilities;
    }
    const Vec factor = power_of_two(before - max);
    store(softmax.running_max + first, max);
    store(softmax.running_sum + first, multiply_add(load(softmax.running_sum + first), factor, total));
    store(softmax.rescale + first, factor);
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
    const F32x4 four = sum_lanes(totals[0], totals[1], totals[2], totals[3]);
    std::memcpy(sums + first, &four, sizeof four);
  }
}

constexpr TileOps tile_ops{lanes, to_float, from_float, amax, qk_gemm, softmax_step, pv_gemm, sum_heads};
