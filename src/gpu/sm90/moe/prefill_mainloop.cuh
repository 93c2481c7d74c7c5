// A prefill consumer's products: weights from shared memory, through the decoder, into wgmma.
#pragma once

#include "gpu/sm90/moe/prefill_storage.cuh"

namespace turnout::gpu::sm90::prefill {

/// A thread's results: for each of a warpgroup's two wgmmas, two rows by a quarter of the slots.
template <int Width>
using Sums = float[2][Width / 2];

/// A block of a thread's four rows, as A operands: indexed by wgmma, then by step of 16 columns.
using Operands = uint32_t[2][2][4];

/// The tile's row behind result `index` (0 to 3) of a quad.
template <class Decoder>
__device__ __forceinline__ int tile_row(int product, int warp, int quad, int index) {
  if (product == 1) return down_row(warp, quad, index);
  return index / 2 * half_rows + gate_up_channel(warp, quad, index % 2, Decoder::bits);
}

/// Reads the blocks of a stage, in order, after `open`.
template <class Decoder>
class OperandReader {
  using C = Config<Decoder>;

 public:
  __device__ __forceinline__ OperandReader(const Product& product, const Job& job, int warp) {
    // One ldmatrix takes a block of all four rows. The 64-byte swizzle moves vector v to v ^ (row / 2 % 4).
    const int row = tile_row<Decoder>(job.product, warp, lane_index() % 8, lane_index() / 8);
    matrices_ = row * C::row_bytes + row / 2 % 4 * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = tile_row<Decoder>(job.product, warp, lane_index() / 4, i);
      const uint8_t* scales = product.weight.scales.row(job.expert, product.weight_row(job.row_tile, own));
      windows_[i] = own * C::window_words * 4 + reinterpret_cast<uintptr_t>(scales) % 4;
    }
  }

  __device__ __forceinline__ void open(const Stage<Decoder>& stage) {
    address_ = shared_address(stage.weights) + matrices_;
    load_matrices(words_, address_);
    ScaleWindow windows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) windows[i] = {stage.scales[0], windows_[i]};
    span = typename Decoder::template Span<4>(windows);
  }

  __device__ __forceinline__ void read(int block, Operands& operands) {
    const uint32_t words[4] = {words_[0], words_[1], words_[2], words_[3]};
    if (block + 1 < C::blocks) load_matrices(words_, address_ ^ (block + 1) * 16);
    uint32_t pairs[4][4];
    span.decode(words, block, pairs);
    if constexpr (Rescales<decltype(span)>) {
      if (span.needs_rescale()) span.rescale(block, pairs);
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        operands[row / 2][pair / 2][pair % 2 * 2 + row % 2] = pairs[row][pair];
    }
  }

  typename Decoder::template Span<4> span;

 private:
  /// Byte offsets: of this lane's part in ldmatrix, and of the scales of this thread's four rows.
  uint32_t matrices_;
  uint32_t windows_[4];
  uint32_t address_;
  /// The next block, read ahead.
  uint32_t words_[4];
};

template <DType Type>
class OperandReader<Dense<Type>> {
 public:
  __device__ __forceinline__ OperandReader(const Product& /*product*/, const Job& job, int warp) {
    // One ldmatrix takes one operand. The 128-byte swizzle moves vector v to v ^ (row % 8).
    const int lane = lane_index();
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const int row = tile_row<Dense<Type>>(job.product, warp, lane % 8, 2 * m + lane / 8 % 2);
      matrices_[m] = row * Config<Dense<Type>>::row_bytes + (row % 8 ^ lane / 16) * 16;
    }
  }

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

/// Runs through one job's stages.
template <class Decoder>
class Mainloop {
  using C = Config<Decoder>;

 public:
  __device__ __forceinline__ Mainloop(SharedStorage<Decoder>& shared, RingCursor<C::stages>& at,
                                      const Product& product, const Job& job, int warp)
      : shared_(shared),
        at_(at),
        reader_(product, job, warp),
        blocks_(uniform(product.weight.columns / block_columns)) {}

  /// Adds the job's products to `sums`.
  template <int Width>
  __device__ __forceinline__ void multiply(Sums<Width>& sums) {
    if constexpr (Decoder::scaling == Scaling::promoted) {
      multiply_promoted<Width>(sums);
    } else {
      multiply_overlapped<Width>(sums);
#pragma unroll
      for (int i = 0; i < Width; ++i) pin(sums[i % 2][i / 2]);
    }
  }

