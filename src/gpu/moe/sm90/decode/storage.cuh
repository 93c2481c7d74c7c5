// What the decode kernel's warp roles share: its arguments and its shared memory.
#pragma once

#include "gpu/dequant/decoders.cuh"
#include "gpu/moe/activation.cuh"
#include "gpu/moe/combine/combine.cuh"
#include "gpu/moe/sm90/biases.cuh"
#include "gpu/moe/sm90/decode/plan.h"
#include "gpu/moe/sm90/inputs.h"
#include "gpu/pipeline/job_queue.cuh"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/memory_order.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"

namespace turnout::gpu::sm90::decode {

/// What the sort leaves in each word that warps will wait for. It is a NaN in every type.
inline constexpr uint32_t blank = 0xFFFFFFFFU;

/// Stores a word that others wait for. It is a whole one, as their loads are, since PTX orders only accesses
/// of one size. A NaN that reads as `blank` becomes the NaN below it.
__device__ inline void fill_blank(uint32_t* to, uint32_t word) { store_relaxed(to, min(word, blank - 1)); }

inline constexpr int stages = 6;
inline constexpr int finisher_warps = 4;
inline constexpr int half_rows = tile_rows / 2;
inline constexpr int slice_vectors = slice_bytes / 16;

template <class Decoder>
inline constexpr int slice_columns = slice_bytes * 8 / Decoder::bits;

/// A row's windowed scales for one slice take this much, and are copied as two aligned pieces of that size.
template <class Decoder>
inline constexpr int scale_piece_bytes = Decoder::staged_scale_bytes* slice_columns<Decoder> / k_tile_columns;

/// Long rows take several rounds. A job then holds this many tiles at most, and takes all through one round
/// before the next, so that a round's inputs are loaded once. NVFP4's scales leave room for fewer.
template <class Decoder>
inline constexpr int carried_tiles = Decoder::staged_scale_bytes > k_tile_blocks ? 8 : 32;

struct Gemm {
  /// Dimensions: bytes of a row, rows of a half, halves, experts. A box is one slice of each tile in a group.
  CUtensorMap map;
  WeightData weight;
  BlockScales block_scales;
  Biases biases;

  /// gate_up reads rows by token; down reads them by position. Both write by position.
  /// Under FP8 inputs gate_up's are e4m3 and down's fp32, but strides still count 16 bits.
  TokenRows in;
  TokenRows out;
  /// The halves of a tile are gates and their ups if so, and even and odd rows if not.
  bool gated;
  /// Row r of half h is the weight's row r * row_step + h * half_step.
  int row_step;
  int half_step;
  Split split;
  /// By `split.side_by_side`.
  FastDivmod sides;
  /// Groups of tiles side by side, in one expert.
  FastDivmod row_groups;
  int shared_groups;

  /// The weight's row behind row `index` (0 to 15) of a tile.
  [[nodiscard]] __device__ int weight_row(int tile, int index) const {
    return (tile * half_rows + index % half_rows) * row_step + index / half_rows * half_step;
  }

  [[nodiscard]] __device__ uint32_t tile_scale_bytes() const {
    return weight_row(1, 0) * static_cast<uint32_t>(weight.scales.row_stride);
  }

  /// Where the scales of row `index` start within their first piece. Tiles, slices and experts all move on by
  /// whole pieces, so it is the same for each of them.
  template <class Decoder>
  [[nodiscard]] __device__ uint32_t scale_offset(int index) const {
    return weight_row(0, index) * static_cast<uint32_t>(weight.scales.row_stride) %
           scale_piece_bytes<Decoder>;
  }
};

struct Arguments {
  /// gate_up, then down.
  Gemm products[2];
  SortedSlots sorted;
  FastActivation activation;
  /// Present under `gate_input`.
  Array2d input_gates;
  /// Under FP8 inputs: the scales of gate_up's, and the static scale of down's or none.
  const float* input_scales;
  Array2d intermediate_scale;
  int top_k;
  int slots;
  FastDivmod row_slots;
  int max_slot_tiles;
  /// For each stretch: `blank` until some block has taken it.
  uint32_t* takers;
  FastDivmod blocks;
  Combine combine;
  /// A piece is what one warp sums. There are none if the combine has a launch of its own.
  FastDivmod row_pieces;
  int combined_pieces;

  [[nodiscard]] __device__ bool lone_token() const { return slots == top_k; }

  /// Among `all` groups. The last stretch is a short one, since its block waits for the sort to leave an SM.
  [[nodiscard]] __device__ int stretch_start(int stretch, int all) const {
    const int even = blocks.divide(all);
    const int longer = all - even * blocks.value();
    return stretch * even + blocks.divide(stretch * longer + blocks.value() - 1);
  }
};

/// Stretches, of which there are as many as blocks. Lane l has a bit for each of l, l + 32, and so on.
struct StretchSet {
  uint32_t bits = 0;

  __device__ void add(int stretch) {
    if (lane_index() == stretch % warp_size) bits |= 1U << stretch / warp_size;
  }

  /// Removes and returns the last, or -1.
  __device__ int take() {
    const int end =
        static_cast<int>(warp_max(bits != 0 ? (31 - __clz(bits)) * warp_size + lane_index() + 1 : 0));
    if (end > 0 && lane_index() == (end - 1) % warp_size) bits ^= 1U << (end - 1) / warp_size;
    return end - 1;
  }
};

/// A stretch of groups of row tiles, by one tile of slots.
struct Stretch {
  /// An index into `Arguments::products`.
  int product;

  int expert;
  int first;
  int count;
  int first_group;
  int groups;
  /// The next job reads the same weights.
  bool repeats;
};

struct Job : Stretch {
  /// Of each slot, or of the last past the count.
  int input_rows[tile_shape.width];
};

/// One round of one group.
template <class Decoder>
struct alignas(1024) Stage {
  /// Runs of eight rows, by part, then half, then side. Vector v of row r lies at v ^ r.
  uint4 values[2 * warps][half_rows][slice_vectors];
  /// By side, then part, as are the shares.
  uint32_t scales[warps][tile_rows][Decoder::staged_scales ? 2 * scale_piece_bytes<Decoder> / 4 : 1];
  /// Each lane's sums: both halves of its first slot, then of its second.
  float4 shares[warps][warp_size];
};

template <class Decoder>
struct SharedStorage {
  Stage<Decoder> ring[stages];
  /// The sums of earlier rounds, laid out as the shares are.
  float4 carried[carried_tiles<Decoder>][warp_size];
  JobQueue<Job> jobs;
  /// Those that this block has taken, by lane. Written before the jobs end.
  StretchSet stretches[warp_size];
  Mbarrier loaded[stages];
  Mbarrier multiplied[stages];
  Mbarrier finished[stages];
};

}  // namespace turnout::gpu::sm90::decode
