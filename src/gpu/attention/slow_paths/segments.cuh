// Merges the segments of a very long split (see `segment_keys_of`) in fp32, through the workspace.
#pragma once

#include "gpu/attention/params.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// Merges one segment with those before it, and returns the first key of them all. `each(body)` must call
/// `body(acc, row)` with each of the thread's accumulators, which `factors` normalise. Afterwards those and
/// `lses` cover all the segments so far. A block has `BlockFloats` of the workspace.
template <int Threads, int BlockFloats, int Rows, class Each>
__device__ __forceinline__ int merge_segments(const AttentionParams& params, const Split& split, Each each,
                                              float (&factors)[Rows], float (&lses)[Rows]) {
  float* memory = params.segment_acc + (blockIdx.x * BlockFloats + reread_thread_index());
  const bool resumes = split.resumes;
  const int first_key = resumes ? __builtin_bit_cast(int, *memory) : split.keys.begin;
  *memory = __builtin_bit_cast(float, first_key);
  memory += Threads;
  float earlier_factors[Rows];
#pragma unroll
  for (int row = 0; row < Rows; ++row, memory += Threads) {
    const float earlier = resumes ? *memory : -INFINITY;
    const float top = fmaxf(fmaxf(earlier, lses[row]), lowest_score);
    const float exps[2] = {fast_exp2(earlier - top), fast_exp2(lses[row] - top)};
    const float total = exps[0] + exps[1];
    const float inverse = total == 0 ? 0 : fast_reciprocal(total);
    earlier_factors[row] = exps[0] * inverse;
    factors[row] *= exps[1] * inverse;
    *memory = lses[row] = top + log2f(total);
  }
  each([&](float& acc, int row) TURNOUT_INLINE {
    *memory = acc = fmaf(resumes ? *memory : 0, earlier_factors[row], acc * factors[row]);
    memory += Threads;
  });
#pragma unroll
  for (float& factor : factors) factor = 1;
  return first_key;
}

}  // namespace turnout::gpu
