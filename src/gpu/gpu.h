// What the GPU back end offers the core. No CUDA header is needed to read this.
#pragma once

#include <span>

#include "base/calls/attention.h"
#include "base/calls/cache.h"
#include "base/calls/indexer.h"
#include "base/calls/moe.h"

namespace turnout::gpu {

/// This back end's rows of the kernel tables, best first. They plan in any build, and run in a CUDA build.
std::span<const MoeKernel> moe_kernels();
std::span<const AttentionKernel> attention_kernels();
std::span<const IndexerKernel> indexer_kernels();

void route(const RouteCall& call);
void write_cache(const CacheWrite& call);
void merge(const MergeCall& call);

/// Throws if the device is not there, or this build has no code for it.
DeviceFacts facts_of(Device device);

/// Makes a device current, and gives the caller's own back. A context of the caller's on that device stays.
class DeviceScope {
 public:
  explicit DeviceScope(Device device) : entered_(enter(device.ordinal)) {}
  ~DeviceScope() {
    if (entered_ >= 0) leave(entered_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  /// Those that run the stream's work, of the card's `all`. A green context has fewer.
  static int multiprocessors(Stream stream, int all);

 private:
  /// Returns what `leave` needs, or -1 if the device was current already.
  static int enter(int ordinal);
  static void leave(int entered) noexcept;

  int entered_;
};

}  // namespace turnout::gpu
