// The decode kernel's consumer warps: each multiplies one slice of every stage. Dequantising and
// multiplying 256 MXFP4 weights takes at least 24 cycles, and an H100's memory delivers them in 41, so a few
// more instructions show in the time.
#pragma once

#include "gpu/moe/sm90/decode/inputs.cuh"

namespace turnout::gpu::sm90::decode {

/// Two sets, so that neighbouring mmas do not wait for each other.
using Accumulators = float[2][4];

/// Finds the scales of a lane's two rows in any tile.
struct ScaleRows {
  int first_rows[2];
  int tile_step;
  FastDivmod block_rows;
  uint32_t row_stride;

  [[nodiscard]] __device__ int row(int tile, int half) const { return first_rows[half] + tile * tile_step; }

  [[nodiscard]] __device__ uint32_t offset(int tile, int half) const {
    return block_rows.divide(row(tile, half)) * row_stride;
  }
};

/// Dequantises and multiplies one warp's slice of a stage.
template <class Decoder>
class SliceMma {
  using Fragment = typename Decoder::template Fragment<2>;
  static constexpr int k_tiles = Config<Decoder>::slice_blocks / k_tile_blocks;
  /// A row's vectors in one K tile.
  static constexpr int k_tile_vectors = slice_vectors / k_tiles;
  static constexpr bool reads_zero_points = Decoder::has_zero_points && Decoder::direct_scales;
  using Words = uint32_t[k_tile_vectors / 2][4];

