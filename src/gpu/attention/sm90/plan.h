// The host side of Hopper's attention kernels: the sizes they are built for, and their tiles.
#pragma once

#include <array>

#include "base/calls/indexer.h"
#include "gpu/attention/arguments.h"
#include "gpu/attention/scheduler/decode_stream_k.h"

namespace turnout::gpu::sm90 {

/// A block's room for `join_segments`: three warpgroups, whose threads have 128 sums of two rows.
inline constexpr int segment_floats = 384 * (128 + 3);

constexpr TURNOUT_HOST_DEVICE int grouped_row_bytes(int key_dim) {
  return GroupedRow::rope_offset + 2 * (key_dim - GroupedRow::latent);
}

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
  return {size.key_dim == 64 ? 192 : 128, keys, keys * 3 / 2, keys};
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

namespace decode_attention {

inline constexpr AttentionTile paged_tile{FlatShares::tile_rows, 16};
inline constexpr AttentionTile latent_tile{FlatShares::tile_rows, 32};
inline constexpr int most_span = 8;
/// The bytes of one copy. The copy engine cannot start shorter ones as fast as memory serves them.
inline constexpr int least_row_bytes = 512;
inline constexpr int most_row_bytes = 1024;

constexpr AttentionTile tile_of(const AttentionProblem& problem) {
  return problem.kind == AttentionKind::paged ? paged_tile : latent_tile;
}

/// What a key takes for one KV head.
constexpr int head_bytes(const AttentionProblem& problem) {
  if (problem.format == CacheFormat::e4m3_groups) return grouped_row_bytes(problem.key_dim);
  return problem.format == CacheFormat::plain ? 2 * problem.key_dim : problem.key_dim;
}

/// The neighbouring KV heads that a block reads.
constexpr int span_of(const AttentionProblem& problem) {
  int span = std::gcd(problem.kv_heads, most_span);
  while (span > 1 && span * head_bytes(problem) > most_row_bytes) span /= 2;
  return span;
}

constexpr bool has_sizes_for(const AttentionProblem& problem) {
  if (problem.kind != AttentionKind::paged) return problem.value_dim == GroupedRow::latent;
  return problem.key_dim == problem.value_dim && (problem.key_dim == 64 || problem.key_dim == 128) &&
         span_of(problem) * head_bytes(problem) >= least_row_bytes;
}

void run(const AttentionCall& call);

}  // namespace decode_attention

namespace indexer {

inline constexpr int dim = 128;
inline constexpr AttentionTile tile{256, 128, 256, 256};

void launch_scores(const IndexerCall& call, const ScoreRows& rows);

}  // namespace indexer

}  // namespace turnout::gpu::sm90
