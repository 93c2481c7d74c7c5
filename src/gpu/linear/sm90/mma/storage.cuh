// What the mma kernel's warps share: its configuration, its parameters and its shared memory.
#pragma once

#include "gpu/dequant/dequantizer.cuh"
#include "gpu/linear/sm90/mma/plan.h"
#include "gpu/pipeline/named_barrier.cuh"
#include "gpu/pipeline/pipeline.cuh"
#include "gpu/pipeline/prefetch.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/runtime/shared_memory.cuh"

namespace turnout::gpu::sm90::linear_mma {

inline constexpr int consumer_threads = consumer_warps * warp_size;

enum class Barrier : uint8_t { consumers = 1 };

__device__ inline void sync_consumers() { NamedBarrier(Barrier::consumers).sync(consumer_threads); }

template <class DecoderType>
struct Config {
  using Decoder = DecoderType;
  static constexpr bool is_dense = Decoder::scaling == Scaling::none;
  static constexpr int columns = step_columns(Decoder::bits);
  static constexpr int blocks = columns / block_columns;
  static constexpr int step_bytes = columns * Decoder::bits / 8;
  /// With at most 96, another block fits on the SM.
  static constexpr int registers = is_dense ? 80 : 96;
};

struct WorkTile {
  int matrix;
  int first_row;
  int first_token;
};

struct Params {
  /// Dimensions: bytes of a row, rows, matrices. A box is one stage.
  CUtensorMap map;
  WeightData weight;
  BlockScales scales;
  Tiling tiling;
  FastDivmod token_groups;
  FastDivmod row_groups;
  FastDivmod rows;
  int work_tiles;
  int tokens;
  InputStep step;
  HeadRows x;
  NormCall norm;
  TokenRows gate_up;
  LinearOutput out;
  /// Its loads need not wait for the previous kernel.
  bool weight_ready;
  /// The bytes of each row in a block's first work tile that such loads take.
  int early_bytes;
  RowPrefetch first_prefetch;
  RowPrefetch prefetch;

  /// Work tiles of the same rows are neighbours, so that L2 serves all but one.
  [[nodiscard]] __device__ WorkTile work_tile(int index) const {
    const int group = token_groups.divide(index);
    const int matrix = row_groups.divide(group);
    const int row_group = group - matrix * row_groups.value();
    return {matrix, tiling.first_row(row_group), (index - group * token_groups.value()) * tile_tokens};
  }
};

struct Barriers {
  Mbarrier full[consumer_warps][max_stages];
  /// The kernel before this one has ended.
  Mbarrier started;
  float warp_squares[consumer_warps];
};

/// The host sizes the parts: the warps' stages, their partial sums, x after a fused step, and the barriers.
class SharedMemory {
 public:
  explicit __device__ SharedMemory(const Tiling& tiling) : tiling_(tiling) {}

  [[nodiscard]] __device__ const uint8_t* stage(int warp, int index) const {
    return base() + (warp * tiling_.stages + index) * tiling_.stage_bytes;
  }
  [[nodiscard]] __device__ float* partials() const {
    return reinterpret_cast<float*>(base() + tiling_.partials_offset);
  }
  [[nodiscard]] __device__ uint4* inputs() const {
    return reinterpret_cast<uint4*>(base() + tiling_.inputs_offset);
  }
  [[nodiscard]] __device__ Barriers& barriers() const {
    return *reinterpret_cast<Barriers*>(base() + tiling_.barriers_offset);
  }

 private:
  static __device__ uint8_t* base() { return &tile_storage<uint8_t>(); }

  const Tiling& tiling_;
};

}  // namespace turnout::gpu::sm90::linear_mma
