// The fp16 range check. A block is 16 warps, and each checks one token's result; memory bounds that. For the
// rare token that overflowed or underflowed, the whole block recomputes its slots in fp32, one weight at a
// time.
#include "gpu/moe/fp16_range/plan.h"

#include "gpu/dequant/fp32x8.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 16;
constexpr int threads = warps * warp_size;

struct RangeCheck {
  ExpertsData experts;
  Choices choices;
  TokenRows x;
  TokenRows first_result;
  TokenRows out;
  float* scratch;
  int tokens;
  int top_k;
  bool gate_input;
};

/// It is not finite if a value is not.
__device__ float mean_square(const uint16_t* row, int channels) {
  float sum = 0;
#pragma unroll 8
  for (int vector = lane_index(); vector < channels / 8; vector += warp_size) {
    const Fp32x8 values(reinterpret_cast<const uint4*>(row)[vector], DType::fp16);
    sum += values.dot(values);
  }
  return warp_sum(sum) / static_cast<float>(channels);
}

/// The square of the factor by which an error in every intermediate and slot output grows on its way to the
/// result. It is estimated from one weight a lane, and is NaN if a gate is not finite.
__device__ float squared_gain(const RangeCheck& call, int token) {
  const ExpertsData& experts = call.experts;
  const int lane = lane_index();
  const int samples = warp_size / call.top_k;
  const int expert = experts.map.local(call.choices.id(token, lane % call.top_k));
  float gain = 0;
  if (expert >= 0 && lane < samples * call.top_k) {
    gain = 1;
    if (experts.intermediate > 0 && !experts.fp8_inputs()) {
      const float weight = experts.down.value<float>(expert, lane * experts.hidden / warp_size,
                                                     lane * experts.intermediate / warp_size);
      gain += weight * weight * static_cast<float>(experts.intermediate);
    }
    const float gate = call.choices.gate(token, lane % call.top_k);
    gain *= !is_finite(gate) ? NAN : (call.gate_input ? 1 : gate * gate);
  }
  return warp_sum(gain) / static_cast<float>(samples);
}

__device__ bool is_out_of_range(const RangeCheck& call, int token) {
  const int hidden = call.experts.hidden;
  const float gain = squared_gain(call, token);
  const float result = mean_square(call.first_result.row(token), hidden);
  // The three constants are squares: of the error of a value that underflows; of 3.5e-4, a quarter of the
  // promised tolerance; and of twice the smallest fp16 subnormal.
  constexpr float underflow = 0x1p-48F / 12;
  const bool too_small = gain * underflow > fmaxf(result * 0x1p-23F, 0x1p-46F);
  if (is_finite(result) && !too_small) return false;
  // Padding often holds NaN or zeros, for which the first result is right.
  const float input = mean_square(call.x.row(token), hidden);
  return is_finite(input) && !std::isnan(gain) && (input > 0 || !is_finite(result));
}

/// Once the block has written `values`, quantises and dequantises them if the layer takes FP8 inputs.
__device__ void finish_inputs(const ExpertsData& experts, DType fp8, const Array2d& static_scales, int expert,
                              float* values, int count) {
  __syncthreads();
  if (!experts.fp8_inputs()) return;
  for (int first = thread_index() * fp8_input_group; first < count; first += threads * fp8_input_group) {
    const int end = min(first + fp8_input_group, count);
    float largest = 0;
    for (int i = first; i < end; ++i) largest = fmaxf(largest, fabsf(values[i]));
    const float scale = fp8_input_scale(static_scales, expert, largest, fp8);
    for (int i = first; i < end; ++i) values[i] = nearest_fp8(values[i] / scale, fp8) * scale;
  }
  __syncthreads();
}

__device__ __forceinline__ float row_dot(const WeightData& weight, int expert, int row, const float* inputs) {
  float sum = 0;
#pragma unroll 1
  for (int column = lane_index(); column < weight.columns; column += warp_size)
    sum = fmaf(weight.value<float>(expert, row, column), inputs[column], sum);
  return warp_sum(sum);
}

__device__ __forceinline__ void recompute(const RangeCheck& call, int token) {
  const ExpertsData& experts = call.experts;
  float* input = call.scratch + int64_t{blockIdx.x} * range_check_floats(experts);
  float* result = input + experts.hidden;
  float* intermediate = result + experts.hidden;
  for (int i = thread_index(); i < experts.hidden; i += threads) result[i] = 0;
#pragma unroll 1
  for (int choice = 0; choice < call.top_k; ++choice) {
    const int expert = experts.map.local(call.choices.id(token, choice));
    if (expert < 0) continue;
    const float gate = call.choices.gate(token, choice);
    const float input_gate = call.gate_input ? gate : 1;
    for (int i = thread_index(); i < experts.hidden; i += threads)
      input[i] = fp16_value(call.x.row(token)[i]);
    finish_inputs(experts, experts.gate_up.fp8_dtype(), experts.gate_up_input_scale, expert, input,
                  experts.hidden);
    for (int channel = warp_index(); channel < experts.intermediate; channel += warps) {
      const float up = input_gate * row_dot(experts.gate_up, expert, experts.up_row(channel), input);
      const float gating =
          experts.gated() ? input_gate * row_dot(experts.gate_up, expert, experts.gate_row(channel), input)
                          : up;
      if (lane_index() == 0) intermediate[channel] = experts.activate(expert, channel, gating, up);
    }
    finish_inputs(experts, experts.down.fp8_dtype(), experts.down_input_scale, expert, intermediate,
                  experts.intermediate);
    for (int row = warp_index(); row < experts.hidden; row += warps) {
      const float output =
          row_dot(experts.down, expert, row, intermediate) + experts.down_bias.at_or(expert, row, 0);
      if (lane_index() == 0) result[row] = fmaf(call.gate_input ? 1 : gate, output, result[row]);
    }
  }
  __syncthreads();
  for (int i = thread_index(); i < experts.hidden; i += threads)
    call.out.row(token)[i] = fp16_code(result[i]);
}

__device__ void copy_result(const RangeCheck& call, int token) {
  if (call.first_result.data == call.out.data) return;
  const auto* from = reinterpret_cast<const uint4*>(call.first_result.row(token));
  for (int vector = lane_index(); vector < call.experts.hidden / 8; vector += warp_size)
    reinterpret_cast<uint4*>(call.out.row(token))[vector] = from[vector];
}

__global__ void __launch_bounds__(threads) range_check_kernel(const __grid_constant__ RangeCheck call) {
  __shared__ bool out_of_range[warps];
  const int blocks = static_cast<int>(gridDim.x);
  for (int first = static_cast<int>(blockIdx.x); first < call.tokens; first += warps * blocks) {
    const int own_warp = warp_index();
    const int token = first + own_warp * blocks;
    const bool own = token < call.tokens && is_out_of_range(call, token);
    if (token < call.tokens && !own) copy_result(call, token);
    if (lane_index() == 0) out_of_range[own_warp] = own;
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < warps; ++warp) {
      if (out_of_range[warp]) recompute(call, first + warp * blocks);
    }
    __syncthreads();
  }
}

}  // namespace

void launch_range_check(const MoeCall& call, TokenRows first_result) {
  const MoeProblem& problem = call.problem;
  launch<range_check_kernel>(
      "launching the check of fp16's range",
      {range_check_blocks(problem, call.device), threads, 0, call.stream, Start::after_previous},
      RangeCheck{*problem.experts, call.choices, call.x, first_result, call.out,
                 call.region<float>(Region::accumulators), problem.tokens, problem.top_k,
                 problem.gate_input});
}

}  // namespace turnout::gpu
