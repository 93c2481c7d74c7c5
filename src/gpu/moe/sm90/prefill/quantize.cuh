// Rounds a tile's intermediate to FP8. A half of a tile is one group of 128 channels, so all eight consumer
// warps must agree on each slot's scale: each calls `note` for its values, then `agree`, then `store`.
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class IntermediateRounder {
 public:
  /// `column` is where this thread's two channels of the first half go; `twisted` says that they come
  /// swapped.
  __device__ __forceinline__ IntermediateRounder(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                                 const Job& job, int row_tile, int warp, int column,
                                                 bool twisted)
      : product_(arguments.products[0]),
        shared_(shared),
        job_(job),
        row_tile_(row_tile),
        warp_(warp),
        column_(column),
        twisted_(twisted) {}

  /// A whole warp calls this, for slots past the count too.
  __device__ __forceinline__ void note(int half, int slot, float2 values) const {
    const float own = is_inside(half) ? fmaxf(fabsf(values.x), fabsf(values.y)) : 0.0F;
    const float largest = max_over_lanes<4, warp_size>(own);
    if (lane_index() < 4) shared_.maxima[half][slot][warp_] = largest;
  }

  __device__ __forceinline__ void agree() const {
    NamedBarrier(Barrier::quantize).sync(consumer_warps * warp_size);
    const int half = warp_ / 4;
    const int slot = warp_ % 4 * warp_size + lane_index();
    const int first_channel = product_.first_row(row_tile_) + half * half_rows;
    if (slot < job_.count && first_channel < product_.rows && (half == 0 || !product_.gated)) {
      float largest = 0;
#pragma unroll
      for (const float each : shared_.maxima[half][slot]) largest = fmaxf(largest, each);
      const float scale = fp8_input_scale(product_.out.static_scales, job_.expert, largest);
      shared_.roundings[half][slot] = Fp8Quantizer(scale);
      product_.out
          .scales[int64_t{job_.first + slot} * product_.out.scales_per_row + first_channel / half_rows] =
          scale;
    }
    NamedBarrier(Barrier::quantize).sync(consumer_warps * warp_size);
  }

  /// `row` is the slot's in the intermediate.
  __device__ __forceinline__ void store(int half, int slot, bool real, uint8_t* row, float2 values) const {
    const uint16_t codes =
        shared_.roundings[half][slot].pair(twisted_ ? values.y : values.x, twisted_ ? values.x : values.y);
    if (real && is_inside(half)) *reinterpret_cast<uint16_t*>(row + column_ + half * half_rows) = codes;
  }

 private:
  static_assert(!Decoder::fp8_inputs || Config<Decoder>::width <= 4 * warp_size,
                "a thread for each half and slot");

  [[nodiscard]] __device__ bool is_inside(int half) const {
    return column_ + half * half_rows < product_.rows;
  }

  const Gemm& product_;
  SharedStorage<Decoder>& shared_;
  const Job& job_;
  int row_tile_;
  int warp_;
  int column_;
  bool twisted_;
};

}  // namespace turnout::gpu::sm90::prefill
