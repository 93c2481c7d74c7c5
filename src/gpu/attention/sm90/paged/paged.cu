// Paged attention by wgmma: prefill, and any decode that the decode kernel does not take.
//
// Tile: 128 query rows by 128 keys; 192 rows at head size 64, and 64 keys at 256.
// Warp roles: a producer warpgroup loads Q, K and V, and converts an FP8 cache in place. Two or three
//   consumer warpgroups have 64 rows each, and ping-pong: one's softmax runs under another's GEMMs.
// Shared memory: Q, and as many stages of K and V as fit in 227 KiB.
// Bound: memory in decode, the tensor cores in prefill. At head size 64 the exponentials take as long.
#include "gpu/attention/sm90/epilogue.cuh"
#include "gpu/attention/sm90/paged/plan.h"
#include "gpu/pipeline/named_barrier.cuh"

namespace turnout::gpu::sm90::paged {
namespace {

constexpr int consumer_rows = 64;

template <DType Type, size_t Size>
struct Config {
  static constexpr DType type = Type;
  static constexpr int key_dim = head_sizes[Size].key_dim;
  static constexpr int value_dim = head_sizes[Size].value_dim;
  static constexpr int consumers = tile_of(head_sizes[Size]).rows / consumer_rows;
  static constexpr int threads = (1 + consumers) * warpgroup_size;
  static constexpr int producer_registers = consumers == 2 ? 72 : 56;
  static constexpr int consumer_registers = consumers == 2 ? 216 : 152;
  static constexpr int keys = tile_of(head_sizes[Size]).keys;
  using Queries = SmemTile<consumer_rows, key_dim / 64>;
  using Keys = SmemTile<keys, key_dim / 64>;
  using Values = SmemTile<keys, value_dim / 64>;
  static constexpr int stages =
      (max_block_shared_bytes - 1024 - consumers * sizeof(Queries)) / (sizeof(Keys) + sizeof(Values));
};

template <class C>
struct SharedStorage {
  typename C::Queries queries[C::consumers];
  typename C::Keys keys[C::stages];
  typename C::Values values[C::stages];
  KeyPipeline<C::stages, C::keys> k_pipeline;
  Pipeline<C::stages> v_pipeline;
  SplitPipeline splits;
  RangeSearch<C::threads> search;

  __device__ void initialize() {
    constexpr int consumer_threads = C::consumers * warpgroup_size;
    k_pipeline.initialize(producer_arrivals, consumer_threads);
    v_pipeline.initialize(producer_arrivals, consumer_threads);
    splits.initialize(producer_arrivals, consumer_threads);
    fence_barrier_init();
  }
};

template <class C, bool Fp8>
struct Loader {
  /// The consumers release a tile's V only after the next tile's QK GEMM.
  static constexpr int lag = Fp8 ? std::max(C::stages - 3, 0) : 0;

  const WgmmaParams& params;
  SharedStorage<C>& shared;
  PipelineState<C::stages> started = {};
  PipelineState<C::stages> finished = {};

  static __device__ int lane_key_row() { return C::Keys::lane_row(); }

  __device__ void load_queries(const Split& split) {
#pragma unroll
    for (int consumer = 0; consumer < C::consumers; ++consumer) {
      const int row = consumer * consumer_rows + C::Queries::lane_row();
      shared.queries[consumer].copy(lane_query(params, split.rows, row), 2 * params.problem.key_dim);
    }
  }

  __device__ __forceinline__ void step(const Split& split, const LaneKey& key, bool starts, bool finishes) {
    if (starts) start(split, key);
    if constexpr (Fp8) {
      cp_async_commit();
      cp_async_wait<lag>();
      if (finishes) finish();
    }
  }

  __device__ void start(const Split& split, const LaneKey& key) {
    shared.k_pipeline.producer_acquire(started);
    shared.k_pipeline.masks[started.index].set(key.valid);
    load(shared.keys[started.index], params.key_tma, params.keys, params.problem.key_dim, key,
         split.rows.kv_head, shared.k_pipeline.full_barrier(started));
    shared.v_pipeline.producer_acquire(started);
    load(shared.values[started.index], params.value_tma, params.values, params.problem.value_dim, key,
         split.rows.kv_head, shared.v_pipeline.full_barrier(started));
    started.advance();
  }

  __device__ void finish() {
    convert(shared.keys[finished.index], shared.k_pipeline.full_barrier(finished));
    convert(shared.values[finished.index], shared.v_pipeline.full_barrier(finished));
    finished.advance();
  }

  template <class Rows>
  __device__ __forceinline__ void load(Rows& tile, const TmaCache& tma, const PagedRows& rows, int dim,
                                       const LaneKey& key, int head, Mbarrier& full) const {
    if constexpr (Fp8) {
      tile.copy_fp8(key.in(rows, head), dim, params.policy());
      full.arrive();
    } else {
      tma.template load<0, 0, Rows::panels>(tile, rows, dim, key, head, full, params.policy());
    }
  }

