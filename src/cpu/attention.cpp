// Attention, the indexer and cache writes, by the float64 reference.
#include <algorithm>
#include <vector>

#include "cpu/operations.h"
#include "reference/reference.h"

namespace turnout::cpu {
namespace {

template <class Reference>
void round_into(const AttentionRows& out, DType dtype, int tokens, int heads, int dim, Reference reference) {
  std::vector<double> values(int64_t{tokens} * heads * dim);
  std::vector<double> lse(int64_t{tokens} * heads);
  reference({values.data(), lse.data()});
  for (int row = 0; row < tokens * heads; ++row) {
    auto* codes = reinterpret_cast<uint16_t*>(out.values.row(row / heads, row % heads));
    for (int i = 0; i < dim; ++i) codes[i] = half_code(values[int64_t{row} * dim + i], dtype);
    if (out.lse != nullptr) out.lse_of(row / heads, row % heads) = lse[row];
  }
}

}  // namespace

void lay_out(const AttentionProblem& /*problem*/, WorkspaceLayout& /*layout*/) {}
void lay_out(const IndexerProblem& /*problem*/, WorkspaceLayout& /*layout*/) {}
std::string describe(const AttentionProblem& /*problem*/) { return "the float64 reference"; }
std::string describe(const IndexerProblem& /*problem*/) { return "the float64 reference"; }

void run(const AttentionCall& call, const InstructionSet& /*instructions*/) {
  const AttentionProblem& problem = call.problem;
  round_into(call.out, problem.dtype, problem.tokens, problem.heads, problem.value_dim,
             [&](const reference::AttentionResult& out) { reference::attention(call, out); });
}

void run(const MergeCall& call, const InstructionSet& /*instructions*/) {
  round_into(call.out, call.dtype, call.tokens, call.heads, call.value_dim,
             [&](const reference::AttentionResult& out) { reference::merge(call, out); });
}

void run(const IndexerCall& call, const InstructionSet& /*instructions*/) {
  if (call.problem.top_k > 0) return reference::index_top_k(call);
  const int64_t columns = call.scores.columns;
  std::vector<double> scores(call.problem.tokens * columns);
  reference::index_scores(call, scores.data(), columns);
  for (int token = 0; token < call.problem.tokens; ++token) {
    std::copy_n(scores.begin() + token * columns, columns, call.scores.row(token));
  }
}

void run(const CacheWrite& call, const InstructionSet& /*instructions*/) { reference::write_cache(call); }

}  // namespace turnout::cpu
