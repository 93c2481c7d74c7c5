// The prefill kernel's producer warps: one claims jobs, one loads weights, and two gather inputs.
#pragma once

#include "gpu/sm90/moe/prefill_storage.cuh"

namespace turnout::gpu::sm90::prefill {

/// The first job of a claim. Claims are numbered with all of gate_up before any of down. Within a band of
/// slot tiles, those that share weights are neighbours, so they run at the same time and L2 serves all but
/// the first.
__device__ __forceinline__ Job job_of(const Arguments& arguments, int64_t number, int slot_tiles) {
  int product = 0;
  for (; number >= int64_t{slot_tiles} * arguments.products[product].claims; ++product) {
    if (product == 1) return {-1};
    number -= int64_t{slot_tiles} * arguments.products[product].claims;
  }
  const int claims = arguments.products[product].claims;
  const int guess = static_cast<int>(number) / claims;
  const SlotTile* tiles = arguments.sorted.tiles();
  const SlotTile neighbour = tiles[guess];
  const int band_first = guess - neighbour.place;
  const int within = static_cast<int>(number) - band_first * claims;
  const int slot_tile = band_first + within % neighbour.band;
  const SlotTile tile = slot_tile == guess ? neighbour : tiles[slot_tile];
  return {product,       tile.expert, within / tile.band * arguments.products[product].claim_tiles,
          slot_tile,     tile.first,  tile.count,
          tile.band == 1};
}

__device__ __forceinline__ void fill_ticket(const Arguments& arguments, const Job& job, Ticket& ticket) {
  const Product& product = arguments.products[job.product];
  const int lane = lane_index();
  // Each loop's loads are all issued before one is used.
  int slots[ceil_div(max_width, warp_size)];
#pragma unroll
  for (int i = 0; i < ceil_div(max_width, warp_size); ++i) {
    const int position = job.first + min(i * warp_size + lane, job.count - 1);
    slots[i] = job.product == 0 ? arguments.sorted.order[position] : position;
  }
  const auto load_biases = [&](const auto* data, auto convert) {
    std::remove_cvref_t<decltype(*data)> codes[tile_rows / warp_size];
#pragma unroll
    for (int i = 0; i < tile_rows / warp_size; ++i) {
      const int row = product.weight_row(job.row_tile, i * warp_size + lane);
      codes[i] = data != nullptr && row >= 0 ? data[product.bias.index(job.expert, row)] : 0;
    }
#pragma unroll
    for (int i = 0; i < tile_rows / warp_size; ++i) ticket.biases[i * warp_size + lane] = convert(codes[i]);
  };
  if (product.bias.dtype == DType::fp32) {
    load_biases(static_cast<const float*>(product.bias.data), [](float value) { return value; });
  } else {
    load_biases(static_cast<const uint16_t*>(product.bias.data),
                [&](uint16_t code) { return float_of(code, product.bias.dtype); });
  }
#pragma unroll
  for (int i = 0; i < ceil_div(max_width, warp_size); ++i) {
    if (i * warp_size + lane < max_width) {
      ticket.input_rows[i * warp_size + lane] = job.product == 0 ? slots[i] / arguments.row_slots : slots[i];
    }
  }
}

/// What only some formats need.
template <class Decoder>
__device__ __forceinline__ void prepare_scales(const Product& product, const Job& job, Ticket& ticket) {
  const int lane = lane_index();
  if constexpr (Decoder::has_global_scale) {
    if (lane < 2) ticket.global_scales[lane] = product.weight.global_scale.at(job.expert, lane);
  }
  if constexpr (Decoder::direct_scales) {
    constexpr uint32_t line_bytes = 128;
    const uint32_t last = product.block_scales.offset(product.weight.columns);
#pragma unroll 1
    for (int index = lane; index < tile_rows; index += warp_size) {
      const uint8_t* row =
          product.block_scales.row(job.expert, max(product.weight_row(job.row_tile, index), 0));
      for (uint32_t offset = 0; offset < last + line_bytes; offset += line_bytes)
        prefetch_to_l2(row + min(offset, last));
    }
  }
}

/// A down job waits for the gate_up jobs of its slots. Those have lower numbers, so running blocks hold them
/// already: the wait ends however few blocks are resident.
template <class Decoder>
__device__ __forceinline__ void claim_jobs(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  const int slot_tiles = arguments.sorted.header->count;
  JobQueue<Ticket>::Cursor at;
  Job job{};
  int end_tile = 0;
  for (uint32_t tickets = 0;; ++tickets, ++job.row_tile) {
    shared.job_wanted.wait(tickets % 2 ^ 1);
    const bool claims = job.row_tile == end_tile;
    if (claims) {
      job =
          job_of(arguments, uniform(lane_index() == 0 ? atomicAdd(&arguments.sorted.header->progress, 1) : 0),
                 slot_tiles);
      if (job.product < 0) break;
      const Product& product = arguments.products[job.product];
      end_tile = min(job.row_tile + product.claim_tiles, product.row_tiles);
    }
    Ticket& ticket = shared.tickets.reserve(at);
    if (lane_index() == 0) static_cast<Job&>(ticket) = job;
    prepare_scales<Decoder>(arguments.products[job.product], job, ticket);
    fill_ticket(arguments, job, ticket);
    if (claims && job.product == 1) {
      const int needed = arguments.products[0].row_tiles * consumer_warps;
      while (load_acquire(&arguments.sorted.tiles()[job.slot_tile].progress) < needed) __nanosleep(100);
    }
    shared.tickets.publish(at);
  }
  shared.tickets.close(at);
}

// A warp by itself issues about one instruction in five cycles, and a stage lasts some 1,300. So the loops
// below work out all that they can once for a job, and have no branches.

/// Rows of scales are too short and too oddly aligned for a tensor copy, so each stage takes the aligned
/// words around each row's. Neighbouring lanes share a row.
template <class Decoder>
class ScaleLoader {
  static constexpr int pass_rows = warp_size / 2;
  static constexpr int stage_bytes = Decoder::window_bytes;

