// The decode kernel's finishing warps: they take turns to add up a tile's shares, and write it.
#pragma once

#include "gpu/sm90/moe/decode_storage.cuh"

namespace turnout::gpu::sm90::decode {

/// Lane 4g + t takes row g of both halves, for slots t and t + 4.
template <class Decoder>
class TileFinisher {
  using Halves = Pair<Decoder::dtype>;

 public:
  __device__ __forceinline__ TileFinisher(const Arguments& arguments, const Product& product, const Job& job)
      : activation_(arguments.activation),
        product_(product),
        activates_(uniform(job.product) == 0),
        count_(job.count),
        expert_(job.expert),
        out_(product.out.row(job.first + lane_index() % 4)) {
    if constexpr (Decoder::has_global_scale) {
      global_scales_ = {product.weight.global_scale.at(expert_, 0),
                        product.weight.global_scale.at(expert_, 1)};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factors_[i] = Decoder::output_factor;
      if (!activates_ || arguments.input_gates.data == nullptr) continue;
      const int slot = arguments.sorted.order[job.first + min(lane_index() % 4 + 4 * i, count_ - 1)];
      factors_[i] *= float_of(arguments.input_gates, slot / arguments.top_k, slot % arguments.top_k);
    }
  }

  /// Issued well before `finish` needs them.
  [[nodiscard]] __device__ __forceinline__ uint2 bias_bits(int tile) const {
    uint32_t bits[2] = {};
    product_.biases.load(bits, expert_, [&](int half) TURNOUT_INLINE {
      return product_.weight_row(tile, lane_index() / 4) + half * product_.half_step;
    });
    return {bits[0], bits[1]};
  }

  /// Before the last round, the sums only go to `carried`.
  __device__ __forceinline__ void finish(const Stage<Decoder>& stage, int side, int tile, int round,
                                         float2* carried, uint2 bias_bits) const {
    const int row = lane_index() / 4;
    const int splits = product_.split.splits;
#pragma unroll 1
    for (int i = 0; lane_index() % 4 + 4 * i < count_; ++i) {
      const float2* shares = &stage.shares[side * splits][row][lane_index() % 4 + 4 * i];
      float2& earlier = carried[row * tile_shape.width + lane_index() % 4 + 4 * i];
      float first = round > 0 ? earlier.x : 0.0F;
      float second = round > 0 ? earlier.y : 0.0F;
      const auto add = [&](int from, int to) TURNOUT_INLINE {
#pragma unroll
        for (int part = from; part < to; ++part) {
          const float2 share = part < splits ? shares[part * half_rows * tile_shape.width] : float2{};
          first += share.x;
          second += share.y;
        }
      };
      add(0, 2);
      if (splits > 2) add(2, warps);
      if (round + 1 < product_.split.rounds) {
        earlier = {first, second};
        continue;
      }
      const float factor = i == 0 ? factors_[0] : factors_[1];
      store(out_ + 4 * i * product_.out.stride, tile * half_rows + row,
            fmaf(first, factor * global_scales_.x, product_.biases.value(bias_bits.x)),
            fmaf(second, factor * global_scales_.y, product_.biases.value(bias_bits.y)));
    }
  }

 private:
  __device__ __forceinline__ void store(uint16_t* out, int index, float first, float second) const {
    if (activates_) {
      first = activation_.ungated(first);
      second = product_.gated ? first * activation_.clamped(second) : activation_.ungated(second);
    }
    if (Decoder::fp8_inputs && activates_) {
      if (product_.gated) {
        store_live(reinterpret_cast<uint32_t*>(out) + index, bits_of(second));
      } else {
        store_live(reinterpret_cast<uint32_t*>(out) + 2 * index, bits_of(first));
        store_live(reinterpret_cast<uint32_t*>(out) + 2 * index + 1, bits_of(second));
      }
    } else if (product_.gated) {
      store_live(out + index, static_cast<uint16_t>(Halves::pack(second, 0.0F)));
    } else {
      store_live(reinterpret_cast<uint32_t*>(out) + index, Halves::pack(first, second));
    }
  }

  const FastActivation& activation_;
  const Product& product_;
  bool activates_;
  int count_;
  int expert_;
  uint16_t* out_;
  float factors_[2];
  float2 global_scales_{1.0F, 1.0F};
};

template <class Decoder>
__device__ __forceinline__ void finish_tiles(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                             int warp) {
  RingCursor<stages> at;
  shared.jobs.for_each([&](const Job& job) TURNOUT_INLINE {
    const Product& product = arguments.products[uniform(job.product)];
    const Split split = product.split;
    const TileFinisher<Decoder> finisher(arguments, product, job);
    const int first_tile = uniform(job.first_group) * split.side_by_side;
    const int end_tile = first_tile + uniform(job.groups) * split.side_by_side;
    product.biases.prefetch(job.expert, product.weight_row(first_tile, warp % 2 * half_rows),
                            (end_tile - first_tile) * half_rows * product.row_step);
#pragma unroll 1
    for (int round = 0; round < split.rounds; ++round) {
      int tile = first_tile + warp;
      uint2 bias_bits = tile < end_tile ? finisher.bias_bits(tile) : uint2{};
#pragma unroll 1
      for (int group_tile = first_tile; group_tile < end_tile;
           group_tile += split.side_by_side, at.advance()) {
        shared.multiplied[at.index].wait(at.parity);
#pragma unroll 1
        while (tile < group_tile + split.side_by_side) {
          finisher.finish(shared.ring[at.index], tile - group_tile, tile, round,
                          shared.carried[(tile - first_tile) % max_carried_tiles][0], bias_bits);
          tile += finisher_warps;
          if (tile < end_tile) bias_bits = finisher.bias_bits(tile);
        }
        __syncwarp();
        if (lane_index() == 0) shared.finished[at.index].arrive();
      }
    }
  });
}

}  // namespace turnout::gpu::sm90::decode
