// An outlier is a block whose scale is too large or too small to go into wgmma's operand. wgmma gets zeros in
// its place, and the warp that holds it adds it by mma, which needs no agreement with the other warps.
//
// The accumulators wait in local memory meanwhile, so this rare path takes no registers from the usual one.
#pragma once

#include "gpu/moe/sm90/prefill/consumer.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class Outliers {
 public:
  __device__ Outliers(const WorkTile& work, int warp, LocalCopy<Decoder>& local)
      : work_(work), warp_(warp), local_(local) {}

  /// Of a stage's first `blocks`, with no wgmma in flight. `convert(word, index, row, block, out)` takes this
  /// lane's codes of its row `index`, which is the tile's `row`. It returns their factor, or 0 if wgmma has
  /// them.
  template <int Width, class Convert>
  __device__ __forceinline__ void add(const Stage<Decoder>& stage, int blocks, Accumulators<Width>& acc,
                                      Convert convert) const {
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
      const float* four = acc[i % 2] + i / 2 * 4;
      local_[i] = {four[0], four[1], four[2], four[3]};
    }
    const int lane = reread_thread_index() & 31;
#pragma unroll 1
    for (int pass = 0; pass < 2 * blocks / batch; ++pass) {
      const int m = pass % 2;
      const int first = pass / 2 * batch;
      uint32_t codes[batch][2][4];
      float factors[batch][2];
      bool any = false;
#pragma unroll
      for (int i = 0; i < 2 * batch; ++i) {
        const int block = first + i / 2;
        const int row = tile_row<Decoder>(work_.gemm, warp_, lane / 4, 2 * m + i % 2);
        const auto* words =
            reinterpret_cast<const uint32_t*>(stage.weights[0] + (swizzled_row<Decoder>(row) ^ block * 16));
        factors[i / 2][i % 2] = convert(words[lane % 4], 2 * m + i % 2, row, block, codes[i / 2][i % 2]);
        any |= factors[i / 2][i % 2] != 0;
      }
      if (!any_in_wave(any)) continue;
#pragma unroll 2
      for (int eight = 0; eight < Width / 8; ++eight) {
        const float4 before = local_[2 * eight + m];
        float4 sums{};
        float2 scales{1, 1};
        if constexpr (Decoder::fp8_inputs)
          scales = reinterpret_cast<const float2*>(stage.input_scales)[4 * eight + lane % 4];
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          float unscaled[4] = {};
          multiply(stage, first + i, 8 * eight, lane, codes[i], unscaled);
          sums = {fmaf(unscaled[0] * scales.x, factors[i][0], sums.x),
                  fmaf(unscaled[1] * scales.y, factors[i][0], sums.y),
                  fmaf(unscaled[2] * scales.x, factors[i][1], sums.z),
                  fmaf(unscaled[3] * scales.y, factors[i][1], sums.w)};
        }
        local_[2 * eight + m] = {before.x + sums.x, before.y + sums.y, before.z + sums.z, before.w + sums.w};
      }
    }
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
      const float4 four = local_[i];
      memcpy(acc[i % 2] + i / 2 * 4, &four, sizeof four);
    }
  }

 private:
  /// Blocks in one pass over the accumulators. Under FP8 inputs, all of a stage's are outliers or none is.
  static constexpr int batch = Decoder::fp8_inputs ? k_tile_blocks : 1;

  /// A block of two rows, by eight slots from `first` on.
  static __device__ __forceinline__ void multiply(const Stage<Decoder>& stage, int block, int first, int lane,
                                                  const uint32_t (&a)[2][4], float (&out)[4]) {
    if constexpr (Decoder::fp8_inputs) {
      // Lane t has the block's word t, whose inputs lie among those of wgmma's step t.
      const auto inputs = [&](int half) {
        const int vector = (lane % 4 * 2 + half) ^ lane / 4;
        return reinterpret_cast<const uint32_t*>(stage.inputs[0][first + lane / 4])[4 * vector + block];
      };
      mma<DType::e4m3>(out, {a[0][0], a[1][0], a[0][1], a[1][1]}, inputs(0), inputs(1));
    } else {
      uint32_t b[4];
      const int vector = (block % 2 * 4 + lane / 8) ^ lane % 8;
      ldmatrix(b, shared_address(&stage.inputs[block / 2][first + lane % 8][16 * vector]));
      mma<Decoder::dtype>(out, {a[0][0], a[1][0], a[0][1], a[1][1]}, b[0], b[1]);
      mma<Decoder::dtype>(out, {a[0][2], a[1][2], a[0][3], a[1][3]}, b[2], b[3]);
    }
  }

  const WorkTile& work_;
  int warp_;
  LocalCopy<Decoder>& local_;
};

}  // namespace turnout::gpu::sm90::prefill
