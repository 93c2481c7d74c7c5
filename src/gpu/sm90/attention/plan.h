// The host side of Hopper's attention kernels: the sizes they are built for, and their tiles.
#pragma once

#include <array>

#include "common/indexer_call.h"
#include "gpu/attention/partials.h"

namespace turnout::gpu::sm90 {

/// A smaller head runs as the next of these, its missing values read as zeros.
struct HeadSize {
  int key_dim;
  int value_dim;

  [[nodiscard]] constexpr bool holds(const AttentionProblem& problem) const {
    return problem.key_dim <= key_dim && problem.value_dim <= value_dim;
  }
};

namespace paged {

inline constexpr std::array<HeadSize, 4> head_sizes{{{64, 64}, {128, 128}, {192, 128}, {256, 256}}};

constexpr AttentionTile tile_of(HeadSize size) {
  const int keys = size.value_dim > 128 ? 64 : 128;
  return {128, keys, keys * 3 / 2, keys};
}

/// The index of the smallest that holds the problem, or the count of sizes.
constexpr size_t head_size_of(const AttentionProblem& problem) {
  size_t index = 0;
  while (index < head_sizes.size() && !head_sizes[index].holds(problem)) ++index;
  return index;
}

void run(const AttentionCall& call);

}  // namespace paged

namespace mla {

inline constexpr int max_rope = 64;
inline constexpr AttentionTile tile{64, 64, 96, 64};

void run(const AttentionCall& call);

}  // namespace mla

namespace narrow_mla {

inline constexpr AttentionTile tile{16, 32, 48, 64};
inline constexpr int blocks_per_sm = 2;

constexpr bool can_run(const AttentionProblem& problem) {
  return problem.kind != AttentionKind::paged && problem.format != CacheFormat::plain &&
         problem.value_dim == GroupedRow::latent;
}

/// It widens the keys again for each tile of rows.
constexpr bool is_faster(const AttentionProblem& problem) {
  constexpr int64_t most_rows = tile.rows;
  return can_run(problem) && int64_t{problem.tokens} * problem.heads <= most_rows * problem.requests;
}

void run(const AttentionCall& call);

}  // namespace narrow_mla

namespace indexer {

inline constexpr int dim = 128;
inline constexpr AttentionTile tile{256, 128, 256, 256};

void launch_scores(const IndexerCall& call, const ScoreRows& rows);

}  // namespace indexer

}  // namespace turnout::gpu::sm90
