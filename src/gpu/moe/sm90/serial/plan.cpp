#include "gpu/moe/sm90/serial/plan.h"

namespace turnout::gpu::sm90::serial {
namespace {

/// Two blocks share an SM: one of each GEMM, so that down loads while gate_up ends, or two of the same. A
/// lone gate_up block takes more than half, or some SMs would get two.
constexpr int lone_gate_up_bytes = 118 * 1024;
constexpr int other_bytes = 106 * 1024;
/// The consumers of each of two blocks. On an H200, 32 tokens of gpt-oss then take 356 us, and 371 with one
/// of 12.
constexpr int paired_warps = 8;

}  // namespace

Grid Grid::of(const MoeProblem& problem, const DeviceFacts& device, bool is_down) {
  const WeightData& weight = is_down ? problem.experts->down : problem.experts->gate_up;
  const FormatTraits traits = traits_of(weight.format);
  const int slot_tiles = std::max(max_slot_tiles(problem, tile_shape), 1);
  const int row_tiles = weight.rows / tile_rows;
  // The fewest with which no block has a second work tile.
  const auto warps_for = [&](int blocks) {
    return blocks < slot_tiles ? max_warps + 1 : ceil_div(row_tiles, blocks / slot_tiles);
  };
  const bool is_lone = warps_for(device.multiprocessors) <= max_warps;
  const int max_blocks = device.multiprocessors * (is_lone ? 1 : 2);
  Grid grid{};
  grid.warps = std::min(warps_for(max_blocks), is_lone ? max_warps : paired_warps);
  const int work_tiles = slot_tiles * ceil_div(row_tiles, grid.warps);
  grid.blocks = std::min(work_tiles, max_blocks);
  const int rows = grid.warps * tile_rows;
  grid.weight_bytes = rows * prefill::stage_columns(traits.bits) * traits.bits / 8;
  grid.input_bytes = tile_shape.width * input_pitch(traits.bits);
  grid.scale_buffers = work_tiles > grid.blocks ? 2 : 1;
  // The last row's scales are read in whole words, for a whole K tile.
  grid.scale_bytes = traits.has_scales ? rows * static_cast<int>(weight.scales.row_stride) + 16 : 0;
  grid.shared_bytes = is_lone && !is_down ? lone_gate_up_bytes : other_bytes;
  const int room = grid.shared_bytes - barrier_bytes - grid.scale_buffers * grid.scale_bytes;
  grid.stages = std::min(max_stages, room / (grid.weight_bytes + grid.input_bytes));
  return grid;
}

}  // namespace turnout::gpu::sm90::serial
