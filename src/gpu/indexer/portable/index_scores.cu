// The indexer's scoring kernel for every GPU, head count and head size. FP8 is converted to 16 bits.
//
// Tile: a few tokens' queries (up to 128 rows) by 128 keys.
// Warp roles: none. Each wave loads 16 or 32 keys straight into registers, as the rows of its GEMM, so the
//   sum over heads is mostly within a lane.
// Shared memory: the queries and their heads' weights, 41 KB.
// Bound: memory in decode, and the tensor cores in prefill.
#include "gpu/attention/scheduler/range_search.cuh"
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
/// A row is read in steps of this many columns, of which a lane holds eight.
constexpr int step_columns = 32;

struct Params {
  IndexerProblem problem;
  StreamKSchedule schedule;
  HeadRows q;
  Array2d weights;
  PagedRows keys;
  KeyScales scales;
  ScoreRows out;
  /// The rows of `queries` for each token: a multiple of 16. More heads than that take several passes.
  int token_rows;
};

template <DType Type, int Dim>
struct Config {
  static constexpr DType dtype = Type;
  static constexpr int steps = Dim / step_columns;
  static constexpr int key_tiles = 256 / Dim;
  static constexpr int query_rows = 128 * 128 / Dim;

  struct SharedStorage {
    /// Padded, so that two rows' vectors lie in different banks.
    uint4 queries[query_rows][steps + 1][4];
    float weights[query_rows];
    BlockRange<threads> range;
  };
  static_assert(sizeof(SharedStorage) <= indexer_shared_bytes);
};

__device__ uint4 read_eight(const uint8_t* row, DType dtype, int column) {
  if (!is_fp8(dtype)) return *reinterpret_cast<const uint4*>(row + 2 * column);
  const uint2 codes = *reinterpret_cast<const uint2*>(row + column);
  return {codes.x, codes.y, 0, 0};
}

/// What `read_eight` gave, in 16 bits.
template <DType Type>
__device__ __forceinline__ uint4 widened(uint4 values, DType dtype) {
  if (dtype == DType::e4m3fnuz) return e4m3_pairs<Type, DType::e4m3fnuz>(values.x, values.y);
  return dtype == DType::e4m3 ? e4m3_pairs<Type>(values.x, values.y) : values;
}

template <class Config>
__device__ void load_queries(const Params& params, const TileRows& tokens, int first_head,
                             typename Config::SharedStorage& shared) {
  constexpr int row_vectors = 4 * Config::steps;
  const IndexerProblem& problem = params.problem;
#pragma unroll 4
  for (int at = thread_index(); at < tokens.count * params.token_rows * row_vectors; at += threads) {
    const int row = at / row_vectors;
    const int vector = at % row_vectors;
    const int token = tokens.first_token + tokens.first_row + row / params.token_rows;
    const int head = first_head + row % params.token_rows;
    uint4 values{};
    if (head < problem.heads && 8 * vector < problem.dim)
      values = read_eight(params.q.row(token, head), problem.q_dtype, 8 * vector);
    shared.queries[row][vector / 4][vector % 4] = widened<Config::dtype>(values, problem.q_dtype);
    if (vector == 0)
      shared.weights[row] = head < problem.heads ? float_of(params.weights, token, head) : 0.0F;
  }
}

