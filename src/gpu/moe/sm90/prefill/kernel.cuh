// Prefill: many slots an expert, so the tensor cores bound it. One persistent launch runs both products.
//
// A tile is 256 weight rows by up to 144 slots, and a job one tile or a few short ones. Weights are wgmma's A
// operand, decoded in registers, and slots are its N, which follows each job's count in steps of 16. Two
// consumer warpgroups take 128 rows each. Of the four producer warps, one claims jobs from a counter, one
// loads weights by TMA, and two gather inputs by cp.async. Three to six stages take up to 216 KB of shared
// memory.
#pragma once

#include "gpu/moe/sm90/prefill/epilogue.cuh"
#include "gpu/moe/sm90/prefill/mainloops/blockwise.cuh"
#include "gpu/moe/sm90/prefill/mainloops/overlapped.cuh"
#include "gpu/moe/sm90/prefill/mainloops/promoted.cuh"
#include "gpu/moe/sm90/prefill/producer.cuh"
#include "gpu/moe/sm90/prefill/scheduler.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/shared_memory.cuh"

namespace turnout::gpu::sm90::prefill {

inline constexpr int threads = 3 * warpgroup_size;
inline constexpr int producer_warps = warpgroup_size / warp_size;
inline constexpr int producer_registers = 40;
inline constexpr int consumer_registers = 232;

/// A format's own file may name another.
template <class Decoder>
struct MainloopOf {
  using Type = std::conditional_t<Decoder::scaling == Scaling::promoted, PromotedMainloop<Decoder>,
                                  OverlappedMainloop<Decoder>>;
};

template <DType X>
struct MainloopOf<Fp8<X, DType::e4m3>> {
  using Type = CoarseMainloop<Fp8<X, DType::e4m3>>;
};

/// Calls `body` with the narrowest width that holds `count` slots, as an integral constant.
/// A switch makes one jump, where a chain of tests would miss the instruction cache at each.
template <int Most, class Body>
__device__ __forceinline__ void with_width(int count, Body body) {
  const auto call = [&]<int Steps>() TURNOUT_INLINE {
    if constexpr (Steps * width_step <= Most) return body(std::integral_constant<int, Steps * width_step>{});
    __builtin_unreachable();
  };
  static_assert(Most <= 9 * width_step);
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
__device__ __forceinline__ void consume(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                        int warp) {
  PipelineState<Config<Decoder>::stages> at;
  shared.tickets.for_each([&](const Ticket& ticket) TURNOUT_INLINE {
    const Job& job = ticket;
    const Gemm& product = arguments.products[uniform(job.product)];
    typename MainloopOf<Decoder>::Type mainloop(shared, at, product, job, warp);
#pragma unroll 1
    for (int row_tile = uniform(job.first_tile); row_tile < uniform(job.end_tile); ++row_tile) {
      const bool inside =
          product.holds(row_tile, tile_row<Decoder>(uniform(job.product), warp / 4 * 4, 0, 0));
      // Rounding the intermediate to FP8 takes every warp.
      if (!inside && !(Decoder::fp8_inputs && uniform(job.product) == 0)) {
        mainloop.skip();
        continue;
      }
      mainloop.aim(row_tile);
      Epilogue<Decoder> epilogue(arguments, shared, ticket, row_tile, warp);
      if (!Decoder::fp8_inputs) epilogue.fetch_biases();
      typename Epilogue<Decoder>::Stash stash;
      bool stored = false;
      with_width<Config<Decoder>::width>(uniform(job.count), [&](auto width) TURNOUT_INLINE {
        Sums<width.value> sums = {};
        mainloop.template multiply<width.value>(sums);
        if (Decoder::fp8_inputs) epilogue.fetch_biases();
        stored = epilogue.template store<width.value>(sums, stash);
      });
      if (!stored) epilogue.store_stashed(stash);
    }
  });
}

template <class Decoder>
__device__ __forceinline__ void initialize_barriers(SharedStorage<Decoder>& shared) {
  using C = Config<Decoder>;
  for (int stage = 0; stage < C::stages; ++stage) {
    shared.stage_full[stage].initialize(1 + (gather_warps + (Decoder::staged_scales ? 1 : 0)) * warp_size);
    shared.stage_empty[stage].initialize(consumer_warps * warp_size);
  }
  shared.tickets.initialize(consumer_warps + gather_warps + 1);
  shared.job_wanted.initialize(1);
  fence_barrier_init();
}

template <class Decoder>
__global__ void __launch_bounds__(threads, 1) prefill_kernel(const __grid_constant__ Arguments arguments) {
  auto& shared = tile_storage<SharedStorage<Decoder>>();
  if (threadIdx.x == 0) initialize_barriers(shared);
  if (threadIdx.x < 2) prefetch_tensor_map(arguments.products[threadIdx.x].map);
  __syncthreads();
  if (threadIdx.x == 0) guess_first_job<Decoder>(arguments);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int warp = warp_index();
  if (warp < producer_warps) {
    setmaxnreg_dec<producer_registers>();
    if (warp < gather_warps) {
      gather_inputs(arguments, shared, static_cast<int>(threadIdx.x));
    } else if (warp == gather_warps) {
      load_weights(arguments, shared);
    } else {
      claim_jobs(arguments, shared);
    }
  } else {
    setmaxnreg_inc<consumer_registers>();
    consume(arguments, shared, warp - producer_warps);
  }
}

/// Instantiated in a file for each format, which bounds the time that any one file takes to compile.
template <class Decoder>
void launch_products(const MoeCall& call, const Arguments& arguments) {
  launch<prefill_kernel<Decoder>>(
      "launching the prefill kernel",
      {call.device.multiprocessors, threads, sizeof(SharedStorage<Decoder>), call.stream, Start::early},
      arguments);
}

}  // namespace turnout::gpu::sm90::prefill
