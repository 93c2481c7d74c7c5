// The decode kernel's producer warps: one deals out jobs, one loads values, and one loads scales.
#pragma once

#include "gpu/sm90/moe/decode_storage.cuh"

namespace turnout::gpu::sm90::decode {

/// Cuts a product's groups, over all slot tiles, into one equal stretch for each block.
class Dealer {
 public:
  /// The list's start is read along with its header, which saves the usual small batch a trip to L2.
  __device__ Dealer(const Arguments& arguments, JobQueue<Job>& jobs)
      : arguments_(arguments),
        jobs_(jobs),
        own_entry_(arguments.sorted.header[min(lane_index(), arguments.max_slot_tiles)]) {}

  __device__ __forceinline__ void deal(int product, unsigned stretch) {
    const unsigned row_groups = arguments_.products[product].row_groups;
    const unsigned all = uniform(own_entry_.count) * row_groups;
    const unsigned longer = all % gridDim.x;
    const unsigned begin = stretch * (all / gridDim.x) + min(stretch, longer);
    int left = static_cast<int>(all / gridDim.x + (stretch < longer ? 1 : 0));
    int first_group = static_cast<int>(begin % row_groups);
    for (int slot_tile = static_cast<int>(begin / row_groups); left > 0; ++slot_tile, first_group = 0) {
      const int groups = min(left, static_cast<int>(row_groups) - first_group);
      left -= groups;
      Job& job = jobs_.reserve(at_);
      if (lane_index() == (slot_tile + 1) % warp_size) {
        const SlotTile tile = slot_tile + 1 < warp_size ? own_entry_ : arguments_.sorted.tiles()[slot_tile];
        job = {product, slot_tile, tile.expert, tile.first, tile.count, first_group, groups};
      }
      jobs_.publish(at_);
    }
  }

  __device__ void close() { jobs_.close(at_); }

 private:
  const Arguments& arguments_;
  JobQueue<Job>& jobs_;
  SlotTile own_entry_;
  JobQueue<Job>::Cursor at_;
};

/// Down jobs wait for gate_up jobs of other blocks, which is safe only once running blocks hold all of those.
/// So gate_up's stretches are claimed from a counter, and a block takes on those of blocks that fail to
/// start.
__device__ __forceinline__ void deal_jobs(const Arguments& arguments, JobQueue<Job>& jobs) {
  // Some 15 us. On an idle GPU all blocks start within two.
  constexpr int patient_polls = 32;
  int32_t* claimed = &arguments.sorted.header->progress;
  const auto claim = [&] { return lane_index() == 0 ? atomicAdd(claimed, 1) : 0; };
  const int blocks = static_cast<int>(gridDim.x);
  const int first_claim = claim();
  Dealer dealer(arguments, jobs);
  int polls = 0;
  for (int stretch = uniform(first_claim); stretch < blocks; stretch = uniform(claim())) {
    dealer.deal(0, stretch);
    while (polls < patient_polls && uniform(load_acquire(claimed)) < blocks) ++polls;
    if (polls < patient_polls) break;
  }
  dealer.deal(1, blockIdx.x);
  dealer.close();
}

/// Calls `body(stage, barrier, group, round)` for each stage of a job, once that stage is free.
template <class Decoder, class Body>
__device__ __forceinline__ void for_each_free_stage(SharedStorage<Decoder>& shared, RingCursor<stages>& at,
                                                    const Job& job, int rounds, Body body) {
  const int end = uniform(job.first_group + job.groups);
#pragma unroll 1
  for (int group = uniform(job.first_group); group < end; ++group) {
#pragma unroll 1
    for (int round = 0; round < rounds; ++round, at.advance()) {
      shared.finished[at.index].wait(at.parity ^ 1);
      body(shared.ring[at.index], shared.loaded[at.index], group, round);
    }
  }
}

template <class Decoder>
__device__ __forceinline__ void load_values(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  RingCursor<stages> at;
  const uint64_t policy = read_once_policy();
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Product& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const int expert = uniform(job.expert);
    const int box_bytes = split.side_by_side * tile_rows * slice_bytes;
    for_each_free_stage(shared, at, job, split.rounds,
                        [&](Stage<Decoder>& stage, Barrier& loaded, int group, int round) TURNOUT_INLINE {
                          if (!elect_one()) return;
                          loaded.arrive_expecting(split.splits * box_bytes);
#pragma unroll 1
                          for (int part = 0; part < split.splits; ++part) {
                            copy_box(shared_address(stage.values) + part * box_bytes, product.map,
                                     {(round * split.splits + part) * slice_bytes,
                                      group * split.side_by_side * half_rows, 0, expert},
                                     loaded, policy);
                          }
                        });
  });
}

/// Two lanes take a row. Scales past its end are filled with zeros, as its values are.
template <class Decoder>
__device__ __forceinline__ void load_scales(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  constexpr int piece = scale_piece_bytes<Decoder>;
  RingCursor<stages> at;
  const int lane = lane_index();
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Product& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const int start = lane % 2 * piece - static_cast<int>(product.scale_offset<Decoder>(lane / 2));
    const uint8_t* first = product.weight.scales.row(job.expert, product.weight_row(0, lane / 2)) + start;
    const int row_bytes = Decoder::scale_bytes_before(product.weight.columns) - start;
    const auto tile_step = static_cast<uint32_t>(product.weight_row(1, 0) * product.weight.scales.row_stride);
    const auto copy_stage = [&](Stage<Decoder>& stage, Barrier& loaded, int group, int round) TURNOUT_INLINE {
      uint32_t to = shared_address(stage.scales) + lane * piece;
      const int before = round * split.splits * piece;
#pragma unroll 1
      for (int side = 0; side < split.side_by_side; ++side) {
        const uint8_t* from = stepped(first + before, group * split.side_by_side + side, tile_step);
#pragma unroll 2
        for (int part = 0; part < split.splits; ++part, to += sizeof stage.scales[0]) {
          copy_async<piece>(to, from + part * piece, min(max(row_bytes - before - part * piece, 0), piece));
        }
      }
      loaded.arrive_after_copies();
    };
    for_each_free_stage(shared, at, job, split.rounds, copy_stage);
  });
  wait_all_copies();
}

/// Brings to L2 the scales that the multiplying warps will read for themselves: both ends of each row's.
template <class Decoder>
__device__ __forceinline__ void prefetch_scales(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  RingCursor<stages> at;
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Product& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const int round_columns = split.splits * slice_columns<Decoder>;
    const auto prefetch_stage = [&](Stage<Decoder>&, Barrier& loaded, int group, int round) TURNOUT_INLINE {
      const uint32_t offset =
          product.block_scales.offset(round * round_columns + lane_index() % 2 * (round_columns - 1));
      for (int side = 0; side < split.side_by_side; ++side) {
        const int row = product.weight_row(group * split.side_by_side + side, lane_index() / 2);
        prefetch_to_l2(product.block_scales.row(job.expert, row) + offset);
      }
      loaded.arrive();  // so that the ring cannot lap this warp
    };
    for_each_free_stage(shared, at, job, split.rounds, prefetch_stage);
  });
}

}  // namespace turnout::gpu::sm90::decode
