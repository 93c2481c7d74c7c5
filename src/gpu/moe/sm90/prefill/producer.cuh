// The prefill kernel's loading warps: one loads weights, and two gather inputs.
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill {

// A warp by itself issues about one instruction in five cycles, and a stage lasts some 1,300. So the loops
// below work out all that they can once for a job, and have no branches.

/// Rows of scales are too short and too oddly aligned for a tensor copy, so each stage takes the aligned
/// words around each row's. Neighbouring lanes share a row.
template <class Decoder>
class ScaleLoader {
  static constexpr int pass_rows = warp_size / 2;
  static constexpr int stage_bytes = Decoder::staged_scale_bytes;

 public:
  __device__ __forceinline__ ScaleLoader(const Gemm& product, int expert, int row_tile)
      : pass_step_(pass_rows * product.row_step * product.weight.scales.row_stride) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = product.first_row(row_tile) + (product.gated ? 0 : half * half_rows);
      const uint8_t* first = product.weight.scales.row(
          expert,
          row_tile * product.tile_step + lane_index() / 2 * product.row_step + half * product.half_step);
      // Passes and stages both move on by whole pieces, which keeps this offset.
      const int offset =
          lane_index() % 2 * stage_bytes - static_cast<int>(reinterpret_cast<uintptr_t>(first) % stage_bytes);
      from_[half] = first + offset;
      bytes_left_[half] =
          offset < stage_bytes ? Decoder::scale_bytes_before(product.weight.columns) - offset : 0;
      rows_[half] = product.rows - row;
    }
  }

  __device__ __forceinline__ void copy(int index, Stage<Decoder>& stage) const {
    const uint32_t to = shared_address(stage.scales) + lane_index() * stage_bytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int rows = bytes_left_[half] > index * stage_bytes ? rows_[half] : 0;
      const uint8_t* from = mad_wide(from_[half], index, stage_bytes);
#pragma unroll
      for (int row = 0; row < half_rows; row += pass_rows) {
        // Rows come in multiples of 32, so passes share their predicates.
        cp_async_if<stage_bytes>(row / 32 * 32 < rows, to + (half * half_rows + row) * 2 * stage_bytes,
                                 mad_wide(from, pass_step_, row / pass_rows));
      }
    }
  }

 private:
  const uint8_t* from_[2];
  int bytes_left_[2];
  int rows_[2];
  uint32_t pass_step_;
};

struct NoScales {
  __device__ NoScales(const Gemm& /*product*/, int /*expert*/, int /*row_tile*/) {}
};

/// Where nearly every expert has one tile of slots, the first jobs are known before the sort has ended.
template <class Decoder>
__device__ __forceinline__ void guess_first_job(const Arguments& arguments) {
  const Gemm& product = arguments.products[0];
  const int expert = product.jobs.divide(static_cast<int>(blockIdx.x));
  const int row_tile = (static_cast<int>(blockIdx.x) - expert * product.jobs.value()) * product.job_tiles;
  if (expert >= product.weight.experts) return;
  StageOrder order = product.stage_order();
#pragma unroll 1
  for (int left = min(arguments.guessed_stages, product.steps); left > 0; --left) {
    const int byte = order.next() * Config<Decoder>::row_bytes;
    tma_prefetch(product.map, product.box(expert, row_tile, 0, byte));
    tma_prefetch(product.map, product.box(expert, row_tile, 1, byte));
  }
}

template <class Decoder>
__device__ __forceinline__ void load_weights(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  using C = Config<Decoder>;
  PipelineState<C::stages> at;
  shared.tickets.for_each([&](const Ticket& ticket) TURNOUT_INLINE {
    const Job job = ticket;
    const Gemm& product = arguments.products[job.product];
    const uint64_t policy =
        product.passes_through && job.sole_reader ? evict_first_policy() : evict_normal_policy();
    // Where memory bounds it, 256 bytes of a row at once come 1% faster than 128.
    const bool in_pairs = C::row_bytes == 128 && job.sole_reader;
    int before_next_claim = max((job.end_tile - job.first_tile) * product.steps - C::stages, 0);
#pragma unroll 1
    for (int row_tile = job.first_tile; row_tile < job.end_tile; ++row_tile) {
      const std::conditional_t<Decoder::staged_scales, ScaleLoader<Decoder>, NoScales> scales(
          product, job.expert, row_tile);
      StageOrder order = product.stage_order();
#pragma unroll 1
      for (int left = product.steps; left > 0; --left, at.advance()) {
        Stage<Decoder>& stage = shared.stages[at.index];
        Mbarrier& full = shared.stage_full[at.index];
        const int index = order.next();
        if (before_next_claim-- == 0 && lane_index() == 0) shared.job_wanted.arrive();
        if (in_pairs && left % 2 == 0) {
          PipelineState<C::stages> next = at;
          next.advance();
          shared.stage_empty[next.index].wait(next.phase ^ 1);
        }
        shared.stage_empty[at.index].wait(at.phase ^ 1);
        if (elect_one()) {
          const int byte = index * C::row_bytes;
          full.arrive_expect_tx(sizeof stage.weights);
          tma_load(shared_address(stage.weights[0]), product.map, product.box(job.expert, row_tile, 0, byte),
                   full, policy);
          tma_load(shared_address(stage.weights[half_rows]), product.map,
                   product.box(job.expert, row_tile, 1, byte), full, policy);
        }
        if constexpr (Decoder::staged_scales) {
          scales.copy(index, stage);
          full.arrive_on_cp_async();
        }
      }
    }
  });
  cp_async_wait_all();
}

