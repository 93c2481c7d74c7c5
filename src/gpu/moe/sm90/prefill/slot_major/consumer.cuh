// The consumers of slot-major tiles. Each warpgroup takes 128 weight rows, as wgmma's N, by all the slots:
// 64 gate rows and their up rows, or a half of down's row tile.
#pragma once

#include "gpu/moe/sm90/prefill/slot_major/epilogue.cuh"

namespace turnout::gpu::sm90::prefill::slot_major {

template <class Decoder>
__device__ __forceinline__ void run_consumer(const Params& params, SharedStorage<Decoder>& shared, int warp) {
  typename Config<Decoder>::State state;
  int amax_buffer = 0;
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    Mainloop<Decoder> mainloop(shared, state, params.gemms[uniform(work.gemm)], work, warp);
    const auto run_tile = [&]<int SlotBlocks>(int row_tile) TURNOUT_INLINE {
      BlockAccumulators acc[SlotBlocks] = {};
      mainloop.multiply(acc);
      const Epilogue<Decoder> epilogue{params, shared, work, row_tile, warp};
      if (uniform(work.gemm) == gate_up_gemm) {
        epilogue.store_gate_up(acc, amax_buffer ^= 1);
      } else {
        epilogue.store_down(acc);
      }
      // With no block of its own here, ptxas takes the pipeline's state for divergent.
      sync_wave();
    };
#pragma unroll 1
    for (int row_tile = uniform(work.first_tile); row_tile < uniform(work.end_tile); ++row_tile) {
      if (uniform(work.count) > block_slots) {
        run_tile.template operator()<2>(row_tile);
      } else {
        run_tile.template operator()<1>(row_tile);
      }
    }
  });
}

}  // namespace turnout::gpu::sm90::prefill::slot_major
