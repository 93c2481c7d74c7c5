// The decode kernel's finishing warps: they take turns to add up a tile's shares, and write it.
#pragma once

#include "gpu/moe/sm90/decode/storage.cuh"
#include "gpu/runtime/keep_in_registers.cuh"

namespace turnout::gpu::sm90::decode {

/// Lane 4g + t takes row g of both halves, for slots 2t and 2t + 1, as it lay in the mma's sums.
template <class Decoder>
class TileFinisher {
  using Halves = Pair<Decoder::dtype>;

 public:
  __device__ __forceinline__ TileFinisher(const Arguments& arguments, const Gemm& product, const Job& job)
      : activation_(arguments.activation),
        product_(product),
        activates_(uniform(job.product) == 0),
        has_pairs_(uniform(job.count) > 1),
        slots_(job.count - first_slot()),
        out_(keep_in_registers(product.out.row(job.first + first_slot()))),
        biases_(product.biases.walk(job.expert, product.weight_row(0, lane_index() / 4),
                                    product.weight_row(1, 0), product.half_step)) {
    if constexpr (Decoder::has_global_scale) {
      global_scales_ = {product.weight.global_scale.at(job.expert, 0),
                        product.weight.global_scale.at(job.expert, 1)};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factors_[i] = Decoder::output_factor;
      if (!activates_ || arguments.input_gates.data == nullptr) continue;
      const int slot = arguments.sorted.order[job.first + min(first_slot() + i, job.count - 1)];
      factors_[i] *= float_of(arguments.input_gates, slot / arguments.top_k, slot % arguments.top_k);
    }
  }

  /// Comes first. `tile` is this warp's first.
  __device__ __forceinline__ void start(int tile, int end_tile) {
    last_tile_ = end_tile - 1;
    fetch_biases(tile);
  }

  /// Before the last round, the sums only go to `carried`.
  __device__ __forceinline__ void finish(const Stage<Decoder>& stage, int side, int tile, int round,
                                         float4* carried) {
    const int splits = product_.split.splits;
    const float4* shares = &stage.shares[side * splits][lane_index()];
    float4 sums = round > 0 ? carried[lane_index()] : float4{};
    const auto add = [&](int from, int to) TURNOUT_INLINE {
#pragma unroll
      for (int part = from; part < to; ++part) {
        if (part < splits) {
          const float4 share = shares[part * warp_size];
          sums = {sums.x + share.x, sums.y + share.y, sums.z + share.z, sums.w + share.w};
        }
      }
    };
    add(0, 2);
    if (splits > 2) add(2, warps);
    if (round + 1 < product_.split.rounds) {
      carried[lane_index()] = sums;
      return;
    }
    const float2 biases = take_biases(tile);
    const auto biased = [&](int i) TURNOUT_INLINE {
      return float2{fmaf(i == 0 ? sums.x : sums.z, factors_[i] * global_scales_.x, biases.x),
                    fmaf(i == 0 ? sums.y : sums.w, factors_[i] * global_scales_.y, biases.y)};
    };
    const float2 values[2] = {biased(0), biased(1)};
    const int index = tile * half_rows + lane_index() / 4;
    if (activates_) {
#pragma unroll 1
      for (int i = 0; i < (has_pairs_ ? 2 : 1); ++i)
        store_activated(out_ + i * product_.out.stride, i < slots_, index, i == 0 ? values[0] : values[1]);
      return;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i < slots_)
        fill_blank(reinterpret_cast<uint32_t*>(out_ + i * product_.out.stride) + index,
                   Halves::pack(values[i].x, values[i].y));
    }
  }

 private:
  static __device__ int first_slot() { return lane_index() % 4 * 2; }

  /// A trip to L2 outlasts a tile of short rows. So the lanes of a quad load for four of the warp's tiles.
  __device__ __forceinline__ void fetch_biases(int tile) {
    biases_.load(next_bias_bits_, min(tile + lane_index() % 4 * finisher_warps, last_tile_));
  }

  __device__ __forceinline__ float2 take_biases(int tile) {
    if (turn_ == 0) {
      quad_biases_ = {biases_.value(next_bias_bits_[0]), biases_.value(next_bias_bits_[1])};
      if (tile + 4 * finisher_warps <= last_tile_) fetch_biases(tile + 4 * finisher_warps);
    }
    const int lane = lane_index() / 4 * 4 + turn_;
    turn_ = (turn_ + 1) % 4;
    return {shuffle(quad_biases_.x, lane), shuffle(quad_biases_.y, lane)};
  }

  /// The whole warp calls this, with lanes whose slot is not `real` too.
  __device__ __forceinline__ void store_activated(uint16_t* out, bool real, int index, float2 values) const {
    const float first = activation_.ungated(values.x);
    const float second =
        product_.gated ? first * activation_.clamped(values.y) : activation_.ungated(values.y);
    const auto fill = [&](int word, uint32_t bits) TURNOUT_INLINE {
      if (real) fill_blank(reinterpret_cast<uint32_t*>(out) + word, bits);
    };
    if (Decoder::fp8_inputs) {
      if (product_.gated) {
        fill(index, bits_of(second));
      } else {
        fill(2 * index, bits_of(first));
        fill(2 * index + 1, bits_of(second));
      }
    } else if (product_.gated) {
      const float next_channel = shuffle_xor(second, 4);
      if ((index & 1) == 0) fill(index >> 1, Halves::pack(second, next_channel));
    } else {
      fill(index, Halves::pack(first, second));
    }
  }

  const FastActivation& activation_;
  const Gemm& product_;
  bool activates_;
  /// Some lane has two slots.
  bool has_pairs_;
  /// From this lane's first on.
  int slots_;
  uint16_t* out_;
  Biases::Walk biases_;
  uint32_t next_bias_bits_[2] = {};
  float2 quad_biases_{};
  unsigned turn_ = 0;
  int last_tile_ = 0;
  float factors_[2];
  float2 global_scales_{1.0F, 1.0F};
};

template <class Decoder>
__device__ __forceinline__ void finish_tiles(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                             int warp) {
  PipelineState<stages> at;
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Gemm& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    TileFinisher<Decoder> finisher(arguments, product, job);
    const int first_tile = uniform(job.first_group) * split.side_by_side;
    const int end_tile = first_tile + uniform(job.groups) * split.side_by_side;
    finisher.start(first_tile + warp, end_tile);
    product.biases.prefetch(job.expert, product.weight_row(first_tile, warp % 2 * half_rows),
                            (end_tile - first_tile) * half_rows * product.row_step);
#pragma unroll 1
    for (int round = 0; round < split.rounds; ++round) {
      int tile = first_tile + warp;
#pragma unroll 1
      for (int group_tile = first_tile; group_tile < end_tile;
           group_tile += split.side_by_side, at.advance()) {
        shared.multiplied[at.index].wait(at.phase);
#pragma unroll 1
        while (tile < group_tile + split.side_by_side) {
          finisher.finish(shared.ring[at.index], tile - group_tile, tile, round,
                          shared.carried[(tile - first_tile) % carried_tiles<Decoder>]);
          tile += finisher_warps;
        }
        shared.finished[at.index].arrive();
      }
    }
  });
}

}  // namespace turnout::gpu::sm90::decode
