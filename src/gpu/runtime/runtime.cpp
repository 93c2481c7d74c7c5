#include <array>
#include <string>
#include <vector>

#include "gpu/gpu.h"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/targets.h"
#include "turnout/error.h"

#ifndef TURNOUT_HIP
#include "gpu/runtime/driver.h"
#endif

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

/// A bit of its own for each of the first 64 contexts that launch, and none for the others.
uint64_t bit_of_current_context() {
  static std::array<std::atomic<uint64_t>, 64> ids{};
  unsigned long long id = 0;
  check(driver().ctx_get_id(nullptr, &id), "finding the current context");
  for (size_t index = 0; index < ids.size(); ++index) {
    uint64_t known = ids[index].load();
    if ((known == 0 && ids[index].compare_exchange_strong(known, id + 1)) || known == id + 1)
      return uint64_t{1} << index;
  }
  return 0;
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

#ifdef TURNOUT_HIP

int DeviceScope::multiprocessors(Stream /*stream*/, int all) { return all; }

int DeviceScope::enter(int ordinal) {
  facts_of(Device::gpu(ordinal));
  const int previous = current_ordinal();
  if (previous == ordinal) return -1;
  check(hipSetDevice(ordinal), "selecting the GPU");
  return previous;
}

void DeviceScope::leave(int entered) noexcept { static_cast<void>(hipSetDevice(entered)); }

#else

int DeviceScope::multiprocessors(Stream stream, int all) {
  if (driver().stream_get_green_ctx == nullptr) return all;
  CUgreenCtx green = nullptr;
  check(driver().stream_get_green_ctx(static_cast<CUstream>(stream), &green), "finding the stream's context");
  if (green == nullptr) return all;
  CUdevResource resource{};
  check(driver().green_ctx_get_dev_resource(green, &resource, CU_DEV_RESOURCE_TYPE_SM),
        "counting a green context's SMs");
  return std::min(all, static_cast<int>(resource.sm.smCount));
}

// By the driver's stack of contexts: cudaSetDevice would replace the caller's, and setting the previous
// device again would make a context there for a thread that had none.
int DeviceScope::enter(int ordinal) {
  facts_of(Device::gpu(ordinal));
  CUdevice current = -1;
  if (driver().ctx_get_device(&current) == CUDA_SUCCESS && current == ordinal) return -1;
  CUcontext primary = nullptr;
  check(driver().primary_ctx_retain(&primary, ordinal), "selecting the GPU");
  const CUresult status = driver().ctx_push_current(primary);
  if (status != CUDA_SUCCESS) driver().primary_ctx_release(ordinal);
  check(status, "selecting the GPU");
  return ordinal;
}

// NOLINTNEXTLINE(bugprone-exception-escape): `enter` has found the driver's functions.
void DeviceScope::leave(int entered) noexcept {
  driver().ctx_pop_current(nullptr);
  driver().primary_ctx_release(entered);
}

void allow_shared_memory(const void* kernel, std::atomic<uint64_t>& contexts) {
  const uint64_t bit = bit_of_current_context();
  if ((contexts.load() & bit) != 0) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             facts_of(Device::gpu(current_ordinal())).shared_bytes),
        "reserving shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "reserving shared memory");
  contexts.fetch_or(bit);
}

void launch_erased(const void* kernel, const char* name, const Launch& shape, void* params) {
  const bool starts_early =
      shape.start == Start::early && facts_of(Device::gpu(current_ordinal())).compute_capability >= 90;
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  constexpr int max_portable_cluster = 8;
  if (shape.cluster > max_portable_cluster)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), name);
  const cudaLaunchConfig_t config{dim3(shape.blocks), dim3(shape.threads),
                                  shape.shared_bytes, static_cast<cudaStream_t>(shape.stream),
                                  attributes.data(),  count};
  check(cudaLaunchKernelExC(&config, kernel, &params), name);
}

#endif

}  // namespace turnout::gpu
