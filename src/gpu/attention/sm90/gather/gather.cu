// Sparse MLA by mma for a prefill of few heads, over DeepSeek-V4's rows in bf16.
//
// Tile: one token's heads by 16 keys. A block takes one token, and four blocks share an SM.
// Warp roles: two equal warps. Each copies half the columns of every row, and runs both GEMMs on them. They
//   exchange their parts of the scores.
// Shared memory: three stages of 16 KiB, and 4 KiB for that exchange.
// Bound: the latency of a tile's steps, which registers let only eight warps hide. L2 is the next.
#include "gpu/attention/sm90/epilogue.cuh"
#include "gpu/attention/sm90/gather/loader.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::gather {
namespace {

/// One `ldmatrix` takes 16 columns.
constexpr int steps = half_bytes / (2 * vector_bytes);

using TileSoftmax = Softmax<tile_keys, DType::bf16>;
using Scores = TileSoftmax::Scores;
using Queries = uint32_t[steps][4];
using Acc = float[half_bytes / 4];

template <int Count>
__device__ __forceinline__ auto& four_of(float (&values)[Count], int index) {
  return reinterpret_cast<float(&)[4]>(values[4 * index]);
}

__device__ Split whole_token(const HopperParams& params, int end) {
  return {.rows = {.first_token = block_token(), .count = params.problem.heads},
          .request = block_token(),
          .first_position = end - 1,
          .keys = {0, end},
          .is_first = true};
}

__device__ __forceinline__ void gemm_qk(Scores& scores, const Queries& queries, RowReader keys) {
  // Two sums, since each mma waits for the previous one of its own.
  Scores odd = {};
#pragma unroll
  for (int step = 0; step < steps; ++step) {
    uint32_t words[4];
    ldmatrix(words, keys.address(step));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      mma<DType::bf16>(four_of(step % 2 == 0 ? scores : odd, i), queries[step], words[i], words[i + 2]);
  }
#pragma unroll
  for (int i = 0; i < tile_keys / 2; ++i) scores[i] += odd[i];
}

__device__ __forceinline__ void gemm_pv(Acc& acc, const Scores& scores, RowReader values) {
  uint32_t probs[4];
  TileSoftmax::pack(scores, 0, probs);
#pragma unroll
  for (int step = 0; step < steps; ++step) {
    uint32_t words[4];
    ldmatrix_trans(words, values.address(step));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      mma<DType::bf16>(four_of(acc, 2 * step + i), probs, words[2 * i], words[2 * i + 1]);
  }
}

__global__ void __launch_bounds__(threads, blocks_per_sm)
    gather_kernel(const __grid_constant__ HopperParams params) {
  auto& shared = tile_storage<SharedStorage>();
  griddepcontrol_wait();
  const int half = warp_index();
  Loader loader(params, shared, half);
  const int end = uniform(params.lists[params.problem.extra_start > 0 ? 1 : 0].end(block_token()));
  loader.start(end);
  __syncthreads();
#pragma unroll 1
  for (int tile = 0; tile < stages - 1; ++tile) loader.load(tile);
  Queries queries;
  const RowReader heads(shared, query_stage, ~(~0U << params.problem.heads), half);
#pragma unroll
  for (int step = 0; step < steps; ++step) ldmatrix(queries[step], heads.address(step));
  TileSoftmax softmax(params, whole_token(params, end), 0);
  Acc acc = {};
  const int tiles = ceil_div(end, tile_keys);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    cp_async_wait<stages - 2>();
    __syncwarp();
    const KeyMask<tile_keys> mask = shared.mask_of(tile);
    const RowReader keys(shared, stage_of(tile), mask.words[0], half);
    Scores scores = {};
    gemm_qk(scores, queries, keys);
    auto& parts = shared.scores[tile % 2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      parts[half][i][lane_index()] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
    __syncthreads();
    const float4 others[2] = {parts[half ^ 1][0][lane_index()], parts[half ^ 1][1][lane_index()]};
    loader.load(tile + stages - 1);
    // A sum of two has the same bits in both warps, which must agree on the softmax.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto& four = four_of(scores, i);
      four[0] += others[i].x, four[1] += others[i].y, four[2] += others[i].z, four[3] += others[i].w;
    }
    softmax.update_max<false>(params, scores, mask).apply(acc);
    softmax.exponentiate(scores, 0);
    gemm_pv(acc, scores, keys);
  }
  cp_async_wait_all();
  const Split split = whole_token(params, 0);
  float lses[2];
  const RowFactors factors = softmax.finalize(params, split, 0, params.value_scale.of(0), lses);
  store_split<DType::bf16>(params, split, 0, half * half_bytes / 2, acc, factors, half == 0 ? lses : nullptr);
}

}  // namespace

void run(const AttentionCall& call) {
  const auto schedule =
      StreamKSchedule::of(call.problem, call.requests, {max_heads, tile_keys}, call.device.multiprocessors);
  launch<gather_kernel>("launching the gather kernel",
                        {call.problem.tokens, threads, sizeof(SharedStorage), call.stream, Start::early},
                        HopperParams::of(call, schedule));
}

}  // namespace turnout::gpu::sm90::gather
