#pragma once

#include "common/moe_call.h"
#include "cpu/instruction_set.h"

namespace turnout::cpu {

/// Runs a call whose workspace `lay_out_pass` laid out.
void run_moe(const MoeCall& call, const InstructionSet& instructions);

}  // namespace turnout::cpu
