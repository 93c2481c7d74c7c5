// `merge_attention`: combines two results of attention by their log-sum-exps.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/calls/attention.h"
#include "cpu/simd/instruction_set.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

void merge_row(const TileOps& ops, const MergeCall& call, int token, int head) {
  const float first = call.first.lse_of(token, head);
  const float second = call.second.lse_of(token, head);
  const float largest = std::max(first, second);
  const bool empty = first == -INFINITY && second == -INFINITY;
  const float total = empty ? 0 : std::exp(first - largest) + std::exp(second - largest);
  const RowFormat format{call.dtype, call.value_dim};
  const int padded = round_up(call.value_dim, block_columns);
  alignas(cache_line) std::array<float, max_value_dim> acc;
  alignas(cache_line) std::array<float, max_value_dim> values;
  std::fill_n(acc.begin(), padded, 0.0F);
  for (const AttentionRows* part : {&call.first, &call.second}) {
    if (part->lse_of(token, head) == -INFINITY) continue;
    const float scale = std::exp(part->lse_of(token, head) - largest) / total;
    const uint8_t* codes = part->values.row(token, head);
    ops.to_float({&codes, 1}, format, values.data());
    for (int i = 0; i < padded; ++i) acc[i] += scale * values[i];
  }
  ops.from_float(acc.data(), format, call.out.values.row(token, head));
  if (call.out.lse != nullptr) call.out.lse_of(token, head) = largest + std::log(total);
}

}  // namespace

void merge(const MergeCall& call) {
  const TileOps& ops = best_instruction_set().tile_ops;
  parallel_rows(call.tokens * call.heads, call.value_dim,
                [&](int row) { merge_row(ops, call, row / call.heads, row % call.heads); });
}

}  // namespace turnout::cpu
