// The indexer's scoring kernel, by wgmma.
//
// Tile: 128 keys by 256 query rows (tokens x heads). The keys are the GEMM's rows, so that the sum over heads
//   stays within a quad of lanes.
// Warp roles: a producer warpgroup loads by cp.async, and converts FP8 keys for 16-bit queries. Two consumer
//   warpgroups score 64 keys each.
// Shared memory: the queries, their heads' weights, and 128 KiB of keys in four or eight stages.
// Bound: memory in decode. In prefill, the tensor cores and the two instructions that each accumulator costs.
#include "gpu/attention/sm90/producer.cuh"
#include "gpu/indexer/sm90/plan.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::sm90::indexer {
namespace {

constexpr int keys = tile.keys;
/// The query rows of one GEMM.
constexpr int gemm_rows = 128;
constexpr int gemms = tile.rows / gemm_rows;
constexpr int min_heads = 32;

struct Params : LoadParams {
  Array2d weights;
  PagedRows keys;
  KeyScales scales;
  ScoreRows out;
  int dim;
};

template <DType Type>
struct Config {
  static constexpr DType type = Type;
  static constexpr int threads = 3 * warpgroup_size;
  static constexpr int producer_registers = 56;
  static constexpr int consumer_registers = 224;
  static constexpr int value_bytes = size_of(Type);
  static constexpr int stages = 8 / value_bytes;
  using Rows = SmemTile<keys, dim * value_bytes / line_bytes>;
};

template <class C>
struct SharedStorage {
  typename C::Rows queries[gemms];
  typename C::Rows keys[C::stages];
  float2 weights[tile.rows / 2];
  float scales[C::stages][indexer::keys];
  KeyPipeline<C::stages, indexer::keys> pipeline;
  SplitPipeline splits;
  RangeSearch<C::threads> search;

  __device__ void initialize() {
    pipeline.initialize(producer_arrivals, 2 * warpgroup_size);
    splits.initialize(producer_arrivals, 2 * warpgroup_size);
  }
};

template <class C, bool Converts>
struct Loader {
  static constexpr int lag = Converts ? C::stages - 2 : 0;

  const Params& params;
  SharedStorage<C>& shared;
  PipelineState<C::stages> started = {};
  PipelineState<C::stages> finished = {};

  static __device__ int lane_key_row() { return C::Rows::lane_row(); }

  __device__ void load_queries(const Split& split) {
    for (int gemm = 0; gemm < gemms; ++gemm) {
      const int row = gemm * gemm_rows + C::Rows::lane_row();
      shared.queries[gemm].copy(lane_query(params, split.rows, row), params.dim * C::value_bytes);
      const QueryRow at(params.schedule, split.rows, row);
      reinterpret_cast<float*>(shared.weights)[row] =
          row < split.rows.count ? float_of(params.weights, split.rows.first_token + at.query, at.head) : 0;
    }
  }

  __device__ __forceinline__ void step(const Split& /*split*/, const LaneKey& key, bool starts,
                                       bool finishes) {
    if (starts) start(key);
    if constexpr (Converts) {
      cp_async_commit();
      cp_async_wait<lag>();
      if (finishes) finish();
    }
  }

  __device__ void start(const LaneKey& key) {
    shared.pipeline.producer_acquire(started);
    if (params.scales.data != nullptr) {
      cp_async_if<4>((key.valid >> lane_index() & 1) != 0,
                     shared_address(&shared.scales[started.index][threadIdx.x]),
                     &params.scales.at(key.page, key.offset));
    }
    if constexpr (Converts) {
      shared.keys[started.index].copy_fp8(key.in(params.keys), params.dim);
    } else {
      shared.keys[started.index].copy(key.in(params.keys), params.dim * C::value_bytes);
      shared.pipeline.full_barrier(started).arrive_on_cp_async();
    }
    shared.pipeline.masks[started.index].set(key.valid);
    shared.pipeline.producer_commit(started);
    started.advance();
  }

  __device__ void finish() {
    shared.keys[finished.index].template convert_fp8<C::type>();
    fence_proxy_async();
    shared.pipeline.producer_commit(finished);
    finished.advance();
  }
};

/// One GEMM's epilogue: ReLU, and the weighted sum over heads. Lane t of a quad ends with the t-th 32 rows.
class Epilogue {
 public:
  using Acc = float[gemm_rows / 2];

  __device__ Epilogue(const Params& params, const Split& split, const float2* weights, int first_row) {
#pragma unroll
    for (int i = 0; i < gemm_rows / 8; ++i) weights_[i] = weights[first_row / 2 + 4 * i + lane_index() % 4];
    const int row = first_row + lane_index() % 4 * min_heads;
    const QueryRow at(params.schedule, split.rows, row);
    token_ = split.rows.first_token + at.query;
    const int last_key = params.schedule.requests.last_key(split.first_position + at.query);
    end_ = row < split.rows.count && at.head == 0 ? min(last_key + 1, split.keys.end) : 0;
  }

