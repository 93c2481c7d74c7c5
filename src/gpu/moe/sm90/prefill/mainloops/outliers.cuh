// An outlier is a block whose scale is too large or too small to go into wgmma's operand. wgmma gets zeros in
// its place, and the warp that holds it adds it by mma, which needs no agreement with the other warps.
//
// The accumulators wait in local memory meanwhile, so this rare path takes no registers from the usual one.
// shared_exponent.cuh, whose accumulators are no operands of wgmma, has a quicker way of its own.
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
    for (int pass = 0; pass < 2 * blocks; ++pass) {
      const int m = pass % 2;
      const int block = pass / 2;
      uint32_t a[2][4];
      float factors[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = tile_row<Decoder>(work_.gemm, warp_, lane / 4, 2 * m + i);
        const auto* words =
            reinterpret_cast<const uint32_t*>(stage.weights[0] + (swizzled_row<Decoder>(row) ^ block * 16));
        factors[i] = convert(words[lane % 4], 2 * m + i, row, block, a[i]);
      }
      if (!any_in_wave(factors[0] != 0 || factors[1] != 0)) continue;
      const int vector = (block % 2 * 4 + lane / 8) ^ lane % 8;
#pragma unroll 1
      for (int eight = 0; eight < Width / 8; ++eight) {
        const float4 before = local_[2 * eight + m];
        uint32_t b[4];
        ldmatrix(b, shared_address(&stage.inputs[block / 2][8 * eight + lane % 8][16 * vector]));
        float sums[4] = {};
        mma<Decoder::dtype>(sums, {a[0][0], a[1][0], a[0][1], a[1][1]}, b[0], b[1]);
        mma<Decoder::dtype>(sums, {a[0][2], a[1][2], a[0][3], a[1][3]}, b[2], b[3]);
        local_[2 * eight + m] = {fmaf(sums[0], factors[0], before.x), fmaf(sums[1], factors[0], before.y),
                                 fmaf(sums[2], factors[1], before.z), fmaf(sums[3], factors[1], before.w)};
      }
    }
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
      const float4 four = local_[i];
      memcpy(acc[i % 2] + i / 2 * 4, &four, sizeof four);
    }
  }

 private:
  const WorkTile& work_;
  int warp_;
  LocalCopy<Decoder>& local_;
};

}  // namespace turnout::gpu::sm90::prefill
