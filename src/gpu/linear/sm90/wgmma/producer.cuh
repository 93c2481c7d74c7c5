// The warps that feed the wgmma kernel's consumers.
#pragma once

#include "gpu/linear/sm90/wgmma/storage.cuh"

namespace turnout::gpu::sm90::linear_wgmma {

/// One thread calls this, and another `load_x`: one alone could not keep up with memory.
template <class C>
__device__ __forceinline__ void load_weights(const Params& params, SharedStorage& shared,
                                             const WorkTile& work) {
  const Tiling& tiling = params.tiling;
  const int stages = params.layout.stages;
  const uint64_t policy = tiling.token_groups > 1 ? evict_normal_policy() : evict_first_policy();
  if (!params.weight_ready) griddepcontrol_wait();
  State state;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, state.advance(stages)) {
    if (step >= stages) shared.pipeline.producer_acquire(state);
    // The scales would otherwise queue behind the whole pipeline.
    if (!C::is_dense && step == 2) shared.scales_requested.wait(0);
    Mbarrier& full = shared.pipeline.full_barrier(state);
    const uint32_t to = stage_address(params, shared, state) + tiling.x_bytes;
    const int byte = (work.first_step + step) * C::step_bytes;
    full.arrive_expect_tx(tiling.weight_bytes);
#pragma unroll
    for (int box = 0; box < C::max_boxes; ++box) {
      const int row = box * params.box_rows;
      const int first = work.first_row + row;
      if (box > 0 && row >= tiling.rows) break;
      tma_load(to + row * C::step_bytes, params.weight_map,
               {C::transposed ? 2 * first : byte, C::transposed ? byte / 2 : first, work.matrix, 0}, full,
               policy);
    }
  }
  // Memory will soon be idle, so the next kernel may start to prefetch.
  griddepcontrol_launch_dependents();
}

template <class C>
__device__ __forceinline__ void load_x(const Params& params, SharedStorage& shared, const WorkTile& work) {
  constexpr int boxes = 2 * C::columns / x_box_bytes;
  const Tiling& tiling = params.tiling;
  const int stages = params.layout.stages;
  const int first_token = params.tokens_repeat ? 0 : work.first_token;
  const int matrix = params.matrices_repeat ? 0 : work.matrix;
  griddepcontrol_wait();
  shared.started.arrive();
  State state;
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, state.advance(stages)) {
    if (step >= stages) shared.pipeline.producer_acquire(state);
    Mbarrier& loaded = C::is_dense ? shared.pipeline.full_barrier(state) : shared.x_loaded[state.index];
    const auto load = [&](int token) TURNOUT_INLINE {
#pragma unroll
      for (int box = 0; box < boxes; ++box) {
        tma_load(stage_address(params, shared, state) + (box * tiling.tokens + token) * x_box_bytes,
                 params.x_map,
                 {((work.first_step + step) * boxes + box) * x_box_bytes, first_token, matrix, 0}, loaded,
                 evict_normal_policy());
      }
    };
    loaded.arrive_expect_tx(params.loaded_tokens * boxes * x_box_bytes);
    load(0);
#pragma unroll 1
    for (int token = 1; params.tokens_repeat && token < params.loaded_tokens; ++token) load(token);
  }
}

/// It stops once the real loads begin, or it would fetch again what they have evicted.
template <class C>
__device__ __forceinline__ void prefetch_weights(const Params& params, SharedStorage& shared,
                                                 const WorkTile& work) {
  const WeightData& weight = params.weight;
  const int rows = min(params.tiling.rows, weight.rows - work.first_row);
  if (const Array2d& bias = params.out.bias; bias.data != nullptr && bias.row_stride == 0) {
    prefetch_to_l2(address_of(bias, 0, work.first_row + lane_index() * rows / warp_size));
  }
  const Prefetch& prefetch = params.prefetch;
  const uint8_t* from = weight.values.row(work.matrix, C::transposed ? 0 : work.first_row);
  int lines = rows;
  if constexpr (C::transposed) {
    // All of a matrix's blocks share out its columns.
    const int share = ceil_div(weight.columns, params.tiling.splits * params.tiling.row_groups);
    const int sharer = work.first_row / params.tiling.rows * params.tiling.splits + work.split;
    const int first = min(sharer * share, weight.columns);
    from += 2 * first * weight.column_stride;
    lines = min(share, weight.columns - first);
  } else {
    from += min(work.first_step * C::step_bytes + prefetch.skipped_bytes, prefetch.last_start);
  }
  const bool done =
      work.first_token > 0 || prefetch.lines.run(from, lines, [&] { return shared.started.test_wait(0); });
  if (done && prefetch.is_all) griddepcontrol_launch_dependents();
}

/// Puts each stage's x in the order in which the decoder gives a block's columns: pair j of a quad's lane t
/// multiplies word t of vector j. A thread takes one block of one token at a time.
template <class C>
__device__ __forceinline__ void reorder_x(const Params& params, SharedStorage& shared, int steps, int warp) {
  const int block = lane_index() / 8;
  const int offset = (block / 2 * params.tiling.tokens + lane_index() % 8) * x_box_bytes;
  const int swizzle = block % 2 * 4 ^ lane_index() % 8;
  State state;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, state.advance(params.layout.stages)) {
    uint8_t* x = shared.stages() + state.index * params.layout.stage_bytes + offset;
    shared.x_loaded[state.index].wait(state.phase);
#pragma unroll 1
    for (int token = 8 * warp; token < params.tiling.tokens; token += reorder_threads / 4) {
      auto* row = reinterpret_cast<uint4*>(x + token * x_box_bytes);
      uint32_t words[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4 vector = C::Decoder::bits == 4 ? in_nibble_order(row[i ^ swizzle]) : row[i ^ swizzle];
        memcpy(words[i], &vector, sizeof vector);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto word = [&](int t) TURNOUT_INLINE {
          return C::Decoder::bits == 4 ? words[t][j] : words[j / 2 * 2 + t / 2][t % 2 * 2 + j % 2];
        };
        row[j ^ swizzle] = {word(0), word(1), word(2), word(3)};
      }
    }
    fence_proxy_async();
    shared.pipeline.producer_commit(state);
  }
}

}  // namespace turnout::gpu::sm90::linear_wgmma
