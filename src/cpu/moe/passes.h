// How a batch is cut into passes, and what one pass keeps in the workspace.
#pragma once

#include "base/calls/moe.h"

namespace turnout::cpu {

/// Slots of one expert that are multiplied together: `order[first]` and the `count - 1` after it.
struct Group {
  int32_t expert;
  int32_t first;
  int32_t count;
};

/// A span of this many inputs must stay in the L2 cache. With 512 KiB, 64 ran at 78 GFLOP/s and 96 at 75.
inline constexpr int max_group_slots = 64;

/// The sizes of a pass. Strides count floats.
struct PassShape {
  explicit PassShape(const MoeProblem& problem);

  /// Where each expert rounds x with its own scale, each slot has an input; otherwise each token does.
  int inputs_per_token;
  /// Of inputs and of slot outputs.
  int64_t hidden_stride;
  int64_t intermediate_stride;
  int tokens;
};

/// The regions that `lay_out` adds. All but `order` and `groups` are indexed by slot within the pass.
struct PassBuffers {
  explicit PassBuffers(const MoeCall& call);

  int32_t* order;
  Group* groups;
  float* inputs;
  float* intermediate;
  float* slot_outputs;
};

}  // namespace turnout::cpu
