// The prefill kernel's scheduler warp: it takes work tiles from a global counter, and signals finished ones.
#pragma once

#include <climits>

#include "gpu/moe/sm90/prefill/slot_major/weight_scales.cuh"

namespace turnout::gpu::sm90::prefill {

/// Work tiles are numbered with all of gate_up before any of down. Within a tile group, those that share
/// weights are neighbours, so they run at the same time and L2 serves all but the first.
__device__ __forceinline__ WorkTileInfo work_tile_at(const Params& params, int number, int slot_tiles) {
  int index = gate_up_gemm;
  for (; number >= int64_t{slot_tiles} * params.gemms[index].work_tiles.value(); ++index) {
    if (index == down_gemm) return {-1};
    number -= slot_tiles * params.gemms[index].work_tiles.value();
  }
  const Gemm& gemm = params.gemms[index];
  const SlotTile* tiles = params.sorted.tiles();
  int slot_tile = gemm.work_tiles.divide(number);
  SlotTile tile = tiles[slot_tile];
  int within = number - (slot_tile - tile.index_in_group) * gemm.work_tiles.value();
  if (tile.group_size > 1) {
    slot_tile += within % tile.group_size - tile.index_in_group;
    within /= tile.group_size;
    tile = tiles[slot_tile];
  }
  const int first_tile = within * gemm.tiles_per_work;
  return {index,     tile.expert, first_tile, min(first_tile + gemm.tiles_per_work, gemm.row_tiles),
          slot_tile, tile.first,  tile.count, tile.group_size == 1};
}

/// Past the count, the last slot's row repeats.
__device__ __forceinline__ void find_input_rows(const Params& params, const WorkTileInfo& info,
                                                WorkTile& work) {
  int rows[ceil_div(max_width, warp_size)];
#pragma unroll
  for (int i = 0; i < ceil_div(max_width, warp_size); ++i) {
    rows[i] = info.first + min(i * warp_size + lane_index(), info.count - 1);
    if (info.gemm == gate_up_gemm) rows[i] = params.sorted.order[rows[i]];
  }
#pragma unroll
  for (int i = 0; i < ceil_div(max_width, warp_size); ++i) {
    work.input_rows[i * warp_size + lane_index()] =
        info.gemm == gate_up_gemm ? params.slots_per_row.divide(rows[i]) : rows[i];
  }
}

/// Prefetches to L2 a work tile's scales or zero points, which the consumers will read for themselves. `last`
/// is the offset of a row's last.
__device__ __forceinline__ void prefetch_rows(const Gemm& gemm, const WorkTileInfo& info,
                                              const ByteRows& rows, uint32_t last) {
  constexpr uint32_t line_bytes = 128;
  const FastDivmod& block_rows = gemm.block_scales.block_rows;
  // Short rows share a line, and these instructions take the consumers' turns.
  const auto stride = static_cast<uint32_t>(rows.row_stride) * gemm.row_step;
  const int sharers = static_cast<int>(line_bytes >> min(32 - __clz(stride - 1), 7));
  const int step = min(block_rows.value() > 1 ? block_rows.value() : sharers, half_rows);
#pragma unroll 1
  for (int index = info.first_tile * tile_rows + lane_index() * step; index < info.end_tile * tile_rows;
       index += warp_size * step) {
    const uint8_t* row =
        rows.row(info.expert, block_rows.divide(gemm.weight_row(index / tile_rows, index % tile_rows)));
    for (uint32_t offset = 0; offset < last + line_bytes; offset += line_bytes)
      prefetch_to_l2(row + min(offset, last));
  }
}

/// Counts finished gate_up tiles in their slot tile's `progress`, and raises the block's watermark. Each
/// takes a release fence of a microsecond or more, which the scheduler pays for in place of the consumers,
/// whenever it has to wait anyway.
class ProgressSignaler {
 public:
  __device__ ProgressSignaler(const Params& params, WorkQueue<WorkTile>& queue, int* stored_before)
      : params_(params),
        queue_(queue),
        stored_before_(stored_before),
        published_(params.watermarks != nullptr ? none : all) {}

  /// The block takes no more work tiles of down below this one.
  __device__ void advance_to(int down_before) { newest_ = down_before; }
  __device__ void add_pending() { ++pending_; }
  [[nodiscard]] __device__ int pending() const { return pending_; }

  template <class Condition>
  __device__ __forceinline__ void signal_until(Condition condition) {
    while (!condition()) {
      const WorkTile& work = queue_.entry(oldest_);
      if (pending_ > 0 && queue_.is_released(oldest_)) {
        if (work.gemm == gate_up_gemm && lane_index() == 0)
          red_add_release(&params_.sorted.tiles()[work.slot_tile].progress, work.end_tile - work.first_tile);
        __syncwarp();
        oldest_.advance();
        --pending_;
      } else if (const int watermark = stored(pending_ > 0 ? work.down_before : newest_);
                 watermark > published_) {
        publish(watermark);
      } else {
        __nanosleep(200);
      }
    }
  }

  __device__ __forceinline__ void finish() {
    advance_to(all);
    signal_until([&] { return pending_ == 0 && published_ == all; });
  }

 private:
  static constexpr int none = -1;
  static constexpr int all = INT_MAX;

  /// Lowers a new watermark to what has left the output stages.
  [[nodiscard]] __device__ __forceinline__ int stored(int watermark) const {
    if (stored_before_ == nullptr || watermark <= published_) return watermark;
    return min(watermark, uniform(lane_index() == 0 ? atomicOr(stored_before_, 0) : 0));
  }

