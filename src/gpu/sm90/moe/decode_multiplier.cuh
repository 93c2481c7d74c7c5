// The decode kernel's multiplying warps: each takes one slice of every stage.
#pragma once

#include "gpu/sm90/moe/decode_inputs.cuh"
#include "gpu/sm90/ptx/mma.cuh"

namespace turnout::gpu::sm90::decode {

/// Two sets of sums, so that neighbouring mmas do not wait for each other.
using Sums = float[2][4];

/// Knows where in a stage this lane's bytes lie.
template <class Decoder>
class SliceMultiplier {
  using Span = typename Decoder::template Span<2>;
  static constexpr int spans = slice_blocks<Decoder> / span_blocks;
  /// A row's vectors in one span.
  static constexpr int span_vectors = slice_vectors / spans;

 public:
  __device__ SliceMultiplier(const Product& product, int warp, int side, int part) : product_(product) {
    const int lane = lane_index();
    const int run = (2 * part + lane / half_rows % 2) * product.split.side_by_side + side;
    matrices_ =
        (run * half_rows + lane % half_rows) * slice_bytes + (lane / tile_rows ^ lane % half_rows) * 16;
    if constexpr (Decoder::windowed) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = lane / 4 + half * half_rows;
        windows_[half] =
            (warp * tile_rows + row) * 2 * scale_piece_bytes<Decoder> + product.scale_offset<Decoder>(row);
      }
    }
  }

  /// Where scales do not come with the stage: starts the loads of the next slice's, and takes those before.
  __device__ __forceinline__ void fetch_scales(int expert, int tile, int first_column) {
    if constexpr (Decoder::direct_scales) {
      const BlockScales& scales = product_.block_scales;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint8_t* row =
            scales.row(expert, product_.weight_row(tile, lane_index() / 4) + half * product_.half_step);
#pragma unroll
        for (int span = 0; span < spans; ++span) {
          scale_bits_[span][half] = next_bits_[span][half];
          next_bits_[span][half] = scales.load(row + scales.own_offset(first_column + span * span_columns));
        }
      }
    }
  }

  __device__ __forceinline__ void multiply(const Stage<Decoder>& stage, const Inputs<Decoder>& inputs,
                                           Sums& sums) const {
    const uint32_t matrices = shared_address(stage.values) + matrices_;
#pragma unroll
    for (int index = 0; index < spans; ++index) {
      uint32_t words[span_vectors / 2][4];
#pragma unroll
      for (int i = 0; i < span_vectors / 2; ++i)
        load_matrices(words[i], matrices ^ (index * span_vectors + 2 * i) * 16);
      const Span span = span_of(stage, index);
      if constexpr (Rescales<Span>) {
        if (span.needs_rescale()) {
          multiply_span<true>(span, words, inputs, index, sums);
          continue;
        }
      }
      multiply_span<false>(span, words, inputs, index, sums);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Span span_of(const Stage<Decoder>& stage, int index) const {
    if constexpr (Decoder::windowed) {
      const uint32_t* scales = stage.scales[0][0] + index * Decoder::window_bytes / 4;
      return Span({{scales, windows_[0]}, {scales, windows_[1]}});
    } else {
      return Span(product_.block_scales, scale_bits_[index]);
    }
  }

  template <bool Rescale>
  static __device__ __forceinline__ void multiply_span(const Span& span,
                                                       const uint32_t (&words)[span_vectors / 2][4],
                                                       const Inputs<Decoder>& inputs, int index, Sums& sums) {
#pragma unroll
    for (int block = 0; block < span_blocks; ++block) {
      uint32_t a[2][4];
      span.decode({block_words<Decoder>(words, block, 0), block_words<Decoder>(words, block, 1)}, block, a);
      if constexpr (Rescale) span.rescale(block, a);
      const uint4 b = inputs.blocks[index * span_blocks + block];
      const auto multiply_into = [&](float(&first)[4], float(&second)[4]) {
        mma<Decoder::operand_type>(first, {a[0][0], a[1][0], a[0][1], a[1][1]}, b.x, b.y);
        if constexpr (!Decoder::fp8_inputs)
          mma<Decoder::operand_type>(second, {a[0][2], a[1][2], a[0][3], a[1][3]}, b.z, b.w);
      };
      if constexpr (Decoder::scaling == Scaling::folded) {
        multiply_into(sums[0], sums[1]);
      } else {
        float bare[4] = {};
        multiply_into(bare, bare);
        const float factors[2] = {span.factor(0, block), span.factor(1, block)};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (Decoder::fp8_inputs)
            bare[i] *= i % 2 == 0 ? inputs.scales[index].x : inputs.scales[index].y;
          sums[0][i] = fmaf(bare[i], factors[i / 2], sums[0][i]);
        }
      }
    }
  }

  const Product& product_;
  uint32_t matrices_;
  uint32_t windows_[2] = {};
  uint32_t scale_bits_[spans][2] = {};
  uint32_t next_bits_[spans][2] = {};
};

