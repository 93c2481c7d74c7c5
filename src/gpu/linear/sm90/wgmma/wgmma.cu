// `linear` by wgmma, in any format, for more than a few tokens and for transposed weights.
//
// Tile: up to 320 weight rows by up to 64 tokens. A cluster's blocks split K, and add their partial sums in a
//   fixed order through each other's shared memory.
// Warp roles: up to 5 consumer warpgroups; 2 producers load weights and x by TMA; 1 prefetches weights to L2
//   while the previous kernel still runs. For quantised weights, that one and another put x in the decoder's
//   order.
// Shared memory: mostly about 110 KiB, so that a small kernel's block fits beside this one.
// Bound: memory bandwidth, and L2's for the reads of x; for quantised weights, decoding.
#include <bit>
#include <numeric>

#include "gpu/linear/sm90/placement.h"
#include "gpu/linear/sm90/wgmma/epilogue.cuh"
#include "gpu/linear/sm90/wgmma/mainloop.cuh"
#include "gpu/linear/sm90/wgmma/producer.cuh"
#include "gpu/pipeline/named_barrier.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::linear_wgmma {
namespace {

enum class Barrier : uint8_t { consumers = 1 };

/// The warps that follow the consumers. For quantised weights, the last two reorder x.
enum class Role : uint8_t { load_weights, load_x, prefetch, reorder };

/// Once the cluster's barrier has passed, every block's mbarriers and room for the partial sums are ready.
template <class C>
__device__ __forceinline__ void run_consumer(const Params& params, SharedStorage& shared,
                                             const WorkTile& work, int warp) {
  const Tiling& tiling = params.tiling;
  const bool reuses_stages = params.layout.partials_offset == 0;
  if (tiling.splits > 1 && !reuses_stages) cluster_arrive_relaxed();
  Mainloop<C> mainloop(params, shared, work, warp);
  mainloop.wait_for_previous_kernel();
  if (tiling.splits > 1 && !reuses_stages) cluster_wait();
  Epilogue<C> epilogue(params, shared, work, warp);
  Accumulators<C> acc = {};
  mainloop.run(acc);
  if (reuses_stages && tiling.splits > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  } else if (reuses_stages) {
    NamedBarrier(Barrier::consumers).sync(tiling.warpgroups * warpgroup_size);
  }
  epilogue.run(acc);
}

template <class C>
__device__ __forceinline__ void run_other_warp(const Params& params, SharedStorage& shared,
                                               const WorkTile& work, Role role) {
  if (params.tiling.splits > 1) cluster_arrive_relaxed();
  if (role == Role::load_weights) {
    if (elect_one()) load_weights<C>(params, shared, work);
  } else if (role == Role::load_x) {
    if (elect_one()) load_x<C>(params, shared, work);
  } else {
    if (role == Role::prefetch) prefetch_weights<C>(params, shared, work);
    if constexpr (!C::is_dense) reorder_x<C>(params, shared, work.steps, role == Role::prefetch ? 1 : 0);
  }
  __syncwarp();
  // No warp exits between its arrival and the barrier's end, where it might count twice.
  if (params.tiling.splits > 1) cluster_wait();
}

template <class C>
__global__ void __launch_bounds__(C::max_threads, C::is_dense ? 2 : 1)
    linear_wgmma_kernel(const __grid_constant__ Params params) {
  // Through a shuffle, or ptxas would work the address out again in every loop.
  auto& shared = *static_cast<SharedStorage*>(__cvta_shared_to_generic(
      static_cast<uint32_t>(uniform(static_cast<int>(shared_address(&tile_storage<SharedStorage>()))))));
  const int warp = warp_index();
  const int consumers = params.tiling.warpgroups * warpgroup_size;
  // Lanes that initialised barriers side by side would take turns, each with a fence.
  if (elect_one()) {
    shared.summed[warp].initialize(1);
    if (warp == 0) shared.pipeline.initialize(C::is_dense ? 2 : 1 + reorder_threads, consumers);
    if (warp == 1) {
      prefetch_tensor_map(params.weight_map);
      prefetch_tensor_map(params.x_map);
      shared.started.initialize(1);
      if constexpr (!C::is_dense) {
        shared.scales_requested.initialize(consumers);
#pragma unroll
        for (int stage = 0; stage < max_stages; ++stage) shared.x_loaded[stage].initialize(1);
      }
    }
  }
  fence_barrier_init();
  const WorkTile work = params.work_tile();
  __syncthreads();
  const int role = warp - consumers / warp_size;
  if (role < 0) return run_consumer<C>(params, shared, work, warp);
  run_other_warp<C>(params, shared, work, static_cast<Role>(role));
}

/// Decoding starts when a block's first stage arrives, and that queues behind the other blocks' pipelines.
/// With 200 KiB, 20 MB of 4-bit weights take 1.5 us longer.
constexpr int quantised_pipeline_bytes = 50 * 1024;
/// Prefetching them all is 1% slower.
constexpr int quantised_prefetch_steps = 4;

/// With about half of an SM's, another block fits beside this one. Many long tiles gain 2% from all of it.
int dense_shared_bytes(const Tiling& tiling, const DeviceFacts& device) {
  if (tiling.blocks <= device.multiprocessors) return 112 * 1024;
  return (tiling.steps < 32 ? 108 : 200) * 1024;
}

/// Returns the bytes that all the warps' scales take.
int lay_out_scales(const WeightData& weight, const Tiling& tiling, Layout& layout) {
  const int width = weight.block_columns;
  const int step_scales =
      BlockScales::of(weight).covers_k_tile ? 1 : k_tile_columns / std::gcd(width, k_tile_columns);
  const int step_bytes = step_scales * size_of(weight.scales.dtype);
  layout.chunk_steps = std::min(tiling.steps, max_chunk_row_bytes / step_bytes);
  // One more vector, since a row may start within one, and an odd number against bank conflicts.
  layout.scale_row_bytes = 16 * ((ceil_div(layout.chunk_steps * step_bytes, 16) + 1) | 1);
  layout.zeros_offset = tiling.warpgroups * warpgroup_rows * layout.scale_row_bytes;
  layout.chunk_bytes = layout.zeros_offset * (traits_of(weight.format).has_zero_points ? 2 : 1);
  return layout.chunk_bytes * (tiling.steps > layout.chunk_steps ? 2 : 1);
}

Layout layout_of(const LinearCall& call, const Tiling& tiling) {
  const WeightData& weight = *call.problem.weight;
  const bool is_dense = !traits_of(weight.format).has_scales;
  Layout layout{};
  layout.stage_bytes = round_up(tiling.x_bytes + tiling.weight_bytes, 1024);
  const int scales_bytes = is_dense ? 0 : lay_out_scales(weight, tiling, layout);
  const auto stages_in = [&](int bytes) {
    return std::min(std::clamp(bytes / layout.stage_bytes, 3, max_stages), tiling.steps);
  };
  const int budget = is_dense ? dense_shared_bytes(tiling, call.device) : quantised_pipeline_bytes;
  const int own_partials_bytes = is_dense ? tiling.partials_bytes() : 0;
  // Reusing the stages costs a barrier, up to 0.6 us, so it is only for a pipeline that would be too short.
  const bool reuses_stages = is_dense && stages_in(budget - own_partials_bytes) < std::min(tiling.steps, 5);
  layout.stages = stages_in(budget - (reuses_stages ? 0 : own_partials_bytes));
  const int stages_bytes = layout.stages * layout.stage_bytes;
  layout.partials_offset = reuses_stages ? 0 : stages_bytes;
  layout.scales_offset = std::max(stages_bytes, layout.partials_offset + tiling.partials_bytes());
  // A wgmma reads its whole width of x, and 64 dense rows, whatever the tile has.
  const int overrun = x_box_bytes * (is_dense ? tiling.warpgroups * warpgroup_rows - tiling.rows
                                              : tiling.width - tiling.tokens);
  layout.bytes = std::max(layout.scales_offset + scales_bytes, stages_bytes + overrun);
  return layout;
}

Prefetch prefetch_of(const LinearCall& call, const Tiling& tiling, const Layout& layout) {
  const WeightData& weight = *call.problem.weight;
  const int bits = traits_of(weight.format).bits;
  const int step_bytes = step_columns(bits) * bits / 8;
  const int early_steps = call.weight_ready ? layout.stages : 0;
  int steps = tiling.steps - early_steps;
  if (bits < 16) steps = std::min(steps, quantised_prefetch_steps);
  if (is_transposed(weight))
    return {RowPrefetch(steps > 0 ? weight.rows / 2 * 4 : 0, 2 * weight.column_stride), 0, 0, true};
  const int bytes = std::min(steps * step_bytes, weight.row_bytes());
  return {RowPrefetch(bytes, weight.values.row_stride), early_steps * step_bytes, weight.row_bytes() - bytes,
          early_steps + steps == tiling.steps};
}

const uint8_t* last_vector(const WeightData& weight, const ByteRows& scales, int element_bytes) {
  if (scales.data == nullptr) return nullptr;
  const uint8_t* end = scales.row(weight.experts - 1, (weight.rows - 1) / weight.block_rows) +
                       int64_t{ceil_div(weight.columns, weight.block_columns)} * element_bytes;
  return end - reinterpret_cast<uintptr_t>(end) % 16;
}

CUtensorMap x_map_of(const LinearCall& call, int loaded_tokens, bool tokens_repeat) {
  const HeadRows& x = call.x;
  const WeightData& weight = *call.problem.weight;
  const auto stride = [](int size, int64_t bytes) { return size > 1 ? bytes : 16; };
  const int tokens = tokens_repeat ? 1 : call.problem.tokens;
  const int matrices = x.head_stride == 0 ? 1 : weight.experts;
  return swizzled_tensor_map(x.data, {int64_t{2} * weight.columns, tokens, matrices, 1},
                             {stride(tokens, x.token_stride), stride(matrices, x.head_stride), 16},
                             {x_box_bytes, tokens_repeat ? 1 : loaded_tokens, 1});
}

Params params_of(const LinearCall& call) {
  const LinearProblem& problem = call.problem;
  const WeightData& weight = *problem.weight;
  const LinearOutput& out = call.out;
  const Tiling tiling = Tiling::of(problem, call.device);
  const int bits = traits_of(weight.format).bits;
  const bool transposed = is_transposed(weight);
  const int64_t line_stride = transposed ? 2 * weight.column_stride : weight.values.row_stride;
  const int line_bytes = transposed ? 2 * weight.rows : weight.row_bytes();
  const int64_t matrix_stride = weight.experts > 1 ? weight.values.expert_stride : line_stride;
  const int box_rows = transposed ? warpgroup_rows : tiling.rows / ceil_div(tiling.rows, max_box_rows);
  const Layout layout = layout_of(call, tiling);
  const int loaded_tokens = std::min(problem.tokens, tiling.tokens);
  const bool tokens_repeat = problem.tokens > 1 && call.x.token_stride == 0;
  return {
      swizzled_tensor_map(
          weight.values.data, {line_bytes, transposed ? weight.columns : weight.rows, weight.experts, 1},
          {line_stride, matrix_stride, matrix_stride}, {step_columns(bits) * bits / 8, box_rows, 1}),
      x_map_of(call, loaded_tokens, tokens_repeat),
      tiling,
      layout,
      std::countr_zero<unsigned>(tiling.splits),
      FastDivmod(tiling.token_groups),
      FastDivmod(tiling.row_groups),
      ceil_div(weight.columns, step_columns(bits)),
      box_rows,
      problem.tokens,
      loaded_tokens,
      tokens_repeat,
      call.x.head_stride == 0,
      call.weight_ready,
      out.dtype != DType::fp32 && out.bias.row_stride == 0 &&
          (reinterpret_cast<intptr_t>(out.data) / 2 | out.token_stride | out.matrix_stride | weight.rows) %
                  4 ==
              0,
      out,
      weight,
      BlockScales::of(weight),
      prefetch_of(call, tiling, layout),
      {last_vector(weight, weight.scales, size_of(weight.scales.dtype)),
       last_vector(weight, weight.zeros, 1)}};
}

template <class C>
void start(const LinearCall& call, const Params& params) {
  const Tiling& tiling = params.tiling;
  const Launch shape{static_cast<int>(tiling.blocks),
                     tiling.warpgroups * warpgroup_size + C::other_threads,
                     spreading_shared_bytes(call, tiling.blocks, sizeof(SharedStorage) + params.layout.bytes),
                     call.stream,
                     Start::early,
                     tiling.splits};
  launch<linear_wgmma_kernel<C>>("launching the linear kernel", shape, params);
}

}  // namespace

void run(const LinearCall& call) {
  const Params params = params_of(call);
  const int width = params.tiling.width;
  with_decoder(params.weight.format, call.problem.dtype, [&]<class Decoder>(Decoder) {
    if constexpr (Decoder::scaling != Scaling::none) {
      if (width == 16) return start<Config<Decoder, 16>>(call, params);
    } else if (is_transposed(params.weight)) {
      if (width == 32) return start<Config<Decoder, 32, true>>(call, params);
      return start<Config<Decoder, 64, true>>(call, params);
    }
    if (width == 32) return start<Config<Decoder, 32>>(call, params);
    start<Config<Decoder, 64>>(call, params);
  });
}

}  // namespace turnout::gpu::sm90::linear_wgmma
