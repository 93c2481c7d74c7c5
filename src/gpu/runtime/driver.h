// The CUDA driver's functions. They are found at first use, so that the library loads where there is no
// driver.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <string>

#include "gpu/runtime/launch.h"
#include "turnout/error.h"

namespace turnout::gpu {

class Driver {
  static constexpr int oldest = 12000;
  static constexpr int with_green_contexts = 12040;

  /// Null for a driver before `version`, if that is not the oldest.
  template <class Function>
  static Function* find(const char* name, int version) {
    int installed = 0;
    check(cudaDriverGetVersion(&installed), "reading the driver's version");
    if (version > std::max(installed, oldest)) return nullptr;
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault),
          "looking for the driver's functions");
    if (function == nullptr)
      throw Error(Error::Kind::device, std::string("the CUDA driver has no ") + name + '.');
    return reinterpret_cast<Function*>(function);
  }

 public:
// The name goes to the driver as it is written, and to decltype as cuda.h redefines it.
// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is being declared.
#define TURNOUT_DRIVER(member, name, version) decltype(&(name)) member = find<decltype(name)>(#name, version)
  TURNOUT_DRIVER(ctx_get_device, cuCtxGetDevice, oldest);
  TURNOUT_DRIVER(ctx_get_id, cuCtxGetId, oldest);
  TURNOUT_DRIVER(ctx_push_current, cuCtxPushCurrent, oldest);
  TURNOUT_DRIVER(ctx_pop_current, cuCtxPopCurrent, oldest);
  TURNOUT_DRIVER(primary_ctx_retain, cuDevicePrimaryCtxRetain, oldest);
  TURNOUT_DRIVER(primary_ctx_release, cuDevicePrimaryCtxRelease, oldest);
  TURNOUT_DRIVER(stream_get_green_ctx, cuStreamGetGreenCtx, with_green_contexts);
  TURNOUT_DRIVER(green_ctx_get_dev_resource, cuGreenCtxGetDevResource, with_green_contexts);
  TURNOUT_DRIVER(tensor_map_encode_tiled, cuTensorMapEncodeTiled, oldest);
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