  /// The combine may start once every block's watermark is this call's.
  __device__ __forceinline__ void publish(int watermark) {
    if (lane_index() == 0) {
      __threadfence();
      store_relaxed(reinterpret_cast<uint32_t*>(params_.watermarks + blockIdx.x), watermark);
      if (published_ == none) {
        __threadfence();
        griddepcontrol_launch_dependents();
      }
    }
    __syncwarp();
    published_ = watermark;
  }

  const Params& params_;
  WorkQueue<WorkTile>& queue_;
  /// Null without output stages.
  int* stored_before_;
  WorkQueue<WorkTile>::State oldest_;
  int pending_ = 0;
  int newest_ = none;
  int published_;
};

/// The number of the block's next work tile. A cluster's first block takes it for both. It
/// cannot get further ahead than its queue is deep, since the two fill each other's stages.
template <class Decoder>
__device__ __forceinline__ int next_number(const Params& params, SharedStorage<Decoder>& shared,
                                           ProgressSignaler& signaler, WorkQueue<WorkTile>::State state,
                                           PipelineState<1> request) {
  const bool follows = params.in_cluster<Decoder>() && cluster_rank() == 1;
  Mbarrier& sent = shared.number_sent[state.index];
  if (follows && lane_index() == 0) sent.arrive_expect_tx(sizeof(int));
  signaler.signal_until([&] {
    return signaler.pending() < WorkQueue<WorkTile>::depth &&
           (follows ? sent.test_wait(state.phase) : shared.work_wanted.test_wait(request.phase));
  });
  if (follows) {
    sent.wait_for_cluster(state.phase);
    return shared.numbers[state.index];
  }
  const int number = uniform(lane_index() == 0 ? atomicAdd(&params.sorted.header->progress, 1) : 0);
  if (params.in_cluster<Decoder>() && lane_index() == 0)
    st_async(&shared.numbers[state.index], number, sent, 1);
  return number;
}

/// A work tile of down waits for gate_up's of the same slots. Those have lower numbers, so running blocks
/// hold them already: the wait ends however few blocks are resident.
template <class Decoder>
__device__ __forceinline__ void run_scheduler(const Params& params, SharedStorage<Decoder>& shared) {
  const int slot_tiles = params.sorted.header->count;
  WorkQueue<WorkTile>::State state;
  ProgressSignaler signaler(params, shared.queue,
                            Config<Decoder>::has_output_stages ? &shared.stored_before : nullptr);
  const int group = static_cast<int>(blockIdx.x) / (params.in_cluster<Decoder>() ? 2 : 1);
  const auto down_tiles = static_cast<float>(slot_tiles * params.gemms[down_gemm].work_tiles.value());
  const int leave_after =
      group < params.handover.leaving ? static_cast<int>(params.handover.at[group] * down_tiles) : INT_MAX;
  // The first work tile needs no request.
  for (auto request = PipelineState<1>::before_start(1);; request.advance()) {
    const int number = next_number(params, shared, signaler, state, request);
    WorkTileInfo info = work_tile_at(params, number, slot_tiles);
    if (info.gemm < 0) break;
    const int down_before =
        info.gemm == down_gemm ? number - slot_tiles * params.gemms[gate_up_gemm].work_tiles.value() : 0;
    signaler.advance_to(down_before);
    if (params.in_cluster<Decoder>()) {
      // Of an odd count, both blocks take the middle slot, and write the same bits.
      info.first += cluster_rank() * (info.count / 2);
      info.count -= info.count / 2;
    }
    const Gemm& gemm = params.gemms[info.gemm];
    WorkTile& work = shared.queue.acquire(state);
    if (lane_index() == 0) {
      static_cast<WorkTileInfo&>(work) = info;
      work.down_before = down_before;
    }
    __syncwarp();
    if constexpr (Decoder::has_global_scale) {
      if (lane_index() < 2)
        work.global_scales[lane_index()] = gemm.weight.global_scale.at(info.expert, lane_index());
    }
    const BlockScales& scales = gemm.block_scales;
    if constexpr (Decoder::direct_scales && !Config<Decoder>::slot_major)
      prefetch_rows(gemm, info, scales.scales, scales.offset(gemm.weight.columns));
    if (Decoder::has_zero_points && gemm.weight.zeros.data != nullptr)
      prefetch_rows(gemm, info, gemm.weight.zeros, scales.index(gemm.weight.columns));
    if constexpr (Config<Decoder>::slot_major) {
      slot_major::load_weight_scales(gemm, info, shared.weight_scales[state.index],
                                     [&] { find_input_rows(params, info, work); });
    } else {
      find_input_rows(params, info, work);
    }
    const int32_t* progress = &params.sorted.tiles()[info.slot_tile].progress;
    if (info.gemm == down_gemm)
      signaler.signal_until([&] {
        return uniform(load_acquire(progress)) == params.gemms[gate_up_gemm].row_tiles * params.cluster;
      });
    shared.queue.commit(state);
    signaler.add_pending();
    if (down_before > leave_after) break;
  }
  signaler.signal_until([&] { return signaler.pending() < WorkQueue<WorkTile>::depth; });
  shared.queue.close(state);
  signaler.finish();
}

}  // namespace turnout::gpu::sm90::prefill
