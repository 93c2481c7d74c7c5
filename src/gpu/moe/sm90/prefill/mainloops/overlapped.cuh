// The mainloop for weights that are dense or dequantise exactly, scale included. Each wgmma's operands are
// prepared while those before it run, and the other warpgroup fills the gap between two stages.
#pragma once

#include "gpu/dequant/windowed_fragment.cuh"
#include "gpu/moe/sm90/prefill/mainloops/outliers.cuh"

namespace turnout::gpu::sm90::prefill {

/// A block of a thread's four rows, as A operands: indexed by wgmma, then by step of 16 columns.
using Operands = uint32_t[2][2][4];

/// MXFP4 under fp16 is the one such format that cannot fold every scale.
template <class Decoder>
inline constexpr bool has_outliers = Decoder::scaling == Scaling::promoted;

/// Reads and dequantises the blocks of a stage, after `start_stage`.
template <class Decoder>
class OperandReader {
  using Fragment =
      std::conditional_t<has_outliers<Decoder>, WindowedFragment, typename Decoder::template Fragment<4>>;

 public:
  /// A K tile of this thread's four rows, as it lay in a stage.
  struct Words {
    uint32_t codes[k_tile_blocks][4];
    uint32_t scales[4][Decoder::staged_scale_bytes / 4 + 1];
  };

  /// One ldmatrix takes a block of all four rows.
  __device__ __forceinline__ OperandReader(const Gemm& gemm, const WorkTile& work, int warp) {
    with_layout<Decoder>(work, [&]<class Layout>(Layout) TURNOUT_INLINE {
      ldmatrix_offset_ =
          swizzled_row<Layout>(tile_row<Layout>(work.gemm, warp, lane_index() % 8, lane_index() / 8));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scale_offsets_[i] =
            staged_scale_offset<Layout>(gemm, tile_row<Layout>(work.gemm, warp, lane_index() / 4, i));
    });
  }

  template <class Layout>
  __device__ __forceinline__ void start_stage(const Stage<Layout>& stage, int k_tile = 0) {
    address_ = address_of(stage, k_tile);
    StagedScales scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scales[i] = scales_of(stage, k_tile, i);
    fragment_ = Fragment(scales);
  }

  template <int Blocks>
  __device__ __forceinline__ void read(int first, Operands (&operands)[Blocks]) const {
    uint32_t codes[Blocks][4];
#pragma unroll
    for (int i = 0; i < Blocks; ++i) ldmatrix(codes[i], address_ ^ (first + i) * 16);
    decode(codes, first, operands);
  }

