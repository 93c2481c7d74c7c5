// The input step, for a few tokens. Every block does all of it, into its shared memory.
#pragma once

#include "gpu/linear/silu_mul.cuh"
#include "gpu/linear/sm90/mma/storage.cuh"

namespace turnout::gpu::sm90::linear_mma {

/// The consumers call this. It calls `wait()` as late as it can. It calls `start_weights()` once its own
/// loads are on their way, since they would otherwise queue behind the weights'.
template <DType Type, class Wait, class StartWeights>
__device__ __forceinline__ void run_prologue(const Params& params, const SharedMemory& shared, int warp,
                                             Wait wait, StartWeights start_weights) {
  static_assert(max_fused_tokens == 4);
  constexpr int held = max_fused_values / (8 * consumer_threads);
  const int shift = params.tokens > 2 ? 2 : params.tokens - 1;
  const int row_warps = consumer_warps >> shift;
  const int threads = row_warps * warp_size;
  const int thread = thread_index() & (threads - 1);
  const int own_token = (warp << shift) / consumer_warps;
  const int token = min(own_token, params.tokens - 1);
  const int vectors = params.weight.columns / 8;
  uint4* inputs = shared.inputs() + token * vectors;
  if (params.step == InputStep::norm) {
    RowNorm<Type, false, held> norm(params.norm, token, thread, threads);
    wait();
    norm.start_loads();
    start_weights();
    float* warp_squares = shared.barriers().warp_squares;
    const float own = norm.warp_squares();
    if (lane_index() == 0) warp_squares[warp] = own;
    sync_consumers();
    float squares = 0;
#pragma unroll
    for (int other = 0; other < consumer_warps; ++other)
      squares += (other << shift) / consumer_warps == own_token ? warp_squares[other] : 0;
    norm.finish(squares, [&](int offset, uint4 sum, uint4 result) TURNOUT_INLINE {
      if (own_token != token) return;
      inputs[thread + offset] = result;
      if (blockIdx.x == gridDim.x - 1) store_norm(params.norm, token, thread + offset, sum, result);
    });
  } else {
    uint4 loaded[held][2] = {};
    wait();
#pragma unroll
    for (int i = 0; i < 2 * held; ++i) {
      if (const int vector = thread + i / 2 * threads; vector < vectors)
        loaded[i / 2][i % 2] = load_vector(params.gate_up.row(token), vector + i % 2 * vectors);
    }
    start_weights();
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if (const int vector = thread + i * threads; vector < vectors && own_token == token)
        inputs[vector] = silu_mul_vector<Type>(loaded[i][0], loaded[i][1]);
    }
  }
  sync_consumers();
}

}  // namespace turnout::gpu::sm90::linear_mma
