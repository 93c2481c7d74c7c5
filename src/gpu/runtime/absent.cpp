// What stands for the CUDA code in a build without it: plans work, and any run is refused.
#include "gpu/gpu.h"
#include "gpu/portable/portable.h"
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
void portable::run_moe(const MoeCall& /*call*/) { refuse(); }
void sm90::decode::run(const MoeCall& /*call*/) { refuse(); }
void sm90::prefill::run(const MoeCall& /*call*/) { refuse(); }

}  // namespace turnout::gpu
