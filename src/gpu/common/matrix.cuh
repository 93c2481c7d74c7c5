// A wave's product of 16 x 16 tiles, by mma or by MFMA. `TileLayout` says where their elements lie.
#pragma once

#include "gpu/common/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/tile_layout.h"

namespace turnout::gpu::matrix {

using Layout = TileLayout<wave_size>;
inline constexpr int lane_rows = Layout::lane_rows;

/// 16-bit values, in pairs.
struct Operand {
  uint32_t pairs[lane_rows][2];
};

struct Sums {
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
__device__ inline Operand rounded(const Sums& sums) {
  Operand operand;
#pragma unroll
  for (int row = 0; row < lane_rows; ++row) {
    operand.pairs[row][0] = Pair<Type>::pack(sums.values[row][0], sums.values[row][1]);
    operand.pairs[row][1] = Pair<Type>::pack(sums.values[row][2], sums.values[row][3]);
  }
  return operand;
}

/// Half `half` of each lane row's eight values. A product does not depend on the order of its columns, so a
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

/// Which operand a tile is loaded for. The two lie alike, but mma wants their registers in different orders.
enum class Side : uint8_t { left, right };

#ifdef TURNOUT_HIP

__device__ inline uint32_t from_quarter(uint32_t value, int quarter) {
  return wave_shuffle(value, wave_lane() % tile_side + quarter * tile_side);
}

template <DType Type, int Columns = tile_side>
__device__ inline void multiply(Sums& sums, const Operand& left, const Operand& right) {
  using Floats = float __attribute__((vector_size(16)));
  using Shorts = short __attribute__((vector_size(8)));
  using Halves = _Float16 __attribute__((vector_size(8)));
  using Values = std::conditional_t<Type == DType::bf16, Shorts, Halves>;
  const auto first = __builtin_bit_cast(Values, right);
  const auto second = __builtin_bit_cast(Values, left);
  auto floats = __builtin_bit_cast(Floats, sums);
  if constexpr (Type == DType::bf16) {
    floats = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(first, second, floats, 0, 0, 0);
  } else {
    floats = __builtin_amdgcn_mfma_f32_16x16x16f16(first, second, floats, 0, 0, 0);
  }
  sums = __builtin_bit_cast(Sums, floats);
}

template <Side For, class Address>
__device__ inline Operand load(Address address) {
  const uint2 pairs = *reinterpret_cast<const uint2*>(address(own_row(0), own_column(0)));
  return {{{pairs.x, pairs.y}}};
}

template <Side For, class Address>
__device__ inline Operand load_transposed(Address address) {
  const auto at = [&](int element) -> uint32_t { return *address(own_column(element), own_row(0)); };
  return {{{at(0) | at(1) << 16, at(2) | at(3) << 16}}};
}

#else

/// The value of the lane that holds that quarter of this lane's rows.
__device__ inline uint32_t from_quarter(uint32_t value, int quarter) {
  return __shfl_sync(whole_warp, value, quarter, 4);
}

#define TURNOUT_MMA(types)                                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                                                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                \
      : "+f"(sums.values[0][2 * half]), "+f"(sums.values[0][2 * half + 1]), "+f"(sums.values[1][2 * half]), \
        "+f"(sums.values[1][2 * half + 1])                                                                  \
      : "r"(left.pairs[0][0]), "r"(left.pairs[1][0]), "r"(left.pairs[0][1]), "r"(left.pairs[1][1]),         \
        "r"(right.pairs[half][0]), "r"(right.pairs[half][1]))

/// sums[i][j] += left's row i . right's row j, at least for each j below `Columns`.
template <DType Type, int Columns = tile_side>
__device__ inline void multiply(Sums& sums, const Operand& left, const Operand& right) {
#pragma unroll
  for (int half = 0; half < Columns / 8; ++half) {
    if constexpr (Type == DType::bf16) TURNOUT_MMA("bf16.bf16");
    if constexpr (Type == DType::fp16) TURNOUT_MMA("f16.f16");
  }
}

#undef TURNOUT_MMA

#define TURNOUT_LDMATRIX(modifier)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(operand.pairs[0][0]), "=r"(operand.pairs[left ? 1 : 0][left ? 0 : 1]),  \
                 "=r"(operand.pairs[left ? 0 : 1][left ? 1 : 0]), "=r"(operand.pairs[1][1])   \
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(from)))                   \
               : "memory")

/// Each eight lanes name the rows of one 8 x 8 quarter of the tile.
template <Side For, bool Transposed, class Address>
__device__ inline Operand load_quarters(Address address) {
  constexpr bool left = For == Side::left;
  const int lane = wave_lane();
  const uint16_t* from = left != Transposed ? address(lane % 16, lane / 16 * 8)
                                            : address(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
  Operand operand;
  if constexpr (Transposed) TURNOUT_LDMATRIX(".trans");
  if constexpr (!Transposed) TURNOUT_LDMATRIX("");
  return operand;
}

#undef TURNOUT_LDMATRIX

/// From shared memory. `address(row, column)` is that of a stored value; each eight of a row are an aligned
/// vector.
template <Side For, class Address>
__device__ inline Operand load(Address address) {
  return load_quarters<For, false>(address);
}

template <Side For, class Address>
__device__ inline Operand load_transposed(Address address) {
  return load_quarters<For, true>(address);
}

#endif

/// The addresses of a tile whose rows are `stride` values apart.
__device__ inline auto rows_at(const uint16_t* tile, int stride) {
  return [=](int row, int column) { return tile + row * stride + column; };
}

}  // namespace turnout::gpu::matrix
