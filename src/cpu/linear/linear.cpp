// `linear`, one value at a time.
#include "base/calls/linear.h"
#include "base/activation.h"
#include "cpu/kernel_rows.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

void lay_out(const LinearProblem& /*problem*/, const DeviceFacts& /*device*/, WorkspaceLayout& /*layout*/) {}

std::string describe(const LinearProblem& /*problem*/, const DeviceFacts& /*device*/) {
  return "the product in fp32";
}

void run(const LinearCall& call, const InstructionSet& /*instructions*/) {
  const WeightData& weight = *call.problem.weight;
  parallel_rows(weight.experts * weight.rows, weight.columns + 1, [&](int index) {
    const int matrix = index / weight.rows;
    const int row = index % weight.rows;
    for (int token = 0; token < call.problem.tokens; ++token) {
      float sum = call.out.bias.at_or(token, row, 0);
      for (int i = 0; i < weight.columns; ++i)
        sum += weight.value<float>(matrix, row, i) *
               load_float(call.x.row(token, matrix), call.problem.dtype, i);
      const int64_t at = call.out.index(token, matrix, row);
      if (call.out.dtype == DType::fp32) {
        static_cast<float*>(call.out.data)[at] = sum;
      } else {
        static_cast<uint16_t*>(call.out.data)[at] = half_code(sum, call.out.dtype);
      }
    }
  });
}

}  // namespace

std::span<const LinearKernel> linear_kernels() { return kernel_rows<LinearKernel, lay_out, describe, run>; }

void silu_mul(const SiluMulCall& call) {
  parallel_rows(call.tokens, call.columns, [&](int token) {
    const auto x = [&](int i) { return load_float(call.gate_up.row(token), call.dtype, i); };
    for (int i = 0; i < call.columns; ++i)
      call.out.row(token)[i] = half_code(ActivationData{}.gated(x(i), x(call.columns + i)), call.dtype);
  });
}

}  // namespace turnout::cpu
