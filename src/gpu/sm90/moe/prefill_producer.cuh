// The prefill kernel's producer warps: one claims jobs, one loads weights, and two gather inputs.
#pragma once

#include "gpu/sm90/moe/prefill_storage.cuh"

namespace turnout::gpu::sm90::prefill {

/// Jobs are numbered with all of gate_up before any of down. Within a band of slot tiles, those that share
/// weights are neighbours, so they run at the same time and L2 serves all but the first.
__device__ __forceinline__ Job job_of(const Arguments& arguments, int64_t number, int slot_tiles) {
  int product = 0;
  for (; number >= int64_t{slot_tiles} * arguments.products[product].row_tiles; ++product) {
    if (product == 1) return {-1};
    number -= int64_t{slot_tiles} * arguments.products[product].row_tiles;
  }
  const int row_tiles = arguments.products[product].row_tiles;
  const int guess = static_cast<int>(number) / row_tiles;
  const SlotTile* tiles = arguments.sorted.tiles();
  const SlotTile neighbour = tiles[guess];
  const int band_first = guess - neighbour.place;
  const int within = static_cast<int>(number) - band_first * row_tiles;
  const int slot_tile = band_first + within % neighbour.band;
  const SlotTile tile = slot_tile == guess ? neighbour : tiles[slot_tile];
  return {product, tile.expert, within / tile.band, slot_tile, tile.first, tile.count, tile.band == 1};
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
    load_biases(static_cast<const uint16_t*>(product.bias.data), [&](uint16_t code) {
      return product.bias.dtype == DType::bf16 ? bf16_value(code) : Pair<DType::fp16>::unpack(code).x;
    });
  }
#pragma unroll
  for (int i = 0; i < ceil_div(max_width, warp_size); ++i) {
    if (i * warp_size + lane < max_width) {
      ticket.input_rows[i * warp_size + lane] = job.product == 0 ? slots[i] / arguments.top_k : slots[i];
    }
  }
}

/// A down job waits for the gate_up jobs of its slots. Those have lower numbers, so running blocks hold them
/// already: the wait ends however few blocks are resident.
template <class Decoder>
__device__ __forceinline__ void claim_jobs(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  const int slot_tiles = arguments.sorted.header->count;
  int number = 0;
  uint32_t claims = 0;
  for (RingCursor<queue_depth> at;; at.advance(), ++claims) {
    shared.job_wanted.wait(claims % 2 ^ 1);
    if (lane_index() == 0) number = atomicAdd(&arguments.sorted.header->progress, 1);
    const Job job = job_of(arguments, __shfl_sync(whole_warp, number, 0), slot_tiles);
    shared.ticket_empty[at.index].wait(at.parity ^ 1);
    Ticket& ticket = shared.tickets[at.index];
    if (lane_index() == 0) ticket.job = job;
    if (job.product >= 0) fill_ticket(arguments, job, ticket);
    if (job.product == 1) {
      const int needed = arguments.products[0].row_tiles * consumer_warps;
      while (load_acquire(&arguments.sorted.tiles()[job.slot_tile].progress) < needed) __nanosleep(100);
    }
    __syncwarp();
    if (lane_index() == 0) shared.ticket_full[at.index].arrive();
    if (job.product < 0) return;
  }
}

/// Rows of scales are too short and too oddly aligned for a tensor copy, so each stage takes the aligned
/// words around each row's. Lanes of a pair share a row.
template <class Decoder>
__device__ __forceinline__ void copy_scales(const Product& product, const Job& job, int first_column,
                                            uint32_t to) {
  using C = Config<Decoder>;
  constexpr int pass_rows = warp_size / C::window_words;
  const ByteRows& scales = product.weight.scales;
  const int begin = Decoder::scale_bytes_before(first_column);
  const int length =
      Decoder::scale_bytes_before(min(first_column + C::columns, product.weight.columns)) - begin;
  const int first_row = product.first_row(job.row_tile) + lane_index() / C::window_words;
  const int word_offset = lane_index() % C::window_words * 4;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + (product.gated ? 0 : half * half_rows);
    const uint8_t* from = scales.row(job.expert, row * product.row_step + half * product.half_step) + begin;
    // A pass moves 16 rows on, which keeps the offset within a word.
    const int offset = word_offset - static_cast<int>(reinterpret_cast<uintptr_t>(from) % 4);
    const int valid = max(min(length - offset, 4), 0);
    from += valid > 0 ? offset : offset - word_offset;
    const int64_t step = pass_rows * product.row_step * scales.row_stride;
#pragma unroll
    for (int pass = 0; pass < half_rows / pass_rows; ++pass, from += step) {
      if (row + pass * pass_rows >= product.rows) break;
      copy_async<4>(to + ((half * half_rows + pass * pass_rows) * C::window_words + lane_index()) * 4, from,
                    valid);
    }
  }
}

