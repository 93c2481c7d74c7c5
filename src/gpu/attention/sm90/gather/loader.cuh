// The gather kernel's shared memory, and how its warps find and copy a token's keys.
#pragma once

#include "gpu/attention/sm90/gather/plan.h"
#include "gpu/attention/sm90/softmax.cuh"

namespace turnout::gpu::sm90::gather {

inline constexpr int warps = 2;
inline constexpr int threads = warps * warp_size;
inline constexpr int blocks_per_sm = 4;
inline constexpr int stages = 3;
/// The queries pass through this one before any keys do.
inline constexpr int query_stage = stages - 1;
inline constexpr int row_bytes = 2 * E8m0Row::dim;
inline constexpr int half_bytes = row_bytes / warps;
/// A batch of keys is looked up at once, one for each thread.
inline constexpr int batch_keys = threads;
inline constexpr int batch_tiles = batch_keys / tile_keys;
/// From the one that the GEMMs are in to the one that is being looked up.
inline constexpr int batches = 3;

__device__ inline int block_token() { return static_cast<int>(blockIdx.x); }
__device__ inline int stage_of(uint32_t tile) { return static_cast<int>(tile % stages); }

struct alignas(line_bytes) SharedStorage {
  /// A row's number permutes the vectors of each of its lines, so `ldmatrix` finds eight in different banks.
  uint8_t rows[stages][tile_keys][row_bytes];
  /// Read in place of an invalid key or an absent head.
  uint4 zeros[row_bytes / vector_bytes];
  /// Null for an invalid key.
  const uint8_t* sources[batches * batch_tiles][tile_keys];
  uint16_t masks[batches * batch_tiles];
  int entries[2][batch_keys];
  /// For alternate tiles, each warp's part of the scores.
  float4 scores[2][warps][2][warp_size];

  static __device__ uint32_t slot_of(uint32_t tile) { return tile % (batches * batch_tiles); }

  [[nodiscard]] __device__ KeyMask<tile_keys> mask_of(int tile) const {
    return {{masks[slot_of(tile)] | ~0U << tile_keys}};
  }
};

/// A lane's addresses for `ldmatrix`, which takes 16 columns of all a stage's rows in each step.
class RowReader {
 public:
  /// From the start of `half` on. `valid` has a bit for each row that was copied.
  __device__ RowReader(const SharedStorage& shared, int stage, uint32_t valid, int half) {
    const int row = lane_index() % tile_keys;
    start_ = (valid >> row & 1) != 0 ? shared_address(shared.rows[stage][row]) : shared_address(shared.zeros);
    start_ += half * half_bytes + (lane_index() / tile_keys ^ row % 8) * vector_bytes;
  }

  [[nodiscard]] __device__ uint32_t address(int step) const {
    return (start_ ^ step % 4 * 2 * vector_bytes) + step / 4 * line_bytes;
  }

 private:
  uint32_t start_;
};

/// Each warp copies its own half of every row, so it can refill a stage as soon as it has read it.
class Loader {
 public:
  /// Starts what does not depend on the token's lengths.
  __device__ Loader(const HopperParams& params, SharedStorage& shared, int half)
      : params_(params), shared_(shared), half_(half), end_(params.problem.max_keys) {
    fetch_entry(0);
    fetch_entry(1);
    copy(query_stage,
         [&](int head) { return head < params.problem.heads ? params.q.row(block_token(), head) : nullptr; });
    shared.zeros[thread_index()] = {};
  }

  /// Waits for the queries, and looks up the first batch. A barrier must follow.
  __device__ void start(int end) {
    end_ = end;
    first_end_ = params_.lists[0].end(block_token());
    cp_async_wait_all();
    look_up(0);
  }

  /// Commits one group of copies, which is empty past the token's last tile.
  __device__ __forceinline__ void load(uint32_t tile) {
    const auto& sources = shared_.sources[SharedStorage::slot_of(tile)];
    copy(stage_of(tile), [&](int row) { return sources[row]; });
    if (tile % batch_tiles == 0) {
      look_up(static_cast<int>(tile / batch_tiles) + 1);
      fetch_entry(static_cast<int>(tile / batch_tiles) + 2);
    }
    cp_async_commit();
  }

 private:
  [[nodiscard]] __device__ bool has_entry(int position) const {
    return position < end_ && params_.has_entry(position);
  }

  __device__ __forceinline__ void fetch_entry(int batch) {
    const int position = batch * batch_keys + thread_index();
    cp_async_if<4>(has_entry(position), shared_address(&shared_.entries[batch & 1][thread_index()]),
                   params_.lists[params_.list_of(position)].entry(block_token(), position));
  }

  __device__ __forceinline__ void look_up(int batch) {
    const int position = batch * batch_keys + thread_index();
    const int entry = has_entry(position) ? shared_.entries[batch & 1][thread_index()] : -1;
    const LaneRow key = params_.listed_key(position, entry, first_end_).row;
    const uint32_t slot = SharedStorage::slot_of(static_cast<uint32_t>(position) / tile_keys);
    const uint32_t valid = key.valid >> lane_index();
    shared_.sources[slot][lane_index() % tile_keys] = (valid & 1) != 0 ? key.data : nullptr;
    if (lane_index() % tile_keys == 0) shared_.masks[slot] = static_cast<uint16_t>(valid);
  }

  /// Eight lanes copy a line. They skip a row whose `source(row)` is null.
  template <class Source>
  __device__ __forceinline__ void copy(int stage, Source source) {
    const int first_row = lane_index() / 8 * 4;
    const int vector = lane_index() % 8;
    const uint32_t to = shared_address(shared_.rows[stage][first_row]) + half_ * half_bytes +
                        (vector ^ first_row % 8) * vector_bytes;
    const uint8_t* rows[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) rows[row] = source(first_row + row);
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int line = 0; line < half_bytes; line += line_bytes) {
        cp_async_if<vector_bytes>(rows[row] != nullptr, (to ^ row * vector_bytes) + row * row_bytes + line,
                                  rows[row] + (half_ * half_bytes + vector * vector_bytes) + line);
      }
    }
  }

  const HopperParams& params_;
  SharedStorage& shared_;
  int half_;
  int end_;
  int first_end_ = 0;
};

}  // namespace turnout::gpu::sm90::gather
