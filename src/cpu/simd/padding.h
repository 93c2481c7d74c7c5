// How rows of fp32 are padded and aligned, in the workspace and on the stack.
#pragma once

#include "base/base.h"

namespace turnout::cpu {

inline constexpr int cache_line = 64;
inline constexpr int line_floats = cache_line / sizeof(float);

/// Weights and rows are decoded this many columns at a time, and padded with zeros to whole blocks.
inline constexpr int block_columns = 32;

/// Whole blocks, and an odd number of cache lines, so that rows do not fall on the same cache sets.
constexpr int padded_stride(int columns) { return round_up(columns, block_columns) + line_floats; }

/// A workspace is aligned to 16 bytes only, so each region of floats has a line to spare.
inline float* align_to_cache_line(float* region) {
  return region + (0 - reinterpret_cast<uintptr_t>(region) / sizeof(float)) % line_floats;
}

}  // namespace turnout::cpu
