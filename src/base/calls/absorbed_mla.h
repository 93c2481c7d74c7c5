// A validated call of `absorbed_mla`: all of MLA between a layer's projections, for a few tokens.
#pragma once

#include "base/calls/attention.h"

namespace turnout {

struct AbsorbedMlaProblem {
  CacheFormat format = CacheFormat::plain;
  int tokens = 0;
  int requests = 0;
  int heads = 0;
  int nope = 0;
  int rope = 0;
  int latent = 0;
  int value = 0;
  /// The positions that a row of the block table covers.
  int max_keys = 0;
};

/// `problem.tokens` is at least 1.
struct AbsorbedMlaCall : PlannedCall {
  AbsorbedMlaProblem problem;
  /// Of `rope_write_mla`, but for where the queries' rope parts go. Its first part's rows are the cache's.
  CacheWrite write;
  HeadRows q_nope;
  /// Rows of the latent's width, by head and channel. No earlier kernel that still runs writes them.
  HeadRows key_up;
  HeadRows value_up;
  Requests requests;
  float scale = 0;
  HeadRows out;
};

using AbsorbedMlaKernel = KernelRow<AbsorbedMlaProblem, AbsorbedMlaCall>;

namespace gpu {
std::span<const AbsorbedMlaKernel> absorbed_mla_kernels();
}

/// It has only the kernels that beat the separate calls, which serve everything else.
inline auto kernel_table(const AbsorbedMlaProblem& /*problem*/, const DeviceFacts& device) {
  return device.is_gpu ? gpu::absorbed_mla_kernels() : std::span<const AbsorbedMlaKernel>();
}

}  // namespace turnout
