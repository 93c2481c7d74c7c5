// The end of a portable product: bias, activation and store.
//
// A wave's sums pass through shared memory 16 slots at a time, so that one short loop serves every layout,
// and a lane stores neighbouring channels. A lane's item is two pairs of rows: two gates and their ups, if
// separated.
#pragma once

#include "gpu/portable/moe_job.cuh"

namespace turnout::gpu::portable {

template <class Config>
class Finisher {
 public:
  __device__ __forceinline__ Finisher(const ProductCall& call, const Job& job)
      : call_(call), tile_(job.tile) {
    const int item = wave_lane() % slot_items;
    const bool separated = call.ending == Ending::separated;
    pairs_[0] = separated ? item / 4 * 16 + item % 4 * 2 : 4 * item;
    pairs_[1] = pairs_[0] + (separated ? 8 : 2);
    const int wave_row = job.first_row + wave_index() * Config::wave_rows;
    first_row_ = wave_row + 4 * item;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = call.order.weight_row(min(wave_row + pairs_[i / 2] + i % 2, call.weight.rows - 1));
      factors_[i] = Config::Format::output_factor;
      if (call.weight.global_scale.data != nullptr)
        factors_[i] *= float_of(call.weight.global_scale, tile_.expert, 2 * row >= call.weight.rows ? 1 : 0);
      biases_[i] = call.bias.data != nullptr ? float_of(call.bias, tile_.expert, row) : 0.0F;
    }
  }

  __device__ __forceinline__ void finish(const typename Config::Sums& sums,
                                         typename Config::Spill& spill) const {
#pragma unroll 1
    for (int first = 0; first < tile_.count; first += tile_side) {
#pragma unroll
      for (int tile = 0; tile < Config::slot_tiles; ++tile) {
        if (tile * tile_side == first) write(sums[tile], spill);
      }
      sync_wave();
      const int slots = first_row_ < call_.weight.rows ? min(tile_side, tile_.count - first) : 0;
#pragma unroll 1
      for (int slot = wave_lane() / slot_items; slot < slots; slot += wave_size / slot_items)
        finish_item(spill[slot], tile_.first + first + slot);
      sync_wave();
    }
  }

 private:
  static constexpr int slot_items = Config::wave_rows / 4;
  using Pairs = Pair<Config::Format::dtype>;

  static __device__ __forceinline__ void write(const matrix::Sums (&sums)[Config::row_tiles],
                                               typename Config::Spill& spill) {
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      const int slot = matrix::own_column(element);
#pragma unroll
      for (int i = 0; i < Config::row_tiles * matrix::lane_rows; ++i) {
        const int tile = i / matrix::lane_rows;
        const int r = i % matrix::lane_rows;
        if (Config::tile_slots == tile_side || slot < Config::tile_slots)
          spill[slot][tile * tile_side + matrix::own_row(r)] = sums[tile].values[r][element];
      }
    }
  }

  __device__ __forceinline__ void finish_item(const float* sums, int64_t position) const {
    const float2 low = *reinterpret_cast<const float2*>(sums + pairs_[0]);
    const float2 high = *reinterpret_cast<const float2*>(sums + pairs_[1]);
    float gate = 1.0F;
    if (call_.input_gates.data != nullptr) {
      const int slot = call_.sorted.order[position];
      gate = float_of(call_.input_gates, slot / call_.top_k, slot % call_.top_k);
    }
    const auto biased = [&](int i, float sum) { return fmaf(sum * gate, factors_[i], biases_[i]); };
    float2 first{biased(0, low.x), biased(1, low.y)};
    float2 second{biased(2, high.x), biased(3, high.y)};
    const int64_t row_start = position * call_.out_columns;
    if (call_.ending == Ending::slot_output) {
      *reinterpret_cast<uint2*>(static_cast<uint16_t*>(call_.out) + row_start + first_row_) = {
          Pairs::pack(first.x, first.y), Pairs::pack(second.x, second.y)};
      return;
    }
    if (call_.ending == Ending::interleaved) {
      const float up = first.y;
      first.y = second.x;
      second.x = up;
    }
    const FastActivation& activation = call_.activation;
    const bool gated = call_.ending != Ending::ungated;
#pragma unroll 1
    for (int i = 0; i < (gated ? 1 : 2); ++i, first = second) {
      float2 values{activation.ungated(first.x), activation.ungated(first.y)};
      if (gated) values = {values.x * activation.clamped(second.x), values.y * activation.clamped(second.y)};
      const int64_t pair = (row_start + (gated ? first_row_ / 2 : first_row_)) / 2 + i;
      if (call_.fp32_out) {
        static_cast<float2*>(call_.out)[pair] = values;
      } else {
        static_cast<uint32_t*>(call_.out)[pair] = Pairs::pack(values.x, values.y);
      }
    }
  }

  const ProductCall& call_;
  SlotTile tile_;
  /// Where the item's pairs lie among the wave's rows.
  int pairs_[2];
  /// Four times the item's number in the whole product.
  int first_row_;
  float factors_[4];
  float biases_[4];
};

}  // namespace turnout::gpu::portable