template <class Decoder>
__device__ __forceinline__ void load_weights(const Arguments& arguments, SharedStorage<Decoder>& shared) {
  using C = Config<Decoder>;
  RingCursor<C::stages> at;
  for_each_ticket(shared, [&](const Ticket& ticket) TURNOUT_INLINE {
    const Job& job = ticket.job;
    const Product& product = arguments.products[job.product];
    const uint64_t policy = job.sole_reader ? read_once_policy() : ordinary_policy();
    const int steps = ceil_div(product.weight.columns, C::columns);
    for (int step = 0; step < steps; ++step, at.advance()) {
      if (lane_index() == 0 && step == max(steps - C::stages, 0)) shared.job_wanted.arrive();
      auto& stage = shared.stages[at.index];
      Barrier& full = shared.stage_full[at.index];
      shared.stage_empty[at.index].wait(at.parity ^ 1);
      if (lane_index() == 0) {
        const int row = product.first_row(job.row_tile);
        full.arrive_expecting(sizeof stage.weights);
        copy_box(shared_address(stage.weights[0]), product.map, {step * C::row_bytes, row, 0, job.expert},
                 full, policy);
        copy_box(
            shared_address(stage.weights[half_rows]), product.map,
            {step * C::row_bytes, product.gated ? row : row + half_rows, product.gated ? 1 : 0, job.expert},
            full, policy);
      }
      if constexpr (C::scaled) {
        copy_scales<Decoder>(product, job, step * C::columns, shared_address(stage.scales));
        full.arrive_after_copies();
      }
    }
  });
  wait_all_copies();
}

/// Eight threads copy one slot's 128 bytes. Slots past the count keep what they held: it reaches only their
/// own sums, which are never stored.
template <class Decoder>
__device__ __forceinline__ void gather_inputs(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                              int thread) {
  using C = Config<Decoder>;
  constexpr int pass_slots = gather_warps * warp_size / 8;
  constexpr int panel_columns = panel_bytes / 2;
  const int vector = thread % 8;
  const int first_slot = thread / 8;
  RingCursor<C::stages> at;
  for_each_ticket(shared, [&](const Ticket& ticket) TURNOUT_INLINE {
    const Product& product = arguments.products[ticket.job.product];
    const int count = ticket.job.count;
    const int columns = product.weight.columns;
    const int64_t stride = product.in.stride;
    for (int first_column = 0; first_column < columns; first_column += C::columns, at.advance()) {
      const int column = first_column + vector * 8;
      const uint16_t* from = product.in.data + column;
      const uint32_t to =
          shared_address(&shared.stages[at.index].inputs[0][first_slot][(vector ^ first_slot % 8) * 16]);
      shared.stage_empty[at.index].wait(at.parity ^ 1);
#pragma unroll 4
      for (int slot = first_slot; slot < count; slot += pass_slots) {
        const uint16_t* row = from + ticket.input_rows[slot] * stride;
#pragma unroll
        for (int panel = 0; panel < C::panels; ++panel) {
          if (column + panel * panel_columns >= columns) break;
          copy_async<16>(to + (panel * C::width + slot - first_slot) * panel_bytes,
                         row + panel * panel_columns);
        }
      }
      shared.stage_full[at.index].arrive_after_copies();
    }
  });
  wait_all_copies();
}

}  // namespace turnout::gpu::sm90::prefill
