// The first warpgroup of every attention kernel: it walks the block's share, and gathers queries and keys.
#pragma once

#include "gpu/attention/arguments.h"
#include "gpu/attention/scheduler/find_range.cuh"
#include "gpu/attention/sm90/tile.cuh"
#include "gpu/pipeline/pipeline.cuh"

namespace turnout::gpu::sm90 {

inline constexpr int attention_threads = 3 * warpgroup_size;
inline constexpr int consumer_threads = 2 * warpgroup_size;
/// Each thread that fills a buffer arrives twice: for its asynchronous copies, and for its ordinary stores.
inline constexpr int filling_arrivals = 2 * warpgroup_size;

/// The cache row that a lane stands for.
struct OwnKey {
  int page;
  int offset;
  /// By lane: the key is in the piece, and its page in the cache.
  uint32_t present;

  /// From the table's `entry` for `position`, which is negative if there is no such key.
  static __device__ OwnKey of(const Gather& gather, bool sparse, int position, int entry) {
    const int slot = sparse ? entry : position;
    const int quotient = gather.page_size.divide(slot);
    const int page = sparse ? quotient : entry;
    return {page, slot - quotient * gather.page_size.value(), ballot(entry >= 0 && page < gather.pages)};
  }

  [[nodiscard]] __device__ OwnRow in(const PagedRows& rows, int head = 0) const {
    return {rows.row(page, offset, head), present};
  }

  /// Whether `copy_boxes` can take this warp's keys, given that their positions follow each other.
  [[nodiscard]] __device__ bool in_boxes() const {
    return present == full_mask && __all_sync(full_mask, offset >= lane_index() % box_rows);
  }
};

/// Looks up a piece's keys two tiles ahead of their use, since a table is seldom in L2.
class KeyLookup {
 public:
  __device__ KeyLookup(const Gather& gather, const Piece& piece, int own_row)
      : table_(gather.shares.requests.pages_of(piece.request)),
        position_(piece.keys.begin + own_row),
        end_(piece.keys.end),
        entry_(load(gather, position_)),
        next_entry_(load(gather, position_ + gather.shares.tile.keys)) {}

  [[nodiscard]] __device__ OwnKey current(const Gather& gather) const {
    return OwnKey::of(gather, gather.shares.sparse, position_, entry_);
  }

  __device__ void advance(const Gather& gather) {
    position_ += gather.shares.tile.keys;
    entry_ = next_entry_;
    next_entry_ = load(gather, position_ + gather.shares.tile.keys);
  }

 private:
  [[nodiscard]] __device__ int load(const Gather& gather, int position) const {
    const int column = gather.shares.sparse ? position : gather.page_size.divide(position);
    return position < end_ ? __ldg(table_ + column) : -1;
  }

  const int32_t* table_;
  int position_;
  int end_;
  int entry_;
  int next_entry_;
};

/// Bit i tells whether key i of a tile is present.
template <int Keys>
struct alignas(std::max(Keys / 8, 4)) KeyMask {
  /// The bits past a tile of 16 are set.
  uint32_t words[ceil_div(Keys, 32)];

  __device__ void set(uint32_t present) {
    using Part = std::conditional_t<Keys == 64, uint16_t, uint32_t>;
    const auto part = static_cast<Part>(present);
    reinterpret_cast<Part*>(words)[threadIdx.x / warp_size] = part;
  }
};

/// The barriers of a ring of stages that a warpgroup fills.
template <int Stages>
struct Ring {
  Mbarrier full[Stages];
  Mbarrier empty[Stages];

  __device__ void initialize(int consumers = consumer_threads) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].initialize(filling_arrivals);
      empty[stage].initialize(consumers);
    }
  }
};

template <int Stages, int Keys>
struct KeyRing : Ring<Stages> {
  KeyMask<Keys> masks[Stages];
};

/// Hands pieces to the consumers, each with its queries. A piece stays readable after its queries are
/// released, for the epilogue. One with no rows ends the share. `count` is the number of pieces before it.
class PieceChannel {
 public:
  __device__ void initialize(int consumers = consumer_threads) {
    full_.initialize(filling_arrivals);
    empty_.initialize(consumers);
  }

  /// For the `send` that loads nothing.
  __device__ void initialize_for_one_sender(int consumers) {
    full_.initialize(1);
    empty_.initialize(consumers);
  }

  /// One thread calls this, before `send` and after the last piece's. It need not wait, and so frees its
  /// registers.
  __device__ void write(uint32_t count, const Piece& piece) { pieces_[count % slots] = piece; }

  __device__ void send(uint32_t count) {
    empty_.wait(count % 2 ^ 1);
    full_.arrive();
  }

  /// `load` starts the copies of the queries.
  template <class Load>
  __device__ void send(uint32_t count, Load load) {
    empty_.wait(count % 2 ^ 1);
    load();
    full_.arrive_on_cp_async();
    full_.arrive();
  }

  /// Calls `body` with each piece. It must call `release` once.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
    for (uint32_t count = 0;; ++count) {
      full_.wait(count % 2);
      if (uniform(pieces_[count % slots].rows.count) == 0) return;
      body(pieces_[count % slots]);
    }
  }

  __device__ void release() { empty_.arrive(); }

 private:
  /// The last `send` waited for the release of the piece before it, so the one before that is over.
  static constexpr uint32_t slots = 4;

  Mbarrier full_;
  Mbarrier empty_;
  Piece pieces_[slots];
};

__device__ inline OwnRow own_query(const Gather& gather, const TileRows& rows, int row) {
  const QueryRow at(gather.shares, rows, row);
  return {gather.q.row(rows.first_token + at.query, at.head), __ballot_sync(full_mask, row < rows.count)};
}

/// A `Loader` has `own_key_row()`, `load_queries(piece)`, and `step(piece, key, starts, finishes)`. A step
/// starts to read the tile of `key`, and finishes the tile that was started `lag` steps before.
template <bool MaySegment = true, class Loader>
__device__ __forceinline__ void produce(const Gather& gather, const ShareStart& start, PieceChannel& channel,
                                        Loader loader) {
  ShareWalk walk(gather.shares, static_cast<int>(blockIdx.x), start);
  uint32_t count = 0;
  Piece piece;
  for (; walk.next<MaySegment>(gather.shares, piece); ++count) {
    KeyLookup lookup(gather, piece, loader.own_key_row());
    if (threadIdx.x == 0) channel.write(count, piece);
    const int tiles = gather.shares.key_tiles(piece.keys);
    // A stage comes free before the queries' buffer does.
    const int queries_step = count == 0 || tiles < 2 ? 0 : 1 + Loader::lag;
    for (int step = 0; step == 0 || step < tiles + Loader::lag; ++step) {
      if (step == queries_step) channel.send(count, [&]() TURNOUT_INLINE { loader.load_queries(piece); });
      if (tiles == 0) break;
      const OwnKey key = lookup.current(gather);
      lookup.advance(gather);
      loader.step(piece, key, step < tiles, step >= Loader::lag);
    }
  }
  if (threadIdx.x == 0) channel.write(count, Piece{});
  channel.send(count, [] {});
  cp_async_wait_all();
}

}  // namespace turnout::gpu::sm90
