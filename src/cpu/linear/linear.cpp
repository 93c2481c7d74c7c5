// `linear`, on the MoE's GEMM. For each tile of tokens it converts x to fp32, and then each task multiplies
// that by some rows of one matrix, adds the bias and rounds. Few tokens are bound by reading the weight.
#include "base/calls/linear.h"

#include <cstring>

#include "cpu/gemm/weight_gemm.h"
#include "cpu/kernel_rows.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

int tile_tokens(const LinearProblem& problem) {
  const int64_t token_bytes =
      int64_t{sizeof(float)} * std::max(problem.weight->experts, 1) * padded_stride(problem.weight->columns);
  const int64_t fitting = std::clamp<int64_t>(max_chunk_bytes / token_bytes, 1, max_tile_tokens);
  return std::min(problem.tokens, static_cast<int>(fitting));
}

/// The tokens that are in the workspace at one time. All threads share one TokenTile.
class TokenTile {
 public:
  TokenTile(const LinearCall& call, const InstructionSet& instructions, int first_token, int tokens)
      : call_(call),
        weight_(*call.problem.weight),
        ops_(instructions.tile_ops),
        gemm_(instructions, weight_, InputPrecision::native),
        inputs_(align_to_cache_line(call.region<float>(Region::intermediate))),
        first_token_(first_token),
        tokens_(tokens) {}

  void run() const {
    const int rows = tokens_ * weight_.experts;
    parallel_rows(rows, weight_.columns + 1, [&](int row) { convert_input(row % tokens_, row / tokens_); });
    run_team(int64_t{rows} * weight_.rows * weight_.columns >= min_threaded_work, [&](TeamThread& thread) {
      const int width = task_width(weight_, weight_.rows, weight_.experts, tokens_, thread.threads());
      const int parts = ceil_div(weight_.rows, width);
      thread.parallel_for(weight_.experts * parts, [&](int task) {
        const int first = task % parts * width;
        multiply(task / parts, first, std::min(width, weight_.rows - first));
      });
    });
  }

 private:
  [[nodiscard]] float* input(int token, int matrix) const {
    return inputs_ + (int64_t{matrix} * tokens_ + token) * padded_stride(weight_.columns);
  }

  void convert_input(int token, int matrix) const {
    gemm_.convert(call_.x.row(first_token_ + token, matrix), call_.problem.dtype, input(token, matrix));
    if (gemm_.quantizes()) gemm_.quantize(input(token, matrix), {}, matrix);
  }

  void multiply(int matrix, int first, int count) const {
    std::array<const float*, max_tile_tokens> inputs;
    for (int token = 0; token < tokens_; ++token) inputs[token] = input(token, matrix);
    alignas(cache_line) std::array<float, max_task_acc> acc;
    const int64_t stride = round_up(count, acc_row_multiple);
    gemm_.run(matrix, first, count, std::span(inputs).first(tokens_), acc.data(), stride);
    for (int token = 0; token < tokens_; ++token) {
      float* sums = acc.data() + token * stride;
      if (call_.out.bias.data != nullptr) add_bias(first_token_ + token, first, count, sums);
      write(call_.out.index(first_token_ + token, matrix, first), count, sums);
    }
  }

  void add_bias(int token, int first, int count, float* sums) const {
    const Array2d& bias = call_.out.bias;
    if (bias.column_stride != 1 || size_of(bias.dtype) != 2) {
      for (int i = 0; i < count; ++i) sums[i] += bias.at(token, first + i);
      return;
    }
    alignas(cache_line) std::array<float, max_transposed_task_rows> values;
    const auto* codes = static_cast<const uint8_t*>(bias.data);
    ops_.to_float({&codes, 1, 2 * bias.index(token, first)}, {bias.dtype, count}, values.data());
    for (int i = 0; i < count; ++i) sums[i] += values[i];
  }

  void write(int64_t index, int count, const float* sums) const {
    const DType dtype = call_.out.dtype;
    const void* from = sums;
    // `from_float` writes whole groups of 8, and the rows may end within one.
    std::array<uint8_t, sizeof(uint16_t) * max_transposed_task_rows> codes;
    if (dtype != DType::fp32) {
      ops_.from_float(sums, {dtype, round_up(count, 8)}, codes.data());
      from = codes.data();
    }
    const int64_t size = size_of(dtype);
    std::memcpy(static_cast<uint8_t*>(call_.out.data) + index * size, from, count * size);
  }

  const LinearCall& call_;
  const WeightData& weight_;
  const TileOps& ops_;
  WeightGemm gemm_;
  float* inputs_;
  int first_token_;
  int tokens_;
};

/// `Region::inputs` holds the result of the input step.
void lay_out(const LinearProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  const int64_t rows = int64_t{tile_tokens(problem)} * problem.weight->experts;
  layout.add<float>(Region::intermediate, rows * padded_stride(problem.weight->columns) + line_floats);
}

const char* why_not_bf16(const LinearProblem& problem) {
  return why_not_bf16_gemm(*problem.weight, problem.dtype);
}

template <bool InBf16>
std::string describe(const LinearProblem& problem, const DeviceFacts& /*device*/) {
  return "in tiles of at most " + std::to_string(tile_tokens(problem)) + " tokens: convert x; GEMM (" +
         describe_gemm(*problem.weight, InputPrecision::native, InBf16) + ") and bias";
}

void run(const LinearCall& call, const InstructionSet& instructions) {
  const int tokens = tile_tokens(call.problem);
  for (int first = 0; first < call.problem.tokens; first += tokens)
    TokenTile(call, instructions, first, std::min(tokens, call.problem.tokens - first)).run();
}

}  // namespace

std::span<const LinearKernel> linear_kernels() {
  return gemm_kernel_rows<LinearKernel, lay_out, describe<false>, run, why_not_bf16, describe<true>>;
}

}  // namespace turnout::cpu
