// One wave's part in the portable GEMM: it decodes its rows of a stage, and multiplies them by every slot.
#pragma once

#include "gpu/dequant/dequantizer.cuh"
#include "gpu/moe/portable/storage.cuh"

namespace turnout::gpu::portable {

template <class Config>
class Mainloop {
 public:
  using Stage = typename Config::Stage;
  using Accumulators = typename Config::Accumulators;

  __device__ __forceinline__ Mainloop(const GemmParams& gemm, const WorkTile& work)
      : gemm_(gemm), first_row_(wave_index() * Config::wave_rows), slots_(work.tile.count) {
    if constexpr (!Config::dense) {
#pragma unroll
      for (int i = 0; i < own_rows; ++i) {
        const int row = min(work.first_row + own_row(i), gemm.weight.rows - 1);
        scale_rows_[i] = gemm.scales.row(work.tile.expert, gemm.order.weight_row(row));
        if constexpr (Decoder::has_zero_points)
          zero_rows_[i] = gemm.weight.zeros.row(work.tile.expert, gemm.order.weight_row(row));
      }
      load_scales(0);
    }
  }

  /// Prepares this stage's scales, and loads the next one's. Call it before starting copies: loads return in
  /// order, and these are needed sooner.
  __device__ __forceinline__ void begin_stage(int first_column) {
    promoted_ = gemm_.input_scales != nullptr;
    if constexpr (!Config::dense) {
      if constexpr (Decoder::has_unfoldable_scales) {
        bool unfoldable = false;
#pragma unroll
        for (int i = 0; i < k_tiles * own_rows; ++i)
          unfoldable |= !Decoder::can_fold(next_scales_[i / own_rows][i % own_rows]);
        promoted_ = any_in_wave(promoted_ || unfoldable);
      }
      if (always_promoted || promoted_) {
        prepare<true>();
      } else {
        prepare<false>();
      }
      load_scales(first_column + Config::columns);
    }
  }

  __device__ __forceinline__ void add(Stage& stage, int first_column, Accumulators& acc) const {
    // AMD's compiler gives each branch its own accumulators, and two that promote would fill the registers.
    if (promoted_ || (wave_size == 64 && always_promoted)) {
      add_blocks<true, true>(stage, gemm_.weight.columns - first_column, acc);
    } else {
      add_blocks<always_promoted, false>(stage, gemm_.weight.columns - first_column, acc);
    }
  }

 private:
  using Decoder = typename Config::Decoder;
  using Dequant = Dequantizer<Decoder>;
  static constexpr bool always_promoted = Decoder::scaling == Scaling::promoted;
  static constexpr int lane_rows = matrix::lane_rows;
  static constexpr int own_rows = Config::row_tiles * lane_rows;
  /// Each quarter of a row's lanes holds the scale of one of a K tile's four blocks.
  static constexpr int k_tiles = ceil_div(Config::blocks, 4);
  /// 4-bit codes decode out of order. Whichever operand has fewer values is put in the other's order.
  static constexpr bool reorders_inputs = Decoder::bits == 4 && Config::slot_tiles == 1;
  static constexpr bool reorders_weights = Decoder::bits == 4 && !reorders_inputs;
  /// A wide tile has enough work in one block, and its stage is at most one K tile.
  static constexpr int unrolled_blocks = Config::slot_tiles == 1 ? Config::blocks : 1;
  using Scales = uint32_t[k_tiles][own_rows];

  struct Block {
    matrix::Operand halves[Config::row_tiles][2];
    float factors[own_rows];
  };

  [[nodiscard]] __device__ int own_row(int i) const {
    return first_row_ + i / lane_rows * tile_side + matrix::own_row(i % lane_rows);
  }

  __device__ __forceinline__ void load_scales(int first_column) {
#pragma unroll
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const int block = 4 * k_tile + matrix::own_quarter() % Config::blocks;
      const int column = min(first_column + block * block_columns, gemm_.weight.columns - block_columns);
      const uint32_t offset = Dequant::scale_offset(gemm_.scales, column);
#pragma unroll
      for (int i = 0; i < own_rows; ++i) {
        next_scales_[k_tile][i] = Dequant::load_scale(gemm_.scales, scale_rows_[i] + offset);
        if constexpr (Decoder::has_zero_points)
          next_zeros_[k_tile][i] = __ldg(zero_rows_[i] + gemm_.scales.index(column));
      }
    }
  }

  template <bool Promoted>
  __device__ __forceinline__ void prepare() {
#pragma unroll
    for (int i = 0; i < k_tiles * own_rows; ++i) {
      scales_[i / own_rows][i % own_rows] =
          Dequant::template prepare<Promoted>(gemm_.scales, next_scales_[i / own_rows][i % own_rows]);
      if constexpr (Decoder::has_zero_points) {
        uint32_t& zeros = zeros_[i / own_rows];
        zeros = (i % own_rows == 0 ? 0 : zeros) | next_zeros_[i / own_rows][i % own_rows] << i % own_rows * 8;
      }
    }
  }

  template <bool Promoted, bool ScalesInputs>
  __device__ __forceinline__ void add_blocks(Stage& stage, int columns_left, Accumulators& acc) const {
#pragma unroll unrolled_blocks
    for (int index = 0; index < Config::blocks; ++index) {
      if ((Config::slot_tiles > 1 || index == 4) && index * block_columns >= columns_left) break;
      const Block block = decode<Promoted>(stage, index, k_tiles == 1 ? 0 : index / 4);
#pragma unroll
      for (int first = 0; first < Config::slots; first += Config::slot_step) {
        // nvcc spills with `continue` here, and AMD's compiler with `break`.
        const bool unused = first > 0 && first >= slots_;
        if (unused && wave_size == 32) break;
        if (unused) continue;
#pragma unroll
        for (int slot = first; slot < first + Config::slot_step; slot += tile_side)
          add_tile<Promoted, ScalesInputs>(stage, index, block, slot, acc[slot / tile_side]);
      }
    }
  }

