// What a prefill consumer's mainloops and epilogue share: where its rows lie, and its side of the pipeline.
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill {

/// A thread's: for each of a warpgroup's two wgmmas, two rows by a quarter of the slots.
template <int Width>
using Accumulators = float[2][Width / 2];

/// The same in local memory.
template <class Decoder>
using LocalCopy = float4[Config<Decoder>::width / 4];

/// The tile's row behind result `index` (0 to 3) of a quad.
template <class Decoder>
__device__ __forceinline__ int tile_row(int gemm, int warp, int quad, int index) {
  __builtin_assume(warp >= 0 && warp < consumer_warps);
  const int of_down = down_row(warp, quad, index, Config<Decoder>::order);
  const int of_gate_up =
      index / 2 * half_rows + gate_up_channel(warp, quad, index % 2, Config<Decoder>::order);
  return gemm == down_gemm ? of_down : of_gate_up;
}

/// The offset of a row's first vector in a stage's weights. Vector v is at this offset ^ 16 v.
template <class Decoder>
__device__ __forceinline__ uint32_t swizzled_row(int row) {
  constexpr int bytes = Config<Decoder>::row_bytes;
  return row * bytes + (bytes == 128 ? row % 8 : row / 2 % 4) * 16;
}

/// This lane's offset for an ldmatrix of two neighbouring vectors of the rows of wgmma `m`.
template <class Decoder>
__device__ __forceinline__ uint32_t ldmatrix_offset(int gemm, int warp, int m) {
  const int lane = lane_index();
  return swizzled_row<Decoder>(tile_row<Decoder>(gemm, warp, lane % 8, 2 * m + lane / 8 % 2)) ^
         lane / 16 * 16;
}

/// The offset in a stage's scales of a row's first. It is the same for every tile and expert, since those are
/// whole vectors apart.
template <class Decoder>
__device__ __forceinline__ uint32_t staged_scale_offset(const Gemm& gemm, int row) {
  const uint32_t weight_row = row % half_rows * gemm.row_step + row / half_rows * gemm.half_step;
  return Config<Decoder>::scale_row(row) * 2 * Config<Decoder>::scale_bytes +
         weight_row * static_cast<uint32_t>(gemm.weight.scales.row_stride) % Config<Decoder>::scale_bytes;
}

/// The B operand of a stage's wgmma `step`, each of which takes 32 bytes of every slot.
template <class Decoder>
__device__ __forceinline__ uint64_t b_descriptor(const Stage<Decoder>& stage, int step) {
  return smem_descriptor(shared_address(stage.inputs)) +
         (step / 4 * Config<Decoder>::width * panel_bytes + step % 4 * 32) / 16;
}

/// A mainloop adds `multiply<Width>(acc, outliers)`, which consumes the stages of one row tile.
template <class Decoder>
class MainloopBase {
 public:
  using State = typename Config<Decoder>::State;

  __device__ __forceinline__ MainloopBase(SharedStorage<Decoder>& shared, State& state, const Gemm& gemm)
      : shared_(shared),
        state_(state),
        blocks_(uniform(gemm.weight.columns / block_columns)),
        tells_cluster_(can_cluster(Decoder::bits) && shared.in_cluster && lane_index() == 0) {}

  __device__ void start_tile(int /*row_tile*/) {}

  /// After `multiply`: what the accumulators of each of this thread's rows count in.
  [[nodiscard]] __device__ float4 units() const { return {1, 1, 1, 1}; }

  /// For a warpgroup whose rows all lie past the weight's end.
  __device__ __forceinline__ void skip_tile(const WorkTile& work) {
    const int step = Config<Decoder>::blocks * (takes_long_stages<Decoder>(work) ? 2 : 1);
    for (int remaining = blocks_; remaining > 0; remaining -= step) {
      wait();
      release(advance());
    }
    if (takes_output_stages<Decoder>(work)) {
      acquire_output();
      commit_output();
    }
  }

  /// Waits for a row tile's output stage, and returns its address.
  __device__ __forceinline__ uint32_t acquire_output() { return shared_address(&wait()); }

  /// Hands the output stage to the weights' producer, which stores and releases it.
  __device__ __forceinline__ void commit_output() { shared_.output_written[advance().index].arrive(); }

 protected:
  /// A row's blocks of 32 columns.
  [[nodiscard]] __device__ __forceinline__ int blocks() const { return blocks_; }

  /// Waits again for a stage that is held. That returns at once, but ptxas moves little across it.
  __device__ __forceinline__ void end_basic_block(State held) { shared_.pipeline.consumer_wait(held); }

  template <class Layout = Decoder>
  [[nodiscard]] __device__ __forceinline__ const Stage<Layout>& stage() const {
    return shared_.template stage<Layout>(state_.index);
  }

  template <class Layout = Decoder>
  __device__ __forceinline__ const Stage<Layout>& wait() {
    shared_.pipeline.consumer_wait(state_);
    return stage<Layout>();
  }

  /// Moves on to the next stage, and returns the one that it leaves, to be released once its wgmmas are done.
  __device__ __forceinline__ State advance() {
    const State previous = state_;
    state_.advance();
    return previous;
  }

  __device__ __forceinline__ void release(State state) {
    shared_.pipeline.consumer_release(state);
    if (tells_cluster_) arrive_remote(shared_.pipeline.empty_barrier(state), 1 - cluster_rank());
  }

 private:
  SharedStorage<Decoder>& shared_;
  State& state_;
  int blocks_;
  bool tells_cluster_;
};

}  // namespace turnout::gpu::sm90::prefill