 public:
  __device__ SliceMma(const Gemm& gemm, int slice, int tile_in_group, int split) : gemm_(gemm) {
    const int lane = lane_index();
    const int run = (2 * split + lane / half_rows % 2) * gemm.split_k.group_tiles + tile_in_group;
    ldmatrix_offset_ = keep_in_registers((run * half_rows + lane % half_rows) * slice_bytes +
                                         (lane / tile_rows ^ lane % half_rows) * 16);
    if constexpr (Int4Groups<Decoder>) {
      reader_ = gemm.block_scales.reader;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = lane / 4 + half * half_rows;
        staged_offsets_[half] = keep_in_registers(
            uint2{static_cast<uint32_t>(slice * tile_rows + row),
                  gemm.weight_row(0, row) * static_cast<uint32_t>(gemm.weight.zeros.row_stride)});
      }
    } else if constexpr (Decoder::staged_scales) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = lane / 4 + half * half_rows;
        const uint32_t offset =
            (slice * tile_rows + row) * 2 * Config<Decoder>::scale_bytes + gemm.scale_offset<Decoder>(row);
        staged_offsets_[half] = keep_in_registers(uint2{offset / 4 * 4, 8 * offset});
      }
    } else {
      const BlockScales& scales = gemm.block_scales;
      rows_ = keep_in_registers(
          ScaleRows{{gemm.weight_row(0, lane / 4), gemm.weight_row(0, lane / 4 + half_rows)},
                    gemm.weight_row(1, 0),
                    scales.block_rows,
                    static_cast<uint32_t>(scales.scales.row_stride)});
      reader_ = scales.reader;
      scale_covers_k_tile_ = scales.covers_k_tile;
      if constexpr (Decoder::has_zero_points)
        zero_stride_ = keep_in_registers(static_cast<uint32_t>(gemm.weight.zeros.row_stride));
    }
  }

  /// Where scales do not come with the stage: finds those of the slice that starts at `first_column`.
  __device__ __forceinline__ void seek_scales(int expert, int first_column) {
    if constexpr (Decoder::direct_scales) {
#pragma unroll
      for (int i = 0; i < k_tiles; ++i)
        scale_columns_[i] =
            keep_in_registers(gemm_.block_scales.of_expert(expert) +
                              gemm_.block_scales.own_offset(first_column + i * k_tile_columns));
    }
    if constexpr (reads_zero_points) {
#pragma unroll
      for (int i = 0; i < k_tiles; ++i)
        zero_columns_[i] = keep_in_registers(gemm_.weight.zeros.row(expert, 0) +
                                             gemm_.block_scales.own_index(first_column + i * k_tile_columns));
    }
  }

  /// For `Int4Groups`: finds the zero points of the slice that starts at `first_column` in their staged
  /// words.
  __device__ __forceinline__ void start_slice(uint32_t first_column) {
    if constexpr (Int4Groups<Decoder> && Decoder::has_zero_points) {
#pragma unroll
      for (int i = 0; i < 2 * k_tiles; ++i) {
        const uint32_t first_byte = (staged_offsets_[i % 2].y + first_column / k_tile_columns) & 2;
        selectors_[i / 2][i % 2] = keep_in_registers(Decoder::selector_of(first_byte + i / 2));
      }
    }
  }

  /// Starts the loads of a tile's scales, and takes those of the tile before.
  __device__ __forceinline__ void fetch_scales(int tile) {
    if constexpr (Decoder::direct_scales) {
      const uint32_t rows[2] = {rows_.offset(tile, 0), rows_.offset(tile, 1)};
#pragma unroll
      for (int i = 0; i < 2 * k_tiles; ++i) scale_bits_[i] = next_bits_[i];
      reader_.load(next_bits_,
                   [&](int i) TURNOUT_INLINE { return mad_wide(scale_columns_[i / 2], rows[i % 2], 1); });
    }
    if constexpr (reads_zero_points) {
      zeros_ = zero_points_of(next_zeros_);
#pragma unroll
      for (int i = 0; i < 2 * k_tiles; ++i)
        next_zeros_[i] = __ldg(mad_wide(zero_columns_[i / 2], rows_.row(tile, i % 2), zero_stride_));
    }
  }

  /// A K tile from `columns` on is all zeros, and is skipped.
  __device__ __forceinline__ void multiply(const Stage<Decoder>& stage, const Inputs<Decoder>& inputs,
                                           int columns, Accumulators& acc) const {
    const uint32_t address = shared_address(stage.weights) + ldmatrix_offset_;
#pragma unroll
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      if (k_tile > 0 && k_tile * k_tile_columns >= columns) break;
      Words words;
#pragma unroll
      for (int i = 0; i < k_tile_vectors / 2; ++i)
        ldmatrix(words[i], address ^ (k_tile * k_tile_vectors + 2 * i) * 16);
      if constexpr (Int4Groups<Decoder>) {
        multiply_under_one_scale(group_of(stage, k_tile), words, inputs, k_tile, acc);
      } else {
        multiply_blocks(fragment_of(stage, k_tile), words, inputs, k_tile, acc);
      }
    }
  }

 private:
  __device__ __forceinline__ void multiply_blocks(const Fragment& fragment, const Words& words,
                                                  const Inputs<Decoder>& inputs, int k_tile,
                                                  Accumulators& acc) const {
    if constexpr (Rescales<Fragment>) {
      if (fragment.needs_rescale()) return multiply_k_tile<true>(fragment, words, inputs, k_tile, acc);
    }
    if constexpr (Decoder::direct_scales) {
      if (scale_covers_k_tile_) return multiply_under_one_scale(fragment, words, inputs, k_tile, acc);
    }
    multiply_k_tile<false>(fragment, words, inputs, k_tile, acc);
  }

  [[nodiscard]] __device__ __forceinline__ Fragment group_of(const Stage<Decoder>& stage, int k_tile) const {
    Fragment fragment;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 staged = reinterpret_cast<const uint2*>(stage.scales)[staged_offsets_[half].x];
      fragment.factors[half] = reader_.value(staged.x >> 16 * k_tile);
      fragment.offsets[half] = Decoder::has_zero_points
                                   ? prmt(staged.y & 0x0F0F0F0FU, Decoder::base, selectors_[k_tile][half])
                                   : Decoder::offsets_of(8);
    }
    return fragment;
  }

  [[nodiscard]] __device__ __forceinline__ Fragment fragment_of(const Stage<Decoder>& stage,
                                                                int k_tile) const {
    if constexpr (Decoder::staged_scales) {
      const auto scales = [&](uint2 at) -> StagedScales {
        return {reinterpret_cast<const uint32_t*>(reinterpret_cast<const uint8_t*>(stage.scales) + at.x +
                                                  k_tile * Decoder::staged_scale_bytes),
                at.y};
      };
      return Fragment({scales(staged_offsets_[0]), scales(staged_offsets_[1])});
    } else if constexpr (Decoder::has_zero_points) {
      return Fragment(reader_, {scale_bits_[2 * k_tile], scale_bits_[2 * k_tile + 1]}, zeros_ >> 16 * k_tile);
    } else {
      return Fragment(reader_, {scale_bits_[2 * k_tile], scale_bits_[2 * k_tile + 1]});
    }
  }

  template <bool Rescale>
  static __device__ __forceinline__ void multiply_block(const Fragment& fragment, const Words& words,
                                                        int block, uint4 b, float (&first)[4],
                                                        float (&second)[4]) {
    uint32_t a[2][4];
    fragment.decode({block_words<Decoder>(words, block, 0), block_words<Decoder>(words, block, 1)}, block, a);
    if constexpr (Rescale) fragment.rescale(block, a);
    mma<Decoder::operand_type>(first, {a[0][0], a[1][0], a[0][1], a[1][1]}, b.x, b.y);
    if constexpr (Decoder::operand_type != DType::e4m3)
      mma<Decoder::operand_type>(second, {a[0][2], a[1][2], a[0][3], a[1][3]}, b.z, b.w);
  }

  /// Scales an mma's result into the accumulators. `factors` are those of this lane's two rows.
  static __device__ __forceinline__ void promote(const float (&unscaled)[4], float2 factors,
                                                 float2 slot_scales, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value =
          Decoder::fp8_inputs ? unscaled[i] * (i % 2 == 0 ? slot_scales.x : slot_scales.y) : unscaled[i];
      acc[0][i] = fmaf(value, i < 2 ? factors.x : factors.y, acc[0][i]);
    }
  }

  template <bool Rescale>
  static __device__ __forceinline__ void multiply_k_tile(const Fragment& fragment, const Words& words,
                                                         const Inputs<Decoder>& inputs, int k_tile,
                                                         Accumulators& acc) {
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block) {
      const uint4 b = inputs.blocks[k_tile * k_tile_blocks + block];
      if constexpr (Decoder::scaling == Scaling::folded) {
        multiply_block<Rescale>(fragment, words, block, b, acc[0], acc[1]);
      } else {
        float unscaled[4] = {};
        multiply_block<false>(fragment.for_block(block), words, block, b, unscaled, unscaled);
        promote(unscaled, {fragment.factor(0, block), fragment.factor(1, block)}, inputs.scales[k_tile], acc);
      }
    }
  }

  static __device__ __forceinline__ void multiply_under_one_scale(const Fragment& fragment,
                                                                  const Words& words,
                                                                  const Inputs<Decoder>& inputs, int k_tile,
                                                                  Accumulators& acc) {
    float unscaled[4] = {};
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block)
      multiply_block<false>(fragment, words, block, inputs.blocks[k_tile * k_tile_blocks + block], unscaled,
                            unscaled);
    promote(unscaled, {fragment.k_tile_factor(0), fragment.k_tile_factor(1)}, inputs.scales[k_tile], acc);
  }

  const Gemm& gemm_;
  uint32_t ldmatrix_offset_;
  /// Of this lane's two rows: the offset of the word with the first scale, and that scale's first bit. For
  /// `Int4Groups`: the row's index in the stage, and the offset of its zero points in the matrix's.
  uint2 staged_offsets_[2] = {};
  uint32_t selectors_[k_tiles][2] = {};
  ScaleRows rows_;
  FloatReader reader_;
  bool scale_covers_k_tile_;
  /// In the expert's first row.
  const uint8_t* scale_columns_[k_tiles] = {};
  uint32_t scale_bits_[2 * k_tiles] = {};
  uint32_t next_bits_[2 * k_tiles] = {};
  /// The same for zero points.
  uint32_t zero_stride_ = 0;
  const uint8_t* zero_columns_[k_tiles] = {};
  uint32_t zeros_ = 0;
  uint32_t next_zeros_[2 * k_tiles] = {};
};

