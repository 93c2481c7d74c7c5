// The CPU back end's operations, each written once for all instruction sets.
#pragma once

#include <string>

#include "base/calls/attention.h"
#include "base/calls/cache.h"
#include "base/calls/moe.h"
#include "cpu/simd/instruction_set.h"

namespace turnout::cpu {

void lay_out(const MoeProblem& problem, WorkspaceLayout& layout);
void lay_out(const AttentionProblem& problem, WorkspaceLayout& layout);
void lay_out(const IndexerProblem& problem, WorkspaceLayout& layout);

std::string describe(const MoeProblem& problem);
std::string describe(const AttentionProblem& problem);
std::string describe(const IndexerProblem& problem);

void run(const MoeCall& call, const InstructionSet& instructions);
void run(const AttentionCall& call, const InstructionSet& instructions);
void run(const IndexerCall& call, const InstructionSet& instructions);
void run(const CacheWrite& call, const InstructionSet& instructions);
void run(const MergeCall& call, const InstructionSet& instructions);

}  // namespace turnout::cpu
