// The merge of two results of attention.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/operations.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

void merge_row(const TileSteps& steps, const MergeCall& call, int token, int head) {
  const float first = call.first.lse_of(token, head);
  const float second = call.second.lse_of(token, head);
  const float largest = std::max(first, second);
  const bool empty = first == -INFINITY && second == -INFINITY;
  const float total = empty ? 0 : std::exp(first - largest) + std::exp(second - largest);
  const RowFormat format{call.dtype, call.value_dim};
  const int padded = round_up(call.value_dim, block_columns);
  alignas(cache_line) std::array<float, max_value_dim> sums;
  alignas(cache_line) std::array<float, max_value_dim> values;
  std::fill_n(sums.begin(), padded, 0.0F);
  for (const AttentionRows* part : {&call.first, &call.second}) {
    if (part->lse_of(token, head) == -INFINITY) continue;
    const float weight = std::exp(part->lse_of(token, head) - largest) / total;
    const uint8_t* codes = part->values.row(token, head);
    steps.widen({&codes, 1}, format, values.data());
    for (int i = 0; i < padded; ++i) sums[i] += weight * values[i];
  }
  steps.narrow(sums.data(), format, call.out.values.row(token, head));
  if (call.out.lse != nullptr) call.out.lse_of(token, head) = largest + std::log(total);
}

}  // namespace

void run(const MergeCall& call, const InstructionSet& instructions) {
  share_rows(call.tokens * call.heads, call.value_dim,
             [&](int row) { merge_row(instructions.tiles, call, row / call.heads, row % call.heads); });
}

}  // namespace turnout::cpu
