// One thread's part in filling a stage of the portable product. What lies past the weight's end becomes
// zeros.
#pragma once

#include "gpu/portable/moe_job.cuh"
#include "gpu/runtime/copies.cuh"

namespace turnout::gpu::portable {

template <class Config>
class StageLoader {
 public:
  using Stage = typename Config::Stage;

  __device__ __forceinline__ StageLoader(const ProductCall& call, const Job& job, const int* input_rows)
      : call_(call), input_rows_(input_rows), slots_(job.tile.count) {
    const int row = job.first_row + (transposed ? 8 * vector() : line());
    rows_left_ = call.weight.rows - row;
    first_ = call.weight.values.row(job.tile.expert, call.order.weight_row(row)) +
             (transposed ? line() * 2 * call.weight.column_stride : 16 * vector());
    pass_stride_ = transposed ? pass_lines * 2 * call.weight.column_stride
                              : call.order.weight_row(pass_lines) * call.weight.values.row_stride;
  }

  __device__ __forceinline__ void start(int first_column, Stage& stage) {
    if constexpr (transposed) {
      start_columns(first_column, stage);
    } else {
      start_rows(first_column, stage);
    }
    const int own_vector = thread_index() % input_vectors;
    const int column = first_column + 8 * own_vector;
#pragma unroll
    for (int pass = 0; pass < input_passes; ++pass) {
      const int slot = input_slot(pass);
      if (slot >= slots_) break;
      inputs_.start(pass, &stage.inputs[own_vector / 4][slot][own_vector % 4],
                    call_.inputs.row(input_rows_[slot]) + column, column < call_.weight.columns);
    }
    if (!copies_scale()) return;
    const int groups = ceil_div(call_.weight.columns, fp8_input_group);
    const int slot = thread_index() / Config::groups;
    const int group = thread_index() % Config::groups;
    scale_.start(0, &stage.input_scales[group][slot],
                 call_.input_scales + int64_t{input_rows_[slot]} * groups +
                     min(first_column / fp8_input_group + group, groups - 1),
                 true);
  }

  __device__ __forceinline__ void land() const {
#pragma unroll
    for (int pass = 0; pass < weight_passes; ++pass) weights_.land(pass);
#pragma unroll
    for (int pass = 0; pass < input_passes; ++pass) {
      if (input_slot(pass) < slots_) inputs_.land(pass);
    }
    if (copies_scale()) scale_.land(0);
  }

 private:
  static constexpr bool transposed = Config::Format::transposed;
  static constexpr int bits = Config::Format::bits;
  /// A line is what is contiguous: a row, or a transposed weight's column.
  static constexpr int line_vectors = transposed ? Config::rows / 8 : Config::columns * bits / 128;
  static constexpr int pass_lines = Config::threads / line_vectors;
  static constexpr int weight_passes = (transposed ? Config::columns : Config::rows) / pass_lines;
  static_assert(transposed || pass_lines % 16 == 0, "a pass moves every row alike");
  static constexpr int input_vectors = Config::columns / 8;
  static constexpr int input_passes = ceil_div(Config::slots * input_vectors, Config::threads);

  static __device__ int vector() { return thread_index() % line_vectors; }
  static __device__ int line() { return thread_index() / line_vectors; }
  static __device__ int input_slot(int pass) {
    return (pass * Config::threads + thread_index()) / input_vectors;
  }

  [[nodiscard]] __device__ bool copies_scale() const {
    return call_.input_scales != nullptr && thread_index() < slots_ * Config::groups;
  }

  __device__ __forceinline__ void start_rows(int first_column, Stage& stage) {
    constexpr int block_vectors = bits / 4;
    const bool inside = first_column + vector() * (128 / bits) < call_.weight.columns;
    auto* to = reinterpret_cast<uint4*>(stage.weights[vector() / block_vectors]) + line() * block_vectors +
               vector() % block_vectors;
    const uint8_t* from = first_ + first_column / 8 * bits;
#pragma unroll
    for (int pass = 0; pass < weight_passes; ++pass, from += pass_stride_)
      weights_.start(pass, to + pass * pass_lines * block_vectors, from,
                     inside && pass * pass_lines < rows_left_);
  }

  /// A block's columns are stored where a transposing load gives each lane eight neighbours.
  __device__ __forceinline__ void start_columns(int first_column, Stage& stage) {
    constexpr int line_bytes = Config::weight_block_bytes / block_values;
    const uint8_t* from = first_ + int64_t{first_column} * 2 * call_.weight.column_stride;
#pragma unroll
    for (int pass = 0; pass < weight_passes; ++pass, from += pass_stride_) {
      const int column = pass * pass_lines + line();
      const int place = column / 4 % 2 * tile_side +
                        matrix::Layout::column(column / 8 % 4 * matrix::Layout::quarter_distance, column % 4);
      weights_.start(
          pass,
          reinterpret_cast<uint4*>(stage.weights[column / block_values] + place * line_bytes) + vector(),
          from, rows_left_ > 0 && first_column + column < call_.weight.columns);
    }
  }

  const ProductCall& call_;
  const int* input_rows_;
  int slots_;
  int rows_left_;
  const uint8_t* first_;
  int64_t pass_stride_;
  Copies<uint4, weight_passes> weights_;
  Copies<uint4, input_passes> inputs_;
  Copies<float, 1> scale_;
};

}  // namespace turnout::gpu::portable
