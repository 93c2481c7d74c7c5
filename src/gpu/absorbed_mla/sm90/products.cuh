// The kernels before and after attention. Each block holds its part of a head's weights in registers before
// the previous kernel has ended.
#pragma once

#include "gpu/absorbed_mla/sm90/params.cuh"
#include "gpu/cache/prepare.cuh"
#include "gpu/ptx/cache_hints.cuh"

namespace turnout::gpu::sm90::absorbed_mla {

/// One block does a token's `rope_write_mla`: two warps take the latent, one the key's rope part, and the
/// others the queries'.
template <DType Type>
__device__ __forceinline__ void write_token(const Params& params, int token) {
  constexpr int rope_vectors = row_vectors - latent_vectors;
  constexpr int first_query = latent_vectors + warp_size;
  const CacheWrite& write = params.write;
  const int which = thread_index() < latent_vectors ? 0 : (thread_index() < first_query ? 1 : 2);
  const CachePart& part = write.parts[uniform(which)];
  const int vector = which == 0 ? thread_index() : thread_index() % rope_vectors;
  const int head =
      which == 0 ? 0 : (thread_index() - (which == 1 ? latent_vectors : first_query)) / rope_vectors;
  if (part.norm != nullptr) prefetch_to_l2(part.norm + 8 * vector);
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int slot = write.slot(token);
  const uint4 codes = prepared_vector<Type>(
      write, part,
      {token, min(head, part.heads - 1), vector, warp_size, which > 0 ? write.rotation.row_of(token) : 0});
  if (head >= part.heads) return;
  if (which == 2) {
    params.query(token, head)[latent_vectors + vector] = codes;
  } else if (slot >= 0) {
    const int page = params.page_size.divide(slot);
    reinterpret_cast<uint4*>(part.to.row(page, slot - page * write.page_size))[vector] = codes;
  }
}

/// Of a token's blocks, the first writes the cache. Each other takes 64 columns of one head's absorbed query,
/// and a thread four channels of eight of those.
template <DType Type>
__global__ void __launch_bounds__(threads) absorb_kernel(const __grid_constant__ Params params) {
  constexpr int vectors = latent_vectors / head_blocks;
  __shared__ float4 sums[warps][2 * vectors];
  const int token_blocks = 1 + params.problem.heads * head_blocks;
  const int token = static_cast<int>(blockIdx.x) / token_blocks;
  const int block = static_cast<int>(blockIdx.x) - token * token_blocks - 1;
  if (block < 0) return write_token<Type>(params, token);
  const int head = block / head_blocks;
  const int first_vector = block % head_blocks * vectors;
  const int quad = thread_index() / vectors;
  uint4 weights[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    weights[i] = load_streaming(reinterpret_cast<const uint4*>(params.key_up.row(head, 4 * quad + i)) +
                                first_vector + thread_index() % vectors);
  }
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const uint2 codes = reinterpret_cast<const uint2*>(params.q_nope.row(token, head))[quad];
  const Fp32x8 q({codes.x, codes.y, 0, 0}, Type);
  Fp32x8 sum;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.add(q.values[i], Fp32x8(weights[i], Type));
#pragma unroll
  for (float& value : sum.values) value = sum_over_lanes<vectors, warp_size>(value);
  if (lane_index() < vectors) {
    const float* own = sum.values;
    sums[thread_index() / warp_size][2 * lane_index()] = {own[0], own[1], own[2], own[3]};
    sums[thread_index() / warp_size][2 * lane_index() + 1] = {own[4], own[5], own[6], own[7]};
  }
  __syncthreads();
  if (thread_index() >= 4 * vectors) return;
  float2 total{};
#pragma unroll
  for (const auto& of_warp : sums) {
    const float2 pair = reinterpret_cast<const float2*>(of_warp)[thread_index()];
    total = {total.x + pair.x, total.y + pair.y};
  }
  reinterpret_cast<uint32_t*>(params.query(token, head) + first_vector)[thread_index()] =
      Pair<Type>::pack(total.x, total.y);
}

/// A thread's vector of a head's result over every `step`-th split: unnormalised, in base 2.
struct Merged {
  Fp32x8 acc;
  float max = lowest_score;
  float sum = 0;

