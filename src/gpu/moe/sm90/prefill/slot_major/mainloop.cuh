// The mainloop of slot-major tiles. Slots are wgmma's M here, so a thread has only two slots' scales for each
// wgmma, and promotion is one FMA per accumulator. One warpgroup promotes while the other's wgmmas run.
#pragma once

#include "gpu/moe/sm90/prefill/consumer.cuh"

namespace turnout::gpu::sm90::prefill::slot_major {

/// A thread's part of one wgmma: two slots by a quarter of its warpgroup's 128 weight rows.
using BlockAccumulators = float[half_rows / 2];

/// The place in the slot tile of a thread's slot `index`. It has two in each slot block.
__device__ __forceinline__ int slot_of(int warp, int index) {
  return index / 2 * block_slots + warp % 4 * 16 + index % 2 * 8 + lane_index() / 4;
}

template <class Decoder>
class Mainloop : public MainloopBase<Decoder> {
 public:
  __device__ __forceinline__ Mainloop(SharedStorage<Decoder>& shared, typename Config<Decoder>::State& state,
                                      const Gemm& gemm, const WorkTile& work, int warp)
      : MainloopBase<Decoder>(shared, state, gemm),
        weight_scales_(shared.weight_scales[shared.queue.index_of(work)]),
        gated_(uniform(work.gemm) == gate_up_gemm),
        warp_(warp) {}

  /// Takes the work tile's next row tile. Each stage's scales are read during the last wgmmas of the stage
  /// before, or ptxas would wait for them between two wgmmas.
  template <int SlotBlocks>
  __device__ __forceinline__ void multiply(BlockAccumulators (&acc)[SlotBlocks]) {
    int left = this->blocks() / k_tile_blocks;
    Scales<SlotBlocks> scales = read_scales<SlotBlocks>(this->wait());
#pragma unroll 1
    do {
      const Stage<Decoder>& stage = this->stage();
      const auto state = this->advance();
      --left;
#pragma unroll
      for (int block = 0; block < SlotBlocks; ++block) {
        const bool last = block == SlotBlocks - 1;
        BlockAccumulators unscaled;
        issue_k_tile(stage, block, unscaled);
        float factors[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          factors[i / 2][i % 2] = scales.slots[2 * block + i % 2] * scales.weights[i / 2];
          fence_operand(factors[i / 2][i % 2]);
        }
        if (last && left > 0) scales = read_scales<SlotBlocks>(this->wait());
        wgmma_wait<0>();
        fence_operand(unscaled);
        if (last) this->release(state);
#pragma unroll
        for (int i = 0; i < half_rows / 2; ++i) {
          acc[block][i] = fmaf(unscaled[i], factors[i / (half_rows / 4)][i / 2 % 2], acc[block][i]);
          fence_operand(acc[block][i]);
        }
      }
    } while (left > 0);
  }

 private:
  template <int SlotBlocks>
  struct Scales {
    /// Of the first 64 of the warpgroup's rows, and of the others.
    float weights[2];
    float slots[2 * SlotBlocks];
  };

  template <int SlotBlocks>
  __device__ __forceinline__ Scales<SlotBlocks> read_scales(const Stage<Decoder>& stage) {
    Scales<SlotBlocks> scales;
#pragma unroll
    for (int i = 0; i < 2; ++i) scales.weights[i] = weight_scales_[gated_ ? i : warp_ / 4];
    weight_scales_ += 2;
#pragma unroll
    for (int i = 0; i < 2 * SlotBlocks; ++i) scales.slots[i] = stage.input_scales[slot_of(warp_, i)];
    return scales;
  }

  __device__ __forceinline__ void issue_k_tile(const Stage<Decoder>& stage, int block,
                                               BlockAccumulators& unscaled) const {
    const uint64_t inputs = smem_descriptor(shared_address(stage.inputs[0][block * block_slots]));
    const uint64_t weights = smem_descriptor(shared_address(stage.weights[warp_ / 4 * half_rows]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < k_tile_blocks; ++step) {
      wgmma_ss<DType::e4m3>(unscaled, advance_descriptor(inputs, step * block_columns),
                            advance_descriptor(weights, step * block_columns), step > 0);
    }
    wgmma_commit();
  }

  /// Those of the next stage to be read.
  const float* weight_scales_;
  bool gated_;
  int warp_;
};

}  // namespace turnout::gpu::sm90::prefill::slot_major
