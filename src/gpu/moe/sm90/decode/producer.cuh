// The decode kernel's producer warps: one loads weights by TMA, and one their scales.
#pragma once

#include "gpu/moe/sm90/decode/storage.cuh"

namespace turnout::gpu::sm90::decode {

/// Acquires each stage of a work tile, and calls `body(stage, full barrier, row group, K iteration)`.
template <class Decoder, class Body>
__device__ __forceinline__ void produce(SharedStorage<Decoder>& shared, PipelineState<stages>& state,
                                        const WorkTile& work, int k_iters, Body body) {
  const int first = uniform(work.first_group);
  const int end = first + uniform(work.groups);
#pragma unroll 1
  for (int k = 0; k < k_iters; ++k) {
#pragma unroll 1
    for (int group = first; group < end; ++group, state.advance()) {
      shared.pipeline.producer_acquire(state);
      body(shared.stages[state.index], shared.pipeline.full_barrier(state), group, k);
    }
  }
}

/// The boxes that make up a stage's weights.
template <class Decoder>
struct Boxes {
  int count;
  /// From one's first coordinate to the next's.
  int step;
  int bytes;

  __device__ explicit Boxes(const Gemm& gemm)
      : count(LanesOwnBlocks<Decoder> ? 1 : gemm.split_k.splits),
        step(LanesOwnBlocks<Decoder> ? gemm.pitch / plain_element_bytes : slice_bytes),
        bytes(gemm.split_k.group_tiles * tile_rows * (LanesOwnBlocks<Decoder> ? gemm.pitch : slice_bytes)) {}
};

/// A single token's first work tile is known but for its expert, so an idle warp prefetches it to L2 while
/// it is being scheduled. That gains up to 3%. Any sooner, the sort's loads would wait behind it.
template <class Decoder>
__device__ __forceinline__ void prefetch_first_stages(const Params& params) {
  const Gemm& gemm = params.gemms[gate_up_gemm];
  const SplitK split_k = gemm.split_k;
  const int total = params.slots * gemm.row_groups.value();
  const int start = params.range_start(static_cast<int>(blockIdx.x), total);
  const int groups = min(params.range_start(static_cast<int>(blockIdx.x) + 1, total) - start, 2);
  if (groups == 0) return;
  const int slot_tile = gemm.row_groups.divide(start);
  const int first_tile = (start - slot_tile * gemm.row_groups.value()) * split_k.group_tiles;
  const int row = min(gemm.weight_row(first_tile + lane_index() / tile_rows, lane_index() % tile_rows),
                      gemm.weight.rows - 1);
  const Boxes<Decoder> boxes(gemm);
  griddepcontrol_wait();
  // A slot that adds nothing makes no tile, and the guess is then wrong.
  const SlotTile* header = params.sorted.header;
  const auto tiles = load_relaxed<uint32_t>(&header->count);
  const int expert = uniform(static_cast<int16_t>(load_relaxed<uint32_t>(&header[1 + slot_tile].expert)));
  if (uniform(static_cast<int>(tiles)) != params.slots) return;
  if constexpr (Config<Decoder>::has_scales) prefetch_to_l2(gemm.block_scales.row(expert, row));
  if constexpr (Decoder::has_zero_points) prefetch_to_l2(gemm.weight.zeros.row(expert, row));
  if (!elect_one()) return;
#pragma unroll 1
  for (int group = 0; group < groups; ++group) {
#pragma unroll 1
    for (int box = 0; box < boxes.count; ++box)
      tma_prefetch(gemm.map,
                   {box * boxes.step, (first_tile + group * split_k.group_tiles) * half_rows, 0, expert});
  }
}

template <class Decoder>
__device__ __forceinline__ void load_weights(const Params& params, SharedStorage<Decoder>& shared) {
  PipelineState<stages> state;
  auto oldest = PipelineState<stages>::before_start(params.stages_in_flight);
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    const Gemm& gemm = params.gemms[uniform(work.gemm)];
    const SplitK split_k = gemm.split_k;
    const int expert = uniform(work.expert);
    const uint64_t policy = uniform(work.reused ? 1 : 0) != 0 ? evict_normal_policy() : evict_first_policy();
    const Boxes<Decoder> boxes(gemm);
    const auto load_stage = [&](Stage<Decoder>& stage, Mbarrier& full, int group, int k) TURNOUT_INLINE {
      shared.pipeline.consumer_wait(oldest);
      oldest.advance();
      if (!elect_one()) return;
      full.arrive_expect_tx(boxes.count * boxes.bytes);
#pragma unroll 1
      for (int box = 0; box < boxes.count; ++box) {
        tma_load(shared_address(stage.weights) + box * boxes.bytes, gemm.map,
                 {(k * boxes.count + box) * boxes.step, group * split_k.group_tiles * half_rows, 0, expert},
                 full, policy);
      }
    };
    produce(shared, state, work, split_k.k_iters, load_stage);
  });
}

