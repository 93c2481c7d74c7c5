#include "gpu/dequant/loadable.h"
#include "gpu/linear/portable/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::portable {
namespace {

const char* why_scalar(const LinearProblem& problem) {
  const WeightData& weight = *problem.weight;
  if (weight.columns == 0) return "the weight has no columns";
  if (weight.column_stride != 1) return "the weight's rows are not contiguous";
  return why_not_loadable(weight, problem.dtype);
}

void lay_out(const LinearProblem& /*problem*/, const DeviceFacts& /*device*/, WorkspaceLayout& /*layout*/) {}

std::string describe(const LinearProblem& problem, const DeviceFacts& device) {
  if (const char* reason = why_scalar(problem))
    return std::string("the product in fp32, decoding one weight at a time, since ") + reason;
  return std::string("the product by ") + (device.is_amd ? "MFMA" : "mma") +
         " in tiles of 16 rows by up to 16 tokens";
}

void run(const LinearCall& call) {
  if (why_scalar(call.problem) != nullptr) return TURNOUT_RUN(run_scalar_linear)(call);
  TURNOUT_RUN(run_tile_linear)(call);
}

}  // namespace

void add_linear_rows(KernelTables& tables) {
  tables.linear.push_back({"portable", never, never, lay_out, describe, run});
}

}  // namespace turnout::gpu::portable
