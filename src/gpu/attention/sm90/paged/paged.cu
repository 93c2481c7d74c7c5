// Paged attention by wgmma: prefill, and any decode that the decode kernel does not take.
//
// Tile: 128 query rows by 128 keys; 192 rows at head size 64, and 64 keys at 256.
// Warp roles: a producer warpgroup loads Q, K and V, and converts an FP8 cache in place. Two or three
//   consumer warpgroups have 64 rows each, and ping-pong: one's softmax runs under another's GEMMs.
// Shared memory: Q, and as many stages of K and V as fit in 227 KiB.
// Bound: memory in decode, the tensor cores in prefill. At head size 64 the exponentials take as long.
#include "gpu/attention/sm90/epilogue.cuh"
#include "gpu/attention/sm90/paged/fp16_queries.cuh"
#include "gpu/attention/sm90/paged/plan.h"
#include "gpu/pipeline/named_barrier.cuh"

namespace turnout::gpu::sm90::paged {
namespace {

constexpr int consumer_rows = 64;

/// `Invariant` is compiled apart, since its unused code would cost other prefills up to 4%.
template <DType Type, size_t Size, bool Invariant>
struct Config {
  static constexpr bool invariant = Invariant;
  /// That of the GEMMs' operands.
  static constexpr DType type = Type;
  /// FP8 codes become fp16 in a quarter of the instructions that bf16 takes. So the
  /// fp16 kernel also takes bf16 queries over such a cache, and the bf16 kernel of its size takes none.
  static constexpr bool converts_queries = Invariant && Type == DType::fp16;
  static constexpr bool takes_fp8 =
      !Invariant || Type == DType::fp16 || !head_sizes[Size].is_built(DType::fp16, true);
  static constexpr int key_dim = head_sizes[Size].key_dim;
  static constexpr int value_dim = head_sizes[Size].value_dim;
  /// With 1, a split of up to eight rows has a mainloop of its own. That saves a decode over FP8 keys 11%.
  static constexpr int decode_halves = Invariant && key_dim <= 128 ? 1 : 2;
  static constexpr int consumers = tile_of(head_sizes[Size]).rows / consumer_rows;
  static constexpr int threads = (1 + consumers) * warpgroup_size;
  static constexpr int consumer_registers = consumers == 3 ? 152 : (Invariant && key_dim == 128 ? 208 : 216);
  static constexpr int producer_registers = consumers == 3 ? 56 : 504 - 2 * consumer_registers;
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
    if (starts) {
      start_keys(split, key);
      start_values(split, key);
    }
    if constexpr (Fp8) {
      cp_async_commit();
      cp_async_wait<lag>();
      if (finishes) finish();
    }
  }

  __device__ void start_keys(const Split& split, const LaneKey& key) {
    shared.k_pipeline.producer_acquire(started);
    shared.k_pipeline.masks[started.index].set(key.valid);
    load(shared.keys[started.index], params.key_tma, params.keys, params.problem.key_dim, key,
         split.rows.kv_head, shared.k_pipeline.full_barrier(started));
  }