/// The byte offsets of each slice's scales: from the stage's first, and from its row's first in the stage.
struct SliceOffsets {
  uint32_t in_stage[consumer_warps];
  int in_row[consumer_warps];

  __device__ __forceinline__ SliceOffsets(const Gemm& gemm, int slice_scale_bytes) {
    const int splits = gemm.split_k.splits;
    const int split = lane_index() % splits;
    const uint32_t tile_offset = lane_index() / splits * gemm.tile_scale_bytes();
#pragma unroll
    for (int slice = 0; slice < consumer_warps; ++slice) {
      in_row[slice] = shuffle(split * slice_scale_bytes, slice);
      in_stage[slice] = shuffle(tile_offset + split * slice_scale_bytes, slice);
    }
  }
};

/// Copies whole rows of scales, as two runs: the halves if they are separated, or else consecutive rows.
template <class Decoder>
__device__ __forceinline__ void load_scale_runs(const Gemm& gemm, SharedStorage<Decoder>& shared,
                                                PipelineState<stages>& state, const WorkTile& work) {
  const int bytes = gemm.scale_run_bytes;
  const int k_iters = gemm.split_k.k_iters;
  const uint8_t* first = gemm.weight.scales.row(uniform(work.expert), 0);
  const int64_t second = gemm.row_step == 1 ? gemm.half_step * gemm.weight.scales.row_stride : bytes;
  const int last_use = uniform(work.reused ? k_iters : k_iters - 1);
  const auto load_stage = [&](Stage<Decoder>& stage, Mbarrier& full, int group, int k) TURNOUT_INLINE {
    if (!elect_one()) return full.arrive();
    const uint8_t* from = first + int64_t{group} * gemm.row_step * bytes;
    const uint64_t policy = k == last_use ? evict_first_policy() : evict_normal_policy();
    full.arrive_expect_tx(2 * bytes);
    tma_load_bulk(shared_address(stage.scales), from, bytes, full, policy);
    tma_load_bulk(shared_address(stage.scales) + bytes, from + second, bytes, full, policy);
  };
  produce(shared, state, work, k_iters, load_stage);
}

/// Two lanes take a row. Scales past its end are filled with zeros, as its weights are.
template <class Decoder>
__device__ __forceinline__ void load_scales(const Params& params, SharedStorage<Decoder>& shared) {
  constexpr int bytes = Config<Decoder>::scale_bytes;
  PipelineState<stages> state;
  const int lane = lane_index();
  int last_gemm = gate_up_gemm;
  SliceOffsets offsets(params.gemms[gate_up_gemm], bytes);
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    const Gemm& gemm = params.gemms[uniform(work.gemm)];
    if (LanesOwnBlocks<Decoder> && gemm.scale_run_bytes > 0)
      return load_scale_runs(gemm, shared, state, work);
    if (uniform(work.gemm) != last_gemm) offsets = SliceOffsets(gemm, bytes);
    last_gemm = uniform(work.gemm);
    const SplitK split_k = gemm.split_k;
    const int start = lane % 2 * bytes - static_cast<int>(gemm.scale_offset<Decoder>(lane / 2));
    const uint8_t* first = gemm.weight.scales.row(work.expert, gemm.weight_row(0, lane / 2)) + start;
    const int row_bytes = Decoder::scale_bytes_before(gemm.weight.columns) - start;
    const uint32_t group_bytes = split_k.group_tiles * gemm.tile_scale_bytes();
    const auto load_stage = [&](Stage<Decoder>& stage, Mbarrier& full, int group, int k) TURNOUT_INLINE {
      const uint32_t to = shared_address(stage.scales) + lane * bytes;
      const int before = k * split_k.splits * bytes;
      const uint8_t* from = mad_wide(first + before, group, group_bytes);
#pragma unroll
      for (int slice = 0; slice < consumer_warps; ++slice) {
        if (slice >= split_k.splits * split_k.group_tiles) break;
        cp_async<bytes>(to + slice * sizeof stage.scales[0], from + offsets.in_stage[slice],
                        __viaddmin_s32_relu(row_bytes - before, -offsets.in_row[slice], bytes));
      }
      full.arrive_on_cp_async();
    };
    produce(shared, state, work, split_k.k_iters, load_stage);
  });
  cp_async_wait_all();
}