  /// The loads of a K tile, which `take` dequantises.
  template <class Layout>
  [[nodiscard]] __device__ __forceinline__ Words fetch(const Stage<Layout>& stage, int k_tile) const {
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int n = 0; n <= Decoder::staged_scale_bytes / 4; ++n)
        words.scales[i][n] = scales_of(stage, k_tile, i).words[n];
    }
#pragma unroll
    for (int i = 0; i < k_tile_blocks; ++i) ldmatrix(words.codes[i], address_of(stage, k_tile) ^ i * 16);
    return words;
  }

  __device__ __forceinline__ void take(const Words& words, Operands (&operands)[k_tile_blocks]) {
    StagedScales scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scales[i] = {words.scales[i], 8 * scale_offsets_[i]};
    fragment_ = Fragment(scales);
    decode(words.codes, 0, operands);
  }

  /// Of the last stage that was started.
  [[nodiscard]] __device__ bool found_outliers() const { return fragment_.has_outliers(); }

 private:
  template <class Layout>
  [[nodiscard]] __device__ __forceinline__ uint32_t address_of(const Stage<Layout>& stage, int k_tile) const {
    return (shared_address(stage.weights) + ldmatrix_offset_) ^ k_tile * k_tile_blocks * 16;
  }

  template <class Layout>
  [[nodiscard]] __device__ __forceinline__ StagedScales scales_of(const Stage<Layout>& stage, int k_tile,
                                                                  int row) const {
    StagedScales scales = StagedScales::at(stage.scales[0] + k_tile, scale_offsets_[row]);
    if constexpr (Config<Layout>::scale_bytes == 4)
      scales.words = static_cast<const uint32_t*>(__builtin_assume_aligned(scales.words, 8));
    return scales;
  }

  template <int Blocks>
  __device__ __forceinline__ void decode(const uint32_t (*words)[4], int first,
                                         Operands (&operands)[Blocks]) const {
    uint32_t pairs[Blocks][4][4];
#pragma unroll
    for (int i = 0; i < Blocks; ++i)
      fragment_.decode({{words[i][0], 0}, {words[i][1], 0}, {words[i][2], 0}, {words[i][3], 0}}, first + i,
                       pairs[i]);
    if constexpr (Rescales<Fragment>) {
      if (fragment_.needs_rescale()) {
#pragma unroll
        for (int i = 0; i < Blocks; ++i) fragment_.rescale(first + i, pairs[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      const int row = i % 4;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        operands[i / 4][row / 2][pair / 2][pair % 2 * 2 + row % 2] = pairs[i / 4][row][pair];
    }
  }

  uint32_t ldmatrix_offset_;
  /// Of this thread's four rows.
  uint32_t scale_offsets_[4];
  uint32_t address_;
  Fragment fragment_;
};

template <DType Type>
class OperandReader<Dense<Type>> {
 public:
  __device__ __forceinline__ OperandReader(const Gemm& /*gemm*/, const WorkTile& work, int warp)
      : ldmatrix_offsets_{ldmatrix_offset<Dense<Type>>(work.gemm, warp, 0),
                          ldmatrix_offset<Dense<Type>>(work.gemm, warp, 1)} {}

  __device__ __forceinline__ void start_stage(const Stage<Dense<Type>>& stage) {
    address_ = shared_address(stage.weights);
  }

  __device__ __forceinline__ void read(int block, Operands (&operands)[1]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ldmatrix(operands[0][i % 2][i / 2], address_ + (ldmatrix_offsets_[i % 2] ^ (2 * block + i / 2) * 32));
  }

 private:
  uint32_t ldmatrix_offsets_[2];
  uint32_t address_;
};

template <class Decoder>
class OverlappedMainloop : public MainloopBase<Decoder> {
  using C = Config<Decoder>;

 public:
  __device__ __forceinline__ OverlappedMainloop(SharedStorage<Decoder>& shared, typename C::State& state,
                                                const Gemm& gemm, const WorkTile& work, int warp)
      : MainloopBase<Decoder>(shared, state, gemm), gemm_(gemm), reader_(gemm, work, warp) {}

  /// No wgmma is in flight across a loop's back edge, or ptxas would hold its operands' registers
  /// throughout the kernel, for every width.
  template <int Width>
  __device__ __forceinline__ void multiply(Accumulators<Width>& acc, const Outliers<Decoder>& outliers) {
    if constexpr (C::has_long_stages && Width <= long_stage_width) {
      multiply_long_stages<Width>(acc);
    } else {
      // A row that ends within a stage is walked from both ends, so that stage comes first.
      const int odd_blocks = this->blocks() % C::blocks;
      if (odd_blocks != 0) {
        reader_.start_stage(this->wait());
        multiply_one_by_one<Width>(this->stage(), 0, odd_blocks, acc);
        add_outliers_if<Width>(found_outliers(), outliers, this->stage(), odd_blocks, acc);
        this->release(this->advance());
      }
      // As many blocks at once as the accumulators leave registers for.
      if constexpr (Decoder::bits == 16 || Width > 112) {
        multiply_double_buffered<Width>(acc, outliers, this->blocks() - odd_blocks);
      } else {
        multiply_batched<Width, (Width > 32 ? 2 : 4)>(acc, outliers, this->blocks() - odd_blocks);
      }
    }
    fence_operand(acc);
  }

  [[nodiscard]] __device__ float4 units() const {
    constexpr float unit = has_outliers<Decoder> ? WindowedFragment::unit : 1;
    return {unit, unit, unit, unit};
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool found_outliers() const {
    if constexpr (has_outliers<Decoder>) return reader_.found_outliers();
    return false;
  }

  template <int Width>
  __device__ __forceinline__ void add_outliers_if(bool found, const Outliers<Decoder>& outliers,
                                                  const Stage<Decoder>& stage, int blocks,
                                                  Accumulators<Width>& acc) const {
    if constexpr (has_outliers<Decoder>) {
      fence_operand(acc);
      if (!found) return;
      outliers.template add<Width>(
          stage, blocks, acc, [&](uint32_t word, int /*index*/, int row, int block, auto& out) {
            const auto* scales =
                reinterpret_cast<const uint8_t*>(stage.scales) + staged_scale_offset<Decoder>(gemm_, row);
            return WindowedFragment::convert_outlier(word, scales[block], out);
          });
    }
  }

  /// The first `blocks` of a K tile that has been started.
  template <int Width, class Layout>
  __device__ __forceinline__ void multiply_one_by_one(const Stage<Layout>& stage, int k_tile, int blocks,
                                                      Accumulators<Width>& acc) {
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      Operands operands[1];
      reader_.read(block, operands);
      issue<Width>(stage, k_tile, block, operands, acc);
      wgmma_wait<0>();
    }
  }

  /// Takes the K tiles in the order that other widths do, so a token's bits do not depend on its tile's.
  template <int Width>
  __device__ __forceinline__ void multiply_long_stages(Accumulators<Width>& acc) {
    using Layout = Long<Decoder>;
    Operands operands[2][k_tile_blocks];
    const int odd_blocks = this->blocks() % Config<Layout>::blocks;
    if (odd_blocks != 0) {
      const Stage<Layout>& stage = this->template wait<Layout>();
      const int whole_tiles = odd_blocks / k_tile_blocks;
      if (odd_blocks % k_tile_blocks != 0) {
        reader_.start_stage(stage, whole_tiles);
        multiply_one_by_one<Width>(stage, whole_tiles, odd_blocks % k_tile_blocks, acc);
      }
      if (whole_tiles > 0) {
        reader_.take(reader_.fetch(stage, 0), operands[0]);
        issue<Width>(stage, 0, 0, operands[0], acc);
        wgmma_wait<0>();
      }
      this->release(this->advance());
    }
    const int first = gemm_.from_both_ends ? 1 : 0;
#pragma unroll 1
    for (int left = this->blocks() / Config<Layout>::blocks; left > 0; --left) {
      const Stage<Layout>& stage = this->template wait<Layout>();
      reader_.take(reader_.fetch(stage, first), operands[0]);
      const auto words = reader_.fetch(stage, first ^ 1);
      issue<Width>(stage, first, 0, operands[0], acc);
      reader_.take(words, operands[1]);
      issue<Width>(stage, first ^ 1, 0, operands[1], acc);
      wgmma_wait<0>();
      this->release(this->advance());
    }
  }

  template <int Width, int Batch>
  __device__ __forceinline__ void multiply_batched(Accumulators<Width>& acc,
                                                   const Outliers<Decoder>& outliers, int remaining) {
#pragma unroll 1
    for (; remaining > 0; remaining -= C::blocks) {
      reader_.start_stage(this->wait());
      Operands operands[C::blocks / Batch][Batch];
#pragma unroll
      for (int i = 0; i < C::blocks / Batch; ++i) {
        reader_.read(i * Batch, operands[i]);
        issue<Width>(this->stage(), 0, i * Batch, operands[i], acc);
      }
      wgmma_wait<0>();
      add_outliers_if<Width>(found_outliers(), outliers, this->stage(), C::blocks, acc);
      this->release(this->advance());
    }
  }

  /// A block at a time. A stage's first is read while the last of the stage before it runs.
  template <int Width>
  __device__ __forceinline__ void multiply_double_buffered(Accumulators<Width>& acc,
                                                           const Outliers<Decoder>& outliers, int remaining) {
    Operands operands[2][1];
    const auto read_first_block = [&]() TURNOUT_INLINE {
      reader_.start_stage(this->wait());
      reader_.read(0, operands[0]);
    };
    if (remaining == 0) return;
    read_first_block();
#pragma unroll 1
    while (remaining > 0) {
      const Stage<Decoder>& stage = this->stage();
      const auto state = this->advance();
      remaining -= C::blocks;
#pragma unroll
      for (int block = 0; block < C::blocks; ++block) {
        issue<Width>(stage, 0, block, operands[block % 2], acc);
        if (block > 0) wgmma_wait<1>();
        if (block + 1 < C::blocks) reader_.read(block + 1, operands[(block + 1) % 2]);
      }
      const bool found = found_outliers();
      if (remaining > 0) read_first_block();
      wgmma_wait<0>();
      add_outliers_if<Width>(found, outliers, stage, C::blocks, acc);
      this->release(state);
    }
  }

  template <int Width, class Layout, int Blocks>
  static __device__ __forceinline__ void issue(const Stage<Layout>& stage, int k_tile, int first,
                                               Operands (&operands)[Blocks], Accumulators<Width>& acc) {
    fence_operand(operands);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      wgmma<Decoder::dtype, Width>(
          acc[i % 2], operands[i / 4][i % 2][i / 2 % 2],
          b_descriptor(stage, 2 * first + i / 2) + k_tile * C::panels * sizeof stage.inputs[0] / 16, true);
    }
    wgmma_commit();
  }

  const Gemm& gemm_;
  OperandReader<Decoder> reader_;
};

}  // namespace turnout::gpu::sm90::prefill
