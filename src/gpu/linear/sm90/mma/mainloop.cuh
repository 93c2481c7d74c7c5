// One warp's part of a work tile: every eighth step along K, for all the tile's rows and tokens.
#pragma once

#include "gpu/linear/sm90/mma/storage.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::linear_mma {

/// The row of each eight that this lane's quad takes. With the bits reversed, loads of 4, 8 and 16 bytes from
/// a swizzled stage have no bank conflicts.
__device__ inline int own_row() { return static_cast<int>(__brev(lane_index() / 4) >> 29); }

template <class C>
class Mainloop {
  using Decoder = typename C::Decoder;

 public:
  using Accumulators = float[row_tiles][4];

  /// What a step needs beside its stage.
  struct Operands {
    uint4 x[C::blocks];
    /// Of this lane's two rows in each tile. Lane t of a quad has block t's.
    uint32_t scales[row_tiles][2];
    uint32_t zeros[row_tiles][2];
  };

  __device__ Mainloop(const Params& params, const WorkTile& work, const uint8_t* x, int64_t x_stride)
      : params_(params),
        work_(work),
        x_(x + (work.first_token + lane_index() / 4) * x_stride + lane_index() % 4 * 16) {}

  /// A step past the last gives zeros.
  __device__ __forceinline__ void fetch(int step, Operands& operands) const {
    const WeightData& weight = params_.weight;
    const int column = step * C::columns;
    const int columns = weight.columns - column - lane_index() % 4 * 8;
    const int tokens = params_.tokens - work_.first_token - lane_index() / 4;
    const auto* from = reinterpret_cast<const uint4*>(x_ + 2 * column);
#pragma unroll
    for (int block = 0; block < C::blocks; ++block)
      operands.x[block] = tokens > 0 && block * block_columns < columns ? from[4 * block] : uint4{};
    if constexpr (!C::is_dense) {
      const int own_column = min(column + lane_index() % 4 * block_columns, weight.columns - block_columns);
      const uint8_t* scales = params_.scales.of_expert(work_.matrix) +
                              Dequantizer<Decoder>::scale_offset(params_.scales, own_column);
      const auto row = [&](int i) TURNOUT_INLINE {
        return min(work_.first_row + 8 * i + own_row(), weight.rows - 1);
      };
      const auto address = [&](int i) TURNOUT_INLINE { return scales + params_.scales.row_offset(row(i)); };
      auto& bits = reinterpret_cast<uint32_t(&)[2 * row_tiles]>(operands.scales);
      if constexpr (Decoder::direct_scales) {
        params_.scales.reader.load(bits, address);
      } else {
#pragma unroll
        for (int i = 0; i < 2 * row_tiles; ++i)
          bits[i] = Dequantizer<Decoder>::load_scale(params_.scales, address(i));
      }
      if constexpr (Decoder::has_zero_points) {
        const uint8_t* zeros = weight.zeros.row(work_.matrix, 0) + params_.scales.index(own_column);
#pragma unroll
        for (int i = 0; i < 2 * row_tiles; ++i)
          operands.zeros[i / 2][i % 2] =
              __ldg(zeros + row(i) * static_cast<uint32_t>(weight.zeros.row_stride));
      }
    }
  }

  /// Waits for the loads of `fetch`.
  static __device__ __forceinline__ Operands take(const Operands& fetched) {
    Operands operands = fetched;
    if constexpr (Decoder::bits == 4) {
#pragma unroll
      for (int block = 0; block < C::blocks; ++block) operands.x[block] = in_nibble_order(operands.x[block]);
    }
    return operands;
  }

  __device__ __forceinline__ void multiply(const uint8_t* stage, const Operands& operands,
                                           Accumulators& acc) const {
#pragma unroll
    for (int tile = 0; tile < row_tiles; ++tile) {
      if (16 * tile >= params_.tiling.rows) break;
      const uint8_t* rows = stage + (16 * tile + own_row()) * C::step_bytes;
      if constexpr (C::is_dense) {
#pragma unroll
        for (int block = 0; block < C::blocks; ++block)
          multiply_block(codes<uint4>(rows, 0, block), codes<uint4>(rows, 1, block), operands, block,
                         acc[tile]);
      } else if constexpr (Decoder::has_unfoldable_scales) {
        if (any_in_wave(!Decoder::can_fold(operands.scales[tile][0] | operands.scales[tile][1]))) {
          multiply_scaled<true>(rows, operands, tile, acc[tile]);
        } else {
          multiply_scaled<false>(rows, operands, tile, acc[tile]);
        }
      } else if (Decoder::direct_scales && params_.scales.covers_k_tile) {
        multiply_scaled<true, Decoder::direct_scales>(rows, operands, tile, acc[tile]);
      } else {
        multiply_scaled<Decoder::scaling == Scaling::promoted>(rows, operands, tile, acc[tile]);
      }
    }
  }

 private:
  using TileAccumulators = float[4];

  /// This lane's eight columns of a block, in one of its two rows.
  template <class Codes>
  static __device__ __forceinline__ Codes codes(const uint8_t* rows, int half, int block) {
    const int swizzle = 16 * (C::step_bytes == 128 ? own_row() : own_row() / 2);
    const int offset = (4 * block + lane_index() % 4) * static_cast<int>(sizeof(Codes));
    return *reinterpret_cast<const Codes*>(rows + half * 8 * C::step_bytes + (offset ^ swizzle));
  }

  static __device__ __forceinline__ void multiply_block(uint4 first, uint4 second, const Operands& operands,
                                                        int block, TileAccumulators& acc) {
    const uint4 x = operands.x[block];
    mma<Decoder::dtype>(acc, {first.x, second.x, first.y, second.y}, x.x, x.y);
    mma<Decoder::dtype>(acc, {first.z, second.z, first.w, second.w}, x.z, x.w);
  }

  /// With `OneScale`, one scale covers the step, and all a quad's lanes have it.
  template <bool Promoted, bool OneScale = false>
  __device__ __forceinline__ void multiply_scaled(const uint8_t* rows, const Operands& operands, int tile,
                                                  TileAccumulators& acc) const {
    using Steps = Dequantizer<Decoder>;
    const uint32_t prepared[2] = {
        Steps::template prepare<Promoted>(params_.scales, operands.scales[tile][0]),
        Steps::template prepare<Promoted>(params_.scales, operands.scales[tile][1])};
    TileAccumulators unscaled = {};
#pragma unroll
    for (int block = 0; block < C::blocks; ++block) {
      const auto of_block = [&](uint32_t own)
                                TURNOUT_INLINE { return OneScale ? own : matrix::from_quarter(own, block); };
      const uint32_t scales[2] = {of_block(prepared[0]), of_block(prepared[1])};
      const auto decode = [&](int half) TURNOUT_INLINE {
        return Steps::template decode<Promoted>(
            codes<typename Steps::Codes>(rows, half, block), scales[half],
            Decoder::has_zero_points ? of_block(operands.zeros[tile][half]) : 0);
      };
      multiply_block(decode(0), decode(1), operands, block, Promoted ? unscaled : acc);
      const bool promotes = Promoted && (!OneScale || block + 1 == C::blocks);
#pragma unroll
      for (int i = 0; promotes && i < 4; ++i) {
        acc[i] = fmaf(unscaled[i], Steps::template factor<Promoted>(scales[i / 2]), acc[i]);
        unscaled[i] = 0;
      }
    }
  }

  const Params& params_;
  WorkTile work_;
  /// This lane's first vector, in global or shared memory.
  const uint8_t* x_;
};

}  // namespace turnout::gpu::sm90::linear_mma
