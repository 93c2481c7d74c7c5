// The stores of a piece's result: to the output if it is whole, else to the block's partial results.
#pragma once

#include "gpu/attention/recompute.cuh"
#include "gpu/attention/segments.cuh"
#include "gpu/sm90/attention/softmax.cuh"

namespace turnout::gpu::sm90 {

/// Lane t of each four gets every lane's word t.
__device__ __forceinline__ void transpose_in_quads(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got = __shfl_xor_sync(whole_warp, upper ? words[low] : words[low | bit], bit);
      words[low] = upper ? got : words[low];
      words[low | bit] = upper ? words[low | bit] : got;
    }
  }
}

__device__ __forceinline__ void store_lse(const Attention& attention, const Piece& piece, int row,
                                          float lse) {
  if (lane_index() % 4 == 0) attention.store_lse(piece, row, lse);
}

/// Whether a warp's rows need `recompute_share`. A bad value spoils its column in all of them, so half will
/// do.
template <int Count>
__device__ __forceinline__ bool are_spoiled(const float (&sums)[Count]) {
  float probes[4] = {};
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) probes[i % 4] += sums[i / 2 * 4 + i % 2];
  return any_in_wave(!is_finite(probes[0] + probes[1] + (probes[2] + probes[3])));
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
    if (!__any_sync(whole_warp, real)) return;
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

/// Joins a segment to the earlier ones, for a block of `Threads`. Returns whether the piece now has its
/// result.
template <int Threads, int Count>
__device__ __forceinline__ bool is_complete(const Attention& attention, const Piece& piece,
                                            float (&sums)[Count], RowFactors& factors, float (&lses)[2]) {
  if (__builtin_expect(!any_in_wave(piece.continues || piece.resumes), 1)) return true;
  join_segments<Threads, segment_floats, 2>(attention, piece, sums, factors.of, lses);
  return !any_in_wave(piece.continues);
}

}  // namespace turnout::gpu::sm90
