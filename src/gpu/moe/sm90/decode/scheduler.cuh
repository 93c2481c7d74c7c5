// The decode kernel's dealing warp: it turns the sort's tiles into this block's jobs.
#pragma once

#include "gpu/moe/sm90/decode/storage.cuh"

namespace turnout::gpu::sm90::decode {

/// Cuts a product's groups, over all slot tiles, into one equal stretch for each block.
class Dealer {
 public:
  /// The starts of both lists are read along with the header, which saves a small batch two trips to L2.
  __device__ Dealer(const Arguments& arguments, JobQueue<Job>& jobs)
      : arguments_(arguments),
        jobs_(jobs),
        own_entry_(
            load_relaxed<uint4>(arguments.sorted.header + min(lane_index(), arguments.max_slot_tiles))),
        own_slot_(load_relaxed<uint32_t>(arguments.sorted.order + min(lane_index(), arguments.slots - 1))) {}

  __device__ __forceinline__ void deal(int index, int stretch, int most_carried) {
    const Gemm& product = arguments_.products[index];
    const int row_groups = product.row_groups.value();
    const int all = uniform(as_tile(own_entry_).count) * row_groups;
    int next = arguments_.stretch_start(stretch, all);
    const int end = arguments_.stretch_start(stretch + 1, all);
#pragma unroll 1
    while (next < end) {
      int slot_tile = product.row_groups.divide(next);
      SlotTile tile = tile_at(slot_tile);
      const int band = tile.group_size;
      slot_tile -= tile.index_in_group;
      int group = next - slot_tile * row_groups;
      int end_group = end - slot_tile * row_groups;
      int most = product.split.rounds > 1 ? most_carried : row_groups;
      if (__builtin_expect(band > 1, 0)) {
        // The stretch's part of the band becomes the same groups in each of its tiles.
        group /= band;
        end_group /= band;
        most = min(most, product.shared_groups);
      }
      end_group = min(end_group, row_groups);
      next = (slot_tile + band) * row_groups;
#pragma unroll 1
      for (int place = 0; group < end_group;) {
        if (__builtin_expect(band > 1, 0)) tile = tile_at(slot_tile + place);
        const bool repeats = ++place < band;
        publish({index, tile.expert, tile.first, tile.count, group, min(end_group - group, most), repeats});
        if (repeats) continue;
        place = 0;
        group += most;
      }
    }
  }

  __device__ void close() { jobs_.close(at_); }

 private:
  __device__ __forceinline__ void publish(const Stretch& stretch) {
    const int position = stretch.first + min(lane_index(), stretch.count - 1);
    const int row = stretch.product == 0 ? arguments_.row_slots.divide(slot_at(position)) : position;
    Job& job = jobs_.reserve(at_);
    if (lane_index() == 0) static_cast<Stretch&>(job) = stretch;
    if (lane_index() < tile_shape.width) job.input_rows[lane_index()] = row;
    jobs_.publish(at_);
  }

  static __device__ SlotTile as_tile(uint4 words) { return __builtin_bit_cast(SlotTile, words); }

  [[nodiscard]] __device__ __forceinline__ SlotTile tile_at(int index) const {
    if (index + 1 >= warp_size) return as_tile(load_relaxed<uint4>(arguments_.sorted.tiles() + index));
    return as_tile({shuffle(own_entry_.x, index + 1), shuffle(own_entry_.y, index + 1),
                    shuffle(own_entry_.z, index + 1), 0});
  }

  [[nodiscard]] __device__ __forceinline__ int slot_at(int position) const {
    const uint32_t known = shuffle(own_slot_, position);
    return static_cast<int>(
        position < warp_size ? known : load_relaxed<uint32_t>(arguments_.sorted.order + position));
  }

  const Arguments& arguments_;
  JobQueue<Job>& jobs_;
  uint4 own_entry_;
  uint32_t own_slot_;
  JobQueue<Job>::Cursor at_;
};

/// The last stretch that no block has taken, or -1.
__device__ __forceinline__ int untaken_stretch(const Arguments& arguments) {
  uint32_t end = 0;
#pragma unroll 1
  for (int first = 4 * lane_index(); first < arguments.blocks.value(); first += 4 * warp_size) {
    const auto words = load_relaxed<uint4>(arguments.takers + first);
    const uint32_t takers[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      end = takers[i] == blank && first + i < arguments.blocks.value() ? first + i + 1 : end;
  }
  return static_cast<int>(warp_max(end)) - 1;
}

/// A stretch that this block must do in another's stead, or -1 once running blocks hold them all.
__device__ __forceinline__ int stretch_to_take_over(const Arguments& arguments, int& patience) {
  for (;;) {
    const int stretch = untaken_stretch(arguments);
    if (stretch < 0) return -1;
    if (--patience > 0) continue;
    if (uniform(lane_index() == 0 && atomicExch(arguments.takers + stretch, blockIdx.x) == blank ? 1 : 0) !=
        0)
      return stretch;
  }
}

/// Down and the combine wait for other blocks' work, which is safe only once running blocks hold all of it.
/// So a block takes on the stretches of blocks that fail to start. One that starts late after all writes the
/// same bits again. All other warps wait for a job, and so through this one for the sort.
template <class Decoder>
__device__ __forceinline__ void deal_jobs(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  // Polls: some 15 us. On an idle GPU all blocks start within two.
  int patience = 16;
  int stretch = static_cast<int>(blockIdx.x);
  griddepcontrol_wait();
  Dealer dealer(arguments, shared.jobs);
  if (lane_index() == 0) store_relaxed(arguments.takers + stretch, blockIdx.x);
  if (arguments.combined_pieces == 0) griddepcontrol_launch_dependents();
  StretchSet stretches;
  // One call of `deal`, since a second copy would be cold in the instruction cache.
  for (int product = 0; stretch >= 0;) {
    dealer.deal(product, stretch, carried_tiles<Decoder>);
    if (product == 0) {
      stretches.add(stretch);
      stretch = stretch_to_take_over(arguments, patience);
      if (stretch >= 0) continue;
      shared.stretches[lane_index()] = stretches;
      product = 1;
    }
    stretch = stretches.take();
  }
  dealer.close();
}

}  // namespace turnout::gpu::sm90::decode
