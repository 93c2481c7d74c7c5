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
  /// One ldmatrix takes a block of all four rows.
  __device__ __forceinline__ OperandReader(const Gemm& gemm, const WorkTile& work, int warp)
      : ldmatrix_offset_(
            swizzled_row<Decoder>(tile_row<Decoder>(work.gemm, warp, lane_index() % 8, lane_index() / 8))) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scale_offsets_[i] =
          staged_scale_offset<Decoder>(gemm, tile_row<Decoder>(work.gemm, warp, lane_index() / 4, i));
  }

  __device__ __forceinline__ void start_stage(const Stage<Decoder>& stage) {
    address_ = shared_address(stage.weights) + ldmatrix_offset_;
    StagedScales scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = StagedScales::at(stage.scales[0], scale_offsets_[i]);
      if constexpr (Decoder::staged_scale_bytes == 4)
        scales[i].words = static_cast<const uint32_t*>(__builtin_assume_aligned(scales[i].words, 8));
    }
    fragment_ = Fragment(scales);
  }

  template <int Blocks>
  __device__ __forceinline__ void read(int first, Operands (&operands)[Blocks]) const {
    uint32_t words[Blocks][4];
    uint32_t pairs[Blocks][4][4];
#pragma unroll
    for (int i = 0; i < Blocks; ++i) ldmatrix(words[i], address_ ^ (first + i) * 16);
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

  /// Of the last stage that was started.
  [[nodiscard]] __device__ bool found_outliers() const { return fragment_.has_outliers(); }

 private:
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
    int remaining = this->blocks();
    // A row that ends within a stage is walked from both ends, so that stage comes first.
    if (remaining % C::blocks != 0) {
      reader_.start_stage(this->wait());
#pragma unroll 1
      for (int block = 0; remaining % C::blocks != 0; ++block, --remaining) {
        Operands operands[1];
        reader_.read(block, operands);
        issue<Width>(this->stage(), block, operands, acc);
        wgmma_wait<0>();
      }
      add_outliers_if<Width>(found_outliers(), outliers, this->stage(), this->blocks() % C::blocks, acc);
      this->release(this->advance());
    }
    // As many blocks at once as the accumulators leave registers for.
    if constexpr (Decoder::bits == 16 || Width > 112) {
      multiply_double_buffered<Width>(acc, outliers, remaining);
    } else {
      multiply_batched<Width, (Width > 32 ? 2 : 4)>(acc, outliers, remaining);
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
        issue<Width>(this->stage(), i * Batch, operands[i], acc);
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
        issue<Width>(stage, block, operands[block % 2], acc);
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

  template <int Width, int Blocks>
  static __device__ __forceinline__ void issue(const Stage<Decoder>& stage, int first,
                                               Operands (&operands)[Blocks], Accumulators<Width>& acc) {
    fence_operand(operands);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      wgmma<Decoder::dtype, Width>(acc[i % 2], operands[i / 4][i % 2][i / 2 % 2],
                                   b_descriptor(stage, 2 * first + i / 2), true);
    }
    wgmma_commit();
  }

  const Gemm& gemm_;
  OperandReader<Decoder> reader_;
};

}  // namespace turnout::gpu::sm90::prefill
