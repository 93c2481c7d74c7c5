// Plans for devices that need not be present.
#include "ops/plan.h"

#include <algorithm>
#include <functional>

#include "layer.h"
#include "ops/access.h"
#include "ops/moe/internal.h"

namespace turnout::test {
namespace {

constexpr DeviceFacts cpu{};
constexpr DeviceFacts h100{true, 90, 132, 227 << 10};
constexpr DeviceFacts a100{true, 80, 108, 163 << 10};
constexpr std::array devices{cpu, h100, a100};

struct Shape {
  int experts, top_k, hidden, intermediate;
};

/// A plan reads no tensor, so every one of these weights starts at the same few bytes.
Weight weight_without_data(Storage storage, int64_t experts, int64_t rows, int64_t columns) {
  alignas(256) static const std::array<uint8_t, 256> nothing{};
  const auto view = [&](DType dtype, int64_t height, int64_t width) {
    return TensorView::contiguous(nothing.data(), dtype, {experts, height, width});
  };
  TensorView dense = view(DType::bf16, rows, columns);
  switch (storage) {
    case Storage::mxfp4:
      return Weight::mxfp4(view(DType::uint8, rows, columns / 2), view(DType::uint8, rows, columns / 32));
    case Storage::nvfp4:
      return Weight::nvfp4(view(DType::uint8, rows, columns / 2), view(DType::e4m3, rows, columns / 16),
                           TensorView::contiguous(nothing.data(), DType::fp32, {experts}));
    case Storage::fp8_blocks:
      return Weight::fp8(view(DType::e4m3, rows, columns),
                         view(DType::fp32, ceil_div(rows, 128), ceil_div(columns, 128)));
    case Storage::int4_groups_of_32:
      return Weight::int4(view(DType::int32, rows, columns / 8), view(DType::bf16, rows, columns / 32));
    case Storage::int4_zeros_groups_of_32:
      return Weight::int4(view(DType::int32, rows, columns / 8), view(DType::bf16, rows, columns / 32),
                          view(DType::uint8, rows, columns / 32));
    case Storage::bf16_transposed:
      dense.strides = {rows * columns, 1, rows};
      break;
    case Storage::fp16:
      dense.dtype = DType::fp16;
      break;
    case Storage::fp32:
      dense.dtype = DType::fp32;
      break;
    default:
      break;
  }
  return Weight::dense(dense);
}

Experts experts_without_data(Storage storage, const Shape& shape, const ExpertsOptions& options = {}) {
  const int rows = shape.intermediate * (options.gate_layout == GateLayout::none ? 1 : 2);
  return {weight_without_data(storage, shape.experts, rows, shape.hidden),
          weight_without_data(storage, shape.experts, shape.hidden, shape.intermediate), options};
}

/// Visits each format, input precision and shape, on each device, with and without `batch_invariant`.
void for_each_problem(ExpertsOptions options,
                      const std::function<void(MoeProblem, const DeviceFacts&)>& visit) {
  for (const Storage storage :
       {Storage::bf16, Storage::fp16, Storage::fp32, Storage::bf16_transposed, Storage::mxfp4, Storage::nvfp4,
        Storage::fp8_blocks, Storage::int4_groups_of_32, Storage::int4_zeros_groups_of_32}) {
    const int step = size_multiple(storage);
    for (const Shape shape : {Shape{128, 4, 2880, 2880},
                              {256, 8, 7168, 256},
                              {8, 2, 4096, 14336},
                              {1, 1, step, step},
                              {384, 6, 1024 + step, 128 + step},
                              {4, 2, 64, 0},
                              {0, 2, 64, 64},
                              {max_experts, max_top_k, max_channels, max_channels}}) {
      for (const InputPrecision precision : {InputPrecision::native, InputPrecision::fp8}) {
        options.input_precision = precision;
        const Experts experts = experts_without_data(storage, shape, options);
        for (const DeviceFacts& device : devices) {
          SCOPED_TRACE(testing::Message()
                       << name_of(storage) << ", " << shape.experts << " experts of " << shape.hidden << " x "
                       << shape.intermediate << ", sm_" << device.compute_capability);
          for (const bool invariant : {false, true}) {
            visit({{.batch_invariant = invariant}, &Access::data(experts), 1, shape.top_k}, device);
          }
        }
      }
    }
  }
}

/// Every small batch, then batches that grow by a tenth, up to the limit.
std::vector<int> token_counts(int top_k) {
  std::vector<int> counts;
  for (int tokens = 0; tokens < max_slots / top_k; tokens += tokens < 80 ? 1 : tokens / 10)
    counts.push_back(tokens);
  counts.push_back(static_cast<int>(max_slots / top_k));
  return counts;
}

TEST(Plans, DispatchIsTotal) {
  for (const Activation activation : activations) {
    for (const GateLayout layout : gate_layouts) {
      ExpertsOptions options;
      options.activation = activation;
      options.gate_layout = layout;
      for_each_problem(options, [](MoeProblem problem, const DeviceFacts& device) {
        for (const DType dtype : token_dtypes) {
          for (const int tokens : {1, 33, 40000}) {
            problem.dtype = dtype;
            problem.tokens = tokens;
            ASSERT_EQ(plan_for("moe", problem, device).kernel->refuses(problem, device), nullptr);
            ASSERT_EQ(kernel_table(problem, device).back().refuses(problem, device), nullptr);
          }
        }
      });
    }
  }
}

TEST(Plans, AWorkspaceServesEverySmallerBatch) {
  for_each_problem({}, [](MoeProblem problem, const DeviceFacts& device) {
    size_t before = 0;
    for (const int tokens : token_counts(problem.top_k)) {
      problem.tokens = tokens;
      const auto plan = plan_for("moe", problem, device);
      ASSERT_GE(plan.workspace_bytes, before) << tokens << " tokens";
      ASSERT_GE(plan.workspace_bytes, plan.layout.bytes());
      before = plan.workspace_bytes;
    }
    EXPECT_GT(before, 0U);
  });
}

TEST(Plans, NoKernelComesBackAtALargerBatch) {
  for_each_problem({}, [](MoeProblem problem, const DeviceFacts& device) {
    const MoeKernel* before = kernel_table(problem, device).data();
    for (const int tokens : token_counts(problem.top_k)) {
      problem.tokens = std::max(tokens, 1);
      const MoeKernel* kernel = plan_for("moe", problem, device).kernel;
      ASSERT_GE(kernel, before) << tokens << " tokens";
      before = kernel;
    }
  });
}

TEST(Plans, ASharedExpertWithManyTokensRunsByPrefill) {
  for (const Storage storage : {Storage::bf16, Storage::fp8_blocks, Storage::mxfp4}) {
    const Experts experts = experts_without_data(storage, {1, 1, 7168, 256});
    const auto plan = plan_for("moe", MoeProblem{{}, &Access::data(experts), 1024, 1}, h100);
    EXPECT_STREQ(plan.kernel->name, "prefill") << name_of(storage);
  }
}

/// On an H100, each of these kernels was at least 3% faster than the other at its batch.
TEST(Plans, TheCostModelAgreesWithMeasuredTimes) {
  struct Measured {
    Storage storage;
    Shape shape;
    int decode_tokens, prefill_tokens;
  };
  for (const auto& [storage, shape, decode_tokens, prefill_tokens] :
       {Measured{Storage::mxfp4, {128, 4, 2880, 2880}, 128, 256},
        {Storage::mxfp4, {32, 4, 2880, 2880}, 40, 64},
        {Storage::mxfp4, {128, 4, 2880, 384}, 160, 256},
        {Storage::bf16, {128, 8, 2048, 768}, 1, 96},
        {Storage::bf16, {8, 2, 4096, 14336}, 1, 32},
        {Storage::nvfp4, {128, 4, 2880, 2880}, 192, 256},
        {Storage::fp8_blocks, {256, 8, 7168, 256}, 8, 192}}) {
    const Experts experts = experts_without_data(storage, shape);
    const auto kernel = [&, top_k = shape.top_k](int tokens) {
      return plan_for("moe", MoeProblem{{}, &Access::data(experts), tokens, top_k}, h100).kernel->name;
    };
    EXPECT_STREQ(kernel(decode_tokens), "decode") << name_of(storage) << ", " << shape.experts << " experts";
    EXPECT_STREQ(kernel(prefill_tokens), "prefill")
        << name_of(storage) << ", " << shape.experts << " experts";
  }
}

TEST(Plans, TilesAreSlotMajorOnlyForWhatTheirConsumersTake) {
  const auto is_slot_major = [](Storage storage, const Shape& shape, ExpertsOptions options = {},
                                bool gate_input = false) {
    options.input_precision = InputPrecision::fp8;
    const Experts experts = experts_without_data(storage, shape, options);
    const MoeProblem problem{{.gate_input = gate_input}, &Access::data(experts), 2048, shape.top_k};
    return plan_for("moe", problem, h100).kernel->describe(problem, h100).find("slot-major") !=
           std::string::npos;
  };
  const Shape wide{32, 8, 7168, 2048};
  EXPECT_TRUE(is_slot_major(Storage::fp8_blocks, wide));
  EXPECT_TRUE(is_slot_major(Storage::fp8_blocks, {8, 2, 16384, 384}));
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, {8, 2, 16512, 384}));
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, {8, 2, 4096, 16512}));
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, {256, 8, 7168, 256}));
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, {128, 4, 2880, 2048}));
  EXPECT_FALSE(is_slot_major(Storage::mxfp4, wide));
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, wide, {.activation = Activation::gelu}));
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, wide, {.gate_layout = GateLayout::none}));
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, wide, {}, true));
  alignas(16) const std::array<float, 4> unread{};
  const auto bias = [&](int rows) {
    return TensorView::contiguous(unread.data(), DType::fp32, {wide.experts, rows});
  };
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, wide, {.gate_up_bias = bias(2 * wide.intermediate)}));
  EXPECT_FALSE(is_slot_major(Storage::fp8_blocks, wide, {.down_bias = bias(wide.hidden)}));
}

