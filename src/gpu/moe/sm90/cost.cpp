// Each product takes the longer of two times: to read its weights, and to issue the instructions of its
// stages. The figures are an H100's. Only the order of two predictions is used, and faster memory hardly
// changes that.
#include "gpu/moe/sm90/cost.h"

#include <cmath>

#include "gpu/moe/sm90/decode/plan.h"
#include "gpu/moe/sm90/prefill/plan.h"

namespace turnout::gpu::sm90 {
namespace {

/// One SM's share of 3080 GB/s.
constexpr double bytes_a_microsecond = 23'300;
/// From the launch to the first bytes, and from the last to the end of the combine.
constexpr Microseconds fixed{7, 10};
/// Prefill reads the ends of rows that are no multiple of 256 bytes twice.
constexpr double odd_rows_factor = 1.1;
/// Decode's blocks have equal shares, and so it waits for the slowest.
constexpr double slowest_block_factor = 1.025;
/// What each further tile in a stage adds to decode's finishing.
constexpr double side_microseconds = 0.04;
/// What each of prefill's tiles costs beside its stages.
constexpr double tile_microseconds = 0.15;

/// One stage, with its operands at hand and up to 16 slots.
Microseconds stage_time(const MoeProblem& problem) {
  const bool fp8_inputs = problem.experts->fp8_inputs();
  switch (problem.experts->down.format) {
    case Format::dense:
      return {0.4, 0.3};
    case Format::fp8:
      return fp8_inputs ? Microseconds{0.6, 0.4} : Microseconds{0.6, 0.6};
    case Format::int4:
      return {1.0, 1.1};
    case Format::nvfp4:
      return {0.95, 0.87};
    case Format::mxfp4:
      if (fp8_inputs) return {1.45, 0.85};
      return problem.dtype == DType::bf16 ? Microseconds{0.8, 0.73} : Microseconds{1.05, 1.1};
  }
  return {};
}

/// One SM's time for one expert's weight, and for prefill's longest job in it.
struct WeightTime {
  Microseconds whole;
  double job;
};

WeightTime time_of(const WeightData& weight, Microseconds stage) {
  const double scale_bytes =
      weight.format == Format::dense
          ? 0
          : 1.0 * size_of(weight.scales.dtype) * weight.columns / weight.block_columns / weight.block_rows;
  const double reading = weight.rows * (weight.row_bytes() + scale_bytes) / bytes_a_microsecond;

  const decode::Split split = decode::Split::of(weight);
  const int decode_stages = weight.rows / decode::tile_rows / split.side_by_side * split.rounds;
  const double decode_stage = stage.decode + side_microseconds * (split.side_by_side - 1);

  const double job = stage.prefill * ceil_div(weight.columns, weight.format == Format::dense ? 64 : 128);
  const int row_tiles = ceil_div(weight.rows, prefill::tile_rows);
  const double prefill_reading = weight.row_bytes() % 256 == 0 ? reading : odd_rows_factor * reading;
  return {{std::max(reading, decode_stages * decode_stage),
           std::max(prefill_reading, job * row_tiles) + tile_microseconds * row_tiles},
          job};
}

/// How many of decode's tiles an expert's slots make on average, and how often it has any.
struct Load {
  double tiles = 0;
  double touched = 0;
};

Load load_of(const MoeProblem& problem) {
  const int tokens = problem.tokens;
  const double chance = std::min(1.0 * problem.top_k / problem.experts->map.global_count, 0.999);
  // Past this, the mean alone says enough.
  const int most = std::min(tokens, 6 * decode::tile_shape.width);
  const double odds = chance / (1 - chance);
  double term = std::pow(1 - chance, tokens);
  double beyond = 1 - term;
  Load load{0, beyond};
  for (int slots = 0; slots < most; ++slots) {
    if (slots % decode::tile_shape.width == 0) load.tiles += beyond;
    term *= odds * (tokens - slots) / (slots + 1);
    beyond -= term;
  }
  load.tiles = std::max(load.tiles, tokens * chance / decode::tile_shape.width);
  return load;
}

}  // namespace

Microseconds predict(const MoeProblem& problem, const DeviceFacts& device) {
  const ExpertsData& experts = *problem.experts;
  const Microseconds stage = stage_time(problem);
  const WeightTime gate_up = time_of(experts.gate_up, stage);
  const WeightTime down = time_of(experts.down, stage);
  const Load load = load_of(problem);
  const double experts_an_sm = 1.0 * experts.count / device.multiprocessors;
  // Blocks end up to a job apart, and no call is shorter than one job of each product.
  const double prefill_work =
      load.touched * experts_an_sm * (gate_up.whole.prefill + down.whole.prefill) + down.job / 2;
  return {fixed.decode +
              slowest_block_factor * load.tiles * experts_an_sm * (gate_up.whole.decode + down.whole.decode),
          fixed.prefill + std::max(prefill_work, gate_up.job + down.job)};
}

}  // namespace turnout::gpu::sm90
