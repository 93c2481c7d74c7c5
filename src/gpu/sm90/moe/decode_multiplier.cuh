// The decode kernel's multiplying warps: each takes one slice of every stage.
#pragma once

#include "gpu/sm90/moe/decode_storage.cuh"
#include "gpu/sm90/ptx/mma.cuh"

namespace turnout::gpu::sm90::decode {

/// One slice's columns of a lane's slot.
template <class Decoder>
struct Inputs {
  static constexpr int count = slice_columns<Decoder> / block_columns;
  uint4 vectors[count];

  /// `columns` are left from `from` on; a lane with no slot has none.
  __device__ __forceinline__ void load(const uint16_t* from, int columns) {
    const int own = lane_index() % 4 * (Decoder::bits == 16 ? 16 : 8);
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int step = Decoder::bits == 16 ? 8 * i : block_columns * i;
      vectors[i] = step < columns - own ? *reinterpret_cast<const uint4*>(from + own + step) : uint4{};
    }
  }

  /// In the order that the decoder gives the weights.
  [[nodiscard]] __device__ __forceinline__ Inputs ordered() const {
    Inputs result = *this;
    if constexpr (Decoder::bits == 4) {
#pragma unroll
      for (uint4& vector : result.vectors) vector = in_nibble_order(vector);
    }
    return result;
  }
};

/// Two sets of sums, so that neighbouring mmas do not wait for each other.
using Sums = float[2][4];

/// Knows where in a stage this lane's bytes lie.
template <class Decoder>
class SliceMultiplier {
  using Span = typename Decoder::template Span<2>;

 public:
  __device__ SliceMultiplier(const Product& product, int warp, int side, int part) {
    const int lane = lane_index();
    const int run = (2 * part + lane / half_rows % 2) * product.split.side_by_side + side;
    matrices_ =
        (run * half_rows + lane % half_rows) * slice_bytes + (lane / tile_rows ^ lane % half_rows) * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + half * half_rows;
      scales_[half] = (warp * tile_rows + row) * 2 * scale_piece_bytes + product.scale_offset(row);
    }
  }

  __device__ __forceinline__ void multiply(const Stage& stage, const Inputs<Decoder>& inputs,
                                           Sums& sums) const {
    const uint32_t matrices = shared_address(stage.values) + matrices_;
#pragma unroll
    for (int first = 0; first < Inputs<Decoder>::count; first += span_blocks) {
      uint32_t words[2][4];
      load_matrices(words[0], matrices ^ first * 16);
      load_matrices(words[1], matrices ^ (first + 2) * 16);
      const uint32_t* scales = stage.scales[0][0] + Decoder::scale_bytes_before(first * block_columns) / 4;
      const Span span({{scales, scales_[0]}, {scales, scales_[1]}});
      if constexpr (Rescales<Span>) {
        if (span.needs_rescale()) {
          multiply_span<true>(span, words, inputs.vectors + first, sums);
          continue;
        }
      }
      multiply_span<false>(span, words, inputs.vectors + first, sums);
    }
  }

 private:
  template <bool Rescale>
  static __device__ __forceinline__ void multiply_span(const Span& span, const uint32_t (&words)[2][4],
                                                       const uint4* inputs, Sums& sums) {
#pragma unroll
    for (int block = 0; block < span_blocks; ++block) {
      uint32_t pairs[2][4];
      span.decode({words[block / 2][block % 2 * 2], words[block / 2][block % 2 * 2 + 1]}, block, pairs);
      if constexpr (Rescale) span.rescale(block, pairs);
      const uint4 input = inputs[block];
      const auto multiply_into = [&](float(&first)[4], float(&second)[4]) {
        mma<Decoder::dtype>(first, {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}, input.x, input.y);
        mma<Decoder::dtype>(second, {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]}, input.z, input.w);
      };
      if constexpr (Decoder::scaling == Scaling::folded) {
        multiply_into(sums[0], sums[1]);
      } else {
        float bare[4] = {};
        multiply_into(bare, bare);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[0][i] = fmaf(bare[i], span.factor(i / 2, block), sums[0][i]);
      }
    }
  }

  uint32_t matrices_;
  uint32_t scales_[2];
};

