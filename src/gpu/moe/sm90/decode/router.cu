// A single token's norm, router's product, routing and sort, in one launch.
//
// Tile: a block takes 16 experts, and each of its warps 256 channels. The blocks are one cluster, and send
//   their logits to the first, which routes.
// Bound: latency. The weights are in registers before the previous kernel ends.
#include "gpu/moe/sm90/decode/plan.h"
#include "gpu/moe/sort/steps.cuh"
#include "gpu/norm/rms_norm.cuh"
#include "gpu/pipeline/prefetch.cuh"
#include "gpu/ptx/cluster.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/route/router.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::sm90::decode {
namespace {

constexpr int block_rows = 16;
constexpr int max_warps = max_router_threads / warp_size;

struct RouterParams {
  RouterProduct product;
  Router router;
  Sort sort;
  uint4* polled;
  int polled_vectors;
};

struct RouterStorage {
  float squares[max_warps];
  float products[max_warps][block_rows];
  float logits[router_blocks * block_rows];
  Mbarrier logits_sent;
};

/// A warp's channels of the block's rows. Quad g has rows g and g + 8, and its lane t vector t of each four.
class RouterWeights {
 public:
  __device__ __forceinline__ explicit RouterWeights(const RouterParams& params) {
    // An SM has few loads in flight, so straight from memory these would take 5 us and not 2.
    constexpr int line_columns = l2_line_bytes / 2;
    if (const int row = static_cast<int>(blockIdx.x) * block_rows + thread_index() % block_rows;
        row < params.router.experts) {
      for (int column = thread_index() / block_rows * line_columns; column < params.product.norm.columns;
           column += static_cast<int>(blockDim.x) / block_rows * line_columns)
        prefetch_to_l2(params.product.weight.row(row) + column);
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = static_cast<int>(blockIdx.x) * block_rows + i % 2 * 8 + lane_index() / 4;
      const int vector = thread_index() - lane_index() + i / 2 * 4 + lane_index() % 4;
      if (row < params.router.experts && vector < params.product.norm.columns / 8)
        codes_[i / 2][i % 2] =
            load_streaming(reinterpret_cast<const uint4*>(params.product.weight.row(row)) + vector);
    }
  }

  /// Lane l has vector l of the warp's inputs, so column j of the B operand has the j-th four. Each column
  /// takes its turn, and their sum is the product.
  template <DType Type>
  [[nodiscard]] __device__ __forceinline__ float2 times(uint4 inputs) const {
    float acc[2][4] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint4 x = lane_index() / 4 == j ? inputs : uint4{};
      const auto& [first, second] = codes_[j];
      mma<Type>(acc[0], {first.x, second.x, first.y, second.y}, x.x, x.y);
      mma<Type>(acc[1], {first.z, second.z, first.w, second.w}, x.z, x.w);
    }
    const auto row = [&](int i) TURNOUT_INLINE {
      return sum_over_lanes<1, 4>(acc[0][i] + acc[0][i + 1] + (acc[1][i] + acc[1][i + 1]));
    };
    return {row(0), row(2)};
  }

 private:
  uint4 codes_[8][2] = {};
};

/// Stores a logit in its dtype, and returns it as stored.
__device__ __forceinline__ float store_logit(const Array2d& logits, int expert, float value) {
  if (logits.dtype == DType::fp32) return static_cast<float*>(logits.data)[logits.index(0, expert)] = value;
  const uint32_t code = pack_as(logits.dtype, value, 0);
  static_cast<uint16_t*>(logits.data)[logits.index(0, expert)] = static_cast<uint16_t>(code);
  return float_of(code & 0xFFFFU, logits.dtype);
}

/// Two warps each route for themselves, since the gates take one as long as the sort takes the other.
__device__ __forceinline__ Choice routed(const RouterParams& params, RouterStorage& shared, bool is_padding) {
  Router router = params.router;
  router.logits = {shared.logits, DType::fp32, 0, 1};
  router.padding = {};
  shared.logits_sent.wait_for_cluster(0);
  const Choice choice = route_token<router_blocks * block_rows / warp_size>(router, 0);
  return is_padding ? Choice{-1, 0} : choice;
}

