// Bad input to attention, the indexer and cache writes.
#include "errors.h"
#include "paged.h"

namespace turnout::test {
namespace {

constexpr Error::Kind type = Error::Kind::type;

/// The valid arguments of every operation, for a test to spoil. `dense` needs a workspace.
struct Arguments {
  AttentionCase dense{{.requests = {{2, 512}}, .heads = 4, .kv_heads = 2, .key_dim = 16, .value_dim = 8}};
  Attended result{DType::bf16, 2, 4, 8};
  Buffer scratch = workspace_for(dense.plan(""));
  TensorView q = dense.q.view();
  TensorView keys = dense.keys.view();
  TensorView values = dense.values.view();
  PagedBatch batch = dense.batch;
  AttentionOutput out = result.output();
  TensorView workspace = scratch.view();
  AttentionOptions options = [] {
    AttentionOptions defaults;
    defaults.scale = 1;
    return defaults;
  }();
};

void expect_refused(const std::function<void(Arguments&)>& spoil, const std::string& message,
                    Error::Kind kind = Error::Kind::value) {
  Arguments a;
  spoil(a);
  expect_error([&] { attention(a.q, a.keys, a.values, a.batch, a.out, a.workspace, a.options); },
               "attention: " + message, kind);
  EXPECT_TRUE(std::isnan(a.result.values.get(0)));
}

TEST(PagedErrors, QueriesAndCaches) {
  expect_refused(
      [](auto& a) {
        a.q = view(DType::bf16, {2, 64});
      },
      "q has 2 dimensions [2, 64]; expected [tokens, heads, key_dim].");
  expect_refused([](auto& a) { a.q.dtype = DType::fp32; }, "q has dtype float32; expected bfloat16 or", type);
  expect_refused([](auto& a) { a.q.shape[1] = 3; }, "q has 3 heads; expected a multiple of the 2 KV heads");
  expect_refused([](auto& a) { a.q.shape[1] = 0; }, "q has 2 tokens of 0 heads; expected 1 to 1024 heads");
  expect_refused([](auto& a) { a.q.shape[0] = 1 << 27; }, "q has 134217728 tokens of 4 heads; expected");
  expect_refused([](auto& a) { a.q.strides[1] = 12; },
                 "q has strides [64, 12, 1]; expected rows a multiple of 16");
  expect_refused([](auto& a) { a.q.shape[2] = 8; },
                 "k_cache has shape [33, 16, 2, 16]; expected [pages, page_size, kv_heads, 8].");
  expect_refused([](auto& a) { a.keys.dtype = DType::fp16; },
                 "k_cache has dtype float16; expected bfloat16, float8_e4m3fn or float8_e4m3fnuz.", type);
  expect_refused([](auto& a) { a.values.dtype = DType::e4m3; }, "v_cache has dtype float8_e4m3fn; expected",
                 type);
  expect_refused([](auto& a) { a.values.shape[0] = 3; },
                 "v_cache has shape [3, 16, 2, 8]; expected [33, 16, 2, value_dim].");
  expect_refused([](auto& a) { a.values.shape[3] = 520; },
                 "value_dim, the last size of v_cache, is 520; expected a multiple of 8 from 8 to 512.");
  expect_refused([](auto& a) { a.keys.dtype = a.values.dtype = DType::e4m3; },
                 "value_dim, the last size of v_cache, is 8; expected a multiple of 16");
  expect_refused([](auto& a) { a.keys.shape[0] = a.values.shape[0] = 1 << 27; },
                 "k_cache has 134217728 pages of 16; expected a page size of 1 to");
  expect_refused([](auto& a) { a.keys.device = Device::gpu(1); },
                 "k_cache is on cuda:1; expected cpu, the device of q.");
}

TEST(PagedErrors, BatchesAndOptions) {
  expect_refused([](auto& a) { a.batch.kv_lens.dtype = DType::uint8; },
                 "kv_lens has dtype uint8; expected int32.", type);
  expect_refused([](auto& a) { a.batch.query_starts.shape[0] = 1; },
                 "query_starts has shape [1]; expected [2].");
  expect_refused([](auto& a) { a.batch.block_table.strides[1] = 2; },
                 "block_table has strides [32, 2]; expected");
  expect_refused([](auto& a) { a.batch.page_starts = a.batch.kv_lens; },
                 "block_table has 2 dimensions [1, 32]; expected [pages].");
  expect_refused([](auto& a) { a.options.scale = 0; }, "scale is 0; expected a positive, finite number.");
  expect_refused([](auto& a) { a.options.window = -1; }, "window is -1; expected");
  expect_refused([](auto& a) { a.options.softcap = NAN; }, "softcap is nan; expected");
  expect_refused([](auto& a) { a.options.sinks = view(DType::fp32, {2}); },
                 "sinks has shape [2]; expected [4].");
  expect_refused([](auto& a) { a.options.v_scale = view(DType::fp32, {1}); },
                 "v_scale was given with a cache of bfloat16; expected none");
  expect_refused([](auto& a) { a.options.kernel = "hopper"; },
                 "kernel is \"hopper\"; expected one of avx512, avx2, generic on the CPU.");
}

TEST(PagedErrors, OutputsAndWorkspaces) {
  expect_refused([](auto& a) { a.out.values.shape[2] = 16; },
                 "out has shape [2, 4, 16]; expected [2, 4, 8].");
  expect_refused([](auto& a) { a.out.values.strides[0] = 24; },
                 "out has shape [2, 4, 8] and strides [24, 8, 1]; expected an output whose elements do not");
  expect_refused([](auto& a) { a.out.lse->dtype = DType::bf16; }, "lse has dtype bfloat16; expected float32.",
                 type);
  expect_refused([](auto& a) { a.out.values.data = a.q.data; },
                 "out overlaps q; expected memory of its own.");
  expect_refused([](auto& a) { a.out.lse->data = a.values.data; }, "lse overlaps v_cache");
  expect_refused([](auto& a) { a.q.data = a.workspace.data; }, "workspace overlaps q");
  expect_refused([](auto& a) { --a.workspace.shape[0]; }, "workspace has ");
}

TEST(PagedErrors, Mla) {
  const Pages pages({{1, 4}}, 4);
  const auto explain = [&](int width, DType dtype, int row, int latent) {
    MlaOptions options;
    options.scale = 1;
    options.latent = latent;
    return [=, &pages] {
      explain_mla(view(DType::bf16, {1, 2, width}), view(dtype, {2, 4, row}), pages.batch(), options);
    };
  };
  expect_error(explain(320, DType::bf16, 320, 512),
               "explain_mla: latent + rope, the last size of q, is 320; expected at least latent, 512.");
  expect_error(explain(576, DType::bf16, 512, 512),
               "explain_mla: cache has shape [2, 4, 512]; expected [pages, page_size, 576].");
  expect_error(explain(576, DType::uint8, 576, 512),
               "explain_mla: cache has rows of 576 uint8; expected 656");
  expect_error(explain(320, DType::uint8, 656, 256),
               "explain_mla: latent is 256; expected 512 for a cache of uint8.");
}

TEST(PagedErrors, Indexer) {
  const IndexerCase in({.cache = DType::e4m3});
  const auto explain = [&](const TensorView& weights, const IndexCache& cache, int top_k) {
    return [=, &in] { explain_index_top_k(in.q.view(), weights, cache, in.pages.batch(), top_k); };
  };
  expect_error(explain(in.weights.view(), in.cache(), 0), "explain_index_top_k: top_k is 0; expected 1 to");
  expect_error(explain(view(DType::fp32, {13, 8}), in.cache(), 4),
               "explain_index_top_k: weights has shape [13, 8]; expected [13, 32].");
  expect_error(explain(in.weights.view(), {in.keys.view(), {}}, 4),
               "explain_index_top_k: scales are missing; expected float32 [16, 16]");
  expect_error(explain(in.weights.view(), {view(DType::bf16, {16, 16, 128}), in.scales->view()}, 4),
               "explain_index_top_k: scales were given with a cache of bfloat16");
}

TEST(PagedErrors, WritesAndMerges) {
  const Buffer k(DType::bf16, {2, 1, 8});
  const Buffer cache(DType::bf16, {2, 4, 1, 8});
  const Buffer slots(DType::int32, {2});
  expect_error([&] { write_kv_cache(k.view(), k.view(), cache.view(), cache.view(), slots.view()); },
               "write_kv_cache: k_cache overlaps v_cache");
  expect_error(
      [&] { write_kv_cache(k.view(), k.view(), cache.view(), cache.view(), slots.rows(0, 1).view()); },
      "write_kv_cache: slots has shape [1]; expected [2].");
  expect_error(
      [&] {
        write_index_cache(view(DType::bf16, {2, 16}), {view(DType::bf16, {1, 4, 16}), {}}, slots.view(),
                          true);
      },
      "write_index_cache: round_scales was set with a cache of bfloat16");
  const Attended parts(DType::bf16, 3, 2, 8);
  const auto rows = [&](int first) {
    return AttentionOutput{parts.values.rows(first, 2).view(), parts.lse.rows(first, 2).view()};
  };
  expect_error(
      [&] {
        merge_attention(rows(0), {rows(0).values, {}}, rows(0));
      },
      "merge_attention: second has no lse");
  expect_error([&] { merge_attention(rows(0), rows(0), rows(1)); }, "merge_attention: out overlaps first");
}

}  // namespace
}  // namespace turnout::test
