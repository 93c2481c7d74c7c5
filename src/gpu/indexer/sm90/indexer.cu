// The indexer's scores.
//
// A tile is 128 keys by 256 query rows (tokens x heads). The keys are the products' rows, so that the sum
// over heads stays within a thread and its three neighbours. One warpgroup gathers by cp.async, and widens
// FP8 keys for 16-bit queries. Two score, 64 keys each.
//
// Shared memory holds the queries, their weights, and as many stages of keys as fit. Memory bounds decode;
// the tensor cores, and the two instructions that each product costs, bound prefill.
#include "gpu/attention/sm90/plan.h"
#include "gpu/attention/sm90/producer.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::sm90::indexer {
namespace {

constexpr int producer_registers = 56;
constexpr int consumer_registers = 224;
constexpr int keys = tile.keys;
/// The query rows of one product.
constexpr int pass_rows = 128;
constexpr int passes = tile.rows / pass_rows;
constexpr int least_heads = 32;

struct Scoring {
  Gather gather;
  Array2d weights;
  PagedRows keys;
  KeyScales scales;
  ScoreRows out;
  int dim;
};

template <DType Type>
struct Config {
  static constexpr DType type = Type;
  static constexpr int value_bytes = size_of(Type);
  static constexpr int stages = 8 / value_bytes;
  using Rows = Tile<keys, dim * value_bytes / block_row_bytes>;
};

template <class C>
struct SharedStorage {
  typename C::Rows queries[passes];
  typename C::Rows keys[C::stages];
  float2 weights[tile.rows / 2];
  float scales[C::stages][indexer::keys];
  KeyRing<C::stages, indexer::keys> ring;
  PieceChannel channel;
  ShareSearch<attention_threads> search;

  __device__ void initialize() {
    ring.initialize();
    channel.initialize();
  }
};

template <class C, bool Widens>
struct Loader {
  static constexpr int lag = Widens ? C::stages - 2 : 0;

  const Scoring& scoring;
  SharedStorage<C>& shared;
  PipelineState<C::stages> started = {};
  PipelineState<C::stages> finished = {};

  static __device__ int own_key_row() { return C::Rows::own_row(); }

  __device__ void load_queries(const Piece& piece) {
    for (int pass = 0; pass < passes; ++pass) {
      const int row = pass * pass_rows + C::Rows::own_row();
      shared.queries[pass].copy(own_query(scoring.gather, piece.rows, row), scoring.dim * C::value_bytes);
      const QueryRow at(scoring.gather.shares, piece.rows, row);
      reinterpret_cast<float*>(shared.weights)[row] =
          row < piece.rows.count ? float_of(scoring.weights, piece.rows.first_token + at.query, at.head) : 0;
    }
  }

  __device__ __forceinline__ void step(const Piece& /*piece*/, const OwnKey& key, bool starts,
                                       bool finishes) {
    if (starts) start(key);
    if constexpr (Widens) {
      cp_async_commit();
      cp_async_wait<lag>();
      if (finishes) finish();
    }
  }

  __device__ void start(const OwnKey& key) {
    const int stage = started.index;
    shared.ring.empty[stage].wait(started.phase ^ 1);
    if (scoring.scales.data != nullptr) {
      cp_async_if<4>((key.present >> lane_index() & 1) != 0,
                     shared_address(&shared.scales[stage][threadIdx.x]),
                     &scoring.scales.at(key.page, key.offset));
    }
    if constexpr (Widens) {
      shared.keys[stage].stage(key.in(scoring.keys), scoring.dim);
    } else {
      shared.keys[stage].copy(key.in(scoring.keys), scoring.dim * C::value_bytes);
      shared.ring.full[stage].arrive_on_cp_async();
    }
    shared.ring.masks[stage].set(key.present);
    shared.ring.full[stage].arrive();
    started.advance();
  }

  __device__ void finish() {
    shared.keys[finished.index].template widen<C::type>();
    fence_proxy_async();
    shared.ring.full[finished.index].arrive();
    finished.advance();
  }
};

/// One product's share of a piece. Lane t of each four ends with the sums of its t-th 32 query rows.
class Pass {
 public:
  using Sums = float[pass_rows / 2];

  __device__ Pass(const Scoring& scoring, const Piece& piece, const float2* weights, int first_row) {
#pragma unroll
    for (int i = 0; i < pass_rows / 8; ++i) weights_[i] = weights[first_row / 2 + 4 * i + lane_index() % 4];
    const int row = first_row + lane_index() % 4 * least_heads;
    const QueryRow at(scoring.gather.shares, piece.rows, row);
    token_ = piece.rows.first_token + at.query;
    end_ =
        row < piece.rows.count && at.head == 0 ? min(piece.first_position + at.query + 1, piece.keys.end) : 0;
  }

