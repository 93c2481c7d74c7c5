// What stands for the GPU code in a build without any: plans work, and any run is refused.
#include "gpu/gpu.h"
#include "gpu/portable/attention_plan.h"
#include "gpu/portable/fp16_range.h"
#include "gpu/portable/moe_plan.h"
#include "gpu/portable/steps.h"
#include "turnout/error.h"

namespace turnout::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error(
      Error::Kind::value,
      "the tensors are on a GPU, but this Turnout was built without CUDA or HIP; expected CPU tensors. "
      "Install it again with nvcc on the PATH, or for ROCm with -Ccmake.define.TURNOUT_HIP=ON.");
}

}  // namespace

DeviceFacts facts_of(Device /*device*/) { refuse(); }
int DeviceScope::multiprocessors(Stream /*stream*/, int /*all*/) { refuse(); }
int DeviceScope::enter(int /*ordinal*/) { refuse(); }
void DeviceScope::leave(int /*entered*/) noexcept {}
void route(const RouteCall& /*call*/) { refuse(); }
void write_cache(const CacheWrite& /*call*/) { refuse(); }
void merge(const MergeCall& /*call*/) { refuse(); }
void portable::run_attention(const AttentionCall& /*call*/) { refuse(); }
void portable::launch_scores(const IndexerCall& /*call*/, const ScoreRows& /*rows*/) { refuse(); }
void portable::run_indexer(const IndexerCall& /*call*/, ScoreLauncher /*launch*/) { refuse(); }
void launch_sort(const MoeCall& /*call*/, TileShape /*shape*/) { refuse(); }
void launch_recomputation(const MoeCall& /*call*/, TokenRows /*first_result*/) { refuse(); }
void launch_combine(const MoeCall& /*call*/) { refuse(); }
void portable::launch_product(const MoeCall& /*call*/, Product /*which*/) { refuse(); }
void portable::launch_scalar_product(const MoeCall& /*call*/, Product /*which*/) { refuse(); }
void portable::launch_rounding(const MoeCall& /*call*/, Product /*which*/) { refuse(); }

}  // namespace turnout::gpu
