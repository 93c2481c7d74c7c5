// What every GPU operation needs from the runtime. No CUDA header is needed to read this.
#pragma once

#include "base/device_facts.h"
#include "turnout/error.h"
#include "turnout/tensor.h"

/// Names a GPU entry point from host code that is in every build, so that any card's plans can be made
/// anywhere. A build without that kernel gets `not_built`, and so needs no stub for it.
#ifdef TURNOUT_PLANS_ONLY
#define TURNOUT_RUN(...) ::turnout::gpu::not_built
#else
#define TURNOUT_RUN(...) __VA_ARGS__
#endif

namespace turnout::gpu {

/// No call reaches this, since a card that the build has no code for is refused first.
template <class Call>
void not_built(const Call& /*call*/) {
  throw Error(Error::Kind::value, "this Turnout was built without that kernel's code.");
}

/// Throws if the device is not there, or this build has no code for it.
DeviceFacts facts_of(Device device);

/// Makes a device current until the scope ends. If the caller's context is on that device already, it stays.
class DeviceScope {
 public:
  explicit DeviceScope(Device device) : entered_(enter(device.ordinal)) {}
  ~DeviceScope() {
    if (entered_ >= 0) leave(entered_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  /// How many of the card's `all` SMs run this stream's work. A green context has fewer than all.
  static int multiprocessors(Stream stream, int all);

 private:
  /// Returns what `leave` needs, or -1 if the device was current already.
  static int enter(int ordinal);
  static void leave(int entered) noexcept;

  int entered_;
};

}  // namespace turnout::gpu