  template <class Rows>
  static __device__ void convert(Rows& tile, Mbarrier& full) {
    tile.template convert_fp8<C::type>();
    fence_proxy_async();
    full.arrive();
  }
};

enum class Barrier : uint8_t {
  /// One for each consumer warpgroup.
  mma_turn = 1,
};

/// Makes the `count` consumer warpgroups that have rows take turns to issue their GEMMs.
class PingPong {
 public:
  __device__ PingPong(int consumer, int count)
      : own_(Barrier::mma_turn, consumer),
        next_(Barrier::mma_turn, consumer + 1 < count ? consumer + 1 : 0),
        enabled_(count > 1) {}

  static __device__ void open() { NamedBarrier(Barrier::mma_turn).arrive(threads); }

  __device__ void wait_turn() const {
    if (enabled_) own_.sync(threads);
  }
  __device__ void pass_turn() const {
    if (enabled_) next_.arrive(threads);
  }

 private:
  static constexpr int threads = 2 * warpgroup_size;
  NamedBarrier own_;
  NamedBarrier next_;
  bool enabled_;
};

template <class C>
class Consumer {
 public:
  __device__ Consumer(const WgmmaParams& params, SharedStorage<C>& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run(const Split& split) {
    const int tiles = uniform(params_.schedule.key_tiles(split.keys));
    const int rows = uniform(split.rows.count);
    const int first_row = index_ * consumer_rows;
    if (rows <= first_row) return skip_tiles(tiles);
    TileSoftmax softmax(params_, split, first_row + warp_row());
    const float value_scale = params_.value_scale.of(split.rows.kv_head);
    Acc acc = {};
    if (tiles > 0) {
      const PingPong ping_pong(index_, ceil_div(rows, consumer_rows));
      if constexpr (C::consumers == 2) {
        mainloop_overlapped(softmax, acc, tiles, ping_pong);
      } else {
        mainloop_serial(softmax, acc, tiles, ping_pong);
      }
    } else {
      shared_.splits.release();
    }
    float lses[2];
    const RowFactors factors = softmax.finalize(params_, split, first_row + warp_row(), value_scale, lses);
    finish_split<C::threads>(
        params_, split, first_row + warp_row(), 0, acc, factors, lses, [&](RowFactors last) TURNOUT_INLINE {
          store_split<C::type>(params_, split, first_row + warp_row(), 0, acc, last, lses);
        });
  }

 private:
  static constexpr int steps = C::keys / 16;
  using Acc = float[C::value_dim / 2];
  using TileSoftmax = Softmax<C::keys, C::type>;
  using Scores = typename TileSoftmax::Scores;
  using Probs = uint32_t[steps][4];

  /// For a warpgroup with no rows in this split.
  __device__ void skip_tiles(int tiles) {
    shared_.splits.release();
    for (int tile = 0; tile < tiles; ++tile, state_.advance()) {
      shared_.k_pipeline.consumer_wait(state_);
      shared_.k_pipeline.consumer_release(state_);
      shared_.v_pipeline.consumer_wait(state_);
      shared_.v_pipeline.consumer_release(state_);
    }
  }

  __device__ __forceinline__ KeyMask<C::keys> issue_qk(Scores& scores, const PingPong& ping_pong) {
    shared_.k_pipeline.consumer_wait(state_);
    const KeyMask<C::keys> mask = shared_.k_pipeline.masks[state_.index];
    ping_pong.wait_turn();
    issue_gemm<C::type>(scores, shared_.queries[index_], 0, shared_.keys[state_.index]);
    return mask;
  }

  __device__ __forceinline__ void issue_pv(Acc& acc, const Probs& probs, int stage) {
    const uint64_t values = shared_.values[stage].mn_major_descriptor();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < steps; ++step)
      wgmma_transposed<C::type>(acc, probs[step], advance_descriptor(values, step * 16 * line_bytes));
    wgmma_commit();
  }

  __device__ __forceinline__ RowFactors softmax_step(TileSoftmax& softmax, Scores& scores,
                                                     KeyMask<C::keys> mask, bool last) {
    fence_operand(scores);
    shared_.k_pipeline.consumer_release(state_);
    if (last) shared_.splits.release();
    const RowFactors factors = softmax.template update_max<true>(params_, scores, mask);
#pragma unroll
    for (int step = 0; step < steps; ++step) softmax.exponentiate(scores, step);
    fence_operand(scores);
    // This wait's branch also keeps ptxas from moving the next `wgmma_wait` above the exponentials.
    shared_.v_pipeline.consumer_wait(state_);
    return factors;
  }

