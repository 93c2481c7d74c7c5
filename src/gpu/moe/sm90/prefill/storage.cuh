// What the prefill kernel's warp roles share: its configuration, its parameters and its shared memory.
#pragma once

#include "gpu/moe/sm90/gemm.cuh"
#include "gpu/moe/sm90/prefill/trailing_combine.h"
#include "gpu/pipeline/named_barrier.cuh"
#include "gpu/ptx/cluster.cuh"
#include "gpu/ptx/wgmma.cuh"

namespace turnout::gpu::sm90::prefill {

inline constexpr int consumer_warps = 8;
inline constexpr int gather_warps = 2;
/// Inputs lie in panels of 128 bytes per slot, which is the widest swizzle.
inline constexpr int panel_bytes = 128;

/// Each consumer warpgroup has its own `vote`, and each pair of warps that share slots an `amax_exchanged`.
enum class Barrier : uint8_t { quantize = 1, vote, amax_exchanged = vote + 2 };

/// Where `is_slot_major`.
template <DType X>
struct Fp8SlotMajor : Fp8<X, DType::e4m3> {};

/// For bf16 inputs, where `prefers_long_stages`.
struct Mxfp4InLongStages : FormatDecoder<Format::mxfp4, DType::bf16> {};

/// Stands in for `Decoder` where sizes and offsets are those of a long stage.
template <class Decoder>
struct Long : Decoder {};

template <class Decoder>
inline constexpr int k_tiles_of = 1;
template <class Decoder>
inline constexpr int k_tiles_of<Long<Decoder>> = 2;

template <class Decoder>
struct Config {
  static constexpr int threads = 3 * warpgroup_size;
  static constexpr int producer_registers = 40;
  static constexpr int consumer_registers = 232;
  static constexpr bool has_long_stages = std::is_base_of_v<Mxfp4InLongStages, Decoder>;
  static constexpr int k_tiles = k_tiles_of<Decoder>;
  static constexpr bool slot_major = std::is_same_v<Decoder, Fp8SlotMajor<Decoder::dtype>>;
  static constexpr int width = slot_major    ? slot_major_shape.width
                               : k_tiles > 1 ? long_stage_width
                                             : width_of(Decoder::format, Decoder::fp8_inputs);
  /// Of each weight row, in one stage.
  static constexpr int columns = k_tiles * stage_columns(Decoder::bits);
  static constexpr int scale_bytes = k_tiles * Decoder::staged_scale_bytes;
  static constexpr int row_bytes = columns * Decoder::bits / 8;
  static constexpr int blocks = columns / block_columns;
  static constexpr InputOrder order = input_order(Decoder::bits, Decoder::fp8_inputs);
  static constexpr int input_bytes = Decoder::fp8_inputs ? 1 : 2;
  static constexpr int panels = columns * input_bytes / panel_bytes;
  static constexpr int stage_bytes = tile_rows * row_bytes + panels * width * panel_bytes;
  /// As many as fit beside their scales and the work queue.
  static constexpr int stages =
      std::min(6, (Decoder::fp8_inputs && Decoder::staged_scales ? 188 : 208) * 1024 / stage_bytes);
  using State = PipelineState<stages>;
  /// For FP8 weights and inputs. With them, MXFP4 is slower. Dense weights and slot-major tiles are within 1%
  /// either way.
  static constexpr bool has_output_stages = Decoder::bits == 8 && Decoder::fp8_inputs && !slot_major;
  static_assert(!has_output_stages || stage_bytes >= output_stage_slots * tile_rows * 2);

