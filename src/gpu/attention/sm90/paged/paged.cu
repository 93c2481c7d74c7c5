// Paged attention, for prefill and decode alike.
//
// A tile is 128 query rows (tokens x grouped heads) by 128 keys; 192 rows at head size 64, and 64 keys at
// 256. One warpgroup gathers, by tensor copies where 16 keys share a page and by cp.async elsewhere, and
// widens an FP8 cache in place. The others multiply, 64 rows each. They take turns on the tensor cores, so
// that one's exponentials run under another's products.
//
// Shared memory holds the queries, and as many stages of keys and values as fit. Memory bounds decode, and
// the tensor cores prefill; at head size 64 the exponentials take as long as they do.
#include "gpu/attention/sm90/epilogue.cuh"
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
  using Queries = Tile<consumer_rows, key_dim / 64>;
  using Keys = Tile<keys, key_dim / 64>;
  using Values = Tile<keys, value_dim / 64>;
  static constexpr int stages =
      (max_block_shared_bytes - 1024 - consumers * sizeof(Queries)) / (sizeof(Keys) + sizeof(Values));
};

template <class C>
struct SharedStorage {
  typename C::Queries queries[C::consumers];
  typename C::Keys keys[C::stages];
  typename C::Values values[C::stages];
  KeyRing<C::stages, C::keys> ring;
  Ring<C::stages> value_ring;
  PieceChannel channel;
  ShareSearch<C::threads> search;

  __device__ void initialize() {
    constexpr int readers = C::consumers * warpgroup_size;
    ring.initialize(readers);
    value_ring.initialize(readers);
    channel.initialize(readers);
    fence_barrier_init();
  }
};

template <class C, bool Fp8>
struct Loader {
  /// The consumers free a tile's values only once they have scored the next tile.
  static constexpr int lag = Fp8 ? std::max(C::stages - 3, 0) : 0;

  const Wide& attention;
  SharedStorage<C>& shared;
  PipelineState<C::stages> started = {};
  PipelineState<C::stages> finished = {};

  static __device__ int own_key_row() { return C::Keys::own_row(); }

  __device__ void load_queries(const Piece& piece) {
#pragma unroll
    for (int consumer = 0; consumer < C::consumers; ++consumer) {
      const int row = consumer * consumer_rows + C::Queries::own_row();
      shared.queries[consumer].copy(own_query(attention, piece.rows, row), 2 * attention.problem.key_dim);
    }
  }

  __device__ __forceinline__ void step(const Piece& piece, const OwnKey& key, bool starts, bool finishes) {
    if (starts) start(piece, key);
    if constexpr (Fp8) {
      cp_async_commit();
      cp_async_wait<lag>();
      if (finishes) finish();
    }
  }

  __device__ void start(const Piece& piece, const OwnKey& key) {
    const int stage = started.index;
    shared.ring.empty[stage].wait(started.phase ^ 1);
    shared.ring.masks[stage].set(key.present);
    fetch(shared.keys[stage], attention.key_boxes, attention.keys, attention.problem.key_dim, key,
          piece.rows.kv_head, shared.ring.full[stage]);
    shared.value_ring.empty[stage].wait(started.phase ^ 1);
    fetch(shared.values[stage], attention.value_boxes, attention.values, attention.problem.value_dim, key,
          piece.rows.kv_head, shared.value_ring.full[stage]);
    started.advance();
  }

  __device__ void finish() {
    widen(shared.keys[finished.index], shared.ring.full[finished.index]);
    widen(shared.values[finished.index], shared.value_ring.full[finished.index]);
    finished.advance();
  }

  template <class Rows>
  __device__ __forceinline__ void fetch(Rows& tile, const BoxedCache& boxes, const PagedRows& rows, int dim,
                                        const OwnKey& key, int head, Mbarrier& full) const {
    if constexpr (Fp8) {
      tile.stage(key.in(rows, head), dim, attention.policy());
      full.arrive();
    } else {
      boxes.template fetch<0, 0, Rows::blocks>(tile, rows, dim, key, head, full, attention.policy());
    }
  }

  template <class Rows>
  static __device__ void widen(Rows& tile, Mbarrier& full) {
    tile.template widen<C::type>();
    fence_proxy_async();
    full.arrive();
  }
};

enum class Barrier : uint8_t {
  /// One for each consumer warpgroup.
  mma_turn = 1,
};

