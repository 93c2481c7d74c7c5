// A roofline: each GEMM takes the longer of the time to read its weights and the time to issue its stages'
// instructions. The figures are an H100's. Only which prediction is shorter matters, and faster memory
// hardly changes that.
#include "gpu/moe/sm90/cost.h"

#include <cmath>

#include "gpu/moe/sm90/decode/plan.h"
#include "gpu/moe/sm90/prefill/plan.h"

namespace turnout::gpu::sm90 {
namespace {

/// One SM's part of 3080 GB/s.
constexpr double bytes_per_microsecond = 23'300;
/// From the launch to the first bytes, and from the last to the end of the combine.
constexpr Microseconds fixed{7, 10};
/// What decode gains in a model's layer, though not in a chain of MoE calls, where it combines in its own
/// launch. It takes a layer of DeepSeek-V2-Lite at 32 tokens from 424 us to 419.
constexpr double fused_combine_microseconds = 3.5;
/// Prefill reads the ends of rows that are no multiple of 256 bytes twice.
constexpr double odd_rows_factor = 1.1;
/// Decode's blocks get equal ranges, so it waits for the slowest.
constexpr double slowest_block_factor = 1.025;
/// What each further row tile in a stage adds to decode's epilogue.
constexpr double extra_tile_microseconds = 0.04;
/// What is left of an MXFP4 stage's time if a third of decode's consumers idle.
constexpr double small_stage_factor = 0.8;
/// What each of prefill's tiles costs beside its stages.
constexpr double tile_microseconds = 0.15;

/// One pipeline stage, with its operands already loaded and up to 16 slots.
Microseconds stage_time(const MoeProblem& problem) {
  const bool fp8_inputs = problem.experts->fp8_inputs();
  switch (problem.experts->down.format) {
    case Format::dense:
      return {0.4, 0.3};
    case Format::fp8:
      return fp8_inputs ? Microseconds{0.6, 0.4} : Microseconds{0.6, 0.6};
    case Format::int4:
    case Format::int4_zeros:
      return {1.0, 1.1};
    case Format::nvfp4:
      return {0.95, 0.87};
    case Format::mxfp4:
      if (fp8_inputs) return {0.85, 0.78};
      return problem.dtype == DType::bf16 ? Microseconds{0.8, 0.79} : Microseconds{1.05, 0.8};
  }
  return {};
}

/// One SM's time for one expert's whole weight, and for one of prefill's row tiles.
struct WeightTime {
  Microseconds whole;
  double tile;
};

WeightTime time_of(const WeightData& weight, Microseconds stage) {
  const FormatTraits traits = traits_of(weight.format);
  const double scale_bytes = traits.has_scales ? 1.0 * size_of(weight.scales.dtype) * weight.columns /
                                                     weight.block_columns / weight.block_rows
                                               : 0;
  const double reading = weight.rows * (weight.row_bytes() + scale_bytes) / bytes_per_microsecond;

  const decode::SplitK split_k = decode::SplitK::of(weight);
  const int decode_stages = weight.rows / decode::tile_rows / split_k.group_tiles * split_k.k_iters;
  const bool is_short = weight.format == Format::mxfp4 && split_k.is_small();
  const double decode_stage = stage.decode * (is_short ? small_stage_factor : 1) +
                              extra_tile_microseconds * (split_k.group_tiles - 1);

  const double tile = stage.prefill * ceil_div(weight.columns, prefill::stage_columns(traits.bits));
  const int row_tiles = ceil_div(weight.rows, prefill::tile_rows);
  const double prefill_reading = weight.row_bytes() % 256 == 0 ? reading : odd_rows_factor * reading;
  return {{std::max(reading, decode_stages * decode_stage),
           std::max(prefill_reading, tile * row_tiles) + tile_microseconds * row_tiles},
          tile};
}

/// How many of decode's slot tiles an expert has on average, and the chance that it has any.
struct ExpertLoad {
  double tiles = 0;
  double active = 0;
};

/// An expert's count of slots is binomial.
ExpertLoad expert_load(const MoeProblem& problem) {
  const int tokens = problem.tokens;
  const double chance = std::min(1.0 * problem.top_k / problem.experts->map.global_count, 0.999);
  // Past this, the mean alone says enough.
  const int max_terms = std::min(tokens, 6 * decode::tile_shape.width);
  const double odds = chance / (1 - chance);
  double term = std::pow(1 - chance, tokens);
  double tail = 1 - term;
  ExpertLoad load{0, tail};
  for (int slots = 0; slots < max_terms; ++slots) {
    if (slots % decode::tile_shape.width == 0) load.tiles += tail;
    term *= odds * (tokens - slots) / (slots + 1);
    tail -= term;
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
  const ExpertLoad load = expert_load(problem);
  const double experts_per_sm = 1.0 * experts.count / device.multiprocessors;
  // Blocks end up to a tile apart, and no call is shorter than one tile of each GEMM.
  const double prefill_work =
      load.active * experts_per_sm * (gate_up.whole.prefill + down.whole.prefill) + down.tile / 2;
  return {fixed.decode - (decode::fuses_combine(problem) ? fused_combine_microseconds : 0) +
              slowest_block_factor * load.tiles * experts_per_sm * (gate_up.whole.decode + down.whole.decode),
          fixed.prefill + std::max(prefill_work, gate_up.tile + down.tile)};
}

}  // namespace turnout::gpu::sm90
