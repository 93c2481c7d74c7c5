// The row of the attention table that refuses nothing.
#include "gpu/attention/portable/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::portable {

void add_attention_rows(KernelTables& tables) {
  const auto describe = [](const AttentionProblem& problem, const DeviceFacts& device) {
    const auto schedule =
        StreamKSchedule::of(problem, {}, flash_shape(problem).tile(), flash_blocks(problem, device));
    return std::string("QK and PV GEMMs by warp-level MMA, scheduled on the device by stream-K") +
           schedule.merge_text();
  };
  const auto lay_out = [](const AttentionProblem& problem, const DeviceFacts& device,
                          WorkspaceLayout& layout) {
    const FlashShape shape = flash_shape(problem);
    lay_out_attention(problem, flash_blocks(problem, device), Partials::rows_of(problem, shape.tile()),
                      shape.segment_floats(), layout);
  };
  tables.attention.push_back({"portable", never, never, lay_out, describe, TURNOUT_RUN(run_attention)});
}

}  // namespace turnout::gpu::portable