 public:
  __device__ __forceinline__ ScaleLoader(const Product& product, const Job& job)
      : pass_step_(pass_rows * product.row_step * product.weight.scales.row_stride) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = product.first_row(job.row_tile) + (product.gated ? 0 : half * half_rows);
      const uint8_t* first = product.weight.scales.row(
          job.expert, (row + lane_index() / 2) * product.row_step + half * product.half_step);
      // Passes and stages both move on by whole pieces, which keeps this offset.
      const int offset =
          lane_index() % 2 * stage_bytes - static_cast<int>(reinterpret_cast<uintptr_t>(first) % stage_bytes);
      from_[half] = first + offset;
      bytes_left_[half] =
          offset < stage_bytes ? Decoder::scale_bytes_before(product.weight.columns) - offset : 0;
      rows_[half] = product.rows - row;
    }
  }

  __device__ __forceinline__ void copy_next(Stage<Decoder>& stage) {
    const uint32_t to = shared_address(stage.scales) + lane_index() * stage_bytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int rows = bytes_left_[half] > 0 ? rows_[half] : 0;
#pragma unroll
      for (int row = 0; row < half_rows; row += pass_rows) {
        // Rows come in multiples of 32, so passes share their predicates.
        copy_async_if<stage_bytes>(row / 32 * 32 < rows, to + (half * half_rows + row) * 2 * stage_bytes,
                                   stepped(from_[half], pass_step_, row / pass_rows));
      }
      from_[half] += stage_bytes;
      bytes_left_[half] -= stage_bytes;
    }
  }

 private:
  const uint8_t* from_[2];
  int bytes_left_[2];
  int rows_[2];
  uint32_t pass_step_;
};

struct NoScales {
  __device__ NoScales(const Product& /*product*/, const Job& /*job*/) {}
};

