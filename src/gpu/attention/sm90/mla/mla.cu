// MLA by wgmma, dense and sparse. They differ only in where a key's row is looked up.
//
// Tile: 64 query rows (tokens x heads) by 64 keys.
// Warp roles: a producer warpgroup loads, and converts an FP8 cache. A 64 x 512 output takes half the SM's
//   registers, so two consumer warpgroups hold half its columns each. The QK warpgroup runs the QK GEMM, the
//   softmax and the high half's PV GEMM. The PV warpgroup gets P from it, and runs the low half's.
// Shared memory: Q and two stages of keys, 72 KiB each at a latent of 512, and 9 KiB to pass P.
// Bound: memory up to 64 rows a request, and the tensor cores from 128.
#include "gpu/attention/sm90/epilogue.cuh"
#include "gpu/attention/sm90/mla/list_loader.cuh"

namespace turnout::gpu::sm90::mla {
namespace {

/// Issues the QK GEMM over the panels from `First` up to `End`.
template <class C, int First, int End>
__device__ __forceinline__ void issue_qk(Scores& scores, SharedStorage<C>& shared, int stage,
                                         bool accumulates) {
  const uint64_t left = shared.queries.k_major_descriptor();
  const uint64_t right = shared.keys[stage].k_major_descriptor();
  wgmma_fence();
#pragma unroll
  for (int step = 4 * First; step < 4 * End; ++step) {
    const int bytes = C::Rows::step_bytes(step);
    wgmma_ss<C::type>(scores, advance_descriptor(left, bytes), advance_descriptor(right, bytes),
                      accumulates || step > 4 * First);
  }
}

/// The QK GEMM under `Significands`: finishes each scale group from `Group` on, and issues the rope.
template <class C, int Group = 0>
__device__ __forceinline__ void qk_by_groups(Scores& scores, SharedStorage<C>& shared, int stage) {
  issue_qk<C, 2 * Group, 2 * Group + (Group < Significands::groups ? 2 : 1)>(scores, shared, stage,
                                                                             Group > 0);
  if constexpr (Group < Significands::groups) {
    wgmma_commit();
    float4 ratios[steps];
#pragma unroll
    for (int step = 0; step < steps; ++step) ratios[step] = shared.significands[stage].of(Group, step);
    wgmma_wait<0>();
    fence_operand(scores);
#pragma unroll
    for (int step = 0; step < steps; ++step) Significands::apply(ratios[step], scores, step);
    fence_operand(scores);
    qk_by_groups<C, Group + 1>(scores, shared, stage);
  }
}

/// Issues the PV GEMM of 16 keys, for one of the `C::parts` of a warpgroup's accumulators.
template <class C>
__device__ __forceinline__ void issue_pv(typename C::Acc& acc, int part, const uint32_t (&probs)[4],
                                         uint64_t values, int step) {
  constexpr int count = C::latent / 4 / C::parts;
  wgmma_transposed<C::type>(
      reinterpret_cast<float(&)[count]>(acc[part * count]), probs,
      advance_descriptor(values, step * 16 * line_bytes + 2 * part * C::Rows::panel_bytes));
}

/// Waits for each of a split's tiles, and calls `body(by_groups, left)`. The constant `by_groups` is true
/// from the first tile on that has a scale other than a power of two.
template <class C, class Body>
__device__ __forceinline__ void for_each_tile(const SharedStorage<C>& shared, Pipeline<C::stages>& pipeline,
                                              PipelineState<C::stages>& state, int left, Body body) {
  for (; left > 0; --left, state.advance()) {
    pipeline.consumer_wait(state);
    if (C::group_scales && shared.significands[state.index].any()) break;
    body(std::false_type{}, left);
  }
  if constexpr (C::group_scales) {
    for (; left > 0; --left, state.advance()) {
      pipeline.consumer_wait(state);
      body(std::true_type{}, left);
    }
  }
}

/// The thread's index in its warpgroup. A kernel with both paths has no register to keep it in.
template <class C>
__device__ __forceinline__ uint32_t warpgroup_thread() {
  return (C::group_scales ? reread_thread_index() : threadIdx.x) % warpgroup_size;
}

/// The epilogue of one half of the output. The high half's stores the log-sum-exps.
template <class C>
__device__ __forceinline__ void finish_half(const WgmmaParams& params, const Split& split, int first_column,
                                            typename C::Acc& acc, RowFactors factors, float (&lses)[2]) {
  const auto store = [&](RowFactors last) TURNOUT_INLINE {
    store_split<C::type>(params, split, warp_row(), first_column, acc, last,
                         first_column > 0 ? lses : nullptr);
  };
  if constexpr (C::slow_paths && C::invariant) {
    finish_segment<C::threads, C::type>(params, split, warp_row(), first_column, acc, factors, lses, store);
  } else if constexpr (C::slow_paths) {
    finish_split<C::threads>(params, split, warp_row(), first_column, acc, factors, lses, store);
  } else {
    store(factors);
  }
}

template <class C>
__device__ __forceinline__ void qk_warpgroup(const WgmmaParams& params, SharedStorage<C>& shared) {
  ProbsBuffer& p_buffer = shared.p_buffer;
  PipelineState<C::stages> state;
  PipelineState<1> p_state;
  shared.splits.for_each([&](const Split& split) TURNOUT_INLINE {
    const int tiles = uniform(params.schedule.key_tiles(split.keys));
    Softmax<keys, C::type> softmax(params, split, warp_row());
    typename C::Acc acc = {};
    if (tiles == 0) shared.splits.release();
    for_each_tile(shared, shared.high_pipeline, state, tiles, [&](auto by_groups, int left) TURNOUT_INLINE {
      Scores scores = {};
      if constexpr (by_groups.value) {
        shared.low_pipeline.consumer_wait(state);
        qk_by_groups(scores, shared, state.index);
      } else {
        issue_qk<C, C::low_panels, C::Rows::panels>(scores, shared, state.index, false);
        shared.low_pipeline.consumer_wait(state);
        issue_qk<C, 0, C::low_panels>(scores, shared, state.index, true);
      }
      wgmma_commit();
      const KeyMask<keys> mask = shared.high_pipeline.masks[state.index];
      const uint32_t thread = warpgroup_thread<C>();
      p_buffer.pipeline.producer_acquire(p_state);
      wgmma_wait<0>();
      fence_operand(scores);
      const RowFactors factors = softmax.template update_max<false>(params, scores, mask);
      factors.apply(acc);
      fence_operand(acc);
      const uint64_t values = shared.keys[state.index].mn_major_descriptor(C::low_panels);
      constexpr int own_groups = by_groups.value ? 2 : 1;
      uint32_t probs[steps][own_groups][4];
      // The PV GEMM of 16 keys runs under the next 16's exponentials.
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        softmax.exponentiate(scores, step);
        uint32_t low_probs[4];
        if constexpr (by_groups.value) {
          const Significands& ratios = shared.significands[state.index];
          ratios.apply(ratios.of(3, step), scores, step);
          softmax.pack(scores, step, probs[step][1]);
          ratios.apply(ratios.of(2, step), scores, step);
          softmax.pack(scores, step, probs[step][0]);
          ratios.apply(ratios.of(1, step), scores, step);
        } else {
          softmax.pack(scores, step, probs[step][0]);
        }
        softmax.pack(scores, step, low_probs);
        p_buffer.probs[step][thread] = {low_probs[0], low_probs[1], low_probs[2], low_probs[3]};
        if (step == steps - 1) {
          p_buffer.set(thread, factors);
          p_buffer.pipeline.producer_commit(p_state);
        }
        fence_operand(probs[step]);
        wgmma_fence();
#pragma unroll
        for (int part = 0; part < C::parts; ++part)
          issue_pv<C>(acc, part, probs[step][part % own_groups], values, step);
      }
      wgmma_commit();
      if (left == 1) shared.splits.release();
      wgmma_wait<0>();
      fence_operand(acc);
      shared.high_pipeline.consumer_release(state);
      p_state.advance();
    });
    float lses[2];
    const RowFactors factors = softmax.finalize(params, split, warp_row(), params.value_scale.of(0), lses);
    const uint32_t thread = warpgroup_thread<C>();
    p_buffer.pipeline.producer_acquire(p_state);
    p_buffer.set(thread, factors);
    if constexpr (C::slow_paths) p_buffer.probs[0][thread] = {bits_of(lses[0]), bits_of(lses[1]), 0, 0};
    p_buffer.pipeline.producer_commit(p_state);
    p_state.advance();
    finish_half<C>(params, split, C::latent / 2, acc, factors, lses);
  });
}

template <class C>
__device__ __forceinline__ void pv_warpgroup(const WgmmaParams& params, SharedStorage<C>& shared) {
  ProbsBuffer& p_buffer = shared.p_buffer;
  PipelineState<C::stages> state;
  PipelineState<1> p_state;
  shared.splits.for_each([&](const Split& split) TURNOUT_INLINE {
    const int tiles = uniform(params.schedule.key_tiles(split.keys));
    shared.splits.release();
    typename C::Acc acc = {};
    for_each_tile(shared, shared.low_pipeline, state, tiles, [&](auto by_groups, int) TURNOUT_INLINE {
      const uint32_t thread = warpgroup_thread<C>();
      p_buffer.pipeline.consumer_wait(p_state);
      uint32_t probs[steps][4];
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        const uint4 words = p_buffer.probs[step][thread];
        memcpy(probs[step], &words, sizeof words);
      }
      p_buffer.factors(thread).apply(acc);
      const auto issue_parts = [&](int first, int end) TURNOUT_INLINE {
        fence_operand(acc);
        fence_operand(probs);
        const uint64_t values = shared.keys[state.index].mn_major_descriptor();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < steps; ++step) {
#pragma unroll
          for (int part = first; part < end; ++part) issue_pv<C>(acc, part, probs[step], values, step);
        }
        wgmma_commit();
      };
      issue_parts(by_groups.value ? 1 : 0, C::parts);
      p_buffer.pipeline.consumer_release(p_state);
      wgmma_wait<0>();
      if constexpr (by_groups.value) {
        fence_operand(probs);
#pragma unroll
        for (int step = 0; step < steps; ++step) {
          const float4 ratios = shared.significands[state.index].of(0, step);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float2 pair = Pair<C::type>::unpack(probs[step][i]);
            probs[step][i] = Pair<C::type>::pack(pair.x * (i < 2 ? ratios.x : ratios.z),
                                                 pair.y * (i < 2 ? ratios.y : ratios.w));
          }
        }
        issue_parts(0, 1);
        wgmma_wait<0>();
      }
      fence_operand(acc);
      shared.low_pipeline.consumer_release(state);
      p_state.advance();
    });
    const uint32_t thread = warpgroup_thread<C>();
    p_buffer.pipeline.consumer_wait(p_state);
    const RowFactors factors = p_buffer.factors(thread);
    float lses[2] = {float_from_bits(p_buffer.probs[0][thread].x),
                     float_from_bits(p_buffer.probs[0][thread].y)};
    p_buffer.pipeline.consumer_release(p_state);
    p_state.advance();
    finish_half<C>(params, split, 0, acc, factors, lses);
  });
}

