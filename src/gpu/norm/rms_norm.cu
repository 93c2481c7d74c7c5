// RMSNorm. A block takes a token. Memory bounds a large batch, and the latency of one load a small one.
#include "gpu/norm/rms_norm.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 8;

template <DType Type, int Held>
__global__ void __launch_bounds__(warps* warp_size) norm_kernel(const __grid_constant__ NormCall call) {
  __shared__ float warp_squares[warps];
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  for (int token = static_cast<int>(blockIdx.x); token < call.tokens; token += static_cast<int>(gridDim.x)) {
    RowNorm<Type, true, Held> norm(call, token, thread_index(), warps * warp_size);
    norm.start_loads();
    const float own = norm.warp_squares();
    if (lane_index() == 0) warp_squares[thread_index() / warp_size] = own;
    __syncthreads();
    float squares = 0;
#pragma unroll
    for (const float each : warp_squares) squares += each;
    norm.finish(squares, [&](int offset, uint4 sum, uint4 result) TURNOUT_INLINE {
      store_norm(call, token, thread_index() + offset, sum, result);
    });
    __syncthreads();
  }
}

}  // namespace

void rms_norm(const NormCall& call) {
  const Launch shape{grid_blocks(call.tokens), warps * warp_size, 0, call.stream, Start::early};
  with_dtype(call.dtype, [&](auto type) {
    // With fewer registers, an SM has the loads of more short rows in flight.
    constexpr const char* name = "launching the norm";
    if (call.columns <= 8 * shape.threads) return launch<norm_kernel<type.value, 1>>(name, shape, call);
    if (call.columns <= 16 * shape.threads) return launch<norm_kernel<type.value, 2>>(name, shape, call);
    launch<norm_kernel<type.value, 4>>(name, shape, call);
  });
}

}  // namespace turnout::gpu
