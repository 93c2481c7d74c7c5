// The decode kernel's scheduler warp: it turns the sort's slot tiles into this block's work tiles.
#pragma once

#include "gpu/moe/sm90/decode/storage.cuh"

namespace turnout::gpu::sm90::decode {

/// Divides a GEMM's row groups, over all slot tiles, into one equal range for each block.
class TileScheduler {
 public:
  __device__ TileScheduler(const Params& params, WorkQueue<WorkTile>& queue)
      : params_(params), queue_(queue) {}

  /// The first tiles and slots are read along with the header, which saves a small batch two trips to L2.
  __device__ __forceinline__ void read_sort() {
    own_entry_ = load_relaxed<uint4>(params_.sorted.header + min(lane_index(), params_.max_slot_tiles));
    own_slot_ = load_relaxed<uint32_t>(params_.sorted.order + min(lane_index(), params_.slots - 1));
  }

  /// A range's part of one of a shared expert's GEMMs, which needs nothing of the sort.
  __device__ __forceinline__ void schedule_shared(int gemm_index, int range, int max_carried) {
    const int ranges = gemm_index == gate_up_gemm ? params_.shared_ranges : params_.blocks.value();
    if (range >= ranges) return;
    const Gemm& gemm = params_.gemms[shared_gemms + gemm_index];
    const int end = ((range + 1) * gemm.row_groups.value() + ranges - 1) / ranges;
#pragma unroll 1
    for (int group = (range * gemm.row_groups.value() + ranges - 1) / ranges; group < end;
         group += max_carried)
      push({shared_gemms + gemm_index, 0, 0, 1, group, min(end - group, max_carried), false});
  }

  __device__ __forceinline__ void schedule(int gemm_index, int range, int max_carried) {
    const Gemm& gemm = params_.gemms[gemm_index];
    const int row_groups = gemm.row_groups.value();
    const int total = uniform(as_tile(own_entry_).count) * row_groups;
    int next = params_.range_start(range, total);
    const int end = params_.range_start(range + 1, total);
#pragma unroll 1
    while (next < end) {
      int slot_tile = gemm.row_groups.divide(next);
      SlotTile tile = tile_at(slot_tile);
      const int slot_tiles = tile.group_size;
      slot_tile -= tile.index_in_group;
      int group = next - slot_tile * row_groups;
      int end_group = end - slot_tile * row_groups;
      int max_groups = gemm.split_k.k_iters > 1 ? max_carried : row_groups;
      if (__builtin_expect(slot_tiles > 1, 0)) {
        // The range's part of a tile group becomes the same row groups in each of its slot tiles.
        group /= slot_tiles;
        end_group /= slot_tiles;
        max_groups = min(max_groups, gemm.l2_reuse_groups);
      }
      end_group = min(end_group, row_groups);
      next = (slot_tile + slot_tiles) * row_groups;
#pragma unroll 1
      for (int index = 0; group < end_group;) {
        if (__builtin_expect(slot_tiles > 1, 0)) tile = tile_at(slot_tile + index);
        const bool reused = ++index < slot_tiles;
        push({gemm_index, tile.expert, tile.first, tile.count, group, min(end_group - group, max_groups),
              reused});
        if (reused) continue;
        index = 0;
        group += max_groups;
      }
    }
  }

  __device__ void close() { queue_.close(state_); }

 private:
  __device__ __forceinline__ void push(const WorkTileInfo& info) {
    const int position = info.first + min(lane_index(), info.count - 1);
    const int row = info.gemm == gate_up_gemm ? params_.slots_per_row.divide(slot_at(position)) : position;
    WorkTile& work = queue_.acquire(state_);
    if (lane_index() == 0) static_cast<WorkTileInfo&>(work) = info;
    if (lane_index() < tile_shape.width) work.input_rows[lane_index()] = row;
    queue_.commit(state_);
  }