  template <DType Type>
  __device__ __forceinline__ void add(const Params& params, int first, int end, int step, int vector) {
    // One batch covers 1,536 keys.
    constexpr int batch = 12;
#pragma unroll 1
    for (; first < end; first += batch * step) {
      uint4 rows[batch];
      float lses[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int index = first + i * step;
        lses[i] = index < end ? params.lses[index] : -INFINITY;
        rows[i] = index < end ? params.partials[index * latent_vectors + vector] : uint4{};
      }
      const float old_max = max;
#pragma unroll
      for (const float lse : lses) max = fmaxf(max, lse);
      const float rescale = fast_exp2(old_max - max);
      sum *= rescale;
#pragma unroll
      for (float& value : acc.values) value *= rescale;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const float factor = fast_exp2(lses[i] - max);
        sum += factor;
        acc.add(factor, Fp32x8(rows[i], Type));
      }
    }
  }
};

/// A block merges one head's partial results, and takes 16 channels of its value: two for each warp.
template <DType Type>
__global__ void __launch_bounds__(threads, 2) value_kernel(const __grid_constant__ Params params) {
  constexpr int groups = threads / latent_vectors;
  __shared__ float4 accs[groups][2][latent_vectors];
  __shared__ float2 totals[groups];
  griddepcontrol_launch_dependents();
  const int row = static_cast<int>(blockIdx.x) / head_blocks;
  const int token = row / params.problem.heads;
  const int head = row - token * params.problem.heads;
  const int pair = static_cast<int>(blockIdx.x) % head_blocks * warps + thread_index() / warp_size;
  uint4 weights[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    weights[i / 2][i % 2] =
        load_streaming(reinterpret_cast<const uint4*>(params.value_up.row(head, 2 * pair + i / 2)) +
                       i % 2 * warp_size + lane_index());
  }
  const int splits = min(ceil_div(TokenKeys::of(params, token).count, tile_keys), params.splits);
  const int first = params.partial_index(token, head, 0);
  const int group = thread_index() / latent_vectors;
  const int vector = thread_index() % latent_vectors;
  griddepcontrol_wait();
  Merged merged;
  merged.add<Type>(params, first + group, first + splits, groups, vector);
  const float* own = merged.acc.values;
  accs[group][0][vector] = {own[0], own[1], own[2], own[3]};
  accs[group][1][vector] = {own[4], own[5], own[6], own[7]};
  if (vector == 0) totals[group] = {merged.max, merged.sum};
  __syncthreads();

  float max = lowest_score;
#pragma unroll
  for (const float2& each : totals) max = fmaxf(max, each.x);
  Fp32x8 mixed[2];
  float sum = 0;
#pragma unroll
  for (int other = 0; other < groups; ++other) {
    const float factor = fast_exp2(totals[other].x - max);
    sum = fmaf(factor, totals[other].y, sum);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = half * warp_size + lane_index();
      mixed[half].add(factor, {accs[other][0][at], accs[other][1][at]});
    }
  }
  const float scale = sum == 0 ? 0 : fast_reciprocal(sum);
  const auto channel = [&](int i) TURNOUT_INLINE {
    return scale * sum_over_lanes<1, warp_size>(mixed[0].dot({weights[i][0], Type}) +
                                                mixed[1].dot({weights[i][1], Type}));
  };
  const uint32_t codes = Pair<Type>::pack(channel(0), channel(1));
  if (lane_index() == 0) reinterpret_cast<uint32_t*>(params.out.row(token, head))[pair] = codes;
}

}  // namespace turnout::gpu::sm90::absorbed_mla
