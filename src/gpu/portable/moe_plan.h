// The host side of the portable MoE kernel, which runs every problem, and its index arithmetic.
#pragma once

#include <string>

#include "gpu/portable/sort_plan.h"

namespace turnout::gpu::portable {

/// How a weight's values lie.
struct ValueOrder {
  int bits;
  /// Dense, with contiguous columns.
  bool transposed;
};

inline constexpr int block_values = 32;

/// A job of the tensor-core kernel is `rows` rows of a weight by up to `slots` slots. Its columns pass
/// through shared memory in stages, each laid out block by block of 32 columns.
struct JobShape {
  int waves;
  int wave_rows;
  int slots;
  /// Slots are multiplied this many at a time.
  int slot_step;
  /// The blocks that a multiprocessor should hold.
  int resident;

  [[nodiscard]] constexpr int rows() const { return waves * wave_rows; }
  [[nodiscard]] constexpr TileShape tile_shape() const { return {slots, slot_step}; }

  /// 128 bytes of each row, or 64 where two stages would not fit in 99 KB.
  [[nodiscard]] constexpr int stage_columns(ValueOrder order) const {
    const bool halved = resident == 1 && (order.bits < 16 || order.transposed);
    return (halved ? 512 : 1024) / order.bits;
  }

  /// The padding spreads each 128 bytes that are copied together over all banks.
  [[nodiscard]] constexpr int weight_block_bytes(ValueOrder order) const {
    if (order.transposed) return block_values * (2 * rows() + 16);
    return (rows() + 1024 / (stage_columns(order) * order.bits)) * 4 * order.bits;
  }
  [[nodiscard]] constexpr int input_block_bytes() const { return (slots + 1) * 2 * block_values; }

  [[nodiscard]] constexpr int stage_bytes(ValueOrder order) const {
    const int columns = stage_columns(order);
    return columns / block_values * (weight_block_bytes(order) + input_block_bytes()) +
           ceil_div(columns, fp8_input_group) * slots * 4;
  }

  /// AMD's cards keep the next stage in registers.
  [[nodiscard]] int stages(ValueOrder order, const DeviceFacts& device) const {
    return device.is_amd
               ? 1
               : std::clamp((device.shared_bytes / resident - 8 * slots) / stage_bytes(order), 2, 4);
  }

  /// A row number for each slot, then the stages.
  [[nodiscard]] int shared_bytes(ValueOrder order, const DeviceFacts& device) const {
    return 4 * slots + stages(order, device) * stage_bytes(order);
  }
};

inline constexpr JobShape narrow_job{4, 16, 8, 8, 4};
inline constexpr JobShape wide_job{8, 32, 128, 32, 1};
inline constexpr TileShape scalar_tile{16, 1};
inline constexpr int scalar_shared_bytes = 41 * 1024;

/// Which rows of a weight make up a product's rows. Separate gates and ups take turns, eight at a time.
struct RowOrder {
  int rows = 0;
  bool separated = false;

  [[nodiscard]] TURNOUT_HOST_DEVICE int weight_row(int row) const {
    return separated ? row / 16 * 8 + row % 8 + row / 8 % 2 * (rows / 2) : row;
  }
};

inline ValueOrder value_order(const WeightData& weight) {
  if (weight.format == Format::dense) return {16, weight.column_stride != 1};
  return {weight.format == Format::fp8 ? 8 : 4, false};
}

/// Why both products are done one weight at a time, or null if they are done on the tensor cores.
const char* why_scalar(const MoeProblem& problem);
bool is_narrow(const MoeProblem& problem);

/// With a static FP8 scale for each expert, a token's slots round it differently.
inline bool rounds_by_slot(const ExpertsData& experts) { return experts.gate_up_input_scale.row_stride != 0; }

/// The most that a block of either product takes.
int moe_shared_bytes(const MoeProblem& problem, const DeviceFacts& device);

void lay_out_moe(const MoeProblem& problem, const DeviceFacts& device, WorkspaceLayout& layout);
std::string describe_products(const MoeProblem& problem, const DeviceFacts& device);
void run_moe(const MoeCall& call);

enum class Product : uint8_t { gate_up, down };

/// Each reads the sort's result. Under FP8 inputs the intermediate is fp32, and so it always is for
/// `launch_scalar_product`.
void launch_product(const MoeCall& call, Product which);
void launch_scalar_product(const MoeCall& call, Product which);

/// Rounds a product's inputs to e4m3, and leaves the codes in x's dtype in `Region::inputs`: by token for
/// gate_up unless it `rounds_by_slot`, else by position. Their scales go to `rounded_scales`.
void launch_rounding(const MoeCall& call, Product which);

inline float* rounded_scales(const MoeCall& call, Product which) {
  return call.region<float>(which == Product::gate_up ? Region::input_scales : Region::intermediate_scales);
}

}  // namespace turnout::gpu::portable
