// One thread's part in filling a stage of the portable GEMM. Past the weight's end it writes zeros.
#pragma once

#include "gpu/moe/portable/storage.cuh"
#include "gpu/runtime/async_copies.cuh"

namespace turnout::gpu::portable {

template <class Config>
class StageLoader {
 public:
  using Stage = typename Config::Stage;

  __device__ __forceinline__ StageLoader(const GemmParams& gemm, const WorkTile& work,
                                         const int64_t* input_offsets)
      : gemm_(gemm), input_offsets_(input_offsets), slots_(work.tile.count) {
    const int row = work.first_row + (transposed ? 8 * vector() : line());
    if (copies_scale()) scale_row_ = input_row(gemm, work.tile.first + thread_index() / Config::groups);
    rows_left_ = gemm.weight.rows - row;
    first_ = gemm.weight.values.row(work.tile.expert, gemm.order.weight_row(row)) +
             (transposed ? line() * 2 * gemm.weight.column_stride : 16 * vector());
    pass_stride_ = transposed ? pass_lines * 2 * gemm.weight.column_stride
                              : gemm.order.weight_row(pass_lines) * gemm.weight.values.row_stride;
  }

  __device__ __forceinline__ void start(int first_column, Stage& stage) {
    start_weights(first_column, stage);
    const int own_vector = thread_index() % input_vectors;
    const int column = first_column + 8 * own_vector;
    const uint16_t* from = gemm_.inputs.data + column;
    const int slots = column < gemm_.weight.columns ? slots_ : 0;
    uint4* to = stage.input(thread_index() / input_vectors, own_vector);
    for_each_input_pass([&](int pass, int slot) TURNOUT_INLINE {
      inputs_.start(pass, to + pass * Config::threads, from + input_offsets_[slot], slot < slots);
    });
    if (!copies_scale()) return;
    const int group = thread_index() % Config::groups;
    scale_.start(0, &stage.input_scales[group][thread_index() / Config::groups],
                 gemm_.input_scales + int64_t{scale_row_} * groups() +
                     min(first_column / fp8_input_group + group, groups() - 1),
                 true);
  }

  /// Without cp.async, stores what `start` loaded.
  __device__ __forceinline__ void finish() const {
#pragma unroll
    for (int pass = 0; pass < weight_passes; ++pass) weights_.finish(pass);
    for_each_input_pass([&](int pass, int /*slot*/) TURNOUT_INLINE { inputs_.finish(pass); });
    if (copies_scale()) scale_.finish(0);
  }

 private:
  static constexpr bool transposed = Config::transposed;
  static constexpr int bits = Config::Decoder::bits;
  static constexpr int line_vectors = Config::line_vectors;
  static constexpr int pass_lines = Config::threads / line_vectors;
  static constexpr int weight_passes = Config::lines / pass_lines;
  static constexpr int input_vectors = Config::input_vectors;
  static_assert(pass_lines % (transposed ? 8 : 16) == 0 &&
                    Config::threads / input_vectors % (Config::dense ? 8 : 2) == 0,
                "each pass orders and swizzles its rows as the first does");
  static constexpr int input_passes = ceil_div(Config::slots * input_vectors, Config::threads);

  static __device__ int vector() { return thread_index() % line_vectors; }
  static __device__ int line() { return thread_index() / line_vectors; }

  /// Calls `body(pass, slot)`. A branch costs more than a copy, so unused slots are skipped only by halves.
  template <class Body>
  __device__ __forceinline__ void for_each_input_pass(Body body) const {
    constexpr int pass_slots = Config::threads / input_vectors;
#pragma unroll
    for (int pass = 0; pass < input_passes; ++pass) {
      const int slot = pass * pass_slots + thread_index() / input_vectors;
      if (pass_slots > Config::slots && slot >= Config::slots) break;
      if (2 * pass * pass_slots == Config::slots && pass * pass_slots >= slots_) break;
      body(pass, slot);
    }
  }

  [[nodiscard]] __device__ int groups() const { return ceil_div(gemm_.weight.columns, fp8_input_group); }
  [[nodiscard]] __device__ bool copies_scale() const {
    return gemm_.input_scales != nullptr && thread_index() < slots_ * Config::groups;
  }

  __device__ __forceinline__ void start_weights(int first_column, Stage& stage) {
    const int columns_left = gemm_.weight.columns - first_column;
    const uint8_t* from = first_ + static_cast<uint32_t>(first_column) / 8 * bits;
    int lines_left = vector() * (128 / bits) < columns_left ? rows_left_ : 0;
    if constexpr (transposed) {
      from = first_ + int64_t{first_column} * 2 * gemm_.weight.column_stride;
      lines_left = rows_left_ > 0 ? columns_left - line() : 0;
    }
    uint4* to = stage.weight(line(), vector());
#pragma unroll
    for (int pass = 0; pass < weight_passes; ++pass, from += pass_stride_)
      weights_.start(pass, to + pass * Config::threads, from, pass * pass_lines < lines_left);
  }

  const GemmParams& gemm_;
  const int64_t* input_offsets_;
  int slots_;
  int scale_row_ = 0;
  int rows_left_;
  const uint8_t* first_;
  int64_t pass_stride_;
  AsyncCopies<uint4, weight_passes> weights_;
  AsyncCopies<uint4, input_passes> inputs_;
  AsyncCopies<float, 1> scale_;
};

}  // namespace turnout::gpu::portable
