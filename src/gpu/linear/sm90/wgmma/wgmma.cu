// `linear` by wgmma, for dense weights and a few dozen tokens, and for transposed weights.
//
// Tile: up to 128 weight rows by 32 or 64 tokens. A cluster's blocks split K, and add their partial sums in a
//   fixed order through each other's shared memory.
// Warp roles: 1 or 2 consumer warpgroups; 1 producer loads weights and x by TMA; 1 prefetches weights to L2
//   while the previous kernel still runs.
// Shared memory: about 110 KiB, so that a small kernel's block fits beside this one.
// Bound: memory bandwidth, and L2's for the reads of x.
#include "gpu/linear/output.cuh"
#include "gpu/linear/sm90/placement.h"
#include "gpu/linear/sm90/wgmma/plan.h"
#include "gpu/pipeline/named_barrier.cuh"
#include "gpu/pipeline/pipeline.cuh"
#include "gpu/pipeline/prefetch.cuh"
#include "gpu/ptx/cluster.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"
#include "gpu/ptx/wgmma.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/runtime/shared_memory.cuh"
#include "gpu/runtime/tensor_map.h"

namespace turnout::gpu::sm90::linear_wgmma {
namespace {

enum class Barrier : uint8_t { consumers = 1 };

template <DType Type, int Tokens, bool Transposed>
struct Config {
  static constexpr DType type = Type;
  static constexpr int tokens = Tokens;
  static constexpr bool transposed = Transposed;
};

/// The stages follow this: in each, the weights and then x. Then come the partial sums.
struct alignas(1024) SharedStorage {
  Pipeline<max_stages> pipeline;
  /// The kernel before this one has ended.
  Mbarrier started;
  /// The cluster's partial sums of this block's tokens have arrived.
  Mbarrier summed;

  [[nodiscard]] __device__ uint8_t* stages() { return reinterpret_cast<uint8_t*>(this + 1); }
};

struct WorkTile {
  int matrix;
  int first_row;
  int first_token;
  int split;
  int first_step;
  int steps;
};

struct Params {
  /// Dimensions: bytes of a row, rows, matrices. A transposed weight's rows are its columns here.
  CUtensorMap weight_map;
  /// Dimensions: bytes of a row, tokens, matrices.
  CUtensorMap x_map;
  WeightData weight;
  Tiling tiling;
  int tokens;
  int stages;
  /// From the first stage. With K in one piece, they take the stages' place.
  int partials_offset;
  LinearOutput out;
  /// Its loads need not wait for the previous kernel.
  bool weight_ready;
  RowPrefetch prefetch;

