// `linear` by mma, for few tokens and any format.
//
// Tile: up to 48 weight rows, the mma's A operand, by 8 tokens. The host chooses the rows so that
//   all SMs get as many.
// Warp roles: 8 consumers split K, each with a TMA pipeline of its own, and add their partial sums in a fixed
//   order; 1 prefetches weights to L2 while the previous kernel still runs.
// Shared memory: up to 100 KiB of stages, so that attention's or a router's block fits beside this one.
// Bound: memory bandwidth, or L2's where the prefetch has had time.
#include "gpu/linear/output.cuh"
#include "gpu/linear/sm90/mma/loader.cuh"
#include "gpu/linear/sm90/mma/mainloop.cuh"
#include "gpu/linear/sm90/mma/prologue.cuh"
#include "gpu/linear/sm90/placement.h"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::linear_mma {
namespace {

/// Adds the warps' partial sums of one work tile, and stores them.
template <class C>
class Epilogue {
 public:
  /// Starts the load of this thread's first bias.
  __device__ Epilogue(const Params& params, const WorkTile& work)
      : params_(params), work_(work), first_bias_(bias_of(thread_index())) {}

  __device__ __forceinline__ void run(const SharedMemory& shared, int warp,
                                      const typename Mainloop<C>::Accumulators& acc) const {
    const Tiling& tiling = params_.tiling;
    const int warp_stride = min(params_.tokens, tile_tokens) * tiling.partial_stride;
    float* own =
        shared.partials() + warp * warp_stride + lane_index() % 4 * 2 * tiling.partial_stride + own_row();
#pragma unroll
    for (int i = 0; i < 2 * row_tiles; ++i) {
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        if (8 * i < tiling.rows && token + lane_index() % 4 * 2 < tokens())
          own[token * tiling.partial_stride + 8 * i] = acc[i / 2][i % 2 * 2 + token];
      }
    }
    sync_consumers();
    uint32_t bias = first_bias_;
#pragma unroll 1
    for (int index = thread_index(); index < tokens() * tiling.rows; index += consumer_threads) {
      const uint32_t next_bias = bias_of(index + consumer_threads);
      const int token = params_.rows.divide(index);
      const int row = index - token * tiling.rows;
      float sum = 0;
#pragma unroll
      for (int other = 0; other < consumer_warps; ++other)
        sum += shared.partials()[other * warp_stride + token * tiling.partial_stride + row];
      if (row < params_.tiling.rows_from(work_.first_row)) {
        sum *= C::Decoder::output_factor;
        if constexpr (C::Decoder::has_global_scale)
          sum *= params_.weight.row_scale(work_.matrix, work_.first_row + row);
        store_output(params_.out,
                     params_.out.index(work_.first_token + token, work_.matrix, work_.first_row + row), sum,
                     bias);
      }
      bias = next_bias;
    }
  }

 private:
  [[nodiscard]] __device__ int tokens() const { return min(params_.tokens - work_.first_token, tile_tokens); }

  [[nodiscard]] __device__ uint32_t bias_of(int index) const {
    const int token = params_.rows.divide(index);
    const int row = index - token * params_.tiling.rows;
    return token < tokens() && row < params_.tiling.rows_from(work_.first_row)
               ? bias_bits(params_.out, work_.first_token + token, work_.first_row + row)
               : 0;
  }

  const Params& params_;
  WorkTile work_;
  uint32_t first_bias_;
};

