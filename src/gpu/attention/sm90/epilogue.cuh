// The stores of a piece's result: to the output if it is whole, else to the block's partial results.
#pragma once

#include "gpu/attention/recompute.cuh"
#include "gpu/attention/segments.cuh"
#include "gpu/attention/sm90/softmax.cuh"

namespace turnout::gpu::sm90 {

/// Lane t of each four gets every lane's word t.
__device__ __forceinline__ void transpose_in_quads(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got = __shfl_xor_sync(full_mask, upper ? words[low] : words[low | bit], bit);
      words[low] = upper ? got : words[low];
      words[low | bit] = upper ? words[low | bit] : got;
    }
  }
}

__device__ __forceinline__ void store_lse(const Attention& attention, const Piece& piece, int row,
                                          float lse) {
  if (lane_index() % 4 == 0) attention.store_lse(piece, row, lse);
}

/// Whether a warp's rows need a `Recomputation`. A bad value spoils its column in all of them, so half will
/// do.
template <int Count>
__device__ __forceinline__ bool are_spoiled(const float (&sums)[Count]) {
  float probes[4] = {};
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) probes[i % 4] += sums[i / 2 * 4 + i % 2];
  return __builtin_expect(any_in_wave(!is_finite(probes[0] + probes[1] + (probes[2] + probes[3]))), 0);
}

/// Stores a warp's sums, which start at `first_row` and `first_column`, and `lses` unless that is null.
template <DType Type, int Count>
__device__ __forceinline__ void store_piece(const Attention& attention, const Piece& piece, int first_row,
                                            int first_column, const float (&sums)[Count], RowFactors factors,
                                            const float* lses) {
  const bool transposes = uniform(piece.partial) < 0 || !attention.partials.transposed;
  const int own_column = first_column + lane_index() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_of(half);
    const bool real = row < piece.rows.count;
    if (!__any_sync(full_mask, real)) return;
    uint16_t* to = attention.output_row(piece, row);
    if (real && lses != nullptr) store_lse(attention, piece, row, lses[half]);
    const int columns = real ? attention.problem.value_dim - own_column : 0;
#pragma unroll
    for (int column = 0; column < 2 * Count; column += 32) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = column / 2 + 4 * i + 2 * half;
        words[i] = Pair<Type>::pack(sums[first] * factors.of[half], sums[first + 1] * factors.of[half]);
      }
      if (transposes) transpose_in_quads(words);
      if (column < columns)
        *reinterpret_cast<uint4*>(to + own_column + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

/// Ends a piece for a warp in a block of `Threads`. If there is a result, `store(factors)` stores it.
template <int Threads, int Count, class Store>
__device__ __forceinline__ void finish_piece(const Attention& attention, const Piece& piece, int first_row,
                                             int first_column, float (&sums)[Count], RowFactors factors,
                                             float (&lses)[2], Store store) {
  static_assert(Threads * (Count + 3) <= segment_floats);
  int first_key = piece.keys.begin;
  if (__builtin_expect(any_in_wave(piece.continues || piece.resumes), 0)) {
    const auto each = [&](auto body) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < Count; ++i) body(sums[i], half_of(i));
    };
    first_key = join_segments<Threads, segment_floats>(attention, piece, each, factors.of, lses);
    if (any_in_wave(piece.continues)) return;
  }
  const bool spoiled = are_spoiled(sums);
  store(factors);
  if (spoiled) Recomputation(attention, piece, first_key, first_column, 2 * Count).run(first_row);
}

}  // namespace turnout::gpu::sm90