  [[nodiscard]] __device__ WorkTile work_tile() const {
    const int block = static_cast<int>(blockIdx.x);
    const int split = block % tiling.splits;
    const int group = block / tiling.splits / tiling.token_groups;
    const int first_step = split * tiling.steps;
    return {group / tiling.row_groups,
            group % tiling.row_groups * tiling.rows,
            block / tiling.splits % tiling.token_groups * tiling.tokens,
            split,
            first_step,
            clamped(ceil_div(weight.columns, step_columns) - first_step, 0, tiling.steps)};
  }
};

template <class C>
__device__ __forceinline__ void run_producer(const Params& params, SharedStorage& shared,
                                             const WorkTile& work) {
  const Tiling& tiling = params.tiling;
  const uint64_t policy = tiling.token_groups > 1 ? evict_normal_policy() : evict_first_policy();
  const auto stage_of = [&](const PipelineState<max_stages>& state) TURNOUT_INLINE {
    return shared_address(shared.stages()) + state.index * tiling.stage_bytes();
  };
  const auto load_weights = [&](const PipelineState<max_stages>& state, int step) TURNOUT_INLINE {
    Mbarrier& full = shared.pipeline.full_barrier(state);
    const int byte = (work.first_step + step) * step_bytes;
    full.arrive_expect_tx(tiling.stage_bytes());
    if constexpr (C::transposed) {
      for (int row = 0; row < tiling.rows; row += warpgroup_rows) {
        tma_load(stage_of(state) + row * step_bytes, params.weight_map,
                 {2 * (work.first_row + row), byte / 2, work.matrix, 0}, full, policy);
      }
    } else {
      tma_load(stage_of(state), params.weight_map, {byte, work.first_row, work.matrix, 0}, full, policy);
    }
  };
  const int early_steps = params.weight_ready ? min(params.stages, work.steps) : 0;
  PipelineState<max_stages> state;
#pragma unroll 1
  for (int step = 0; step < early_steps; ++step, state.advance(params.stages))
    if (elect_one()) load_weights(state, step);
  griddepcontrol_wait();
  if (lane_index() == 0) shared.started.arrive();
  state = {};
#pragma unroll 1
  for (int step = 0; step < work.steps; ++step, state.advance(params.stages)) {
    shared.pipeline.producer_acquire(state);
    if (!elect_one()) continue;
    if (step >= early_steps) load_weights(state, step);
    tma_load(stage_of(state) + tiling.rows * step_bytes, params.x_map,
             {(work.first_step + step) * step_bytes, work.first_token, work.matrix, 0},
             shared.pipeline.full_barrier(state), evict_normal_policy());
  }
  // Memory will soon be idle, so the next kernel may start to prefetch.
  griddepcontrol_launch_dependents();
}

/// It stops once the real loads begin, or it would fetch again what they have evicted.
template <class C>
__device__ __forceinline__ void prefetch_weights(const Params& params, SharedStorage& shared,
                                                 const WorkTile& work) {
  const WeightData& weight = params.weight;
  const int rows = min(params.tiling.rows, weight.rows - work.first_row);
  if (const Array2d& bias = params.out.bias; bias.data != nullptr && bias.row_stride == 0) {
    prefetch_to_l2(address_of(bias, 0, work.first_row + lane_index() * rows / warp_size));
  }
  if (params.weight_ready && params.tiling.steps <= params.stages) return griddepcontrol_launch_dependents();
  // A cluster shares out whole rows. If they are transposed, all of a matrix's blocks share out its columns.
  const int lines = C::transposed ? weight.columns : rows;
  const int sharers = params.tiling.splits * (C::transposed ? params.tiling.row_groups : 1);
  const int sharer =
      work.split + (C::transposed ? work.first_row / params.tiling.rows * params.tiling.splits : 0);
  const int share = ceil_div(lines, sharers);
  const int first = min(sharer * share, lines);
  const uint8_t* from = C::transposed ? weight.values.row(work.matrix, 0) + 2 * first * weight.column_stride
                                      : weight.values.row(work.matrix, work.first_row + first);
  const bool done = work.first_token > 0 || params.prefetch.run(from, min(share, lines - first),
                                                                [&] { return shared.started.test_wait(0); });
  if (done) griddepcontrol_launch_dependents();
}

template <class C>
__device__ __forceinline__ void run_mainloop(const Params& params, SharedStorage& shared, int steps,
                                             float (&acc)[C::tokens / 2]) {
  const Tiling& tiling = params.tiling;
  const int warpgroup = uniform(thread_index() / warpgroup_size);
  PipelineState<max_stages> state;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, state.advance(params.stages)) {
    const uint32_t stage = shared_address(shared.stages()) + state.index * tiling.stage_bytes();
    // Rows past the tile's read x, and give sums that nothing uses.
    const uint32_t weights = stage + warpgroup * warpgroup_rows * step_bytes;
    const uint32_t x = stage + tiling.rows * step_bytes;
    shared.pipeline.consumer_wait(state);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < step_columns / 16; ++k) {
      if constexpr (C::transposed) {
        wgmma_ss_transposed_a<C::type>(acc, transposed_smem_descriptor(weights + 16 * k * step_bytes, 0),
                                       smem_descriptor(x + 32 * k), true);
      } else {
        wgmma_ss<C::type>(acc, smem_descriptor(weights + 32 * k), smem_descriptor(x + 32 * k), true);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operand(acc);
    shared.pipeline.consumer_release(state);
  }
}

/// Each block of the cluster adds and stores a share of the tile's tokens. Its partial sums lie by split,
/// pair of tokens and row. A thread takes two rows of every fourth pair.
class Epilogue {
 public:
  /// Starts the loads of the first biases.
  __device__ Epilogue(const Params& params, SharedStorage& shared, const WorkTile& work)
      : params_(params), shared_(shared), work_(work), biases_(biases_of(first_pair())) {}

