#include "layer.h"

#include <algorithm>
#include <cmath>

#include "base/calls/attention.h"
#include "ops/access.h"
#include "ops/moe/internal.h"

namespace turnout::test {
namespace {

struct StorageFacts {
  const char* name;
  int size_multiple;
  /// Of the values if dense, else of the scales.
  DType dtype;
};

constexpr std::array<StorageFacts, 17> storages{{
    {"bf16", 8, DType::bf16},
    {"fp16", 8, DType::fp16},
    {"fp32", 8, DType::fp32},
    {"bf16_transposed", 8, DType::bf16},
    {"fp16_transposed", 8, DType::fp16},
    {"fp32_transposed", 8, DType::fp32},
    {"bf16_scattered", 8, DType::bf16},
    {"mxfp4", 32, DType::e8m0},
    {"nvfp4", 16, DType::e4m3},
    {"fp8_blocks", 32, DType::fp32},
    {"fp8_e8m0_blocks", 32, DType::e8m0},
    {"fp8_rows", 32, DType::fp16},
    {"fp8_tensor", 32, DType::fp32},
    {"int4_groups_of_32", 32, DType::bf16},
    {"int4_two_groups", 64, DType::fp16},
    {"int4_zeros_groups_of_32", 32, DType::fp32},
    {"int4_zeros_two_groups", 64, DType::bf16},
}};

const StorageFacts& facts(Storage storage) { return storages.at(static_cast<size_t>(storage)); }

}  // namespace

std::vector<Storage> all_storages() {
  std::vector<Storage> all(storages.size());
  for (int index = 0; Storage & storage : all) storage = static_cast<Storage>(index++);
  return all;
}

const char* name_of(Storage storage) { return facts(storage).name; }
int size_multiple(Storage storage) { return facts(storage).size_multiple; }

Buffer Random::fill(Buffer buffer, double low, double high) {
  const int64_t size = buffer.size();
  for (int64_t i = 0; i < size; ++i)
    buffer.set(i, low + (high - low) * 0x1p-32 * static_cast<double>(engine_()));
  kept_.push_back(buffer);
  return buffer;
}

Weight Random::weight(Storage storage, const LayerSpec& spec, int64_t rows, int64_t columns,
                      bool has_halves) {
  const int64_t count = spec.experts;
  const DType dtype = facts(storage).dtype;
  const double unit = 1 / std::sqrt(std::max(1.0, static_cast<double>(columns)));
  const auto matrix = [&](DType type, int64_t height, int64_t width, double low, double high) {
    const int64_t stride = width + spec.row_gap;
    return fill(Buffer(type, {count, height, width}, {height * stride, stride, 1}), low, high).view();
  };
  const auto scales = [&](int64_t height, int64_t width, double typical) {
    if (dtype != DType::e8m0) return matrix(dtype, height, width, typical / 2, typical * 1.5);
    return matrix(dtype, height, width, 126 + std::log2(typical), 129 + std::log2(typical));
  };
  const auto strided = [&](int64_t row_stride, int64_t column_stride) {
    const int64_t expert_stride = std::max(rows * row_stride, columns * column_stride);
    const Buffer values(dtype, {count, rows, columns}, {expert_stride, row_stride, column_stride});
    return Weight::dense(fill(values, -2 * unit, 2 * unit).view());
  };
  const auto fp8 = [&](int64_t height, int64_t width) {
    const TensorView values = matrix(DType::e4m3, rows, columns, -448, 448);
    return Weight::fp8(values, scales(ceil_div(rows, height), ceil_div(columns, width), unit / 256), height,
                       width);
  };
  const auto int4 = [&](int64_t groups, bool has_zeros = false) {
    const TensorView packed = matrix(DType::int32, rows, columns / 8, 0, 0x1p32);
    const TensorView group_scales = scales(rows, groups, unit / 4);
    if (!has_zeros) return Weight::int4(packed, group_scales);
    return Weight::int4(packed, group_scales, matrix(DType::uint8, rows, groups, 0, 256));
  };
  switch (storage) {
    case Storage::bf16_transposed:
    case Storage::fp16_transposed:
    case Storage::fp32_transposed:
      return strided(1, rows + spec.row_gap);
    case Storage::bf16_scattered:
      return strided(3 * columns + spec.row_gap, 3);
    case Storage::mxfp4: {
      const TensorView blocks = matrix(DType::uint8, rows, columns / 2, 0, 256);
      return Weight::mxfp4(blocks, scales(rows, columns / 32, unit / 4));
    }
    case Storage::nvfp4: {
      const TensorView blocks = matrix(DType::uint8, rows, columns / 2, 0, 256);
      const Buffer global = has_halves ? Buffer(DType::fp32, {count, 2}) : Buffer(DType::fp32, {count});
      fill(global, unit / 400, unit / 100);
      return Weight::nvfp4(blocks, scales(rows, columns / 16, 64), global.view());
    }
    case Storage::fp8_blocks:
      return fp8(128, 128);
    case Storage::fp8_e8m0_blocks:
      return fp8(3, 96);
    case Storage::fp8_rows:
      return fp8(1, std::max<int64_t>(columns, 32));
    case Storage::fp8_tensor:
      return fp8(std::max<int64_t>(rows, 1), std::max<int64_t>(columns, 32));
    case Storage::int4_groups_of_32:
      return int4(columns / 32);
    case Storage::int4_two_groups:
      return int4(columns > 0 ? 2 : 0);
    case Storage::int4_zeros_groups_of_32:
      return int4(columns / 32, true);
    case Storage::int4_zeros_two_groups:
      return int4(columns > 0 ? 2 : 0, true);
    default:
      return strided(columns + spec.row_gap, 1);
  }
}

Experts Random::experts(const LayerSpec& spec) {
  ExpertsOptions options = spec.options;
  const int rows = spec.intermediate * (options.gate_layout == GateLayout::none ? 1 : 2);
  if (spec.biases) {
    options.gate_up_bias = fill(Buffer(DType::bf16, {spec.experts, rows}), -1, 1).view();
    options.down_bias = fill(Buffer(DType::fp32, {spec.experts, spec.hidden}), -0.2, 0.2).view();
  }
  const Weight gate_up =
      weight(spec.gate_up, spec, rows, spec.hidden, options.gate_layout == GateLayout::separated);
  return {gate_up, weight(spec.down, spec, spec.hidden, spec.intermediate, false), options};
}

Batch Random::batch(const Experts& experts, int tokens, int top_k, DType dtype) {
  return {fill(Buffer(dtype, {tokens, experts.hidden()}), -2, 2),
          fill(Buffer(DType::int32, {tokens, top_k}), 0, static_cast<double>(experts.global_experts())),
          fill(Buffer(DType::fp32, {tokens, top_k}), 0.25, 1)};
}

Batch Random::batch_with_counts(const Experts& experts, const std::vector<int>& counts, DType dtype) {
  std::vector<int> ids;
  for (int expert = 0; const int count : counts) ids.insert(ids.end(), count, expert++);
  std::shuffle(ids.begin(), ids.end(), engine_);
  Batch made = batch(experts, static_cast<int>(ids.size()), 1, dtype);
  for (int token = 0; const int id : ids) made.ids.set(token++, id);
  return made;
}

Buffer workspace_for(const Experts& experts, const Batch& batch, const MoeOptions& options) {
  const TensorView& ids = batch.ids.view();
  const Plan plan =
      explain(experts, ids.shape[0], static_cast<int>(ids.shape[1]), batch.x.view().dtype, options);
  return {DType::uint8, {static_cast<int64_t>(plan.workspace_bytes)}, {}, 16};
}

Buffer run_moe(const Experts& experts, const Batch& batch, const MoeOptions& options) {
  const TensorView& x = batch.x.view();
  Buffer out(x.dtype, {x.shape[0], x.shape[1]});
  moe(x, experts, batch.ids.view(), batch.gates.view(), out.view(),
      workspace_for(experts, batch, options).view(), options);
  return out;
}

Buffer run_reference(const Experts& experts, const Batch& batch, bool gate_input) {
  const TensorView& x = batch.x.view();
  Buffer out(DType::fp64, {x.shape[0], x.shape[1]});
  reference_moe(x, experts, batch.ids.view(), batch.gates.view(), out.view(), {.gate_input = gate_input});
  return out;
}

testing::AssertionResult rows_agree(const Buffer& out, const Buffer& expected, double tolerance) {
  const int64_t hidden = expected.view().shape[expected.view().rank - 1];
  const int64_t tokens = expected.size() / hidden;
  std::vector<double> errors(tokens);
  std::vector<double> norms(tokens);
  double mean_norm = 0;
  for (int64_t i = 0; i < tokens * hidden; ++i) {
    const double value = expected.get(i);
    const double error = out.get(i) - value;
    errors[i / hidden] += error * error;
    norms[i / hidden] += value * value;
    mean_norm += value * value / static_cast<double>(tokens);
  }
  if (!(mean_norm > 0))
    return testing::AssertionFailure() << "the expected rows have a norm of " << mean_norm;
  for (int64_t token = 0; token < tokens; ++token) {
    const double error = std::sqrt(errors[token] / std::max(norms[token], mean_norm));
    if (!(error <= tolerance)) {
      return testing::AssertionFailure()
             << "row " << token << " has error " << error << ", over " << tolerance;
    }
  }
  return testing::AssertionSuccess();
}

double cpu_tolerance(DType dtype) { return dtype == DType::bf16 ? 0x1p-8 : 0x1p-11; }

void OnEachCpuKernel::SetUp() {
  options.kernel = GetParam();
  const Experts experts = random.experts({.experts = 1, .hidden = 8, .intermediate = 8});
  const auto kernels = cpu::moe_kernels();
  const auto kernel = std::ranges::find(kernels, options.kernel, &MoeKernel::name);
  if (const char* reason = kernel->refuses({{}, &Access::data(experts), 1, 1}, {})) GTEST_SKIP() << reason;
}

const cpu::InstructionSet& instructions_of(const std::string& kernel) {
  if (kernel == "avx512") return cpu::avx512_set;
  if (kernel == "avx2") return cpu::avx2_set;
  return cpu::generic_set;
}

std::vector<std::string> cpu_kernel_names() {
  std::vector<std::string> names;
  for (const AttentionKernel& kernel : cpu::attention_kernels()) names.emplace_back(kernel.name);
  return names;
}

}  // namespace turnout::test
