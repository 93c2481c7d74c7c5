// A small batch's combine, which the multiplying warps do once their jobs are over. The slot outputs are
// their own flags, as the intermediate is.
#pragma once

#include "gpu/moe/sm90/decode/inputs.cuh"

namespace turnout::gpu::sm90::decode {

template <DType Type>
__device__ __forceinline__ void combine_piece(const Arguments& arguments, int piece) {
  constexpr int batch = 8;
  const int token = arguments.row_pieces.divide(piece);
  const int vector = (piece - token * arguments.row_pieces.value()) * warp_size + lane_index();
  const auto await = [](const auto& from, auto& rows) TURNOUT_INLINE {
    const auto load = [&](int i) TURNOUT_INLINE { return load_relaxed<uint4>(from[i]); };
#pragma unroll
    for (int i = 0; i < batch; ++i) rows[i] = from[i] != nullptr ? load(i) : uint4{};
    await_words(rows, load);
  };
  arguments.combine.sum<Type, batch>(arguments.combine.own_slot(token), token, vector, await);
}

template <DType Type>
__device__ __forceinline__ void combine_pieces(const Arguments& arguments, StretchSet stretches, int warp) {
  const int blocks = arguments.blocks.value();
#pragma unroll 1
  for (int stretch = stretches.take(); stretch >= 0; stretch = stretches.take()) {
#pragma unroll 1
    for (int piece = warp * blocks + stretch; piece < arguments.combined_pieces; piece += warps * blocks)
      combine_piece<Type>(arguments, piece);
  }
}

}  // namespace turnout::gpu::sm90::decode