/// A lane takes 32 bytes in a run, of weights and of inputs alike, so neither needs reordering.
template <DType Type>
class SliceMultiplier<Dense<Type>> {
 public:
  __device__ SliceMultiplier(const Product& product, int /*warp*/, int side, int part)
      : run_(2 * part * product.split.side_by_side + side), half_step_(product.split.side_by_side) {}

  __device__ void fetch_scales(int /*expert*/, int /*tile*/, int /*first_column*/) {}

  __device__ __forceinline__ void multiply(const Stage<Dense<Type>>& stage, const Inputs<Dense<Type>>& inputs,
                                           Sums& sums) const {
    const int row = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = (lane_index() % 4 * 2 + i) ^ row;
      const uint4 first = stage.values[run_][row][vector];
      const uint4 second = stage.values[run_ + half_step_][row][vector];
      mma<Type>(sums[0], {first.x, second.x, first.y, second.y}, inputs.blocks[i].x, inputs.blocks[i].y);
      mma<Type>(sums[1], {first.z, second.z, first.w, second.w}, inputs.blocks[i].z, inputs.blocks[i].w);
    }
  }

 private:
  int run_;
  int half_step_;
};

/// The input row of this lane's slot, or of the last if it has none. For down, waits until it is written.
__device__ __forceinline__ int await_input_row(const Arguments& arguments, const Job& job, int warp) {
  const int position = job.first + min(lane_index() / 4, job.count - 1);
  if (uniform(job.product) == 0) return arguments.sorted.order[position] / arguments.row_slots;
  // One warp polls for all, or the polls would hold up the count itself.
  const int needed = arguments.products[0].row_groups * finisher_warps;
  while (warp == 0 && load_acquire(&arguments.sorted.tiles()[job.slot_tile].progress) < needed)
    __nanosleep(50);
  const Split& split = arguments.products[1].split;
  meet(1, split.splits * split.side_by_side * warp_size);
  return position;
}

template <class Decoder>
__device__ __forceinline__ void multiply_slices(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                                int warp) {
  RingCursor<stages> at;
  const auto hand_on = [&] {
    __syncwarp();
    if (elect_one()) shared.multiplied[at.index].arrive();
    at.advance();
  };
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Product& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const int first_group = uniform(job.first_group);
    const int end_group = first_group + uniform(job.groups);
    if (warp >= split.splits * split.side_by_side) {
      for (int left = (end_group - first_group) * split.rounds; left > 0; --left, hand_on())
        shared.loaded[at.index].wait(at.parity);
      return;
    }
    const int side = warp / split.splits;
    const int part = warp % split.splits;
    const int expert = uniform(job.expert);
    SliceMultiplier<Decoder> multiplier(product, warp, side, part);
    const auto fetch_scales = [&](int group, int round) TURNOUT_INLINE {
      multiplier.fetch_scales(expert, min(group, end_group - 1) * split.side_by_side + side,
                              (round * split.splits + part) * slice_columns<Decoder>);
    };
    fetch_scales(first_group, 0);
    InputReader<Decoder> reader(arguments, product, job,
                                {await_input_row(arguments, job, warp), part * slice_columns<Decoder>,
                                 lane_index() / 4 < job.count ? product.weight.columns : 0});
    reader.fetch(0);
    const auto take_stage = [&](const Inputs<Decoder>& inputs, Sums& sums, bool last_round) TURNOUT_INLINE {
      Stage<Decoder>& stage = shared.ring[at.index];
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
      const Inputs<Decoder> inputs = reader.take();
#pragma unroll 1
      for (int group = first_group; group < end_group; ++group) {
        Sums sums = {};
        fetch_scales(group + 1, 0);
        take_stage(inputs, sums, true);
      }
      return;
    }
#pragma unroll 1
    for (int group = first_group; group < end_group; ++group) {
      Sums sums = {};
#pragma unroll 1
      for (int round = 0; round < split.rounds; ++round) {
        const bool last_round = round + 1 == split.rounds;
        fetch_scales(last_round ? group + 1 : group, last_round ? 0 : round + 1);
        const Inputs<Decoder> inputs = reader.take();
        const int next_column = last_round ? 0 : (round + 1) * split.splits * slice_columns<Decoder>;
        // Loading a round ahead takes a second set of registers, which 4-bit formats cannot spare.
        if constexpr (Decoder::bits > 4) reader.fetch(next_column);
        take_stage(inputs, sums, last_round);
        if constexpr (Decoder::bits == 4) reader.fetch(next_column);
      }
    }
  });
}

}  // namespace turnout::gpu::sm90::decode