  /// This thread's keys are at `position` and eight further on. A skipped key's `offset` is minus infinity.
  __device__ __forceinline__ void store(const Scoring& scoring, const Sums& sums, int position,
                                        const float (&scales)[2], const float (&offsets)[2]) const {
    float* out = scoring.out.row(token_) + position;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float totals[4] = {};
#pragma unroll
      for (int i = 0; i < pass_rows / 8; ++i) {
        // Twice the ReLU, by an instruction that runs at twice the rate of a maximum.
        const float first = sums[4 * i + 2 * half];
        const float second = sums[4 * i + 2 * half + 1];
        totals[i / 4] = fmaf(first + fabsf(first), weights_[i].x, totals[i / 4]);
        totals[i / 4] = fmaf(second + fabsf(second), weights_[i].y, totals[i / 4]);
      }
      float total = exchange(exchange(totals[0], totals[1], 1), exchange(totals[2], totals[3], 1), 2);
      if (scoring.gather.shares.group.value() > least_heads) total += __shfl_xor_sync(full_mask, total, 1);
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

  float2 weights_[pass_rows / 8];
  int token_;
  int end_;
};

template <class C, bool BothPasses>
__device__ __forceinline__ void score(const Scoring& scoring, SharedStorage<C>& shared, const Piece& piece,
                                      PipelineState<C::stages>& at, int first_key) {
  const Pass first(scoring, piece, shared.weights, 0);
  const Pass second(scoring, piece, shared.weights, pass_rows);
  const int own_key = static_cast<int>(threadIdx.x - warpgroup_size) / warp_size * 16 + lane_index() / 4;
  int position = piece.keys.begin + own_key;
  for (int left = uniform(scoring.gather.shares.key_tiles(piece.keys)); left > 0; --left, position += keys) {
    Pass::Sums first_sums;
    Pass::Sums second_sums;
    shared.ring.full[at.index].wait(at.phase);
    multiply_rows<C::type>(first_sums, shared.keys[at.index], first_key, shared.queries[0]);
    if constexpr (BothPasses)
      multiply_rows<C::type>(second_sums, shared.keys[at.index], first_key, shared.queries[1]);
    float scales[2];
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = own_key + 8 * half;
      scales[half] = scoring.scales.data != nullptr ? shared.scales[at.index][key] / 2 : 0.5F;
      offsets[half] = (shared.ring.masks[at.index].words[key / 32] >> key % 32 & 1) != 0 ? 0 : -INFINITY;
    }
    wgmma_wait<BothPasses ? 1 : 0>();
    fence_operand(first_sums);
    first.store(scoring, first_sums, position, scales, offsets);
    if constexpr (BothPasses) {
      wgmma_wait<0>();
      fence_operand(second_sums);
      second.store(scoring, second_sums, position, scales, offsets);
    }
    shared.ring.empty[at.index].arrive();
    at.advance();
  }
}

template <class C>
__global__ void __launch_bounds__(attention_threads, 1)
    scores_kernel(const __grid_constant__ Scoring scoring) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == attention_threads - 1) shared.initialize();

  shared.search.run(scoring.gather.shares);
  const int warpgroup = warp_index() / warpgroup_warps;
  if (warpgroup == 0) {
    setmaxnreg_dec<producer_registers>();
    if (C::type == DType::e4m3 || scoring.scales.data == nullptr) {
      produce(scoring.gather, shared.search.start(), shared.channel, Loader<C, false>{scoring, shared});
    } else if constexpr (C::type != DType::e4m3) {
      produce(scoring.gather, shared.search.start(), shared.channel, Loader<C, true>{scoring, shared});
    }
  } else {
    setmaxnreg_inc<consumer_registers>();
    PipelineState<C::stages> at;
    const int first_key = (warpgroup - 1) * keys / 2;
    shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
      if (uniform(piece.rows.count) > pass_rows) {
        score<C, true>(scoring, shared, piece, at, first_key);
      } else {
        score<C, false>(scoring, shared, piece, at, first_key);
      }
      shared.channel.release();
    });
  }
}

template <DType Type>
void launch_for(const Scoring& scoring, Stream stream) {
  using C = Config<Type>;
  launch<scores_kernel<C>>("launching the indexer's scores",
                           {scoring.gather.shares.blocks(), attention_threads, sizeof(SharedStorage<C>),
                            stream, Start::after_previous},
                           scoring);
}

}  // namespace

void launch_scores(const IndexerCall& call, const ScoreRows& rows) {
  const IndexerProblem& problem = call.problem;
  Shares shares = Shares::of({.tokens = problem.tokens,
                              .requests = problem.requests,
                              .heads = problem.heads,
                              .kv_heads = 1,
                              .max_keys = std::min(problem.max_keys, rows.columns)},
                             call.requests, tile, call.device.multiprocessors);
  shares.first_token = rows.first_token;
  shares.end_token = rows.end_token;
  const Scoring scoring{{shares, problem.pages, FastDivmod(problem.page_size), call.q},
                        call.weights,
                        call.keys,
                        call.scales,
                        rows,
                        problem.dim};
  if (problem.q_dtype == DType::e4m3) return launch_for<DType::e4m3>(scoring, call.stream);
  with_dtype(problem.q_dtype, [&](auto type) { launch_for<type.value>(scoring, call.stream); });
}

}  // namespace turnout::gpu::sm90::indexer
