// A prefill consumer's products for formats that decode to finished weights. Each group of blocks is read
// while the wgmmas of the one before it run, and the other warpgroup fills the gap between two stages.
#pragma once

#include "gpu/moe/sm90/prefill/consumer.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::prefill {

/// A block of a thread's four rows, as A operands: indexed by wgmma, then by step of 16 columns.
using Operands = uint32_t[2][2][4];

/// Reads the blocks of a stage, after `open`.
template <class Decoder>
class OperandReader {
  using Fragment = typename Decoder::template Fragment<4>;

 public:
  /// One ldmatrix takes a block of all four rows.
  __device__ __forceinline__ OperandReader(const Gemm& product, const Job& job, int warp)
      : matrices_(
            swizzled_row<Decoder>(tile_row<Decoder>(job.product, warp, lane_index() % 8, lane_index() / 8))) {
#pragma unroll
    for (int i = 0; i < 4; ++i) windows_[i] = window_offset<Decoder>(product, job.product, warp, i);
  }

  __device__ __forceinline__ void open(const Stage<Decoder>& stage) {
    address_ = shared_address(stage.weights) + matrices_;

    StagedScales windows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      windows[i] = StagedScales::at(stage.scales[0], windows_[i]);
      if constexpr (Decoder::staged_scale_bytes == 4)
        windows[i].words = static_cast<const uint32_t*>(__builtin_assume_aligned(windows[i].words, 8));
    }
    span_ = Fragment(windows);
  }

  template <int Blocks>
  __device__ __forceinline__ void read(int first, Operands (&operands)[Blocks]) const {
    uint32_t words[Blocks][4];
    uint32_t pairs[Blocks][4][4];
#pragma unroll
    for (int i = 0; i < Blocks; ++i) ldmatrix(words[i], address_ ^ (first + i) * 16);
#pragma unroll
    for (int i = 0; i < Blocks; ++i)
      span_.decode({{words[i][0], 0}, {words[i][1], 0}, {words[i][2], 0}, {words[i][3], 0}}, first + i,
                   pairs[i]);
    if constexpr (Rescales<Fragment>) {
      if (span_.needs_rescale()) {
#pragma unroll
        for (int i = 0; i < Blocks; ++i) span_.rescale(first + i, pairs[i]);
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

 private:
  /// Byte offsets: of this lane's part in ldmatrix, and of the scales of this thread's four rows.
  uint32_t matrices_;
  uint32_t windows_[4];
  uint32_t address_;

  Fragment span_;
};

template <DType Type>
class OperandReader<Dense<Type>> {
 public:
  __device__ __forceinline__ OperandReader(const Gemm& /*product*/, const Job& job, int warp)
      : matrices_{operand_matrices<Dense<Type>>(job.product, warp, 0),
                  operand_matrices<Dense<Type>>(job.product, warp, 1)} {}

  __device__ __forceinline__ void open(const Stage<Dense<Type>>& stage) {
    address_ = shared_address(stage.weights);
  }

  __device__ __forceinline__ void read(int block, Operands (&operands)[1]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ldmatrix(operands[0][i % 2][i / 2], address_ + (matrices_[i % 2] ^ (2 * block + i / 2) * 32));
  }

 private:
  uint32_t matrices_[2];
  uint32_t address_;
};

template <class Decoder>
class OverlappedMainloop : public StageReader<Decoder> {
  using C = Config<Decoder>;

 public:
  __device__ __forceinline__ OverlappedMainloop(SharedStorage<Decoder>& shared, PipelineState<C::stages>& at,
                                                const Gemm& product, const Job& job, int warp)
      : StageReader<Decoder>(shared, at, product), reader_(product, job, warp) {}

  /// No wgmma is in flight from one turn of a loop to the next, or ptxas would hold its operands' registers
  /// throughout the kernel, for every width.
  template <int Width>
  __device__ __forceinline__ void multiply(Sums<Width>& sums) {
    int remaining = this->blocks();
    // A row that ends within a stage is walked from both ends, so that stage comes first.
    if (remaining % C::blocks != 0) {
      reader_.open(this->await_stage());
#pragma unroll 1
      for (int block = 0; remaining % C::blocks != 0; ++block, --remaining) {
        Operands operands[1];
        reader_.read(block, operands);
        issue<Width>(this->stage(), block, operands, sums);
        wgmma_wait<0>();
      }
      this->release(this->advance());
    }
    // As many blocks at once as the sums leave registers for.
    if constexpr (Decoder::bits == 16 || Width > 112) {
      multiply_singly<Width>(sums, remaining);
    } else {
      multiply_in_groups<Width, (Width > 32 ? 2 : 4)>(sums, remaining);
    }
    fence_operand(sums);
  }

 private:
  template <int Width, int Group>
  __device__ __forceinline__ void multiply_in_groups(Sums<Width>& sums, int remaining) {
#pragma unroll 1
    for (; remaining > 0; remaining -= C::blocks) {
      reader_.open(this->await_stage());
      Operands operands[C::blocks / Group][Group];
#pragma unroll
      for (int i = 0; i < C::blocks / Group; ++i) {
        reader_.read(i * Group, operands[i]);
        issue<Width>(this->stage(), i * Group, operands[i], sums);
      }
      wgmma_wait<0>();
      this->release(this->advance());
    }
  }

  /// A stage's first block is read while the last of the stage before it runs.
  template <int Width>
  __device__ __forceinline__ void multiply_singly(Sums<Width>& sums, int remaining) {
    Operands operands[2][1];
    const auto open_stage = [&]() TURNOUT_INLINE {
      reader_.open(this->await_stage());
      reader_.read(0, operands[0]);
    };
    if (remaining == 0) return;
    open_stage();
#pragma unroll 1
    while (remaining > 0) {
      const Stage<Decoder>& stage = this->stage();
      const int index = this->advance();
      remaining -= C::blocks;
#pragma unroll
      for (int block = 0; block < C::blocks; ++block) {
        issue<Width>(stage, block, operands[block % 2], sums);
        if (block > 0) wgmma_wait<1>();
        if (block + 1 < C::blocks) reader_.read(block + 1, operands[(block + 1) % 2]);
      }
      if (remaining > 0) open_stage();
      wgmma_wait<0>();
      this->release(index);
    }
  }

  template <int Width, int Blocks>
  static __device__ __forceinline__ void issue(const Stage<Decoder>& stage, int first,
                                               Operands (&operands)[Blocks], Sums<Width>& sums) {
    fence_operand(operands);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4 * Blocks; ++i) {
      wgmma<Decoder::dtype, Width>(sums[i % 2], operands[i / 4][i % 2][i / 2 % 2],
                                   inputs_of(stage, 2 * first + i / 2), true);
    }
    wgmma_commit();
  }

  OperandReader<Decoder> reader_;
};

}  // namespace turnout::gpu::sm90::prefill