/// Eight threads copy one slot's 128 bytes.
template <class Decoder>
__device__ __forceinline__ void gather_inputs(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                              int thread) {
  using C = Config<Decoder>;
  constexpr int pass_slots = gather_warps * warp_size / 8;
  constexpr int passes = C::width / pass_slots;
  constexpr int gather_threads = gather_warps * warp_size;
  const int vector = thread % 8;
  const int first_slot = thread / 8;
  const uint32_t first_to =
      shared_address(&shared.stages[0].inputs[0][first_slot][(vector ^ first_slot % 8) * 16]);
  PipelineState<C::stages> at;
  shared.tickets.for_each([&](const Ticket& ticket) TURNOUT_INLINE {
    const Gemm& product = arguments.products[ticket.product];
    const int count = uniform(ticket.count);
    // In 16-byte vectors, so that 32 bits reach `max_x_bytes`.
    const auto row_vectors = static_cast<uint32_t>(product.in.row_bytes / 16);
    uint32_t rows[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass)
      rows[pass] = ticket.input_rows[pass * pass_slots + first_slot] * row_vectors;

    const float* scales[ceil_div(C::width, gather_threads)];
#pragma unroll
    for (int i = 0; i < ceil_div(C::width, gather_threads); ++i) {
      scales[i] =
          product.in.scales +
          int64_t{ticket.input_rows[min(i * gather_threads + thread, count - 1)]} * product.in.scales_per_row;
    }
    const auto copy_stage = [&](int index) TURNOUT_INLINE {
      const int first_byte = index * C::panels * panel_bytes + vector * 16;
      const int bytes = product.weight.columns * C::input_bytes - first_byte;
      const uint8_t* from = product.in.data + first_byte;
      const uint32_t to = first_to + at.index * sizeof(Stage<Decoder>);
      // The ticket repeats the last slot's row, so whole steps of the width are copied with no test.
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        if (pass * pass_slots % width_step == 0 && pass * pass_slots >= count) break;
        const uint8_t* row = mad_wide(from, rows[pass], 16);
#pragma unroll
        for (int panel = 0; panel < C::panels; ++panel) {
          cp_async_if<16>(panel * panel_bytes < bytes,
                          to + (panel * C::width + pass * pass_slots) * panel_bytes,
                          row + panel * panel_bytes);
        }
      }
      if constexpr (Decoder::fp8_inputs) {
#pragma unroll
        for (int i = 0; i < ceil_div(C::width, gather_threads); ++i) {
          const int slot = i * gather_threads + thread;
          cp_async_if<4>(slot < round_up(count, width_step),
                         shared_address(shared.stages[at.index].input_scales + slot), scales[i] + index);
        }
      }
    };
    const int all = uniform(ticket.end_tile - ticket.first_tile) * product.steps;
    // Where a lap of the ring is whole row tiles, later laps find their inputs in place.
    const int copied = product.steps <= 2 && C::stages % 2 == 0 ? C::stages : all;
#pragma unroll 1
    for (int step = 0; step < all;) {
      StageOrder order = product.stage_order();
#pragma unroll 1
      for (const int end = step + product.steps; step < end; ++step, at.advance()) {
        const int index = order.next();
        shared.stage_empty[at.index].wait(at.phase ^ 1);
        if (step < copied) copy_stage(index);
        shared.stage_full[at.index].arrive_on_cp_async();
      }
    }
  });
  cp_async_wait_all();
}

}  // namespace turnout::gpu::sm90::prefill
