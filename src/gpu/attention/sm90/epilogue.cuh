// The epilogue of Hopper's attention kernels: it stores a split's rows, and enters the slow paths.
#pragma once

#include "gpu/attention/merge/fold.cuh"
#include "gpu/attention/slow_paths/recompute.cuh"
#include "gpu/attention/slow_paths/segments.cuh"
#include "gpu/attention/sm90/softmax.cuh"
#include "gpu/runtime/quad_transpose.cuh"

namespace turnout::gpu::sm90 {

__device__ __forceinline__ void store_lse(const HopperParams& params, const Split& split, int row,
                                          float lse) {
  if (lane_index() % 4 == 0) params.store_lse(split, row, lse);
}

/// Whether a warp's rows may need a `Recomputation`. A non-finite value reaches its column in all of them, so
/// one row of each thread is enough to check.
template <int Count>
__device__ __forceinline__ bool any_non_finite(const float (&acc)[Count]) {
  float probes[4] = {};
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) probes[i % 4] += acc[i / 2 * 4 + i % 2];
  return __builtin_expect(any_in_wave(!is_finite(probes[0] + probes[1] + (probes[2] + probes[3]))), 0);
}

/// Stores a warp's accumulators, from `first_row` and `first_column` on, and `lses` if not null.
template <DType Type, int Count>
__device__ __forceinline__ void store_split(const HopperParams& params, const Split& split, int first_row,
                                            int first_column, const float (&acc)[Count], RowFactors factors,
                                            const float* lses) {
  const bool transposes = uniform(split.partial) < 0 || !params.partials.transposed;
  const int own_column = first_column + lane_index() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_of(half);
    const bool real = row < split.rows.count;
    if (!__any_sync(full_mask, real)) return;
    uint16_t* to = params.output_row(split, row);
    if (real && lses != nullptr) store_lse(params, split, row, lses[half]);
    const int columns = real ? params.problem.value_dim - own_column : 0;
#pragma unroll
    for (int column = 0; column < 2 * Count; column += 32) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = column / 2 + 4 * i + 2 * half;
        words[i] = Pair<Type>::pack(acc[first] * factors.of[half], acc[first + 1] * factors.of[half]);
      }
      if (transposes) transpose_in_quads(words);
      if (column < columns)
        *reinterpret_cast<uint4*>(to + own_column + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

/// Ends a split for a warp in a block of `Threads`. Unless a segment follows, it calls `store(factors)`.
template <int Threads, int Count, class Store>
__device__ __forceinline__ void finish_split(const HopperParams& params, const Split& split, int first_row,
                                             int first_column, float (&acc)[Count], RowFactors factors,
                                             float (&lses)[2], Store store) {
  static_assert(Threads * (Count + 3) <= segment_floats);
  int first_key = split.keys.begin;
  if (__builtin_expect(any_in_wave(split.continues || split.resumes), 0)) {
    const auto each = [&](auto body) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < Count; ++i) body(acc[i], half_of(i));
    };
    first_key = merge_segments<Threads, segment_floats>(params, split, each, factors.of, lses);
    if (any_in_wave(split.continues)) return;
  }
  const bool non_finite = any_non_finite(acc);
  store(factors);
  if (non_finite) Recomputation(params, split, first_key, first_column, 2 * Count).run(first_row);
}

/// `finish_split` under `batch_invariant`. In the fold, a quad's lanes take its two rows in pairs.
template <int Threads, DType Type, int Count, class Store>
__device__ __forceinline__ void finish_segment(const HopperParams& params, const Split& split, int first_row,
                                               int first_column, const float (&acc)[Count],
                                               RowFactors factors, const float (&lses)[2], Store store) {
  const bool non_finite = any_non_finite(acc);
  store(factors);
  if (non_finite) Recomputation(params, split, split.keys.begin, first_column, 2 * Count).run(first_row);
  if (!any_in_wave(split.fold != Fold::none)) return;
  __syncwarp();
  const int lane = reread_thread_index() % warp_size;
  const int half = lane % 4 / 2;
  const RowPart<Count / 8, 2> part{first_row + lane / 4 + 8 * half, first_column / 8 + lane % 2,
                                   half == 0 ? lses[0] : lses[1]};
  fold_stored<Type, Threads, segment_floats, Count == 32 ? 4 : 8>(params, split, part);
  __syncwarp();
}

}  // namespace turnout::gpu::sm90