  /// Where a row's scales lie in a stage. If a warp's rows are 32 apart, gaps keep them in different banks.
  static constexpr TURNOUT_HOST_DEVICE int scale_row(int row) {
    return order == InputOrder::nibbles_to_8_bits ? row + row / 32 * 4 : row;
  }
};

/// Rows of 16-bit or e4m3 values.
struct Rows {
  uint8_t* data;
  int64_t row_bytes;
  /// Of e4m3 only: [rows, scales_per_row].
  float* scales;
  int scales_per_row;
  /// An expert with a usable scale here has that for all its rows.
  Array2d static_scales;
};

struct Gemm {
  /// Dimensions: bytes of a row, rows of a half, halves, experts.
  CUtensorMap map;
  /// The same with the box of a long stage, where the kernel has those.
  CUtensorMap long_map;
  WeightData weight;
  BlockScales block_scales;
  Biases biases;
  Rows in;
  Rows out;
  bool gated;
  /// Of each half, if gated.
  int rows;
  /// Row r of half h of tile t is the weight's row t * tile_step + r * row_step + h * half_step.
  int tile_step;
  int row_step;
  int half_step;
  int row_tiles;
  /// A work tile is `tiles_per_work` consecutive row tiles, and each slot tile makes `work_tiles` of those.
  int tiles_per_work;
  FastDivmod work_tiles;
  /// The stages that one row tile takes, and their order.
  int k_iters;
  bool from_both_ends;
  /// For weights that only one work tile reads, in stages of 128 bytes a row.
  bool evict_first;
  /// One scale covers a K tile of all the rows of each half of a tile.
  bool blockwise_scales;

  [[nodiscard]] __device__ KOrder k_order() const { return {k_iters, from_both_ends}; }

  [[nodiscard]] __device__ int first_row(int row_tile) const {
    return row_tile * (gated ? half_rows : tile_rows);
  }

  /// The weight's row behind row `index` of a tile. Past the end, it is some valid row.
  [[nodiscard]] __device__ int weight_row(int row_tile, unsigned index) const {
    return min(
        static_cast<int>(row_tile * tile_step + index % half_rows * row_step + index / half_rows * half_step),
        weight.rows - 1);
  }

  /// The TMA coordinates of a half of a stage, from `byte` of each row on. In gate_up's slot-major stages,
  /// that is 64 gate rows and then their up rows.
  template <class Decoder>
  [[nodiscard]] __device__ int4 box(int expert, int row_tile, int half, int byte) const {
    if (Config<Decoder>::slot_major)
      return {byte, first_row(row_tile) + half * (gated ? half_rows / 2 : half_rows), 0, expert};
    return {byte, first_row(row_tile) + (gated ? 0 : half * half_rows), gated ? half : 0, expert};
  }

  [[nodiscard]] __device__ bool in_bounds(int row_tile, int index) const {
    return first_row(row_tile) + (gated ? index % half_rows : index) < rows;
  }
};

struct Params {
  Gemm gemms[2];
  SortedSlots sorted;
  FastActivation activation;
  /// Present under `gate_input`.
  Array2d input_gates;
  int top_k;
  FastDivmod slots_per_row;
  /// How many stages of each block's likely first work tile to prefetch to L2 while the sort runs.
  int prefetched_stages;
  /// The slot outputs stay in L2 for the combine, as far as they fit.
  bool evict_outputs_last;
  /// In blocks: 1 or 2.
  int cluster;
  /// The activation is gated SiLU, with no biases, limit or `gate_input`.
  bool plain_silu;
  /// Null, unless the trailing combine follows.
  int32_t* watermarks = nullptr;
  Handover handover = {};
  /// Of the slot outputs, where the kernel has output stages. Dimensions: bytes of a row, slots.
  CUtensorMap output_map = {};

  template <class Decoder>
  [[nodiscard]] __device__ bool in_cluster() const {
    return can_cluster(Decoder::bits) && cluster > 1;
  }
};

/// Of a block in a cluster.
__device__ inline int cluster_rank() { return static_cast<int>(blockIdx.x % 2); }

/// Consecutive row tiles of one expert, by the slot tile at positions `first` to `first + count - 1`.
struct WorkTileInfo {
  int gemm;
  int expert;
  int first_tile;
  int end_tile;
  int slot_tile;
  int first;
  int count;
  /// No other work tile reads these weights.
  bool sole_reader;
};

/// With what the scheduler looks up for it.
struct WorkTile : WorkTileInfo {
  /// How many of down's work tiles have lower numbers.
  int down_before;
  int input_rows[round_up(max_width, warp_size)];
  /// NVFP4 only: of each half.
  float global_scales[2];
};

template <class Decoder>
struct alignas(1024) Stage {
  using C = Config<Decoder>;

