// A consumer's inputs: one slice's columns of each slot, in registers. Quad g holds slot g.
#pragma once

#include "gpu/dequant/widened_fp8.cuh"
#include "gpu/moe/sm90/decode/storage.cuh"

namespace turnout::gpu::sm90::decode {

/// As the mma's B operands, in the order that the decoder gives the weights.
template <class Decoder>
struct Inputs {
  /// e4m3 fills only the first two words.
  uint4 blocks[Config<Decoder>::slice_blocks];
  /// FP8 inputs only: each K tile's scales of the two slots that this lane's accumulators belong to.
  float2 scales[ceil_div(Config<Decoder>::slice_blocks, k_tile_blocks)];
};

/// The row of a lane's slot, and where the warp's slice starts in the first K iteration.
struct InputRow {
  int64_t row;
  int first_column;
  /// Of the whole row; 0 for a lane with no slot.
  int columns;
  /// The warp's part of `SharedStorage::widened`.
  uint4* widened;
};

/// A lane's eight columns of a block are two runs of four, the second this far after the first.
template <class Decoder>
inline constexpr int run_gap = Decoder::bits == 8 ? 16 : 4;

/// A lane's `Inputs::blocks[block]` starts `lane_column() + block_column(block)` into the slice.
template <class Decoder>
constexpr __device__ int block_column(int block) {
  if (LanesOwnBlocks<Decoder>) return block / k_tile_blocks * k_tile_columns + block % k_tile_blocks * 8;
  return block * (Decoder::bits == 16 ? 8 : block_columns);
}
template <class Decoder>
__device__ inline int lane_column() {
  if (LanesOwnBlocks<Decoder>) return lane_index() % 4 * block_columns;
  return lane_index() % 4 * (Decoder::bits == 16 ? 16 : 32 / Decoder::bits);
}

__device__ inline uint32_t max_word(uint4 words, uint32_t initial = 0) {
  return __vimax3_u32(__vimax3_u32(initial, words.x, words.y), words.z, words.w);
}

/// Reloads, by `load(index)`, each vector that holds the sentinel, until none in the warp does.
template <int Count, class Load>
__device__ __forceinline__ void poll(uint4 (&words)[Count], Load load) {
  for (;;) {
    uint32_t largest = 0;
#pragma unroll
    for (const uint4& each : words) largest = max_word(each, largest);
    if (!any_in_wave(largest == sentinel)) return;
    __nanosleep(200);
    bool missing[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) missing[i] = max_word(words[i]) == sentinel;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (missing[i]) words[i] = load(i);
    }
  }
}

/// `fetch` starts the loads of a slice, and `take` finishes them. In down, it polls until they are written.
template <class Decoder>
class NativeInputReader {
  static constexpr int blocks = Config<Decoder>::slice_blocks;

 public:
  __device__ NativeInputReader(const Params& /*params*/, const Gemm& gemm, const WorkTile& work,
                               const InputRow& input)
      : down_(is_down<Decoder>(uniform(work.gemm))) {
    const int own = input.first_column + lane_column<Decoder>();
    row_ = gemm.in.row(input.row) + own;
    columns_ = input.columns - own;
  }

  __device__ __forceinline__ void fetch(int column) {
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      const int at = column + block_column<Decoder>(block);
      fetched_[block] = at < columns_ ? load_runs(row_ + at) : uint4{};
    }
  }

  [[nodiscard]] __device__ __forceinline__ Inputs<Decoder> take(int column) {
    if (down_)
      poll(fetched_,
           [&](int block) TURNOUT_INLINE { return load_runs(row_ + column + block_column<Decoder>(block)); });
    Inputs<Decoder> inputs;
#pragma unroll
    for (int block = 0; block < blocks; ++block)
      inputs.blocks[block] = Decoder::bits == 4 ? in_nibble_order(fetched_[block]) : fetched_[block];
    return inputs;
  }

 private:
  static __device__ __forceinline__ uint4 load_runs(const uint16_t* from) {
    if (run_gap<Decoder> == 4) return load_relaxed<uint4>(from);
    const auto first = load_relaxed<uint2>(from);
    const auto second = load_relaxed<uint2>(from + run_gap<Decoder>);
    return {first.x, first.y, second.x, second.y};
  }

  bool down_;
  /// This lane's first column, and the columns left from there.
  const uint16_t* row_;
  int columns_;
  uint4 fetched_[blocks];
};

/// gate_up's inputs come quantised. Each scale of the intermediate depends on the work of several thread
/// blocks, so it comes as fp32, and is quantised here.
template <class Decoder>
class Fp8InputReader {
  static constexpr int blocks = Config<Decoder>::slice_blocks;
  static constexpr int k_tiles = blocks / k_tile_blocks;

