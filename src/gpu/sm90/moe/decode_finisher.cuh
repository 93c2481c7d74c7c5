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
    if (product_.bias.data == nullptr) return {};
    const int row = product_.weight_row(tile, lane_index() / 4);
    return {float_bits(product_.bias, expert_, row),
            float_bits(product_.bias, expert_, row + product_.half_step)};
  }

  __device__ __forceinline__ void finish(const Stage<Decoder>& stage, int side, int tile,
                                         uint2 bias_bits) const {
    const int row = lane_index() / 4;
    const int splits = product_.split.splits;
#pragma unroll 1
    for (int i = 0; lane_index() % 4 + 4 * i < count_; ++i) {
      const float2* shares = &stage.shares[side * splits][row][lane_index() % 4 + 4 * i];
      float first = 0;
      float second = 0;
#pragma unroll
      for (int part = 0; part < warps; ++part) {
        if (part % 4 == 0 && part >= splits) break;
        const float2 share = part < splits ? shares[part * half_rows * tile_shape.width] : float2{};
        first += share.x;
        second += share.y;
      }
      const float factor = i == 0 ? factors_[0] : factors_[1];
      store(out_ + 4 * i * product_.out.stride, tile * half_rows + row,
            fmaf(first, factor * global_scales_.x, float_of(bias_bits.x, product_.bias.dtype)),
            fmaf(second, factor * global_scales_.y, float_of(bias_bits.y, product_.bias.dtype)));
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
        reinterpret_cast<float*>(out)[index] = second;
      } else {
        reinterpret_cast<float2*>(out)[index] = {first, second};
      }
    } else if (product_.gated) {
      out[index] = static_cast<uint16_t>(Halves::pack(second, 0.0F));
    } else {
      reinterpret_cast<uint32_t*>(out)[index] = Halves::pack(first, second);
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
    int tile = first_tile + warp;
    uint2 bias_bits = tile < end_tile ? finisher.bias_bits(tile) : uint2{};
#pragma unroll 1
    for (int group_tile = first_tile; group_tile < end_tile; group_tile += split.side_by_side) {
#pragma unroll 1
      for (int round = 1; round <= split.rounds; ++round, at.advance()) {
        shared.multiplied[at.index].wait(at.parity);
#pragma unroll 1
        while (round == split.rounds && tile < group_tile + split.side_by_side) {
          const int next_tile = tile + finisher_warps;
          const uint2 next_bits = next_tile < end_tile ? finisher.bias_bits(next_tile) : uint2{};
          finisher.finish(shared.ring[at.index], tile - group_tile, tile, bias_bits);
          tile = next_tile;
          bias_bits = next_bits;
        }
        __syncwarp();
        if (lane_index() == 0) shared.finished[at.index].arrive();
      }
    }
    if (job.product == 0 && lane_index() == 0)
      add_release(&arguments.sorted.tiles()[job.slot_tile].progress, job.groups);
  });
}

}  // namespace turnout::gpu::sm90::decode
