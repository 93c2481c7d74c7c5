// The permuted or quantised copy of x that a kernel reads when it cannot take x as it is.
#pragma once

#include <optional>
#include <span>

#include "gpu/moe/sort/plan.h"

namespace turnout::gpu::sm90 {

/// Packed weights decode cheaply only in a permuted order within each 32 columns, or to 8 bits within each
/// 128. A dot product does not mind, if the inputs are stored in the same order.
enum class InputOrder : uint8_t { natural, nibbles_to_16_bits, bytes_to_16_bits, nibbles_to_8_bits };

TURNOUT_HOST_DEVICE constexpr InputOrder input_order(int weight_bits, bool fp8_inputs) {
  if (weight_bits == 4) return fp8_inputs ? InputOrder::nibbles_to_8_bits : InputOrder::nibbles_to_16_bits;
  return weight_bits == 8 && !fp8_inputs ? InputOrder::bytes_to_16_bits : InputOrder::natural;
}

/// Where `column` of an input goes.
TURNOUT_HOST_DEVICE constexpr int stored_column(int column, InputOrder order) {
  switch (order) {
    case InputOrder::nibbles_to_16_bits:
      return column / 32 * 32 + column % 4 * 8 + column % 32 / 8 * 2 + column % 8 / 4;
    case InputOrder::bytes_to_16_bits:
      return column / 16 * 16 + column % 4 / 2 * 8 + column % 16 / 4 * 2 + column % 2;
    case InputOrder::nibbles_to_8_bits:
      return column / 128 * 128 + column % 32 / 4 * 16 + column % 128 / 32 * 4 + column % 4;
    default:
      return column;
  }
}

/// How a kernel wants its inputs stored.
struct InputForm {
  InputOrder order;
  /// FP8 inputs take 1, or 2 as `WidenedFp8`.
  int value_bytes;

  /// A row that ends within the columns that are permuted together is filled up with zeros.
  [[nodiscard]] constexpr int row_bytes(int columns) const {
    return value_bytes *
           (order == InputOrder::nibbles_to_8_bits ? round_up(columns, fp8_input_group) : columns);
  }
};

/// With a static FP8 scale for each expert, a token's slots quantise it differently, so each has its own row.
inline bool quantizes_by_slot(const ExpertsData& experts) {
  return experts.gate_up_input_scale.row_stride != 0;
}

/// How many slots share a row of gate_up's input.
inline int slots_per_row(const MoeProblem& problem) {
  return quantizes_by_slot(*problem.experts) ? 1 : problem.top_k;
}

inline void lay_out_inputs(const MoeProblem& problem, InputForm form, WorkspaceLayout& layout) {
  const ExpertsData& experts = *problem.experts;
  const int64_t rows = problem.slots() / slots_per_row(problem);
  layout.add<uint8_t>(Region::inputs, rows * form.row_bytes(experts.hidden));
  if (experts.fp8_inputs())
    layout.add<float>(Region::input_scales, rows * ceil_div(experts.hidden, fp8_input_group));
}

/// Launches the sort. Its extra blocks copy x in `form`, if there is one, and fill `polled`, whose ends are
/// 16-byte aligned, with decode's sentinel.
void launch_sort_and_copy(const MoeCall& call, TileShape shape, std::optional<InputForm> form,
                          std::span<uint8_t> polled = {});

}  // namespace turnout::gpu::sm90
