#include <algorithm>
#include <cmath>
#include <vector>

#include "base/calls/moe.h"

namespace turnout::reference {
namespace {

using Vector = std::vector<double>;

struct Slot {
  int token;
  double gate;
};

/// Quantises an input to FP8 or int8, and back. The rule itself is in fp32, so every back end finds the same
/// codes.
void quantize_input(Vector& input, InputPrecision precision, DType fp8_dtype, const Array2d& static_scale,
                    int expert) {
  if (precision == InputPrecision::native) return;
  const bool fp8 = precision == InputPrecision::fp8;
  for (size_t first = 0; first < input.size(); first += fp8_input_group) {
    const size_t end = std::min(input.size(), first + fp8_input_group);
    float largest = 0;
    for (size_t i = first; i < end; ++i)
      largest = std::fmax(largest, std::fabs(static_cast<float>(input[i])));
    const float scale =
        fp8 ? fp8_input_scale(static_scale, expert, largest, fp8_dtype) : int8_input_scale(largest);
    for (size_t i = first; i < end; ++i) {
      const float scaled = static_cast<float>(input[i]) / scale;
      input[i] = static_cast<double>(fp8 ? nearest_fp8(scaled, fp8_dtype) : std::nearbyint(scaled)) * scale;
    }
  }
}

/// One expert's matrix times each input.
std::vector<Vector> gemm(const WeightData& weight, int expert, const std::vector<Vector>& inputs) {
  std::vector<Vector> outputs(inputs.size(), Vector(weight.rows));
#pragma omp parallel
  {
    Vector values(weight.columns);
#pragma omp for
    for (int row = 0; row < weight.rows; ++row) {
      for (int column = 0; column < weight.columns; ++column) {
        values[column] = weight.value<double>(expert, row, column);
      }
      for (size_t slot = 0; slot < inputs.size(); ++slot) {
        double sum = 0;
        for (int column = 0; column < weight.columns; ++column) sum += values[column] * inputs[slot][column];
        outputs[slot][row] = sum;
      }
    }
  }
  return outputs;
}

void add_expert(const MoeProblem& problem, TokenRows x, int expert, const std::vector<Slot>& slots,
                double* out) {
  const ExpertsData& experts = *problem.experts;
  std::vector<Vector> inputs(slots.size(), Vector(experts.hidden));
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    for (int i = 0; i < experts.hidden; ++i)
      inputs[slot][i] = load_float(x.row(slots[slot].token), problem.dtype, i);
    quantize_input(inputs[slot], experts.input_precision, experts.gate_up.fp8_dtype(),
                   experts.gate_up_input_scale, expert);
  }

  const std::vector<Vector> gate_up = gemm(experts.gate_up, expert, inputs);
  std::vector<Vector> intermediate(slots.size(), Vector(experts.intermediate));
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    const double gate = problem.gate_input ? slots[slot].gate : 1.0;
    for (int i = 0; i < experts.intermediate; ++i) {
      intermediate[slot][i] = experts.activate(expert, i, gate * gate_up[slot][experts.gate_row(i)],
                                               gate * gate_up[slot][experts.up_row(i)]);
    }
    quantize_input(intermediate[slot], experts.input_precision, experts.down.fp8_dtype(),
                   experts.down_input_scale, expert);
  }

  const std::vector<Vector> down = gemm(experts.down, expert, intermediate);
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    const double gate = problem.gate_input ? 1.0 : slots[slot].gate;
    double* row = out + int64_t{slots[slot].token} * experts.hidden;
    for (int i = 0; i < experts.hidden; ++i)
      row[i] += gate * (down[slot][i] + experts.down_bias.at_or(expert, i, 0));
  }
}

}  // namespace

void moe(const MoeProblem& problem, TokenRows x, const Choices& choices, double* out) {
  const ExpertsData& experts = *problem.experts;
  std::fill_n(out, int64_t{problem.tokens} * experts.hidden, 0.0);
  std::vector<std::vector<Slot>> slots(experts.count);
  for (int token = 0; token < problem.tokens; ++token) {
    for (int choice = 0; choice < problem.top_k; ++choice) {
      const int expert = experts.map.local(choices.id(token, choice));
      if (expert >= 0) slots[expert].push_back({token, choices.gate(token, choice)});
    }
  }
  for (int expert = 0; expert < experts.count; ++expert) {
    if (!slots[expert].empty()) add_expert(problem, x, expert, slots[expert], out);
  }
}

}  // namespace turnout::reference