/// A lane takes 32 consecutive bytes, of weights and of inputs alike, so neither needs permuting.
template <DType Type>
class SliceMma<Dense<Type>> {
 public:
  __device__ SliceMma(const Gemm& gemm, int /*slice*/, int tile_in_group, int split)
      : run_(2 * split * gemm.split_k.group_tiles + tile_in_group), half_step_(gemm.split_k.group_tiles) {}

  __device__ void seek_scales(int /*expert*/, int /*first_column*/) {}
  __device__ void start_slice(uint32_t /*first_column*/) {}
  __device__ void fetch_scales(int /*tile*/) {}

  __device__ __forceinline__ void multiply(const Stage<Dense<Type>>& stage, const Inputs<Dense<Type>>& inputs,
                                           int /*columns*/, Accumulators& acc) const {
    const int row = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int vector = (lane_index() % 4 * 2 + i) ^ row;
      const uint4 first = stage.weights[run_][row][vector];
      const uint4 second = stage.weights[run_ + half_step_][row][vector];
      mma<Type>(acc[0], {first.x, second.x, first.y, second.y}, inputs.blocks[i].x, inputs.blocks[i].y);
      mma<Type>(acc[1], {first.z, second.z, first.w, second.w}, inputs.blocks[i].z, inputs.blocks[i].w);
    }
  }

 private:
  int run_;
  int half_step_;
};

