// Brings bytes to L2 while a kernel still waits for the one before it. L2 is coherent, so this is right even
// if that kernel is writing them.
#pragma once

#include "formats/weight_data.h"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/fast_divmod.h"

namespace turnout::gpu {

inline constexpr int l2_line_bytes = 128;

/// How to prefetch rows of one length and stride, both multiples of 4.
class RowPrefetch {
 public:
  RowPrefetch(int row_bytes, int64_t stride)
      : stride_(stride),
        last_word_(row_bytes - 4),
        row_lines_(ceil_div(row_bytes, l2_line_bytes) + (stride % l2_line_bytes != 0 ? 1 : 0)) {}

  /// One warp calls this. It waits for the last line of each batch, and so never fills the queues that the
  /// running kernel's loads go through. Returns whether it came to the end before `stops()` and its limit.
  template <class Stops>
  __device__ __forceinline__ bool run(const uint8_t* first, int rows, Stops stops) const {
    const int all = last_word_ < 0 ? 0 : rows * row_lines_.value();
    const int lines = min(all, max_lines);
#pragma unroll 1
    for (int start = 0; start < lines; start += batch * warp_size) {
      if (stops()) return false;
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int line = start + i * warp_size + lane_index();
        const int row = row_lines_.divide(line);
        const uint8_t* at =
            first + row * stride_ + min((line - row * row_lines_.value()) * l2_line_bytes, last_word_);
        if (line >= lines) break;
        if (i + 1 < batch) {
          prefetch_to_l2(at);
        } else {
          word = load_fetching_line(at);
        }
      }
      // A use that the compiler cannot drop.
      if (word == 0x9E3779B9U) __nanosleep(1);
    }
    return lines == all;
  }

 private:
  static constexpr int batch = 8;
  /// For each SM. More would not stay in L2.
  static constexpr int max_lines = 256 * 1024 / l2_line_bytes;

  int64_t stride_;
  int last_word_;
  FastDivmod row_lines_;
};

/// For any of the dtypes that are read as numbers.
__device__ inline const uint8_t* address_of(const Array2d& array, int64_t row, int64_t column) {
  const bool is_short = array.dtype == DType::bf16 || array.dtype == DType::fp16;
  const int bytes = is_short ? 2 : (array.dtype == DType::int64 ? 8 : 4);
  return static_cast<const uint8_t*>(array.data) + array.index(row, column) * bytes;
}

/// A warp asks for some bytes, and does not wait for them.
__device__ inline void prefetch_bytes(const void* first, int64_t bytes) {
#pragma unroll 1
  for (int64_t at = lane_index() * l2_line_bytes; at < bytes + l2_line_bytes - 1;
       at += warp_size * l2_line_bytes)
    prefetch_to_l2(static_cast<const uint8_t*>(first) + min(at, bytes - 1));
}

}  // namespace turnout::gpu
