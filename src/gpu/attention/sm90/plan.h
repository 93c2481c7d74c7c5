// The sizes that Hopper's attention kernels have in common.
#pragma once

#include "gpu/attention/params.h"

namespace turnout::gpu::sm90 {

/// A block's room in `merge_segments`: 384 threads, with 128 accumulators, two log-sum-exps and a key each.
inline constexpr int segment_floats = 384 * (128 + 3);

constexpr TURNOUT_HOST_DEVICE int grouped_row_bytes(int key_dim) {
  return GroupedRow::rope_offset + 2 * (key_dim - GroupedRow::latent);
}

/// DeepSeek-V4's problems: sparse MLA in bf16 with a latent of 512 and no rope. Their kernels alone take a
/// second cache and `E8m0Row`s. A tile of them masks no key that it reads, so they have no slow paths.
inline bool takes_key_lists(const AttentionProblem& problem) {
  return problem.kind == AttentionKind::sparse_mla && problem.dtype == DType::bf16 &&
         problem.key_dim == E8m0Row::dim && problem.value_dim == E8m0Row::dim &&
         (problem.format == CacheFormat::plain || problem.format == CacheFormat::e4m3_e8m0) &&
         !may_have_segments(problem);
}

}  // namespace turnout::gpu::sm90
