// A validated call of `linear`.
#pragma once

#include "base/calls/norm.h"
#include "base/kernel_row.h"
#include "base/paged.h"
#include "formats/weight_data.h"

namespace turnout {

/// What makes the product's input of x.
enum class InputStep : uint8_t { none, norm, silu_mul };

/// All that a plan may know of a call.
struct LinearProblem {
  const WeightData* weight = nullptr;
  int tokens = 0;
  DType dtype = DType::bf16;
  InputStep step = InputStep::none;
  bool batch_invariant = false;

  /// For `explain`. Null if there is none.
  [[nodiscard]] const char* first_step() const {
    if (step == InputStep::none) return nullptr;
    return step == InputStep::norm ? "normalise x" : "multiply SiLU of the gate by up";
  }

  void lay_out_common(WorkspaceLayout& layout) const {
    if (step != InputStep::none) layout.add<uint16_t>(Region::inputs, int64_t{tokens} * weight->columns);
  }
};

/// out = silu(gate) * up, rounded once, where a row of `gate_up` is `columns` of each.
struct SiluMulCall {
  DType dtype = DType::bf16;
  int tokens = 0;
  int columns = 0;
  TokenRows gate_up;
  TokenRows out;
  Stream stream = nullptr;
};

/// Where the products go, and what is added to them. `bias` may be the same memory.
struct LinearOutput {
  void* data = nullptr;
  /// x's, or fp32.
  DType dtype = DType::bf16;
  int64_t token_stride = 0;
  int64_t matrix_stride = 0;
  /// [tokens, rows], or absent.
  Array2d bias;

  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t index(int token, int matrix, int row) const {
    return token * token_stride + matrix * matrix_stride + row;
  }
};

/// It has at least one token, matrix and row. A kernel sees a `problem.step` only if its row fuses it. It
/// then writes the norm's `summed` and `out` if they are present, and neither is an input.
struct LinearCall : PlannedCall {
  LinearProblem problem;
  /// By token and matrix.
  HeadRows x;
  NormCall norm;
  SiluMulCall silu_mul;
  LinearOutput out;
  bool weight_ready = false;
};

using LinearKernel = KernelRow<LinearProblem, LinearCall>;

namespace cpu {
std::span<const LinearKernel> linear_kernels();
void silu_mul(const SiluMulCall& call);
}  // namespace cpu
namespace gpu {
std::span<const LinearKernel> linear_kernels();
void silu_mul(const SiluMulCall& call);
}  // namespace gpu
inline auto kernel_table(const LinearProblem& /*problem*/, const DeviceFacts& device) {
  return device.is_gpu ? gpu::linear_kernels() : cpu::linear_kernels();
}

namespace reference {
/// Does the input step too, unrounded, and writes contiguous [tokens, matrices, rows] to `out`.
void linear(const LinearCall& call, double* out);
}  // namespace reference

}  // namespace turnout
