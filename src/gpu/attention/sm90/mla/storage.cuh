// The wide MLA kernel's sizes and shared memory.
#pragma once

#include "gpu/attention/sm90/mla/remainders.cuh"

namespace turnout::gpu::sm90::mla {

/// Only a `Careful` kernel joins segments, and keeps a bad value from the rows that mask it. The code for
/// that costs a short call 2 us, even unused.
template <DType Type, int Latent, bool Careful = true, bool Grouped = false>
struct Config {
  static constexpr bool careful = Careful;
  static constexpr bool grouped = Grouped;
  static constexpr DType type = Type;
  static constexpr int latent = Latent;
  static constexpr int latent_blocks = Latent / 64;
  static constexpr int stages = Latent == 512 ? 2 : 4;
  /// The blocks that the second warpgroup sums. The scorer sums the rest of the latent's.
  static constexpr int late_blocks = latent_blocks / 2;
  using Rows = Tile<keys, latent_blocks + max_rope / 64>;
  /// A warpgroup's half of the output.
  using Sums = float[Latent / 4];
  /// That half's groups. The fast path multiplies them apart too: ptxas serialises sums that have two shapes.
  static constexpr int parts = Grouped ? 2 : 1;
};

/// One tile's weights with the factors that go before them, or a piece's last factors with its log-sum-exps
/// in place of weights.
struct Handover {
  uint4 weights[steps][warpgroup_size];
  RowFactors quad_factors[warpgroup_size / 4];
  Mbarrier full;
  Mbarrier empty;

  [[nodiscard]] __device__ RowFactors factors(uint32_t thread) const { return quad_factors[thread / 4]; }
  __device__ void set(uint32_t thread, RowFactors factors) {
    if (thread % 4 == 0) quad_factors[thread / 4] = factors;
  }
};

template <class C>
struct SharedStorage {
  typename C::Rows queries;
  typename C::Rows keys[C::stages];
  Handover handover;
  /// For the scorer's blocks and the rope's, which are filled again while the `late` ones are still in use.
  KeyRing<C::stages, mla::keys> ring;
  Ring<C::stages> late;
  PieceChannel channel;
  ShareSearch<attention_threads> search;
  /// Unused unless `C::grouped`.
  Remainders remainders[C::stages];

  __device__ void initialize() {
    ring.initialize(warpgroup_size);
    late.initialize(warpgroup_size);
    handover.full.initialize(warpgroup_size);
    handover.empty.initialize(warpgroup_size);
    channel.initialize();
    fence_barrier_init();
  }
};

}  // namespace turnout::gpu::sm90::mla