/// The turns to start products of the `count` warpgroups that have rows.
class Turns {
 public:
  __device__ Turns(int consumer, int count)
      : own_(Barrier::mma_turn, consumer),
        next_(Barrier::mma_turn, consumer + 1 < count ? consumer + 1 : 0),
        shared_(count > 1) {}

  static __device__ void open() { NamedBarrier(Barrier::mma_turn).arrive(threads); }

  __device__ void take() const {
    if (shared_) own_.sync(threads);
  }
  __device__ void give() const {
    if (shared_) next_.arrive(threads);
  }

 private:
  static constexpr int threads = 2 * warpgroup_size;
  NamedBarrier own_;
  NamedBarrier next_;
  bool shared_;
};

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Wide& attention, SharedStorage<C>& shared, int index)
      : attention_(attention), shared_(shared), index_(index) {}

  __device__ __forceinline__ void run(const Piece& piece) {
    const int tiles = uniform(attention_.shares.key_tiles(piece.keys));
    const int rows = uniform(piece.rows.count);
    const int first_row = index_ * consumer_rows;
    if (rows <= first_row) return pass(tiles);
    Weigher softmax(attention_, piece, first_row + warp_row());
    const float value_scale = attention_.value_scale.of(piece.rows.kv_head);
    Sums sums = {};
    if (tiles > 0) {
      const Turns turns(index_, ceil_div(rows, consumer_rows));
      if constexpr (C::consumers == 2) {
        attend_overlapped(softmax, sums, tiles, turns);
      } else {
        attend_tile_by_tile(softmax, sums, tiles, turns);
      }
    } else {
      shared_.channel.release();
    }
    float lses[2];
    const RowFactors factors = softmax.finish(attention_, piece, first_row + warp_row(), value_scale, lses);
    finish_piece<C::threads>(attention_, piece, first_row + warp_row(), 0, sums, factors, lses,
                             [&](RowFactors last) TURNOUT_INLINE {
                               store_piece<C::type>(attention_, piece, first_row + warp_row(), 0, sums, last,
                                                    lses);
                             });
  }

 private:
  static constexpr int steps = C::keys / 16;
  using Sums = float[C::value_dim / 2];
  using Weigher = Softmax<C::keys, C::type>;
  using Scores = typename Weigher::Scores;
  using Weights = uint32_t[steps][4];

  __device__ void pass(int tiles) {
    shared_.channel.release();
    for (int tile = 0; tile < tiles; ++tile, at_.advance()) {
      shared_.ring.full[at_.index].wait(at_.phase);
      shared_.ring.empty[at_.index].arrive();
      shared_.value_ring.full[at_.index].wait(at_.phase);
      shared_.value_ring.empty[at_.index].arrive();
    }
  }

  __device__ __forceinline__ KeyMask<C::keys> start_scores(Scores& scores, const Turns& turns) {
    shared_.ring.full[at_.index].wait(at_.phase);
    const KeyMask<C::keys> mask = shared_.ring.masks[at_.index];
    turns.take();
    multiply_rows<C::type>(scores, shared_.queries[index_], 0, shared_.keys[at_.index]);
    return mask;
  }

  __device__ __forceinline__ void start_sums(Sums& sums, const Weights& weights, int stage) {
    const uint64_t values = shared_.values[stage].columns_operand();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < steps; ++step)
      wgmma_transposed<C::type>(sums, weights[step], advance_descriptor(values, step * 16 * block_row_bytes));
    wgmma_commit();
  }

  __device__ __forceinline__ RowFactors weigh(Weigher& softmax, Scores& scores, KeyMask<C::keys> mask,
                                              bool last) {
    fence_operand(scores);
    shared_.ring.empty[at_.index].arrive();
    if (last) shared_.channel.release();
    const RowFactors factors = softmax.template prepare<true>(attention_, scores, mask);
#pragma unroll
    for (int step = 0; step < steps; ++step) softmax.exponentiate(scores, step);
    fence_operand(scores);
    // Its branch also keeps ptxas from moving the wait for the last tile's sums above the exponentials.
    shared_.value_ring.full[at_.index].wait(at_.phase);
    return factors;
  }

  static __device__ __forceinline__ void pack(const Scores& scores, Weights& weights) {
#pragma unroll
    for (int step = 0; step < steps; ++step) Weigher::pack(scores, step, weights[step]);
    fence_operand(weights);
  }

  /// Scores a tile while the last one's weights meet its values.
  __device__ __forceinline__ void attend_overlapped(Weigher& softmax, Sums& sums, int tiles, Turns turns) {
    Scores scores = {};
    Weights weights;
    const KeyMask<C::keys> first_mask = start_scores(scores, turns);
    turns.give();
    wgmma_wait<0>();
    weigh(softmax, scores, first_mask, tiles == 1);
    pack(scores, weights);
    for (int left = tiles - 1; left > 0; --left) {
      const int previous = at_.index;
      at_.advance();
      fence_operand(sums);
      const KeyMask<C::keys> mask = start_scores(scores, turns);
      start_sums(sums, weights, previous);
      turns.give();
      wgmma_wait<1>();
      const RowFactors factors = weigh(softmax, scores, mask, left == 1);
      wgmma_wait<0>();
      fence_operand(sums);
      shared_.value_ring.empty[previous].arrive();
      factors.apply(sums);
      pack(scores, weights);
    }
    fence_operand(sums);
    start_sums(sums, weights, at_.index);
    wgmma_wait<0>();
    fence_operand(sums);
    shared_.value_ring.empty[at_.index].arrive();
    at_.advance();
  }

  /// Three warpgroups have registers for one tile each. A product runs under the next one's exponentials.
  __device__ __forceinline__ void attend_tile_by_tile(Weigher& softmax, Sums& sums, int tiles, Turns turns) {
    for (int left = tiles; left > 0; --left, at_.advance()) {
      Scores scores = {};
      shared_.ring.full[at_.index].wait(at_.phase);
      turns.take();
      multiply_rows<C::type>(scores, shared_.queries[index_], 0, shared_.keys[at_.index]);
      turns.give();
      const KeyMask<C::keys> mask = shared_.ring.masks[at_.index];
      shared_.value_ring.full[at_.index].wait(at_.phase);
      wgmma_wait<0>();
      fence_operand(scores);
      shared_.ring.empty[at_.index].arrive();
      if (left == 1) shared_.channel.release();
      softmax.template prepare<true>(attention_, scores, mask).apply(sums);
      fence_operand(sums);
      Weights weights;
      const uint64_t values = shared_.values[at_.index].columns_operand();
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        softmax.exponentiate(scores, step);
        Weigher::pack(scores, step, weights[step]);
        fence_operand(weights[step]);
        wgmma_fence();
        wgmma_transposed<C::type>(sums, weights[step],
                                  advance_descriptor(values, step * 16 * block_row_bytes));
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operand(sums);
      shared_.value_ring.empty[at_.index].arrive();
    }
  }

  const Wide& attention_;
  SharedStorage<C>& shared_;
  int index_;
  PipelineState<C::stages> at_;
};

