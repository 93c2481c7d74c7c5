// The host side of the portable MoE kernel, which runs every problem, and its index arithmetic.
#pragma once

#include <string>

#include "gpu/moe/sort/plan.h"

namespace turnout::gpu::portable {

inline constexpr int block_values = 32;

/// Where a tile's 16-byte vectors lie in shared memory. Fp32x8 rows' vectors are read at once, `unit`
/// neighbours of each, so rows shuffle their units to use different banks. No vector leaves its line of 128
/// bytes: with each one copied to a line of its own, an H100 took 575 us over qwen3-30b at T = 32, against
/// 390.
TURNOUT_HOST_DEVICE constexpr unsigned swizzled(unsigned row, unsigned vector, unsigned row_vectors,
                                                unsigned unit) {
  const unsigned line_vectors = row_vectors < 8 ? row_vectors : 8;
  return row * row_vectors + (vector ^ row / (8 / line_vectors) % (line_vectors / unit) * unit);
}

/// A job of the tensor-core kernel is `rows` rows of a weight by up to `slots` slots. Its columns pass
/// through shared memory in stages, and are multiplied in blocks of 32. `bits` are those of one weight.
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
  [[nodiscard]] constexpr int stage_columns(int bits) const {
    return (slots > 8 && bits < 16 ? 512 : 1024) / bits;
  }

  /// Weights, inputs, and FP8 inputs' scales.
  [[nodiscard]] constexpr int stage_bytes(int bits) const {
    const int columns = stage_columns(bits);
    return round_up(
        columns * (rows() * bits / 8 + 2 * slots) + ceil_div(columns, fp8_input_group) * slots * 4, 128);
  }

  /// Before the stages: where each slot's input lies.
  [[nodiscard]] constexpr int header_bytes() const { return round_up(8 * slots, 128); }

  /// AMD's cards keep the next stage in registers.
  [[nodiscard]] int stages(int bits, const DeviceFacts& device) const {
    return device.is_amd
               ? 1
               : std::clamp((device.shared_bytes / resident - header_bytes()) / stage_bytes(bits), 2, 4);
  }

  [[nodiscard]] int shared_bytes(int bits, const DeviceFacts& device) const {
    return header_bytes() + stages(bits, device) * stage_bytes(bits);
  }
};

/// On an H100, gpt-oss-120b at T = 8 takes 176 us so; 190 with four blocks resident, and 182 with 32 rows a
/// wave.
inline constexpr JobShape narrow_tile{4, 16, 8, 8, 5};
inline constexpr JobShape wide_tile{8, 32, 128, 32, 1};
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

inline int weight_bits(Format format) {
  return format == Format::dense ? 16 : (format == Format::fp8 ? 8 : 4);
}

/// Why both products are done one weight at a time, or null if they are done on the tensor cores.
const char* why_scalar(const MoeProblem& problem);
bool is_narrow(const MoeProblem& problem);

inline JobShape job_shape(const MoeProblem& problem) { return is_narrow(problem) ? narrow_tile : wide_tile; }

/// With a static FP8 scale for each expert, a token's slots round it differently.
inline bool rounds_by_slot(const ExpertsData& experts) { return experts.gate_up_input_scale.row_stride != 0; }

/// The most that a block of either product takes.
int moe_shared_bytes(const MoeProblem& problem, const DeviceFacts& device);

void lay_out_moe(const MoeProblem& problem, const DeviceFacts& device, WorkspaceLayout& layout);
void run_moe(const MoeCall& call);

enum class Gemm : uint8_t { gate_up, down };

/// Each reads the sort's result. Under FP8 inputs the intermediate is fp32, and so it always is for
/// `launch_scalar_product`.
void launch_product(const MoeCall& call, Gemm which);
void launch_scalar_product(const MoeCall& call, Gemm which);

/// Rounds a product's inputs to e4m3, and leaves the codes in x's dtype in `Region::inputs`: by token for
/// gate_up unless it `rounds_by_slot`, else by position. Their scales go to `rounded_scales`.
void launch_rounding(const MoeCall& call, Gemm which);

inline float* rounded_scales(const MoeCall& call, Gemm which) {
  return call.region<float>(which == Gemm::gate_up ? Region::input_scales : Region::intermediate_scales);
}

}  // namespace turnout::gpu::portable
