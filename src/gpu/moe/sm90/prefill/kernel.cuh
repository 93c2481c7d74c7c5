// MoE prefill: both GEMMs in one persistent launch, for many slots per expert.
//
// Tile: 256 weight rows, wgmma's A operand, dequantised in registers, by up to 144 slots, its N.
// Warp roles: two consumer warpgroups take 128 rows each and do their own epilogue. Of the producer
//   warpgroup, two warps gather inputs by cp.async, one loads weights by TMA, and one schedules.
//   Where `is_slot_major`, the consumers in slot_major/ swap wgmma's operands, and take up to 128 slots.
//   With 16-bit weights and many slots, two blocks form a cluster. They divide a slot tile, and each
//   multicasts half of its weights.
// Shared memory: three to six stages of weights, inputs and scales: up to 216 KiB, one block per SM.
// Bound: memory bandwidth while slot tiles are narrow, then the tensor cores.
#pragma once

#include "gpu/moe/sm90/prefill/epilogue.cuh"
#include "gpu/moe/sm90/prefill/mainloops/blockwise.cuh"
#include "gpu/moe/sm90/prefill/mainloops/overlapped.cuh"
#include "gpu/moe/sm90/prefill/mainloops/rescaled.cuh"
#include "gpu/moe/sm90/prefill/mainloops/shared_exponent.cuh"
#include "gpu/moe/sm90/prefill/producer.cuh"
#include "gpu/moe/sm90/prefill/scheduler.cuh"
#include "gpu/moe/sm90/prefill/slot_major/consumer.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/shared_memory.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
struct MainloopOf
    : std::conditional<Decoder::direct_scales, RescaledMainloop<Decoder>, OverlappedMainloop<Decoder>> {};
template <DType X>
struct MainloopOf<Fp8<X>> : std::type_identity<PromotedMainloop<Fp8<X>>> {};
template <DType X>
struct MainloopOf<Fp8<X, DType::e4m3>> : std::type_identity<BlockwiseMainloop<Fp8<X, DType::e4m3>>> {};
template <DType X>
struct MainloopOf<Mxfp4ToFp8<X>> : std::type_identity<SharedExponentMainloop<Mxfp4ToFp8<X>>> {};

/// Calls `body` with the narrowest width that holds `count` slots, as an integral constant.
/// A switch makes one jump, where a chain of tests would miss the instruction cache at each.
template <int MaxWidth, class Body>
__device__ __forceinline__ void with_width(int count, Body body) {
  const auto call = [&]<int Steps>() TURNOUT_INLINE {
    if constexpr (Steps * width_step <= MaxWidth)
      return body(std::integral_constant<int, Steps * width_step>{});
    __builtin_unreachable();
  };
  static_assert(MaxWidth <= 9 * width_step);
  // clang-format off
  switch (ceil_div(static_cast<unsigned>(count), width_step)) {
    case 1: return call.template operator()<1>();
    case 2: return call.template operator()<2>();
    case 3: return call.template operator()<3>();
    case 4: return call.template operator()<4>();
    case 5: return call.template operator()<5>();
    case 6: return call.template operator()<6>();
    case 7: return call.template operator()<7>();
    case 8: return call.template operator()<8>();
    case 9: return call.template operator()<9>();
    default: __builtin_unreachable();
  }
  // clang-format on
}

template <class Decoder>
__device__ __forceinline__ void run_consumer(const Params& params, SharedStorage<Decoder>& shared, int warp) {
  typename MainloopOf<Decoder>::type::State state;
  shared.queue.for_each([&](const WorkTile& work) TURNOUT_INLINE {
    const Gemm& gemm = params.gemms[uniform(work.gemm)];
    typename MainloopOf<Decoder>::type mainloop(shared, state, gemm, work, warp);
#pragma unroll 1
    for (int row_tile = uniform(work.first_tile); row_tile < uniform(work.end_tile); ++row_tile) {
      const bool in_bounds =
          gemm.in_bounds(row_tile, tile_row<Decoder>(uniform(work.gemm), warp / 4 * 4, 0, 0));
      // Quantising the intermediate takes every warp.
      if (!in_bounds && !(Decoder::fp8_inputs && uniform(work.gemm) == gate_up_gemm)) {
        mainloop.skip_tile(work);
        continue;
      }
      mainloop.start_tile(row_tile);
      Epilogue<Decoder> epilogue(params, shared, work, row_tile, warp);
      epilogue.fetch_biases();
      typename Epilogue<Decoder>::LocalCopy local;
      bool stored = false;
      with_width<Config<Decoder>::width>(uniform(work.count), [&](auto width) TURNOUT_INLINE {
        Accumulators<width.value> acc = {};
        mainloop.template multiply<width.value>(acc, {work, warp, local});
        epilogue.set_units(mainloop.units());
        stored = epilogue.template try_store<width.value>(mainloop, acc, local);
        // With no block of its own here, ptxas takes the pipeline's state for divergent.
        if constexpr (Config<Decoder>::has_output_stages) sync_wave();
      });
      if (!stored) epilogue.store_generic(local);
      // Within the epilogue, ptxas would take the pipeline's state for divergent.
      if (takes_output_stages<Decoder>(work)) mainloop.commit_output();
    }
  });
}

