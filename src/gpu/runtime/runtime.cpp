#include <string>
#include <vector>

#include "gpu/gpu.h"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/targets.h"
#include "turnout/error.h"

namespace turnout::gpu {
namespace {

#ifdef TURNOUT_HIP

constexpr const char* platform = "HIP";

Card read_card(int ordinal) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, ordinal), "reading the GPU's attributes");
  return amd_card(properties.gcnArchName, properties.multiProcessorCount,
                  static_cast<int>(properties.sharedMemPerBlock));
}

#else

constexpr const char* platform = "CUDA";

Card read_card(int ordinal) {
  const auto read = [ordinal](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, ordinal), "reading the GPU's attributes");
    return value;
  };
  return nvidia_card(10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor),
                     read(cudaDevAttrMultiProcessorCount), read(cudaDevAttrMaxSharedMemoryPerBlockOptin));
}

#endif

struct PresentCard {
  DeviceFacts facts;
  std::string obstacle;
};

std::vector<PresentCard> read_all_cards() {
  int count = 0;
  check(TURNOUT_RUNTIME(GetDeviceCount)(&count), "looking for GPUs");
  std::vector<PresentCard> all(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const Card card = read_card(ordinal);
    all[ordinal] = {card.facts, missing_code(card, TURNOUT_TARGETS)};
  }
  return all;
}

int current_ordinal() {
  int ordinal = 0;
  check(TURNOUT_RUNTIME(GetDevice)(&ordinal), "finding the current GPU");
  return ordinal;
}

}  // namespace

void check(TURNOUT_RUNTIME(Error_t) status, const char* what) {
  if (status == TURNOUT_RUNTIME(Success)) return;
  static_cast<void>(TURNOUT_RUNTIME(GetLastError)());  // reported here, so that it is not reported again
  throw Error(Error::Kind::device, std::string(platform) + " failed while " + what + ": " +
                                       TURNOUT_RUNTIME(GetErrorString)(status) + '.');
}

DeviceFacts facts_of(Device device) {
  static const std::vector<PresentCard> all = read_all_cards();
  const auto refuse = [&](const std::string& reason) {
    throw Error(Error::Kind::value, "the tensors are on cuda:" + std::to_string(device.ordinal) + reason);
  };
  if (device.ordinal >= static_cast<int>(all.size())) {
    refuse("; expected one of the " + std::to_string(all.size()) + " GPUs present.");
  }
  const PresentCard& card = all[device.ordinal];
  if (!card.obstacle.empty()) refuse(", " + card.obstacle);
  return card.facts;
}

int DeviceScope::exchange(int ordinal) {
  facts_of(Device::gpu(ordinal));
  const int previous = current_ordinal();
  // A new thread has no context until a device is set, and the driver's calls need one.
  thread_local bool has_context = false;
  if (previous != ordinal || !has_context) check(TURNOUT_RUNTIME(SetDevice)(ordinal), "selecting the GPU");
  has_context = true;
  return previous != ordinal ? previous : -1;
}

void DeviceScope::restore(int ordinal) noexcept {
  if (ordinal >= 0) static_cast<void>(TURNOUT_RUNTIME(SetDevice)(ordinal));
}

#ifndef TURNOUT_HIP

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
  const bool starts_early =
      shape.start == Start::early && facts_of(Device::gpu(current_ordinal())).compute_capability >= 90;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(shape.blocks),
                                  dim3(shape.threads),
                                  shape.shared_bytes,
                                  static_cast<cudaStream_t>(shape.stream),
                                  &early,
                                  starts_early ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, &arguments), name);
}

#endif

}  // namespace turnout::gpu
