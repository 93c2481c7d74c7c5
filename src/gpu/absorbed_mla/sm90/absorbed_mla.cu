// MLA for a few tokens in three launches: the cache write and the product with key_up; attention; then the
// merge and the product with value_up.
//
// Tile: 16 heads by 32 keys. Up to 128 blocks share a token's keys.
// Warp roles: all alike.
// Shared memory: attention has the queries and two stages of keys, 97 KiB.
// Bound: latency. So each kernel has its weights or its keys on chip before the one before it ends.
#include "gpu/absorbed_mla/sm90/attention.cuh"
#include "gpu/absorbed_mla/sm90/products.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::sm90::absorbed_mla {

void run(const AbsorbedMlaCall& call) {
  const AbsorbedMlaProblem& problem = call.problem;
  const Params params{problem,
                      call.write,
                      call.q_nope,
                      call.key_up,
                      call.value_up,
                      call.requests,
                      FastDivmod(call.write.page_size),
                      call.scale * log2_e,
                      splits_of(problem),
                      call.region<uint4>(Region::inputs),
                      call.region<uint4>(Region::partial_outputs),
                      call.region<float>(Region::partial_lses),
                      call.out};
  const auto grid = [&](int token_blocks, size_t shared_bytes = 0) {
    return Launch{problem.tokens * token_blocks, threads, shared_bytes, call.stream, Start::early};
  };
  with_dtype(call.write.dtype, [&](auto type) {
    constexpr const char* name = "launching MLA's short kernels";
    launch<absorb_kernel<type.value>>(name, grid(1 + problem.heads * head_blocks), params);
    launch<attention_kernel<type.value>>(name, grid(params.splits, sizeof(SharedStorage)), params);
    launch<value_kernel<type.value>>(name, grid(problem.heads * head_blocks), params);
  });
}

}  // namespace turnout::gpu::sm90::absorbed_mla
