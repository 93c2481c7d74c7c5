// The short kernel's parameters and shared memory, and a block's place in the grid.
#pragma once

#include "gpu/attention/sm90/short/snapshot.cuh"
#include "gpu/ptx/mbarrier.cuh"
#include "gpu/runtime/fast_divmod.h"

namespace turnout::gpu::sm90::short_attention {

inline constexpr int stages = 2;

template <DType Type, int Dim>
struct Config {
  static constexpr DType type = Type;
  static constexpr int dim = Dim;
  static constexpr int warps = warps_for(Dim);
  static constexpr int vectors = Dim / 8;
};

struct Params {
  AttentionProblem problem;
  PagedRows keys;
  PagedRows values;
  Requests requests;
  float scale;
  Array2d sinks;
  AttentionRows out;
  /// Without `problem.has_new_tokens` it has only the queries.
  CacheWrite new_tokens;
  FastDivmod page_size;
  Grid grid;
};

struct Place {
  int token;
  int kv_head;
  int first_head;
  int heads;
  /// In the cluster.
  int rank;
  /// This block writes the token's key and value to the caches.
  bool writes;

  static __device__ Place of(const Params& params) {
    const int block = static_cast<int>(blockIdx.x);
    const int tile = block / params.grid.cluster;
    const int before = tile % params.grid.head_tiles * tile_heads;
    const int pair = tile / params.grid.head_tiles;
    const int kv_head = pair % params.problem.kv_heads;
    const int rank = block % params.grid.cluster;
    return {pair / params.problem.kv_heads,
            kv_head,
            kv_head * params.problem.group() + before,
            min(params.problem.group() - before, tile_heads),
            rank,
            before == 0 && rank == 0};
  }
};

/// One head's result over some keys: unnormalised, in base 2.
template <int Dim>
struct Partial {
  float4 acc[Dim / 4];
  /// The largest score in `x`, and the sum of the probabilities in `y`.
  float4 totals;
};

template <class C>
struct alignas(128) SharedStorage {
  /// A tile's keys, then its values. Vector v of row r lies at v ^ r % 8.
  using Tile = uint4[2][tile_keys][C::vectors];

  union alignas(128) {
    Tile tiles[stages];
    Partial<C::dim> partials[tile_heads];
  } warps[C::warps];
  uint4 queries[tile_heads][C::vectors + 1];
  /// Every new token's key and value for this KV head.
  uint4 fresh[2][max_tokens][C::vectors];
  /// The cluster's results for the heads that this block finishes, by head and then rank.
  Partial<C::dim> inbox[max_cluster];
  Mbarrier inbox_full;
  Snapshot snapshot;
  /// The mainloop has no registers to keep it for the merge.
  Place place;
};

}  // namespace turnout::gpu::sm90::short_attention
