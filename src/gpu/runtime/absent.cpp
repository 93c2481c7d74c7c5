// What stands for the GPU code in a build without any: plans work, and any run is refused.
#include "gpu/gpu.h"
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

}  // namespace turnout::gpu
