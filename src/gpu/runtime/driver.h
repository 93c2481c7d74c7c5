// The CUDA driver's functions. They are found at first use, so that the library loads where there is no
// driver.
#pragma once

#include <cuda.h>

#include <string>

#include "gpu/runtime/launch.h"
#include "turnout/error.h"

namespace turnout::gpu {

class Driver {
  template <class Function>
  static Function* find(const char* name) {
    constexpr int version_with_green_contexts = 12040;
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion(name, &function, version_with_green_contexts, cudaEnableDefault),
          "looking for the driver's functions");
    if (function == nullptr)
      throw Error(Error::Kind::device, std::string("the CUDA driver has no ") + name + '.');
    return reinterpret_cast<Function*>(function);
  }

 public:
// The name goes to the driver as it is written, and to decltype as cuda.h redefines it.
#define TURNOUT_DRIVER(member, name) decltype(&(name)) member = find<decltype(name)>(#name)
  TURNOUT_DRIVER(ctx_get_device, cuCtxGetDevice);
  TURNOUT_DRIVER(ctx_get_id, cuCtxGetId);
  TURNOUT_DRIVER(ctx_push_current, cuCtxPushCurrent);
  TURNOUT_DRIVER(ctx_pop_current, cuCtxPopCurrent);
  TURNOUT_DRIVER(primary_ctx_retain, cuDevicePrimaryCtxRetain);
  TURNOUT_DRIVER(primary_ctx_release, cuDevicePrimaryCtxRelease);
  TURNOUT_DRIVER(stream_get_green_ctx, cuStreamGetGreenCtx);
  TURNOUT_DRIVER(green_ctx_get_dev_resource, cuGreenCtxGetDevResource);
  TURNOUT_DRIVER(tensor_map_encode_tiled, cuTensorMapEncodeTiled);
#undef TURNOUT_DRIVER
};

inline const Driver& driver() {
  static const Driver functions;
  return functions;
}

inline void check(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  throw Error(Error::Kind::device,
              std::string("CUDA failed while ") + what + ": driver error " + std::to_string(status) + '.');
}

}  // namespace turnout::gpu