  /// For a warpgroup whose rows all lie past the weight's end.
  __device__ __forceinline__ void skip() {
    for (int remaining = blocks_; remaining > 0; remaining -= C::blocks, at_.advance()) {
      shared_.stage_full[at_.index].wait(at_.parity);
      release(at_.index);
    }
  }

 private:
  __device__ __forceinline__ void open_stage() {
    shared_.stage_full[at_.index].wait(at_.parity);
    reader_.open(shared_.stages[at_.index]);
  }

  __device__ __forceinline__ void release(int stage) {
    __syncwarp();
    if (lane_index() == 0) shared_.stage_empty[stage].arrive();
  }

  /// The inputs of 16 columns: steps 2b and 2b + 1 make block b.
  [[nodiscard]] __device__ __forceinline__ uint64_t inputs_of(int stage, int step) const {
    return swizzled_operand(shared_address(shared_.stages[stage].inputs)) +
           (step / 4 * C::width * panel_bytes + step % 4 * 32) / 16;
  }

  template <int Width>
  __device__ __forceinline__ void issue(int stage, int block, Operands& operands, Sums<Width>& sums) const {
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

  /// Each block is read while the wgmmas of the one before it run. No wgmma is in flight from one turn of a
  /// loop to the next, or ptxas would hold its operands' registers throughout the kernel, for every width.
  template <int Width>
  __device__ __forceinline__ void multiply_overlapped(Sums<Width>& sums) {
    Operands operands[2];
    open_stage();
    reader_.read(0, operands[0]);
    int remaining = blocks_;
#pragma unroll 1
    while (remaining >= C::blocks) {
      const int stage = at_.index;
      at_.advance();
      remaining -= C::blocks;
#pragma unroll
      for (int block = 0; block < C::blocks; ++block) {
        issue<Width>(stage, block, operands[block % 2], sums);
        if (block > 0) wgmma_wait<1>();
        if (block + 1 < C::blocks) reader_.read(block + 1, operands[(block + 1) % 2]);
      }
      if (remaining > 0) {
        open_stage();
        reader_.read(0, operands[0]);
      }
      wgmma_wait<0>();
      release(stage);
    }
    if (remaining == 0) return;
#pragma unroll 1
    for (int block = 0;; reader_.read(block, operands[0])) {
      issue<Width>(at_.index, block, operands[0], sums);
      wgmma_wait<0>();
      if (++block == remaining) break;
    }
    release(at_.index);
    at_.advance();
  }

  /// Each block's bare sums are waited for and scaled at once; the other warpgroup keeps the tensor cores
  /// busy.
  template <int Width>
  __device__ __forceinline__ void multiply_promoted(Sums<Width>& sums) {
    for (int remaining = blocks_; remaining > 0; remaining -= C::blocks, at_.advance()) {
      open_stage();
#pragma unroll 1
      for (int block = 0; block < min(remaining, C::blocks); ++block) {
        Operands operands;
        reader_.read(block, operands);
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          float bare[Width / 2] = {};
#pragma unroll
          for (int i = 0; i < 8; ++i) pin(operands[m][i / 4][i % 4]);
          wgmma_fence();
          wgmma<Decoder::dtype, Width>(bare, operands[m][0], inputs_of(at_.index, 2 * block), false);
          wgmma<Decoder::dtype, Width>(bare, operands[m][1], inputs_of(at_.index, 2 * block + 1), true);
          wgmma_commit();
          const float factors[2] = {reader_.span.factor(2 * m, block), reader_.span.factor(2 * m + 1, block)};
          wgmma_wait<0>();
#pragma unroll
          for (int i = 0; i < Width / 2; ++i) {
            pin(bare[i]);
            sums[m][i] = fmaf(bare[i], factors[i / 2 % 2], sums[m][i]);
          }
        }
      }
      release(at_.index);
    }
  }

  SharedStorage<Decoder>& shared_;
  RingCursor<C::stages>& at_;
  OperandReader<Decoder> reader_;
  int blocks_;
};

}  // namespace turnout::gpu::sm90::prefill
