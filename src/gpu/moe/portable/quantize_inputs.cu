// Quantises inputs to FP8 for 16-bit tensor cores: FP8 values, each exact in x's dtype, and their scales.
// A warp owns a group of 128 channels; memory bounds it.
#include "gpu/dequant/pairs.cuh"
#include "gpu/moe/portable/plan.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::portable {
namespace {

constexpr int warps = 8;

struct QuantizeParams {
  /// The fp32 intermediate by position, or null for x.
  const float* intermediate;
  TokenRows x;
  DType dtype;
  DType fp8;
  int columns;
  /// Slots if `by_slot`, else tokens.
  int rows;
  bool by_slot;
  int top_k;
  Choices choices;
  ExpertMap map;
  const int32_t* positions;
  Array2d static_scale;
  uint16_t* codes;
  float* scales;
};

/// As `nearest_fp8`, with no codes: the sum keeps only the bits that FP8 has room for.
__device__ float round_to_fp8(float value, DType fp8) {
  const bool fnuz = fp8 == DType::e4m3fnuz;
  const float magnitude = min_nan(fabsf(value), fnuz ? e4m3fnuz_max : e4m3_max);
  const float least_normal = fnuz ? 0x1p-7F : 0x1p-6F;
  const float shifter = fmaxf(float_from_bits(bits_of(magnitude) & infinity_bits), least_normal) * 0x1p20F;
  return copysignf(magnitude + shifter - shifter, value);
}

__device__ float4 read_four(const QuantizeParams& call, int token, int64_t row, int column) {
  if (column >= call.columns) return {0, 0, 0, 0};
  if (call.intermediate != nullptr)
    return load_cache_global(
        reinterpret_cast<const float4*>(call.intermediate + row * call.columns + column));
  const uint2 pairs = *reinterpret_cast<const uint2*>(call.x.row(token) + column);
  return {float_of(pairs.x & 0xFFFFU, call.dtype), float_of(pairs.x >> 16, call.dtype),
          float_of(pairs.y & 0xFFFFU, call.dtype), float_of(pairs.y >> 16, call.dtype)};
}

__device__ void quantize_row(const QuantizeParams& call, int index) {
  const int token = call.by_slot ? index / call.top_k : index;
  const int64_t row = call.by_slot ? call.positions[index] : index;
  if (row < 0) return;
  const int expert = call.by_slot ? call.map.local(call.choices.id(token, index % call.top_k)) : 0;
  const int groups = ceil_div(call.columns, fp8_input_group);
  for (int group = warp_index(); group < groups; group += static_cast<int>(blockDim.x) / warp_size) {
    const int column = group * fp8_input_group + 4 * lane_index();
    const float4 four = read_four(call, token, row, column);
    const float largest = max_over_lanes<1, warp_size>(
        fmaxf(fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w))), 0.0F));
    const float scale = fp8_input_scale(call.static_scale, expert, largest, call.fp8);
    const auto pair = [&](float low, float high) {
      return pack_as(call.dtype, round_to_fp8(low / scale, call.fp8), round_to_fp8(high / scale, call.fp8));
    };
    if (lane_index() == 0) call.scales[row * groups + group] = scale;
    if (column < call.columns)
      *reinterpret_cast<uint2*>(call.codes + row * call.columns + column) = {pair(four.x, four.y),
                                                                             pair(four.z, four.w)};
  }
}

__global__ void __launch_bounds__(warps* warp_size)
    quantize_kernel(const __grid_constant__ QuantizeParams call) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  for (int index = static_cast<int>(blockIdx.x); index < call.rows; index += static_cast<int>(gridDim.x))
    quantize_row(call, index);
}

}  // namespace

void launch_quantize(const MoeCall& call, GemmKind which) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  const bool first = which == GemmKind::gate_up;
  const bool by_slot = !first || quantizes_by_slot(experts);
  const QuantizeParams params{first ? nullptr : call.region<float>(Region::intermediate),
                              call.x,
                              problem.dtype,
                              (first ? experts.gate_up : experts.down).fp8_dtype(),
                              first ? experts.hidden : experts.intermediate,
                              by_slot ? problem.slots() : problem.tokens,
                              by_slot,
                              problem.top_k,
                              call.choices,
                              experts.map,
                              SortedSlots::of(call).positions,
                              first ? experts.gate_up_input_scale : experts.down_input_scale,
                              call.region<uint16_t>(Region::inputs),
                              quantized_scales(call, which)};
  const int threads = std::min(warps, ceil_div(params.columns, fp8_input_group)) * warp_size;
  launch<quantize_kernel>("launching the quantisation of FP8 inputs",
                          {grid_blocks(params.rows), threads, 0, call.stream, Start::early}, params);
}

}  // namespace turnout::gpu::portable
