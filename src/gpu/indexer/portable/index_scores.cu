// The indexer's scores, for any head count and size.
//
// A block stages a few tokens' queries in 41 KB. Each of its waves then reads 32 keys at a time straight into
// registers, as the rows of its products, so the sum over heads is mostly within a lane. FP8 is multiplied in
// 16 bits. Memory bounds decode, and the tensor cores prefill.
#include <bit>

#include "gpu/attention/scheduler/block_range.cuh"
#include "gpu/dequant/e4m3_pairs.cuh"
#include "gpu/indexer/plan.h"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/matrix_tile.cuh"

namespace turnout::gpu::portable {
namespace {

using matrix::lane_rows;

constexpr int waves = 4;
constexpr int threads = waves * wave_size;
constexpr int resident = 3;
/// A lane holds eight values of each chunk of a row.
constexpr int chunk_columns = 32;

struct Scoring {
  IndexerProblem problem;
  Shares shares;
  HeadRows q;
  Array2d weights;
  PagedRows keys;
  KeyScales scales;
  ScoreRows out;
  /// The staged rows of a token: a multiple of 16. With more heads than that, it takes several passes.
  int token_rows;
};

template <DType Type, int Dim>
struct Config {
  static constexpr DType dtype = Type;
  static constexpr int chunks = Dim / chunk_columns;
  static constexpr int key_tiles = 256 / Dim;
  static constexpr int query_rows = 128 * 128 / Dim;

  struct SharedStorage {
    /// Padded, so that two rows' chunks lie in different banks.
    uint4 queries[query_rows][chunks + 1][4];
    float weights[query_rows];
    BlockShare<threads> share;
  };
  static_assert(sizeof(SharedStorage) <= indexer_shared_bytes);
};

__device__ uint4 read_eight(const uint8_t* row, DType dtype, int column) {
  if (dtype != DType::e4m3) return *reinterpret_cast<const uint4*>(row + 2 * column);
  const uint2 codes = *reinterpret_cast<const uint2*>(row + column);
  return {codes.x, codes.y, 0, 0};
}

template <class Config>
__device__ void stage_queries(const Scoring& call, const TileRows& tokens, int first_head,
                              typename Config::SharedStorage& shared) {
  constexpr int row_vectors = 4 * Config::chunks;
  const IndexerProblem& problem = call.problem;
#pragma unroll 4
  for (int at = thread_index(); at < tokens.count * call.token_rows * row_vectors; at += threads) {
    const int row = at / row_vectors;
    const int vector = at % row_vectors;
    const int token = tokens.first_token + tokens.first_row + row / call.token_rows;
    const int head = first_head + row % call.token_rows;
    uint4 values{};
    if (head < problem.heads && 8 * vector < problem.dim)
      values = read_eight(call.q.row(token, head), problem.q_dtype, 8 * vector);
    if (problem.q_dtype == DType::e4m3) values = e4m3_pairs<Config::dtype>(values.x, values.y);
    shared.queries[row][vector / 4][vector % 4] = values;
    if (vector == 0) shared.weights[row] = head < problem.heads ? float_of(call.weights, token, head) : 0.0F;
  }
}

/// The keys that a wave holds.
template <class Config>
class WaveKeys {
 public:
  __device__ __forceinline__ WaveKeys(const Scoring& call, const Piece& piece, int first_position)
      : first_position_(first_position) {
    const IndexerProblem& problem = call.problem;
    const int32_t* table = call.shares.requests.pages_of(piece.request);
    int pages[count];
#pragma unroll
    for (int i = 0; i < count; ++i)
      pages[i] = position(i) < piece.keys.end ? table[position(i) / problem.page_size] : -1;
    uint4 vectors[Config::key_tiles][Config::chunks][lane_rows];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int offset = position(i) % problem.page_size;
      present_[i] = pages[i] >= 0 && pages[i] < problem.pages;
      scales_[i] = present_[i] && call.scales.data != nullptr ? call.scales.at(pages[i], offset) : 1.0F;
#pragma unroll
      for (int chunk = 0; chunk < Config::chunks; ++chunk) {
        const int column = chunk * chunk_columns + 8 * matrix::own_quarter();
        vectors[i / lane_rows][chunk][i % lane_rows] =
            present_[i] && column < problem.dim
                ? read_eight(call.keys.row(pages[i], offset), problem.key_dtype, column)
                : uint4{};
      }
    }
#pragma unroll
    for (int i = 0; i < Config::key_tiles * Config::chunks; ++i) {
      auto& rows = vectors[i / Config::chunks][i % Config::chunks];
#pragma unroll
      for (uint4& row : rows) {
        if (problem.key_dtype == DType::e4m3) row = e4m3_pairs<Config::dtype>(row.x, row.y);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half)
        keys_[i / Config::chunks][i % Config::chunks][half] = matrix::operand_of(rows, half);
    }
  }

