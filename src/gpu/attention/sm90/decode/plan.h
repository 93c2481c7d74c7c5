// The host side of the decode kernel: the sizes that it is built for, and its tile.
#pragma once

#include "gpu/attention/scheduler/decode_stream_k.h"
#include "gpu/attention/sm90/plan.h"

namespace turnout::gpu::sm90::decode_attention {

inline constexpr AttentionTile paged_tile{DecodeSchedule::tile_rows, 16};
inline constexpr AttentionTile mla_tile{DecodeSchedule::tile_rows, 32};
inline constexpr int max_heads_per_block = 8;
/// The bytes of one TMA copy: a key, for all of a block's KV heads. TMA cannot start shorter copies as fast
/// as memory serves them.
inline constexpr int min_row_bytes = 512;
inline constexpr int max_row_bytes = 1024;

constexpr AttentionTile tile_of(const AttentionProblem& problem) {
  return problem.kind == AttentionKind::paged ? paged_tile : mla_tile;
}

/// The bytes of a key for one KV head.
constexpr int head_bytes(const AttentionProblem& problem) {
  if (problem.format == CacheFormat::e4m3_groups) return grouped_row_bytes(problem.key_dim);
  if (problem.format == CacheFormat::e4m3_e8m0) return E8m0Row::bytes;
  return problem.format == CacheFormat::plain ? 2 * problem.key_dim : problem.key_dim;
}

/// The neighbouring KV heads that a block reads.
constexpr int heads_per_block_of(const AttentionProblem& problem) {
  int heads_per_block = std::gcd(problem.kv_heads, max_heads_per_block);
  while (heads_per_block > 1 && heads_per_block * head_bytes(problem) > max_row_bytes) heads_per_block /= 2;
  return heads_per_block;
}

constexpr bool has_sizes_for(const AttentionProblem& problem) {
  if (problem.kind != AttentionKind::paged) return problem.value_dim == GroupedRow::latent;
  return problem.key_dim == problem.value_dim && (problem.key_dim == 64 || problem.key_dim == 128) &&
         heads_per_block_of(problem) * head_bytes(problem) >= min_row_bytes;
}

void run(const AttentionCall& call);

}  // namespace turnout::gpu::sm90::decode_attention
