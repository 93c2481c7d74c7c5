// The MLA kernel's sizes and shared memory.
#pragma once

#include "gpu/attention/sm90/mla/significands.cuh"

namespace turnout::gpu::sm90::mla {

/// `SlowPaths` compiles in segments and recomputation, whose code costs a short call 2 to 3 us even when
/// unused. `GroupScales` is for the cache with four scales a key. With `Invariant`, the fold replaces those
/// segments.
template <DType Type, int Latent, bool SlowPaths = true, bool GroupScales = false, bool Invariant = false>
struct Config {
  static constexpr bool invariant = Invariant;
  static constexpr bool slow_paths = SlowPaths;
  static constexpr bool group_scales = GroupScales;
  static constexpr bool key_lists = false;
  static constexpr bool e8m0 = false;
  static constexpr DType type = Type;
  static constexpr int latent = Latent;
  static constexpr int latent_panels = Latent / 64;
  static constexpr int threads = 3 * warpgroup_size;
  static constexpr int producer_registers = 120;
  static constexpr int qk_registers = 208;
  static constexpr int pv_registers = 176;
  static constexpr int stages = Latent == 512 ? 2 : 4;
  /// The panels of the latent's low half, which is the PV warpgroup's. The QK warpgroup has the high half.
  static constexpr int low_panels = latent_panels / 2;
  using Rows = SmemTile<keys, latent_panels + max_rope / 64>;
  /// A warpgroup's half of the output.
  using Acc = float[Latent / 4];
  /// That half's scale groups. The fast path keeps them apart too, as ptxas serialises wgmma on accumulators
  /// that are used in two shapes.
  static constexpr int parts = GroupScales ? 2 : 1;
};

/// For the problems of `takes_key_lists`, over 16-bit rows or `E8m0Row`s.
template <bool E8m0, bool Invariant>
struct ListsConfig : Config<DType::bf16, E8m0Row::dim, false, false, Invariant> {
  static constexpr bool key_lists = true;
  static constexpr bool e8m0 = E8m0;
  using Rows = SmemTile<keys, E8m0Row::dim / 64>;
};

/// What the QK warpgroup passes to the PV warpgroup, thread by thread: a tile's P with the factors that
/// rescale the output first, or at a split's end the log-sum-exps with the normalising factors.
struct ProbsBuffer {
  uint4 probs[steps][warpgroup_size];
  RowFactors quad_factors[warpgroup_size / 4];
  Pipeline<1> pipeline;

  [[nodiscard]] __device__ RowFactors factors(uint32_t thread) const { return quad_factors[thread / 4]; }
  __device__ void set(uint32_t thread, RowFactors factors) {
    if (thread % 4 == 0) quad_factors[thread / 4] = factors;
  }
};

template <class C>
struct SharedStorage {
  typename C::Rows queries;
  typename C::Rows keys[C::stages];
  ProbsBuffer p_buffer;
  /// A stage's high half and rope have their own pipeline, to be refilled while its low half is in use.
  KeyPipeline<C::stages, mla::keys> high_pipeline;
  Pipeline<C::stages> low_pipeline;
  SplitPipeline splits;
  RangeSearch<C::threads> search;
  /// Unused unless `C::group_scales`.
  Significands significands[C::stages];

  __device__ void initialize() {
    high_pipeline.initialize(producer_arrivals, warpgroup_size);
    low_pipeline.initialize(producer_arrivals, warpgroup_size);
    p_buffer.pipeline.initialize(warpgroup_size, warpgroup_size);
    splits.initialize(producer_arrivals, 2 * warpgroup_size);
    fence_barrier_init();
  }
};

}  // namespace turnout::gpu::sm90::mla