/// A lane takes 32 bytes in a run, of weights and of inputs alike, so neither needs reordering.
template <DType Type>
class SliceMultiplier<Dense<Type>> {
 public:
  __device__ SliceMultiplier(const Product& product, int /*warp*/, int side, int part)
      : run_(2 * part * product.split.side_by_side + side), half_step_(product.split.side_by_side) {}

  __device__ __forceinline__ void multiply(const Stage& stage, const Inputs<Dense<Type>>& inputs,
                                           Sums& sums) const {
    const int row = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = (lane_index() % 4 * 2 + i) ^ row;
      const uint4 first = stage.values[run_][row][vector];
      const uint4 second = stage.values[run_ + half_step_][row][vector];
      mma<Type>(sums[0], {first.x, second.x, first.y, second.y}, inputs.vectors[i].x, inputs.vectors[i].y);
      mma<Type>(sums[1], {first.z, second.z, first.w, second.w}, inputs.vectors[i].z, inputs.vectors[i].w);
    }
  }

 private:
  int run_;
  int half_step_;
};

/// The input row of this lane's slot, or of the last if it has none. For down, waits until it is written.
__device__ __forceinline__ const uint16_t* await_input_row(const Arguments& arguments, const Job& job,
                                                           int warp) {
  const int position = job.first + min(lane_index() / 4, job.count - 1);
  if (uniform(job.product) == 0)
    return arguments.products[0].in.row(arguments.sorted.order[position] / arguments.top_k);
  // One warp polls for all: with twelve a block, the polls held up the count itself by some 3 us.
  const int needed = arguments.products[0].row_groups * finisher_warps;
  while (warp == 0 && load_acquire(&arguments.sorted.tiles()[job.slot_tile].progress) < needed)
    __nanosleep(50);
  const Split& split = arguments.products[1].split;
  meet(1, split.splits * split.side_by_side * warp_size);
  return arguments.products[1].in.row(position);
}

template <class Decoder>
__device__ __forceinline__ void multiply_slices(const Arguments& arguments, SharedStorage& shared, int warp) {
  RingCursor<stages> at;
  const auto hand_on = [&] {
    __syncwarp();
    if (elect_one()) shared.multiplied[at.index].arrive();
    at.advance();
  };
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Product& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const int groups = uniform(job.groups);
    if (warp >= split.splits * split.side_by_side) {
      for (int left = groups * split.rounds; left > 0; --left, hand_on())
        shared.loaded[at.index].wait(at.parity);
      return;
    }
    const int part = warp % split.splits;
    const SliceMultiplier<Decoder> multiplier(product, warp, warp / split.splits, part);
    const int columns =
        lane_index() / 4 < job.count ? product.weight.columns - part * slice_columns<Decoder> : 0;
    const uint16_t* row = await_input_row(arguments, job, warp) + part * slice_columns<Decoder>;
    Inputs<Decoder> next;
    next.load(row, columns);
    const auto take_stage = [&](const Inputs<Decoder>& inputs, Sums& sums, bool last_round) TURNOUT_INLINE {
      Stage& stage = shared.ring[at.index];
      shared.loaded[at.index].wait(at.parity);
      multiplier.multiply(stage, inputs, sums);
      if (last_round) {
        reinterpret_cast<float4*>(stage.shares[warp])[lane_index()] = {
            sums[0][0] + sums[1][0], sums[0][2] + sums[1][2], sums[0][1] + sums[1][1],
            sums[0][3] + sums[1][3]};
      }
      hand_on();
    };
    if (split.rounds == 1) {
      const Inputs<Decoder> inputs = next.ordered();
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        Sums sums = {};
        take_stage(inputs, sums, true);
      }
      return;
    }
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      Sums sums = {};
#pragma unroll 1
      for (int round = 1; round <= split.rounds; ++round) {
        const Inputs<Decoder> inputs = next.ordered();
        const int column = round < split.rounds ? round * split.splits * slice_columns<Decoder> : 0;
        // Loading a round ahead takes a second set of registers, which 4-bit formats cannot spare.
        if constexpr (Decoder::bits > 4) next.load(row + column, columns - column);
        take_stage(inputs, sums, round == split.rounds);
        if constexpr (Decoder::bits == 4) next.load(row + column, columns - column);
      }
    }
  });
}

}  // namespace turnout::gpu::sm90::decode
