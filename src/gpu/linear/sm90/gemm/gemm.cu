// `linear` for many tokens and a dense weight. Under `batch_invariant` it has the wgmma kernel's bits: a
// block sums each of that kernel's splits of K from zero, and adds them in order.
//
// Tile: 192 tokens by 128 weight rows. Two sets of accumulators leave no registers for more.
// Warp roles: one thread loads by TMA; three consumer warpgroups have 64 tokens each. Blocks are persistent.
// Shared memory: five stages of 64 columns, 200 KiB.
// Bound: the tensor cores, and their reads of shared memory.
#include "gpu/linear/output.cuh"
#include "gpu/linear/sm90/gemm/plan.h"
#include "gpu/pipeline/pipeline.cuh"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"
#include "gpu/ptx/wgmma.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/quad_transpose.cuh"
#include "gpu/runtime/shared_memory.cuh"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::linear_gemm {
namespace {

constexpr int consumer_tokens = 64;
constexpr int consumers = tile_tokens / consumer_tokens;
constexpr int threads = (1 + consumers) * warpgroup_size;
constexpr int stages = 5;
constexpr int step_columns = linear_wgmma::step_columns(16);
constexpr int step_bytes = 2 * step_columns;
/// Tiles go through a band of this many tiles of tokens at a time, whose x stays in L2.
constexpr int band_tiles = 8;

using Accumulators = float[tile_rows / 2];

struct alignas(1024) SharedStorage {
  struct Stage {
    uint8_t x[consumers][consumer_tokens * step_bytes];
    uint8_t weights[tile_rows * step_bytes];
  } buffer[stages];
  Pipeline<stages> pipeline;
};

struct WorkTile {
  int first_token;
  int first_row;
};

struct Params {
  CUtensorMap x_map;
  CUtensorMap weight_map;
  int tokens;
  int rows;
  int tiles;
  int steps;
  int split_steps;
  /// Its rows are whole, aligned runs of eight 16-bit values, and all tokens have the same bias.
  bool out_is_plain;
  LinearOutput out;

  [[nodiscard]] __device__ WorkTile work_tile(int index) const {
    const int each_band = band_tiles * ceil_div(rows, tile_rows);
    const int first = index / each_band * band_tiles;
    const int width = min(ceil_div(tokens, tile_tokens) - first, band_tiles);
    return {(first + index % each_band % width) * tile_tokens, index % each_band / width * tile_rows};
  }
};

__device__ __forceinline__ void produce(const Params& params, SharedStorage& shared) {
  PipelineState<stages> state;
  for (int index = static_cast<int>(blockIdx.x); index < params.tiles; index += static_cast<int>(gridDim.x)) {
    const WorkTile work = params.work_tile(index);
    for (int step = 0; step < params.steps; ++step, state.advance()) {
      shared.pipeline.producer_acquire(state);
      Mbarrier& full = shared.pipeline.full_barrier(state);
      auto& stage = shared.buffer[state.index];
      full.arrive_expect_tx(sizeof stage);
      tma_load(shared_address(stage.x), params.x_map, {step * step_bytes, work.first_token, 0, 0}, full,
               evict_normal_policy());
      tma_load(shared_address(stage.weights), params.weight_map, {step * step_bytes, work.first_row, 0, 0},
               full, evict_normal_policy());
    }
  }
}

/// Each step waits for its wgmmas, and the other warpgroups fill the gap.
template <DType Type>
__device__ __forceinline__ void mainloop(const Params& params, SharedStorage& shared, int consumer,
                                         PipelineState<stages>& state, Accumulators& sums) {
#pragma unroll 1
  for (int left = params.steps; left > 0; left -= params.split_steps) {
    Accumulators acc = {};
#pragma unroll 1
    for (int step = min(left, params.split_steps); step > 0; --step, state.advance()) {
      const auto& stage = shared.buffer[state.index];
      const uint64_t x = smem_descriptor(shared_address(stage.x[consumer]));
      const uint64_t weights = smem_descriptor(shared_address(stage.weights));
      shared.pipeline.consumer_wait(state);
      fence_operand(acc);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < step_columns / 16; ++k)
        wgmma_ss<Type>(acc, advance_descriptor(x, 32 * k), advance_descriptor(weights, 32 * k), true);
      wgmma_commit();
      wgmma_wait<0>();
      fence_operand(acc);
      shared.pipeline.consumer_release(state);
    }
#pragma unroll
    for (int i = 0; i < tile_rows / 2; ++i) sums[i] += acc[i];
  }
}

