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

__device__ inline Operand load(const uint16_t* tile, int stride) {
  const uint2 pairs = *reinterpret_cast<const uint2*>(tile + own_row(0) * stride + own_column(0));
  return {{{pairs.x, pairs.y}}};
}

__device__ inline Operand load_transposed(const uint16_t* tile, int stride) {
  const auto at = [&](int element) -> uint32_t { return tile[own_column(element) * stride + own_row(0)]; };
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

#define TURNOUT_LDMATRIX(modifier, address)                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"     \
               : "=r"(operand.pairs[0][0]), "=r"(operand.pairs[0][1]), "=r"(operand.pairs[1][0]), \
                 "=r"(operand.pairs[1][1])                                                        \
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(address)))                    \
               : "memory")

/// From shared memory, whose rows are 16-byte aligned and `stride` values apart.
__device__ inline Operand load(const uint16_t* tile, int stride) {
  const int lane = wave_lane();
  Operand operand;
  TURNOUT_LDMATRIX("", tile + (lane / 16 * 8 + lane % 8) * stride + lane / 8 % 2 * 8);
  return operand;
}

__device__ inline Operand load_transposed(const uint16_t* tile, int stride) {
  const int lane = wave_lane();
  Operand operand;
  TURNOUT_LDMATRIX(".trans", tile + lane % 16 * stride + lane / 16 * 8);
  return operand;
}

#undef TURNOUT_LDMATRIX

#endif

}  // namespace turnout::gpu::matrix
