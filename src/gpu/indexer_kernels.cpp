// The GPU's rows of the indexer's kernel table. They differ in how they score, and choose keys alike.
#include <array>

#include "gpu/gpu.h"
#include "gpu/portable/attention_plan.h"
#include "gpu/sm90/attention/plan.h"

namespace turnout::gpu {
namespace {

const char* hopper_refuses(const IndexerProblem& problem, const DeviceFacts& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (problem.heads != 32 && problem.heads != 64) return "it takes 32 or 64 heads";
  return problem.dim > sm90::indexer::dim ? "its largest head size is 128" : nullptr;
}

std::string choice_text(const IndexerProblem& problem) {
  if (problem.top_k == 0) return "";
  const int piece_tokens = portable::indexer_piece_tokens(problem);
  return "; choose each token's keys by radix selection" +
         (piece_tokens < problem.tokens ? "; all that for each " + std::to_string(piece_tokens) + " tokens"
                                        : "");
}

std::string describe_hopper(const IndexerProblem& problem, const DeviceFacts& /*device*/) {
  return "score the keys by wgmma" + choice_text(problem);
}

std::string describe_portable(const IndexerProblem& problem, const DeviceFacts& /*device*/) {
  return "score the keys by warp-wide tensor core tiles" + choice_text(problem);
}

template <portable::ScoreLauncher Launch>
void run(const IndexerCall& call) {
  portable::run_indexer(call, Launch);
}

constexpr std::array<IndexerKernel, 2> kernels{{
    {"hopper", hopper_refuses, never, portable::lay_out_indexer, describe_hopper,
     run<sm90::indexer::launch_scores>},
    {"portable", never, never, portable::lay_out_indexer, describe_portable, run<portable::launch_scores>},
}};

}  // namespace

std::span<const IndexerKernel> indexer_kernels() { return kernels; }

}  // namespace turnout::gpu