  static __device__ const uint16_t* value_in(const uint4* vector, int index) {
    return reinterpret_cast<const uint16_t*>(vector) + index % 8;
  }

  /// Rows that are a multiple of eight apart are swizzled alike, so a lane computes one address for them all.
  static __device__ __forceinline__ matrix::Operand load_dense(Stage& stage, int first_row,
                                                               int first_column) {
    if constexpr (Config::transposed) {
      return matrix::load_transposed<matrix::Side::left>([&](int column, int row) {
        return value_in(stage.weight(column, row / 8, first_row / 8) + first_column * Config::line_vectors,
                        row);
      });
    } else {
      return matrix::load<matrix::Side::left>([&](int row, int column) {
        return value_in(stage.weight(row, column / 8, first_column / 8) + first_row * Config::line_vectors,
                        column);
      });
    }
  }

  [[nodiscard]] __device__ __forceinline__ typename Dequant::Codes load_codes(Stage& stage, int index,
                                                                              int i) const {
    constexpr int vector_lanes = 4 / Config::block_vectors;
    const int quarter = matrix::own_quarter();
    const uint4* vector = stage.weight(own_row(0), quarter / vector_lanes, index * Config::block_vectors) +
                          i * (tile_side / lane_rows) * Config::line_vectors;
    return reinterpret_cast<const typename Dequant::Codes*>(vector)[quarter % vector_lanes];
  }

  template <bool Promoted>
  __device__ __forceinline__ Block decode(Stage& stage, int index, int k_tile) const {
    Block block;
    const uint32_t zeros = Decoder::has_zero_points ? matrix::from_quarter(zeros_[k_tile], index % 4) : 0;
#pragma unroll
    for (int tile = 0; tile < Config::row_tiles; ++tile) {
      uint4 rows[lane_rows];
#pragma unroll
      for (int r = 0; r < lane_rows; ++r) {
        const int i = tile * lane_rows + r;
        block.factors[i] = 1.0F;
        if constexpr (!Config::dense) {
          const uint32_t scale = matrix::from_quarter(scales_[k_tile][i], index % 4);
          block.factors[i] = Dequant::template factor<Promoted>(scale);
          rows[r] =
              Dequant::template decode<Promoted>(load_codes(stage, index, i), scale, zeros >> 8 * i & 255);
          if constexpr (reorders_weights) rows[r] = from_nibble_order(rows[r]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (Config::dense) {
          block.halves[tile][half] =
              load_dense(stage, first_row_ + tile * tile_side, index * block_columns + half * tile_side);
        } else {
          block.halves[tile][half] = matrix::operand_of(rows, half);
        }
      }
    }
    return block;
  }

  static __device__ __forceinline__ void load_inputs(Stage& stage, int index, int first_slot,
                                                     matrix::Operand (&halves)[2]) {
    const auto vector_at = [&](int row, int vector) {
      return stage.input(row % Config::tile_slots, vector, 4 * index) + first_slot * Config::input_vectors;
    };
    if constexpr (Config::dense) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        halves[half] = matrix::load<matrix::Side::right>(
            [&](int row, int column) { return value_in(vector_at(row, 2 * half + column / 8), column); });
      }
    } else {
      uint4 rows[lane_rows];
#pragma unroll
      for (int r = 0; r < lane_rows; ++r) {
        rows[r] = *vector_at(matrix::own_row(r), matrix::own_quarter());
        if constexpr (reorders_inputs) rows[r] = in_nibble_order(rows[r]);
      }
      halves[0] = matrix::operand_of(rows, 0);
      halves[1] = matrix::operand_of(rows, 1);
    }
  }

  template <bool Promoted, bool ScalesInputs>
  __device__ __forceinline__ void add_tile(Stage& stage, int index, const Block& block, int first_slot,
                                           matrix::Accumulator (&acc)[Config::row_tiles]) const {
    matrix::Operand inputs[2];
    load_inputs(stage, index, first_slot, inputs);
    float input_scales[4];
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      const int slot = first_slot + matrix::own_column(element) % Config::tile_slots;
      input_scales[element] =
          ScalesInputs && gemm_.input_scales != nullptr ? stage.input_scales[index / 4][slot] : 1.0F;
    }
#pragma unroll
    for (int tile = 0; tile < Config::row_tiles; ++tile) {
      matrix::Accumulator block_acc = Promoted ? matrix::Accumulator{} : acc[tile];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        matrix::multiply<Decoder::dtype, Config::tile_slots>(block_acc, block.halves[tile][half],
                                                             inputs[half]);
      }
#pragma unroll
      for (int i = 0; i < 4 * lane_rows; ++i) {
        const float partial = block_acc.values[i / 4][i % 4];
        float& sum = acc[tile].values[i / 4][i % 4];
        sum = Promoted ? fmaf(partial * input_scales[i % 4], block.factors[tile * lane_rows + i / 4], sum)
                       : partial;
      }
    }
  }

  const GemmParams& gemm_;
  int first_row_;
  int slots_;
  const uint8_t* scale_rows_[own_rows];
  bool promoted_;
  Scales scales_ = {};
  Scales next_scales_;
  const uint8_t* zero_rows_[own_rows];
  /// A byte for each row.
  uint32_t zeros_[k_tiles] = {};
  Scales next_zeros_;
  static_assert(own_rows <= 4);
};

}  // namespace turnout::gpu::portable
