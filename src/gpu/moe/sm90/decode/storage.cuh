// What the decode kernel's warp roles share: its configuration, its parameters and its shared memory.
#pragma once

#include "gpu/moe/combine/combine.cuh"
#include "gpu/moe/sm90/decode/int4_groups.cuh"
#include "gpu/moe/sm90/decode/plan.h"
#include "gpu/moe/sm90/gemm.cuh"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::decode {

/// The sort's launch leaves this, a NaN in every type, in each word that warps will poll. The data is then
/// its own ready flag, which saves a fence and a counter: 3 us under load.
inline constexpr uint32_t sentinel = 0xFFFFFFFFU;

/// Stores a whole word, as the polls load, since PTX orders only accesses of one size. A NaN that equals the
/// sentinel becomes the NaN below it.
__device__ inline void store_polled(uint32_t* to, uint32_t word) {
  store_relaxed(to, min(word, sentinel - 1));
}

inline constexpr int stages = 6;
inline constexpr int epilogue_warps = 4;
inline constexpr int half_rows = tile_rows / 2;
inline constexpr int slice_vectors = slice_bytes / 16;

/// Added to `gate_up_gemm` or `down_gemm`, it gives a shared expert's.
inline constexpr int shared_gemms = 2;

template <class Decoder>
inline constexpr bool takes_shared_expert = Decoder::format == Format::dense&& Decoder::dtype == DType::bf16;

template <class Decoder>
__device__ inline bool is_down(int gemm) {
  return (takes_shared_expert<Decoder> ? gemm % shared_gemms : gemm) == down_gemm;
}

/// MXFP4 as bf16, where `lanes_own_blocks`.
struct Mxfp4ByBlocks : FormatDecoder<Format::mxfp4, DType::bf16> {};

template <class Decoder>
concept LanesOwnBlocks = std::is_base_of_v<Mxfp4ByBlocks, Decoder>;

/// MXFP4 under FP8 inputs, which are `WidenedFp8`. `Type` is the output's.
template <DType Type>
struct Mxfp4Widened : Mxfp4ByBlocks {
  static constexpr DType dtype = Type;
  static constexpr bool fp8_inputs = true;
};

template <class Decoder>
inline constexpr bool widens_inputs = Decoder::fp8_inputs&& Decoder::operand_type != DType::e4m3;

template <class Decoder>
struct Config {
  static constexpr bool has_scales = Decoder::scaling != Scaling::none;
  /// The warps are consumers, epilogue, a producer of scales if there are any, one of weights, scheduler.
  static constexpr int first_producer = consumer_warps + epilogue_warps;
  static constexpr int weight_warp = first_producer + (has_scales ? 1 : 0);
  static constexpr int scheduler_warp = weight_warp + 1;
  static constexpr int warps = scheduler_warp + 1;

  static constexpr int slice_columns = slice_bytes * 8 / Decoder::bits;
  static constexpr int slice_blocks = slice_columns / block_columns;
  /// One row's staged scales for a slice. Two aligned vectors of this size are copied around them.
  static constexpr int scale_bytes = Decoder::staged_scale_bytes * slice_columns / k_tile_columns;
  /// A work tile takes all its row tiles through one K iteration before the next, so that it loads each input
  /// once. Their accumulators wait in shared memory, where NVFP4's scales leave room for fewer.
  static constexpr int max_carried_tiles = Decoder::staged_scale_bytes > k_tile_blocks ? 8 : 32;
};

struct Gemm {
  /// Dimensions: bytes of a row, rows of a half, halves, experts. A box is one slice of each tile in a stage,
  /// or all their slices where `LanesOwnBlocks`.
  CUtensorMap map;
  WeightData weight;
  BlockScales block_scales;
  Biases biases;
  /// gate_up reads rows by token; down reads them by position. Both write by position.
  /// Under FP8 inputs gate_up's are quantised and down's fp32, but strides still count 16 bits.
  TokenRows in;
  TokenRows out;
  /// If so, a tile's halves are gate rows and their up rows. If not, they are even and odd rows.
  bool gated;
  /// Row r of half h is the weight's row r * row_step + h * half_step.
  int row_step;
  int half_step;
  SplitK split_k;
  FastDivmod group_tiles;
  /// In one expert.
  FastDivmod row_groups;
  int l2_reuse_groups;
  /// The bytes of a row in a box.
  int pitch;
  /// 0 if the scales come by `cp.async`.
  int scale_run_bytes;
  /// Each slice's tile in its group, and its split.
  uint2 slice_places[consumer_warps] = {};

  /// The weight's row behind row `index` (0 to 15) of a tile.
  [[nodiscard]] __device__ int weight_row(int tile, int index) const {
    return (tile * half_rows + index % half_rows) * row_step + index / half_rows * half_step;
  }

