// Attention for a few tokens in one launch, with `rope_attention`'s norms, rotation and cache write.
//
// Tile: 8 query heads by 16 keys. A cluster takes one token and KV head, and its warps take tiles in turn.
// Warp roles: all alike. Each has two stages of its own, filled by cp.async. Results are merged in a fixed
//   order, first within a block and then through the cluster's shared memory.
// Shared memory: 96 KiB of stages, and up to 16 KiB besides.
// Bound: latency, of instructions as much as of memory. So each warp finds its first keys while the
//   previous kernel still runs, and brings them to L2. Afterwards it goes on at once, and checks meanwhile
//   that the batch's arrays have not changed.
#include "gpu/attention/sm90/short/mainloop.cuh"
#include "gpu/cache/prepare.cuh"
#include "gpu/pipeline/prefetch.cuh"
#include "gpu/ptx/cluster.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/shared_memory.cuh"

namespace turnout::gpu::sm90::short_attention {
namespace {

/// One warp of a cluster brings the small inputs to L2. The row may be stale, which does no harm.
template <class C>
__device__ __forceinline__ void prefetch_small_inputs(const Params& params, const Place& place, int row) {
  if (params.sinks.data != nullptr)
    prefetch_to_l2(address_of(params.sinks, 0, place.first_head + min(lane_index(), place.heads - 1)));
  if (!params.problem.has_new_tokens) return;
  const CacheWrite& write = params.new_tokens;
  if (const uint16_t* norm = write.parts[lane_index() % 2 * 2].norm)
    prefetch_to_l2(norm + lane_index() * C::dim / warp_size);
  const Rotation& rotation = write.rotation;
  if (row >= 0) prefetch_to_l2(address_of(rotation.cos_sin, row, lane_index() * rotation.dim / warp_size));
}

/// Puts the block's queries, and every new token's key and value, in shared memory.
template <class C>
__device__ __forceinline__ void prepare_rows(const Params& params, SharedStorage<C>& shared,
                                             const Place& place, int warp) {
  constexpr int warp_rows = warp_size / C::vectors;
  constexpr int query_tasks = tile_heads / warp_rows;
  const CacheWrite& write = params.new_tokens;
  const int tokens = params.problem.tokens;
  const int token_tasks = params.problem.has_new_tokens ? ceil_div(tokens, warp_rows) : 0;
  const int vector = lane_index() % C::vectors;
#pragma unroll 1
  for (int task = warp; task < query_tasks + 2 * token_tasks; task += C::warps) {
    const bool is_query = task < query_tasks;
    const int which = is_query ? 2 : (task - query_tasks) % 2;
    const int row = (is_query ? task : (task - query_tasks) / 2) * warp_rows + lane_index() / C::vectors;
    const int token = is_query ? place.token : min(row, tokens - 1);
    const int head = is_query ? place.first_head + min(row, place.heads - 1) : place.kv_head;
    const uint4 codes = prepared_vector<C::type, C::vectors>(
        write, write.parts[which],
        {token, head, vector, C::vectors, shared.snapshot.angles_row(write.rotation, token)});
    (is_query ? shared.queries[row][vector] : shared.fresh[which][row][vector]) = codes;
  }
}

/// One warp writes the token's prepared key and value.
template <class C>
__device__ __forceinline__ void write_caches(const Params& params, const SharedStorage<C>& shared,
                                             const Place& place, int slot) {
  if (slot < 0 || lane_index() >= 2 * C::vectors) return;
  const int which = lane_index() / C::vectors;
  const int vector = lane_index() % C::vectors;
  const int page = params.page_size.divide(slot);
  const PagedRows& rows = params.new_tokens.parts[which].to;
  reinterpret_cast<uint4*>(rows.row(page, slot - page * params.page_size.value(), place.kv_head))[vector] =
      shared.fresh[which][place.token][vector];
}

/// Finds the warp's keys, starts the loads of its first tiles, and prepares the block's rows. With `Early`,
/// it finds them before the previous kernel has ended, and returns whether they are still the right ones.
template <class C, bool Early>
__device__ __forceinline__ bool start(const Params& params, SharedStorage<C>& shared, const Place& place,
                                      int warp, WarpKeys& keys, int (&slots)[stages]) {
  static_assert(Snapshot::size <= C::warps * warp_size);
  Snapshot& snapshot = shared.snapshot;
  const int32_t* watched = Snapshot::source(params.problem, params.requests, params.new_tokens);
  const auto read_word = [&] { return watched != nullptr ? FreshLoad{}(watched) : 0; };
  const int word = read_word();
  if (thread_index() < Snapshot::size) snapshot.own_word() = word;
  __syncthreads();
  keys = WarpKeys(params, place, snapshot.of(params.requests), warp, C::warps);
  const int pages[stages] = {keys.page_of(params, 0), keys.page_of(params, 1)};
  const LaneRow rows[stages] = {keys.row_of(params, place.kv_head, 0, pages[0]),
                                keys.row_of(params, place.kv_head, 1, pages[1])};
  if constexpr (Early) {
    if (warp == C::warps - 1 && place.rank == 0)
      prefetch_small_inputs<C>(params, place, snapshot.angles_row(params.new_tokens.rotation, place.token));
#pragma unroll
    for (int i = 0; i < stages * C::dim / 64; ++i) {
      if (rows[i % stages].slot >= 0) prefetch_to_l2(rows[i % stages].address + i / stages * 128);
    }
    if (params.grid.cluster > 1) cluster_wait();
    griddepcontrol_wait();
    // Any sooner, the next product's loads would go before this kernel's.
    griddepcontrol_launch_dependents();
  }
  const int word_now = Early ? read_word() : word;
  int pages_now[stages];
#pragma unroll
  for (int tile = 0; tile < stages; ++tile) {
    pages_now[tile] = Early ? keys.page_of(params, tile) : pages[tile];
    slots[tile] = rows[tile].slot;
    if (keys.has_tile(tile)) load_tile<C>(shared.warps[warp].tiles[tile], rows[tile]);
    cp_async_commit();
  }
  prepare_rows<C>(params, shared, place, warp);
  const bool is_current = word_now == word && pages_now[0] == pages[0] && pages_now[1] == pages[1];
  return uniform(__syncthreads_and(is_current ? 1 : 0)) != 0;
}

/// Four columns of a head's result.
struct Merged {
  float4 acc = {};
  float max = lowest_score;
  float sum = 0;