  /// This thread's keys are at `position` and eight further on. A skipped key's `offset` is minus infinity.
  __device__ __forceinline__ void store(const Params& params, const Acc& acc, int position,
                                        const float (&scales)[2], const float (&offsets)[2]) const {
    float* out = params.out.row(token_) + position;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float totals[4] = {};
#pragma unroll
      for (int i = 0; i < gemm_rows / 8; ++i) {
        // Twice the ReLU, by an instruction that runs at twice the rate of a maximum.
        const float first = acc[4 * i + 2 * half];
        const float second = acc[4 * i + 2 * half + 1];
        totals[i / 4] = fmaf(first + fabsf(first), weights_[i].x, totals[i / 4]);
        totals[i / 4] = fmaf(second + fabsf(second), weights_[i].y, totals[i / 4]);
      }
      float total = exchange(exchange(totals[0], totals[1], 1), exchange(totals[2], totals[3], 1), 2);
      if (params.schedule.gqa_group.value() > min_heads) total += __shfl_xor_sync(full_mask, total, 1);
      if (position + 8 * half < end_)
        out[8 * half] = offsets[half] < 0 ? offsets[half] : total * scales[half];
    }
  }

 private:
  /// The sum of `low` over this lane and the one `bit` away, in the lower of them; of `high` in the other.
  static __device__ float exchange(float low, float high, int bit) {
    const bool upper = (lane_index() & bit) != 0;
    return (upper ? high : low) + __shfl_xor_sync(full_mask, upper ? low : high, bit);
  }

  float2 weights_[gemm_rows / 8];
  int token_;
  int end_;
};

template <class C, bool BothGemms>
__device__ __forceinline__ void score(const Params& params, SharedStorage<C>& shared, const Split& split,
                                      PipelineState<C::stages>& state, int first_key) {
  const Epilogue first(params, split, shared.weights, 0);
  const Epilogue second(params, split, shared.weights, gemm_rows);
  const int own_key = static_cast<int>(threadIdx.x - warpgroup_size) / warp_size * 16 + lane_index() / 4;
  int position = split.keys.begin + own_key;
  for (int left = uniform(params.schedule.key_tiles(split.keys)); left > 0; --left, position += keys) {
    Epilogue::Acc first_acc;
    Epilogue::Acc second_acc;
    shared.pipeline.consumer_wait(state);
    issue_gemm<C::type>(first_acc, shared.keys[state.index], first_key, shared.queries[0]);
    if constexpr (BothGemms)
      issue_gemm<C::type>(second_acc, shared.keys[state.index], first_key, shared.queries[1]);
    float scales[2];
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = own_key + 8 * half;
      scales[half] = params.scales.data != nullptr ? shared.scales[state.index][key] / 2 : 0.5F;
      offsets[half] =
          (shared.pipeline.masks[state.index].words[key / 32] >> key % 32 & 1) != 0 ? 0 : -INFINITY;
    }
    wgmma_wait<BothGemms ? 1 : 0>();
    fence_operand(first_acc);
    first.store(params, first_acc, position, scales, offsets);
    if constexpr (BothGemms) {
      wgmma_wait<0>();
      fence_operand(second_acc);
      second.store(params, second_acc, position, scales, offsets);
    }
    shared.pipeline.consumer_release(state);
    state.advance();
  }
}

template <class C>
__device__ __forceinline__ void consume(const Params& params, SharedStorage<C>& shared, int first_key) {
  PipelineState<C::stages> state;
  shared.splits.for_each([&](const Split& split) TURNOUT_INLINE {
    if (uniform(split.rows.count) > gemm_rows) {
      score<C, true>(params, shared, split, state, first_key);
    } else {
      score<C, false>(params, shared, split, state, first_key);
    }
    shared.splits.release();
  });
}

template <class C>
__global__ void __launch_bounds__(C::threads, 1) scores_kernel(const __grid_constant__ Params params) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == C::threads - 1) shared.initialize();

  shared.search.run(params.schedule);
  const int warpgroup = warp_index() / warpgroup_warps;
  if (warpgroup == 0) {
    setmaxnreg_dec<C::producer_registers>();
    if (C::type == DType::e4m3 || params.scales.data == nullptr) {
      produce(params, shared.search.start(), shared.splits, Loader<C, false>{params, shared});
    } else if constexpr (C::type != DType::e4m3) {
      produce(params, shared.search.start(), shared.splits, Loader<C, true>{params, shared});
    }
  } else {
    setmaxnreg_inc<C::consumer_registers>();
    consume(params, shared, (warpgroup - 1) * keys / 2);
  }
}

template <DType Type>
void launch_for(const Params& params, Stream stream) {
  using C = Config<Type>;
  launch<scores_kernel<C>>(
      "launching the indexer's scores",
      {params.schedule.blocks(), C::threads, sizeof(SharedStorage<C>), stream, Start::after_previous},
      params);
}

}  // namespace

void launch_scores(const IndexerCall& call, const ScoreRows& rows) {
  const IndexerProblem& problem = call.problem;
  const StreamKSchedule schedule =
      scoring_schedule(call, rows, problem.heads, tile, call.device.multiprocessors);
  const Params params{{schedule, problem.pages, FastDivmod(problem.page_size), call.q},
                      call.weights,
                      call.keys,
                      call.scales,
                      rows,
                      problem.dim};
  if (problem.q_dtype == DType::e4m3) return launch_for<DType::e4m3>(params, call.stream);
  with_dtype(problem.q_dtype, [&](auto type) { launch_for<type.value>(params, call.stream); });
}

}  // namespace turnout::gpu::sm90::indexer
