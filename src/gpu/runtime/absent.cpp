// What stands for the CUDA code in a build without it: plans work, and any run is refused.
#include "gpu/gpu.h"
#include "gpu/portable/attention_plan.h"
#include "gpu/portable/portable.h"
#include "gpu/sm90/attention/plan.h"
#include "gpu/sm90/moe/decode_plan.h"
#include "gpu/sm90/moe/prefill_plan.h"
#include "turnout/error.h"

namespace turnout::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error(Error::Kind::value,
              "the tensors are on a GPU, but this Turnout was built without CUDA; expected CPU tensors. "
              "Install it again with nvcc on the PATH.");
}

}  // namespace

DeviceFacts facts_of(Device /*device*/) { refuse(); }
int DeviceScope::exchange(int /*ordinal*/) { refuse(); }
void DeviceScope::restore(int /*ordinal*/) noexcept {}
void route(const RouteCall& /*call*/) { refuse(); }
void write_cache(const CacheWrite& /*call*/) { refuse(); }
void merge(const MergeCall& /*call*/) { refuse(); }
void portable::run_attention(const AttentionCall& /*call*/) { refuse(); }
void portable::launch_scores(const IndexerCall& /*call*/, const ScoreRows& /*rows*/) { refuse(); }
void portable::run_indexer(const IndexerCall& /*call*/, ScoreLauncher /*launch*/) { refuse(); }
void sm90::paged::run(const AttentionCall& /*call*/) { refuse(); }
void sm90::mla::run(const AttentionCall& /*call*/) { refuse(); }
void sm90::indexer::launch_scores(const IndexerCall& /*call*/, const ScoreRows& /*rows*/) { refuse(); }
void portable::run_moe(const MoeCall& /*call*/) { refuse(); }
void sm90::decode::run(const MoeCall& /*call*/) { refuse(); }
void sm90::prefill::run(const MoeCall& /*call*/) { refuse(); }

}  // namespace turnout::gpu
