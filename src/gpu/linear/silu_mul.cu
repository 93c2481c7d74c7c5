// silu(gate) * up, where `linear` does not fuse it. A thread takes eight values.
#include "gpu/linear/silu_mul.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int threads = 256;

template <DType Type>
__global__ void __launch_bounds__(threads) silu_mul_kernel(const __grid_constant__ SiluMulCall call) {
  griddepcontrol_launch_dependents();
  const int vectors = call.columns / 8;
  const int token_blocks = ceil_div(vectors, threads);
  griddepcontrol_wait();
  for (int64_t block = blockIdx.x; block < int64_t{call.tokens} * token_blocks; block += gridDim.x) {
    const int64_t token = block / token_blocks;
    const int vector = static_cast<int>(block - token * token_blocks) * threads + thread_index();
    if (vector >= vectors) continue;
    const uint16_t* row = call.gate_up.row(token);
    reinterpret_cast<uint4*>(call.out.row(token))[vector] =
        silu_mul_vector<Type>(load_vector(row, vector), load_vector(row, vectors + vector));
  }
}

}  // namespace

void silu_mul(const SiluMulCall& call) {
  const Launch shape{grid_blocks(int64_t{call.tokens} * ceil_div(call.columns / 8, threads)), threads, 0,
                     call.stream, Start::early};
  with_dtype(call.dtype, [&](auto type) {
    launch<silu_mul_kernel<type.value>>("launching the activation", shape, call);
  });
}

}  // namespace turnout::gpu