 public:
  __device__ Fp8InputReader(const Params& params, const Gemm& gemm, const WorkTile& work,
                            const InputRow& input)
      : down_(uniform(work.gemm) == down_gemm), columns_(input.columns - input.first_column) {
    const uint16_t* row = gemm.in.row(input.row);
    const int t = lane_index() % 4;
    if (down_) {
      row_ = reinterpret_cast<const float*>(row) + input.first_column + t * 32 / Decoder::bits;
      const Array2d& scale = params.intermediate_scale;
      scales_ = scale.data != nullptr ? static_cast<const float*>(scale.data) + scale.index(work.expert, 0)
                                      : nullptr;
    } else {
      row_ = reinterpret_cast<const uint32_t*>(row) + input.first_column / 4 + t;
      scales_ = params.input_scales + input.row * ceil_div(gemm.weight.columns, k_tile_columns) +
                input.first_column / k_tile_columns;
    }
  }

  __device__ __forceinline__ void fetch(int column) {
#pragma unroll
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      if (down_) {
        poll_and_quantize(k_tile, column + k_tile * k_tile_columns);
      } else {
        load_quantized(k_tile, column + k_tile * k_tile_columns);
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ Inputs<Decoder> take(int /*column*/) const {
    Inputs<Decoder> inputs;
#pragma unroll
    for (int block = 0; block < blocks; ++block)
      inputs.blocks[block] = {codes_[block].x, codes_[block].y, 0, 0};
    const int first_lane = lane_index() % 4 * 8;
#pragma unroll
    for (int i = 0; i < k_tiles; ++i)
      inputs.scales[i] = {shuffle(own_scales_[i], first_lane), shuffle(own_scales_[i], first_lane + 4)};
    return inputs;
  }

 private:
  __device__ __forceinline__ void load_quantized(int k_tile, unsigned column) {
    const int left = columns_ - static_cast<int>(column);
    const uint32_t* words = static_cast<const uint32_t*>(row_) + column / 4;
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block) {
      codes_[k_tile * k_tile_blocks + block] =
          block * block_columns < left ? uint2{words[8 * block], words[8 * block + 4]} : uint2{};
    }
    own_scales_[k_tile] = left > 0 ? scales_[column / k_tile_columns] : 0.0F;
  }

  __device__ __forceinline__ void poll_and_quantize(int k_tile, int column) {
    uint4 words[2 * k_tile_blocks];
    const auto load = [&](int i) TURNOUT_INLINE {
      return load_relaxed<uint4>(static_cast<const float*>(row_) + column + i / 2 * block_columns +
                                 i % 2 * run_gap<Decoder>);
    };
#pragma unroll
    for (int i = 0; i < 2 * k_tile_blocks; ++i)
      words[i] = column + i / 2 * block_columns < columns_ ? load(i) : uint4{};
    poll(words, load);
    float4 runs[2 * k_tile_blocks];
    float amax = 0;
#pragma unroll
    for (int i = 0; i < 2 * k_tile_blocks; ++i) {
      runs[i] = __builtin_bit_cast(float4, words[i]);
      amax = fmaxf(
          amax, fmaxf(fmaxf(fabsf(runs[i].x), fabsf(runs[i].y)), fmaxf(fabsf(runs[i].z), fabsf(runs[i].w))));
    }
    amax = max_over_lanes<1, 4>(amax);
    own_scales_[k_tile] = scales_ != nullptr && is_usable_scale(*scales_) ? *scales_ : fp8_input_scale(amax);
    const Fp8Quantizer quantizer(own_scales_[k_tile]);
    const auto word = [&](const float4& run) { return quantizer.four(run.x, run.y, run.z, run.w); };
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block)
      codes_[k_tile * k_tile_blocks + block] = {word(runs[2 * block]), word(runs[2 * block + 1])};
  }

  bool down_;
  /// From the warp's first column on.
  int columns_;
  const void* row_;
  /// gate_up's scales, or down's static one, or null.
  const float* scales_;
  uint2 codes_[blocks];
  float own_scales_[k_tiles];
};

/// The same as `WidenedFp8`. Few quads have a slot, so the whole warp quantises each slot of the
/// intermediate: a lane takes eight columns.
template <class Decoder>
class WidenedInputReader {
  static constexpr int blocks = Config<Decoder>::slice_blocks;
  static constexpr int k_tiles = blocks / k_tile_blocks;
  static constexpr int k_tile_lanes = warp_size / k_tiles;
  static constexpr int slots_in_flight = 2;

 public:
  __device__ WidenedInputReader(const Params& params, const Gemm& gemm, const WorkTile& work,
                                const InputRow& input)
      : params_(params), gemm_(gemm), work_(work), input_(input) {}

