#include "cpu/moe/passes.h"

#include <algorithm>

#include "cpu/operations.h"

namespace turnout::cpu {
namespace {

/// Each pass decodes the weights again, so it should fill a group for each expert, within these bounds.
constexpr int64_t min_pass_slots = 1024;
constexpr int64_t max_pass_bytes = int64_t{256} << 20;

int row_floats(int channels) { return std::max(stride_of(channels), int8_chunk_floats); }

int tokens_per_pass(const MoeProblem& problem, int64_t token_floats) {
  const int64_t slots =
      std::max(min_pass_slots, int64_t{problem.experts->map.global_count} * max_group_slots);
  const int64_t fitting = max_pass_bytes / int64_t{sizeof(float)} / token_floats;
  return static_cast<int>(std::min({int64_t{problem.tokens}, slots / problem.top_k, fitting}));
}

}  // namespace

PassShape::PassShape(const MoeProblem& problem)
    : inputs_per_token(problem.experts->gate_up_input_scale.row_stride != 0 ? problem.top_k : 1),
      hidden_stride(row_floats(problem.experts->hidden)),
      intermediate_stride(row_floats(problem.experts->intermediate)),
      tokens(tokens_per_pass(problem, inputs_per_token * hidden_stride +
                                          problem.top_k * (intermediate_stride + hidden_stride))) {}

void lay_out(const MoeProblem& problem, WorkspaceLayout& layout) {
  const PassShape shape(problem);
  const int64_t slots = int64_t{shape.tokens} * problem.top_k;
  layout.add<int32_t>(Region::order, slots);
  layout.add<Group>(Region::tiles, problem.experts->count + slots / max_group_slots);
  layout.add<float>(Region::inputs,
                    shape.hidden_stride * shape.tokens * shape.inputs_per_token + line_floats);
  layout.add<float>(Region::intermediate, shape.intermediate_stride * slots + line_floats);
  layout.add<float>(Region::slot_outputs, shape.hidden_stride * slots + line_floats);
}

PassBuffers::PassBuffers(const MoeCall& call)
    : order(call.region<int32_t>(Region::order)),
      groups(call.region<Group>(Region::tiles)),
      inputs(on_cache_line(call.region<float>(Region::inputs))),
      intermediate(on_cache_line(call.region<float>(Region::intermediate))),
      slot_outputs(on_cache_line(call.region<float>(Region::slot_outputs))) {}

}  // namespace turnout::cpu
