// The sizes that Hopper's attention kernels have in common.
#pragma once

#include "gpu/attention/params.h"

namespace turnout::gpu::sm90 {

/// A block's room in `merge_segments`: 384 threads, with 128 accumulators, two log-sum-exps and a key each.
inline constexpr int segment_floats = 384 * (128 + 3);

constexpr TURNOUT_HOST_DEVICE int grouped_row_bytes(int key_dim) {
  return GroupedRow::rope_offset + 2 * (key_dim - GroupedRow::latent);
}

}  // namespace turnout::gpu::sm90
