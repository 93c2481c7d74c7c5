// What stands for the Hopper kernels in a build without sm_90a. It refuses a Hopper card, so no plan runs
// them.
#include "gpu/sm90/attention/plan.h"
#include "gpu/sm90/moe/decode_plan.h"
#include "gpu/sm90/moe/prefill_plan.h"
#include "turnout/error.h"

namespace turnout::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error(Error::Kind::value, "this Turnout was built without code for sm_90a.");
}

}  // namespace

void sm90::paged::run(const AttentionCall& /*call*/) { refuse(); }
void sm90::mla::run(const AttentionCall& /*call*/) { refuse(); }
void sm90::narrow::run(const AttentionCall& /*call*/) { refuse(); }
void sm90::indexer::launch_scores(const IndexerCall& /*call*/, const ScoreRows& /*rows*/) { refuse(); }
void sm90::decode::run(const MoeCall& /*call*/) { refuse(); }
void sm90::prefill::run(const MoeCall& /*call*/) { refuse(); }

}  // namespace turnout::gpu
