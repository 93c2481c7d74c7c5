// The host side of the prefill kernel: its tile, and the index arithmetic that the tests check without a GPU.
#pragma once

#include "gpu/moe/sm90/formats.h"
#include "gpu/moe/sm90/inputs.h"

namespace turnout::gpu::sm90::prefill {

/// A row tile is two halves of 128 weight rows: gate rows and their up rows, or 256 consecutive rows.
inline constexpr int half_rows = 128;
inline constexpr int tile_rows = 2 * half_rows;
/// 144 slots, not 128, so that an expert with about 256 takes two tiles rather than three.
inline constexpr int max_width = 144;
/// Steps of 8 gain MXFP4 2% at 16 slots per expert, and lose 1 to 6% from 64.
inline constexpr int width_step = 16;

/// FP8 weights are promoted for up to this many slots at once. Only blockwise scales make wider tiles, in
/// chunks.
inline constexpr int promoted_width = 96;

/// Promotion needs a second set of accumulators, or for MXFP4 half of one, and NVFP4's scales more of a
/// stage. Both leave fewer slots.
constexpr int width_of(Format format, bool fp8_inputs) {
  if (decoder_facts(format).promoted) return fp8_inputs ? max_width : promoted_width;
  return fp8_inputs || decoder_facts(format).staged_scale_bytes > 4 ? 128 : max_width;
}

/// A tile of down with more slots leaves this many in an output stage, and stores the rest from registers
/// meanwhile. Narrower tiles are bound by memory, and lose up to 3% by giving up a stage.
inline constexpr int output_stage_slots = 96;

/// Up to this width, the inputs leave a stage room for a second K tile. That makes it a long stage.
inline constexpr int long_stage_width = 32;

/// For MXFP4 with bf16 inputs. On an H100, long stages gain 2 to 3% on rows of 2048 to 4096 columns. They
/// lose 15% on rows of 384, and 9% for a single token. On an H200, their kernel is up to 1% slower on
/// wider tiles.
inline bool prefers_long_stages(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  return std::min(experts.hidden, experts.intermediate) >= 2048 &&
         problem.slots() >= experts.map.global_count / 2 &&
         problem.slots() <= int64_t{long_stage_width} * experts.map.global_count;
}

TURNOUT_HOST_DEVICE constexpr int stage_columns(int weight_bits) { return weight_bits == 16 ? 64 : 128; }

/// Whether rows are whole K tiles, and one scale covers a K tile of all the rows of each half of a row tile.
inline bool has_blockwise_scales(const WeightData& weight, GateLayout layout) {
  const int half_step = layout == GateLayout::separated ? weight.rows / 2 : half_rows;
  return weight.columns % 128 == 0 &&
         (weight.block_columns % 128 == 0 || weight.block_columns >= weight.columns) &&
         layout != GateLayout::interleaved &&
         (weight.block_rows >= weight.rows ||
          (weight.block_rows % half_rows == 0 && half_step % half_rows == 0));
}

inline bool has_blockwise_scales(const ExpertsData& experts) {
  return has_blockwise_scales(experts.gate_up, experts.gate_layout) &&
         has_blockwise_scales(experts.down, GateLayout::none);
}

/// A slot-major tile has one or two slot blocks, each of which is a wgmma's M.
inline constexpr int block_slots = 64;
inline constexpr TileShape slot_major_shape{2 * block_slots, block_slots};
/// The most that a work tile may have, since its weights' scales lie in shared memory.
inline constexpr int max_slot_major_stages = 128;
/// On an H100, large batches gain 4 to 12% at this size. At 256, memory bounds them, and they lose up to 4%.
inline constexpr int min_slot_major_intermediate = 384;

/// Slot-major tiles take blockwise FP8 with FP8 inputs, and a gated swish with no biases.
inline bool is_slot_major(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  const Activation activation = experts.activation.kind;
  return experts.down.format == Format::fp8 && experts.fp8_inputs() && has_blockwise_scales(experts) &&
         experts.gate_layout == GateLayout::separated && !problem.gate_input &&
         (activation == Activation::silu || activation == Activation::swiglu_oai) &&
         experts.gate_up_bias.data == nullptr && experts.down_bias.data == nullptr &&
         std::max(experts.hidden, experts.intermediate) <= max_slot_major_stages * stage_columns(8) &&
         experts.intermediate >= min_slot_major_intermediate;
}

inline TileShape tile_shape(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  if (is_slot_major(problem)) return slot_major_shape;
  if (decoder_facts(experts.down.format).promoted && !has_blockwise_scales(experts))
    return {promoted_width, width_step};
  return {width_of(experts.down.format, experts.fp8_inputs()), width_step};
}

/// Of the intermediate, and of x if it is copied.
inline InputForm input_form(const ExpertsData& experts) {
  return {input_order(traits_of(experts.down.format).bits, experts.fp8_inputs()),
          experts.fp8_inputs() ? 1 : 2};
}

/// Two blocks can form a cluster, which takes slot tiles of twice the width and loads their weights once.
/// Only 16-bit weights are most of what a block loads.
TURNOUT_HOST_DEVICE constexpr bool can_cluster(int weight_bits) { return weight_bits == 16; }

inline int cluster_size(const MoeProblem& problem, const DeviceFacts& device) {
  const ExpertsData& experts = *problem.experts;
  // On an H200, clusters cost qwen3-30b 4% at 128 slots for each expert, and gain 8% at 192 and 2% at 512.
  const bool pays = problem.slots() / experts.map.global_count > max_width;
  return pays && can_cluster(traits_of(experts.down.format).bits) && device.multiprocessors % 2 == 0 ? 2 : 1;
}

/// wgmma reads inputs straight from shared memory, so packed weights need a permuted or quantised copy of x.
inline bool copies_inputs(const MoeProblem& problem) {
  return traits_of(problem.experts->down.format).bits < 16;
}

// Any row of a tile can feed any row of a wgmma. Rows are assigned so that a thread's results are neighbours
// in memory, and are stored with no trip through shared memory; and so that the eight rows of one ldmatrix
// differ modulo 8, and meet no bank conflict. That swizzles a thread's results, which the epilogue undoes.

/// What a quad's results' indices are XORed with. Under `nibbles_to_8_bits` a quad loads a whole row of 64
/// bytes, with no ldmatrix, so it is neighbouring quads' rows that must differ, modulo 2.
TURNOUT_HOST_DEVICE constexpr int gate_up_swizzle(int quad, InputOrder order) {
  return order == InputOrder::nibbles_to_8_bits ? quad % 2 : quad / 4;
}
TURNOUT_HOST_DEVICE constexpr int down_swizzle(int quad, InputOrder order) {
  return order == InputOrder::nibbles_to_8_bits ? quad / 2 ^ quad % 2 : quad / 2;
}

/// Of gate_up: the channel, within a half, of result `index` (0 or 1) of quad `quad` of consumer warp `warp`.
TURNOUT_HOST_DEVICE constexpr int gate_up_channel(int warp, int quad, int index, InputOrder order) {
  const int swizzled = index ^ gate_up_swizzle(quad, order);
  if (order == InputOrder::nibbles_to_8_bits) return quad / 2 * 32 + 4 * warp + quad % 2 * 2 + swizzled;
  return 16 * warp + (order == InputOrder::nibbles_to_16_bits ? quad / 4 * 8 + swizzled * 4 + quad % 4
                                                              : 2 * quad + swizzled);
}

/// Of down: the row, within a tile, of result `index` (0 to 3).
TURNOUT_HOST_DEVICE constexpr int down_row(int warp, int quad, int index, InputOrder order) {
  return 32 * warp + 4 * quad + (index ^ down_swizzle(quad, order));
}

/// Where a result of down lies in an output stage: in panels of 64 rows, under TMA's swizzle of 128 bytes.
TURNOUT_HOST_DEVICE constexpr int output_offset(int slot, int row) {
  return (row / 64 * output_stage_slots + slot) * 128 + (row % 64 * 2 ^ slot % 8 * 16);
}

/// The order of a row tile's K iterations. A row that is no multiple of 256 bytes ends in the 256 that L2
/// fetches for the next row's start. A walk from start to end would read those from memory twice.
class KOrder {
 public:
  TURNOUT_HOST_DEVICE KOrder(int k_iters, bool from_both_ends)
      : high_(k_iters), taken_(k_iters % 2), both_(from_both_ends) {}

  /// From both ends, it takes an aligned pair of iterations at each in turn, the second before the first. So
  /// the last comes first.
  TURNOUT_HOST_DEVICE int next() {
    if (!both_) return low_++;
    return (taken_++ & 2) == 0 ? --high_ : low_++ ^ 1;
  }

  /// The same order, for stages that hold such a pair. Returns the pair's number.
  TURNOUT_HOST_DEVICE int next_pair() {
    const int first = next();
    if (!both_ || first % 2 == 1) next();
    return first / 2;
  }

 private:
  int low_ = 0;
  int high_;
  int taken_;
  bool both_;
};

void run(const MoeCall& call);

}  // namespace turnout::gpu::sm90::prefill