template <DType Type>
__global__ void __maxnreg__(104) router_kernel(const __grid_constant__ RouterParams params) {
  __shared__ RouterStorage shared;
  const RouterProduct& product = params.product;
  const int threads = static_cast<int>(blockDim.x);
  const int rank = static_cast<int>(blockIdx.x);
  const int warp = warp_index();
  if (thread_index() == 0) {
    shared.logits_sent.initialize(1);
    shared.logits_sent.arrive_expect_tx(params.router.experts * 4);
    fence_barrier_init();
  }
  __syncwarp();
  cluster_arrive_relaxed();
  const RouterWeights weights(params);
  const int expert = rank * block_rows + thread_index();
  const bool has_expert = thread_index() < block_rows && expert < params.router.experts;
  if (has_expert && product.bias.data != nullptr) prefetch_to_l2(address_of(product.bias, 0, expert));
  if (rank == 0 && warp == 0) prefetch_bytes(product.norm.weight, int64_t{2} * product.norm.columns);
  RowNorm<Type, false, 1> norm(product.norm, 0, thread_index(), threads);
  cluster_wait();
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  norm.start_loads();
  const uint32_t bias = has_expert && product.bias.data != nullptr ? float_bits(product.bias, 0, expert) : 0;
  const bool is_padding = params.router.is_padding(0);
  // The first block has enough to do.
  for (int at = (rank - 1) * threads + thread_index(); rank > 0 && at < params.polled_vectors;
       at += (router_blocks - 1) * threads)
    params.polled[at] = {~0U, ~0U, ~0U, ~0U};
  const float own = norm.warp_squares();
  if (lane_index() == 0) shared.squares[warp] = own;
  __syncthreads();
  float squares = 0;
#pragma unroll
  for (int other = 0; other < max_warps; ++other)
    squares += other * warp_size < threads ? shared.squares[other] : 0;
  uint4 inputs{};
  norm.finish(squares, [&](int /*offset*/, uint4 sum, uint4 result) TURNOUT_INLINE {
    inputs = result;
    if (rank == router_blocks - 1) store_norm(product.norm, 0, thread_index(), sum, result);
  });
  const float2 products = weights.times<Type>(inputs);
  if (lane_index() % 4 < 2)
    shared.products[warp][lane_index() % 4 * 8 + lane_index() / 4] =
        lane_index() % 4 == 0 ? products.x : products.y;
  __syncthreads();
  if (has_expert) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < max_warps; ++other)
      sum += other * warp_size < threads ? shared.products[other][thread_index()] : 0;
    const float logit = store_logit(params.router.logits, expert, sum + float_of(bias, product.bias.dtype));
    st_async(&shared.logits[expert], logit, shared.logits_sent, 0);
  }
  __syncwarp();
  const bool is_slot = lane_index() < params.router.top_k;
  if (rank == 0 && warp == 0) {
    const Choice choice = routed(params, shared, is_padding);
    place_single_token(params.sort, is_slot ? params.sort.map.local(choice.id) : -1);
  } else if (rank == 0 && warp == 1) {
    const Choice choice = routed(params, shared, is_padding);
    if (is_slot) params.sort.choices.set(0, lane_index(), choice.id, choice.gate);
  }
}

}  // namespace

void launch_router(const MoeCall& call, std::span<uint8_t> polled) {
  const RouterParams params{*call.router_product, *call.router, Sort(call, tile_shape, 1),
                            reinterpret_cast<uint4*>(polled.data()),
                            static_cast<int>(polled.size() / sizeof(uint4))};
  const Launch shape{router_blocks,
                     std::max(round_up(call.problem.experts->hidden / 8, warp_size), 2 * warp_size),
                     0,
                     call.stream,
                     Start::early,
                     router_blocks};
  with_dtype(call.problem.dtype,
             [&](auto type) { launch<router_kernel<type.value>>("launching the router", shape, params); });
}

}  // namespace turnout::gpu::sm90::decode
