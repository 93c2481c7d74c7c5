// The producer warpgroup of the wgmma kernels and of the indexer: it iterates over the block's range, looks
// up pages and loads queries and keys. The decode kernel uses some of its parts.
#pragma once

#include "gpu/attention/params.h"
#include "gpu/attention/scheduler/range_search.cuh"
#include "gpu/attention/sm90/smem_tile.cuh"
#include "gpu/pipeline/pipeline.cuh"

namespace turnout::gpu::sm90 {

/// Each producer thread arrives on a full barrier twice: for its `cp.async` copies, and for its stores.
inline constexpr int producer_arrivals = 2 * warpgroup_size;

/// The cache row that a lane has looked up.
struct LaneKey {
  int page;
  int offset;
  /// A bit for each lane whose key is in the split, and on a page inside the cache.
  uint32_t valid;

  /// From the table's `entry` for `position`, which is negative if there is no such key.
  static __device__ LaneKey of(const LoadParams& params, bool sparse, int position, int entry) {
    const int slot = sparse ? entry : position;
    const int quotient = params.page_size.divide(slot);
    const int page = sparse ? quotient : entry;
    return {page, slot - quotient * params.page_size.value(), ballot(entry >= 0 && page < params.pages)};
  }

  [[nodiscard]] __device__ LaneRow in(const PagedRows& rows, int head = 0) const {
    return {rows.row(page, offset, head), valid};
  }

  /// Whether `copy_tma` can take this warp's keys, given that their positions are consecutive.
  [[nodiscard]] __device__ bool fits_tma() const {
    return valid == full_mask && __all_sync(full_mask, offset >= lane_index() % box_rows);
  }
};

/// Reads the block table, or the sparse indices, two tiles ahead of their use, since they are seldom in L2.
class KeyLookup {
 public:
  __device__ KeyLookup(const LoadParams& params, const Split& split, int lane_row)
      : table_(params.schedule.requests.pages_of(split.request)),
        position_(split.keys.begin + lane_row),
        end_(split.keys.end),
        entry_(load(params, position_)),
        next_entry_(load(params, position_ + params.schedule.tile.keys)) {}

  [[nodiscard]] __device__ LaneKey current(const LoadParams& params) const {
    return LaneKey::of(params, params.schedule.sparse, position_, entry_);
  }

  /// For the first tile.
  __device__ void skip_before(int first_key) {
    if (position_ < first_key) entry_ = -1;
  }

  __device__ void advance(const LoadParams& params) {
    position_ += params.schedule.tile.keys;
    entry_ = next_entry_;
    next_entry_ = load(params, position_ + params.schedule.tile.keys);
  }

 private:
  [[nodiscard]] __device__ int load(const LoadParams& params, int position) const {
    const int column = params.schedule.sparse ? position : params.page_size.divide(position);
    return position < end_ ? __ldg(table_ + column) : -1;
  }

  const int32_t* table_;
  int position_;
  int end_;
  int entry_;
  int next_entry_;
};

/// Bit i tells whether key i of a tile is valid.
template <int Keys>
struct alignas(std::max(Keys / 8, 4)) KeyMask {
  /// The bits past a tile of 16 are set.
  uint32_t words[ceil_div(Keys, 32)];

  __device__ void set(uint32_t valid) {
    using Part = std::conditional_t<Keys == 64, uint16_t, uint32_t>;
    const auto part = static_cast<Part>(valid);
    reinterpret_cast<Part*>(words)[threadIdx.x / warp_size] = part;
  }
};

template <int Stages, int Keys>
struct KeyPipeline : Pipeline<Stages> {
  KeyMask<Keys> masks[Stages];
};

/// A one-stage pipeline that passes splits to the consumers, each with its queries. A split stays readable
/// after `release`, for the epilogue. One with no rows ends the range. `count` numbers the splits.
class SplitPipeline {
 public:
  __device__ void initialize(int producers, int consumers) { pipeline_.initialize(producers, consumers); }

  /// One thread calls this, between the previous `send` and this split's. It does not wait, so the producer
  /// need not keep the split in registers.
  __device__ void write(uint32_t count, const Split& split) { splits_[count % capacity] = split; }

  /// `load` may start `cp.async` copies of the queries, and must then arrive on its barrier for them.
  template <class Load>
  __device__ void send(uint32_t count, Load load) {
    const auto state = PipelineState<1>::after(count);
    pipeline_.producer_acquire(state);
    load(pipeline_.full_barrier(state));
    pipeline_.producer_commit(state);
  }

  /// Calls `body` with each split. It must call `release` once, when it no longer needs the queries.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
    for (uint32_t count = 0;; ++count) {
      pipeline_.consumer_wait(PipelineState<1>::after(count));
      if (uniform(splits_[count % capacity].rows.count) == 0) return;
      body(splits_[count % capacity]);
    }
  }

  __device__ void release() { pipeline_.consumer_release({}); }

  /// Each producer warp's iterator waits here between splits, which saves it a dozen registers.
  RangeIterator ranges[warpgroup_warps];

 private:
  /// At a `write`, the last two splits may still be in use, but none before them.
  static constexpr uint32_t capacity = 4;

  Pipeline<1> pipeline_;
  Split splits_[capacity];
};

__device__ inline LaneRow lane_query(const LoadParams& params, const TileRows& rows, int row) {
  const QueryRow at(params.schedule, rows, row);
  return {params.q.row(rows.first_token + at.query, at.head), __ballot_sync(full_mask, row < rows.count)};
}

/// A `Loader` has `lane_key_row()`, `load_queries(split)` and `step(split, key, starts, finishes)`. A step
/// starts to load the tile of `key`, and finishes the one started `lag` steps before.
template <bool MaySegment = true, Invariance Built = Invariance::never, class Lookup = KeyLookup,
          class Params, class Loader>
__device__ __forceinline__ void produce(const Params& params, const BlockStart& start, SplitPipeline& splits,
                                        Loader loader, int lead = 1) {
  RangeIterator range(params.schedule, static_cast<int>(blockIdx.x), start);
  RangeIterator& saved = splits.ranges[warp_index()];
  uint32_t count = 0;
  bool has_queries = false;
  for (Split split; range.template next<MaySegment, Built>(params.schedule, start, split);
       ++count, range = saved, has_queries = params.schedule.is_invariant(Built) && range.is_within_tile()) {
    __syncwarp();
    if (lane_index() == 0) saved = range;
    __syncwarp();
    Lookup lookup(params, split, loader.lane_key_row());
    if (threadIdx.x == 0) splits.write(count, split);
    const int tiles = params.schedule.key_tiles(split.keys);
    if constexpr (Built == Invariance::always) lookup.skip_before(params.schedule.first_key_of(split));
    // Stages are released before the queries are, so later splits start with `lead` tiles of keys.
    const int queries_step = count == 0 || tiles <= lead ? 0 : lead + Loader::lag;
    for (int step = 0; step == 0 || step < tiles + Loader::lag; ++step) {
      if (step == queries_step) {
        splits.send(count, [&](Mbarrier& full) TURNOUT_INLINE {
          if (!has_queries) loader.load_queries(split);
          full.arrive_on_cp_async();
        });
      }
      if (tiles == 0) break;
      const auto key = lookup.current(params);
      lookup.advance(params);
      loader.step(split, key, step < tiles, step >= Loader::lag);
    }
  }
  if (threadIdx.x == 0) splits.write(count, Split{});
  splits.send(count, [](Mbarrier& full) { full.arrive_on_cp_async(); });
  cp_async_wait_all();
}

}  // namespace turnout::gpu::sm90
