// One wave's part in the portable product: it decodes its rows of a stage, and multiplies them by every slot.
#pragma once

#include "gpu/portable/moe_job.cuh"

namespace turnout::gpu::portable {

template <class Config>
class Multiplier {
 public:
  using Stage = typename Config::Stage;
  using Sums = typename Config::Sums;

  __device__ __forceinline__ Multiplier(const ProductCall& call, const Job& job)
      : call_(call), first_row_(wave_index() * Config::wave_rows), slots_(job.tile.count) {
    if constexpr (Format::scaled) {
#pragma unroll
      for (int i = 0; i < own_rows; ++i) {
        const int row = min(job.first_row + own_row(i), call.weight.rows - 1);
        scale_rows_[i] = call.scales.row(job.tile.expert, call.order.weight_row(row));
      }
      load_scales(0);
    }
  }

  __device__ __forceinline__ void add(const Stage& stage, int first_column, Sums& sums) {
    Scales scales = {};
    bool promoted = false;
    if constexpr (Format::scaled) {
#pragma unroll
      for (int i = 0; i < spans * own_rows; ++i) {
        scales[i / own_rows][i % own_rows] = next_scales_[i / own_rows][i % own_rows];
        promoted |= Format::must_promote(scales[i / own_rows][i % own_rows]);
      }
      load_scales(first_column + Config::columns);
      promoted = !Format::always_promoted && any_in_wave(promoted);
    }
    if (promoted || call_.input_scales != nullptr) {
      add_blocks<true, true>(stage, scales, sums);
    } else {
      add_blocks<Format::always_promoted, false>(stage, scales, sums);
    }
  }

 private:
  using Format = typename Config::Format;
  static constexpr int lane_rows = matrix::lane_rows;
  static constexpr int own_rows = Config::row_tiles * lane_rows;
  /// Each quarter of a row's lanes holds the scale of one of a span's four blocks.
  static constexpr int spans = ceil_div(Config::blocks, 4);
  /// 4-bit codes decode out of order. Whichever operand has fewer values is put in the other's order.
  static constexpr bool reorders_inputs = Format::bits == 4 && Config::slot_tiles == 1;
  static constexpr bool reorders_weights = Format::bits == 4 && !reorders_inputs;
  using Scales = uint32_t[spans][own_rows];

  struct Block {
    matrix::Operand halves[Config::row_tiles][2];
    float factors[own_rows];
  };

  [[nodiscard]] __device__ int own_row(int i) const {
    return first_row_ + i / lane_rows * tile_side + matrix::own_row(i % lane_rows);
  }

  __device__ __forceinline__ void load_scales(int first_column) {
#pragma unroll
    for (int span = 0; span < spans; ++span) {
      const int block = 4 * span + matrix::own_quarter() % Config::blocks;
      const uint32_t offset =
          call_.scales.offset(min(first_column + block * block_values, call_.weight.columns - block_values));
#pragma unroll
      for (int i = 0; i < own_rows; ++i)
        next_scales_[span][i] = Format::load_scale(call_.scales, scale_rows_[i] + offset);
    }
  }

  template <bool Promoted, bool ScalesInputs>
  __device__ __forceinline__ void add_blocks(const Stage& stage, Scales& scales, Sums& sums) const {
    if constexpr (Format::scaled) {
#pragma unroll
      for (int i = 0; i < spans * own_rows; ++i) {
        uint32_t& scale = scales[i / own_rows][i % own_rows];
        scale = Format::prepare(call_.scales, scale, Promoted);
      }
    }
    // A wide job's block is long enough by itself, and has one span.
#pragma unroll(Config::slot_tiles == 1 ? Config::blocks : 1)
    for (int index = 0; index < Config::blocks; ++index) {
      const Block block = decode<Promoted>(stage, index, scales[spans == 1 ? 0 : index / 4]);
#pragma unroll
      for (int tile = 0; tile < Config::slot_tiles; ++tile) {
        if (tile > 0 && tile * tile_side % Config::slot_step == 0 && tile * tile_side >= slots_) break;
        add_tile<Promoted, ScalesInputs>(stage, index, block, tile * tile_side, sums[tile]);
      }
    }
  }

  template <bool Promoted>
  __device__ __forceinline__ Block decode(const Stage& stage, int index,
                                          const uint32_t (&scales)[own_rows]) const {
    Block block;
#pragma unroll
    for (int tile = 0; tile < Config::row_tiles; ++tile) {
      uint4 rows[lane_rows];
#pragma unroll
      for (int r = 0; r < lane_rows; ++r) {
        const int i = tile * lane_rows + r;
        const uint32_t scale = Format::scaled ? matrix::from_quarter(scales[i], index % 4) : 0;
        block.factors[i] = Format::factor(scale);
        if constexpr (!Format::transposed) {
          const auto* codes = reinterpret_cast<const typename Format::Codes*>(stage.weights[index]);
          rows[r] = Format::decode(codes[4 * own_row(i) + matrix::own_quarter()], scale, Promoted);
          if constexpr (reorders_weights) rows[r] = from_nibble_order(rows[r]);
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (Format::transposed) {
          constexpr int stride = Config::weight_block_bytes / block_values / 2;
          const auto* columns = reinterpret_cast<const uint16_t*>(stage.weights[index]);
          block.halves[tile][half] =
              matrix::load_transposed(columns + (half * stride + tile) * tile_side + first_row_, stride);
        } else {
          block.halves[tile][half] = matrix::operand_of(rows, half);
        }
      }
    }
    return block;
  }

  template <bool Promoted, bool ScalesInputs>
  __device__ __forceinline__ void add_tile(const Stage& stage, int index, const Block& block, int first_slot,
                                           matrix::Sums (&sums)[Config::row_tiles]) const {
    uint4 inputs[lane_rows];
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      inputs[r] =
          stage.inputs[index][first_slot + matrix::own_row(r) % Config::tile_slots][matrix::own_quarter()];
      if constexpr (reorders_inputs) inputs[r] = in_nibble_order(inputs[r]);
    }
    float input_scales[4];
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      const int slot = first_slot + matrix::own_column(element) % Config::tile_slots;
      input_scales[element] =
          ScalesInputs && call_.input_scales != nullptr ? stage.input_scales[index / 4][slot] : 1.0F;
    }
#pragma unroll
    for (int tile = 0; tile < Config::row_tiles; ++tile) {
      matrix::Sums products = Promoted ? matrix::Sums{} : sums[tile];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        matrix::multiply<Format::dtype, Config::tile_slots>(products, block.halves[tile][half],
                                                            matrix::operand_of(inputs, half));
      }
#pragma unroll
      for (int i = 0; i < 4 * lane_rows; ++i) {
        const float product = products.values[i / 4][i % 4];
        float& sum = sums[tile].values[i / 4][i % 4];
        sum = Promoted ? fmaf(product * input_scales[i % 4], block.factors[tile * lane_rows + i / 4], sum)
                       : product;
      }
    }
  }

  const ProductCall& call_;
  int first_row_;
  int slots_;
  const uint8_t* scale_rows_[own_rows];
  Scales next_scales_;
};

}  // namespace turnout::gpu::portable
