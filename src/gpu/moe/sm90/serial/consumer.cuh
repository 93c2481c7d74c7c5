// The serial kernel's consumer warp. It takes one row tile through all of K, on one set of accumulators, with
// the operands and the epilogue of the prefill kernel.
#pragma once

#include "gpu/moe/sm90/serial/storage.cuh"

namespace turnout::gpu::sm90::serial {

/// Lane 4g + t has row g of the first half, for slots 2t and 2t + 1, and then that of the second.
using Accumulators = float[4];

/// A warp often has its sub-partition to itself, so nothing else would hide its loads: it reads each stage's
/// weights and scales while it multiplies the stage before.
template <class Decoder>
class Mainloop {
  using C = Config<Decoder>;
  /// One `ldmatrix` takes two vectors of all 16 rows.
  static constexpr int loads = C::row_bytes / 32;
  /// The aligned words around a row's scales of one K tile.
  static constexpr int scale_words = Decoder::staged_scale_bytes / 4 + 1;

 public:
  __device__ __forceinline__ Mainloop(const Params& params, SharedStorage& shared, int warp)
      : params_(params), shared_(shared) {
    const int lane = lane_index();
    const int block_rows = params.grid.warps * half_rows;
    const int row = lane / half_rows % 2 * block_rows + warp * half_rows + lane % half_rows;
    const int swizzle = C::row_bytes == 128 ? row % 8 : row / 2 % 4;
    weights_ = keep_in_registers(shared.weights(params.grid, 0) + row * C::row_bytes +
                                 (swizzle ^ lane / tile_rows) * 16);
    inputs_ = keep_in_registers(shared.inputs(params.grid, 0) + lane % 8 * input_pitch(Decoder::bits) +
                                lane / 8 * 16);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      scale_offsets_[half] = params.row_of(warp * half_rows + lane / 4, half, block_rows) *
                             static_cast<uint32_t>(params.weight.scales.row_stride);
  }

  /// Consumes the stages of one work tile.
  __device__ __forceinline__ void run(Accumulators& acc) {
    const Grid& grid = params_.grid;
    if constexpr (Decoder::staged_scales) {
      shared_.scales.consumer_wait(scale_state_);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t offset =
            scale_state_.index * grid.scale_bytes + grid.scales_offset() + scale_offsets_[half];
        scale_rows_[half] = keep_in_registers(uint2{offset / 4 * 4, 8 * offset});
      }
      fetch_scales(0);
    }
    shared_.stages.consumer_wait(state_);
#pragma unroll
    for (int load = 0; load < loads; ++load) fetch_weights(state_.index, load);
    // A row that ends within a stage is walked from both ends, so that stage comes first.
    int blocks = (params_.weight.columns / block_columns - 1) % C::blocks + 1;
#pragma unroll 1
    for (int taken = 1; taken <= params_.k_iters; ++taken, blocks = C::blocks) {
      const auto held = state_;
      state_.advance(grid.stages);
      const auto next = taken < params_.k_iters ? state_ : held;
      const auto fragment = take_scales();
      bool is_usual = blocks == C::blocks;
      if constexpr (Rescales<decltype(fragment)>) is_usual = is_usual && !fragment.needs_rescale();
      if constexpr (Decoder::staged_scales) fetch_scales(taken);
      shared_.stages.consumer_wait(next);
      if (__builtin_expect(is_usual, 1)) {
        multiply<true>(fragment, blocks, held.index, next.index, acc);
      } else {
        multiply<false>(fragment, blocks, held.index, next.index, acc);
      }
      shared_.stages.consumer_release(held);
    }
    if (Decoder::staged_scales) shared_.scales.consumer_release(scale_state_);
    scale_state_.advance(grid.scale_buffers);
  }

 private:
  __device__ __forceinline__ void fetch_weights(int stage, int load) {
    ldmatrix(words_[load], (weights_ + stage * params_.grid.weight_bytes) ^ load * 32);
  }

  __device__ __forceinline__ void fetch_scales(int turn) {
    const auto* first = reinterpret_cast<const uint8_t*>(&shared_) + params_.k_tile_scales[turn];
#pragma unroll
    for (int i = 0; i < 2 * scale_words; ++i)
      scales_[i % 2][i / 2] = reinterpret_cast<const uint32_t*>(first + scale_rows_[i % 2].x)[i / 2];
  }

  [[nodiscard]] __device__ __forceinline__ auto take_scales() const {
    if constexpr (Decoder::staged_scales) {
      return typename Decoder::template Fragment<2>(
          {StagedScales{scales_[0], scale_rows_[0].y}, StagedScales{scales_[1], scale_rows_[1].y}});
    } else {
      return nullptr;
    }
  }

