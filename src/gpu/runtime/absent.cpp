// The runtime of a build with no GPU code: plans work, and any run is refused.
#include "gpu/gpu.h"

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

}  // namespace turnout::gpu
