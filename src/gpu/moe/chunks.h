// A batch too large for a kernel's 32-bit offsets runs in chunks, one after another in the same workspace.
#pragma once

#include <algorithm>

#include "base/calls/moe.h"

namespace turnout::gpu {

/// The most values in a chunk's slot outputs, and in its intermediate: 8 GiB in 16 bits.
inline constexpr int64_t max_chunk_values = int64_t{1} << 32;

/// The first chunk, which is the largest.
inline MoeProblem first_chunk(MoeProblem problem) {
  const int channels = std::max(problem.experts->hidden, problem.experts->intermediate);
  problem.tokens =
      static_cast<int>(std::min<int64_t>(problem.tokens, max_chunk_values / channels / problem.top_k));
  return problem;
}

template <void (*Run)(const MoeCall&)>
void run_in_chunks(const MoeCall& call) {
  const int chunk_tokens = first_chunk(call.problem).tokens;
  for (int first = 0; first < call.problem.tokens; first += chunk_tokens) {
    const auto from_first = [first](Array2d rows) {
      if (rows.data != nullptr)
        rows.data = static_cast<uint8_t*>(rows.data) + rows.index(first, 0) * size_of(rows.dtype);
      return rows;
    };
    MoeCall chunk = call;
    chunk.problem.tokens = std::min(chunk_tokens, call.problem.tokens - first);
    chunk.x.data = call.x.row(first);
    chunk.out.data = call.out.row(first);
    chunk.choices = {from_first(call.choices.ids), from_first(call.choices.gates)};
    Router router = call.router != nullptr ? *call.router : Router{};
    router.logits = from_first(router.logits);
    router.padding = from_first(router.padding);
    if (call.router != nullptr) chunk.router = &router;
    Run(chunk);
  }
}

}  // namespace turnout::gpu