  static __device__ __forceinline__ void pack(const Scores& scores, Probs& probs) {
#pragma unroll
    for (int step = 0; step < steps; ++step) TileSoftmax::pack(scores, step, probs[step]);
    fence_operand(probs);
  }

  /// For two consumers: a tile's softmax runs under the previous tile's PV GEMM.
  __device__ __forceinline__ void mainloop_overlapped(TileSoftmax& softmax, Acc& acc, int tiles,
                                                      PingPong ping_pong) {
    Scores scores = {};
    Probs probs;
    const KeyMask<C::keys> first_mask = issue_qk(scores, ping_pong);
    ping_pong.pass_turn();
    wgmma_wait<0>();
    softmax_step(softmax, scores, first_mask, tiles == 1);
    pack(scores, probs);
    for (int left = tiles - 1; left > 0; --left) {
      const auto previous = state_;
      state_.advance();
      fence_operand(acc);
      const KeyMask<C::keys> mask = issue_qk(scores, ping_pong);
      issue_pv(acc, probs, previous.index);
      ping_pong.pass_turn();
      wgmma_wait<1>();
      const RowFactors factors = softmax_step(softmax, scores, mask, left == 1);
      wgmma_wait<0>();
      fence_operand(acc);
      shared_.v_pipeline.consumer_release(previous);
      factors.apply(acc);
      pack(scores, probs);
    }
    fence_operand(acc);
    issue_pv(acc, probs, state_.index);
    wgmma_wait<0>();
    fence_operand(acc);
    shared_.v_pipeline.consumer_release(state_);
    state_.advance();
  }

  /// Three consumers have registers for only one tile, so they overlap the PV GEMM with its own exponentials.
  __device__ __forceinline__ void mainloop_serial(TileSoftmax& softmax, Acc& acc, int tiles,
                                                  PingPong ping_pong) {
    for (int left = tiles; left > 0; --left, state_.advance()) {
      Scores scores = {};
      shared_.k_pipeline.consumer_wait(state_);
      ping_pong.wait_turn();
      issue_gemm<C::type>(scores, shared_.queries[index_], 0, shared_.keys[state_.index]);
      ping_pong.pass_turn();
      const KeyMask<C::keys> mask = shared_.k_pipeline.masks[state_.index];
      shared_.v_pipeline.consumer_wait(state_);
      wgmma_wait<0>();
      fence_operand(scores);
      shared_.k_pipeline.consumer_release(state_);
      if (left == 1) shared_.splits.release();
      softmax.template update_max<true>(params_, scores, mask).apply(acc);
      fence_operand(acc);
      Probs probs;
      const uint64_t values = shared_.values[state_.index].mn_major_descriptor();
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        softmax.exponentiate(scores, step);
        TileSoftmax::pack(scores, step, probs[step]);
        fence_operand(probs[step]);
        wgmma_fence();
        wgmma_transposed<C::type>(acc, probs[step], advance_descriptor(values, step * 16 * line_bytes));
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operand(acc);
      shared_.v_pipeline.consumer_release(state_);
    }
  }

  const WgmmaParams& params_;
  SharedStorage<C>& shared_;
  int index_;
  PipelineState<C::stages> state_;
};

template <class C>
__global__ void __launch_bounds__(C::threads, 1) paged_kernel(const __grid_constant__ WgmmaParams params) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == C::threads - 1) shared.initialize();
  griddepcontrol_wait();
  shared.search.run(params.schedule);
  const int warpgroup = warp_index() / warpgroup_warps;
  if (warpgroup == 0) {
    setmaxnreg_dec<C::producer_registers>();
    if (params.problem.format == CacheFormat::plain) {
      produce(params, shared.search.start(), shared.splits, Loader<C, false>{params, shared});
    } else {
      produce(params, shared.search.start(), shared.splits, Loader<C, true>{params, shared});
    }
  } else {
    setmaxnreg_inc<C::consumer_registers>();
    if (warpgroup == 2) PingPong::open();
    if (threadIdx.x == C::threads - 1) params.publish_merge_task(shared.search.start());
    Consumer<C> consumer(params, shared, warpgroup - 1);
    shared.splits.for_each([&](const Split& split) TURNOUT_INLINE { consumer.run(split); });
  }
}

template <DType Type, size_t Size = 0>
void launch_for_head_size(const AttentionCall& call) {
  if constexpr (Size + 1 < head_sizes.size()) {
    if (head_size_of(call.problem) > Size) return launch_for_head_size<Type, Size + 1>(call);
  }
  using C = Config<Type, Size>;
  launch_wgmma<paged_kernel<C>, SharedStorage<C>>("launching the attention kernel", call,
                                                  tile_of(head_sizes[Size]), C::threads);
}

}  // namespace

void run(const AttentionCall& call) {
  with_dtype(call.problem.dtype, [&](auto type) { launch_for_head_size<type.value>(call); });
}

}  // namespace turnout::gpu::sm90::paged
