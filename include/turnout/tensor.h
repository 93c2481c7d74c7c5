#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace turnout {

/// `e4m3fnuz` is the FP8 of AMD's gfx942. It can stand wherever the API takes e4m3 values, but not for
/// NVFP4's scales.
enum class DType : std::uint8_t { bf16, fp16, fp32, fp64, e4m3, e8m0, uint8, int32, int64, e4m3fnuz };

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::fp64:
    case DType::int64:
      return 8;
    case DType::fp32:
    case DType::int32:
      return 4;
    case DType::bf16:
    case DType::fp16:
      return 2;
    default:
      return 1;
  }
}

/// Host memory, or the GPU with this ordinal. The device of the arguments picks the back end.
struct Device {
  int ordinal = -1;

  static constexpr Device cpu() { return {}; }
  static constexpr Device gpu(int ordinal) { return {ordinal}; }
  [[nodiscard]] constexpr bool is_cpu() const { return ordinal < 0; }
  friend constexpr bool operator==(Device, Device) = default;
};

/// Memory that the caller owns, with its type and shape. Strides count elements.
struct TensorView {
  static constexpr int max_rank = 4;

  void* data = nullptr;
  DType dtype = DType::uint8;
  Device device;
  int rank = 0;
  std::array<std::int64_t, max_rank> shape{};
  std::array<std::int64_t, max_rank> strides{};

  /// A row-major view with no gaps.
  static TensorView contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                               Device device = Device::cpu());
};

/// A `cudaStream_t` or `hipStream_t`. The CPU back end ignores it.
using Stream = void*;

}  // namespace turnout
