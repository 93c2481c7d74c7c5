// RMSNorm. The kernel is in simd/norm-inl.h.
#include "cpu/simd/instruction_set.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {

void rms_norm(const NormCall& call) {
  const InstructionSet& instructions = best_instruction_set();
  parallel_rows(call.tokens, call.columns, [&](int token) { instructions.rms_norm(call, token); });
}

}  // namespace turnout::cpu
