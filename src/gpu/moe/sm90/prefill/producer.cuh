// The prefill kernel's producer warps: one loads weights, and two gather inputs.
//
// A warp by itself issues about one instruction in five cycles, and a stage lasts some 1,300. So the loops
// below work out all that they can once per work tile, and have no branches.
#pragma once

#include <climits>

#include "gpu/moe/sm90/prefill/output_stages.cuh"

namespace turnout::gpu::sm90::prefill {

/// Rows of scales are too short and too oddly aligned for TMA, so each stage takes the two aligned vectors
/// around each row's. Neighbouring lanes share a row.
template <class Decoder>
class ScaleLoader {
  static constexpr int rows_per_copy = warp_size / 2;
  static constexpr int bytes = Config<Decoder>::scale_bytes;

 public:
  __device__ __forceinline__ ScaleLoader(const Gemm& gemm, int expert, int row_tile)
      : copy_step_(rows_per_copy * gemm.row_step * gemm.weight.scales.row_stride) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = gemm.first_row(row_tile) + (gemm.gated ? 0 : half * half_rows);
      const uint8_t* first = gemm.weight.scales.row(
          expert, row_tile * gemm.tile_step + lane_index() / 2 * gemm.row_step + half * gemm.half_step);
      // Copies and stages are both whole vectors apart, so this offset serves them all.
      const int offset =
          lane_index() % 2 * bytes - static_cast<int>(reinterpret_cast<uintptr_t>(first) % bytes);
      from_[half] = first + offset;
      bytes_left_[half] = offset < bytes ? Decoder::scale_bytes_before(gemm.weight.columns) - offset : 0;
      rows_[half] = gemm.rows - row;
    }
  }

  __device__ __forceinline__ void load(int k, Stage<Decoder>& stage) const {
    const uint32_t to = shared_address(stage.scales) + lane_index() * bytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int rows = bytes_left_[half] > k * bytes ? rows_[half] : 0;
      const uint8_t* from = mad_wide(from_[half], k, bytes);
#pragma unroll
      for (int row = 0; row < half_rows; row += rows_per_copy) {
        // Rows come in multiples of 32, so pairs of copies share a predicate.
        cp_async_if<bytes>(row / 32 * 32 < rows,
                           to + Config<Decoder>::scale_row(half * half_rows + row) * 2 * bytes,
                           mad_wide(from, copy_step_, row / rows_per_copy));
      }
    }
  }

 private:
  const uint8_t* from_[2];
  int bytes_left_[2];
  int rows_[2];
  uint32_t copy_step_;
};

struct NoScales {
  __device__ NoScales(const Gemm& /*gemm*/, int /*expert*/, int /*row_tile*/) {}
};

/// Where nearly every expert has one slot tile, the first work tiles are known before the sort has ended.
template <class Decoder>
__device__ __forceinline__ void prefetch_first_stages(const Params& params) {
  const Gemm& gemm = params.gemms[gate_up_gemm];
  const int expert = gemm.work_tiles.divide(static_cast<int>(blockIdx.x));
  const int row_tile =
      (static_cast<int>(blockIdx.x) - expert * gemm.work_tiles.value()) * gemm.tiles_per_work;
  if (expert >= gemm.weight.experts) return;
  KOrder order = gemm.k_order();
#pragma unroll 1
  for (int left = min(params.prefetched_stages, gemm.k_iters); left > 0; --left) {
    const int byte = order.next() * Config<Decoder>::row_bytes;
    tma_prefetch(gemm.map, gemm.box<Decoder>(expert, row_tile, 0, byte));
    tma_prefetch(gemm.map, gemm.box<Decoder>(expert, row_tile, 1, byte));
  }
}

/// The place along K of a row tile's next stage.
template <class Layout>
__device__ __forceinline__ int next_stage(KOrder& order) {
  return Config<Layout>::k_tiles > 1 ? order.next_pair() : order.next();
}

