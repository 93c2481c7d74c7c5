// Under `batch_invariant`, each segment's result is stored as a partial result, and then folded into that of
// the segments before it, in fp32. A block does so for its own segments, and `fold_segments.cu` for spread
// ones, with the same bits.
#pragma once

#include "gpu/attention/params.h"
#include "gpu/dequant/fp32x8.cuh"

namespace turnout::gpu {

struct FoldWeights {
  float earlier;
  float own;
  float lse;

  /// A side without keys has values of 0, and leaves every bit of the other. Only -0 adds so to a -0.
  static __device__ __forceinline__ FoldWeights of(float earlier_lse, float own_lse) {
    const float top = fmaxf(fmaxf(earlier_lse, own_lse), lowest_score);
    const float exps[2] = {fast_exp2(earlier_lse - top), fast_exp2(own_lse - top)};
    const float total = exps[0] + exps[1];
    const float inverse = total == 0 ? 0 : fast_reciprocal(total);
    const bool is_first = earlier_lse == -INFINITY;
    return {is_first ? -0.0F : exps[0] * inverse,
            !is_first && own_lse == -INFINITY ? -0.0F : exps[1] * inverse, top + log2f(total)};
  }

  template <DType Type>
  __device__ __forceinline__ void fold(Fp32x8& folded, uint4 codes) const {
    const Fp32x8 values(codes, Type);
#pragma unroll
    for (int i = 0; i < 8; ++i) folded.values[i] = fmaf(folded.values[i], earlier, values.values[i] * own);
  }
};

/// A thread's part of a tile's row: `Count` vectors of eight values, `Step` apart.
template <int Count, int Step>
struct RowPart {
  int row;
  int first_vector;
  /// Of the split.
  float lse;
};

/// For a split with a `fold`, which its block has stored. Each of the block's `Threads` keeps the running
/// result of its `part` in the block's `BlockFloats` of the workspace, and has `Batch` vectors in flight.
template <DType Type, int Threads, int BlockFloats, int Batch, int Count, int Step>
__device__ __forceinline__ void fold_stored(const AttentionParams& params, const Split& split,
                                            RowPart<Count, Step> part) {
  static_assert(Threads * (8 * Count + 1) <= BlockFloats && Count % Batch == 0);
  const int thread = reread_thread_index();
  float* block_floats =
      params.segment_acc + static_cast<unsigned>(no_hoist(static_cast<int>(blockIdx.x))) * BlockFloats;
  float* lse = block_floats + (8 * Count * Threads + thread);
  auto* running = reinterpret_cast<float4*>(block_floats) + thread;
  const bool resumes = split.fold != Fold::first;
  const bool is_last = split.fold == Fold::last;
  const int vectors = part.row < split.rows.count ? params.problem.value_dim / 8 : 0;
  const auto* stored = reinterpret_cast<const uint4*>(params.partials.row(split.partial, part.row));
  const QueryRow at(params.schedule, split.rows, part.row);
  const int token = split.rows.first_token + at.query;
  auto* out = reinterpret_cast<uint4*>(params.out.values.row(token, at.head));
  const float earlier_lse = resumes ? *lse : -INFINITY;
  FoldWeights weights{};
#pragma unroll 1
  for (int first = part.first_vector; first < part.first_vector + Count * Step; first += Batch * Step) {
    uint4 codes[Batch];
    Fp32x8 folded[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const bool exists = first + i * Step < vectors;
      codes[i] = exists ? load_cache_global(stored + (first + i * Step)) : uint4{};
      if (exists && resumes) folded[i] = Fp32x8(running[2 * i * Threads], running[(2 * i + 1) * Threads]);
    }
    weights = FoldWeights::of(earlier_lse, part.lse);
#pragma unroll
    for (int i = 0; i < Batch; ++i, running += 2 * Threads) {
      weights.fold<Type>(folded[i], codes[i]);
      const float* values = folded[i].values;
      const uint4 packed = folded[i].packed(Type, 1);
      const bool exists = first + i * Step < vectors;
      if (exists && is_last) out[first + i * Step] = packed;
      if (exists && !is_last) {
        running[0] = {values[0], values[1], values[2], values[3]};
        running[Threads] = {values[4], values[5], values[6], values[7]};
      }
    }
  }
  *lse = weights.lse;
  if (is_last && part.first_vector == 0 && vectors > 0 && params.out.lse != nullptr)
    params.out.lse_of(token, at.head) = weights.lse * ln_2;
}

}  // namespace turnout::gpu
