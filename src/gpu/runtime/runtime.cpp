#include <string>
#include <vector>

#include "gpu/gpu.h"
#include "gpu/runtime/launch.h"
#include "turnout/error.h"

namespace turnout::gpu {
namespace {

constexpr int built_compute_capability = 90;

int attribute_of(cudaDeviceAttr attribute, int ordinal) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, ordinal), "reading the GPU's attributes");
  return value;
}

std::vector<DeviceFacts> read_all_facts() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for GPUs");
  std::vector<DeviceFacts> all(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    all[ordinal] = {true,
                    10 * attribute_of(cudaDevAttrComputeCapabilityMajor, ordinal) +
                        attribute_of(cudaDevAttrComputeCapabilityMinor, ordinal),
                    attribute_of(cudaDevAttrMultiProcessorCount, ordinal),
                    attribute_of(cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal)};
  }
  return all;
}

int current_ordinal() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "finding the current GPU");
  return ordinal;
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // reported here, so that it is not reported again
  throw Error(Error::Kind::device,
              std::string("CUDA failed while ") + what + ": " + cudaGetErrorString(status) + '.');
}

DeviceFacts facts_of(Device device) {
  static const std::vector<DeviceFacts> all = read_all_facts();
  const auto refuse = [&](const std::string& reason) {
    throw Error(Error::Kind::value, "the tensors are on cuda:" + std::to_string(device.ordinal) + reason);
  };
  if (device.ordinal >= static_cast<int>(all.size())) {
    refuse("; expected one of the " + std::to_string(all.size()) + " GPUs present.");
  }
  const DeviceFacts& facts = all[device.ordinal];
  if (facts.compute_capability != built_compute_capability) {
    refuse(", which is sm_" + std::to_string(facts.compute_capability) +
           "; expected a Hopper GPU (sm_90), or the CPU.");
  }
  return facts;
}

int DeviceScope::exchange(int ordinal) {
  facts_of(Device::gpu(ordinal));
  const int previous = current_ordinal();
  // A new thread has no context until a device is set, and the driver's calls need one.
  thread_local bool has_context = false;
  if (previous != ordinal || !has_context) check(cudaSetDevice(ordinal), "selecting the GPU");
  has_context = true;
  return previous != ordinal ? previous : -1;
}

void DeviceScope::restore(int ordinal) noexcept {
  if (ordinal >= 0) static_cast<void>(cudaSetDevice(ordinal));
}

void allow_shared_memory(const void* kernel, std::atomic<uint64_t>& devices) {
  const int ordinal = current_ordinal();
  const uint64_t bit = ordinal < 64 ? uint64_t{1} << ordinal : 0;
  if ((devices.load() & bit) != 0) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             facts_of(Device::gpu(ordinal)).shared_bytes),
        "reserving shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "reserving shared memory");
  devices.fetch_or(bit);
}

void launch_erased(const void* kernel, const char* name, const Launch& shape, void* arguments) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(shape.blocks),
                                  dim3(shape.threads),
                                  shape.shared_bytes,
                                  static_cast<cudaStream_t>(shape.stream),
                                  &early,
                                  shape.start == Start::early ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, &arguments), name);
}

}  // namespace turnout::gpu