template <class Layout, class Decoder>
__device__ __forceinline__ void load_tile_weights(const Params& params, SharedStorage<Decoder>& shared,
                                                  typename Config<Decoder>::State& state,
                                                  OutputStages<Decoder>& outputs, const WorkTile& queued) {
  using C = Config<Layout>;
  using Scales = std::conditional_t<Decoder::staged_scales, ScaleLoader<Layout>, NoScales>;
  const WorkTileInfo work = queued;
  const Gemm& gemm = params.gemms[work.gemm];
  const CUtensorMap& map = C::k_tiles > 1 ? gemm.long_map : gemm.map;
  const int k_iters = ceil_div(gemm.k_iters, C::k_tiles);
  // Evict-first lines are gone before a later stage could read the rest of them, which costs MXFP4 up to 39%.
  const uint64_t policy = C::row_bytes == 128 && gemm.evict_first && work.sole_reader ? evict_first_policy()
                                                                                      : evict_normal_policy();
  // Where memory bounds the kernel, 256 bytes of a row at once come 1% faster than 128.
  const bool in_pairs = C::row_bytes == 128 && work.sole_reader && !params.in_cluster<Decoder>();
  int stages_before_request =
      max((work.end_tile - work.first_tile) * k_iters - Config<Decoder>::stages / C::k_tiles, 0);
  const bool stages_output = takes_output_stages<Layout>(work);
  if (work.gemm == down_gemm) outputs.settle(queued.down_before);
#pragma unroll 1
  for (int row_tile = work.first_tile; row_tile < work.end_tile; ++row_tile) {
    const Scales scales(gemm, work.expert, row_tile);
    KOrder order = gemm.k_order();
#pragma unroll 1
    for (int left = k_iters; left > 0; --left, state.advance()) {
      Stage<Layout>& stage = shared.template stage<Layout>(state.index);
      Mbarrier& full = shared.pipeline.full_barrier(state);
      const int k = next_stage<Layout>(order);
      if (stages_before_request-- == 0 && lane_index() == 0) shared.work_wanted.arrive();
      if (in_pairs && left % 2 == 0) {
        auto next = state;
        next.advance();
        if (!outputs.holds(next)) shared.pipeline.producer_acquire(next);
      }
      outputs.acquire(state);
      if (elect_one()) {
        const int byte = k * C::row_bytes;
        full.arrive_expect_tx(sizeof stage.weights);
        if (params.in_cluster<Decoder>()) {
          const int half = cluster_rank();
          tma_load_multicast(shared_address(stage.weights[half * half_rows]), map,
                             gemm.box<Decoder>(work.expert, row_tile, half, byte), full, 0b11, policy);
        } else {
          tma_load(shared_address(stage.weights[0]), map, gemm.box<Decoder>(work.expert, row_tile, 0, byte),
                   full, policy);
          tma_load(shared_address(stage.weights[half_rows]), map,
                   gemm.box<Decoder>(work.expert, row_tile, 1, byte), full, policy);
        }
      }
      if constexpr (Decoder::staged_scales) {
        scales.load(k, stage);
        full.arrive_on_cp_async();
      }
    }
    if (stages_output) outputs.reserve(state, queued, row_tile);
  }
}

template <class Decoder>
__device__ __forceinline__ void load_weights(const Params& params, SharedStorage<Decoder>& shared) {
  using C = Config<Decoder>;
  typename C::State state;
  OutputStages<Decoder> outputs(params, shared);
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    with_layout<Decoder>(work, [&]<class Layout>(Layout) TURNOUT_INLINE {
      load_tile_weights<Layout>(params, shared, state, outputs, work);
    });
  });
  cp_async_wait_all();
#pragma unroll 1
  for (int left = C::stages; left > 0; --left, state.advance()) {
    // A block must also outlast the other's arrivals on its barriers.
    if (outputs.holds(state) || params.in_cluster<Decoder>()) outputs.acquire(state);
  }
  outputs.settle(INT_MAX);
}

