// How a batch is divided into chunks, and what one chunk keeps in the workspace.
#pragma once

#include <algorithm>

#include "base/calls/moe.h"
#include "cpu/gemm/weight_gemm.h"

namespace turnout::cpu {

/// Slots of one expert, for one GEMM or for one task: `order[first]` and the `count - 1` after it.
struct SlotTile {
  int32_t expert;
  int32_t first;
  int32_t count;
};

/// A task takes this many slots of an expert, one slot tile after another, while its rows are in the L2
/// cache.
inline constexpr int max_task_slots = 3 * max_tile_tokens;

/// Each chunk reads the weights again, so it should have this many slots for each expert, or
/// `min_chunk_slots`. On AMX, granite-1b at T = 512 takes 22 ms with this, and 24 with half as many.
inline constexpr int chunk_slots_per_expert = 2 * max_tile_tokens;
inline constexpr int64_t min_chunk_slots = 1024;

/// The sizes of a chunk. Strides count floats.
struct ChunkShape {
  explicit ChunkShape(const MoeProblem& problem)
      : inputs_per_token(problem.experts->gate_up_input_scale.row_stride != 0 ? problem.top_k : 1),
        hidden_stride(std::max(padded_stride(problem.experts->hidden), superblock_floats)),
        intermediate_stride(std::max(padded_stride(problem.experts->intermediate), superblock_floats)) {
    const int64_t slots =
        std::max(min_chunk_slots, int64_t{problem.experts->map.global_count} * chunk_slots_per_expert);
    const int64_t token_floats =
        inputs_per_token * hidden_stride + problem.top_k * (intermediate_stride + hidden_stride);
    const int64_t fitting = max_chunk_bytes / int64_t{sizeof(float)} / token_floats;
    tokens = static_cast<int>(std::min({int64_t{problem.tokens}, slots / problem.top_k, fitting}));
  }

  /// Where each expert quantises x with its own scale, each slot has an input; otherwise each token does.
  int inputs_per_token;
  /// Of inputs and of slot outputs.
  int64_t hidden_stride;
  int64_t intermediate_stride;
  int tokens;
};

inline void lay_out(const MoeProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  const ChunkShape shape(problem);
  const int64_t slots = int64_t{shape.tokens} * problem.top_k;
  layout.add<int32_t>(Region::order, slots);
  layout.add<SlotTile>(Region::tiles, problem.experts->count + slots / max_task_slots);
  layout.add<float>(Region::inputs,
                    shape.hidden_stride * shape.tokens * shape.inputs_per_token + line_floats);
  layout.add<float>(Region::intermediate, shape.intermediate_stride * slots + line_floats);
  layout.add<float>(Region::slot_outputs, shape.hidden_stride * slots + line_floats);
}

/// The regions that `lay_out` adds. All but `order` and `tiles` are indexed by slot within the chunk.
struct ChunkBuffers {
  const MoeCall& call;
  int32_t* order = call.region<int32_t>(Region::order);
  SlotTile* tiles = call.region<SlotTile>(Region::tiles);
  float* inputs = align_to_cache_line(call.region<float>(Region::inputs));
  float* intermediate = align_to_cache_line(call.region<float>(Region::intermediate));
  float* slot_outputs = align_to_cache_line(call.region<float>(Region::slot_outputs));
};

}  // namespace turnout::cpu
