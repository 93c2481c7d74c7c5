// The host side of the portable MoE kernel, which runs every problem, and its index arithmetic.
#pragma once

#include <string>

#include "gpu/moe/sort/plan.h"

namespace turnout::gpu::portable {

/// Where a tile's 16-byte vectors lie in shared memory. Eight rows' vectors are read at once, `unit`
/// neighbours of each, so rows permute their units to avoid bank conflicts. No vector leaves its line of 128
/// bytes: with each one copied to a line of its own, qwen3-30b at T = 32 took 575 us on an H100, against 390.
TURNOUT_HOST_DEVICE constexpr unsigned swizzled(unsigned row, unsigned vector, unsigned row_vectors,
                                                unsigned unit) {
  const unsigned line_vectors = row_vectors < 8 ? row_vectors : 8;
  return row * row_vectors + (vector ^ row / (8 / line_vectors) % (line_vectors / unit) * unit);
}

/// A work tile of the tensor-core kernel is `rows` rows of a weight by up to `slots` slots. Its columns pass
/// through shared memory in stages. `bits` are those of one weight.
struct WorkTileShape {
  int waves;
  int wave_rows;
  int slots;
  /// Slots are multiplied this many at a time.
  int slot_step;
  /// The thread blocks that an SM should hold at once.
  int blocks_per_sm;

  [[nodiscard]] constexpr int rows() const { return waves * wave_rows; }
  [[nodiscard]] constexpr TileShape tile_shape() const { return {slots, slot_step}; }

  /// 128 bytes of each row, or 64 where two stages would not fit in 99 KiB.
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
               : std::clamp((device.shared_bytes / blocks_per_sm - header_bytes()) / stage_bytes(bits), 2, 4);
  }

  [[nodiscard]] int shared_bytes(int bits, const DeviceFacts& device) const {
    return header_bytes() + stages(bits, device) * stage_bytes(bits);
  }
};

/// On an H100, gpt-oss-120b at T = 8 takes 176 us with this; 190 with four blocks an SM, and 182 with 32 rows
/// a wave.
inline constexpr WorkTileShape narrow_tile{4, 16, 8, 8, 5};
inline constexpr WorkTileShape wide_tile{8, 32, 128, 32, 1};
inline constexpr TileShape scalar_tile{16, 1};
inline constexpr int scalar_shared_bytes = 41 * 1024;

/// Which rows of a weight make up a GEMM's rows. Separated gate and up rows alternate, eight at a time.
struct RowOrder {
  int rows = 0;
  bool separated = false;

  [[nodiscard]] TURNOUT_HOST_DEVICE int weight_row(int row) const {
    return separated ? row / 16 * 8 + row % 8 + row / 8 % 2 * (rows / 2) : row;
  }
};

/// Why both GEMMs take the scalar kernel, or null if they run on the tensor cores.
const char* why_scalar(const MoeProblem& problem);
bool is_narrow(const MoeProblem& problem);

inline WorkTileShape work_tile_shape(const MoeProblem& problem) {
  return is_narrow(problem) ? narrow_tile : wide_tile;
}

/// With a static FP8 scale for each expert, a token's slots quantise it differently.
inline bool quantizes_by_slot(const ExpertsData& experts) {
  return experts.gate_up_input_scale.row_stride != 0;
}

/// The most that a thread block of either GEMM takes.
int moe_shared_bytes(const MoeProblem& problem, const DeviceFacts& device);

void lay_out_moe(const MoeProblem& problem, const DeviceFacts& device, WorkspaceLayout& layout);
void run_moe(const MoeCall& call);

enum class GemmKind : uint8_t { gate_up, down };

/// Each reads the sort's result. The intermediate is fp32 under FP8 inputs, and always for the scalar kernel.
void launch_gemm(const MoeCall& call, GemmKind which);
void launch_scalar_gemm(const MoeCall& call, GemmKind which);

/// Quantises a GEMM's inputs to FP8, and leaves the codes in x's dtype in `Region::inputs`: by token for
/// gate_up unless it `quantizes_by_slot`, else by position. Their scales go to `quantized_scales`.
void launch_quantize(const MoeCall& call, GemmKind which);

inline float* quantized_scales(const MoeCall& call, GemmKind which) {
  return call.region<float>(which == GemmKind::gate_up ? Region::input_scales : Region::intermediate_scales);
}

}  // namespace turnout::gpu::portable