  [[nodiscard]] __device__ uint32_t tile_scale_bytes() const {
    return weight_row(1, 0) * static_cast<uint32_t>(weight.scales.row_stride);
  }

  /// Where row `index`'s scales start in their first aligned vector. It is the same for every tile, slice and
  /// expert, since those are whole vectors apart.
  template <class Decoder>
  [[nodiscard]] __device__ uint32_t scale_offset(int index) const {
    return weight_row(0, index) * static_cast<uint32_t>(weight.scales.row_stride) %
           Config<Decoder>::scale_bytes;
  }
};

struct Params {
  /// Without a shared expert, the last two are not read.
  Gemm gemms[2 + shared_gemms];
  SortedSlots sorted;
  FastActivation activation;
  /// Present under `gate_input`.
  Array2d input_gates;
  /// Under FP8 inputs: the scales of gate_up's, and the static scale of down's or none.
  const float* input_scales;
  Array2d intermediate_scale;
  int top_k;
  int slots;
  FastDivmod slots_per_row;
  int max_slot_tiles;
  /// For each range: the sentinel, until some block has taken it.
  uint32_t* range_owners;
  FastDivmod blocks;
  Combine combine;
  /// A task is 256 channels of a token, for one warp. There are none if the combine has its own launch.
  FastDivmod tasks_per_token;
  int combine_tasks;
  int stages_in_flight;
  /// The first so many ranges have a part of a shared expert's gate_up. 0 if there is none.
  int shared_ranges = 0;

  [[nodiscard]] __device__ bool single_token() const { return slots == top_k; }

  template <class Decoder>
  [[nodiscard]] __device__ bool has_shared_expert() const {
    return takes_shared_expert<Decoder> && shared_ranges > 0;
  }

  /// Among `total` row groups. The last range is short, since its block waits for the sort to leave an SM.
  [[nodiscard]] __device__ int range_start(int range, int total) const {
    const int even = blocks.divide(total);
    const int longer = total - even * blocks.value();
    return range * even + blocks.divide(range * longer + blocks.value() - 1);
  }
};

/// A warp's set of ranges, of which there are as many as blocks. Lane l has a bit for l, l + 32, and so on.
struct RangeSet {
  uint32_t bits = 0;

  __device__ void add(int range) {
    if (lane_index() == range % warp_size) bits |= 1U << range / warp_size;
  }

  /// Removes and returns the last, or -1.
  __device__ int pop() {
    const int end =
        static_cast<int>(warp_max(bits != 0 ? (31 - __clz(bits)) * warp_size + lane_index() + 1 : 0));
    if (end > 0 && lane_index() == (end - 1) % warp_size) bits ^= 1U << (end - 1) / warp_size;
    return end - 1;
  }
};

/// Consecutive row groups of one expert, by the slot tile at positions `first` to `first + count - 1`.
struct WorkTileInfo {
  int gemm;
  int expert;
  int first;
  int count;
  int first_group;
  int groups;
  /// The next work tile reads the same weights.
  bool reused;
};

struct WorkTile : WorkTileInfo {
  /// Of each slot. Past the count, the last one's repeats.
  int input_rows[tile_shape.width];
};

/// One K iteration of one row group: a slice for each consumer.
template <class Decoder>
struct alignas(1024) Stage {
  /// Runs of eight rows, by split, then half, then tile. Vector v of row r lies at v ^ r. Where
  /// `LanesOwnBlocks`, these are plain rows by half, then tile, `Gemm::pitch` apart.
  uint4 weights[2 * consumer_warps][half_rows][slice_vectors];
  /// By tile, then split, as are the partials; or as `load_scale_runs` leaves them.
  uint32_t scales[consumer_warps][tile_rows][Decoder::staged_scales ? 2 * Config<Decoder>::scale_bytes / 4
                                                                    : (Int4Groups<Decoder> ? 2 : 1)];
  /// Each lane's split-K partials: both halves of its first slot, then of its second.
  float4 partials[consumer_warps][warp_size];
};

template <class Decoder>
struct SharedStorage {
  Stage<Decoder> stages[decode::stages];
  /// The accumulators of earlier K iterations, laid out as the partials are.
  float4 carried[Config<Decoder>::max_carried_tiles][warp_size];
  /// Where each consumer hands a slot's widened inputs from all its lanes to one quad.
  uint4 widened[consumer_warps][widens_inputs<Decoder> ? warp_size : 1];
  WorkQueue<WorkTile> queue;
  /// Those that this block has taken, by lane. Written before the queue closes.
  RangeSet ranges[warp_size];
  Pipeline<decode::stages, true> pipeline;
};

}  // namespace turnout::gpu::sm90::decode
