// The row of the attention table that refuses nothing.
#include "gpu/attention/portable/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::portable {

void add_attention_rows(KernelTables& tables) {
  const auto describe = [](const AttentionProblem& /*problem*/,
                           const DeviceFacts& /*device*/) -> std::string {
    return "both products by warp-wide tensor core tiles, cut on the device into equal shares; merge the "
           "tiles "
           "that were cut";
  };
  tables.attention.push_back(
      {"portable", never, never, lay_out_attention, describe, TURNOUT_RUN(run_attention)});
}

}  // namespace turnout::gpu::portable