/// All of a slice's loads come first, and one vote covers its scales: with two or three warps to a
/// sub-partition, little else would hide their latency.
template <LanesOwnBlocks Decoder>
class SliceMma<Decoder> {
  static constexpr int k_tiles = Config<Decoder>::slice_blocks / k_tile_blocks;

 public:
  __device__ SliceMma(const Gemm& gemm, int slice, int tile_in_group, int split)
      : in_runs_(gemm.scale_run_bytes > 0), row_blocks_(gemm.weight.columns / block_columns) {
    const int group_rows = gemm.split_k.group_tiles * half_rows;
    const int in_half = tile_in_group * half_rows + lane_index() / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      code_offsets_[half] = keep_in_registers((half * group_rows + in_half) * gemm.pitch +
                                              split * slice_bytes + lane_index() % 4 * 16);
      const int row = half * half_rows + lane_index() / 4;
      const int run_row = gemm.row_step == 1 ? half * group_rows + in_half : 2 * in_half + half;
      scale_rows_[half] =
          keep_in_registers(in_runs_ ? run_row * row_blocks_
                                     : (slice * tile_rows + row) * 2 * Config<Decoder>::scale_bytes +
                                           gemm.scale_offset<Decoder>(row));
    }
  }

  __device__ void seek_scales(int /*expert*/, int /*first_column*/) {}
  __device__ void fetch_scales(int /*tile*/) {}

  /// Finds the scales in a stage. Past its row's end, a lane has codes of zero, and must not take the next
  /// row's scale, which may be NaN.
  __device__ __forceinline__ void start_slice(uint32_t first_column) {
    const int own = (in_runs_ ? static_cast<int>(first_column / block_columns) : 0) + lane_index() % 4;
#pragma unroll
    for (int i = 0; i < 2 * k_tiles; ++i)
      scale_offsets_[i] =
          keep_in_registers(scale_rows_[i % 2] + min(own + i / 2 * k_tile_blocks, row_blocks_ - 1));
  }

  __device__ __forceinline__ void multiply(const Stage<Decoder>& stage, const Inputs<Decoder>& inputs,
                                           int columns, Accumulators& acc) const {
    Blocks blocks[k_tiles];
    uint32_t all = 0;
#pragma unroll
    for (int i = 0; i < 2 * k_tiles; ++i) {
      blocks[i / 2].scales[i % 2] = reinterpret_cast<const uint8_t*>(stage.scales)[scale_offsets_[i]];
      all |= blocks[i / 2].scales[i % 2];
    }
#pragma unroll
    for (int i = 0; i < 2 * k_tiles; ++i) {
      const uint8_t* codes = reinterpret_cast<const uint8_t*>(stage.weights) + code_offsets_[i % 2] +
                             i / 2 * slice_bytes / k_tiles;
      memcpy(blocks[i / 2].codes[i % 2], __builtin_assume_aligned(codes, 16), 16);
    }
    const bool is_long = columns > k_tile_columns;
    if (__builtin_expect(any_in_wave(!Decoder::can_fold(all)), 0)) {
      multiply_k_tile<true>(blocks[0], inputs, 0, acc);
      if (is_long) multiply_k_tile<true>(blocks[1], inputs, 1, acc);
    } else {
      multiply_k_tile<false>(blocks[0], inputs, 0, acc);
      if (is_long) multiply_k_tile<false>(blocks[1], inputs, 1, acc);
    }
  }

 private:
  /// This lane's, of each half, in one K tile.
  struct Blocks {
    uint32_t codes[2][4];
    uint32_t scales[2];
  };

  /// If some scale is too `Large` to fold, each takes a multiply of its own.
  template <bool Large>
  static __device__ __forceinline__ void multiply_k_tile(const Blocks& blocks, const Inputs<Decoder>& inputs,
                                                         int k_tile, Accumulators& acc) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t a[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t scale = blocks.scales[half];
        Decoder::convert({blocks.codes[half][word], 0}, a[half]);
        multiply_pairs<DType::bf16>(a[half], Large ? Decoder::folded_one : Decoder::folded_scales(scale));
        if (Large)
          multiply_pairs<DType::bf16>(a[half], Pair<DType::bf16>::repeat(bits_of(e8m0_value(scale)), 1));
      }
      // Widened inputs have a scale for each K tile, so each of those has its own set of accumulators.
      const uint4 b = inputs.blocks[k_tile * k_tile_blocks + word];
      mma<DType::bf16>(acc[widens_inputs<Decoder> ? k_tile : 0], {a[0][0], a[1][0], a[0][1], a[1][1]}, b.x,
                       b.y);
      mma<DType::bf16>(acc[widens_inputs<Decoder> ? k_tile : 1], {a[0][2], a[1][2], a[0][3], a[1][3]}, b.z,
                       b.w);
    }
  }

  bool in_runs_;
  int row_blocks_;
  /// In a stage, of each half: this lane's first block, and its row's first scale.
  uint32_t code_offsets_[2];
  uint32_t scale_rows_[2];
  /// By K tile, then half.
  uint32_t scale_offsets_[2 * k_tiles];
};

