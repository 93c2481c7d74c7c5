// The epilogue of the portable GEMM: bias, activation and store.
//
// A wave's accumulators pass through shared memory 16 slots at a time, so that one short loop serves every
// gate layout, and a lane stores neighbouring channels. A lane takes one `Item` of a slot: two pairs of rows.
#pragma once

#include "gpu/moe/portable/storage.cuh"

namespace turnout::gpu::portable {

template <class Config>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const GemmParams& gemm, const WorkTile& work)
      : gemm_(gemm), tile_(work.tile) {
    const int item = wave_lane() % slot_items;
    const bool separated = gemm.epilogue == EpilogueKind::separated;
    pairs_[0] = separated ? item / 4 * 16 + item % 4 * 2 : 4 * item;
    pairs_[1] = pairs_[0] + (separated ? 8 : 2);
    const int wave_row = work.first_row + wave_index() * Config::wave_rows;
    first_row_ = wave_row + 4 * item;
    int rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows[i] = gemm.order.weight_row(min(wave_row + pairs_[i / 2] + i % 2, gemm.weight.rows - 1));
    // All the loads are issued before any is waited for.
    uint32_t bias_bits[4] = {};
    if (gemm.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < 4; ++i) bias_bits[i] = float_bits(gemm.bias, tile_.expert, rows[i]);
    }
    const Array2d& global = gemm.weight.global_scale;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      factors_[pair] = Config::Decoder::output_factor;
      if (global.data != nullptr) {
        const int half = 2 * rows[2 * pair] >= gemm.weight.rows ? 1 : 0;
        factors_[pair] *= static_cast<const float*>(global.data)[global.index(tile_.expert, half)];
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) biases_[i] = float_of(bias_bits[i], gemm.bias.dtype);
  }

  __device__ __forceinline__ void run(const typename Config::Accumulators& acc,
                                      typename Config::EpilogueBuffer& buffer) const {
#pragma unroll 1
    for (int first = 0; first < tile_.count; first += tile_side) {
#pragma unroll
      for (int tile = 0; tile < Config::slot_tiles; ++tile) {
        if (tile * tile_side == first) write(acc[tile], buffer);
      }
      sync_wave();
      const int slots = first_row_ < gemm_.weight.rows ? min(tile_side, tile_.count - first) : 0;
      const int64_t position = tile_.first + first;
      if (gemm_.epilogue == EpilogueKind::slot_output) {
        store_outputs(buffer, position, slots);
      } else if (gemm_.epilogue != EpilogueKind::ungated && gemm_.activation.is_swish() && !gemm_.fp32_out &&
                 gemm_.input_gates.data == nullptr) {
        store_swish(buffer, position, slots);
      } else {
#pragma unroll 1
        for (int slot = own_slot(0); slot < slots; slot += pass_slots)
          store_any(buffer[slot], position + slot);
      }
      sync_wave();
    }
  }

 private:
  static constexpr int slot_items = Config::wave_rows / 4;
  static constexpr int pass_slots = wave_size / slot_items;
  static constexpr int passes = ceil_div(Config::tile_slots, pass_slots);
  using EpilogueBuffer = typename Config::EpilogueBuffer;
  using Pairs = Pair<Config::Decoder::dtype>;

  static __device__ __forceinline__ void write(const matrix::Accumulator (&acc)[Config::row_tiles],
                                               typename Config::EpilogueBuffer& buffer) {
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      const int slot = matrix::own_column(element);
#pragma unroll
      for (int i = 0; i < Config::row_tiles * matrix::lane_rows; ++i) {
        const int tile = i / matrix::lane_rows;
        const int r = i % matrix::lane_rows;
        if (Config::tile_slots == tile_side || slot < Config::tile_slots)
          buffer[slot][tile * tile_side + matrix::own_row(r)] = acc[tile].values[r][element];
      }
    }
  }

  static __device__ int own_slot(int pass) { return pass * pass_slots + wave_lane() / slot_items; }

  /// With its biases: two gates and then their ups, or four rows.
  struct Item {
    float2 first;
    float2 second;
  };

  [[nodiscard]] __device__ __forceinline__ Item read(const float* acc, float gate) const {
    const float2 low = *reinterpret_cast<const float2*>(acc + pairs_[0]);
    const float2 high = *reinterpret_cast<const float2*>(acc + pairs_[1]);
    const auto biased = [&](int i, float sum) { return fmaf(sum * gate, factors_[i / 2], biases_[i]); };
    const float4 rows{biased(0, low.x), biased(1, low.y), biased(2, high.x), biased(3, high.y)};
    const bool interleaved = gemm_.epilogue == EpilogueKind::interleaved;
    return {{rows.x, interleaved ? rows.z : rows.y}, {interleaved ? rows.y : rows.z, rows.w}};
  }

  /// The two common cases are unrolled, so that a lane's items overlap.
  __device__ __forceinline__ void store_outputs(const EpilogueBuffer& buffer, int64_t position,
                                                int slots) const {
    uint16_t* out = static_cast<uint16_t*>(gemm_.out) + position * gemm_.out_columns + first_row_;
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const Item item = read(buffer[own_slot(pass) % Config::tile_slots], 1.0F);
      const uint2 codes{Pairs::pack(item.first.x, item.first.y), Pairs::pack(item.second.x, item.second.y)};
      if (own_slot(pass) < slots) *reinterpret_cast<uint2*>(out + own_slot(pass) * gemm_.out_columns) = codes;
    }
  }

  __device__ __forceinline__ void store_swish(const EpilogueBuffer& buffer, int64_t position,
                                              int slots) const {
    uint16_t* out = static_cast<uint16_t*>(gemm_.out) + position * gemm_.out_columns + first_row_ / 2;
    uint32_t codes[passes];
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const Item item = read(buffer[own_slot(pass) % Config::tile_slots], 1.0F);
      codes[pass] = Pairs::pack(gemm_.activation.gated_swish(item.first.x, item.second.x),
                                gemm_.activation.gated_swish(item.first.y, item.second.y));
    }
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (own_slot(pass) < slots)
        *reinterpret_cast<uint32_t*>(out + own_slot(pass) * gemm_.out_columns) = codes[pass];
    }
  }

  __device__ __forceinline__ void store_any(const float* acc, int64_t position) const {
    float gate = 1.0F;
    if (gemm_.input_gates.data != nullptr) {
      const int slot = gemm_.sorted.order[position];
      gate = float_of(gemm_.input_gates, slot / gemm_.top_k, slot % gemm_.top_k);
    }
    auto [first, second] = read(acc, gate);
    const int64_t row_start = position * gemm_.out_columns;
    const FastActivation& activation = gemm_.activation;
    const bool gated = gemm_.epilogue != EpilogueKind::ungated;
#pragma unroll 1
    for (int i = 0; i < (gated ? 1 : 2); ++i, first = second) {
      float2 values{activation.ungated(first.x), activation.ungated(first.y)};
      if (gated)
        values = {values.x * activation.up_factor(second.x), values.y * activation.up_factor(second.y)};
      const int64_t pair = (row_start + (gated ? first_row_ / 2 : first_row_)) / 2 + i;
      if (gemm_.fp32_out) {
        static_cast<float2*>(gemm_.out)[pair] = values;
      } else {
        static_cast<uint32_t*>(gemm_.out)[pair] = Pairs::pack(values.x, values.y);
      }
    }
  }

  const GemmParams& gemm_;
  SlotTile tile_;
  /// Where the item's pairs lie among the wave's rows.
  int pairs_[2];
  /// Four times the item's number in the whole GEMM.
  int first_row_;
  float factors_[2];
  float biases_[4];
};

}  // namespace turnout::gpu::portable
