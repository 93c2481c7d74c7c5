// The producer's side of output stages. An SM stores only 32 bytes a cycle, so down's consumers leave most of
// a wide tile's results in a stage of the pipeline, and TMA stores those during the next tile's mainloop.
//
//   producers: acquire, commit with no loads -> consumers: wait, write -> weights' producer: store, release
#pragma once

#include "gpu/moe/sm90/prefill/storage.cuh"

namespace turnout::gpu::sm90::prefill {

/// The weights' producer stores an output stage when it next comes round to it, and would wait for it anyway.
template <class Decoder>
class OutputStages {
  using C = Config<Decoder>;
  using State = typename C::State;
  static_assert(!C::has_output_stages || !(can_cluster(Decoder::bits) || Decoder::staged_scales),
                "Those add arrivals to a stage's barriers.");

 public:
  __device__ OutputStages(const Params& params, SharedStorage<Decoder>& shared)
      : params_(params), shared_(shared) {}

  [[nodiscard]] __device__ bool holds(const State& state) const {
    return C::has_output_stages && (held_ >> state.index & 1) != 0;
  }

  /// In place of `producer_acquire`.
  __device__ __forceinline__ void acquire(const State& state) {
    if (__builtin_expect(holds(state), 0)) store(state);
    shared_.pipeline.producer_acquire(state);
  }

  /// Makes the next stage the output stage of a row tile.
  __device__ __forceinline__ void reserve(State& state, const WorkTile& work, int row_tile) {
    acquire(state);
    if (elect_one()) {
      shared_.outputs[state.index] = {work.first, row_tile, work.down_before};
      shared_.pipeline.producer_commit(state);
    }
    held_ |= 1U << state.index;
    state.advance();
  }

  /// Keeps `stored_before` rising while the block takes no output stages.
  __device__ __forceinline__ void settle(int down_before) {
    if (!C::has_output_stages || params_.watermarks == nullptr || held_ != 0) return;
    if (elect_one()) report<0>(down_before);
  }

 private:
  __device__ __forceinline__ void store(const State& state) {
    shared_.output_written[state.index].wait(phases_ >> state.index & 1);
    phases_ ^= 1U << state.index;
    held_ ^= 1U << state.index;
    if (elect_one()) {
      // For the consumers' writes. In their warps it would also wait for their own stores.
      fence_proxy_async();
      const StagedOutput& output = shared_.outputs[state.index];
      const uint64_t policy = params_.evict_outputs_last ? evict_last_policy() : evict_normal_policy();
#pragma unroll 1
      for (int row = 0; row < tile_rows; row += panel_bytes / 2) {
        tma_store(params_.output_map, {2 * (output.row_tile * tile_rows + row), output.first, 0, 0},
                  shared_address(&shared_.stages[state.index]) + output_offset(0, row), policy);
      }
      tma_store_commit();
      if (params_.watermarks != nullptr) report<1>(output.down_before);
      tma_store_wait_read();
    }
    __syncwarp();
    // These are the arrivals of the consumers' `release`.
    shared_.pipeline.empty_barrier(state).arrive(consumer_warps);
  }

  /// The last `Pending` stores are of this work tile, and may still be under way.
  template <int Pending>
  __device__ __forceinline__ void report(int down_before) {
    tma_store_wait<Pending>();
    __threadfence_block();
    atomicExch(&shared_.stored_before, down_before);
  }

  const Params& params_;
  SharedStorage<Decoder>& shared_;
  /// A bit for each stage: whether it waits to be stored, and the phase of its `output_written`.
  uint32_t held_ = 0;
  uint32_t phases_ = 0;
};

}  // namespace turnout::gpu::sm90::prefill