template <class C>
__device__ __forceinline__ void producer_warpgroup(const WgmmaParams& params, SharedStorage<C>& shared) {
  constexpr Invariance built = C::invariant ? Invariance::always : Invariance::never;
  if constexpr (C::key_lists) {
    using Chosen = std::conditional_t<C::e8m0, E8m0Loader<C>, ListLoader<C>>;
    produce<false, built, ListLookup>(params, shared.search.start(), shared.splits, Chosen{{params, shared}});
  } else if (C::group_scales || params.problem.format == CacheFormat::e4m3) {
    produce<C::slow_paths, built>(params, shared.search.start(), shared.splits,
                                  Fp8Loader<C>{{params, shared}});
  } else {
    produce<C::slow_paths, built>(params, shared.search.start(), shared.splits, Loader<C>{params, shared});
  }
}

template <class C>
__global__ void __launch_bounds__(C::threads, 1) mla_kernel(const __grid_constant__ WgmmaParams params) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == C::threads - 1) shared.initialize();
  griddepcontrol_wait();
  shared.search.run(params.schedule);
  const int warpgroup = warp_index() / warpgroup_warps;
  if (warpgroup == 0) {
    setmaxnreg_dec<C::producer_registers>();
    producer_warpgroup(params, shared);
  } else if (warpgroup == 1) {
    setmaxnreg_inc<C::qk_registers>();
    qk_warpgroup(params, shared);
  } else {
    setmaxnreg_inc<C::pv_registers>();
    if (threadIdx.x == C::threads - 1) params.publish_merge_task(shared.search.start(), C::invariant);
    pv_warpgroup(params, shared);
  }
}

