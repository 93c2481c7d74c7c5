// Latent attention, dense and sparse: they differ only in where a key's row is looked up.
//
// A tile is 64 query rows (tokens x heads) by 64 keys. One warpgroup gathers, and widens an FP8 cache. A 64 x
// 512 output takes half the registers, so two warpgroups hold half the columns each. The first also scores,
// and hands its weights to the second thread by thread, as they lie in its registers.
//
// A cache with four scales a key is widened under the power of two of each scale, which is exact. What is
// left of a scale would have to be rounded, and spoil large scores, so a tile with any takes a slow path:
// `Remainders`.
//
// Shared memory holds the queries and two stages of keys, 72 KiB each at latent 512, and 9 KiB for the
// hand-over. Memory bounds it up to 64 rows a request, and the tensor cores from there.
#include "gpu/attention/sm90/epilogue.cuh"
#include "gpu/attention/sm90/mla/loader.cuh"

namespace turnout::gpu::sm90::mla {
namespace {

constexpr int producer_registers = 120;
constexpr int scorer_registers = 208;
constexpr int summer_registers = 176;

/// Over the blocks from `First` up to `End`.
template <class C, int First, int End>
__device__ __forceinline__ void start_scores(Scores& scores, SharedStorage<C>& shared, int stage, bool adds) {
  const uint64_t left = shared.queries.rows_operand();
  const uint64_t right = shared.keys[stage].rows_operand();
  wgmma_fence();
#pragma unroll
  for (int step = 4 * First; step < 4 * End; ++step) {
    const int bytes = C::Rows::step_bytes(step);
    wgmma_ss<C::type>(scores, advance_descriptor(left, bytes), advance_descriptor(right, bytes),
                      adds || step > 4 * First);
  }
}

/// Scores each group from `Group` on, and starts on the rope.
template <class C, int Group = 0>
__device__ __forceinline__ void score_by_groups(Scores& scores, SharedStorage<C>& shared, int stage) {
  start_scores<C, 2 * Group, 2 * Group + (Group < Remainders::groups ? 2 : 1)>(scores, shared, stage,
                                                                               Group > 0);
  if constexpr (Group < Remainders::groups) {
    wgmma_commit();
    float4 ratios[steps];
#pragma unroll
    for (int step = 0; step < steps; ++step) ratios[step] = shared.remainders[stage].of(Group, step);
    wgmma_wait<0>();
    fence_operand(scores);
#pragma unroll
    for (int step = 0; step < steps; ++step) Remainders::apply(ratios[step], scores, step);
    fence_operand(scores);
    score_by_groups<C, Group + 1>(scores, shared, stage);
  }
}

/// Starts to add 16 keys' values to one of the `C::parts` of a warpgroup's sums.
template <class C>
__device__ __forceinline__ void start_sums(typename C::Sums& sums, int part, const uint32_t (&weights)[4],
                                           uint64_t values, int step) {
  constexpr int count = C::latent / 4 / C::parts;
  wgmma_transposed<C::type>(
      reinterpret_cast<float(&)[count]>(sums[part * count]), weights,
      advance_descriptor(values, step * 16 * block_row_bytes + 2 * part * C::Rows::block_bytes));
}

/// Calls `body(by_groups, left)` as each of a piece's tiles becomes `full`. From the first with a remainder
/// on, the constant `by_groups` is true.
template <class C, class Body>
__device__ __forceinline__ void for_each_tile(const SharedStorage<C>& shared, Mbarrier (&full)[C::stages],
                                              PipelineState<C::stages>& at, int left, Body body) {
  for (; left > 0; --left, at.advance()) {
    full[at.index].wait(at.phase);
    if (C::grouped && shared.remainders[at.index].any()) break;
    body(std::false_type{}, left);
  }
  if constexpr (C::grouped) {
    for (; left > 0; --left, at.advance()) {
      full[at.index].wait(at.phase);
      body(std::true_type{}, left);
    }
  }
}

/// Within its warpgroup. With two paths there is no register to keep it in.
template <class C>
__device__ __forceinline__ uint32_t own_thread() {
  return (C::grouped ? reread_thread_index() : threadIdx.x) % warpgroup_size;
}

/// The scorer's half, which is the second, stores the log-sum-exps.
template <class C>
__device__ __forceinline__ void finish_half(const Wide& attention, const Piece& piece, int first_column,
                                            typename C::Sums& sums, RowFactors factors, float (&lses)[2]) {
  const auto store = [&](RowFactors last) TURNOUT_INLINE {
    store_piece<C::type>(attention, piece, warp_row(), first_column, sums, last,
                         first_column > 0 ? lses : nullptr);
  };
  if constexpr (C::careful) {
    finish_piece<attention_threads>(attention, piece, warp_row(), first_column, sums, factors, lses, store);
  } else {
    store(factors);
  }
}

template <class C>
__device__ __forceinline__ void score_and_sum(const Wide& attention, SharedStorage<C>& shared) {
  Handover& handover = shared.handover;
  PipelineState<C::stages> at;
  uint32_t handed = 0;
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
    const int tiles = uniform(attention.shares.key_tiles(piece.keys));
    Softmax<keys, C::type> softmax(attention, piece, warp_row());
    typename C::Sums sums = {};
    if (tiles == 0) shared.channel.release();
    for_each_tile(shared, shared.ring.full, at, tiles, [&](auto by_groups, int left) TURNOUT_INLINE {
      Scores scores = {};
      if constexpr (by_groups.value) {
        shared.late.full[at.index].wait(at.phase);
        score_by_groups(scores, shared, at.index);
      } else {
        start_scores<C, C::late_blocks, C::Rows::blocks>(scores, shared, at.index, false);
        shared.late.full[at.index].wait(at.phase);
        start_scores<C, 0, C::late_blocks>(scores, shared, at.index, true);
      }
      wgmma_commit();
      const KeyMask<keys> mask = shared.ring.masks[at.index];
      const uint32_t thread = own_thread<C>();
      handover.empty.wait(handed ^ 1);
      wgmma_wait<0>();
      fence_operand(scores);
      const RowFactors factors = softmax.template prepare<false>(attention, scores, mask);
      factors.apply(sums);
      fence_operand(sums);
      const uint64_t values = shared.keys[at.index].columns_operand(C::late_blocks);
      constexpr int own_groups = by_groups.value ? 2 : 1;
      uint32_t weights[steps][own_groups][4];
      // Each product runs under the next one's exponentials.
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        softmax.exponentiate(scores, step);
        uint32_t theirs[4];
        if constexpr (by_groups.value) {
          const Remainders& ratios = shared.remainders[at.index];
          ratios.apply(ratios.of(3, step), scores, step);
          softmax.pack(scores, step, weights[step][1]);
          ratios.apply(ratios.of(2, step), scores, step);
          softmax.pack(scores, step, weights[step][0]);
          ratios.apply(ratios.of(1, step), scores, step);
        } else {
          softmax.pack(scores, step, weights[step][0]);
        }
        softmax.pack(scores, step, theirs);
        handover.weights[step][thread] = {theirs[0], theirs[1], theirs[2], theirs[3]};
        if (step == steps - 1) {
          handover.set(thread, factors);
          handover.full.arrive();
        }
        fence_operand(weights[step]);
        wgmma_fence();
#pragma unroll
        for (int part = 0; part < C::parts; ++part)
          start_sums<C>(sums, part, weights[step][part % own_groups], values, step);
      }
      wgmma_commit();
      if (left == 1) shared.channel.release();
      wgmma_wait<0>();
      fence_operand(sums);
      shared.ring.empty[at.index].arrive();
      handed ^= 1;
    });
    float lses[2];
    const RowFactors factors =
        softmax.finish(attention, piece, warp_row(), attention.value_scale.of(0), lses);
    const uint32_t thread = own_thread<C>();
    handover.empty.wait(handed ^ 1);
    handover.set(thread, factors);
    if constexpr (C::careful) handover.weights[0][thread] = {bits_of(lses[0]), bits_of(lses[1]), 0, 0};
    handover.full.arrive();
    handed ^= 1;
    finish_half<C>(attention, piece, C::latent / 2, sums, factors, lses);
  });
}