/// Two lanes take a row: one copies the word with a slice's scales, and the other that with its zero points.
template <class Decoder>
__device__ __forceinline__ void load_groups(const Params& params, SharedStorage<Decoder>& shared) {
  PipelineState<stages> state;
  const bool takes_zeros = Decoder::has_zero_points && lane_index() % 2 == 1;
  const int step_bytes = takes_zeros ? 2 : 4;
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    const Gemm& gemm = params.gemms[uniform(work.gemm)];
    const SplitK split_k = gemm.split_k;
    const ByteRows& rows = takes_zeros ? gemm.weight.zeros : gemm.weight.scales;
    const uint8_t* first = rows.row(work.expert, gemm.weight_row(0, lane_index() / 2));
    const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(first) % 4);
    const int end = skew + ceil_div(gemm.weight.columns, k_tile_columns) * step_bytes / 2;
    const uint32_t tile_bytes = gemm.weight_row(1, 0) * static_cast<uint32_t>(rows.row_stride);
    const auto load_stage = [&](Stage<Decoder>& stage, Mbarrier& full, int group, int k) TURNOUT_INLINE {
      const uint32_t to = shared_address(stage.scales) + 4 * lane_index();
      const uint8_t* from = mad_wide(first - skew, group * split_k.group_tiles, tile_bytes);
      const int start = skew + k * split_k.splits * step_bytes;
#pragma unroll
      for (int slice = 0; slice < consumer_warps; ++slice) {
        if (slice >= split_k.splits * split_k.group_tiles) break;
        const uint2 place = gemm.slice_places[slice];
        const int word = (start + static_cast<int>(place.y) * step_bytes) & ~3;
        cp_async<4>(to + slice * sizeof stage.scales[0], from + (place.x * tile_bytes + word),
                    __viaddmin_s32_relu(end, -word, 4));
      }
      full.arrive_on_cp_async();
    };
    produce(shared, state, work, split_k.k_iters, load_stage);
  });
  cp_async_wait_all();
}

/// Prefetches to L2 the scales that the consumers will read for themselves: both ends of each row's.
template <class Decoder>
__device__ __forceinline__ void prefetch_scales(const Params& params, SharedStorage<Decoder>& shared) {
  PipelineState<stages> state;
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    const Gemm& gemm = params.gemms[uniform(work.gemm)];
    const SplitK split_k = gemm.split_k;
    const int stage_columns = split_k.splits * Config<Decoder>::slice_columns;
    const auto prefetch_stage = [&](Stage<Decoder>&, Mbarrier& full, int group, int k) TURNOUT_INLINE {
      const int column = k * stage_columns + lane_index() % 2 * (stage_columns - 1);
      const uint32_t offset = gemm.block_scales.offset(column);
      for (int tile = 0; tile < split_k.group_tiles; ++tile) {
        const int row = gemm.weight_row(group * split_k.group_tiles + tile, lane_index() / 2);
        prefetch_to_l2(gemm.block_scales.row(work.expert, row) + offset);
        if constexpr (Decoder::has_zero_points)
          prefetch_to_l2(gemm.weight.zeros.row(work.expert, row) + gemm.block_scales.index(column));
      }
      full.arrive();  // so that the pipeline cannot get a whole phase ahead of this warp
    };
    produce(shared, state, work, split_k.k_iters, prefetch_stage);
  });
}

}  // namespace turnout::gpu::sm90::decode
