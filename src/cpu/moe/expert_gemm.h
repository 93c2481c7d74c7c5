// One of the layer's two GEMMs, and the preparation of its inputs.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/moe/chunk.h"

namespace turnout::cpu {

inline bool takes_integer_gemm(const WeightData& weight, InputPrecision precision) {
  return precision == InputPrecision::int8 && traits_of(weight.format).integer_codes;
}

/// A weight's kernel wants the channels of each block in its own order, so inputs are written by `store`.
class ExpertGemm {
 public:
  ExpertGemm(const InstructionSet& instructions, const WeightData& weight, InputPrecision precision)
      : instructions_(instructions),
        weight_(weight),
        precision_(precision),
        integer_gemm_(takes_integer_gemm(weight, precision) ? instructions.integer_gemm : nullptr) {
    for (int column = 0; column < block_columns; ++column) {
      positions_[column] = integer_gemm_ != nullptr ? integer_gemm_->position(column)
                                                    : instructions.position(weight.format, column);
    }
  }

  /// Stores channels `first` (the start of a block) to `first + count`, and zeros to the end of that block.
  template <class Value>
  void store(float* input, int first, int count, Value value) const {
    for (int start = 0; start < count; start += block_columns) {
      float* block = input + first + start;
      const int width = std::min(block_columns, count - start);
      if (width < block_columns) std::fill_n(block, block_columns, 0.0F);
      for (int i = 0; i < width; ++i) block[positions_[i]] = value(start + i);
    }
  }

  /// Quantises a stored input to 8 bits, and for the fp32 GEMM dequantises it again. Scale groups are whole
  /// blocks, so the order within a block does not matter.
  void quantize(float* input, const Array2d& static_scale, int expert) const {
    if (integer_gemm_ != nullptr) return integer_gemm_->quantize(weight_.format, input, weight_.columns);
    const TileOps& ops = instructions_.tile_ops;
    const int padded = round_up(weight_.columns, block_columns);
    for (int first = 0; first < padded; first += fp8_input_group) {
      float* values = input + first;
      const int count = std::min(fp8_input_group, padded - first);
      const float amax = ops.amax(values, count);
      const bool fp8 = precision_ == InputPrecision::fp8;
      const float scale = fp8 ? fp8_input_scale(static_scale, expert, amax) : int8_input_scale(amax);
      if (fp8) {
        std::array<uint8_t, fp8_input_group> codes;
        const uint8_t* row = codes.data();
        ops.from_float(values, {DType::e4m3, count, scale}, codes.data());
        ops.to_float({&row, 1}, {DType::e4m3, count}, values);
      } else {
        constexpr float rounder = 0x1.8p23F;  // adding this rounds to an integer
        for (int i = 0; i < count; ++i) values[i] = values[i] / scale + rounder - rounder;
      }
      for (int i = 0; i < count; ++i) values[i] *= scale;
    }
  }

  void run(const SlotTile& tile, int first_row, int rows, const float* const* inputs, float* acc,
           int64_t stride) const {
    const Gemm gemm{&weight_, tile.expert, first_row, rows, inputs, tile.count, acc, stride};
    integer_gemm_ != nullptr ? integer_gemm_->run(gemm) : instructions_.gemm(gemm);
  }

 private:
  const InstructionSet& instructions_;
  const WeightData& weight_;
  InputPrecision precision_;
  const IntegerGemm* integer_gemm_;
  std::array<int, block_columns> positions_{};
};

}  // namespace turnout::cpu