template <class C>
__device__ __forceinline__ void sum_late_half(const Wide& attention, SharedStorage<C>& shared) {
  Handover& handover = shared.handover;
  PipelineState<C::stages> at;
  uint32_t handed = 0;
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
    const int tiles = uniform(attention.shares.key_tiles(piece.keys));
    shared.channel.release();
    typename C::Sums sums = {};
    for_each_tile(shared, shared.late.full, at, tiles, [&](auto by_groups, int /*left*/) TURNOUT_INLINE {
      const uint32_t thread = own_thread<C>();
      handover.full.wait(handed);
      uint32_t weights[steps][4];
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        const uint4 words = handover.weights[step][thread];
        memcpy(weights[step], &words, sizeof words);
      }
      handover.factors(thread).apply(sums);
      const auto start_parts = [&](int first, int end) TURNOUT_INLINE {
        fence_operand(sums);
        fence_operand(weights);
        const uint64_t values = shared.keys[at.index].columns_operand();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < steps; ++step) {
#pragma unroll
          for (int part = first; part < end; ++part) start_sums<C>(sums, part, weights[step], values, step);
        }
        wgmma_commit();
      };
      start_parts(by_groups.value ? 1 : 0, C::parts);
      handover.empty.arrive();
      wgmma_wait<0>();
      if constexpr (by_groups.value) {
        fence_operand(weights);
#pragma unroll
        for (int step = 0; step < steps; ++step) {
          const float4 ratios = shared.remainders[at.index].of(0, step);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float2 pair = Pair<C::type>::unpack(weights[step][i]);
            weights[step][i] = Pair<C::type>::pack(pair.x * (i < 2 ? ratios.x : ratios.z),
                                                   pair.y * (i < 2 ? ratios.y : ratios.w));
          }
        }
        start_parts(0, 1);
        wgmma_wait<0>();
      }
      fence_operand(sums);
      shared.late.empty[at.index].arrive();
      handed ^= 1;
    });
    const uint32_t thread = own_thread<C>();
    handover.full.wait(handed);
    const RowFactors factors = handover.factors(thread);
    float lses[2] = {float_from_bits(handover.weights[0][thread].x),
                     float_from_bits(handover.weights[0][thread].y)};
    handover.empty.arrive();
    handed ^= 1;
    finish_half<C>(attention, piece, 0, sums, factors, lses);
  });
}

