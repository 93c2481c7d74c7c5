// A multiplying warp's inputs: one slice's columns of each slot, in registers. Quad g holds slot g.
#pragma once

#include "gpu/common/fp8_rounding.cuh"
#include "gpu/sm90/moe/decode_storage.cuh"

namespace turnout::gpu::sm90::decode {

template <class Decoder>
inline constexpr int slice_blocks = slice_columns<Decoder> / block_columns;

/// As the mma's B operands, in the order that the decoder gives the weights.
template <class Decoder>
struct Inputs {
  /// e4m3 fills only the first two words.
  uint4 blocks[slice_blocks<Decoder>];
  /// FP8 inputs only: each span's scales of the two slots that this lane's sums belong to.
  float2 scales[ceil_div(slice_blocks<Decoder>, span_blocks)];
};

/// `fetch` starts the loads of a slice, and `take` finishes them.
template <class Decoder>
class InputReader {
  /// A lane's eight columns of a block are two runs of four; `gap` is from the first to the second.
  static constexpr int gap = Decoder::bits == 8 ? 16 : 4;
  static constexpr int lane_step = Decoder::bits == 16 ? 16 : 32 / Decoder::bits;
  static constexpr int block_step = Decoder::bits == 16 ? 8 : block_columns;

 public:
  /// `row` is the slot's input; `columns` is 0 for a lane with no slot. Under FP8 inputs, down's are fp32.
  __device__ InputReader(const Product& product, const Job& job, const uint16_t* row, int first_column,
                         int columns)
      : wide_(Decoder::fp8_inputs && uniform(job.product) == 1) {
    const int own = first_column + lane_index() % 4 * lane_step;
    row_ = row + (wide_ ? 2 * own : own);
    columns_ = columns - own;
    if constexpr (Decoder::fp8_inputs) {
      is_static_ = product.input_scale.data != nullptr;
      static_scale_ = product.input_scale.at_or(job.expert, 0, 0.0F);
    }
  }

  __device__ __forceinline__ void fetch(int column) {
    column_ = column;
    if (wide_) return;
#pragma unroll
    for (int block = 0; block < slice_blocks<Decoder>; ++block) {
      const int at = column + block * block_step;
      fetched_[block] = at < columns_ ? load_runs(row_ + at) : uint4{};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Inputs<Decoder> take() const {
    Inputs<Decoder> inputs;
    if constexpr (Decoder::fp8_inputs) {
#pragma unroll
      for (int span = 0; span < slice_blocks<Decoder> / span_blocks; ++span) round_span(span, inputs);
    } else {
#pragma unroll
      for (int block = 0; block < slice_blocks<Decoder>; ++block) {
        inputs.blocks[block] = Decoder::bits == 4 ? in_nibble_order(fetched_[block]) : fetched_[block];
      }
    }
    return inputs;
  }

 private:
  static __device__ __forceinline__ uint4 load_runs(const uint16_t* from) {
    if (gap == 4) return *reinterpret_cast<const uint4*>(from);
    const uint2 first = *reinterpret_cast<const uint2*>(from);
    const uint2 second = *reinterpret_cast<const uint2*>(from + gap);
    return {first.x, first.y, second.x, second.y};
  }

  /// Run `run` (0 or 1) of a block.
  [[nodiscard]] __device__ __forceinline__ float4 values(int block, int run) const {
    const int at = column_ + block * block_step;
    if (wide_)
      return at < columns_ ? *reinterpret_cast<const float4*>(row_ + 2 * (at + run * gap)) : float4{};
    const float2 low = Pair<Decoder::dtype>::unpack(run == 0 ? fetched_[block].x : fetched_[block].z);
    const float2 high = Pair<Decoder::dtype>::unpack(run == 0 ? fetched_[block].y : fetched_[block].w);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ __forceinline__ void round_span(int span, Inputs<Decoder>& inputs) const {
    float4 runs[2 * span_blocks];
#pragma unroll
    for (int i = 0; i < 2 * span_blocks; ++i) runs[i] = values(span * span_blocks + i / 2, i % 2);
    float largest = 0;
#pragma unroll
    for (const float4& run : runs) {
      largest = fmaxf(largest, fmaxf(fmaxf(fabsf(run.x), fabsf(run.y)), fmaxf(fabsf(run.z), fabsf(run.w))));
    }
    largest = max_over_lanes<1, 4>(largest);
    const float scale = is_static_ ? static_scale_ : fp8_input_scale(largest);
    const int first_quad = lane_index() % 4 * 2;
    inputs.scales[span] = {__shfl_sync(whole_warp, scale, 4 * first_quad),
                           __shfl_sync(whole_warp, scale, 4 * first_quad + 4)};
    const Fp8Rounding rounding(scale);
#pragma unroll
    for (int block = 0; block < span_blocks; ++block) {
      const float4 a = runs[2 * block];
      const float4 b = runs[2 * block + 1];
      inputs.blocks[span * span_blocks + block] =
          Decoder::bits == 4
              ? uint4{rounding.four(a.x, a.z, b.x, b.z), rounding.four(a.y, a.w, b.y, b.w), 0, 0}
              : uint4{rounding.four(a.x, a.y, a.z, a.w), rounding.four(b.x, b.y, b.z, b.w), 0, 0};
    }
  }

  bool wide_;
  bool is_static_ = false;
  float static_scale_ = 0;
  /// This lane's first column of the first round, and the columns left from there.
  const uint16_t* row_;
  int columns_;
  int column_ = 0;
  uint4 fetched_[slice_blocks<Decoder>] = {};
};

}  // namespace turnout::gpu::sm90::decode
