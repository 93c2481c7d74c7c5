// Joins the segments of a very long piece. Each thread's result so far waits in the workspace, in fp32.
#pragma once

#include "gpu/attention/arguments.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// For a segment. `each(body)` calls `body(sum, row)` with each of a thread's sums, which the
/// `factors` normalise. All three then stand for the segments so far. A block of `Threads` has `BlockFloats`.
/// Returns their first key.
template <int Threads, int BlockFloats, int Rows, class Each>
__device__ __forceinline__ int join_segments(const AttentionArguments& arguments, const Piece& piece,
                                             Each each, float (&factors)[Rows], float (&lses)[Rows]) {
  float* memory = arguments.segment_sums + (blockIdx.x * BlockFloats + reread_thread_index());
  const bool resumes = piece.resumes;
  const int first_key = resumes ? __builtin_bit_cast(int, *memory) : piece.keys.begin;
  *memory = __builtin_bit_cast(float, first_key);
  memory += Threads;
  float earlier_shares[Rows];
#pragma unroll
  for (int row = 0; row < Rows; ++row, memory += Threads) {
    const float earlier = resumes ? *memory : -INFINITY;
    const float top = fmaxf(fmaxf(earlier, lses[row]), lowest_score);
    const float weights[2] = {fast_exp2(earlier - top), fast_exp2(lses[row] - top)};
    const float total = weights[0] + weights[1];
    const float inverse = total == 0 ? 0 : fast_reciprocal(total);
    earlier_shares[row] = weights[0] * inverse;
    factors[row] *= weights[1] * inverse;
    *memory = lses[row] = top + log2f(total);
  }
  each([&](float& sum, int row) TURNOUT_INLINE {
    *memory = sum = fmaf(resumes ? *memory : 0, earlier_shares[row], sum * factors[row]);
    memory += Threads;
  });
#pragma unroll
  for (float& factor : factors) factor = 1;
  return first_key;
}

}  // namespace turnout::gpu
