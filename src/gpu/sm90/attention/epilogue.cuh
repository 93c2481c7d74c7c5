// The stores of a piece's result: to the output if it is whole, else to the block's partial results.
#pragma once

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

__device__ __forceinline__ uint16_t* output_row(const Attention& attention, const Piece& piece, int row) {
  if (piece.partial >= 0) return attention.partials.row(piece.partial, row, piece.rows.kv_head);
  const QueryRow at(attention.gather.shares, piece.rows, row);
  return reinterpret_cast<uint16_t*>(attention.out.values.row(piece.rows.first_token + at.query, at.head));
}

__device__ __forceinline__ void store_lse(const Attention& attention, const Piece& piece, int row,
                                          float lse) {
  if (lane_index() % 4 != 0) return;
  if (piece.partial >= 0) {
    attention.partials.lse(piece.partial, row, piece.rows.kv_head) = lse;
  } else if (attention.out.lse != nullptr) {
    const QueryRow at(attention.gather.shares, piece.rows, row);
    attention.out.lse_of(piece.rows.first_token + at.query, at.head) = lse * ln_2;
  }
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
    uint16_t* to = output_row(attention, piece, row);
    if (real && lses != nullptr) store_lse(attention, piece, row, lses[half]);
    const int columns = real ? attention.value_dim - own_column : 0;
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

}  // namespace turnout::gpu::sm90