TEST(Plans, BatchInvarianceKeepsOneOrderOfSumsForEveryBatch) {
  for_each_problem({}, [](MoeProblem problem, const DeviceFacts& device) {
    if (!problem.batch_invariant) return;
    const auto order = [&] {
      const std::string_view name = plan_for("moe", problem, device).kernel->name;
      return name == "serial" ? "prefill" : name;
    };
    const std::string_view first = order();
    for (const int tokens : {2, 8, 100, 5000, 40000}) {
      problem.tokens = tokens;
      ASSERT_EQ(order(), first) << tokens << " tokens";
    }
  });
}

void expect_disjoint(const WorkspaceLayout& layout) {
  std::vector<std::pair<size_t, size_t>> regions;
  for (int index = 0; index < region_count; ++index) {
    const auto region = static_cast<Region>(index);
    if (layout.size(region) > 0) regions.emplace_back(layout.offset(region), layout.size(region));
  }
  std::sort(regions.begin(), regions.end());
  size_t end = 0;
  for (const auto& [offset, size] : regions) {
    ASSERT_GE(offset, end);
    ASSERT_EQ(offset % 16, 0U);
    end = offset + size;
  }
  ASSERT_GT(end, 0U);
  ASSERT_LE(end, layout.bytes());
}

TEST(Plans, AForcedKernelGetsDisjointRegionsOrIsRefusedWithItsReason) {
  for_each_problem({}, [](MoeProblem problem, const DeviceFacts& device) {
    for (const MoeKernel& kernel : kernel_table(problem, device)) {
      for (const int tokens : {1, 33, 40000}) {
        problem.tokens = tokens;
        const char* reason = kernel.refuses(problem, device);
        try {
          const auto plan = plan_for("moe", problem, device, kernel.name);
          ASSERT_EQ(reason, nullptr) << kernel.name;
          ASSERT_EQ(plan.kernel, &kernel);
          expect_disjoint(plan.layout);
        } catch (const Error& error) {
          ASSERT_NE(reason, nullptr) << error.what();
          ASSERT_EQ(error.what(),
                    "moe: kernel \"" + std::string(kernel.name) + "\" does not apply: " + reason + '.');
        }
      }
    }
  });
}

