// Hopper's rows of `linear`'s table.
#include <limits>
#include <sstream>

#include "gpu/linear/sm90/gemm/plan.h"
#include "gpu/linear/sm90/mma/plan.h"
#include "gpu/linear/sm90/wgmma/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::sm90 {
namespace {

/// Each of the mma kernel's blocks reads all of x, which beyond these takes longer than a cluster's sum.
constexpr int max_dense_mma_tokens = 8;
constexpr int max_quantised_mma_tokens = 4;
/// On an H100, one token times 8M values of MXFP4 takes mma 6.5 us and wgmma 5.6; with a norm, 7.8 and 6.4.
constexpr int64_t max_4_bit_mma_values = 4 << 20;

/// What TMA needs of a stride.
bool can_step(int64_t bytes) { return bytes > 0 && bytes % 16 == 0 && bytes < int64_t{1} << 40; }

/// What both kernels need. `line_stride` is that of the rows, or of a transposed weight's columns.
const char* hopper_refuses(const LinearProblem& problem, const DeviceFacts& device, int64_t line_stride) {
  const WeightData& weight = *problem.weight;
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (weight.experts == 0 || weight.rows == 0 || weight.columns == 0) return "the weight is empty";
  if (weight.fp8_dtype() == DType::e4m3fnuz) return "it does not read e4m3fnuz";
  if (traits_of(weight.format).code == Code::of_dtype && weight.values.dtype != problem.dtype)
    return "dense weights must have x's dtype";
  if (reinterpret_cast<uintptr_t>(weight.values.data) % 16 != 0 || !can_step(line_stride) ||
      (weight.experts > 1 && !can_step(weight.values.expert_stride))) {
    return "the weight's rows must be 16-byte aligned, and must not repeat by a stride of 0";
  }
  const int64_t work_tiles = int64_t{ceil_div(problem.tokens, 8)} * weight.experts * ceil_div(weight.rows, 4);
  return work_tiles > 1 << 30 ? "the output is too large for its 32-bit scheduler" : nullptr;
}

const char* mma_refuses(const LinearProblem& problem, const DeviceFacts& device) {
  const WeightData& weight = *problem.weight;
  if (device.compute_capability == 90 && weight.column_stride != 1)
    return "each row of the weight must be contiguous, which a transposed view's is not";
  if (const char* reason = hopper_refuses(problem, device, weight.values.row_stride)) return reason;
  const FormatTraits traits = traits_of(weight.format);
  if (!traits.has_scales) return nullptr;
  if (weight.columns % 32 != 0) return "a quantised weight's columns must be a multiple of 32";
  const ByteRows& scales = weight.scales;
  // The two scales of a block of 32 columns are read by one load.
  if (traits.block_columns == 16 &&
      (reinterpret_cast<intptr_t>(scales.data) | scales.row_stride | scales.expert_stride) % 2 != 0) {
    return "the weight's rows of scales must start at even addresses";
  }
  const int64_t scale_stride = std::max(scales.row_stride, weight.zeros.row_stride);
  return ceil_div(weight.rows, weight.block_rows) * scale_stride > std::numeric_limits<int32_t>::max()
             ? "a matrix's scales must lie within 2 GiB"
             : nullptr;
}

const char* wgmma_refuses(const LinearProblem& problem, const DeviceFacts& device) {
  const WeightData& weight = *problem.weight;
  if (!linear_wgmma::is_transposed(weight)) return mma_refuses(problem, device);
  if (const char* reason = hopper_refuses(problem, device, 2 * weight.column_stride)) return reason;
  return weight.values.row_stride != 2 ? "the weight's rows or columns must be contiguous" : nullptr;
}

const char* mma_defers(const LinearProblem& problem, const DeviceFacts& /*device*/) {
  if (problem.batch_invariant) return "one kernel must take every batch, and wgmma is the faster for most";
  const WeightData& weight = *problem.weight;
  const int bits = traits_of(weight.format).bits;
  if (bits == 4 && int64_t{weight.experts} * weight.rows * weight.columns > max_4_bit_mma_values)
    return "with this many weights to decode, wgmma is faster";
  return problem.tokens > (bits == 16 ? max_dense_mma_tokens : max_quantised_mma_tokens)
             ? "with this many tokens, wgmma is faster"
             : nullptr;
}

void no_regions(const LinearProblem& /*problem*/, const DeviceFacts& /*device*/,
                WorkspaceLayout& /*layout*/) {}

std::string describe_mma(const LinearProblem& problem, const DeviceFacts& device) {
  const auto tiling = linear_mma::Tiling::of(problem, device);
  std::ostringstream text;
  text << "the product by mma in " << tiling.blocks << " persistent blocks, in tiles of " << tiling.rows
       << " rows by up to " << linear_mma::tile_tokens << " tokens, with K split among warps";
  return text.str();
}

std::string describe_wgmma(const LinearProblem& problem, const DeviceFacts& device) {
  std::ostringstream text;
  if (linear_gemm::takes(problem, device)) {
    text << "the product by wgmma in persistent blocks, in tiles of " << linear_gemm::tile_rows << " rows by "
         << linear_gemm::tile_tokens << " tokens";
    return text.str();
  }
  const auto tiling = linear_wgmma::Tiling::of(problem, device);
  text << "the product by wgmma in " << tiling.blocks << " blocks, in tiles of " << tiling.rows
       << " rows by up to " << tiling.tokens << " tokens";
  if (tiling.splits > 1) text << ", with K split among clusters of " << tiling.splits;
  return text.str();
}

void run_wgmma(const LinearCall& call) {
  const bool is_large = linear_gemm::takes(call.problem, call.device) && call.x.token_stride != 0;
  if (is_large) return TURNOUT_RUN(linear_gemm::run)(call);
  TURNOUT_RUN(linear_wgmma::run)(call);
}

}  // namespace

void add_linear_rows(KernelTables& tables) {
  tables.linear.push_back({"mma", mma_refuses, mma_defers, no_regions, describe_mma,
                           TURNOUT_RUN(linear_mma::run), nullptr, linear_mma::fuses_step});
  tables.linear.push_back({"wgmma", wgmma_refuses, never, no_regions, describe_wgmma, run_wgmma});
}

}  // namespace turnout::gpu::sm90
