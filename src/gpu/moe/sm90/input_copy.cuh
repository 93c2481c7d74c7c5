// Makes the copy of x that `inputs.h` describes. A warp takes a piece of one row, and a lane eight channels
// at a time.
#pragma once

#include "gpu/dequant/decoder.cuh"
#include "gpu/dequant/fp8_quantizer.cuh"
#include "gpu/dequant/pairs.cuh"
#include "gpu/moe/sm90/inputs.h"
#include "gpu/runtime/fast_divmod.h"

namespace turnout::gpu::sm90 {

class InputCopy {
 public:
  /// AsyncCopies nothing.
  InputCopy() = default;

  InputCopy(const MoeCall& call, InputOrder order)
      : x_(call.x),
        out_(call.region<void>(Region::inputs)),
        order_(order),
        rows_(call.problem.slots() / row_slots(call.problem)),
        row_vectors_(call.problem.experts->hidden / 8),
        // A full card has too few bytes in flight with one vector a lane.
        piece_vectors_(int64_t{rows_} * row_vectors_ > 512 * call.device.multiprocessors
                           ? most_in_flight * warp_size
                           : warp_size),
        row_pieces_(ceil_div(row_vectors_, piece_vectors_)),
        dtype_(call.problem.dtype),
        scales_(call.problem.experts->fp8_inputs() ? call.region<float>(Region::input_scales) : nullptr),
        static_scale_(call.problem.experts->gate_up_input_scale),
        by_slot_(rounds_by_slot(*call.problem.experts)),
        choices_(call.choices),
        map_(call.problem.experts->map),
        top_k_(call.problem.top_k) {}

  /// Of pieces, each for one warp.
  [[nodiscard]] int count() const { return rows_ * row_pieces_.value(); }
  [[nodiscard]] bool reads_choices() const { return by_slot_; }

  __device__ __forceinline__ void run(int piece) const {
    const int row = row_pieces_.divide(piece);
    if (row >= rows_) return;
    const int token = by_slot_ ? top_k_.divide(row) : row;
    const int expert = by_slot_ ? map_.local(choices_.id(token, row - token * top_k_.value())) : 0;
    if (expert < 0) return;
    const int first = (piece - row * row_pieces_.value()) * piece_vectors_;
    const int end = min(first + piece_vectors_, row_vectors_);
    uint4 codes[most_in_flight];
#pragma unroll
    for (int i = 0; i < most_in_flight; ++i) {
      const int vector = first + i * warp_size + lane_index();
      codes[i] =
          vector < end ? load_cache_global(reinterpret_cast<const uint4*>(x_.row(token)) + vector) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < most_in_flight; ++i) {
      if (first + i * warp_size >= end) break;
      const int vector = first + i * warp_size + lane_index();
      if (scales_ != nullptr) {
        round_to_fp8(codes[i], row, vector, expert);
      } else {
        reorder(codes[i], row, vector);
      }
    }
  }

 private:
  static constexpr int most_in_flight = 4;
  static constexpr int group_vectors = fp8_input_group / 8;

  /// Of two lanes `distance` apart, the lower gets the even words of both, and the higher the odd ones.
  static __device__ __forceinline__ uint4 deal_words(uint4 words, int distance) {
    const bool higher = (lane_index() & distance) != 0;
    const uint32_t first = shuffle_xor(higher ? words.x : words.y, distance);
    const uint32_t second = shuffle_xor(higher ? words.z : words.w, distance);
    return higher ? uint4{first, second, words.y, words.w} : uint4{words.x, words.z, first, second};
  }

  /// Here and below, `vector` may pass the row's end.
  __device__ __forceinline__ void reorder(uint4 codes, int row, int vector) const {
    const uint4 dealt = order_ == InputOrder::bytes_to_16_bits
                            ? deal_words(codes, 1)
                            : deal_words(deal_words(in_nibble_order(codes), 1), 2);
    if (vector < row_vectors_) static_cast<uint4*>(out_)[int64_t{row} * row_vectors_ + vector] = dealt;
  }

  __device__ __forceinline__ void round_to_fp8(uint4 codes, int row, int vector, int expert) const {
    const auto unpack = [&](uint32_t pair) {
      return dtype_ == DType::bf16 ? Pair<DType::bf16>::unpack(pair) : Pair<DType::fp16>::unpack(pair);
    };
    const float2 values[4] = {unpack(codes.x), unpack(codes.y), unpack(codes.z), unpack(codes.w)};
    float largest = 0;
#pragma unroll
    for (const float2& pair : values) largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    const float scale = fp8_input_scale(static_scale_, expert, max_over_lanes<1, group_vectors>(largest));
    if (vector >= row_vectors_) return;
    const Fp8Quantizer rounding(scale);
    uint32_t* out = static_cast<uint32_t*>(out_) + int64_t{row} * row_vectors_ * 2;
    const bool natural = order_ == InputOrder::natural;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = 8 * vector + 4 * i;
      out[(natural ? column : stored_column(column, InputOrder::nibbles_to_8_bits)) / 4] =
          rounding.four(values[2 * i].x, values[2 * i].y, values[2 * i + 1].x, values[2 * i + 1].y);
    }
    if (vector % group_vectors == 0)
      scales_[int64_t{row} * ceil_div(row_vectors_, group_vectors) + vector / group_vectors] = scale;
  }

  TokenRows x_;
  void* out_ = nullptr;
  InputOrder order_ = InputOrder::natural;
  int rows_ = 0;
  int row_vectors_ = 0;
  int piece_vectors_ = 0;
  FastDivmod row_pieces_;
  /// The rest is for FP8 inputs.
  DType dtype_ = DType::bf16;
  float* scales_ = nullptr;
  Array2d static_scale_;
  bool by_slot_ = false;
  Choices choices_;
  ExpertMap map_;
  FastDivmod top_k_;
};

}  // namespace turnout::gpu::sm90