  /// Unless it is `Usual`, a stage may have fewer `blocks`, or scales that are too large to fold.
  template <bool Usual, class Fragment>
  __device__ __forceinline__ void multiply(const Fragment& fragment, int blocks, int stage, int next,
                                           Accumulators& acc) {
    uint32_t b[C::blocks][4];
#pragma unroll
    for (int block = 0; block < C::blocks; ++block)
      ldmatrix(b[block], inputs_ + stage * C::input_bytes + block * 2 * block_columns);
#pragma unroll
    for (int block = 0; block < C::blocks; ++block) {
      if (Usual || block < blocks) multiply_block<Usual>(fragment, block, b[block], acc);
#pragma unroll
      for (int load = block * loads / C::blocks; load < (block + 1) * loads / C::blocks; ++load)
        fetch_weights(next, load);
    }
  }

  template <bool Usual, class Fragment>
  __device__ __forceinline__ void multiply_block(const Fragment& fragment, int block, const uint32_t (&b)[4],
                                                 Accumulators& acc) const {
    if constexpr (Decoder::bits == 16) {
      mma<Decoder::dtype>(acc, words_[2 * block], b[0], b[1]);
      mma<Decoder::dtype>(acc, words_[2 * block + 1], b[2], b[3]);
    } else {
      uint32_t a[2][4];
      fragment.decode({block_words<Decoder>(words_, block, 0), block_words<Decoder>(words_, block, 1)}, block,
                      a);
      if constexpr (!Usual && Rescales<Fragment>) fragment.rescale(block, a);
      mma<Decoder::dtype>(acc, {a[0][0], a[1][0], a[0][1], a[1][1]}, b[0], b[1]);
      mma<Decoder::dtype>(acc, {a[0][2], a[1][2], a[0][3], a[1][3]}, b[2], b[3]);
    }
  }

  const Params& params_;
  SharedStorage& shared_;
  PipelineState<max_stages> state_;
  PipelineState<2> scale_state_;
  /// This lane's addresses for `ldmatrix`, in the first stage.
  uint32_t weights_;
  uint32_t inputs_;
  /// Of this lane's two rows: where their scales start in a buffer; and the aligned word in shared memory
  /// that has the first, and that scale's first bit.
  uint32_t scale_offsets_[2];
  uint2 scale_rows_[2];
  /// The next stage's.
  uint32_t words_[loads][4];
  uint32_t scales_[2][scale_words];
};

template <class Decoder>
class Epilogue {
 public:
  /// Starts its loads, so it comes before the mainloop. `row` is this lane's in each half.
  __device__ __forceinline__ Epilogue(const Params& params, const SlotTile& tile, int row)
      : params_(params), tile_(tile), row_(row) {
    const int rows = params.weight.rows / 2;
    params.biases.load(bias_bits_, tile.expert, [&](int half) TURNOUT_INLINE {
      return params.row_of(min(row, rows - 1), half, rows);
    });
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (Decoder::has_global_scale)
        global_scales_[i] = params.weight.global_scale.at(tile.expert, i);
      if (params.input_gates.data != nullptr)
        gates_[i] = input_gate(params, tile.first + min(slot(i), tile.count - 1));
    }
  }

  __device__ __forceinline__ void store(const Accumulators& acc) const {
    const FastActivation& activation = params_.activation;
#pragma unroll 1
    for (int i = 0; i < 2 && slot(i) < tile_.count; ++i) {
      const auto biased = [&](int half) {
        const float factor = (i == 0 ? gates_[0] : gates_[1]) * Decoder::output_factor * global_scales_[half];
        return fmaf(i == 0 ? acc[2 * half] : acc[2 * half + 1], factor,
                    params_.biases.value(bias_bits_[half]));
      };
      uint16_t* out = params_.out.row(tile_.first + slot(i));
      const auto store_channel = [&](int channel, float value) {
        out[stored_column(channel, Config<Decoder>::order)] =
            static_cast<uint16_t>(Pair<Decoder::dtype>::pack(value, 0));
      };
      if (params_.is_down) {
        reinterpret_cast<uint32_t*>(out)[row_] = Pair<Decoder::dtype>::pack(biased(0), biased(1));
      } else if (const float first = activation.ungated(biased(0)); params_.layout != GateLayout::none) {
        store_channel(row_, first * activation.up_factor(biased(1)));
      } else {
        store_channel(2 * row_, first);
        store_channel(2 * row_ + 1, activation.ungated(biased(1)));
      }
    }
  }

 private:
  static __device__ int slot(int index) { return lane_index() % 4 * 2 + index; }

  const Params& params_;
  const SlotTile& tile_;
  int row_;
  uint32_t bias_bits_[2] = {};
  float global_scales_[2] = {1, 1};
  float gates_[2] = {1, 1};
};

template <class Decoder>
__device__ __forceinline__ void run_consumer(const Params& params, SharedStorage& shared, int warp) {
  Mainloop<Decoder> mainloop(params, shared, warp);
  for_each_work_tile(params, [&](const SlotTile& tile, int first_row, bool /*is_last*/) TURNOUT_INLINE {
    const int own_row = first_row + warp * half_rows;
    const Epilogue<Decoder> epilogue(params, tile, own_row + lane_index() / 4);
    Accumulators acc = {};
    mainloop.run(acc);
    if (own_row < params.weight.rows / 2) epilogue.store(acc);
  });
}

}  // namespace turnout::gpu::sm90::serial