struct RefusedProblem {
  int tokens = 1;
};

std::span<const KernelRow<RefusedProblem, PlannedCall>> kernel_table(const RefusedProblem& /*problem*/,
                                                                     const DeviceFacts& /*device*/) {
  static const KernelRow<RefusedProblem, PlannedCall> row{
      "only",  [](const RefusedProblem&, const DeviceFacts&) { return "it lacks the option"; },
      never,   nullptr,
      nullptr, nullptr};
  return {&row, 1};
}

TEST(Plans, ACallThatEveryKernelRefusesGetsTheirReasons) {
  try {
    plan_for("op", RefusedProblem{}, cpu);
    FAIL();
  } catch (const KernelRefused& error) {
    EXPECT_STREQ(error.what(), "op: no kernel applies: for \"only\", it lacks the option.");
  }
}

TEST(Plans, AKernelOfAnotherBackEndIsRefused) {
  const Experts experts = experts_without_data(Storage::mxfp4, {32, 4, 2880, 2880});
  EXPECT_THROW(explain_on(h100, experts, 1, 4, DType::bf16, {.kernel = "generic"}), Error);
  EXPECT_THROW(explain_on(cpu, experts, 1, 4, DType::bf16, {.kernel = "portable"}), Error);
}

TEST(Plans, OtherGpusThanHopperRunThePortableKernel) {
  const Experts experts = experts_without_data(Storage::mxfp4, {32, 4, 2880, 2880});
  for (const int tokens : {1, 8192})
    EXPECT_EQ(explain_on(a100, experts, tokens, 4, DType::bf16, {}).kernel, "portable");
}

TEST(Plans, TheCpuWorkspaceIsBoundedButForTheRoutersChoices) {
  const Experts experts = experts_without_data(Storage::fp8_blocks, {256, 8, 7168, 2048});
  for (const size_t tokens : {40000, 4000000}) {
    EXPECT_LT(explain(experts, static_cast<int64_t>(tokens), 8).workspace_bytes - tokens * 8 * 8,
              size_t{257} << 20);
  }
}

}  // namespace
}  // namespace turnout::test
