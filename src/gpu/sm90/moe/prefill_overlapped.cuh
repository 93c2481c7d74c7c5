// A prefill consumer's products for formats that decode to finished weights. Each block is read while the
// wgmmas of the one before it run.
#pragma once

#include "gpu/sm90/moe/prefill_consumer.cuh"

namespace turnout::gpu::sm90::prefill {

/// A block of a thread's four rows, as A operands: indexed by wgmma, then by step of 16 columns.
using Operands = uint32_t[2][2][4];

/// Reads the blocks of a stage, in order, after `open`.
template <class Decoder>
class OperandReader {
  using Span = typename Decoder::template Span<4>;

 public:
  /// One ldmatrix takes a block of all four rows.
  __device__ __forceinline__ OperandReader(const Product& product, const Job& job, int warp)
      : matrices_(
            swizzled_row<Decoder>(tile_row<Decoder>(job.product, warp, lane_index() % 8, lane_index() / 8))) {
#pragma unroll
    for (int i = 0; i < 4; ++i) windows_[i] = window_offset<Decoder>(product, job, warp, i);
  }

  __device__ __forceinline__ void open(const Stage<Decoder>& stage) {
    address_ = shared_address(stage.weights) + matrices_;
    load_matrices(words_, address_);
    ScaleWindow windows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) windows[i] = {stage.scales[0], windows_[i]};
    span_ = Span(windows);
  }

  __device__ __forceinline__ void read(int block, Operands& operands) {
    const BlockWords words[4] = {{words_[0], 0}, {words_[1], 0}, {words_[2], 0}, {words_[3], 0}};
    if (block + 1 < span_blocks) load_matrices(words_, address_ ^ (block + 1) * 16);
    uint32_t pairs[4][4];
    span_.decode(words, block, pairs);
    if constexpr (Rescales<Span>) {
      if (span_.needs_rescale()) span_.rescale(block, pairs);
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        operands[row / 2][pair / 2][pair % 2 * 2 + row % 2] = pairs[row][pair];
    }
  }

 private:
  /// Byte offsets: of this lane's part in ldmatrix, and of the scales of this thread's four rows.
  uint32_t matrices_;
  uint32_t windows_[4];
  uint32_t address_;
  /// The next block, read ahead.
  uint32_t words_[4];
  Span span_;
};

template <DType Type>
class OperandReader<Dense<Type>> {
 public:
  __device__ __forceinline__ OperandReader(const Product& /*product*/, const Job& job, int warp)
      : matrices_{operand_matrices<Dense<Type>>(job, warp, 0), operand_matrices<Dense<Type>>(job, warp, 1)} {}

  __device__ __forceinline__ void open(const Stage<Dense<Type>>& stage) {
    address_ = shared_address(stage.weights);
  }

  __device__ __forceinline__ void read(int block, Operands& operands) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_matrices(operands[i % 2][i / 2], address_ + (matrices_[i % 2] ^ (2 * block + i / 2) * 32));
  }

 private:
  uint32_t matrices_[2];
  uint32_t address_;
};

template <class Decoder>
class OverlappedMainloop : public StageReader<Decoder> {
  using C = Config<Decoder>;

 public:
  __device__ __forceinline__ OverlappedMainloop(SharedStorage<Decoder>& shared, RingCursor<C::stages>& at,
                                                const Product& product, const Job& job, int warp)
      : StageReader<Decoder>(shared, at, product), reader_(product, job, warp) {}

  /// No wgmma is in flight from one turn of a loop to the next, or ptxas would hold its operands' registers
  /// throughout the kernel, for every width.
  template <int Width>
  __device__ __forceinline__ void multiply(Sums<Width>& sums) {
    Operands operands[2];
    open_stage(operands[0]);
    int remaining = this->blocks();
#pragma unroll 1
    while (remaining >= C::blocks) {
      const Stage<Decoder>& stage = this->stage();
      const int index = this->advance();
      remaining -= C::blocks;
#pragma unroll
      for (int block = 0; block < C::blocks; ++block) {
        issue<Width>(stage, block, operands[block % 2], sums);
        if (block > 0) wgmma_wait<1>();
        if (block + 1 < C::blocks) reader_.read(block + 1, operands[(block + 1) % 2]);
      }
      if (remaining > 0) open_stage(operands[0]);
      wgmma_wait<0>();
      this->release(index);
    }
    if (remaining > 0) {
#pragma unroll 1
      for (int block = 0;; reader_.read(block, operands[0])) {
        issue<Width>(this->stage(), block, operands[0], sums);
        wgmma_wait<0>();
        if (++block == remaining) break;
      }
      this->release(this->advance());
    }
#pragma unroll
    for (int i = 0; i < Width; ++i) pin(sums[i % 2][i / 2]);
  }

 private:
  __device__ __forceinline__ void open_stage(Operands& first_block) {
    reader_.open(this->await_stage());
    reader_.read(0, first_block);
  }

  template <int Width>
  static __device__ __forceinline__ void issue(const Stage<Decoder>& stage, int block, Operands& operands,
                                               Sums<Width>& sums) {
#pragma unroll
    for (int i = 0; i < 16; ++i) pin(operands[i / 8][i / 4 % 2][i % 4]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma<Decoder::dtype, Width>(sums[i % 2], operands[i % 2][i / 2], inputs_of(stage, 2 * block + i / 2),
                                   true);
    }
    wgmma_commit();
  }

  OperandReader<Decoder> reader_;
};

}  // namespace turnout::gpu::sm90::prefill
