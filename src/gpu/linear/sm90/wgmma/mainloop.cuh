// A warpgroup's 64 rows times the tile's tokens, over the block's steps. Each step waits for its wgmmas, and
// the other warpgroups fill the gap.
#pragma once

#include "gpu/linear/sm90/wgmma/scales.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/ptx/wgmma.cuh"

namespace turnout::gpu::sm90::linear_wgmma {

template <class C>
using Accumulators = float[C::width / 2];

/// The tensor cores read dense weights from shared memory.
template <class C>
class DenseMainloop {
 public:
  __device__ DenseMainloop(const Params& params, SharedStorage& shared, const WorkTile& work, int warp)
      : params_(params), shared_(shared), steps_(work.steps), warpgroup_(warp / 4) {}

  __device__ __forceinline__ void wait_for_previous_kernel() const { griddepcontrol_wait(); }

  __device__ __forceinline__ void run(Accumulators<C>& acc) const {
    constexpr DType type = C::Decoder::dtype;
    State state;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, state.advance(params_.layout.stages)) {
      const uint32_t x = stage_address(params_, shared_, state);
      // Rows past the tile's give sums that nothing uses.
      const uint32_t weights = x + params_.tiling.x_bytes + warpgroup_ * warpgroup_rows * C::step_bytes;
      shared_.pipeline.consumer_wait(state);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < C::columns / 16; ++k) {
        if constexpr (C::transposed) {
          wgmma_ss_transposed_a<type>(acc, transposed_smem_descriptor(weights + 16 * k * C::step_bytes, 0),
                                      smem_descriptor(x + 32 * k), true);
        } else {
          wgmma_ss<type>(acc, smem_descriptor(weights + 32 * k), smem_descriptor(x + 32 * k), true);
        }
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operand(acc);
      if (step + params_.layout.stages < steps_) shared_.pipeline.consumer_release(state);
    }
  }

 private:
  const Params& params_;
  SharedStorage& shared_;
  int steps_;
  int warpgroup_;
};

/// Quantised weights are decoded in registers, while the wgmmas of the blocks before run.
template <class C>
class DecodingMainloop {
  using Decoder = typename C::Decoder;
  /// The A operands of a block's two wgmmas.
  using Operands = uint32_t[2][4];

 public:
  __device__ DecodingMainloop(const Params& params, SharedStorage& shared, const WorkTile& work, int warp)
      : params_(params), shared_(shared), work_(work), scales_(params, shared, work, warp) {
    const int row = min(warp * warp_rows + lane_index() % warp_rows, params.tiling.rows - 1);
    const int swizzle = C::step_bytes == 128 ? row % 8 : row / 2 % 4;
    ldmatrix_offset_ =
        params.tiling.x_bytes + row * C::step_bytes + 16 * (lane_index() / warp_rows ^ swizzle);
  }

  __device__ __forceinline__ void wait_for_previous_kernel() {
    scales_.load(0, [&](const auto& sources) TURNOUT_INLINE {
      if (params_.weight_ready) return;
      for (const uint8_t* source : sources) prefetch_to_l2(source);
      griddepcontrol_wait();
    });
    shared_.scales_requested.arrive();
    griddepcontrol_wait();
  }

  __device__ __forceinline__ void run(Accumulators<C>& acc) {
    State state;
    if (work_.steps == 0) cp_async_wait_all();
#pragma unroll 1
    for (int step = 0; step < work_.steps;) {
      scales_.take(step);
      const int first = step;
      const int end = min(step + params_.layout.chunk_steps, work_.steps);
#pragma unroll 1
      for (; step < end; ++step, state.advance(params_.layout.stages)) {
        [[maybe_unused]] const int column = (work_.first_step + step) * C::columns;
        if constexpr (Decoder::scaling == Scaling::folded) {
          multiply_folded(state, step - first, acc);
        } else if (Decoder::direct_scales && params_.scales.covers_k_tile) {
          multiply_promoted<k_tile_blocks>(state, column, acc);
        } else {
          multiply_promoted<1>(state, column, acc);
        }
        if (step + params_.layout.stages < work_.steps) shared_.pipeline.consumer_release(state);
      }
    }
  }

 private:
  /// A step's codes of this lane's two rows.
  using Codes = uint32_t[Decoder::bits / 2][4];

