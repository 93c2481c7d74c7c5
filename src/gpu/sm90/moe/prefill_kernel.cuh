// Prefill: many slots an expert, so the tensor cores bound it. One persistent launch runs both products.
//
// A job is 256 weight rows by up to 144 slots. Weights are wgmma's A operand, decoded in registers, and slots
// are its N, which follows each job's count in steps of 16. Two consumer warpgroups take 128 rows each. Of
// the four producer warps, one claims jobs from a counter, one loads weights by TMA, and two gather inputs by
// cp.async. Three to six stages take up to 216 KB of shared memory.
#pragma once

#include "gpu/runtime/launch.h"
#include "gpu/sm90/moe/prefill_epilogue.cuh"
#include "gpu/sm90/moe/prefill_overlapped.cuh"
#include "gpu/sm90/moe/prefill_producer.cuh"
#include "gpu/sm90/moe/prefill_promoted.cuh"

namespace turnout::gpu::sm90::prefill {

inline constexpr int threads = 3 * warpgroup_size;
inline constexpr int producer_warps = warpgroup_size / warp_size;
inline constexpr size_t max_shared_bytes = size_t{227} * 1024;
inline constexpr int producer_registers = 40;
inline constexpr int consumer_registers = 232;

/// A format's own file may name another.
template <class Decoder>
struct MainloopOf {
  using Type = std::conditional_t<Decoder::scaling == Scaling::promoted, PromotedMainloop<Decoder>,
                                  OverlappedMainloop<Decoder>>;
};

/// Calls `body` with the narrowest width that holds `count` slots, as an integral constant.
template <int MaxWidth, int Width = width_step, class Body>
__device__ __forceinline__ void with_width(int count, Body body) {
  if constexpr (Width < MaxWidth) {
    if (count > Width) return with_width<MaxWidth, Width + width_step>(count, body);
  }
  body(std::integral_constant<int, Width>{});
}

template <class Decoder>
__device__ __forceinline__ void consume(const Arguments& arguments, SharedStorage<Decoder>& shared,
                                        int warp) {
  RingCursor<Config<Decoder>::stages> at;
  shared.tickets.for_each([&](const Ticket& ticket) TURNOUT_INLINE {
    const Job& job = ticket;
    const Product& product = arguments.products[job.product];
    typename MainloopOf<Decoder>::Type mainloop(shared, at, product, job, warp);
    const int first_row =
        product.weight_row(job.row_tile, tile_row<Decoder>(job.product, warp / 4 * 4, 0, 0));
    // Rounding the intermediate to FP8 takes every warp.
    if (uniform(first_row) < 0 && !(Decoder::fp8_inputs && uniform(job.product) == 0)) {
      mainloop.skip();
    } else {
      const Epilogue<Decoder> epilogue(arguments, shared, ticket, warp);
      typename Epilogue<Decoder>::Stash stash;
      bool stored = false;
      with_width<Config<Decoder>::width>(uniform(job.count), [&](auto width) TURNOUT_INLINE {
        Sums<width.value> sums = {};
        mainloop.template multiply<width.value>(sums);
        stored = epilogue.template store<width.value>(sums, stash);
      });
      if (!stored) epilogue.store_stashed(stash);
    }
    __syncwarp();
    if (job.product == 0 && lane_index() == 0)
      add_release(&arguments.sorted.tiles()[job.slot_tile].progress, 1);
  });
}

template <class Decoder>
__device__ __forceinline__ void initialize_barriers(SharedStorage<Decoder>& shared) {
  using C = Config<Decoder>;
  for (int stage = 0; stage < C::stages; ++stage) {
    shared.stage_full[stage].initialize(1 + (gather_warps + (Decoder::windowed ? 1 : 0)) * warp_size);
    shared.stage_empty[stage].initialize(consumer_warps);
  }
  shared.tickets.initialize(consumer_warps + gather_warps + 1);
  shared.job_wanted.initialize(1);
  publish_barriers();
}

template <class Decoder>
__global__ void __launch_bounds__(threads, 1) prefill_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint8_t prefill_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage<Decoder>*>(prefill_bytes);
  if (threadIdx.x == 0) initialize_barriers(shared);
  if (threadIdx.x < 2) prefetch_tensor_map(arguments.products[threadIdx.x].map);
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int warp = warp_index();
  if (warp < producer_warps) {
    shrink_registers<producer_registers>();
    if (warp < gather_warps) {
      gather_inputs(arguments, shared, static_cast<int>(threadIdx.x));
    } else if (warp == gather_warps) {
      load_weights(arguments, shared);
    } else {
      claim_jobs(arguments, shared);
    }
  } else {
    grow_registers<consumer_registers>();
    consume(arguments, shared, warp - producer_warps);
  }
}

/// Instantiated in a file for each format, which bounds the time that any one file takes to compile.
template <class Decoder>
void launch_products(const MoeCall& call, const Arguments& arguments) {
  static_assert(sizeof(SharedStorage<Decoder>) <= max_shared_bytes);
  launch<prefill_kernel<Decoder>>(
      "launching the prefill kernel",
      {call.device.multiprocessors, threads, sizeof(SharedStorage<Decoder>), call.stream, Start::early},
      arguments);
}

}  // namespace turnout::gpu::sm90::prefill