  /// Of the first `count` of `part(i)`.
  template <int MaxCount, class Part>
  static __device__ __forceinline__ Merged of(int count, int vector, Part part) {
    Merged merged;
    float2 totals[MaxCount];
#pragma unroll
    for (int i = 0; i < MaxCount; ++i) {
      totals[i] = i < count ? reinterpret_cast<const float2&>(part(i).totals) : float2{lowest_score, 0};
      merged.max = fmaxf(merged.max, totals[i].x);
    }
#pragma unroll
    for (int i = 0; i < MaxCount; ++i) {
      const float factor = fast_exp2(totals[i].x - merged.max);
      const float4 acc = i < count ? part(i).acc[vector] : float4{};
      merged.sum = fmaf(totals[i].y, factor, merged.sum);
      merged.acc = {fmaf(acc.x, factor, merged.acc.x), fmaf(acc.y, factor, merged.acc.y),
                    fmaf(acc.z, factor, merged.acc.z), fmaf(acc.w, factor, merged.acc.w)};
    }
    return merged;
  }
};

/// The sink is added only here, since beside a large one the probabilities would underflow.
template <DType Type>
__device__ __forceinline__ void store_head(const Params& params, int token, int head, int vector,
                                           const Merged& merged, float sink) {
  const float top = fmaxf(merged.max, sink);
  const float rescale = fast_exp2(merged.max - top);
  const float sum = fmaf(merged.sum, rescale, fast_exp2(sink - top));
  const float factor = sum == 0 ? 0 : rescale * fast_reciprocal(sum);
  reinterpret_cast<uint2*>(params.out.values.row(token, head))[vector] = {
      Pair<Type>::pack(merged.acc.x * factor, merged.acc.y * factor),
      Pair<Type>::pack(merged.acc.z * factor, merged.acc.w * factor)};
  if (vector == 0 && params.out.lse != nullptr) params.out.lse_of(token, head) = (top + __log2f(sum)) * ln_2;
}

/// Rank r finishes heads r, r + cluster, and so on. Lane h brings the raw sink of the block's head h.
template <class C>
__device__ __forceinline__ void merge_and_store(const Params& params, SharedStorage<C>& shared,
                                                const Place& place, uint32_t sink_bits) {
  constexpr int vectors = C::dim / 4;
  const int cluster = params.grid.cluster;
  const int shift = __ffs(cluster) - 1;
  const float own_sink = params.sinks.data != nullptr
                             ? min_nan(float_of(sink_bits, params.sinks.dtype) * log2_e, -lowest_score)
                             : -INFINITY;
  const int vector = thread_index() % vectors;
#pragma unroll 1
  for (int head = thread_index() / vectors; head < tile_heads; head += C::warps * warp_size / vectors) {
    const Merged merged = Merged::of<C::warps>(
        C::warps, vector, [&](int warp) -> const auto& { return shared.warps[warp].partials[head]; });
    __syncwarp();
    const float sink = shuffle(own_sink, head);
    if (cluster == 1) {
      if (head < place.heads)
        store_head<C::type>(params, place.token, place.first_head + head, vector, merged, sink);
      continue;
    }
    Partial<C::dim>& to = shared.inbox[(head >> shift << shift) + place.rank];
    if (head >= place.heads) continue;
    st_async(&to.acc[vector], merged.acc, shared.inbox_full, head & (cluster - 1));
    if (vector == 0)
      st_async(&to.totals, {merged.max, merged.sum, 0, 0}, shared.inbox_full, head & (cluster - 1));
  }
  if (cluster == 1) return;
  __syncwarp();
  static_assert(C::warps * warp_size / vectors >= tile_heads / 2);
  const int first = thread_index() / vectors << shift;
  const int head = first + place.rank;
  const float sink = shuffle(own_sink, head);
  if (head >= place.heads) return;
  shared.inbox_full.wait_for_cluster(0);
  const Merged merged = Merged::of<max_cluster>(
      cluster, vector, [&](int rank) -> const auto& { return shared.inbox[first + rank]; });
  store_head<C::type>(params, place.token, place.first_head + head, vector, merged, sink);
}

template <class C>
__global__ void __maxnreg__(C::dim == 64 ? 88 : 136)
    short_attention_kernel(const __grid_constant__ Params params) {
  auto& shared = tile_storage<SharedStorage<C>>();
  const Place place = Place::of(params);
  const int warp = warp_index();
  const int cluster = params.grid.cluster;
  if (thread_index() == 0) shared.place = place;
  if (cluster > 1) {
    if (thread_index() == 0) {
      const int own_heads = (place.heads - place.rank + cluster - 1) / cluster;
      shared.inbox_full.initialize(1);
      shared.inbox_full.arrive_expect_tx(own_heads * cluster * static_cast<int>(sizeof shared.inbox[0]));
      fence_barrier_init();
    }
    __syncwarp();
    cluster_arrive_relaxed();
  }

  auto& tiles = shared.warps[warp].tiles;
  WarpKeys keys;
  int slots[stages];
  if (!start<C, true>(params, shared, place, warp, keys, slots)) {
    cp_async_wait<0>();
    start<C, false>(params, shared, place, warp, keys, slots);
  }
  int next_page = keys.page_of(params, stages);
  const uint32_t sink_bits = params.sinks.data != nullptr && lane_index() < place.heads
                                 ? float_bits(params.sinks, 0, place.first_head + lane_index())
                                 : 0;
  if (place.writes && warp == C::warps - 1)
    write_caches<C>(params, shared, place, shared.snapshot.slot(params.new_tokens, place.token));
  Mainloop<C> mainloop(params, shared);
#pragma unroll 1
  for (int tile = 0; keys.has_tile(tile); ++tile) {
    cp_async_wait<stages - 1>();
    mainloop.attend(tiles[tile % stages], slots[0]);
    slots[0] = slots[1];
    if (keys.has_tile(tile + stages)) {
      const LaneRow row = keys.row_of(params, place.kv_head, tile + stages, next_page);
      next_page = keys.page_of(params, tile + stages + 1);
      slots[1] = row.slot;
      load_tile<C>(tiles[tile % stages], row);
    }
    cp_async_commit();
  }
  mainloop.store(shared.warps[warp].partials);
  __syncthreads();
  merge_and_store<C>(params, shared, Place{shared.place}, sink_bits);
}

template <class C>
void launch_for(const AttentionCall& call) {
  const AttentionProblem& problem = call.problem;
  const Grid grid = Grid::of(problem, call.device);
  Params params{problem,       call.keys,           call.values,
                call.requests, call.scale * log2_e, call.sinks,
                call.out,      call.new_tokens,     FastDivmod(problem.page_size),
                grid};
  if (!problem.has_new_tokens) params.new_tokens.parts[2] = {call.q, {}, C::dim};
  launch<short_attention_kernel<C>>("launching the short attention kernel",
                                    {problem.tokens * grid.token_blocks(problem), C::warps * warp_size,
                                     sizeof(SharedStorage<C>), call.stream, Start::early, grid.cluster},
                                    params);
}

}  // namespace

void run(const AttentionCall& call) {
  with_dtype(call.problem.dtype, [&](auto type) {
    if (call.problem.key_dim == 64) return launch_for<Config<type.value, 64>>(call);
    launch_for<Config<type.value, 128>>(call);
  });
}

}  // namespace turnout::gpu::sm90::short_attention
