// The GEMM with one weight, the preparation of its inputs, and its division into tasks.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "base/calls/moe.h"
#include "cpu/simd/instruction_set.h"

namespace turnout::cpu {

/// Of the fp32 rows that one chunk of a batch keeps in the workspace.
inline constexpr int64_t max_chunk_bytes = int64_t{256} << 20;

/// A task is one tile of tokens times some rows of a weight. Its accumulators lie on its thread's stack.
inline constexpr int max_task_acc = max_task_rows * max_tile_tokens;
/// A transposed weight is read in runs as long as a task's rows.
inline constexpr int max_transposed_task_rows = 2048;

/// How many of a GEMM's `outputs` one task takes: as many as there is room for their accumulators, but few
/// enough to give every thread several tasks. An output has two rows in a gated layer.
inline int task_width(const WeightData& weight, int outputs, int tiles, int largest_tile, int threads) {
  constexpr int tasks_per_thread = 4;
  const int rows =
      std::min(is_transposed(weight) ? max_transposed_task_rows : max_task_rows, max_task_acc / largest_tile);
  const int widest = rows / (weight.rows / outputs) / acc_row_multiple * acc_row_multiple;
  const int wanted = std::max(ceil_div(outputs, widest), ceil_div(tasks_per_thread * threads, tiles));
  return round_up(ceil_div(outputs, wanted), is_transposed(weight) ? acc_row_multiple : block_columns);
}

inline bool takes_integer_gemm(const WeightData& weight, InputPrecision precision) {
  return precision == InputPrecision::int8 && traits_of(weight.format).integer_codes;
}

/// Why the bf16 GEMMs cannot multiply this weight by inputs of `dtype`, or null.
inline const char* why_not_bf16_gemm(const WeightData& weight, DType dtype) {
  if (dtype != DType::bf16 || weight.has_scales() || weight.values.dtype != DType::bf16)
    return "x and the weights must be bfloat16";
  return weight.column_stride != 1 ? "each row of a weight must be contiguous" : nullptr;
}

inline std::string describe_gemm(const WeightData& weight, InputPrecision precision, bool in_bf16) {
  if (in_bf16) return "in bf16, with sums in fp32";
  if (takes_integer_gemm(weight, precision)) return "in integers on AVX2 or AVX-512, else in fp32";
  if (is_transposed(weight)) return "in fp32, with vectors along its rows, since it is transposed";
  if (weight.column_stride != 1) return "in fp32, read one value at a time, since it has no contiguous axis";
  return "in fp32, with vectors along its columns";
}

/// A weight's kernel wants the channels of each block in its own order, so inputs are written by `store`.
class WeightGemm {
 public:
  WeightGemm(const InstructionSet& instructions, const WeightData& weight, InputPrecision precision)
      : instructions_(instructions),
        weight_(weight),
        precision_(precision),
        narrow_gemm_(takes_integer_gemm(weight, precision) ? instructions.integer_gemm
                                                           : instructions.bf16_gemm) {
    for (int column = 0; column < block_columns; ++column) {
      positions_[column] = narrow_gemm_ != nullptr ? narrow_gemm_->position(column)
                                                   : instructions.position(weight.format, column);
    }
    in_order_ = std::ranges::is_sorted(positions_);
  }

  /// Stores channels `first` (the start of a block) to `first + count`, and zeros to the end of that block.
  template <class Value>
  void store(float* input, int first, int count, Value value) const {
    for (int start = 0; start < count; start += block_columns) {
      float* block = input + first + start;
      const int width = std::min(block_columns, count - start);
      if (width < block_columns) std::fill_n(block, block_columns, 0.0F);
      if (in_order_) {
        for (int i = 0; i < width; ++i) block[i] = value(start + i);
      } else {
        for (int i = 0; i < width; ++i) block[positions_[i]] = value(start + i);
      }
    }
  }

  /// Stores a whole input of bf16 or fp16.
  void convert(const void* codes, DType dtype, float* input) const {
    const auto* bytes = static_cast<const uint8_t*>(codes);
    instructions_.tile_ops.to_float({&bytes, 1}, {dtype, weight_.columns}, input);
    if (in_order_) return;
    for (int first = 0; first < weight_.columns; first += block_columns) {
      std::array<float, block_columns> block;
      std::copy_n(input + first, block_columns, block.begin());
      store(input, first, block_columns, [&](int i) { return block[i]; });
    }
  }

  /// Whether each stored input needs `quantize`.
  [[nodiscard]] bool quantizes() const {
    return narrow_gemm_ != nullptr || precision_ != InputPrecision::native;
  }

  /// Rounds a stored input to bf16 or to 8 bits, and for the fp32 GEMM widens it again. Scale groups are
  /// whole blocks, so the order within a block does not matter.
  void quantize(float* input, const Array2d& static_scale, int expert) const {
    if (narrow_gemm_ != nullptr) return narrow_gemm_->quantize(weight_.format, input, weight_.columns);
    const TileOps& ops = instructions_.tile_ops;
    const int padded = round_up(weight_.columns, block_columns);
    for (int first = 0; first < padded; first += fp8_input_group) {
      float* values = input + first;
      const int count = std::min(fp8_input_group, padded - first);
      const float amax = ops.amax(values, count);
      const bool fp8 = precision_ == InputPrecision::fp8;
      const float scale =
          fp8 ? fp8_input_scale(static_scale, expert, amax, weight_.fp8_dtype()) : int8_input_scale(amax);
      if (fp8) {
        std::array<uint8_t, fp8_input_group> codes;
        const uint8_t* row = codes.data();
        ops.from_float(values, {weight_.fp8_dtype(), count, scale}, codes.data());
        ops.to_float({&row, 1}, {weight_.fp8_dtype(), count}, values);
      } else {
        constexpr float rounder = 0x1.8p23F;  // adding this rounds to an integer
        for (int i = 0; i < count; ++i) values[i] = values[i] / scale + rounder - rounder;
      }
      for (int i = 0; i < count; ++i) values[i] *= scale;
    }
  }

  void run(int expert, int first_row, int rows, std::span<const float* const> inputs, float* acc,
           int64_t stride) const {
    const Gemm gemm{&weight_, expert, first_row, rows, inputs.data(), static_cast<int>(inputs.size()),
                    acc,      stride};
    narrow_gemm_ != nullptr ? narrow_gemm_->run(gemm) : instructions_.gemm(gemm);
  }

 private:
  const InstructionSet& instructions_;
  const WeightData& weight_;
  InputPrecision precision_;
  const NarrowGemm* narrow_gemm_;
  std::array<int, block_columns> positions_{};
  bool in_order_;
};

}  // namespace turnout::cpu
