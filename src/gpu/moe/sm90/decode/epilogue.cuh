// The decode kernel's epilogue warps. They take row tiles in turn: add a tile's split-K partials in a fixed
// order, apply bias and activation, and store it.
#pragma once

#include "gpu/moe/sm90/decode/storage.cuh"

namespace turnout::gpu::sm90::decode {

/// Lane 4g + t takes row g of both halves, for slots 2t and 2t + 1, as they lay in the mma's accumulators.
template <class Decoder>
class Epilogue {
  using Halves = Pair<Decoder::dtype>;

 public:
  __device__ __forceinline__ Epilogue(const Params& params, const Gemm& gemm, const WorkTile& work)
      : activation_(params.activation),
        gemm_(gemm),
        activates_(!is_down<Decoder>(uniform(work.gemm))),
        has_pairs_(uniform(work.count) > 1),
        slots_(work.count - first_slot()),
        out_(keep_in_registers(gemm.out.row(work.first + first_slot()))),
        biases_(gemm.biases.view(work.expert, gemm.weight_row(0, lane_index() / 4), gemm.weight_row(1, 0),
                                 gemm.half_step)) {
    if constexpr (Decoder::has_global_scale)
      global_scales_ = {gemm.weight.global_scale.at(work.expert, 0),
                        gemm.weight.global_scale.at(work.expert, 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factors_[i] = Decoder::output_factor;
      if (!activates_ || params.input_gates.data == nullptr) continue;
      factors_[i] *= input_gate(params, work.first + min(first_slot() + i, work.count - 1));
    }
  }

  /// Comes before `reduce_and_store`. `tile` is this warp's first.
  __device__ __forceinline__ void start(int tile, int end_tile) {
    last_tile_ = end_tile - 1;
    fetch_biases(tile);
  }

  /// Before the last K iteration, the accumulators only go to `carried`.
  __device__ __forceinline__ void reduce_and_store(const Stage<Decoder>& stage, int tile_in_group, int tile,
                                                   int k, float4* carried) {
    const int splits = gemm_.split_k.splits;
    const float4* partials = &stage.partials[tile_in_group * splits][lane_index()];
    float4 acc = k > 0 ? carried[lane_index()] : float4{};
    const auto add = [&](int from, int to) TURNOUT_INLINE {
#pragma unroll
      for (int split = from; split < to; ++split) {
        if (split < splits) {
          const float4 partial = partials[split * warp_size];
          acc = {acc.x + partial.x, acc.y + partial.y, acc.z + partial.z, acc.w + partial.w};
        }
      }
    };
    add(0, 2);
    if (splits > 2) add(2, consumer_warps);
    if (k + 1 < gemm_.split_k.k_iters) {
      carried[lane_index()] = acc;
      return;
    }
    const float2 biases = take_biases(tile);
    const auto biased = [&](int i) TURNOUT_INLINE {
      return float2{fmaf(i == 0 ? acc.x : acc.z, factors_[i] * global_scales_.x, biases.x),
                    fmaf(i == 0 ? acc.y : acc.w, factors_[i] * global_scales_.y, biases.y)};
    };
    const float2 values[2] = {biased(0), biased(1)};
    const int index = tile * half_rows + lane_index() / 4;
    if (activates_) {
#pragma unroll 1
      for (int i = 0; i < (has_pairs_ ? 2 : 1); ++i)
        store_activated(out_ + i * gemm_.out.stride, i < slots_, index, i == 0 ? values[0] : values[1]);
      return;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i < slots_)
        store_polled(reinterpret_cast<uint32_t*>(out_ + i * gemm_.out.stride) + index,
                     Halves::pack(values[i].x, values[i].y));
    }
  }

 private:
  static __device__ int first_slot() { return lane_index() % 4 * 2; }

  /// A trip to L2 outlasts a tile of short rows. So the lanes of a quad load for four of the warp's tiles.
  __device__ __forceinline__ void fetch_biases(int tile) {
    biases_.load(next_bias_bits_, min(tile + lane_index() % 4 * epilogue_warps, last_tile_));
  }

  __device__ __forceinline__ float2 take_biases(int tile) {
    if (bias_lane_ == 0) {
      quad_biases_ = {biases_.value(next_bias_bits_[0]), biases_.value(next_bias_bits_[1])};
      if (tile + 4 * epilogue_warps <= last_tile_) fetch_biases(tile + 4 * epilogue_warps);
    }
    const int lane = lane_index() / 4 * 4 + bias_lane_;
    bias_lane_ = (bias_lane_ + 1) % 4;
    return {shuffle(quad_biases_.x, lane), shuffle(quad_biases_.y, lane)};
  }

  /// The whole warp calls this, including lanes whose slot is not `valid`.
  __device__ __forceinline__ void store_activated(uint16_t* out, bool valid, int index, float2 values) const {
    const float first = activation_.ungated(values.x);
    const float second =
        gemm_.gated ? first * activation_.up_factor(values.y) : activation_.ungated(values.y);
    const auto store = [&](int word, uint32_t bits) TURNOUT_INLINE {
      if (valid) store_polled(reinterpret_cast<uint32_t*>(out) + word, bits);
    };
    if (Decoder::fp8_inputs) {
      if (gemm_.gated) {
        store(index, bits_of(second));
      } else {
        store(2 * index, bits_of(first));
        store(2 * index + 1, bits_of(second));
      }
    } else if (gemm_.gated) {
      const float next_channel = shuffle_xor(second, 4);
      if ((index & 1) == 0) store(index >> 1, Halves::pack(second, next_channel));
    } else {
      store(index, Halves::pack(first, second));
    }
  }

  const FastActivation& activation_;
  const Gemm& gemm_;
  bool activates_;
  /// Some lane has two slots.
  bool has_pairs_;
  /// From this lane's first on.
  int slots_;
  uint16_t* out_;
  Biases::TileView biases_;
  uint32_t next_bias_bits_[2] = {};
  float2 quad_biases_{};
  unsigned bias_lane_ = 0;
  int last_tile_ = 0;
  float factors_[2];
  float2 global_scales_{1.0F, 1.0F};
};

template <class Decoder>
__device__ __forceinline__ void run_epilogue(const Params& params, SharedStorage<Decoder>& shared, int warp) {
  PipelineState<stages> state;
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    const Gemm& gemm = params.gemms[uniform(work.gemm)];
    const SplitK split_k = gemm.split_k;
    Epilogue<Decoder> epilogue(params, gemm, work);
    const int first_tile = uniform(work.first_group) * split_k.group_tiles;
    const int end_tile = first_tile + uniform(work.groups) * split_k.group_tiles;
    epilogue.start(first_tile + warp, end_tile);
    gemm.biases.prefetch(work.expert, gemm.weight_row(first_tile, warp % 2 * half_rows),
                         (end_tile - first_tile) * half_rows * gemm.row_step);
#pragma unroll 1
    for (int k = 0; k < split_k.k_iters; ++k) {
      int tile = first_tile + warp;
#pragma unroll 1
      for (int first = first_tile; first < end_tile; first += split_k.group_tiles, state.advance()) {
        shared.pipeline.epilogue_wait(state);
#pragma unroll 1
        for (; tile < first + split_k.group_tiles; tile += epilogue_warps) {
          epilogue.reduce_and_store(shared.stages[state.index], tile - first, tile, k,
                                    shared.carried[(tile - first_tile) % Config<Decoder>::max_carried_tiles]);
        }
        shared.pipeline.epilogue_release(state);
      }
    }
  });
}

}  // namespace turnout::gpu::sm90::decode