/// TMA cannot gather, so eight threads copy each slot's 128 bytes by cp.async. They reach wgmma through the
/// full barrier, on which the copies arrive, with no proxy fence between.
template <class Layout, class Decoder>
__device__ __forceinline__ void gather_tile_inputs(const Params& params, SharedStorage<Decoder>& shared,
                                                   typename Config<Decoder>::State& state,
                                                   const WorkTile& work, int thread) {
  using C = Config<Layout>;
  constexpr int stages = Config<Decoder>::stages;
  constexpr int threads = gather_warps * warp_size;
  constexpr int slots_per_copy = threads / 8;
  constexpr int copies = C::width / slots_per_copy;
  const int vector = thread % 8;
  const int first_slot = thread / 8;
  const uint32_t first_to =
      shared_address(&shared.template stage<Layout>(0).inputs[0][first_slot][(vector ^ first_slot % 8) * 16]);
  const Gemm& gemm = params.gemms[work.gemm];
  const int k_iters = ceil_div(gemm.k_iters, C::k_tiles);
  const int count = uniform(work.count);
  // In 16-byte vectors, so that 32 bits reach `max_x_bytes`.
  const auto row_vectors = static_cast<uint32_t>(gemm.in.row_bytes / 16);
  uint32_t rows[copies];
#pragma unroll
  for (int i = 0; i < copies; ++i) rows[i] = work.input_rows[i * slots_per_copy + first_slot] * row_vectors;
  uint32_t scale_rows[ceil_div(C::width, threads)];
#pragma unroll
  for (int i = 0; i < ceil_div(C::width, threads); ++i)
    scale_rows[i] = work.input_rows[min(i * threads + thread, count - 1)];
  const auto load_stage = [&](int k) TURNOUT_INLINE {
    const int first_byte = k * C::panels * panel_bytes + vector * 16;
    const int bytes = gemm.weight.columns * C::input_bytes - first_byte;
    const uint8_t* from = gemm.in.data + first_byte;
    const uint32_t to = first_to + state.index * sizeof(Stage<Decoder>);
    // `input_rows` repeats the last slot's row, so whole steps of the width are copied with no test.
#pragma unroll
    for (int i = 0; i < copies; ++i) {
      if (i * slots_per_copy % width_step == 0 && i * slots_per_copy >= count) break;
      const uint8_t* row = mad_wide(from, rows[i], 16);
#pragma unroll
      for (int panel = 0; panel < C::panels; ++panel) {
        cp_async_if<16>(C::order == InputOrder::nibbles_to_8_bits || panel * panel_bytes < bytes,
                        to + (panel * C::width + i * slots_per_copy) * panel_bytes,
                        row + panel * panel_bytes);
      }
    }
    if constexpr (Decoder::fp8_inputs) {
#pragma unroll
      for (int i = 0; i < ceil_div(C::width, threads); ++i) {
        const int slot = i * threads + thread;
        cp_async_if<4>(slot < round_up(count, width_step),
                       shared_address(shared.stages[state.index].input_scales + slot),
                       mad_wide(gemm.in.scales + k, scale_rows[i], 4 * gemm.in.scales_per_row));
      }
    }
  };
  const int total = uniform(work.end_tile - work.first_tile) * k_iters;
  const bool stages_output = takes_output_stages<Layout>(work);
  // Where the pipeline holds a whole number of row tiles, later phases find their inputs in place.
  const int loaded = k_iters <= 2 && stages % 2 == 0 && !stages_output ? stages : total;
#pragma unroll 1
  for (int step = 0; step < total;) {
    KOrder order = gemm.k_order();
#pragma unroll 1
    for (const int end = step + k_iters; step < end; ++step, state.advance()) {
      const int k = next_stage<Layout>(order);
      shared.pipeline.producer_acquire(state);
      if (step < loaded) load_stage(k);
      shared.pipeline.full_barrier(state).arrive_on_cp_async();
    }
    if (stages_output) {
      shared.pipeline.producer_acquire(state);
      shared.pipeline.producer_commit(state);
      state.advance();
    }
  }
}

template <class Decoder>
__device__ __forceinline__ void gather_inputs(const Params& params, SharedStorage<Decoder>& shared,
                                              int thread) {
  typename Config<Decoder>::State state;
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    with_layout<Decoder>(work, [&]<class Layout>(Layout) TURNOUT_INLINE {
      gather_tile_inputs<Layout>(params, shared, state, work, thread);
    });
  });
  cp_async_wait_all();
}

}  // namespace turnout::gpu::sm90::prefill