template <class Decoder>
__device__ __forceinline__ void load_weights(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  using C = Config<Decoder>;
  RingCursor<C::stages> at;
  shared.tickets.for_each([&](const Ticket& ticket) TURNOUT_INLINE {
    const Job job = ticket;
    const Product& product = arguments.products[job.product];
    // A narrower box leaves half of each line for the next stage, so the line must stay.
    const uint64_t policy = job.sole_reader && C::row_bytes == 128 ? read_once_policy() : ordinary_policy();
    const int steps = ceil_div(product.weight.columns, C::columns);
    const int last_lap = max(steps - C::stages, 0);
    const int row = product.first_row(job.row_tile);
    const int second_row = product.gated ? row : row + half_rows;
    const int second_half = product.gated ? 1 : 0;
    std::conditional_t<Decoder::windowed, ScaleLoader<Decoder>, NoScales> scales(product, job);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
      Stage<Decoder>& stage = shared.stages[at.index];
      Barrier& full = shared.stage_full[at.index];
      if (lane_index() == 0 && step == last_lap) shared.job_wanted.arrive();
      shared.stage_empty[at.index].wait(at.parity ^ 1);
      if (elect_one()) {
        const int byte = step * C::row_bytes;
        full.arrive_expecting(sizeof stage.weights);
        copy_box(shared_address(stage.weights[0]), product.map, {byte, row, 0, job.expert}, full, policy);
        copy_box(shared_address(stage.weights[half_rows]), product.map,
                 {byte, second_row, second_half, job.expert}, full, policy);
      }
      if constexpr (Decoder::windowed) {
        scales.copy_next(stage);
        full.arrive_after_copies();
      }
    }
  });
  wait_all_copies();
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
  RingCursor<C::stages> at;
  shared.tickets.for_each([&](const Ticket& ticket) TURNOUT_INLINE {
    const Product& product = arguments.products[ticket.product];
    const int count = uniform(ticket.count);
    // In 16-byte vectors, so that 32 bits reach `max_row_span`.
    const auto row_vectors = static_cast<uint32_t>(product.in.row_bytes / 16);
    uint32_t rows[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass)
      rows[pass] = ticket.input_rows[pass * pass_slots + first_slot] * row_vectors;
    const uint8_t* from = product.in.data + vector * 16;
    const float* scales[ceil_div(C::width, gather_threads)];
#pragma unroll
    for (int i = 0; i < ceil_div(C::width, gather_threads); ++i) {
      scales[i] =
          product.in.scales +
          int64_t{ticket.input_rows[min(i * gather_threads + thread, count - 1)]} * product.in.scales_per_row;
    }
#pragma unroll 1
    for (int bytes = product.weight.columns * C::input_bytes; bytes > 0;
         bytes -= C::panels * panel_bytes, from += C::panels * panel_bytes, at.advance()) {
      const uint32_t to = first_to + at.index * sizeof(Stage<Decoder>);
      shared.stage_empty[at.index].wait(at.parity ^ 1);
      // The ticket repeats the last slot's row, so whole steps of the width are copied with no test.
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
        if (pass * pass_slots % width_step == 0 && pass * pass_slots >= count) break;
        const uint8_t* row = stepped(from, rows[pass], 16);
#pragma unroll
        for (int panel = 0; panel < C::panels; ++panel) {
          copy_async_if<16>(vector * 16 + panel * panel_bytes < bytes,
                            to + (panel * C::width + pass * pass_slots) * panel_bytes,
                            row + panel * panel_bytes);
        }
      }
      if constexpr (Decoder::fp8_inputs) {
#pragma unroll
        for (int i = 0; i < ceil_div(C::width, gather_threads); ++i) {
          const int slot = i * gather_threads + thread;
          copy_async_if<4>(slot < round_up(count, width_step),
                           shared_address(shared.stages[at.index].input_scales + slot), scales[i]++);
        }
      }
      shared.stage_full[at.index].arrive_after_copies();
    }
  });
  wait_all_copies();
}

}  // namespace turnout::gpu::sm90::prefill
