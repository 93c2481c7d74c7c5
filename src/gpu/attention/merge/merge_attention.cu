// `merge_attention`'s kernel, which memory bounds. A warp owns a row, so it has read both inputs'
// log-sum-exps before it overwrites either.
#include "base/calls/attention.h"
#include "gpu/dequant/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 4;

__device__ float2 unpack(DType dtype, uint32_t pair) {
  return dtype == DType::bf16 ? Pair<DType::bf16>::unpack(pair) : Pair<DType::fp16>::unpack(pair);
}

struct MergedLse {
  float lse;
  float first_factor;
  float second_factor;
};

__device__ MergedLse merge_lses(float first, float second) {
  if (first == -INFINITY && second == -INFINITY) return {-INFINITY, 0, 0};
  const float largest = fmaxf(first, second);
  const float first_exp = expf(first - largest);
  const float second_exp = expf(second - largest);
  const float total = first_exp + second_exp;
  return {largest + logf(total), first_exp / total, second_exp / total};
}

__device__ void merge_row(const MergeCall& call, int token, int head) {
  float first_lse = 0;
  float second_lse = 0;
  if (lane_index() == 0) {
    first_lse = call.first.lse_of(token, head);
    second_lse = call.second.lse_of(token, head);
  }
  first_lse = shuffle(first_lse, 0);
  second_lse = shuffle(second_lse, 0);
  const MergedLse merged = merge_lses(first_lse, second_lse);
  if (lane_index() == 0 && call.out.lse != nullptr) call.out.lse_of(token, head) = merged.lse;
  const auto mix = [&](uint32_t first_pair, uint32_t second_pair) {
    const float2 first = unpack(call.dtype, first_pair);
    const float2 second = unpack(call.dtype, second_pair);
    return pack_as(call.dtype, merged.first_factor * first.x + merged.second_factor * second.x,
                   merged.first_factor * first.y + merged.second_factor * second.y);
  };
  for (int vector = lane_index(); vector < call.value_dim / 8; vector += warp_size) {
    const auto at = [&](const AttentionRows& rows) {
      return reinterpret_cast<uint4*>(rows.values.row(token, head)) + vector;
    };
    const uint4 first = first_lse == -INFINITY ? uint4{} : *at(call.first);
    const uint4 second = second_lse == -INFINITY ? uint4{} : *at(call.second);
    *at(call.out) = {mix(first.x, second.x), mix(first.y, second.y), mix(first.z, second.z),
                     mix(first.w, second.w)};
  }
}

__global__ void __launch_bounds__(warps* warp_size) merge_kernel(const __grid_constant__ MergeCall call) {
  for (int64_t row = int64_t{blockIdx.x} * warps + warp_index(); row < int64_t{call.tokens} * call.heads;
       row += int64_t{gridDim.x} * warps) {
    merge_row(call, static_cast<int>(row / call.heads), static_cast<int>(row % call.heads));
  }
}

}  // namespace

void merge(const MergeCall& call) {
  const int blocks = grid_blocks(ceil_div(int64_t{call.tokens} * call.heads, warps));
  launch<merge_kernel>("launching merge_attention",
                       {blocks, warps * warp_size, 0, call.stream, Start::after_previous}, call);
}

}  // namespace turnout::gpu
