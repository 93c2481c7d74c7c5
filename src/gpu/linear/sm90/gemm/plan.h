// The host side of `linear`'s kernel for many tokens and a dense weight.
#pragma once

#include "gpu/linear/sm90/wgmma/plan.h"

namespace turnout::gpu::sm90::linear_gemm {

inline constexpr int tile_tokens = 192;
inline constexpr int tile_rows = 128;

inline int64_t tiles_of(const LinearProblem& problem) {
  return int64_t{ceil_div(problem.tokens, tile_tokens)} * ceil_div(problem.weight->rows, tile_rows);
}

/// Among the problems that the wgmma kernel takes. It is the faster once its tiles would fill half the SMs.
inline bool takes(const LinearProblem& problem, const DeviceFacts& device) {
  const WeightData& weight = *problem.weight;
  return !traits_of(weight.format).has_scales && !linear_wgmma::is_transposed(weight) &&
         weight.experts == 1 && problem.tokens >= tile_tokens &&
         2 * int64_t{problem.tokens} * weight.rows >=
             int64_t{device.multiprocessors} * tile_tokens * tile_rows;
}

/// x's token stride must not be 0.
void run(const LinearCall& call);

}  // namespace turnout::gpu::sm90::linear_gemm