template <class C>
__device__ __forceinline__ void gather_rows(const Wide& attention, SharedStorage<C>& shared) {
  if (C::grouped || attention.problem.format == CacheFormat::e4m3) {
    produce<C::careful>(attention, shared.search.start(), shared.channel, Fp8Loader<C>{{attention, shared}});
  } else {
    produce<C::careful>(attention, shared.search.start(), shared.channel, Loader<C>{attention, shared});
  }
}

template <class C>
__global__ void __launch_bounds__(attention_threads, 1) mla_kernel(const __grid_constant__ Wide attention) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == attention_threads - 1) shared.initialize();
  shared.search.run(attention.shares);
  const int warpgroup = warp_index() / warpgroup_warps;
  if (warpgroup == 0) {
    setmaxnreg_dec<producer_registers>();
    gather_rows(attention, shared);
  } else if (warpgroup == 1) {
    setmaxnreg_inc<scorer_registers>();
    score_and_sum(attention, shared);
  } else {
    setmaxnreg_inc<summer_registers>();
    if (threadIdx.x == attention_threads - 1) attention.record_cut(shared.search.start());
    sum_late_half(attention, shared);
  }
}

template <class C>
void launch_for(const AttentionCall& call) {
  launch_wide<mla_kernel<C>, SharedStorage<C>>("launching the MLA kernel", call, tile, attention_threads);
}

template <bool Grouped>
void launch_usual(const AttentionCall& call) {
  // A tile of one token's heads masks no key that it reads.
  if (call.problem.heads % tile.rows == 0 && !may_have_segments(call.problem))
    return launch_for<Config<DType::bf16, 512, false, Grouped>>(call);
  launch_for<Config<DType::bf16, 512, true, Grouped>>(call);
}

}  // namespace

void run(const AttentionCall& call) {
  if (call.problem.format == CacheFormat::e4m3_groups) return launch_usual<true>(call);
  with_dtype(call.problem.dtype, [&](auto type) {
    if (call.problem.value_dim != 512) return launch_for<Config<type.value, 256>>(call);
    if (type.value == DType::bf16) return launch_usual<false>(call);
    launch_for<Config<DType::fp16, 512>>(call);
  });
}

}  // namespace turnout::gpu::sm90::mla