template <class Decoder>
__device__ __forceinline__ void run_mainloop(const Params& params, SharedStorage<Decoder>& shared, int warp) {
  PipelineState<stages> state;
  const auto release = [&] {
    shared.pipeline.consumer_release(state);
    state.advance();
  };
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    const Gemm& gemm = params.gemms[uniform(work.gemm)];
    const SplitK split_k = gemm.split_k;
    const int first_group = uniform(work.first_group);
    const int end_group = first_group + uniform(work.groups);
    if (warp >= split_k.splits * split_k.group_tiles) {
      for (int left = (end_group - first_group) * split_k.k_iters; left > 0; --left, release())
        shared.pipeline.consumer_wait(state);
      return;
    }
    // Warps of one SM sub-partition take different splits, since the last may be short.
    const int split = gemm.group_tiles.divide(warp);
    const int tile_in_group = warp - split * split_k.group_tiles;
    const int slice = tile_in_group * split_k.splits + split;
    const int expert = uniform(work.expert);
    SliceMma<Decoder> slice_mma(gemm, slice, tile_in_group, split);
    const int stage_columns = split_k.splits * Config<Decoder>::slice_columns;
    const int own_column = split * Config<Decoder>::slice_columns;
    const int first_tile = uniform(first_group * split_k.group_tiles + tile_in_group);
    const int last_tile = uniform((end_group - 1) * split_k.group_tiles + tile_in_group);
    const int own_partial = keep_in_registers(slice * warp_size + lane_index());
    slice_mma.seek_scales(expert, own_column);
    slice_mma.fetch_scales(first_tile);
    InputReader<Decoder> reader(
        params, gemm, work,
        {work.input_rows[lane_index() / 4], own_column,
         lane_index() / 4 < work.count ? gemm.weight.columns : 0, shared.widened[warp]});

    // Loading a K iteration ahead takes a second set of registers, which 4-bit formats cannot spare.
    constexpr bool loads_ahead = Decoder::bits > 4;
    if (loads_ahead) reader.fetch(0);
#pragma unroll 1
    for (int k = 1; k <= split_k.k_iters; ++k) {
      if (!loads_ahead) reader.fetch((k - 1) * stage_columns);
      slice_mma.start_slice(own_column + (k - 1) * stage_columns);
      const Inputs<Decoder> inputs = reader.take((k - 1) * stage_columns);
      const int columns = uniform(gemm.weight.columns - own_column - (k - 1) * stage_columns);
      if (loads_ahead && k < split_k.k_iters) reader.fetch(k * stage_columns);
#pragma unroll 1
      for (int tile = first_tile; tile <= last_tile; tile += split_k.group_tiles, release()) {
        if (tile == last_tile) slice_mma.seek_scales(expert, own_column + k * stage_columns);
        slice_mma.fetch_scales(tile == last_tile ? first_tile : tile + split_k.group_tiles);
        Stage<Decoder>& stage = shared.stages[state.index];
        shared.pipeline.consumer_wait(state);
        Accumulators acc = {};
        slice_mma.multiply(stage, inputs, columns, acc);
        const auto sum = [&](int i) TURNOUT_INLINE {
          if constexpr (widens_inputs<Decoder>) {
            const auto scale = [&](int k_tile) {
              return i % 2 == 0 ? inputs.scales[k_tile].x : inputs.scales[k_tile].y;
            };
            return fmaf(acc[0][i], scale(0), acc[1][i] * scale(1));
          }
          return acc[0][i] + acc[1][i];
        };
        (&stage.partials[0][0])[own_partial] = {sum(0), sum(2), sum(1), sum(3)};
      }
    }
  });
}

}  // namespace turnout::gpu::sm90::decode