  template <int Count>
  __device__ __forceinline__ void send(const float (&acc)[Count]) const {
    const Tiling& tiling = params_.tiling;
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const int row = thread_index() / warp_size * 16 + i % 2 * 8 + lane_index() / 4;
      const int pair = i / 2 * 4 + lane_index() % 4;
      const float2 sums{acc[2 * i], acc[2 * i + 1]};
      float2* to = partials(work_.split, pair & (pairs() - 1)) + row;
      if (row >= tiling.rows) continue;
      if (tiling.splits == 1) {
        *to = sums;
      } else {
        st_async(to, sums, shared_.summed, pair >> tiling.pair_bits);
      }
    }
  }

  __device__ __forceinline__ void store() {
#pragma unroll 1
    for (int pair = first_pair(); has(pair, 0); pair += 4) {
      const uint4 biases = biases_;
      biases_ = biases_of(pair + 4);
      float4 sums{};
#pragma unroll 2
      for (int split = 0; split < params_.tiling.splits; ++split) {
        const float4 part = *reinterpret_cast<const float4*>(partials(split, pair) + first_row());
        sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
      }
      const float values[4] = {sums.x, sums.y, sums.z, sums.w};
      const uint32_t bits[4] = {biases.x, biases.y, biases.z, biases.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (has(pair, i))
          store_output(params_.out, params_.out.index(token_of(pair, i), work_.matrix, row_of(i)), values[i],
                       bits[i]);
      }
    }
  }

 private:
  [[nodiscard]] __device__ int pairs() const { return 1 << params_.tiling.pair_bits; }
  [[nodiscard]] __device__ int first_pair() const { return thread_index() / warp_size % 4; }
  [[nodiscard]] __device__ int first_row() const {
    return thread_index() / warpgroup_size * warpgroup_rows + 2 * lane_index();
  }
  [[nodiscard]] __device__ float2* partials(int split, int pair) const {
    return reinterpret_cast<float2*>(shared_.stages() + params_.partials_offset) +
           (split * pairs() + pair) * params_.tiling.partial_stride();
  }

  /// Of a thread's four values.
  [[nodiscard]] __device__ int token_of(int pair, int i) const {
    return work_.first_token + 2 * (work_.split * pairs() + pair) + i % 2;
  }
  [[nodiscard]] __device__ int row_of(int i) const { return work_.first_row + first_row() + i / 2; }
  [[nodiscard]] __device__ bool has(int pair, int i) const {
    return pair < pairs() && first_row() < params_.tiling.rows && token_of(pair, i) < params_.tokens &&
           row_of(i) < params_.weight.rows;
  }

  [[nodiscard]] __device__ uint4 biases_of(int pair) const {
    if (params_.out.bias.data == nullptr) return {};
    const auto bias = [&](int i) TURNOUT_INLINE {
      return has(pair, i) ? bias_bits(params_.out, token_of(pair, i), row_of(i)) : 0;
    };
    return {bias(0), bias(1), bias(2), bias(3)};
  }