  uint8_t weights[tile_rows][C::row_bytes];
  uint8_t inputs[C::panels][C::width][panel_bytes];
  /// A row's scales may be unaligned, so these are the two aligned vectors around them.
  uint32_t scales[Decoder::staged_scales ? C::scale_row(tile_rows) : 1]
                 [Decoder::staged_scales ? C::scale_bytes / 2 : 2];
  alignas(8) float input_scales[Decoder::fp8_inputs ? C::width : 1];
};

/// What an output stage holds.
struct StagedOutput {
  int first;
  int row_tile;
  int down_before;
};

template <class Decoder>
struct SharedStorage {
  using C = Config<Decoder>;

  Stage<Decoder> stages[C::stages];
  WorkQueue<WorkTile> queue;
  /// Under FP8 inputs: for each half and slot, each warp's largest magnitude, and the scale that follows.
  /// Slot-major tiles use the halves in turn, with a magnitude for each warpgroup.
  alignas(16) float amax[2][Decoder::fp8_inputs ? C::width : 1][consumer_warps];
  Fp8Quantizer quantizers[2][Decoder::fp8_inputs ? C::width : 1];
  Pipeline<C::stages> pipeline;
  /// The weights' producer arrives as its loads run out. Only then does the scheduler take another work tile,
  /// so that the last ones go to the blocks that are free first.
  Mbarrier work_wanted;
  /// A cluster's first block sends the second the numbers of their work tiles.
  Mbarrier number_sent[WorkQueue<WorkTile>::depth];
  int numbers[WorkQueue<WorkTile>::depth];
  /// Whether the consumers release each stage to the other block too.
  bool in_cluster;
  StagedOutput outputs[C::stages];
  /// The consumers have filled an output stage.
  Mbarrier output_written[C::stages];
  /// The block's work tiles of down below this one have left their output stages, and are in memory.
  int stored_before;
  /// Of each work tile in the queue: for each of its stages, the scales of both halves of the row tile.
  float weight_scales[C::slot_major ? WorkQueue<WorkTile>::depth : 1]
                     [C::slot_major ? 2 * max_slot_major_stages : 1];

  /// `Layout` is `Decoder`, or `Long` of it.
  template <class Layout>
  [[nodiscard]] __device__ Stage<Layout>& stage(int index) {
    static_assert(sizeof(Stage<Layout>) <= sizeof(Stage<Decoder>));
    return reinterpret_cast<Stage<Layout>&>(stages[index]);
  }
};

template <class Decoder>
__device__ __forceinline__ bool takes_long_stages(const WorkTileInfo& work) {
  return Config<Decoder>::has_long_stages && uniform(work.count) <= long_stage_width;
}

/// Whether an output stage follows each row tile's own stages.
template <class Decoder>
__device__ __forceinline__ bool takes_output_stages(const WorkTileInfo& work) {
  return Config<Decoder>::has_output_stages && uniform(work.gemm) == down_gemm &&
         uniform(work.count) > output_stage_slots;
}

/// Calls `body` with a value of the layout of a work tile's stages.
template <class Decoder, class Body>
__device__ __forceinline__ void with_layout(const WorkTileInfo& work, Body body) {
  if constexpr (Config<Decoder>::has_long_stages) {
    if (takes_long_stages<Decoder>(work)) return body(Long<Decoder>{});
  }
  body(Decoder{});
}

/// Instantiated in instances/, a file for each decoder, which bounds the time that any one takes to compile.
template <class Decoder>
void launch_kernel(const MoeCall& call, const Params& params);

}  // namespace turnout::gpu::sm90::prefill