  __device__ void start_values(const Split& split, const LaneKey& key) {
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

/// An FP8 loader whose copies and conversions alternate, so that some are always in flight. A proxy fence
/// would wait for those, so it is left to the consumers.
template <class C>
struct AlternatingLoader : Loader<C, true> {
  using Base = Loader<C, true>;
  using Base::shared, Base::started;
  /// The steps by which K's conversion trails its copy. V's trails by one more, and no further: the consumers
  /// release a tile's V only once the next tile's is full.
  static constexpr int k_lag = std::min(C::stages - 2, 2);
  static constexpr int lead = k_lag + 1;
  static_assert(lead < C::stages && Base::lag < C::stages);

  /// Bit i tells whether the step i before this one started a tile.
  uint32_t history = 0;

  __device__ __forceinline__ void step(const Split& split, const LaneKey& key, bool starts) {
    if (starts) Base::start_keys(split, key);
    finish(shared.values, shared.v_pipeline);
    if (starts) Base::start_values(split, key);
    history = history << 1 | (starts ? 1 : 0);
    finish(shared.keys, shared.k_pipeline);
  }

  /// Converts the tile of bit `k_lag` of the history, if it has one.
  template <class Rows>
  __device__ __forceinline__ void finish(Rows* tiles, Pipeline<C::stages>& pipeline) {
    cp_async_commit();
    cp_async_wait<2 * k_lag + 1>();
    if ((history >> k_lag & 1) == 0) return;
    int stage = started.index - __popc(history & ((2U << k_lag) - 1));
    if (stage < 0) stage += C::stages;
    tiles[stage].template convert_fp8<C::type>();
    pipeline.producer_commit({stage});
  }
};

/// `produce` under `batch_invariant`, whose splits are too many to drain a pipeline after each.
/// `step(split, key, starts)` leaves a tile to the next `lead` steps, which may be a later split's.
template <class Params, class Loader>
__device__ __forceinline__ void produce_across_splits(const Params& params, const BlockStart& start,
                                                      SplitPipeline& splits, Loader loader) {
  RangeIterator range(params.schedule, static_cast<int>(blockIdx.x), start);
  RangeIterator& saved = splits.ranges[warp_index()];
  for (uint32_t count = 0;; ++count, range = saved) {
    const bool has_queries = range.is_within_tile();
    Split split;
    // The last split has no rows, and its steps only finish the tiles before it.
    if (!range.template next<true, Invariance::always>(params.schedule, start, split)) split = {};
    split.resumes = has_queries;
    __syncwarp();
    if (lane_index() == 0) saved = range;
    __syncwarp();
    KeyLookup lookup(params, split, loader.lane_key_row());
    if (threadIdx.x == 0) splits.write(count, split);
    lookup.skip_before(params.schedule.first_key_of(split));
    const int tiles = params.schedule.key_tiles(split.keys);
    const int queries_step = count == 0 ? 0 : Loader::lead;
    for (int step = 0;; ++step) {
      if (step == queries_step) {
        splits.send(count, [&](Mbarrier& full) TURNOUT_INLINE {
          if (!split.resumes && split.rows.count > 0) loader.load_queries(split);
          full.arrive_on_cp_async();
        });
      }
      if (step >= max(tiles, queries_step)) break;
      const LaneKey key = lookup.current(params);
      lookup.advance(params);
      loader.step(split, key, step < tiles);
    }
    if (split.rows.count == 0) return cp_async_wait_all();
  }
}

enum class Barrier : uint8_t {
  /// One for each consumer warpgroup.
  mma_turn = 1,
  /// Likewise.
  queries_converted = 4,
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
    if (has_bf16_queries() && !any_in_wave(split.resumes)) queries_to_fp16();
    TileSoftmax softmax(params_, split, first_row + warp_row());
    const float value_scale = params_.value_scale.of(split.rows.kv_head);
    Acc acc = {};
    if (tiles > 0) {
      const PingPong ping_pong(index_, ceil_div(rows, consumer_rows));
      if (C::decode_halves == 1 && rows <= 8) {
        mainloop<C::decode_halves>(softmax, acc, tiles, ping_pong);
      } else {
        mainloop<2>(softmax, acc, tiles, ping_pong);
      }
    } else {
      shared_.splits.release();
    }
    float lses[2];
    const RowFactors factors = softmax.finalize(params_, split, first_row + warp_row(), value_scale, lses);
    if constexpr (C::converts_queries) {
      if (has_bf16_queries()) return finish<DType::bf16>(split, first_row + warp_row(), acc, factors, lses);
    }
    finish<C::type>(split, first_row + warp_row(), acc, factors, lses);
  }

 private:
  static constexpr int steps = C::keys / 16;
  using Acc = float[C::value_dim / 2];
  using TileSoftmax = Softmax<C::keys, C::type>;
  using Scores = typename TileSoftmax::Scores;
  using Probs = uint32_t[steps][4];

  template <DType Type>
  __device__ __forceinline__ void finish(const Split& split, int first_row, Acc& acc, RowFactors factors,
                                         float (&lses)[2]) const {
    const auto store = [&](RowFactors last) TURNOUT_INLINE {
      store_split<Type>(params_, split, first_row, 0, acc, last, lses);
    };
    if constexpr (C::invariant) {
      finish_segment<C::threads, Type>(params_, split, first_row, 0, acc, factors, lses, store);
    } else {
      finish_split<C::threads>(params_, split, first_row, 0, acc, factors, lses, store);
    }
  }

  [[nodiscard]] __device__ bool has_bf16_queries() const {
    return C::converts_queries && params_.problem.dtype == DType::bf16;
  }

  __device__ __forceinline__ void queries_to_fp16() {
    if constexpr (C::converts_queries) {
      query_units_ = convert_to_fp16(shared_.queries[index_]);
      fence_proxy_async();
      NamedBarrier(Barrier::queries_converted, index_).sync(warpgroup_size);
    }
  }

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

  /// Comes between a wait for a tile of `AlternatingLoader`'s and its GEMM.
  __device__ __forceinline__ void fence_converted() const {
    if (C::invariant && C::takes_fp8 && params_.problem.format != CacheFormat::plain) fence_proxy_async();
  }

  __device__ __forceinline__ KeyMask<C::keys> issue_qk(Scores& scores, const PingPong& ping_pong) {
    shared_.k_pipeline.consumer_wait(state_);
    fence_converted();  // For the previous tile's V too.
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

  template <int Halves>
  __device__ __forceinline__ RowFactors softmax_step(TileSoftmax& softmax, Scores& scores,
                                                     KeyMask<C::keys> mask, bool last) {
    fence_operand(scores);
    shared_.k_pipeline.consumer_release(state_);
    if (last) shared_.splits.release();
    if constexpr (C::converts_queries) query_units_.apply(scores);
    const RowFactors factors = softmax.template update_max<true, Halves>(params_, scores, mask);
#pragma unroll
    for (int step = 0; step < steps; ++step) softmax.template exponentiate<Halves>(scores, step);
    fence_operand(scores);
    // This wait's branch also keeps ptxas from moving the next `wgmma_wait` above the exponentials.
    shared_.v_pipeline.consumer_wait(state_);
    return factors;
  }

  template <int Halves>
  static __device__ __forceinline__ void pack(const Scores& scores, Probs& probs) {
#pragma unroll
    for (int step = 0; step < steps; ++step) TileSoftmax::template pack<Halves>(scores, step, probs[step]);
    fence_operand(probs);
  }

  template <int Halves>
  __device__ __forceinline__ void mainloop(TileSoftmax& softmax, Acc& acc, int tiles, PingPong ping_pong) {
    if constexpr (C::consumers == 2) {
      mainloop_overlapped<Halves>(softmax, acc, tiles, ping_pong);
    } else {
      mainloop_serial<Halves>(softmax, acc, tiles, ping_pong);
    }
  }

  /// For two consumers: a tile's softmax runs under the previous tile's PV GEMM.
  template <int Halves>
  __device__ __forceinline__ void mainloop_overlapped(TileSoftmax& softmax, Acc& acc, int tiles,
                                                      PingPong ping_pong) {
    Scores scores = {};
    Probs probs;
    const KeyMask<C::keys> first_mask = issue_qk(scores, ping_pong);
    ping_pong.pass_turn();
    wgmma_wait<0>();
    softmax_step<Halves>(softmax, scores, first_mask, tiles == 1);
    pack<Halves>(scores, probs);
    for (int left = tiles - 1; left > 0; --left) {
      const auto previous = state_;
      state_.advance();
      fence_operand(acc);
      const KeyMask<C::keys> mask = issue_qk(scores, ping_pong);
      issue_pv(acc, probs, previous.index);
      ping_pong.pass_turn();
      wgmma_wait<1>();
      const RowFactors factors = softmax_step<Halves>(softmax, scores, mask, left == 1);
      wgmma_wait<0>();
      fence_operand(acc);
      shared_.v_pipeline.consumer_release(previous);
      factors.apply(acc);
      pack<Halves>(scores, probs);
    }
    fence_converted();
    fence_operand(acc);
    issue_pv(acc, probs, state_.index);
    wgmma_wait<0>();
    fence_operand(acc);
    shared_.v_pipeline.consumer_release(state_);
    state_.advance();
  }

  /// Three consumers have registers for only one tile, so they overlap the PV GEMM with its own exponentials.
  template <int Halves>
  __device__ __forceinline__ void mainloop_serial(TileSoftmax& softmax, Acc& acc, int tiles,
                                                  PingPong ping_pong) {
    for (int left = tiles; left > 0; --left, state_.advance()) {
      Scores scores = {};
      shared_.k_pipeline.consumer_wait(state_);
      fence_converted();
      ping_pong.wait_turn();
      issue_gemm<C::type>(scores, shared_.queries[index_], 0, shared_.keys[state_.index]);
      ping_pong.pass_turn();
      const KeyMask<C::keys> mask = shared_.k_pipeline.masks[state_.index];
      shared_.v_pipeline.consumer_wait(state_);
      wgmma_wait<0>();
      fence_operand(scores);
      fence_converted();
      shared_.k_pipeline.consumer_release(state_);
      if (left == 1) shared_.splits.release();
      softmax.template update_max<true, Halves>(params_, scores, mask).apply(acc);
      fence_operand(acc);
      Probs probs;
      const uint64_t values = shared_.values[state_.index].mn_major_descriptor();
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        softmax.template exponentiate<Halves>(scores, step);
        TileSoftmax::template pack<Halves>(scores, step, probs[step]);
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
  RowFactors query_units_ = {1, 1};
};

template <class C, bool Fp8>
__device__ __forceinline__ void producer_warpgroup(const WgmmaParams& params, SharedStorage<C>& shared) {
  const BlockStart& start = shared.search.start();
  if constexpr (!C::invariant) {
    produce(params, start, shared.splits, Loader<C, Fp8>{params, shared});
  } else if constexpr (Fp8) {
    produce_across_splits(params, start, shared.splits, AlternatingLoader<C>{{params, shared}});
  } else {
    produce<true, Invariance::always>(params, start, shared.splits, Loader<C, false>{params, shared},
                                      C::stages - 1);
  }
}

template <class C>
__global__ void __launch_bounds__(C::threads, 1) paged_kernel(const __grid_constant__ WgmmaParams params) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == C::threads - 1) shared.initialize();
  griddepcontrol_wait();
  shared.search.run(params.schedule);
  const int warpgroup = warp_index() / warpgroup_warps;
  if (warpgroup == 0) {
    setmaxnreg_dec<C::producer_registers>();
    if (!C::takes_fp8 || params.problem.format == CacheFormat::plain) {
      producer_warpgroup<C, false>(params, shared);
    } else if constexpr (C::takes_fp8) {
      producer_warpgroup<C, true>(params, shared);
    }
  } else {
    setmaxnreg_inc<C::consumer_registers>();
    if (warpgroup == 2) PingPong::open();
    if (threadIdx.x == C::threads - 1) params.publish_merge_task(shared.search.start(), C::invariant);
    Consumer<C> consumer(params, shared, warpgroup - 1);
    shared.splits.for_each([&](const Split& split) TURNOUT_INLINE { consumer.run(split); });
  }
}

template <DType Type, bool Invariant, size_t Size = 0>
void launch_for_head_size(const AttentionCall& call) {
  if constexpr (Size + 1 < head_sizes.size()) {
    if (head_size_of(call.problem) > Size) return launch_for_head_size<Type, Invariant, Size + 1>(call);
  }
  if constexpr (head_sizes[Size].is_built(Type, Invariant)) {
    using C = Config<Type, Size, Invariant>;
    if constexpr (!C::takes_fp8) {
      if (call.problem.format != CacheFormat::plain)
        return launch_for_head_size<DType::fp16, true, Size>(call);
    }
    launch_wgmma<paged_kernel<C>, SharedStorage<C>>("launching the attention kernel", call,
                                                    tile_of(head_sizes[Size]), C::threads);
  }
}

}  // namespace

void run(const AttentionCall& call) {
  with_dtype(call.problem.dtype, [&](auto type) {
    if (call.problem.batch_invariant) return launch_for_head_size<type.value, true>(call);
    launch_for_head_size<type.value, false>(call);
  });
}

}  // namespace turnout::gpu::sm90::paged