template <class C>
__global__ void __launch_bounds__(C::threads, 1) paged_kernel(const __grid_constant__ Wide attention) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == C::threads - 1) shared.initialize();
  shared.search.run(attention.shares);
  const int warpgroup = warp_index() / warpgroup_warps;
  if (warpgroup == 0) {
    setmaxnreg_dec<C::producer_registers>();
    if (attention.problem.format == CacheFormat::plain) {
      produce(attention, shared.search.start(), shared.channel, Loader<C, false>{attention, shared});
    } else {
      produce(attention, shared.search.start(), shared.channel, Loader<C, true>{attention, shared});
    }
  } else {
    setmaxnreg_inc<C::consumer_registers>();
    if (warpgroup == 2) Turns::open();
    if (threadIdx.x == C::threads - 1) attention.record_cut(shared.search.start());
    Consumer<C> consumer(attention, shared, warpgroup - 1);
    shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE { consumer.run(piece); });
  }
}

template <DType Type, size_t Size = 0>
void launch_for_head_size(const AttentionCall& call) {
  if constexpr (Size + 1 < head_sizes.size()) {
    if (head_size_of(call.problem) > Size) return launch_for_head_size<Type, Size + 1>(call);
  }
  using C = Config<Type, Size>;
  launch_wide<paged_kernel<C>, SharedStorage<C>>("launching the attention kernel", call,
                                                 tile_of(head_sizes[Size]), C::threads);
}

}  // namespace

void run(const AttentionCall& call) {
  with_dtype(call.problem.dtype, [&](auto type) { launch_for_head_size<type.value>(call); });
}

}  // namespace turnout::gpu::sm90::paged
