// Makes the copy of x that `inputs.h` describes. A lane writes eight channels of a row, or of a few.
#pragma once

#include "gpu/common/fp8_rounding.cuh"
#include "gpu/common/pairs.cuh"
#include "gpu/divisor.h"
#include "gpu/sm90/moe/inputs.h"
#include "gpu/sm90/ptx/copy.cuh"

namespace turnout::gpu::sm90 {

class InputCopy {
 public:
  /// Copies nothing.
  InputCopy() = default;

  InputCopy(const MoeCall& call, InputOrder order)
      : x_(call.x),
        out_(call.region<void>(Region::inputs)),
        order_(order),
        rows_(call.problem.slots() / row_slots(call.problem)),
        row_vectors_(call.problem.experts->hidden / 8),
        row_pieces_(ceil_div(row_vectors_, warp_size)),
        // A full card has too few bytes in flight with one vector a lane.
        piece_rows_(int64_t{rows_} * row_pieces_.value() > 64 * call.device.multiprocessors ? 4 : 1),
        dtype_(call.problem.dtype),
        scales_(call.problem.experts->fp8_inputs() ? call.region<float>(Region::input_scales) : nullptr),
        static_scale_(call.problem.experts->gate_up_input_scale),
        by_slot_(rounds_by_slot(*call.problem.experts)),
        choices_(call.choices),
        map_(call.problem.experts->map),
        top_k_(call.problem.top_k) {}

  /// Of pieces, each for one warp.
  [[nodiscard]] int count() const { return ceil_div(rows_, piece_rows_) * row_pieces_.value(); }
  [[nodiscard]] bool reads_choices() const { return by_slot_; }

  __device__ __forceinline__ void run(int piece) const {
    const int run = row_pieces_.divide(piece);
    const int vector = (piece - run * row_pieces_.value()) * warp_size + lane_index();
    const int first = run * piece_rows_;
    const int end = min(first + piece_rows_, rows_);
    if (!by_slot_ && vector < row_vectors_) {
#pragma unroll 1
      for (int row = first + 1; row < end; ++row) prefetch_to_l2(x_.row(row) + 8 * vector);
    }
#pragma unroll 1
    for (int row = first; row < end; ++row) {
      if (scales_ != nullptr) {
        round_to_fp8(row, vector);
      } else if (vector < row_vectors_) {
        reorder(row, vector);
      }
    }
  }

 private:
  static constexpr int group_vectors = fp8_input_group / 8;

  __device__ __forceinline__ void reorder(int row, unsigned vector) const {
    const auto* words = reinterpret_cast<const uint32_t*>(x_.row(row));
    uint32_t pairs[4];
    if (order_ == InputOrder::bytes_to_16_bits) {
#pragma unroll
      for (int t = 0; t < 4; ++t) pairs[t] = words[vector / 2 * 8 + vector % 2 + 2 * t];
    } else {
      const uint32_t* first = words + vector / 4 * 16 + vector % 4 / 2;
#pragma unroll
      for (int t = 0; t < 4; ++t)
        pairs[t] = __byte_perm(first[4 * t], first[4 * t + 2], vector % 2 == 0 ? 0x5410 : 0x7632);
    }
    static_cast<uint4*>(out_)[int64_t{row} * row_vectors_ + vector] = {pairs[0], pairs[1], pairs[2],
                                                                       pairs[3]};
  }

  /// `vector` may pass the row's end.
  __device__ __forceinline__ void round_to_fp8(int row, int vector) const {
    const int token = by_slot_ ? top_k_.divide(row) : row;
    const int expert = by_slot_ ? map_.local(choices_.id(token, row - token * top_k_.value())) : 0;
    if (expert < 0) return;
    const bool inside = vector < row_vectors_;
    const uint4 codes = inside ? reinterpret_cast<const uint4*>(x_.row(token))[vector] : uint4{};
    const auto unpack = [&](uint32_t pair) {
      return dtype_ == DType::bf16 ? Pair<DType::bf16>::unpack(pair) : Pair<DType::fp16>::unpack(pair);
    };
    const float2 values[4] = {unpack(codes.x), unpack(codes.y), unpack(codes.z), unpack(codes.w)};
    float largest = 0;
#pragma unroll
    for (const float2& pair : values) largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    const float scale =
        static_scale_.at_or(expert, 0, fp8_input_scale(max_over_lanes<1, group_vectors>(largest)));
    if (!inside) return;
    const Fp8Rounding rounding(scale);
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
  Divisor row_pieces_;
  int piece_rows_ = 1;
  /// The rest is for FP8 inputs.
  DType dtype_ = DType::bf16;
  float* scales_ = nullptr;
  Array2d static_scale_;
  bool by_slot_ = false;
  Choices choices_;
  ExpertMap map_;
  Divisor top_k_;
};

}  // namespace turnout::gpu::sm90
