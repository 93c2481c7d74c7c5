// Hopper's row of the indexer's table.
#include "gpu/indexer/sm90/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::sm90 {
namespace {

const char* hopper_refuses(const IndexerProblem& problem, const DeviceFacts& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (problem.key_dtype == DType::e4m3fnuz) return "it does not read e4m3fnuz";
  if (problem.heads != 32 && problem.heads != 64) return "it takes 32 or 64 heads";
  return problem.dim > indexer::dim ? "its largest head size is 128" : nullptr;
}

std::string describe_hopper(const IndexerProblem& problem, const DeviceFacts& /*device*/) {
  return "score the keys by wgmma" + top_k_text(problem);
}

}  // namespace

void add_indexer_rows(KernelTables& tables) {
  tables.indexer.push_back({"hopper", hopper_refuses, never, lay_out_indexer, describe_hopper,
                            TURNOUT_RUN(run_indexer<indexer::launch_scores>)});
}

}  // namespace turnout::gpu::sm90