  __device__ void fetch(int /*column*/) {}

  [[nodiscard]] __device__ __forceinline__ Inputs<Decoder> take(int column) const {
    Inputs<Decoder> inputs = {};
    if (uniform(work_.gemm) == down_gemm) {
      poll_and_quantize(input_.first_column + column, inputs);
    } else {
      load_quantized(input_.first_column + column, inputs);
    }
    return inputs;
  }

 private:
  __device__ __forceinline__ void load_quantized(unsigned column, Inputs<Decoder>& inputs) const {
    const int left = input_.columns - static_cast<int>(column);
    const uint16_t* row = gemm_.in.row(input_.row) + column + lane_column<Decoder>();
    const float* scales = params_.input_scales + input_.row * ceil_div(gemm_.weight.columns, k_tile_columns) +
                          column / k_tile_columns;
    float own_scales[k_tiles];
#pragma unroll
    for (int i = 0; i < k_tiles; ++i) own_scales[i] = i * k_tile_columns < left ? scales[i] : 0.0F;
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      if (block / k_tile_blocks * k_tile_columns + lane_column<Decoder>() < left)
        inputs.blocks[block] = *reinterpret_cast<const uint4*>(row + block_column<Decoder>(block));
    }
    const int first_lane = lane_index() % 4 * 8;
#pragma unroll
    for (int i = 0; i < k_tiles; ++i)
      inputs.scales[i] = {shuffle(own_scales[i], first_lane), shuffle(own_scales[i], first_lane + 4)};
  }

  __device__ __forceinline__ void poll_and_quantize(int column, Inputs<Decoder>& inputs) const {
    const int count = uniform(work_.count);
    const int own_column = column + 8 * lane_index();
    const float static_scale = static_scale_of(params_.intermediate_scale, work_.expert);
#pragma unroll 1
    for (int first = 0; first < count; first += slots_in_flight) {
      uint4 words[2 * slots_in_flight];
      const auto load = [&](int i) TURNOUT_INLINE {
        const auto* row = reinterpret_cast<const float*>(gemm_.in.row(work_.first + first + i / 2));
        return load_relaxed<uint4>(row + own_column + i % 2 * 4);
      };
#pragma unroll
      for (int i = 0; i < 2 * slots_in_flight; ++i)
        words[i] = own_column < gemm_.weight.columns && first + i / 2 < count ? load(i) : uint4{};
      poll(words, load);
#pragma unroll 1
      for (int slot = first; slot < min(first + slots_in_flight, count); ++slot) {
        quantize(slot, __builtin_bit_cast(float4, words[0]), __builtin_bit_cast(float4, words[1]),
                 static_scale, inputs);
#pragma unroll
        for (int i = 2; i < 2 * slots_in_flight; ++i) words[i - 2] = words[i];
      }
    }
  }

  __device__ __forceinline__ void quantize(int slot, float4 low, float4 high, float static_scale,
                                           Inputs<Decoder>& inputs) const {
    const auto amax_of = [](float4 run) {
      return fmaxf(fmaxf(fabsf(run.x), fabsf(run.y)), fmaxf(fabsf(run.z), fabsf(run.w)));
    };
    const float amax = max_over_lanes<1, k_tile_lanes>(fmaxf(amax_of(low), amax_of(high)));
    const float scale = is_usable_scale(static_scale) ? static_scale : fp8_input_scale(amax);
    const Fp8Quantizer quantizer(scale);
    input_.widened[lane_index()] = WidenedFp8::values(
        {quantizer.four(low.x, low.y, low.z, low.w), quantizer.four(high.x, high.y, high.z, high.w)}, scale);
    sync_wave();
    if (lane_index() / 4 == slot) {
#pragma unroll
      for (int block = 0; block < blocks; ++block)
        inputs.blocks[block] = input_.widened[lane_column<Decoder>() / 8 + block_column<Decoder>(block) / 8];
    }
    sync_wave();
#pragma unroll
    for (int i = 0; i < k_tiles; ++i) {
      const float rest = shuffle(WidenedFp8::scale(scale), i * k_tile_lanes);
      if (slot == lane_index() % 4 * 2) inputs.scales[i].x = rest;
      if (slot == lane_index() % 4 * 2 + 1) inputs.scales[i].y = rest;
    }
  }

  const Params& params_;
  const Gemm& gemm_;
  const WorkTile& work_;
  InputRow input_;
};

template <class Decoder>
using InputReader = std::conditional_t<
    widens_inputs<Decoder>, WidenedInputReader<Decoder>,
    std::conditional_t<Decoder::fp8_inputs, Fp8InputReader<Decoder>, NativeInputReader<Decoder>>>;

}  // namespace turnout::gpu::sm90::decode