/// This thread has `token` and the eighth after it. Lane i has the `biases` of rows i, 32 + i and so on.
template <DType Type>
__device__ __forceinline__ void store_plain(const Params& params, int token, int first_row,
                                            const Accumulators& sums, const uint32_t (&biases)[4]) {
  const int own_row = first_row + lane_index() % 4 * 8;
  uint16_t* to = static_cast<uint16_t*>(params.out.data) + params.out.index(token, 0, own_row);
#pragma unroll
  for (int group = 0; group < tile_rows / warp_size; ++group) {
    const float bias = float_of(biases[group], params.out.bias.dtype);
    uint32_t words[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int lane = 8 * i + lane_index() % 4 * 2;
      const float pair[2] = {shuffle(bias, lane), shuffle(bias, lane + 1)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int at = 16 * group + 4 * i + 2 * half;
        words[half][i] = Pair<Type>::pack(sums[at] + pair[0], sums[at + 1] + pair[1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      transpose_in_quads(words[half]);
      if (token + 8 * half < params.tokens && own_row + warp_size * group < params.rows) {
        *reinterpret_cast<uint4*>(to + 8 * half * params.out.token_stride + warp_size * group) = {
            words[half][0], words[half][1], words[half][2], words[half][3]};
      }
    }
  }
}

/// For any output. The sums move down as it goes, since a loop cannot index registers.
__device__ __forceinline__ void store_one_by_one(const Params& params, int first_token, int first_row,
                                                 Accumulators& sums) {
#pragma unroll 1
  for (int pair = first_row + lane_index() % 4 * 2; pair < first_row + tile_rows; pair += 8) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = first_token + i / 2 * 8;
      const int row = pair + i % 2;
      if (token < params.tokens && row < params.rows)
        store_output(params.out, params.out.index(token, 0, row), sums[i], bias_bits(params.out, token, row));
    }
#pragma unroll
    for (int i = 4; i < tile_rows / 2; ++i) sums[i - 4] = sums[i];
  }
}

template <DType Type>
__device__ __forceinline__ void consume(const Params& params, SharedStorage& shared, int warp) {
  PipelineState<stages> state;
  for (int index = static_cast<int>(blockIdx.x); index < params.tiles; index += static_cast<int>(gridDim.x)) {
    const WorkTile work = params.work_tile(index);
    uint32_t biases[tile_rows / warp_size];
#pragma unroll
    for (int group = 0; group < tile_rows / warp_size; ++group) {
      const int row = min(work.first_row + warp_size * group + lane_index(), params.rows - 1);
      biases[group] = params.out_is_plain ? bias_bits(params.out, 0, row) : 0;
    }
    Accumulators sums = {};
    mainloop<Type>(params, shared, warp / 4, state, sums);
    const int token = work.first_token + 16 * warp + lane_index() / 4;
    if (params.out_is_plain) {
      store_plain<Type>(params, token, work.first_row, sums, biases);
    } else {
      store_one_by_one(params, token, work.first_row, sums);
      __syncwarp();
    }
  }
}

template <DType Type>
__global__ void __launch_bounds__(threads, 1) linear_gemm_kernel(const __grid_constant__ Params params) {
  auto& shared = tile_storage<SharedStorage>();
  if (threadIdx.x == 0) {
    shared.pipeline.initialize(1, consumers * warpgroup_size);
    fence_barrier_init();
  }
  __syncthreads();
  griddepcontrol_wait();
  const int warp = warp_index() - warpgroup_size / warp_size;
  if (warp < 0) {
    setmaxnreg_dec<32>();
    if (warp == -1 && elect_one()) produce(params, shared);
  } else {
    setmaxnreg_inc<160>();
    consume<Type>(params, shared, warp);
  }
}

CUtensorMap map_of(const void* data, int columns, int lines, int64_t stride, int box_lines) {
  return swizzled_tensor_map(data, {int64_t{2} * columns, lines, 1, 1}, {stride, stride, stride},
                             {step_bytes, box_lines, 1});
}

}  // namespace

void run(const LinearCall& call) {
  const LinearProblem& problem = call.problem;
  const WeightData& weight = *problem.weight;
  const LinearOutput& out = call.out;
  const int steps = ceil_div(weight.columns, step_columns);
  const Params params{
      map_of(call.x.data, weight.columns, problem.tokens, call.x.token_stride, tile_tokens),
      map_of(weight.values.data, weight.columns, weight.rows, weight.values.row_stride, tile_rows),
      problem.tokens,
      weight.rows,
      static_cast<int>(tiles_of(problem)),
      steps,
      problem.batch_invariant ? linear_wgmma::Tiling::of(problem, call.device).steps : steps,
      out.dtype != DType::fp32 && out.bias.row_stride == 0 &&
          (reinterpret_cast<intptr_t>(out.data) / 2 | out.token_stride | weight.rows) % 8 == 0,
      out};
  const Launch shape{std::min(params.tiles, call.device.multiprocessors), threads, sizeof(SharedStorage),
                     call.stream, Start::early};
  with_dtype(problem.dtype, [&](auto type) {
    launch<linear_gemm_kernel<type.value>>("launching the linear kernel", shape, params);
  });
}

}  // namespace turnout::gpu::sm90::linear_gemm
