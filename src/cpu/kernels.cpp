// The CPU rows of the kernel table.
#include <algorithm>
#include <array>

#include "cpu/cpu.h"

namespace turnout::cpu {
namespace {

void round_to_fp8(float* values, int count, const Array2d& static_scale, int expert) {
  for (int first = 0; first < count; first += fp8_input_group) {
    const int last = std::min(count, first + fp8_input_group);
    float largest = 0;
    for (int i = first; i < last; ++i) largest = std::max(largest, std::fabs(values[i]));
    const float scale = static_scale.at_or(expert, 0, fp8_input_scale(largest));
    for (int i = first; i < last; ++i) values[i] = e4m3_value(e4m3_code(values[i] / scale)) * scale;
  }
}

float dot(const WeightData& weight, int expert, int row, const float* input) {
  float sum = 0;
  for (int column = 0; column < weight.columns; ++column) {
    sum += weight.value<float>(expert, row, column) * input[column];
  }
  return sum;
}

void add_slot(const MoeCall& call, int token, int expert, float gate) {
  const ExpertsData& experts = *call.problem.experts;
  auto* input = call.region<float>(Region::inputs);
  auto* intermediate = call.region<float>(Region::intermediate);
  auto* sums = call.region<float>(Region::sums);
  const bool fp8 = experts.input_precision == InputPrecision::fp8;
  const float before = call.problem.gate_input ? gate : 1.0F;
  const float after = call.problem.gate_input ? 1.0F : gate;
  for (int i = 0; i < experts.hidden; ++i) input[i] = load_float(call.x.row(token), call.problem.dtype, i);
  if (fp8) round_to_fp8(input, experts.hidden, experts.gate_up_input_scale, expert);
#pragma omp parallel for
  for (int channel = 0; channel < experts.intermediate; ++channel) {
    intermediate[channel] = experts.activate(
        expert, channel, before * dot(experts.gate_up, expert, experts.gate_row(channel), input),
        before * dot(experts.gate_up, expert, experts.up_row(channel), input));
  }
  if (fp8) round_to_fp8(intermediate, experts.intermediate, experts.down_input_scale, expert);
#pragma omp parallel for
  for (int row = 0; row < experts.hidden; ++row) {
    sums[row] +=
        after * (dot(experts.down, expert, row, intermediate) + experts.down_bias.at_or(expert, row, 0));
  }
}

void run(const MoeCall& call) {
  if (call.router != nullptr) cpu::route(call.route_call());
  const ExpertsData& experts = *call.problem.experts;
  auto* sums = call.region<float>(Region::sums);
  for (int token = 0; token < call.problem.tokens; ++token) {
    std::fill_n(sums, experts.hidden, 0.0F);
    for (int choice = 0; choice < call.problem.top_k; ++choice) {
      const int expert = experts.map.local(call.choices.id(token, choice));
      if (expert >= 0) add_slot(call, token, expert, call.choices.gate(token, choice));
    }
    for (int i = 0; i < experts.hidden; ++i) call.out.row(token)[i] = half_code(sums[i], call.problem.dtype);
  }
}

const char* no_reason(const MoeProblem& /*problem*/, const DeviceFacts& /*device*/) { return nullptr; }

void lay_out(const MoeProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  layout.add<float>(Region::inputs, problem.experts->hidden);
  layout.add<float>(Region::intermediate, problem.experts->intermediate);
  layout.add<float>(Region::sums, problem.experts->hidden);
}

std::string describe(const MoeProblem& /*problem*/, const DeviceFacts& /*device*/) {
  return "one slot at a time, in scalar fp32";
}

constexpr std::array kernels{MoeKernel{"generic", no_reason, no_reason, lay_out, describe, run}};

}  // namespace

std::span<const MoeKernel> moe_kernels() { return kernels; }

}  // namespace turnout::cpu
