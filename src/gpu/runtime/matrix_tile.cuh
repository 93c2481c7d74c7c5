// A wave multiplies 16 x 16 tiles, by mma on NVIDIA's cards and by MFMA on AMD's. `TileLayout` says where
// their elements lie.
#pragma once

#include "gpu/dequant/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/tile_layout.h"

#ifndef TURNOUT_HIP
#include "gpu/ptx/mma.cuh"
#endif

namespace turnout::gpu::matrix {

using Layout = TileLayout<wave_size>;
inline constexpr int lane_rows = Layout::lane_rows;

/// 16-bit values, in pairs.
struct Operand {
  uint32_t pairs[lane_rows][2];
};

struct Accumulator {
  float values[lane_rows][4];
};

__device__ inline int own_row(int lane_row) { return Layout::row(wave_lane(), lane_row); }
__device__ inline int own_column(int element) { return Layout::column(wave_lane(), element); }
__device__ inline int own_quarter() { return Layout::quarter(wave_lane()); }

__device__ inline float max_over_quarters(float value) {
  return max_over_lanes<Layout::quarter_distance, 4 * Layout::quarter_distance>(value);
}

__device__ inline float sum_over_quarters(float value) {
  return sum_over_lanes<Layout::quarter_distance, 4 * Layout::quarter_distance>(value);
}

template <DType Type>
__device__ inline Operand to_operand(const Accumulator& acc) {
  Operand operand;
#pragma unroll
  for (int row = 0; row < lane_rows; ++row) {
    operand.pairs[row][0] = Pair<Type>::pack(acc.values[row][0], acc.values[row][1]);
    operand.pairs[row][1] = Pair<Type>::pack(acc.values[row][2], acc.values[row][3]);
  }
  return operand;
}

/// Half `half` of each lane row's eight values. A GEMM does not depend on the order along K, so a
/// lane may take any eight, provided that it takes the same of both operands.
__device__ inline Operand operand_of(const uint4 (&rows)[lane_rows], int half) {
  Operand operand;
#pragma unroll
  for (int row = 0; row < lane_rows; ++row) {
    operand.pairs[row][0] = half == 0 ? rows[row].x : rows[row].z;
    operand.pairs[row][1] = half == 0 ? rows[row].y : rows[row].w;
  }
  return operand;
}

/// Which operand a tile is loaded for. The two have one layout, but mma wants their registers in different
/// orders.
enum class Side : uint8_t { left, right };

#ifdef TURNOUT_HIP

__device__ inline uint32_t from_quarter(uint32_t value, int quarter) {
  return wave_shuffle(value, wave_lane() % tile_side + quarter * tile_side);
}

template <DType Type, int Columns = tile_side>
__device__ inline void multiply(Accumulator& acc, const Operand& left, const Operand& right) {
  using Floats = float __attribute__((vector_size(16)));
  using Shorts = short __attribute__((vector_size(8)));
  using Halves = _Float16 __attribute__((vector_size(8)));
  using Values = std::conditional_t<Type == DType::bf16, Shorts, Halves>;
  const auto first = __builtin_bit_cast(Values, right);
  const auto second = __builtin_bit_cast(Values, left);
  auto floats = __builtin_bit_cast(Floats, acc);
  if constexpr (Type == DType::bf16) {
    floats = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(first, second, floats, 0, 0, 0);
  } else {
    floats = __builtin_amdgcn_mfma_f32_16x16x16f16(first, second, floats, 0, 0, 0);
  }
  acc = __builtin_bit_cast(Accumulator, floats);
}

template <Side For, bool Transposed = false, class Address>
__device__ inline Operand load(Address address) {
  if constexpr (Transposed) {
    const auto at = [&](int element) -> uint32_t { return *address(own_column(element), own_row(0)); };
    return {{{at(0) | at(1) << 16, at(2) | at(3) << 16}}};
  } else {
    const uint2 pairs = *reinterpret_cast<const uint2*>(address(own_row(0), own_column(0)));
    return {{{pairs.x, pairs.y}}};
  }
}

#else

/// The value of the lane that holds quarter number `quarter` of this lane's rows.
__device__ inline uint32_t from_quarter(uint32_t value, int quarter) {
  return __shfl_sync(full_mask, value, quarter, 4);
}

/// acc[i][j] += left's row i . right's row j, at least for each j below `Columns`.
template <DType Type, int Columns = tile_side>
__device__ inline void multiply(Accumulator& acc, const Operand& left, const Operand& right) {
#pragma unroll
  for (int half = 0; half < Columns / 8; ++half) {
    float* upper = &acc.values[0][2 * half];
    float* lower = &acc.values[1][2 * half];
    float four[4] = {upper[0], upper[1], lower[0], lower[1]};
    mma<Type>(four, {left.pairs[0][0], left.pairs[1][0], left.pairs[0][1], left.pairs[1][1]},
              right.pairs[half][0], right.pairs[half][1]);
    upper[0] = four[0];
    upper[1] = four[1];
    lower[0] = four[2];
    lower[1] = four[3];
  }
}

/// From shared memory. `address(row, column)` is that of a stored value; each eight of a row are an aligned
/// vector.
template <Side For, bool Transposed = false, class Address>
__device__ inline Operand load(Address address) {
  // Each eight lanes name the rows of one 8 x 8 quarter of the tile.
  constexpr bool left = For == Side::left;
  const int lane = wave_lane();
  const uint16_t* from = left != Transposed ? address(lane % 16, lane / 16 * 8)
                                            : address(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
  uint32_t words[4];
  if constexpr (Transposed) {
    ldmatrix_trans(words, shared_address(from));
  } else {
    ldmatrix(words, shared_address(from));
  }
  return {{{words[0], words[left ? 2 : 1]}, {words[left ? 1 : 2], words[3]}}};
}

#endif

template <Side For, class Address>
__device__ inline Operand load_transposed(Address address) {
  return load<For, true>(address);
}

/// The addresses of a tile whose rows are `stride` values apart.
__device__ inline auto rows_at(const uint16_t* tile, int stride) {
  return [=](int row, int column) { return tile + row * stride + column; };
}

}  // namespace turnout::gpu::matrix