/// The keys that a wave holds.
template <class Config>
class WaveKeys {
 public:
  __device__ __forceinline__ WaveKeys(const Params& params, const Split& split, int first_position)
      : first_position_(first_position) {
    const IndexerProblem& problem = params.problem;
    const int32_t* table = params.schedule.requests.pages_of(split.request);
    int pages[count];
#pragma unroll
    for (int i = 0; i < count; ++i)
      pages[i] = position(i) < split.keys.end ? table[position(i) / problem.page_size] : -1;
    uint4 vectors[Config::key_tiles][Config::steps][lane_rows];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int offset = position(i) % problem.page_size;
      valid_[i] = pages[i] >= 0 && pages[i] < problem.pages;
      scales_[i] = valid_[i] && params.scales.data != nullptr ? params.scales.at(pages[i], offset) : 1.0F;
#pragma unroll
      for (int step = 0; step < Config::steps; ++step) {
        const int column = step * step_columns + 8 * matrix::own_quarter();
        vectors[i / lane_rows][step][i % lane_rows] =
            valid_[i] && column < problem.dim
                ? read_eight(params.keys.row(pages[i], offset), problem.key_dtype, column)
                : uint4{};
      }
    }
#pragma unroll
    for (int i = 0; i < Config::key_tiles * Config::steps; ++i) {
      auto& rows = vectors[i / Config::steps][i % Config::steps];
#pragma unroll
      for (uint4& row : rows) row = widened<Config::dtype>(row, problem.key_dtype);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        keys_[i / Config::steps][i % Config::steps][half] = matrix::operand_of(rows, half);
    }
  }

  /// Scores `heads` rows of `queries` from `first_row` on. Stores the columns below `end`, or adds to them.
  __device__ __forceinline__ void score(const typename Config::SharedStorage& shared, int first_row,
                                        int heads, bool adds, int end, float* out) const {
    float totals[count] = {};
    for (int head = 0; head < heads; head += tile_side) {
      matrix::Accumulator acc[Config::key_tiles] = {};
      gemm_qk(shared, first_row + head, acc);
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        const int own_head = head + matrix::own_column(element);
        const float weight = shared.weights[first_row + own_head];
#pragma unroll
        for (int i = 0; i < count; ++i) {
          const float dot = acc[i / lane_rows].values[i % lane_rows][element];
          if (own_head < heads) totals[i] = fmaf(weight, max_nan(dot, 0.0F), totals[i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float score = matrix::sum_over_quarters(totals[i]) * scales_[i];
      if (matrix::own_quarter() != 0 || position(i) >= end) continue;
      out[position(i)] = valid_[i] ? score + (adds ? out[position(i)] : 0.0F) : -INFINITY;
    }
  }

 private:
  static constexpr int count = Config::key_tiles * lane_rows;

  [[nodiscard]] __device__ int position(int i) const {
    return first_position_ + i / lane_rows * tile_side + matrix::own_row(i % lane_rows);
  }

  __device__ __forceinline__ void gemm_qk(const typename Config::SharedStorage& shared, int first_row,
                                          matrix::Accumulator (&acc)[Config::key_tiles]) const {
#pragma unroll
    for (int step = 0; step < Config::steps; ++step) {
      uint4 queries[lane_rows];
#pragma unroll
      for (int r = 0; r < lane_rows; ++r)
        queries[r] = shared.queries[first_row + matrix::own_row(r)][step][matrix::own_quarter()];
#pragma unroll
      for (int i = 0; i < 2 * Config::key_tiles; ++i) {
        matrix::multiply<Config::dtype>(acc[i / 2], keys_[i / 2][step][i % 2],
                                        matrix::operand_of(queries, i % 2));
      }
    }
  }

  int first_position_;
  bool valid_[count];
  float scales_[count];
  matrix::Operand keys_[Config::key_tiles][Config::steps][2];
};

template <class Config>
__global__ void __launch_bounds__(threads, resident) scores_kernel(const __grid_constant__ Params params) {
  constexpr int wave_keys = Config::key_tiles * tile_side;
  auto& shared = shared_storage<typename Config::SharedStorage>();
  shared.range.start(params.schedule, nullptr);
  while (shared.range.next(params.schedule)) {
    const Split& split = shared.range.split();
    for (int first_head = 0; first_head < params.problem.heads; first_head += params.token_rows) {
      if (first_head > 0) __syncthreads();
      load_queries<Config>(params, split.rows, first_head, shared);
      __syncthreads();
      const int heads = min(params.token_rows, params.problem.heads - first_head);
      for (int position = split.keys.begin + wave_index() * wave_keys; position < split.keys.end;
           position += waves * wave_keys) {
        const WaveKeys<Config> keys(params, split, position);
        for (int i = 0; i < split.rows.count; ++i) {
          const int query = split.rows.first_row + i;
          keys.score(shared, i * params.token_rows, heads, first_head > 0,
                     min(split.keys.end, params.schedule.requests.last_key(split.first_position + query) + 1),
                     params.out.row(split.rows.first_token + query));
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
  const int blocks =
      call.device.multiprocessors * std::min(resident, call.device.shared_bytes / shared_bytes);
  const StreamKSchedule schedule = scoring_schedule(call, rows, 1, {tile_tokens, 128, 128, 256}, blocks);
  launch<scores_kernel<Config>>(
      "launching the portable indexer",
      {schedule.blocks(), threads, shared_bytes, call.stream, Start::after_previous},
      Params{problem, schedule, call.q, call.weights, call.keys, call.scales, rows, token_rows});
}

}  // namespace

void launch_scores(const IndexerCall& call, const ScoreRows& rows) {
  with_dtype(call.problem.q_dtype == DType::bf16 ? DType::bf16 : DType::fp16, [&](auto type) {
    if (call.problem.dim <= 128) return launch_scoring<Config<type.value, 128>>(call, rows);
    launch_scoring<Config<type.value, 256>>(call, rows);
  });
}

}  // namespace turnout::gpu::portable
