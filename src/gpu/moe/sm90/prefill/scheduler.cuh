// The prefill kernel's claiming warp: it takes jobs from a counter, and tells other blocks when they are
// done.
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill {

/// Jobs are numbered with all of gate_up before any of down. Within a band of slot tiles, those that share
/// weights are neighbours, so they run at the same time and L2 serves all but the first.
__device__ __forceinline__ Job job_of(const Arguments& arguments, int number, int slot_tiles) {
  int index = 0;
  for (; number >= int64_t{slot_tiles} * arguments.products[index].jobs.value(); ++index) {
    if (index == 1) return {-1};
    number -= slot_tiles * arguments.products[index].jobs.value();
  }
  const Gemm& product = arguments.products[index];
  const SlotTile* tiles = arguments.sorted.tiles();
  int slot_tile = product.jobs.divide(number);
  SlotTile tile = tiles[slot_tile];
  int within = number - (slot_tile - tile.index_in_group) * product.jobs.value();
  if (tile.group_size > 1) {
    slot_tile += within % tile.group_size - tile.index_in_group;
    within /= tile.group_size;
    tile = tiles[slot_tile];
  }
  const int first_tile = within * product.job_tiles;
  return {index,     tile.expert, first_tile, min(first_tile + product.job_tiles, product.row_tiles),
          slot_tile, tile.first,  tile.count, tile.group_size == 1};
}

/// Past the count, the last slot's row repeats.
__device__ __forceinline__ void find_input_rows(const Arguments& arguments, const Job& job, Ticket& ticket) {
  int rows[ceil_div(max_width, warp_size)];
#pragma unroll
  for (int i = 0; i < ceil_div(max_width, warp_size); ++i) {
    rows[i] = job.first + min(i * warp_size + lane_index(), job.count - 1);
    if (job.product == 0) rows[i] = arguments.sorted.order[rows[i]];
  }
#pragma unroll
  for (int i = 0; i < ceil_div(max_width, warp_size); ++i) {
    ticket.input_rows[i * warp_size + lane_index()] =
        job.product == 0 ? arguments.row_slots.divide(rows[i]) : rows[i];
  }
}

/// Brings to L2 the scales that the consumers will read for themselves.
__device__ __forceinline__ void prefetch_scales(const Gemm& product, const Job& job) {
  constexpr uint32_t line_bytes = 128;
  const BlockScales& scales = product.block_scales;
  const uint32_t last = scales.offset(product.weight.columns);
  const int step = min(scales.block_rows.value(), half_rows);
#pragma unroll 1
  for (int index = job.first_tile * tile_rows + lane_index() * step; index < job.end_tile * tile_rows;
       index += warp_size * step) {
    const uint8_t* row = scales.row(job.expert, product.weight_row(index / tile_rows, index % tile_rows));
    for (uint32_t offset = 0; offset < last + line_bytes; offset += line_bytes)
      prefetch_to_l2(row + min(offset, last));
  }
}

/// And the biases, which they read only as they need them.
__device__ __forceinline__ void prefetch_biases(const Gemm& product, const Job& job) {
#pragma unroll 1
  for (int half = 2 * job.first_tile; half < 2 * job.end_tile; ++half) {
    const int first = product.weight_row(half / 2, half % 2 * half_rows);
    product.biases.prefetch(job.expert, first,
                            min(half_rows * product.row_step, product.weight.rows - first));
  }
}

/// Showing a job's results to other blocks takes a fence of a microsecond or more. This warp pays for it in
/// the consumers' stead, whenever it has to wait.
class Reporter {
 public:
  __device__ Reporter(const Arguments& arguments, JobQueue<Ticket>& tickets)
      : tiles_(arguments.sorted.tiles()), tickets_(tickets) {}

  __device__ void count_ticket() { ++open_; }
  [[nodiscard]] __device__ int open_tickets() const { return open_; }

  template <class Condition>
  __device__ __forceinline__ void wait_until(Condition condition) {
    while (!condition()) {
      if (open_ == 0 || !tickets_.is_done(oldest_)) {
        __nanosleep(200);
        continue;
      }
      const Job& job = tickets_.job(oldest_);
      if (job.product == 0 && lane_index() == 0)
        red_add_release(&tiles_[job.slot_tile].progress, job.end_tile - job.first_tile);
      __syncwarp();
      oldest_.advance();
      --open_;
    }
  }

 private:
  SlotTile* tiles_;
  JobQueue<Ticket>& tickets_;
  JobQueue<Ticket>::Cursor oldest_;
  int open_ = 0;
};

/// A down job waits for the gate_up jobs of its slots. Those have lower numbers, so running blocks hold them
/// already: the wait ends however few blocks are resident.
template <class Decoder>
__device__ __forceinline__ void claim_jobs(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  const int slot_tiles = arguments.sorted.header->count;
  JobQueue<Ticket>::Cursor at;
  Reporter reporter(arguments, shared.tickets);
  for (uint32_t phase = 1;; phase ^= 1) {
    reporter.wait_until([&] {
      return reporter.open_tickets() < JobQueue<Ticket>::depth && shared.job_wanted.test_wait(phase);
    });
    const int number = uniform(lane_index() == 0 ? atomicAdd(&arguments.sorted.header->progress, 1) : 0);
    const Job job = job_of(arguments, number, slot_tiles);
    if (job.product < 0) break;
    const Gemm& product = arguments.products[job.product];
    Ticket& ticket = shared.tickets.reserve(at);
    if (lane_index() == 0) static_cast<Job&>(ticket) = job;
    if constexpr (Decoder::has_global_scale) {
      if (lane_index() < 2)
        ticket.global_scales[lane_index()] = product.weight.global_scale.at(job.expert, lane_index());
    }
    if constexpr (Decoder::direct_scales) prefetch_scales(product, job);
    find_input_rows(arguments, job, ticket);
    const int32_t* progress = &arguments.sorted.tiles()[job.slot_tile].progress;
    if (job.product == 1)
      reporter.wait_until([&] { return uniform(load_acquire(progress)) == arguments.products[0].row_tiles; });
    shared.tickets.publish(at);
    if constexpr (Decoder::fp8_inputs) prefetch_biases(product, job);
    reporter.count_ticket();
  }
  shared.tickets.close(at);
  reporter.wait_until([&] { return reporter.open_tickets() == 0; });
}

}  // namespace turnout::gpu::sm90::prefill