  __device__ __forceinline__ uint32_t read(const State& state, Codes& codes) const {
    const uint32_t stage = stage_address(params_, shared_, state);
    shared_.pipeline.consumer_wait(state);
#pragma unroll
    for (int i = 0; i < Decoder::bits / 2; ++i) ldmatrix(codes[i], (stage + ldmatrix_offset_) ^ 32 * i);
    return stage;
  }

  static __device__ __forceinline__ void arrange(const uint32_t (&pairs)[2][4], Operands& operands) {
#pragma unroll
    for (int i = 0; i < 8; ++i) operands[i / 4][i % 4] = pairs[i % 2][i / 2];
  }

  template <int Blocks>
  __device__ __forceinline__ void issue(uint32_t stage, int first, Operands (&operands)[Blocks],
                                        Accumulators<C>& acc, bool add) const {
    const uint64_t x = smem_descriptor(stage + first / 2 * params_.tiling.tokens * x_box_bytes);
    fence_operand(operands);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) {
      wgmma<Decoder::dtype, C::width>(acc, operands[i / 2][i % 2],
                                      advance_descriptor(x, 32 * (first % 2 * 2 + i)), add || i > 0);
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void multiply_folded(const State& state, int chunk_step,
                                                  Accumulators<C>& acc) const {
    using Fragment = typename Decoder::template Fragment<2>;
    const Fragment fragment({scales_.of_step(0, chunk_step), scales_.of_step(1, chunk_step)});
    Codes codes;
    const uint32_t stage = read(state, codes);
    Operands operands[2][2];
#pragma unroll
    for (int first = 0; first < k_tile_blocks; first += 2) {
      uint32_t pairs[2][2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        fragment.decode(
            {block_words<Decoder>(codes, first + i, 0), block_words<Decoder>(codes, first + i, 1)}, first + i,
            pairs[i]);
      }
      if constexpr (Rescales<Fragment>) {
        if (fragment.needs_rescale()) {
#pragma unroll
          for (int i = 0; i < 2; ++i) fragment.rescale(first + i, pairs[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) arrange(pairs[i], operands[first / 2][i]);
      issue(stage, first, operands[first / 2], acc, true);
    }
    wgmma_wait<0>();
    fence_operand(acc);
  }

  /// Each `Shared` blocks have one scale.
  template <int Shared>
  __device__ __forceinline__ void multiply_promoted(const State& state, int column,
                                                    Accumulators<C>& acc) const {
    constexpr int batch = Shared > 1 ? 2 : 1;
    Codes codes;
    const uint32_t stage = read(state, codes);
    Operands operands[k_tile_blocks / batch][batch];
    Accumulators<C> unscaled;
    float factors[2];
    const auto promote = [&]() TURNOUT_INLINE {
      wgmma_wait<0>();
      fence_operand(unscaled);
#pragma unroll
      for (int i = 0; i < C::width / 2; ++i) acc[i] = fmaf(unscaled[i], factors[i / 2 % 2], acc[i]);
      fence_operand(acc);
    };
    [[maybe_unused]] uint32_t offsets[2];
#pragma unroll
    for (int first = 0; first < k_tile_blocks; first += batch) {
      const bool starts = first % Shared == 0;
      const uint32_t index = scales_.index(column + first * block_columns);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        uint32_t pairs[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const BlockWords words = block_words<Decoder>(codes, first + i, half);
          if constexpr (Decoder::has_zero_points) {
            if (starts && i == 0) offsets[half] = Decoder::offsets_of(scales_.zero_point(half, index));
            Decoder::convert(words, pairs[half], offsets[half]);
          } else {
            Decoder::convert(words, pairs[half]);
          }
        }
        arrange(pairs, operands[first / batch][i]);
      }
      if (starts && first > 0) promote();
      issue(stage, first, operands[first / batch], unscaled, !starts);
#pragma unroll
      for (int half = 0; starts && half < 2; ++half) factors[half] = scales_.scale(half, index);
    }
    promote();
  }

  const Params& params_;
  SharedStorage& shared_;
  const WorkTile& work_;
  WarpScales<C> scales_;
  uint32_t ldmatrix_offset_;
};

template <class C>
using Mainloop = std::conditional_t<C::is_dense, DenseMainloop<C>, DecodingMainloop<C>>;

}  // namespace turnout::gpu::sm90::linear_wgmma
