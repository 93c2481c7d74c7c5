// silu(gate) * up, in tiles on the stack.
#include <array>

#include "base/calls/linear.h"
#include "cpu/simd/instruction_set.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {

void silu_mul(const SiluMulCall& call) {
  constexpr int tile_columns = 512;
  const InstructionSet& instructions = best_instruction_set();
  const TileOps& ops = instructions.tile_ops;
  parallel_rows(call.tokens, call.columns, [&](int token) {
    alignas(cache_line) std::array<float, tile_columns> gate;
    alignas(cache_line) std::array<float, tile_columns> up;
    const auto* row = reinterpret_cast<const uint8_t*>(call.gate_up.row(token));
    for (int first = 0; first < call.columns; first += tile_columns) {
      const RowFormat format{call.dtype, std::min(tile_columns, call.columns - first)};
      ops.to_float({&row, 1, int64_t{2} * first}, format, gate.data());
      ops.to_float({&row, 1, int64_t{2} * (call.columns + first)}, format, up.data());
      instructions.activate({}, gate.data(), up.data(), format.dim);
      ops.from_float(up.data(), format, reinterpret_cast<uint8_t*>(call.out.row(token) + first));
    }
  });
}

}  // namespace turnout::cpu
