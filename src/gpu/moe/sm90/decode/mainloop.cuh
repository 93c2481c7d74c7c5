// The decode kernel's multiplying warps: each takes one slice of every stage.
#pragma once

#include "gpu/moe/sm90/decode/inputs.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/runtime/keep_in_registers.cuh"

namespace turnout::gpu::sm90::decode {

/// Two sets of sums, so that neighbouring mmas do not wait for each other.
using Sums = float[2][4];

/// Finds the scales of a lane's two rows in any tile.
struct ScaleRows {
  int first_rows[2];
  int tile_step;
  FastDivmod block_rows;
  uint32_t row_stride;

  [[nodiscard]] __device__ uint32_t offset(int tile, int half) const {
    return block_rows.divide(first_rows[half] + tile * tile_step) * row_stride;
  }
};

/// Knows where in a stage this lane's bytes lie.
template <class Decoder>
class SliceMultiplier {
  using Fragment = typename Decoder::template Fragment<2>;
  static constexpr int spans = slice_blocks<Decoder> / k_tile_blocks;
  /// A row's vectors in one span.
  static constexpr int span_vectors = slice_vectors / spans;

 public:
  __device__ SliceMultiplier(const Gemm& product, int place, int side, int part) : product_(product) {
    const int lane = lane_index();
    const int run = (2 * part + lane / half_rows % 2) * product.split.side_by_side + side;
    matrices_ = keep_in_registers((run * half_rows + lane % half_rows) * slice_bytes +
                                  (lane / tile_rows ^ lane % half_rows) * 16);

    if constexpr (Decoder::staged_scales) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = lane / 4 + half * half_rows;
        const uint32_t offset =
            (place * tile_rows + row) * 2 * scale_piece_bytes<Decoder> + product.scale_offset<Decoder>(row);
        windows_[half] = keep_in_registers(uint2{offset / 4 * 4, 8 * offset});
      }
    } else {
      const BlockScales& scales = product.block_scales;
      rows_ = keep_in_registers(
          ScaleRows{{product.weight_row(0, lane / 4), product.weight_row(0, lane / 4 + half_rows)},
                    product.weight_row(1, 0),
                    scales.block_rows,
                    static_cast<uint32_t>(scales.scales.row_stride)});
      reader_ = scales.reader;
      span_wide_ = scales.covers_k_tile;
    }
  }

  /// Where scales do not come with the stage: finds those of a round's columns.
  __device__ __forceinline__ void aim(int expert, int first_column) {
    if constexpr (Decoder::direct_scales) {
#pragma unroll
      for (int span = 0; span < spans; ++span)
        scale_columns_[span] =
            keep_in_registers(product_.block_scales.of_expert(expert) +
                              product_.block_scales.own_offset(first_column + span * k_tile_columns));
    }
  }

  /// Starts the loads of a tile's scales, and takes those of the tile before.
  __device__ __forceinline__ void fetch_scales(int tile) {
    if constexpr (Decoder::direct_scales) {
      const uint32_t rows[2] = {rows_.offset(tile, 0), rows_.offset(tile, 1)};
#pragma unroll
      for (int i = 0; i < 2 * spans; ++i) scale_bits_[i] = next_bits_[i];
      reader_.load(next_bits_,
                   [&](int i) TURNOUT_INLINE { return mad_wide(scale_columns_[i / 2], rows[i % 2], 1); });
    }
  }

  /// A span from `columns` on is all zeros, and is skipped.
  __device__ __forceinline__ void multiply(const Stage<Decoder>& stage, const Inputs<Decoder>& inputs,
                                           int columns, Sums& sums) const {
    const uint32_t matrices = shared_address(stage.values) + matrices_;
#pragma unroll
    for (int index = 0; index < spans; ++index) {
      if (index > 0 && index * k_tile_columns >= columns) break;
      uint32_t words[span_vectors / 2][4];
#pragma unroll
      for (int i = 0; i < span_vectors / 2; ++i)
        ldmatrix(words[i], matrices ^ (index * span_vectors + 2 * i) * 16);
      const Fragment span = span_of(stage, index);
      if constexpr (Rescales<Fragment>) {
        if (span.needs_rescale()) {
          multiply_span<true>(span, words, inputs, index, sums);
          continue;
        }
      }
      if constexpr (Decoder::direct_scales) {
        if (span_wide_) {
          multiply_under_one_scale(span, words, inputs, index, sums);
          continue;
        }
      }
      multiply_span<false>(span, words, inputs, index, sums);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ Fragment span_of(const Stage<Decoder>& stage, int index) const {
    if constexpr (Decoder::staged_scales) {
      const auto window = [&](uint2 at) -> StagedScales {
        return {reinterpret_cast<const uint32_t*>(reinterpret_cast<const uint8_t*>(stage.scales) + at.x +
                                                  index * Decoder::staged_scale_bytes),
                at.y};
      };
      return Fragment({window(windows_[0]), window(windows_[1])});
    } else {
      return Fragment(reader_, {scale_bits_[2 * index], scale_bits_[2 * index + 1]});
    }
  }

  using SpanWords = uint32_t[span_vectors / 2][4];

  template <bool Rescale>
  static __device__ __forceinline__ void multiply_block(const Fragment& span, const SpanWords& words,
                                                        int block, uint4 b, float (&first)[4],
                                                        float (&second)[4]) {
    uint32_t a[2][4];
    span.decode({block_words<Decoder>(words, block, 0), block_words<Decoder>(words, block, 1)}, block, a);
    if constexpr (Rescale) span.rescale(block, a);
    mma<Decoder::operand_type>(first, {a[0][0], a[1][0], a[0][1], a[1][1]}, b.x, b.y);
    if constexpr (!Decoder::fp8_inputs)
      mma<Decoder::operand_type>(second, {a[0][2], a[1][2], a[0][3], a[1][3]}, b.z, b.w);
  }

  /// `factors` are those of this lane's two rows.
  static __device__ __forceinline__ void add_scaled(const float (&bare)[4], float2 factors,
                                                    float2 slot_scales, Sums& sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value =
          Decoder::fp8_inputs ? bare[i] * (i % 2 == 0 ? slot_scales.x : slot_scales.y) : bare[i];
      sums[0][i] = fmaf(value, i < 2 ? factors.x : factors.y, sums[0][i]);
    }
  }

  template <bool Rescale>
  static __device__ __forceinline__ void multiply_span(const Fragment& span, const SpanWords& words,
                                                       const Inputs<Decoder>& inputs, int index, Sums& sums) {
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block) {
      const uint4 b = inputs.blocks[index * k_tile_blocks + block];
      if constexpr (Decoder::scaling == Scaling::folded) {
        multiply_block<Rescale>(span, words, block, b, sums[0], sums[1]);
      } else {
        float bare[4] = {};
        multiply_block<false>(span, words, block, b, bare, bare);
        add_scaled(bare, {span.factor(0, block), span.factor(1, block)}, inputs.scales[index], sums);
      }
    }
  }

  static __device__ __forceinline__ void multiply_under_one_scale(const Fragment& span,
                                                                  const SpanWords& words,
                                                                  const Inputs<Decoder>& inputs, int index,
                                                                  Sums& sums) {
    float bare[4] = {};
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block)
      multiply_block<false>(span, words, block, inputs.blocks[index * k_tile_blocks + block], bare, bare);
    add_scaled(bare, {span.k_tile_factor(0), span.k_tile_factor(1)}, inputs.scales[index], sums);
  }

  const Gemm& product_;
  uint32_t matrices_;
  /// Of this lane's two rows: the offset of the word with the first scale, and that scale's first bit.
  uint2 windows_[2] = {};
  ScaleRows rows_;
  FloatReader reader_;
  bool span_wide_;
  /// In the expert's first row.
  const uint8_t* scale_columns_[spans] = {};
  uint32_t scale_bits_[2 * spans] = {};
  uint32_t next_bits_[2 * spans] = {};
};

