// What a prefill consumer's main loops and epilogue share: where its rows lie, and its walk through the
// stages.
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill {

/// A thread's results: for each of a warpgroup's two wgmmas, two rows by a quarter of the slots.
template <int Width>
using Sums = float[2][Width / 2];

/// The tile's row behind result `index` (0 to 3) of a quad.
template <class Decoder>
__device__ __forceinline__ int tile_row(int product, int warp, int quad, int index) {
  __builtin_assume(warp >= 0 && warp < consumer_warps);
  const int of_down = down_row(warp, quad, index);
  const int of_gate_up =
      index / 2 * half_rows + gate_up_channel(warp, quad, index % 2, Config<Decoder>::order);
  return product == 1 ? of_down : of_gate_up;
}

/// The offset of a row's first vector in a stage's weights. Vector v is at this offset ^ 16 v.
template <class Decoder>
__device__ __forceinline__ uint32_t swizzled_row(int row) {
  constexpr int bytes = Config<Decoder>::row_bytes;
  return row * bytes + (bytes == 128 ? row % 8 : row / 2 % 4) * 16;
}

/// This lane's part in an ldmatrix of two neighbouring vectors of the rows of wgmma `m`.
template <class Decoder>
__device__ __forceinline__ uint32_t operand_matrices(int product, int warp, int m) {
  const int lane = lane_index();
  return swizzled_row<Decoder>(tile_row<Decoder>(product, warp, lane % 8, 2 * m + lane / 8 % 2)) ^
         lane / 16 * 16;
}

/// The offset in a stage's scales of the first scale of this thread's row `index`. Tiles and experts move on
/// by whole pieces, so it is the same in each.
template <class Decoder>
__device__ __forceinline__ uint32_t window_offset(const Gemm& product, int product_index, int warp,
                                                  int index) {
  const int row = tile_row<Decoder>(product_index, warp, lane_index() / 4, index);
  const uint32_t weight_row = row % half_rows * product.row_step + row / half_rows * product.half_step;
  return row * 2 * Decoder::staged_scale_bytes +
         weight_row * static_cast<uint32_t>(product.weight.scales.row_stride) % Decoder::staged_scale_bytes;
}

/// The B operand of a stage's wgmma `step`, each of which takes 32 bytes of every slot.
template <class Decoder>
__device__ __forceinline__ uint64_t inputs_of(const Stage<Decoder>& stage, int step) {
  return smem_descriptor(shared_address(stage.inputs)) +
         (step / 4 * Config<Decoder>::width * panel_bytes + step % 4 * 32) / 16;
}

template <class Decoder>
class StageReader {
  using C = Config<Decoder>;

 public:
  __device__ __forceinline__ StageReader(SharedStorage<Decoder>& shared, PipelineState<C::stages>& at,
                                         const Gemm& product)
      : shared_(shared), at_(at), blocks_(uniform(product.weight.columns / block_columns)) {}

  /// Comes before each row tile.
  __device__ void aim(int /*row_tile*/) {}

  /// For a warpgroup whose rows all lie past the weight's end.
  __device__ __forceinline__ void skip() {
    for (int remaining = blocks_; remaining > 0; remaining -= C::blocks) {
      await_stage();
      release(advance());
    }
  }

 protected:
  /// Of a row.
  [[nodiscard]] __device__ __forceinline__ int blocks() const { return blocks_; }

  [[nodiscard]] __device__ __forceinline__ const Stage<Decoder>& stage() const {
    return shared_.stages[at_.index];
  }

  __device__ __forceinline__ const Stage<Decoder>& await_stage() {
    shared_.stage_full[at_.index].wait(at_.phase);
    return stage();
  }

  /// Moves on to the next stage, and returns the index of the one it leaves.
  __device__ __forceinline__ int advance() {
    const int left = at_.index;
    at_.advance();
    return left;
  }

  __device__ __forceinline__ void release(int index) { shared_.stage_empty[index].arrive(); }

 private:
  SharedStorage<Decoder>& shared_;
  PipelineState<C::stages>& at_;
  int blocks_;
};

}  // namespace turnout::gpu::sm90::prefill
