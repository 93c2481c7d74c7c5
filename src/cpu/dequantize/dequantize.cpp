#include "base/calls/dequantize.h"

#include "cpu/simd/instruction_set.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {

void dequantize(const DequantizeCall& call) {
  const WeightData& weight = call.weight;
  const InstructionSet& instructions = best_instruction_set();
  const int64_t row_bytes = int64_t{weight.columns} * size_of(call.dtype);
  parallel_rows(weight.experts * weight.rows, weight.columns, [&](int index) {
    instructions.dequantize_row(weight, index / weight.rows, index % weight.rows, call.dtype,
                                call.out + index * row_bytes);
  });
}

}  // namespace turnout::cpu
