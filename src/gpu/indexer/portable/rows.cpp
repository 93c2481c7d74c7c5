// The row of the indexer's table that refuses nothing.
#include "gpu/indexer/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::portable {

void add_indexer_rows(KernelTables& tables) {
  const auto describe = [](const IndexerProblem& problem, const DeviceFacts& /*device*/) {
    return "score the keys by warp-level MMA" + top_k_text(problem);
  };
  tables.indexer.push_back(
      {"portable", never, never, lay_out_indexer, describe, TURNOUT_RUN(run_indexer<launch_scores>)});
}

}  // namespace turnout::gpu::portable