template <class Decoder>
__global__ void __launch_bounds__(Config<Decoder>::threads, 1)
    prefill_kernel(const __grid_constant__ Params params) {
  constexpr int producer_warps = warpgroup_size / warp_size;
  auto& shared = tile_storage<SharedStorage<Decoder>>();
  const bool in_cluster = params.in_cluster<Decoder>();
  if (threadIdx.x == 0) {
    shared.pipeline.initialize(1 + (gather_warps + (Decoder::staged_scales ? 1 : 0)) * warp_size,
                               consumer_warps * (warp_size + (in_cluster ? 1 : 0)));
    shared.queue.initialize(consumer_warps + gather_warps + 1);
    shared.work_wanted.initialize(1);
    if (Config<Decoder>::has_output_stages) {
      for (Mbarrier& barrier : shared.output_written) barrier.initialize(consumer_warps * warp_size);
      shared.stored_before = 0;
    }
    if (can_cluster(Decoder::bits)) {
      for (Mbarrier& barrier : shared.number_sent) barrier.initialize(1);
      shared.in_cluster = in_cluster;
    }
    fence_barrier_init();
  }
  if (threadIdx.x < 2) prefetch_tensor_map(params.gemms[threadIdx.x].map);
  __syncthreads();
  if (in_cluster) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
  if (threadIdx.x == 0) prefetch_first_stages<Decoder>(params);
  griddepcontrol_wait();
  if (params.watermarks == nullptr) griddepcontrol_launch_dependents();
  const int warp = warp_index();
  if (warp < producer_warps) {
    setmaxnreg_dec<Config<Decoder>::producer_registers>();
    if (warp < gather_warps) {
      gather_inputs(params, shared, static_cast<int>(threadIdx.x));
    } else if (warp == gather_warps) {
      load_weights(params, shared);
    } else {
      run_scheduler(params, shared);
    }
  } else {
    setmaxnreg_inc<Config<Decoder>::consumer_registers>();
    if constexpr (Config<Decoder>::slot_major) {
      slot_major::run_consumer(params, shared, warp - producer_warps);
    } else {
      run_consumer(params, shared, warp - producer_warps);
    }
  }
}

template <class Decoder>
void launch_kernel(const MoeCall& call, const Params& params) {
  constexpr DecoderFacts facts = decoder_facts(Decoder::format);
  static_assert(facts.staged_scale_bytes == Decoder::staged_scale_bytes &&
                    facts.takes_fp8_inputs == DecodesToFp8<Decoder::format, Decoder::dtype>,
                "This format's row in sm90/formats.h disagrees with its decoder.");
  launch<prefill_kernel<Decoder>>("launching the prefill kernel",
                                  {call.device.multiprocessors, Config<Decoder>::threads,
                                   sizeof(SharedStorage<Decoder>), call.stream, Start::early, params.cluster},
                                  params);
}

}  // namespace turnout::gpu::sm90::prefill

/// Compiles a format's kernels for both of x's dtypes. A second argument is the decoder's operand type.
#define TURNOUT_INSTANTIATE_PREFILL(format, ...)                                                             \
  namespace turnout::gpu::sm90::prefill {                                                                    \
  template void launch_kernel<FormatDecoder<format, DType::bf16 __VA_OPT__(, ) __VA_ARGS__>>(const MoeCall&, \
                                                                                             const Params&); \
  template void launch_kernel<FormatDecoder<format, DType::fp16 __VA_OPT__(, ) __VA_ARGS__>>(const MoeCall&, \
                                                                                             const Params&); \
  }
