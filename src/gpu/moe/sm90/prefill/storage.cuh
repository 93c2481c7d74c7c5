// What the prefill kernel's warp roles share: its arguments and its shared memory.
#pragma once

#include "gpu/dequant/decoders.cuh"
#include "gpu/dequant/fp8_quantizer.cuh"
#include "gpu/moe/activation.cuh"
#include "gpu/moe/sm90/biases.cuh"
#include "gpu/moe/sm90/prefill/plan.h"
#include "gpu/pipeline/job_queue.cuh"
#include "gpu/pipeline/named_barrier.cuh"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/memory_order.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"
#include "gpu/ptx/wgmma.cuh"

namespace turnout::gpu::sm90::prefill {

inline constexpr int consumer_warps = 8;
inline constexpr int gather_warps = 2;
/// Inputs lie in panels of 128 bytes a slot, which is the widest swizzle.
inline constexpr int panel_bytes = 128;

enum class Barrier : uint8_t {
  quantize = 1,
  /// One for each consumer warpgroup.
  scale_vote = 2,
};

template <class Decoder>
struct Config {
  static constexpr int width =
      width_of(Decoder::scaling == Scaling::promoted, Decoder::staged_scale_bytes > k_tile_blocks);
  /// Of each weight row, in one stage.
  static constexpr int row_bytes = Decoder::bits == 4 ? 64 : 128;
  static constexpr int columns = row_bytes * 8 / Decoder::bits;
  static constexpr int blocks = columns / block_columns;
  static constexpr InputOrder order = input_order(Decoder::bits, Decoder::fp8_inputs);
  static constexpr int input_bytes = Decoder::fp8_inputs ? 1 : 2;
  static constexpr int panels = columns * input_bytes / panel_bytes;
  /// As many as fit beside their scales and the tickets.
  static constexpr int stages =
      std::min(6, 208 * 1024 / (tile_rows * row_bytes + panels * width * panel_bytes));
};

/// Rows of 16-bit or e4m3 values.
struct Rows {
  uint8_t* data;
  int64_t row_bytes;
  /// Of e4m3 only: [rows, scales_per_row].
  float* scales;
  int scales_per_row;
  /// Those are an expert's static scale, if it has a usable one here.
  Array2d static_scales;
};

struct Gemm {
  /// Dimensions: bytes of a row, rows of a half, halves, experts.
  CUtensorMap map;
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
  /// One job takes `job_tiles` row tiles in a run, and a tile of slots makes `jobs` of those.
  int job_tiles;
  FastDivmod jobs;
  /// The stages of one row tile, and their order.
  int steps;
  bool from_both_ends;
  /// A sole reader's weights may leave L2 first.
  bool passes_through;
  /// One scale covers 128 columns of all the rows of each half of a tile.
  bool coarse_scales;

  [[nodiscard]] __device__ StageOrder stage_order() const { return {steps, from_both_ends}; }

  [[nodiscard]] __device__ int first_row(int row_tile) const {
    return row_tile * (gated ? half_rows : tile_rows);
  }

  /// The weight's row behind row `index` of a tile. Past the end, it is some row of the weight.
  [[nodiscard]] __device__ int weight_row(int row_tile, unsigned index) const {
    return min(
        static_cast<int>(row_tile * tile_step + index % half_rows * row_step + index / half_rows * half_step),
        weight.rows - 1);
  }

  /// Where the tensor map has a half of a tile, from `byte` of each row on.
  [[nodiscard]] __device__ int4 box(int expert, int row_tile, int half, int byte) const {
    return {byte, first_row(row_tile) + (gated ? 0 : half * half_rows), gated ? half : 0, expert};
  }

  [[nodiscard]] __device__ bool holds(int row_tile, int index) const {
    return first_row(row_tile) + (gated ? index % half_rows : index) < rows;
  }
};

struct Arguments {
  /// gate_up, then down.
  Gemm products[2];
  SortedSlots sorted;
  FastActivation activation;
  /// Present under `gate_input`.
  Array2d input_gates;
  int top_k;
  /// The slots that share a row of gate_up's input: `top_k`, or 1.
  FastDivmod row_slots;
  /// Of each block's likely first job: the stages to bring to L2 while the sort runs.
  int guessed_stages;
  /// The slot outputs stay in L2 for the combine, as far as they fit.
  bool holds_outputs;
};

/// A run of tiles of rows by one tile of slots.
struct Job {
  /// An index into `Arguments::products`.
  int product;
  int expert;
  int first_tile;
  int end_tile;
  int slot_tile;
  int first;
  int count;
  /// No other job reads these weights.
  bool sole_reader;
};

/// A job, and what the claiming warp looks up for it.
struct Ticket : Job {
  int input_rows[round_up(max_width, warp_size)];
  /// NVFP4 only: of each half.
  float global_scales[2];
};

template <class Decoder>
struct alignas(1024) Stage {
  using C = Config<Decoder>;

  uint8_t weights[tile_rows][C::row_bytes];
  uint8_t inputs[C::panels][C::width][panel_bytes];
  /// Two aligned pieces around each row's.
  uint32_t scales[Decoder::staged_scales ? tile_rows : 1]
                 [Decoder::staged_scales ? Decoder::staged_scale_bytes / 2 : 2];
  alignas(8) float input_scales[Decoder::fp8_inputs ? C::width : 1];
};

template <class Decoder>
struct SharedStorage {
  using C = Config<Decoder>;

  Stage<Decoder> stages[C::stages];
  JobQueue<Ticket> tickets;
  /// Under FP8 inputs: for each half and slot, each warp's largest intermediate, and the scale they agree on.
  alignas(16) float maxima[2][Decoder::fp8_inputs ? C::width : 1][consumer_warps];
  Fp8Quantizer roundings[2][Decoder::fp8_inputs ? C::width : 1];
  Mbarrier stage_full[C::stages];
  Mbarrier stage_empty[C::stages];
  /// Jobs are claimed only as the loads run dry, so that the last ones go to the blocks that are free first.
  Mbarrier job_wanted;
};

}  // namespace turnout::gpu::sm90::prefill