/// A lane takes 32 bytes in a run, of weights and of inputs alike, so neither needs reordering.
template <DType Type>
class SliceMultiplier<Dense<Type>> {
 public:
  __device__ SliceMultiplier(const Gemm& product, int /*place*/, int side, int part)
      : run_(2 * part * product.split.side_by_side + side), half_step_(product.split.side_by_side) {}

  __device__ void aim(int /*expert*/, int /*first_column*/) {}
  __device__ void fetch_scales(int /*tile*/) {}

  __device__ __forceinline__ void multiply(const Stage<Dense<Type>>& stage, const Inputs<Dense<Type>>& inputs,
                                           int /*columns*/, Sums& sums) const {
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

template <class Decoder>
__device__ __forceinline__ void multiply_slices(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                                int warp) {
  PipelineState<stages> at;
  const auto hand_on = [&] {
    shared.multiplied[at.index].arrive();
    at.advance();
  };
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Gemm& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const int first_group = uniform(job.first_group);
    const int end_group = first_group + uniform(job.groups);
    if (warp >= split.splits * split.side_by_side) {
      for (int left = (end_group - first_group) * split.rounds; left > 0; --left, hand_on())
        shared.loaded[at.index].wait(at.phase);
      return;
    }
    // Warps that share a scheduler take different parts, since the last may be short.
    const int part = product.sides.divide(warp);
    const int side = warp - part * split.side_by_side;
    const int place = side * split.splits + part;
    const int expert = uniform(job.expert);
    SliceMultiplier<Decoder> multiplier(product, place, side, part);
    const int round_columns = split.splits * slice_columns<Decoder>;
    const int own_column = part * slice_columns<Decoder>;
    const int first_tile = uniform(first_group * split.side_by_side + side);
    const int last_tile = uniform((end_group - 1) * split.side_by_side + side);
    const int own_share = keep_in_registers(place * warp_size + lane_index());
    multiplier.aim(expert, own_column);
    multiplier.fetch_scales(first_tile);
    InputReader<Decoder> reader(arguments, product, job,
                                {job.input_rows[lane_index() / 4], own_column,
                                 lane_index() / 4 < job.count ? product.weight.columns : 0});

    // Loading a round ahead takes a second set of registers, which 4-bit formats cannot spare.
    constexpr bool loads_ahead = Decoder::bits > 4;
    if (loads_ahead) reader.fetch(0);
#pragma unroll 1
    for (int round = 1; round <= split.rounds; ++round) {
      if (!loads_ahead) reader.fetch((round - 1) * round_columns);
      const Inputs<Decoder> inputs = reader.take((round - 1) * round_columns);

      const int columns = uniform(product.weight.columns - own_column - (round - 1) * round_columns);
      if (loads_ahead && round < split.rounds) reader.fetch(round * round_columns);
#pragma unroll 1
      for (int tile = first_tile; tile <= last_tile; tile += split.side_by_side, hand_on()) {
        if (tile == last_tile) multiplier.aim(expert, own_column + round * round_columns);
        multiplier.fetch_scales(tile == last_tile ? first_tile : tile + split.side_by_side);
        Stage<Decoder>& stage = shared.ring[at.index];
        shared.loaded[at.index].wait(at.phase);
        Sums sums = {};
        multiplier.multiply(stage, inputs, columns, sums);
        (&stage.shares[0][0])[own_share] = {sums[0][0] + sums[1][0], sums[0][2] + sums[1][2],
                                            sums[0][1] + sums[1][1], sums[0][3] + sums[1][3]};
      }
    }
  });
}

}  // namespace turnout::gpu::sm90::decode