  const Params& params_;
  SharedStorage& shared_;
  const WorkTile& work_;
  uint4 biases_;
};

template <class C>
__device__ __forceinline__ void run_consumer(const Params& params, SharedStorage& shared,
                                             const WorkTile& work) {
  const Tiling& tiling = params.tiling;
  const auto sync_consumers = [&] {
    NamedBarrier(Barrier::consumers).sync(tiling.warpgroups() * warpgroup_size);
  };
  float acc[C::tokens / 2] = {};
  // The other blocks' barriers are ready after this.
  if (tiling.splits > 1) cluster_wait();
  griddepcontrol_wait();
  Epilogue epilogue(params, shared, work);
  run_mainloop<C>(params, shared, work.steps, acc);
  if (tiling.splits == 1) sync_consumers();
  epilogue.send(acc);
  if (tiling.splits == 1) {
    sync_consumers();
  } else {
    shared.summed.wait(0);
  }
  epilogue.store();
}

template <class C>
__global__ void __launch_bounds__(2 * warpgroup_size + 2 * warp_size, 2)
    linear_wgmma_kernel(const __grid_constant__ Params params) {
  auto& shared = tile_storage<SharedStorage>();
  const int consumers = params.tiling.warpgroups() * warpgroup_size;
  if (thread_index() == 0) {
    shared.pipeline.initialize(1, consumers);
    shared.started.initialize(1);
    shared.summed.initialize(1);
    shared.summed.arrive_expect_tx(C::tokens * params.tiling.rows * 4);
    fence_barrier_init();
    prefetch_tensor_map(params.weight_map);
    prefetch_tensor_map(params.x_map);
  }
  const WorkTile work = params.work_tile();
  __syncthreads();
  if (params.tiling.splits > 1) cluster_arrive_relaxed();
  const int role = warp_index() - consumers / warp_size;
  if (role < 0) return run_consumer<C>(params, shared, work);
  if (role == 0) return run_producer<C>(params, shared, work);
  prefetch_weights<C>(params, shared, work);
}

}  // namespace

void run(const LinearCall& call) {
  const LinearProblem& problem = call.problem;
  const WeightData& weight = *problem.weight;
  const Tiling tiling = Tiling::of(problem, call.device);
  const bool transposed = is_transposed(weight);
  const int64_t line_stride = transposed ? 2 * weight.column_stride : weight.values.row_stride;
  const int line_bytes = 2 * (transposed ? weight.rows : weight.columns);
  const int64_t matrix_stride = weight.experts > 1 ? weight.values.expert_stride : line_stride;
  const int partials_bytes = tiling.tokens * tiling.partial_stride() * 4;
  // With this, two blocks fit on an SM where there are more than SMs.
  const int pipeline_bytes = (tiling.blocks <= call.device.multiprocessors ? 112 : 108) * 1024 -
                             (tiling.splits > 1 ? partials_bytes : 0);
  const int stages = std::min({pipeline_bytes / tiling.stage_bytes(), max_stages, tiling.steps});
  const int partials_offset = tiling.splits > 1 ? stages * tiling.stage_bytes() : 0;
  const Params params{
      swizzled_tensor_map(weight.values.data,
                          {line_bytes, transposed ? weight.columns : weight.rows, weight.experts, 1},
                          {line_stride, matrix_stride, matrix_stride},
                          {step_bytes, transposed ? step_columns : tiling.rows, 1}),
      swizzled_tensor_map(call.x.data, {int64_t{2} * weight.columns, problem.tokens, weight.experts, 1},
                          {call.x.token_stride, weight.experts > 1 ? call.x.head_stride : call.x.token_stride,
                           call.x.token_stride},
                          {step_bytes, tiling.tokens, 1}),
      weight,
      tiling,
      problem.tokens,
      stages,
      partials_offset,
      call.out,
      call.weight_ready,
      RowPrefetch(line_bytes / 4 * 4, line_stride)};
  // A warpgroup reads 64 rows, whatever the tile has.
  const int overrun = std::max(tiling.warpgroups() * warpgroup_rows * step_bytes - tiling.stage_bytes(), 0);
  const int shared_bytes =
      std::max(stages * tiling.stage_bytes() + overrun, partials_offset + partials_bytes);
  const Launch shape{static_cast<int>(tiling.blocks),
                     tiling.warpgroups() * warpgroup_size + 2 * warp_size,
                     spreading_shared_bytes(call, tiling.blocks, sizeof(SharedStorage) + shared_bytes),
                     call.stream,
                     Start::early,
                     tiling.splits};
  with_dtype(problem.dtype, [&]<DType Type>(std::integral_constant<DType, Type>) {
    const auto start = [&]<int Tokens>() {
      constexpr const char* name = "launching the linear kernel";
      if (transposed) return launch<linear_wgmma_kernel<Config<Type, Tokens, true>>>(name, shape, params);
      launch<linear_wgmma_kernel<Config<Type, Tokens, false>>>(name, shape, params);
    };
    if (tiling.tokens == 32) return start.template operator()<32>();
    start.template operator()<64>();
  });
}

}  // namespace turnout::gpu::sm90::linear_wgmma