  /// Scores `heads` staged rows from `first_row`, into those of `out`'s columns below `end`.
  __device__ __forceinline__ void score(const typename Config::SharedStorage& shared, int first_row,
                                        int heads, bool adds, int end, float* out) const {
    float totals[count] = {};
    for (int head = 0; head < heads; head += tile_side) {
      matrix::Accumulator products[Config::key_tiles] = {};
      multiply(shared, first_row + head, products);
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        const int own_head = head + matrix::own_column(element);
        const float weight = shared.weights[first_row + own_head];
#pragma unroll
        for (int i = 0; i < count; ++i) {
          const float product = products[i / lane_rows].values[i % lane_rows][element];
          if (own_head < heads) totals[i] = fmaf(weight, max_nan(product, 0.0F), totals[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float score = matrix::sum_over_quarters(totals[i]) * scales_[i];
      if (matrix::own_quarter() != 0 || position(i) >= end) continue;
      out[position(i)] = present_[i] ? score + (adds ? out[position(i)] : 0.0F) : -INFINITY;
    }
  }

 private:
  static constexpr int count = Config::key_tiles * lane_rows;

  [[nodiscard]] __device__ int position(int i) const {
    return first_position_ + i / lane_rows * tile_side + matrix::own_row(i % lane_rows);
  }

  __device__ __forceinline__ void multiply(const typename Config::SharedStorage& shared, int first_row,
                                           matrix::Accumulator (&products)[Config::key_tiles]) const {
#pragma unroll
    for (int chunk = 0; chunk < Config::chunks; ++chunk) {
      uint4 queries[lane_rows];
#pragma unroll
      for (int r = 0; r < lane_rows; ++r)
        queries[r] = shared.queries[first_row + matrix::own_row(r)][chunk][matrix::own_quarter()];
#pragma unroll
      for (int i = 0; i < 2 * Config::key_tiles; ++i) {
        matrix::multiply<Config::dtype>(products[i / 2], keys_[i / 2][chunk][i % 2],
                                        matrix::operand_of(queries, i % 2));
      }
    }
  }

  int first_position_;
  bool present_[count];
  float scales_[count];
  matrix::Operand keys_[Config::key_tiles][Config::chunks][2];
};

template <class Config>
__global__ void __launch_bounds__(threads, resident) scores_kernel(const __grid_constant__ Scoring call) {
  constexpr int wave_keys = Config::key_tiles * tile_side;
  auto& shared = shared_storage<typename Config::SharedStorage>();
  shared.share.start(call.shares, nullptr);
  while (shared.share.next(call.shares)) {
    const Piece& piece = shared.share.piece();
    for (int first_head = 0; first_head < call.problem.heads; first_head += call.token_rows) {
      if (first_head > 0) __syncthreads();
      stage_queries<Config>(call, piece.rows, first_head, shared);
      __syncthreads();
      const int heads = min(call.token_rows, call.problem.heads - first_head);
      for (int position = piece.keys.begin + wave_index() * wave_keys; position < piece.keys.end;
           position += waves * wave_keys) {
        const WaveKeys<Config> keys(call, piece, position);
        for (int i = 0; i < piece.rows.count; ++i) {
          const int query = piece.rows.first_row + i;
          keys.score(shared, i * call.token_rows, heads, first_head > 0,
                     min(piece.keys.end, piece.first_position + query + 1),
                     call.out.row(piece.rows.first_token + query));
        }
      }
    }
  }
}

template <class Config>
void launch_scoring(const IndexerCall& call, const ScoreRows& rows) {
  constexpr int shared_bytes = sizeof(typename Config::SharedStorage);
  const IndexerProblem& problem = call.problem;
  const int token_rows = std::clamp(round_up(problem.heads, tile_side), tile_side, Config::query_rows);
  const int tile_tokens = static_cast<int>(std::bit_floor<unsigned>(Config::query_rows / token_rows));
  // To the schedule, a token is one row.
  const AttentionProblem as_attention{.tokens = problem.tokens,
                                      .requests = problem.requests,
                                      .heads = 1,
                                      .kv_heads = 1,
                                      .max_keys = std::min(problem.max_keys, rows.columns)};
  Shares shares =
      Shares::of(as_attention, call.requests, {tile_tokens, 128, 128, 256},
                 call.device.multiprocessors * std::min(resident, call.device.shared_bytes / shared_bytes));
  shares.first_token = rows.first_token;
  shares.end_token = rows.end_token;
  launch<scores_kernel<Config>>(
      "launching the portable indexer",
      {shares.blocks(), threads, shared_bytes, call.stream, Start::after_previous},
      Scoring{problem, shares, call.q, call.weights, call.keys, call.scales, rows, token_rows});
}

}  // namespace

void launch_scores(const IndexerCall& call, const ScoreRows& rows) {
  with_dtype(call.problem.q_dtype == DType::bf16 ? DType::bf16 : DType::fp16, [&](auto type) {
    if (call.problem.dim <= 128) return launch_scoring<Config<type.value, 128>>(call, rows);
    launch_scoring<Config<type.value, 256>>(call, rows);
  });
}

}  // namespace turnout::gpu::portable