template <class C>
void launch_for(const AttentionCall& call) {
  launch_wgmma<mla_kernel<C>, SharedStorage<C>>("launching the MLA kernel", call,
                                                C::key_lists ? lists_tile : tile, C::threads);
}

template <bool GroupScales, bool Invariant>
void launch_bf16_512(const AttentionCall& call) {
  // One more kernel would save the other calls at most 3 us.
  if constexpr (!(GroupScales && Invariant)) {
    // A tile of one token's heads masks no key that it reads, so it needs no recomputation.
    const bool spreads = spread_segments_of(call.problem, call.device.multiprocessors * tile.rows) > 0;
    if (call.problem.heads % tile.rows == 0 && (spreads || !may_have_segments(call.problem)))
      return launch_for<Config<DType::bf16, 512, false, GroupScales, Invariant>>(call);
  }
  launch_for<Config<DType::bf16, 512, true, GroupScales, Invariant>>(call);
}

template <bool Invariant>
void launch_for_format(const AttentionCall& call) {
  if (call.problem.format == CacheFormat::e4m3_e8m0) return launch_for<ListsConfig<true, Invariant>>(call);
  if (takes_key_lists(call.problem)) return launch_for<ListsConfig<false, Invariant>>(call);
  if (call.problem.format == CacheFormat::e4m3_groups) return launch_bf16_512<true, Invariant>(call);
  launch_bf16_512<false, Invariant>(call);
}

}  // namespace

void run(const AttentionCall& call) {
  const AttentionProblem& problem = call.problem;
  if (problem.batch_invariant) return launch_for_format<true>(call);
  if (problem.dtype == DType::bf16 && problem.value_dim == 512) return launch_for_format<false>(call);
  with_dtype(problem.dtype, [&](auto type) {
    if (problem.value_dim != 512) return launch_for<Config<type.value, 256>>(call);
    launch_for<Config<DType::fp16, 512>>(call);
  });
}

}  // namespace turnout::gpu::sm90::mla
