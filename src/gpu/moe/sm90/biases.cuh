#pragma once

#include "gpu/dequant/float_reader.cuh"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"
#include "gpu/runtime/keep_in_registers.cuh"

namespace turnout::gpu::sm90 {

/// A product's biases, or zeros where it has none.
class Biases {
 public:
  Biases() = default;
  explicit Biases(const Array2d& bias)
      : data_(static_cast<const uint8_t*>(bias.data)),
        reader_(bias.dtype),
        expert_bytes_(bias.row_stride * size_of(bias.dtype)),
        row_bytes_(bias.column_stride * size_of(bias.dtype)) {}

  /// Leaves `bits` as they are where there are no biases. `row(i)` names the i-th.
  template <int Count, class Row>
  __device__ __forceinline__ void load(uint32_t (&bits)[Count], int expert, Row row) const {
    if (data_ == nullptr) return;
    const uint8_t* first = data_ + expert * expert_bytes_;
    reader_.load(bits,
                 [&](int i) TURNOUT_INLINE { return first + static_cast<uint32_t>(row(i)) * row_bytes_; });
  }

  /// Two rows of each tile of one expert.
  struct Walk {
    const uint8_t* first;
    int64_t tile_bytes;
    int64_t second_bytes;
    FloatReader reader;

    __device__ __forceinline__ void load(uint32_t (&bits)[2], int tile) const {
      if (first != nullptr)
        reader.load(bits, [&](int i) TURNOUT_INLINE { return first + tile * tile_bytes + i * second_bytes; });
    }
    [[nodiscard]] __device__ float value(uint32_t bits) const { return reader.value(bits); }
  };

  [[nodiscard]] __device__ __forceinline__ Walk walk(int expert, int row, int tile_step,
                                                     int second_step) const {
    return keep_in_registers(
        Walk{data_ != nullptr ? data_ + expert * expert_bytes_ + row * row_bytes_ : nullptr,
             tile_step * row_bytes_, second_step * row_bytes_, reader_});
  }

  /// A warp brings some rows' to L2, as far as they are neighbours.
  __device__ __forceinline__ void prefetch(int expert, int first_row, int rows) const {
    if (data_ == nullptr) return;
    constexpr int step = 16;
#pragma unroll 1
    for (int row = lane_index() * step; row < rows; row += warp_size * step)
      prefetch_to_l2(data_ + expert * expert_bytes_ + (first_row + row) * row_bytes_);
  }

  [[nodiscard]] __device__ float value(uint32_t bits) const { return reader_.value(bits); }

 private:
  const uint8_t* data_ = nullptr;
  FloatReader reader_;
  int64_t expert_bytes_ = 0;
  int64_t row_bytes_ = 0;
};

}  // namespace turnout::gpu::sm90