template <class C>
__device__ __forceinline__ void run_consumer(const Params& params, const SharedMemory& shared, int warp) {
  const Tiling& tiling = params.tiling;
  WeightLoader<C> loader(params, shared, warp);
  const auto fill_pipeline = [&]() TURNOUT_INLINE {
#pragma unroll 1
    for (int stage = 0; stage < tiling.stages; ++stage) loader.load(stage);
  };
  const auto start_weights = [&]() TURNOUT_INLINE {
    if (!params.weight_ready) fill_pipeline();
  };
  const auto wait = [&]() TURNOUT_INLINE {
    griddepcontrol_wait();
    if (thread_index() == 0) shared.barriers().started.arrive();
  };
  if (params.weight_ready) fill_pipeline();
  const bool fused = params.step != InputStep::none;
  if (fused) run_prologue<C::Decoder::dtype>(params, shared, warp, wait, start_weights);
  PipelineState<max_stages> state;
#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x); index < params.work_tiles; index += gridDim.x) {
    const WorkTile work = params.work_tile(index);
    const Mainloop<C> mainloop(
        params, work,
        fused ? reinterpret_cast<const uint8_t*>(shared.inputs()) : params.x.row(0, work.matrix),
        fused ? 2 * params.weight.columns : params.x.token_stride);
    typename Mainloop<C>::Operands fetched;
    const bool is_first = index == static_cast<int>(blockIdx.x);
    if (is_first && !fused) wait();
    mainloop.fetch(warp, fetched);
    if (is_first && !fused) start_weights();
    const Epilogue<C> epilogue(params, work);
    typename Mainloop<C>::Accumulators acc = {};
#pragma unroll 1
    for (int step = warp; step < tiling.steps; step += consumer_warps, state.advance(tiling.stages)) {
      const auto operands = Mainloop<C>::take(fetched);
      mainloop.fetch(step + consumer_warps, fetched);
      shared.barriers().full[warp][state.index].wait(state.phase);
      mainloop.multiply(shared.stage(warp, state.index), operands, acc);
      // Every lane's reads of the stage have ended, since the mmas took them.
      __syncwarp();
      loader.load(state.index);
    }
    if (!is_first) sync_consumers();  // the previous tile's partial sums have been read
    epilogue.run(shared, warp, acc);
  }
}

template <class C>
__global__ void __maxnreg__(C::registers) linear_mma_kernel(const __grid_constant__ Params params) {
  const SharedMemory shared(params.tiling);
  const int warp = warp_index();
  if (warp < consumer_warps) {
    if (lane_index() < params.tiling.stages) shared.barriers().full[warp][lane_index()].initialize(1);
  } else if (lane_index() == 0) {
    shared.barriers().started.initialize(1);
    prefetch_tensor_map(params.map);
  }
  fence_barrier_init();
  __syncthreads();
  if (warp == consumer_warps) return prefetch_weights<C>(params, shared);
  run_consumer<C>(params, shared, warp);
}

}  // namespace

void run(const LinearCall& call) {
  const LinearProblem& problem = call.problem;
  const WeightData& weight = *problem.weight;
  const ByteRows& values = weight.values;
  const int bits = traits_of(weight.format).bits;
  const Tiling tiling = Tiling::of(problem, call.device);
  const int step_bytes = step_columns(bits) * bits / 8;
  const int early_bytes =
      call.weight_ready ? std::min(tiling.stages * consumer_warps * step_bytes, weight.row_bytes()) : 0;
  const Params params{
      swizzled_tensor_map(values.data, {weight.row_bytes(), weight.rows, weight.experts, 1},
                          {values.row_stride, weight.experts > 1 ? values.expert_stride : values.row_stride,
                           values.row_stride},
                          {step_bytes, tiling.rows, 1}),
      weight,
      BlockScales::of(weight),
      tiling,
      FastDivmod(tiling.token_groups),
      FastDivmod(tiling.row_groups),
      FastDivmod(tiling.rows),
      static_cast<int>(tiling.work_tiles),
      problem.tokens,
      problem.step,
      call.x,
      call.norm,
      call.silu_mul.gate_up,
      call.out,
      call.weight_ready,
      early_bytes,
      RowPrefetch((weight.row_bytes() - early_bytes) / 4 * 4, values.row_stride),
      RowPrefetch(weight.row_bytes() / 4 * 4, values.row_stride)};
  const Launch shape{tiling.blocks, consumer_threads + warp_size,
                     spreading_shared_bytes(call, tiling.blocks, tiling.barriers_offset + sizeof(Barriers)),
                     call.stream, Start::early};
  with_decoder(weight.format, problem.dtype, [&]<class Decoder>(Decoder) {
    launch<linear_mma_kernel<Config<Decoder>>>("launching the linear kernel", shape, params);
  });
}

}  // namespace turnout::gpu::sm90::linear_mma
