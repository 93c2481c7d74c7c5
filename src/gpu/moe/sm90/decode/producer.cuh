// The decode kernel's loading warps: one loads values, and one scales.
#pragma once

#include "gpu/moe/sm90/decode/storage.cuh"

namespace turnout::gpu::sm90::decode {

/// Calls `body(stage, barrier, group, round)` for each stage of a job, once that stage is free.
template <class Decoder, class Body>
__device__ __forceinline__ void for_each_free_stage(SharedStorage<Decoder>& shared, PipelineState<stages>& at,
                                                    const Job& job, int rounds, Body body) {
  const int first = uniform(job.first_group);
  const int end = first + uniform(job.groups);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
#pragma unroll 1
    for (int group = first; group < end; ++group, at.advance()) {
      shared.finished[at.index].wait(at.phase ^ 1);
      body(shared.ring[at.index], shared.loaded[at.index], group, round);
    }
  }
}

/// A lone token's first job is known but for its expert, so its first stages can set out before it is dealt.
template <class Decoder>
__device__ __forceinline__ void prefetch_first_job(const Arguments& arguments) {
  const Gemm& product = arguments.products[0];
  const Split split = product.split;
  const int all = arguments.slots * product.row_groups.value();
  const int start = arguments.stretch_start(static_cast<int>(blockIdx.x), all);
  const int groups = min(arguments.stretch_start(static_cast<int>(blockIdx.x) + 1, all) - start, 2);
  if (groups == 0) return;
  const int slot_tile = product.row_groups.divide(start);
  const int first_tile = (start - slot_tile * product.row_groups.value()) * split.side_by_side;
  const int row = min(product.weight_row(first_tile + lane_index() / tile_rows, lane_index() % tile_rows),
                      product.weight.rows - 1);
  griddepcontrol_wait();
  // A slot that adds nothing makes no tile, and the guess is then wrong.
  const SlotTile* header = arguments.sorted.header;
  const auto tiles = load_relaxed<uint32_t>(&header->count);
  const int expert = uniform(static_cast<int16_t>(load_relaxed<uint32_t>(&header[1 + slot_tile].expert)));
  if (uniform(static_cast<int>(tiles)) != arguments.slots) return;
  if constexpr (Decoder::scaling != Scaling::none) prefetch_to_l2(product.block_scales.row(expert, row));
  if (!elect_one()) return;
#pragma unroll 1
  for (int group = 0; group < groups; ++group) {
#pragma unroll 1
    for (int part = 0; part < split.splits; ++part) {
      tma_prefetch(product.map,
                   {part * slice_bytes, (first_tile + group * split.side_by_side) * half_rows, 0, expert});
    }
  }
}

template <class Decoder>
__device__ __forceinline__ void load_values(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  PipelineState<stages> at;
  // More loads in flight would only lengthen the queues that all other loads wait in. On an H100, gpt-oss
  // takes 26.6 us a token with two stages and 27.4 with three; qwen3-30b 32.0 and 31.1.
  constexpr int in_flight = Decoder::bits == 4 ? 2 : 3;
  PipelineState<stages> awaited{stages - in_flight, 1};
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Gemm& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const int expert = uniform(job.expert);
    const uint64_t policy = uniform(job.repeats ? 1 : 0) != 0 ? evict_normal_policy() : evict_first_policy();
    const int box_bytes = split.side_by_side * tile_rows * slice_bytes;
    for_each_free_stage(shared, at, job, split.rounds,
                        [&](Stage<Decoder>& stage, Mbarrier& loaded, int group, int round) TURNOUT_INLINE {
                          shared.loaded[awaited.index].wait(awaited.phase);
                          awaited.advance();
                          if (!elect_one()) return;
                          loaded.arrive_expect_tx(split.splits * box_bytes);
#pragma unroll 1
                          for (int part = 0; part < split.splits; ++part) {
                            tma_load(shared_address(stage.values) + part * box_bytes, product.map,
                                     {(round * split.splits + part) * slice_bytes,
                                      group * split.side_by_side * half_rows, 0, expert},
                                     loaded, policy);
                          }
                        });
  });
}

/// Where each warp's scales start: from its group's first, and from its row's.
struct ScalePlaces {
  uint32_t in_group[warps];
  int in_row[warps];

  __device__ __forceinline__ ScalePlaces(const Gemm& product, int piece) {
    const int splits = product.split.splits;
    const int part = lane_index() % splits;
    const uint32_t side_offset = lane_index() / splits * product.tile_scale_bytes();
#pragma unroll
    for (int place = 0; place < warps; ++place) {
      in_row[place] = shuffle(part * piece, place);
      in_group[place] = shuffle(side_offset + part * piece, place);
    }
  }
};

/// Two lanes take a row. Scales past its end are filled with zeros, as its values are.
template <class Decoder>
__device__ __forceinline__ void load_scales(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  constexpr int piece = scale_piece_bytes<Decoder>;
  PipelineState<stages> at;
  const int lane = lane_index();
  int placed_product = 0;
  ScalePlaces places(arguments.products[0], piece);
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Gemm& product = arguments.products[uniform(job.product)];
    if (uniform(job.product) != placed_product) places = ScalePlaces(product, piece);
    placed_product = uniform(job.product);
    const Split split = product.split;
    const int start = lane % 2 * piece - static_cast<int>(product.scale_offset<Decoder>(lane / 2));
    const uint8_t* first = product.weight.scales.row(job.expert, product.weight_row(0, lane / 2)) + start;
    const int row_bytes = Decoder::scale_bytes_before(product.weight.columns) - start;
    const uint32_t group_bytes = split.side_by_side * product.tile_scale_bytes();
    const auto copy_stage = [&](Stage<Decoder>& stage, Mbarrier& loaded, int group,
                                int round) TURNOUT_INLINE {
      const uint32_t to = shared_address(stage.scales) + lane * piece;
      const int before = round * split.splits * piece;
      const uint8_t* from = mad_wide(first + before, group, group_bytes);
#pragma unroll
      for (int place = 0; place < warps; ++place) {
        if (place >= split.splits * split.side_by_side) break;
        cp_async<piece>(to + place * sizeof stage.scales[0], from + places.in_group[place],
                        __viaddmin_s32_relu(row_bytes - before, -places.in_row[place], piece));
      }
      loaded.arrive_on_cp_async();
    };
    for_each_free_stage(shared, at, job, split.rounds, copy_stage);
  });
  cp_async_wait_all();
}

/// Brings to L2 the scales that the multiplying warps will read for themselves: both ends of each row's.
template <class Decoder>
__device__ __forceinline__ void prefetch_scales(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  PipelineState<stages> at;
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Gemm& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const int round_columns = split.splits * slice_columns<Decoder>;
    const auto prefetch_stage = [&](Stage<Decoder>&, Mbarrier& loaded, int group, int round) TURNOUT_INLINE {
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
