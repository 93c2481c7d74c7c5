// Joins the segments of a very long piece. Each thread's result so far waits in the workspace, in fp32.
#pragma once

#include "gpu/attention/arguments.h"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

/// For a segment. Sum i belongs to row i / `Run` % `Rows`, which its factor normalises. All three then stand
/// for the segments so far. A block of `Threads` has `BlockFloats`.
template <int Threads, int BlockFloats, int Run, int Count, int Rows>
__device__ __forceinline__ void join_segments(const AttentionArguments& arguments, const Piece& piece,
                                              float (&sums)[Count], float (&factors)[Rows],
                                              float (&lses)[Rows]) {
  static_assert(Threads * (Count + 4) <= BlockFloats);
  float4* memory =
      reinterpret_cast<float4*>(arguments.segment_sums + blockIdx.x * BlockFloats) + thread_index_anew();
  const bool resumes = any_in_wave(piece.resumes);
  const float4 earlier_lses = resumes ? *memory : float4{-INFINITY, -INFINITY, 0, 0};
  float earlier_shares[Rows];
#pragma unroll
  for (int row = 0; row < Rows; ++row) {
    const float earlier = row == 0 ? earlier_lses.x : earlier_lses.y;
    const float top = fmaxf(fmaxf(earlier, lses[row]), lowest_score);
    const float weights[2] = {fast_exp2(earlier - top), fast_exp2(lses[row] - top)};
    const float total = weights[0] + weights[1];
    const float inverse = total == 0 ? 0 : fast_reciprocal(total);
    earlier_shares[row] = weights[0] * inverse;
    factors[row] *= weights[1] * inverse;
    lses[row] = top + log2f(total);
  }
  *memory = {lses[0], lses[Rows - 1], 0, 0};
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] *= factors[i / Run % Rows];
  if (resumes) {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const float4 vector = memory[(1 + i / 4) * Threads];
      const float four[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums[i + j] = fmaf(four[j], earlier_shares[(i + j) / Run % Rows], sums[i + j]);
    }
  }
#pragma unroll
  for (int i = 0; i < Count; i += 4)
    memory[(1 + i / 4) * Threads] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
#pragma unroll
  for (float& factor : factors) factor = 1;
}

}  // namespace turnout::gpu
