#include <vector>

#include "base/activation.h"
#include "base/calls/linear.h"

namespace turnout::reference {
namespace {

void read_input(const LinearCall& call, int token, int matrix, std::vector<double>& input) {
  if (call.problem.step == InputStep::norm) return rms_norm(call.norm, token, input.data());
  const int columns = call.problem.weight->columns;
  const auto x = [&](int i) -> double {
    return load_float(call.x.row(token, matrix), call.problem.dtype, i);
  };
  for (int i = 0; i < columns; ++i)
    input[i] = call.problem.step == InputStep::silu_mul ? ActivationData{}.gated(x(i), x(columns + i)) : x(i);
}

}  // namespace

void linear(const LinearCall& call, double* out) {
  const WeightData& weight = *call.problem.weight;
  std::vector<double> input(weight.columns);
  for (int token = 0; token < call.problem.tokens; ++token) {
    for (int matrix = 0; matrix < weight.experts; ++matrix, out += weight.rows) {
      read_input(call, token, matrix, input);
#pragma omp parallel for
      for (int row = 0; row < weight.rows; ++row) {
        double sum = call.out.bias.at_or(token, row, 0);
        for (int i = 0; i < weight.columns; ++i) sum += weight.value<double>(matrix, row, i) * input[i];
        out[row] = sum;
      }
    }
  }
}

}  // namespace turnout::reference
