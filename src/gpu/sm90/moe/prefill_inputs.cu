// A thread writes eight channels. Neither kernel needs the sort, so they run beside it, unless rounding by
// slot.
#include "gpu/sm90/moe/prefill_inputs.h"

#include "gpu/common/fp8_rounding.cuh"
#include "gpu/common/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/sm90/moe/prefill_plan.h"

namespace turnout::gpu::sm90::prefill {
namespace {

constexpr int threads = 128;
constexpr int group_vectors = fp8_input_group / 8;

struct Copy {
  TokenRows x;
  void* out;
  int rows;
  int row_vectors;
};

/// Calls `body(row, vector)` with whole warps, so `vector` may pass the row's end.
template <class Body>
__device__ void for_each_vector(const Copy& copy, Body body) {
  let_next_kernel_start();
#pragma unroll 2

  for (int first = 0; first < copy.row_vectors; first += threads)
    body(static_cast<int>(blockIdx.x), first + static_cast<int>(threadIdx.x));
  // The products wait for this kernel alone, so it must not end before the sort.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

template <int WeightBits>
__global__ void __launch_bounds__(threads) reorder_kernel(const __grid_constant__ Copy copy) {
  for_each_vector(copy, [&](int row, int vector) {
    if (vector >= copy.row_vectors) return;
    const auto* words = reinterpret_cast<const uint32_t*>(copy.x.row(row));
    const auto pair = [&](int t) {
      if constexpr (WeightBits == 8) {
        return __ldg(words + vector / 2 * 8 + 2 * t + vector % 2);
      } else {
        const uint32_t* first = words + vector / 4 * 16 + 4 * t + vector % 4 / 2;
        return __byte_perm(__ldg(first), __ldg(first + 2), vector % 2 == 0 ? 0x5410 : 0x7632);
      }
    };
    static_cast<uint4*>(copy.out)[int64_t{row} * copy.row_vectors + vector] = {pair(0), pair(1), pair(2),
                                                                               pair(3)};
  });
}

struct Rounding {
  Copy copy;
  float* scales;
  Array2d static_scale;
  /// Rows are slots, not tokens, and the rest is used.
  bool by_slot;
  Choices choices;
  ExpertMap map;
  int top_k;
};

template <DType Type>
__global__ void __launch_bounds__(threads) rounding_kernel(const __grid_constant__ Rounding rounding) {
  const Copy& copy = rounding.copy;
  int token = static_cast<int>(blockIdx.x);
  int expert = 0;
  if (rounding.by_slot) {
    wait_for_previous_kernel();
    token /= rounding.top_k;
    expert = rounding.map.local(rounding.choices.id(token, static_cast<int>(blockIdx.x) % rounding.top_k));
    if (expert < 0) return;
  }
  for_each_vector(copy, [&](int row, int vector) {
    const bool inside = vector < copy.row_vectors;
    const uint4 codes = inside ? __ldg(reinterpret_cast<const uint4*>(copy.x.row(token)) + vector) : uint4{};
    const float2 values[4] = {Pair<Type>::unpack(codes.x), Pair<Type>::unpack(codes.y),
                              Pair<Type>::unpack(codes.z), Pair<Type>::unpack(codes.w)};
    float largest = 0;
#pragma unroll
    for (const float2& pair : values) largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    const float scale =
        rounding.static_scale.at_or(expert, 0, fp8_input_scale(max_over_lanes<1, group_vectors>(largest)));
    if (!inside) return;
    const Fp8Rounding rounded(scale);
    static_cast<uint2*>(copy.out)[int64_t{row} * copy.row_vectors + vector] = {
        rounded.four(values[0].x, values[0].y, values[1].x, values[1].y),
        rounded.four(values[2].x, values[2].y, values[3].x, values[3].y)};
    if (vector % group_vectors == 0) {
      rounding.scales[int64_t{row} * ceil_div(copy.row_vectors, group_vectors) + vector / group_vectors] =
          scale;
    }
  });
}

Copy copy_of(const MoeCall& call) {
  return {call.x, call.region<void>(Region::inputs), input_rows(call.problem),
          call.problem.experts->hidden / 8};
}

constexpr const char* what = "launching the prefill kernel";

}  // namespace

void launch_reorder(const MoeCall& call, int weight_bits) {
  const Copy copy = copy_of(call);
  const Launch shape{copy.rows, threads, 0, call.stream, Start::early};
  if (weight_bits == 8) return launch<reorder_kernel<8>>(what, shape, copy);
  launch<reorder_kernel<4>>(what, shape, copy);
}

void launch_rounding(const MoeCall& call) {
  const ExpertsData& experts = *call.problem.experts;
  const Rounding rounding{copy_of(call),
                          call.region<float>(Region::input_scales),
                          experts.gate_up_input_scale,
                          rounds_by_slot(experts),
                          call.choices,
                          experts.map,
                          call.problem.top_k};
  with_dtype(call.problem.dtype, [&](auto type) {
    launch<rounding_kernel<type.value>>(what, {rounding.copy.rows, threads, 0, call.stream, Start::early},
                                        rounding);
  });
}

}  // namespace turnout::gpu::sm90::prefill
