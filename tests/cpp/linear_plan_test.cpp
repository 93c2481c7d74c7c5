// Plans of `linear`, for devices that need not be present, and its errors.
#include "base/calls/linear.h"
#include "errors.h"
#include "ops/access.h"
#include "ops/plan.h"

namespace turnout::test {
namespace {

constexpr DeviceFacts h100{true, 90, 132, 227 << 10};
constexpr std::array devices{DeviceFacts{}, h100, DeviceFacts{true, 80, 108, 163 << 10}};

/// Some kernel runs every batch, and a workspace serves any with fewer tokens.
void expect_total_and_growing(LinearProblem problem, const DeviceFacts& device, const char* storage) {
  size_t before = 0;
  std::string first;
  for (int tokens = 1; tokens <= max_slots; tokens += tokens < 20 ? 1 : tokens / 2) {
    problem.tokens = tokens;
    const auto plan = plan_for("plan", problem, device);
    const auto text = [&] {
      return join(plan.kernel->name, " on sm_", device.compute_capability, ", ", tokens, " tokens, ",
                  storage);
    };
    ASSERT_EQ(plan.kernel->refuses(problem, device), nullptr) << text();
    ASSERT_EQ(kernel_table(problem, device).back().refuses(problem, device), nullptr) << text();
    ASSERT_GE(plan.workspace_bytes, std::max(before, plan.layout.bytes())) << text();
    before = plan.workspace_bytes;
    if (first.empty()) first = plan.kernel->name;
    if (problem.batch_invariant) {
      ASSERT_EQ(plan.kernel->name, first) << text();
    }
  }
}

TEST(LinearPlans, DispatchIsTotalAndAWorkspaceServesSmallerBatches) {
  Random random;
  for (const Storage storage : all_storages()) {
    const Weight weight = random.weight(storage, {.experts = 1}, 40, 2048, false);
    for (const DeviceFacts& device : devices) {
      for (const InputStep step : {InputStep::none, InputStep::norm, InputStep::silu_mul}) {
        for (const bool invariant : {false, true}) {
          expect_total_and_growing({&Access::data(weight), 0, DType::bf16, step, invariant}, device,
                                   name_of(storage));
        }
      }
    }
  }
}

TEST(LinearPlans, HopperChoosesByTheWeightAndTheBatch) {
  Random random;
  const auto chosen = [&](Storage storage, int tokens, bool batch_invariant = false) {
    const Weight weight = random.weight(storage, {.experts = 1}, 64, 128, false);
    const LinearProblem problem{&Access::data(weight), tokens, DType::bf16, InputStep::none, batch_invariant};
    return plan_for("plan", problem, h100).kernel->name;
  };
  EXPECT_STREQ(chosen(Storage::bf16, 8), "mma");
  EXPECT_STREQ(chosen(Storage::bf16, 9), "wgmma");
  EXPECT_STREQ(chosen(Storage::bf16, 1, true), "wgmma");
  EXPECT_STREQ(chosen(Storage::bf16_transposed, 1), "wgmma");
  EXPECT_STREQ(chosen(Storage::mxfp4, 4), "mma");
  EXPECT_STREQ(chosen(Storage::mxfp4, 5), "wgmma");
  EXPECT_STREQ(chosen(Storage::fp16, 1), "portable");
  EXPECT_STREQ(chosen(Storage::bf16_scattered, 1), "portable");
}

TEST(LinearErrors, NameTheArgument) {
  const Weight weight = Weight::dense(view(DType::bf16, {1, 24, 32}));
  const TensorView x = view(DType::bf16, {3, 32});
  const TensorView out = view(DType::bf16, {3, 24});
  const TensorView workspace = view(DType::uint8, {0});
  const Norm norm{view(DType::bf16, {32})};
  const auto with = [&](const LinearOptions& options) {
    return [&, options] { linear(x, weight, out, workspace, options); };
  };
  expect_error([&] { linear(out, weight, out, workspace); },
               "linear: x has shape [3, 24]; expected [tokens, 32].");
  expect_error([&] { linear(x, weight, x, workspace); }, "linear: out has shape [3, 32]; expected [3, 24].");
  expect_error(
      [&] {
        linear(x, weight, view(DType::fp16, {3, 24}), workspace);
      },
      "linear: out has dtype float16; expected bfloat16 or float32.", Error::Kind::type);
  expect_error(with({.normed = x}), "linear: normed was given without norm");
  expect_error(
      [&] {
        explain_linear(view(DType::bf16, {3, 64}), weight, {.activation = Activation::gelu});
      },
      "explain_linear: activation is another than silu");
  expect_error(with({.norm = norm}), "linear: workspace has 0 bytes");
  expect_error(with({.kernel = "fast"}), "linear: kernel is \"fast\"; expected one of ");

  TensorView spaced = x;
  spaced.strides[0] = 36;
  expect_error([&] { linear(spaced, weight, out, workspace); }, "linear: x ");
  expect_error([&] { rms_norm(spaced, norm, x); }, "rms_norm: x ");
  expect_error([&] { rms_norm(x, {norm.weight, -1}, x); }, "rms_norm: epsilon is -1");
}

}  // namespace
}  // namespace turnout::test
