// Bad input to the public API: each error names the argument, what came and what was expected.
#include "errors.h"

namespace turnout::test {
namespace {

Weight dense(std::initializer_list<int64_t> shape) { return Weight::dense(view(DType::bf16, shape)); }

TEST(Errors, Weights) {
  expect_error(
      [] {
        Weight::dense(view(DType::int32, {2, 8, 8}));
      },
      "Weight.dense: values has dtype int32; expected bfloat16, float16 or float32.", Error::Kind::type);
  expect_error(
      [] {
        dense({8, 8});
      },
      "Weight.dense: values has 2 dimensions [8, 8]; expected [experts, rows, columns].");
  expect_error(
      [] {
        dense({2, 8, 12});
      },
      "Weight.dense: values holds rows of 12 values; expected a multiple of 8.");
  expect_error(
      [] {
        dense({1025, 8, 8});
      },
      "Weight.dense: values holds 1025 experts of 8 x 8; expected at most 1024");
  expect_error(
      [] {
        Weight::dense(TensorView::contiguous(nullptr, DType::bf16, {1, 8, 8}));
      },
      "Weight.dense: values is a null pointer; expected memory for shape [1, 8, 8].");
  expect_error(
      [] {
        Weight::mxfp4(view(DType::uint8, {2, 8, 2, 16}), view(DType::uint8, {2, 8, 3}));
      },
      "Weight.mxfp4: scales has shape [2, 8, 3]; expected [2, 8, 2].");
  expect_error(
      [] {
        Weight::fp8(view(DType::e4m3, {1, 8, 96}), view(DType::fp32, {1, 1, 2}), 128, 48);
      },
      "Weight.fp8: block is (128, 48); expected at least 1 row, and a multiple of 32 columns.");
  expect_error(
      [] {
        Weight::nvfp4(view(DType::uint8, {2, 8, 8}), view(DType::e4m3, {2, 8, 1}), view(DType::fp32, {3}));
      },
      "Weight.nvfp4: global_scale has shape [3]; expected [2].");
  expect_error(
      [] {
        Weight::int4(view(DType::int32, {1, 8, 8}), view(DType::bf16, {1, 8, 4}));
      },
      "Weight.int4: scales has 4 groups for 64 columns; expected equal groups of a multiple of 32 columns.");
}

TEST(Errors, Experts) {
  expect_error(
      [] {
        static_cast<void>(Experts(dense({2, 16, 32}), dense({2, 32, 16})));
      },
      "Experts: down has shape [2, 32, 16]; expected [2, 32, 8]");
  const auto with = [](const std::function<void(ExpertsOptions&)>& change) {
    ExpertsOptions options;
    change(options);
    return [options] { static_cast<void>(Experts(dense({2, 16, 32}), dense({2, 32, 8}), options)); };
  };
  expect_error(with([](auto& options) { options.alpha = 2.0F; }), "Experts: alpha is 2; expected none");
  expect_error(with([](auto& options) { options.limit = -1.0F; }),
               "Experts: limit is -1; expected a positive number");
  expect_error(with([](auto& options) {
                 options.down_bias = view(DType::fp32, {2, 16});
               }),
               "Experts: down_bias has shape [2, 16]; expected [2, 32].");
  expect_error(with([](auto& options) { options.down_input_scale = view(DType::fp32, {1}); }),
               "Experts: input_scales were given with input_precision native; expected fp8.");
  expect_error(with([](auto& options) { options.expert_map = view(DType::int64, {4}); }),
               "Experts: expert_map has dtype int64; expected int32.", Error::Kind::type);
}

struct MoeArguments {
  TensorView x, ids, gates, out, workspace;
  MoeOptions options;
};

TEST(Errors, MoeWritesNothingWhenItRefuses) {
  Random random;
  const Experts experts = random.experts({});
  const Batch batch = random.batch(experts, 4, 2);
  const Buffer out(DType::bf16, {4, 64});
  const Buffer workspace = workspace_for(experts, batch, {});
  const auto with = [&](const std::function<void(MoeArguments&)>& change) {
    MoeArguments call{batch.x.view(), batch.ids.view(), batch.gates.view(), out.view(), workspace.view(), {}};
    change(call);
    return [&experts, call] {
      moe(call.x, experts, call.ids, call.gates, call.out, call.workspace, call.options);
    };
  };
  expect_error(with([](auto& call) {
                 call.x = view(DType::bf16, {4, 8, 64});
               }),
               "moe: x has 3 dimensions [4, 8, 64]; expected [tokens, 64].");
  expect_error(with([](auto& call) { call.x.dtype = DType::fp32; }),
               "moe: x has dtype float32; expected bfloat16 or float16.", Error::Kind::type);
  expect_error(with([](auto& call) { call.x.device = Device::gpu(1); }),
               "moe: x is on cuda:1; expected cpu, the device of experts.");
  expect_error(with([](auto& call) { call.x.strides[1] = 2; }),
               "moe: x has strides [64, 2]; expected a last stride of 1.");
  expect_error(with([&](auto& call) { call.x.data = batch.x.address(1); }),
               "moe: x starts 2 bytes past a multiple of 16; expected it aligned.");
  expect_error(with([](auto& call) { call.ids.shape[0] = 3; }),
               "moe: ids has shape [3, 2]; expected [4, top_k].");
  expect_error(with([](auto& call) { call.gates.shape[1] = 1; }),
               "moe: gates has shape [4, 1]; expected [4, 2].");
  expect_error(with([](auto& call) { call.out.dtype = DType::fp16; }),
               "moe: out has dtype float16; expected bfloat16.", Error::Kind::type);
  expect_error(
      with([](auto& call) { call.out.strides[0] = 0; }),
      "moe: out has shape [4, 64] and strides [0, 1]; expected an output whose elements do not overlap.");
  expect_error(with([](auto& call) { --call.workspace.shape[0]; }),
               "moe: workspace has " + std::to_string(workspace.size() - 1) + " bytes; expected at least " +
                   std::to_string(workspace.size()));
  expect_error(
      with([](auto& call) { call.options.kernel = "fast"; }),
      "moe: kernel is \"fast\"; expected one of amx, avx512_bf16, avx512, avx2, generic on the CPU.");
  for (const double value : out.values()) ASSERT_TRUE(std::isnan(value));
}

TEST(Errors, Route) {
  const auto call = [](int top_k, int groups) {
    return [=] {
      RouteOptions options;
      options.groups = groups;
      route(view(DType::fp32, {1, 8}), top_k, view(DType::int32, {1, 2}), view(DType::fp32, {1, 2}), options);
    };
  };
  expect_error(call(0, 1), "route: top_k is 0; expected 1 to 32.");
  expect_error(call(9, 1), "route: top_k is 9; expected at most the 8 experts.");
  expect_error(call(2, 3), "route: groups is 3; expected a divisor of the 8 experts.");
  expect_error(call(3, 4), "route: top_k is 3; expected at most the 2 experts in top_groups groups.");
  expect_error(call(3, 1), "route: ids has shape [1, 2]; expected [1, 3].");
}

TEST(Errors, Explain) {
  const Experts experts(dense({2, 16, 32}), dense({2, 32, 8}));
  expect_error([&] { explain(experts, -1, 2); }, "explain: tokens is -1; expected 0 to 134217728.");
  expect_error([&] { explain(experts, 1, 2, DType::fp32); },
               "explain: dtype is float32; expected bfloat16 or float16.", Error::Kind::type);
}

}  // namespace
}  // namespace turnout::test
