#include "gpu/linear/portable/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::portable {

void add_linear_rows(KernelTables& tables) {
  tables.linear.push_back({"portable", never, never,
                           [](const LinearProblem&, const DeviceFacts&, WorkspaceLayout&) {},
                           [](const LinearProblem&, const DeviceFacts&) -> std::string {
                             return "the product in fp32, decoding one weight at a time";
                           },
                           TURNOUT_RUN(run_linear)});
}

}  // namespace turnout::gpu::portable
