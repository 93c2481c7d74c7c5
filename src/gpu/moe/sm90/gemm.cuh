// What decode and prefill share: the numbers of their two GEMMs, and their epilogues' biases and gates.
#pragma once

#include "gpu/dequant/decoders.cuh"
#include "gpu/dequant/fp8_quantizer.cuh"
#include "gpu/moe/activation.cuh"
#include "gpu/pipeline/work_queue.cuh"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/memory_order.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"
#include "gpu/runtime/keep_in_registers.cuh"

namespace turnout::gpu::sm90 {

/// Indices into each kernel's `Params::gemms`.
inline constexpr int gate_up_gemm = 0;
inline constexpr int down_gemm = 1;

/// Under `gate_input`, the gate of the slot at a position of the sorted order.
template <class Params>
__device__ __forceinline__ float input_gate(const Params& params, int position) {
  const int slot = params.sorted.order[position];
  return float_of(params.input_gates, slot / params.top_k, slot % params.top_k);
}

/// A GEMM's biases, if any. They are loaded as raw bits and converted later, so a load does not stall.
class Biases {
 public:
  Biases() = default;
  explicit Biases(const Array2d& bias)
      : data_(static_cast<const uint8_t*>(bias.data)),
        reader_(bias.dtype),
        expert_bytes_(bias.row_stride * size_of(bias.dtype)),
        row_bytes_(bias.column_stride * size_of(bias.dtype)) {}

  [[nodiscard]] __device__ bool exist() const { return data_ != nullptr; }

  /// Loads the bias of `row(i)` into `bits[i]`. Without biases, it leaves `bits` as they are.
  template <int Count, class Row>
  __device__ __forceinline__ void load(uint32_t (&bits)[Count], int expert, Row row) const {
    if (data_ == nullptr) return;
    const uint8_t* first = data_ + expert * expert_bytes_;
    reader_.load(bits,
                 [&](int i) TURNOUT_INLINE { return first + static_cast<uint32_t>(row(i)) * row_bytes_; });
  }

  /// Addresses the same two rows in every tile of one expert.
  struct TileView {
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

  [[nodiscard]] __device__ __forceinline__ TileView view(int expert, int row, int tile_step,
                                                         int second_step) const {
    return keep_in_registers(
        TileView{data_ != nullptr ? data_ + expert * expert_bytes_ + row * row_bytes_ : nullptr,
                 tile_step * row_bytes_, second_step * row_bytes_, reader_});
  }

  /// A warp prefetches some rows' biases to L2. It touches every 16th, which covers them if contiguous.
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
