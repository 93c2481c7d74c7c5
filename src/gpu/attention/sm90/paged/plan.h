// The host side of the paged kernel: the sizes that it is built for, and its tile.
#pragma once

#include <array>

#include "gpu/attention/sm90/plan.h"

namespace turnout::gpu::sm90::paged {

/// A smaller head runs as the next of `head_sizes`, its missing columns read as zeros.
struct HeadSize {
  int key_dim;
  int value_dim;

  /// `batch_invariant` has fewer sizes, since each takes long to compile.
  [[nodiscard]] constexpr bool is_built(DType dtype, bool batch_invariant) const {
    return !batch_invariant || (dtype == DType::bf16 ? key_dim == value_dim : key_dim == 128);
  }

  [[nodiscard]] constexpr bool holds(const AttentionProblem& problem) const {
    return is_built(problem.dtype, problem.batch_invariant) && problem.key_dim <= key_dim &&
           problem.value_dim <= value_dim;
  }
};

inline constexpr std::array<HeadSize, 4> head_sizes{{{64, 64}, {128, 128}, {192, 128}, {256, 256}}};

constexpr AttentionTile tile_of(HeadSize size) {
  const int keys = size.value_dim > 128 ? 64 : 128;
  return {
      .rows = size.key_dim == 64 ? 192 : 128, .keys = keys, .overhead = keys * 3 / 2, .min_range_cost = keys};
}

/// The index of the smallest head size that holds the problem, or their number if none does.
constexpr size_t head_size_of(const AttentionProblem& problem) {
  size_t index = 0;
  while (index < head_sizes.size() && !head_sizes[index].holds(problem)) ++index;
  return index;
}

void run(const AttentionCall& call);

}  // namespace turnout::gpu::sm90::paged