  static __device__ SlotTile as_tile(uint4 words) { return __builtin_bit_cast(SlotTile, words); }

  [[nodiscard]] __device__ __forceinline__ SlotTile tile_at(int index) const {
    if (index + 1 >= warp_size) return as_tile(load_relaxed<uint4>(params_.sorted.tiles() + index));
    return as_tile({shuffle(own_entry_.x, index + 1), shuffle(own_entry_.y, index + 1),
                    shuffle(own_entry_.z, index + 1), 0});
  }

  [[nodiscard]] __device__ __forceinline__ int slot_at(int position) const {
    const uint32_t known = shuffle(own_slot_, position);
    return static_cast<int>(position < warp_size ? known
                                                 : load_relaxed<uint32_t>(params_.sorted.order + position));
  }

  const Params& params_;
  WorkQueue<WorkTile>& queue_;
  uint4 own_entry_{};
  uint32_t own_slot_ = 0;
  WorkQueue<WorkTile>::State state_;
};

/// The last range that no block has taken, or -1.
__device__ __forceinline__ int unowned_range(const Params& params) {
  uint32_t end = 0;
#pragma unroll 1
  for (int first = 4 * lane_index(); first < params.blocks.value(); first += 4 * warp_size) {
    const auto words = load_relaxed<uint4>(params.range_owners + first);
    const uint32_t owners[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      end = owners[i] == sentinel && first + i < params.blocks.value() ? first + i + 1 : end;
  }
  return static_cast<int>(warp_max(end)) - 1;
}

/// Takes the range of a block that has not started in time. Returns -1 once running blocks own all ranges.
__device__ __forceinline__ int steal_range(const Params& params, int& polls_left) {
  for (;;) {
    const int range = unowned_range(params);
    if (range < 0) return -1;
    if (--polls_left > 0) continue;
    const bool won = lane_index() == 0 && atomicExch(params.range_owners + range, blockIdx.x) == sentinel;
    if (uniform(won ? 1 : 0) != 0) return range;
  }
}

/// Down and the combine wait for other blocks' work, which is safe only once running blocks own all of it.
/// So a block steals the ranges of blocks that fail to start. One that starts late after all writes the
/// same bits again. The other warps wait for a work tile, and so through this warp for the sort.
template <class Decoder>
__device__ __forceinline__ void run_scheduler(const Params& params, SharedStorage<Decoder>& shared) {
  // Some 15 us. On an idle GPU all blocks start within two.
  int polls_left = 16;
  int range = static_cast<int>(blockIdx.x);
  TileScheduler scheduler(params, shared.queue);
  constexpr int max_carried = Config<Decoder>::max_carried_tiles;
  const auto schedule_shared = [&](int gemm) TURNOUT_INLINE {
    if (params.has_shared_expert<Decoder>()) scheduler.schedule_shared(gemm, range, max_carried);
  };
  // A shared expert's weights load while the router runs.
  schedule_shared(gate_up_gemm);
  griddepcontrol_wait();
  scheduler.read_sort();
  if (lane_index() == 0) store_relaxed(params.range_owners + range, blockIdx.x);
  if (params.combine_tasks == 0) griddepcontrol_launch_dependents();
  RangeSet ranges;
  // One call of `schedule`, since a second copy would be cold in the instruction cache.
  for (int gemm = gate_up_gemm; range >= 0;) {
    // A shared expert's down goes first, since its inputs have long been written.
    if (gemm == down_gemm || range != static_cast<int>(blockIdx.x)) schedule_shared(gemm);
    scheduler.schedule(gemm, range, max_carried);
    if (gemm == gate_up_gemm) {
      ranges.add(range);
      range = steal_range(params, polls_left);
      if (range >= 0) continue;
      shared.ranges[lane_index()] = ranges;
      gemm = down_gemm;
    }
    range = ranges.pop();
  }
  scheduler.close();
}

}  // namespace turnout::gpu::sm90::decode
