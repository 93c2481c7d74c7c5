// The host side of the decode kernel: its sizes, and how it splits a GEMM among warps.
#pragma once

#include <tuple>

#include "gpu/moe/sm90/inputs.h"
#include "gpu/runtime/aligned_count.h"

namespace turnout::gpu::sm90::decode {

inline constexpr int consumer_warps = 12;
/// In each stage, a consumer multiplies one slice, `slice_bytes` of each of `tile_rows` rows, by a slot tile.
inline constexpr int tile_rows = 16;
inline constexpr int slice_bytes = 128;
inline constexpr TileShape tile_shape{8, 8};

/// `splits` warps share the columns of one row tile, and each takes `k_iters` slices of it. Where rows are
/// short, that leaves warps over, so a stage holds a row group of `group_tiles` row tiles.
struct SplitK {
  int splits;
  int k_iters;
  int group_tiles;

  /// Whether a stage leaves a consumer idle on each of the SM's four sub-partitions.
  [[nodiscard]] bool is_small() const { return splits * group_tiles <= consumer_warps - 4; }

  static SplitK of(const WeightData& weight) {
    const int slices = ceil_div(weight.row_bytes(), slice_bytes);
    const int k_iters = ceil_div(slices, consumer_warps);
    const int splits = ceil_div(slices, k_iters);
    int group_tiles = consumer_warps / splits;
    while (weight.rows / tile_rows % group_tiles != 0) --group_tiles;
    return {splits, k_iters, group_tiles};
  }
};

/// Whether lane t of a quad decodes all of a K tile's block t, and not a quarter of each. That takes fewer
/// instructions for each stage. On an H100 it gains gpt-oss 2% at 32 tokens and loses as much
/// at one, and loses more where down's rows are short.
inline bool lanes_own_blocks(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  if (experts.down.format != Format::mxfp4) return false;
  return experts.fp8_inputs() ||
         (problem.dtype == DType::bf16 && problem.tokens > 1 && SplitK::of(experts.down).group_tiles == 1);
}

/// The bytes between rows in a stage that is copied as one box, with no swizzle. An odd multiple of 64 keeps
/// neighbouring rows in different banks, and costs nothing if all that it adds lies past a row's end.
inline int plain_pitch(const WeightData& weight) {
  const SplitK split_k = SplitK::of(weight);
  const int odd = static_cast<int>(round_up(weight.row_bytes() + 64, 128)) - 64;
  const bool fits = split_k.k_iters == 1 && odd * split_k.group_tiles <= consumer_warps * slice_bytes;
  return fits ? odd : split_k.splits * slice_bytes;
}

/// The bytes of half a row group's MXFP4 scales, if bulk copies can bring their whole rows to a stage, or 0.
inline int scale_run_bytes(const WeightData& weight) {
  constexpr int room = consumer_warps * tile_rows * 16;
  const int row_bytes = weight.columns / weight.block_columns;
  const int bytes = SplitK::of(weight).group_tiles * tile_rows / 2 * row_bytes;
  return weight.scales.row_stride == row_bytes && bytes % 16 == 0 && 2 * bytes <= room ? bytes : 0;
}

/// More loads in flight would only lengthen the queues that all other loads wait in. On an H100, gpt-oss
/// takes 26.6 us a token with two stages and 27.4 with three; qwen3-30b 32.0 and 31.1.
inline int stages_in_flight(const WeightData& weight) {
  return traits_of(weight.format).bits == 4 && !SplitK::of(weight).is_small() ? 2 : 3;
}

/// An expert with several slot tiles runs this many row groups against all of them before the next, so that
/// L2 serves all but the first. Fewer would reload the inputs too often, and more would outlast L2.
inline int l2_reuse_groups(const WeightData& weight) {
  constexpr int64_t reused_bytes = int64_t{512} * 1024;
  return static_cast<int>(
      ceil_div(reused_bytes, weight.row_bytes() * tile_rows * SplitK::of(weight).group_tiles));
}

/// The consumers permute 16-bit inputs as they load them, so only FP8 inputs need a copy.
inline std::optional<InputForm> input_form(const ExpertsData& experts) {
  if (!experts.fp8_inputs()) return std::nullopt;
  return InputForm{InputOrder::natural, experts.down.format == Format::mxfp4 ? 2 : 1};
}

/// In 16-bit elements. Under FP8 inputs the intermediate is fp32, and down quantises it.
inline int64_t intermediate_stride(const ExpertsData& experts) {
  return int64_t{experts.intermediate} * (experts.fp8_inputs() ? 2 : 1);
}

/// `Region::intermediate` starts with `Params::range_owners`, so that one fill sets both to the sentinel.
inline int64_t owners_bytes(const DeviceFacts& device) { return round_up(4 * device.multiprocessors, 256); }

/// A shared expert's intermediate follows the slots', as its output does.
inline int64_t intermediate_bytes(const MoeProblem& problem, const DeviceFacts& device) {
  return owners_bytes(device) + 2 * intermediate_stride(*problem.experts) * problem.slots() +
         (problem.shared != nullptr ? 2 * intermediate_stride(*problem.shared) : 0);
}

/// A block that changes expert waits for new inputs, so a single token's experts get whole blocks.
inline int block_count(const MoeProblem& problem, const DeviceFacts& device) {
  return problem.tokens == 1 ? aligned_count(problem.top_k, device.multiprocessors) : device.multiprocessors;
}

/// Fusing the combine saves a launch, 1 to 2 us. The sort must then fill the slot outputs, which follow the
/// intermediate, with the sentinel too, and past 1 MiB that takes longer than the launch.
inline bool fuses_combine(const MoeProblem& problem) {
  return int64_t{2} * problem.slots() * problem.experts->hidden <= 1 << 20;
}

/// A cluster of this many blocks does a single token's norm and router's product, each for 16 experts. A
/// thread has eight channels.
inline constexpr int router_blocks = 8;
inline constexpr int max_router_threads = 384;

/// It has the routed experts' decoder and activation, and a lane of the combine. fp16's range check would
/// recompute a token without it.
inline bool fuses_shared_expert(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  const ExpertsData& shared = *problem.shared;
  const auto terms = [](const ActivationData& each) { return std::tuple(each.kind, each.limit, each.alpha); };
  return problem.dtype == DType::bf16 && shared.count == 1 && shared.map.table == nullptr &&
         shared.down.format == Format::dense && experts.down.format == Format::dense &&
         terms(shared.activation) == terms(experts.activation) && !problem.gate_input &&
         problem.top_k < max_top_k;
}

inline bool fuses_router(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  return problem.tokens == 1 && !experts.fp8_inputs() && experts.map.global_count <= 16 * router_blocks &&
         experts.hidden <= 8 * max_router_threads &&
         (problem.shared == nullptr || fuses_shared_expert(problem));
}

/// In place of the sort, for a call with a `router_product`. It fills `polled` with the sentinel too.
void launch_router(const MoeCall& call, std::span<uint8_t> polled);

void run(const MoeCall& call);

}  // namespace turnout::gpu::sm90::decode
