#include "turnout/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/attention/internal.h"
#include "ops/cache/checks.h"
#include "ops/cache/internal.h"
#include "ops/explain.h"

namespace turnout {

static std::string chosen_keys_text(const AttentionProblem& problem) {
  return join(problem.has_lengths || problem.extra_start > 0 ? ", up to " : ", ",
              counted(problem.max_keys, "chosen key"),
              problem.extra_start > 0 ? " each in two caches" : " each");
}

static const char* scales_text(CacheFormat format) {
  if (format == CacheFormat::e4m3_groups) return ", with four scales a row";
  return format == CacheFormat::e4m3_e8m0 ? ", with seven E8M0 scales a row" : "";
}

static std::string problem_text(const AttentionProblem& problem) {
  std::string text = join("problem:   ", counted(problem.tokens, "token"), " of ", name_of(problem.dtype));
  text += problem.kind == AttentionKind::sparse_mla ? chosen_keys_text(problem)
                                                    : join(" in ", counted(problem.requests, "request"),
                                                           " of up to ", counted(problem.max_keys, "key"));
  text += join(", ", counted(problem.heads, "head"));
  text += problem.kind == AttentionKind::paged
              ? join(" over ", counted(problem.kv_heads, "KV head"), ", keys of ", problem.key_dim,
                     ", values of ", problem.value_dim)
              : join(", latent ", problem.value_dim, ", rope ", problem.key_dim - problem.value_dim);
  if (!problem.causal) text += ", not causal";
  if (problem.window > 0) text += join(", window ", problem.window);
  if (problem.softcap > 0) text += join(", softcap ", problem.softcap);
  if (problem.batch_invariant) text += ", batch invariant";
  return join(text, "\ncache:     ", counted(problem.pages, "page"), " of ", problem.page_size, " in ",
              name_of(problem.format == CacheFormat::plain ? problem.dtype : fp8_dtype_of(problem.format)),
              scales_text(problem.format), '\n');
}

namespace {

AttentionRows attention_rows(const Anchor& anchor, const char* values_name, const char* lse_name,
                             const AttentionOutput& rows, int64_t value_dim) {
  const int64_t tokens = anchor.view.shape[0];
  const int64_t heads = anchor.view.shape[1];
  const HeadRows values = head_rows(
      anchor.argument(values_name, rows.values).dtype({anchor.view.dtype}).shape({tokens, heads, value_dim}));
  if (!rows.lse) return {values};
  anchor.argument(lse_name, *rows.lse).dtype({DType::fp32}).shape({tokens, heads});
  return {values, static_cast<float*>(rows.lse->data), rows.lse->strides[0], rows.lse->strides[1]};
}

AttentionRows output_rows(const Anchor& anchor, const AttentionOutput& out, int64_t value_dim) {
  const AttentionRows rows = attention_rows(anchor, "out", "lse", out, value_dim);
  anchor.argument("out", out.values).writable();
  if (out.lse) anchor.argument("lse", *out.lse).writable();
  return rows;
}

void require_lse(const char* function, const char* name, const AttentionOutput& rows) {
  if (!rows.lse) fail(function, name, " has no lse; expected one of [tokens, heads].");
}

reference::AttentionResult reference_result(const Anchor& anchor, const AttentionOutput& out,
                                            int64_t value_dim) {
  const int64_t tokens = anchor.view.shape[0];
  const int64_t heads = anchor.view.shape[1];
  require_lse(anchor.function, "out", out);
  return {reference_output(anchor, "out", out.values, {tokens, heads, value_dim}),
          reference_output(anchor, "lse", *out.lse, {tokens, heads})};
}

MergeCall merge_inputs(const Anchor& anchor, const AttentionOutput& first, const AttentionOutput& second) {
  const char* function = anchor.function;
  const TensorView& values = first.values;
  Argument(function, "first", values)
      .dtype({DType::bf16, DType::fp16})
      .shape({"tokens", "heads", "value_dim"});
  check_query_rows(anchor);
  check_dim(function, "value_dim, the last size of first,", values.shape[2], CacheFormat::plain,
            max_value_dim);
  require_lse(function, "first", first);
  require_lse(function, "second", second);
  MergeCall call;
  call.dtype = values.dtype;
  call.tokens = static_cast<int>(values.shape[0]);
  call.heads = static_cast<int>(values.shape[1]);
  call.value_dim = static_cast<int>(values.shape[2]);
  call.first = attention_rows(anchor, "first", "the lse of first", first, call.value_dim);
  call.second = attention_rows(anchor, "second", "the lse of second", second, call.value_dim);
  return call;
}

}  // namespace

template <class Options>
AttentionInputs::AttentionInputs(const char* function, AttentionKind kind, const TensorView& q,
                                 const Options& options)
    : queries_{function, "q", q}, kernel_(options.kernel) {
  const Argument argument(function, "q", q);
  argument.dtype({DType::bf16, DType::fp16})
      .shape({"tokens", "heads", kind == AttentionKind::paged ? "key_dim" : "latent + rope"},
             q.rank > 3 ? "Flatten the batch into tokens." : "");
  check_query_rows(queries_);
  if (!(options.scale > 0 && std::isfinite(options.scale))) {
    fail(function, "scale is ", options.scale, "; expected a positive, finite number.");
  }
  call_.problem.kind = kind;
  call_.problem.dtype = q.dtype;
  call_.problem.tokens = static_cast<int>(q.shape[0]);
  call_.problem.heads = static_cast<int>(q.shape[1]);
  call_.problem.batch_invariant = options.batch_invariant;
  call_.scale = options.scale;
  note({"q", q});
  if (options.sinks) {
    queries_.argument("sinks", *options.sinks).floating().shape({q.shape[1]});
    call_.sinks = {options.sinks->data, options.sinks->dtype, 0, options.sinks->strides[0]};
    note({"sinks", *options.sinks});
  }
}

AttentionInputs::AttentionInputs(const char* function, const TensorView& q, const TensorView& k_cache,
                                 const TensorView& v_cache, const PagedBatch& batch,
                                 const AttentionOptions& options)
    : AttentionInputs(function, AttentionKind::paged, q, options) {
  const KvCache cache = kv_cache_of(queries_, q.shape[2], k_cache, v_cache, options.k_scale, options.v_scale);
  if (q.shape[1] % cache.heads != 0) {
    fail(function, "q has ", q.shape[1], " heads; expected a multiple of the ", cache.heads,
         " KV heads of k_cache.");
  }
  if (options.window < 0) {
    fail(function, "window is ", options.window, "; expected a positive number of keys, or none.");
  }
  if (options.window > 0 && !options.causal) {
    fail(function, "window is ", options.window, "; expected none, since causal is false.");
  }
  if (!(options.softcap >= 0 && std::isfinite(options.softcap))) {
    fail(function, "softcap is ", options.softcap, "; expected a positive, finite number, or none.");
  }
  set_cache(cache);
  set_batch(batch);
  call_.problem.causal = options.causal;
  call_.requests.position_step = options.causal ? 1 : 0;
  call_.problem.window = std::min(options.window, max_positions);
  // No result can tell caps beyond these apart, and their factors would overflow.
  call_.problem.softcap = options.softcap > 0 ? std::clamp(options.softcap, 0x1p-60F, 0x1p60F) : 0;
  note({"k_cache", k_cache});
  note({"v_cache", v_cache});
  note({"k_scale", options.k_scale});
  note({"v_scale", options.v_scale});
}

AttentionInputs::AttentionInputs(const char* function, const TensorView& q, const NewTokens& tokens,
                                 const TensorView& k_cache, const TensorView& v_cache,
                                 const PagedBatch& batch, const AttentionOptions& options)
    : AttentionInputs(function, q, k_cache, v_cache, batch, options) {
  call_.problem.has_new_tokens = true;
  call_.new_tokens = rope_kv_write(queries_, tokens, k_cache, v_cache, options);
  note({"k", tokens.k});
  note({"v", tokens.v});
  note({"slots", tokens.slots});
  note({"cos_sin", tokens.rope.cos_sin});
  note({"positions", tokens.rope.positions});
  note({"q_norm", tokens.q_norm});
  note({"k_norm", tokens.k_norm});
  for (const NamedView& read : read_) {
    if (read.view != nullptr && read.view != &k_cache && read.view != &v_cache)
      check_apart(function, {{"k_cache", k_cache}, {"v_cache", v_cache}}, {read});
  }
}

AttentionInputs::AttentionInputs(const char* function, const TensorView& q, const TensorView& cache,
                                 const PagedBatch& batch, const MlaOptions& options)
    : AttentionInputs(function, AttentionKind::mla, q, options) {
  if (options.lengths || options.extra)
    fail(function, "lengths or extra keys were given; expected neither, since only sparse_mla takes them.");
  set_mla_cache(cache, options);
  set_batch(batch);
}

AttentionInputs::AttentionInputs(const char* function, const TensorView& q, const TensorView& cache,
                                 const TensorView& indices, const MlaOptions& options)
    : AttentionInputs(function, AttentionKind::sparse_mla, q, options) {
  set_mla_cache(cache, options);
  call_.problem.requests = call_.problem.tokens;
  set_list(call_.lists[0], {"indices", indices}, {"lengths", options.lengths});
  call_.requests.block_table = call_.lists[0].indices;
  call_.requests.table_stride = call_.lists[0].stride;
  if (options.extra) set_extra(cache, *options.extra);
}

void AttentionInputs::run(const AttentionOutput& out, const WorkspaceSource& workspace, Stream stream) {
  constexpr std::array explain_names{"explain_attention", "explain_mla", "explain_sparse_mla"};
  call_.out = output_rows(queries_, out, call_.problem.value_dim);
  const char* explain_name = call_.problem.has_new_tokens
                                 ? "explain_rope_attention"
                                 : explain_names.at(static_cast<size_t>(call_.problem.kind));
  const auto [kernel, scratch] = plan_call(call_, queries_, kernel_, workspace, explain_name);
  if (call_.problem.tokens == 0) return;
  check_apart(queries_.function, {{"workspace", scratch}, {"out", out.values}, {"lse", out.lse}}, read_);
  call_.stream = call_.new_tokens.stream = stream;
  if (call_.problem.has_new_tokens && !kernel->fuses(call_.problem)) write_new_tokens();
  run_on(queries_.view.device, kernel->run, call_);
}

void AttentionInputs::write_new_tokens() {
  const int64_t head_bytes = int64_t{2} * call_.problem.key_dim;
  call_.q = {call_.region<uint8_t>(Region::inputs), call_.problem.heads * head_bytes, head_bytes};
  call_.new_tokens.parts[2].to = {call_.q.data, 0, call_.q.token_stride, call_.q.head_stride};
  run_on(queries_.view.device, cpu::write_cache, TURNOUT_RUN(gpu::write_cache), call_.new_tokens);
  call_.problem.has_new_tokens = false;
}

Plan AttentionInputs::explain(const DeviceFacts& device) const {
  return explain_problem(queries_.function, call_.problem, device, kernel_);
}

void AttentionInputs::run_reference(const AttentionOutput& out) const {
  reference::attention(call_, reference_result(queries_, out, call_.problem.value_dim));
}

void AttentionInputs::set_cache(const KvCache& cache) {
  // Only now, so that a wrong head size is not reported as a wrong stride.
  call_.q = head_rows(queries_.argument("q", queries_.view));
  AttentionProblem& problem = call_.problem;
  problem.format = cache.format;
  problem.kv_heads = cache.heads;
  problem.key_dim = cache.key_dim;
  problem.value_dim = cache.value_dim;
  problem.pages = cache.pages;
  problem.page_size = cache.page_size;
  const int value_bytes = cache.format == CacheFormat::plain ? 2 : 1;
  problem.heads_apart =
      cache.heads > 1 && (cache.keys.head_stride != int64_t{cache.key_dim} * value_bytes ||
                          cache.values.head_stride != int64_t{cache.value_dim} * value_bytes);
  call_.keys = cache.keys;
  call_.values = cache.values;
  call_.key_scale = cache.key_scale;
  call_.value_scale = cache.value_scale;
}

void AttentionInputs::set_mla_cache(const TensorView& view, const MlaOptions& options) {
  const TensorView& q = queries_.view;
  int64_t width = q.shape[2];
  const char* width_name = "latent + rope, the last size of q,";
  if (options.q_rope) {
    if (width != options.latent) {
      fail(queries_.function, "the last size of q is ", width, "; expected latent, ", options.latent,
           ", since q_rope is given.");
    }
    queries_.argument("q_rope", *options.q_rope).dtype({q.dtype}).shape({q.shape[0], q.shape[1], "rope"});
    width += options.q_rope->shape[2];
    width_name = "latent + rope, the last sizes of q and q_rope,";
  }
  const MlaCache cache = mla_cache_of(queries_, options.latent, width, width_name, view, options.cache_scale);
  set_cache(
      {cache, 1, static_cast<int>(width), options.latent, cache.rows, cache.rows, cache.scale, cache.scale});
  if (options.q_rope) {
    call_.q_rope = head_rows(queries_.argument("q_rope", *options.q_rope));
  } else if (call_.problem.tokens > 0) {
    call_.q_rope = {call_.q.data + int64_t{2} * options.latent, call_.q.token_stride, call_.q.head_stride};
  }
  call_.lists[0] = {cache.rows, cache.pages, cache.page_size, 0};
  note({"q_rope", options.q_rope});
  note({"cache", view});
  note({"cache_scale", options.cache_scale});
}

void AttentionInputs::set_list(KeyList& list, const NamedView& indices, const NamedView& lengths) {
  const int64_t tokens = call_.problem.tokens;
  queries_.argument(indices.name, *indices.view)
      .dtype({DType::int32})
      .shape({tokens, "top_k"})
      .contiguous_rows();
  const int64_t top_k = indices.view->shape[1];
  if (top_k > max_positions - list.first_position) {
    fail(queries_.function, "top_k, the second size of ", indices.name, ", is ", top_k, "; expected 0 to ",
         max_positions - list.first_position, '.');
  }
  list.top_k = static_cast<int>(top_k);
  list.indices = static_cast<const int32_t*>(indices.view->data);
  list.stride = indices.view->strides[0];
  if (lengths.view != nullptr) {
    queries_.argument(lengths.name, *lengths.view).dtype({DType::int32}).shape({tokens}).contiguous_rows();
    list.lengths = static_cast<const int32_t*>(lengths.view->data);
  }
  call_.requests.kv_lens = list.lengths;
  call_.problem.has_lengths = lengths.view != nullptr;
  call_.problem.max_keys = list.first_position + list.top_k;
  note(indices);
  note(lengths);
}

void AttentionInputs::set_extra(const TensorView& first_cache, const ExtraKeys& extra) {
  AttentionProblem& problem = call_.problem;
  queries_.argument("extra_cache", extra.cache)
      .dtype({first_cache.dtype})
      .shape({"pages", "page_size", first_cache.shape[2]});
  const MlaCache cache =
      mla_cache_of(queries_, problem.value_dim, problem.key_dim, "", extra.cache, {}, "extra_cache");
  problem.extra_start = round_up(std::max(problem.max_keys, 1), KeyList::alignment);
  call_.lists[1] = {cache.rows, cache.pages, cache.page_size, problem.extra_start};
  set_list(call_.lists[1], {"extra_indices", extra.indices}, {"extra_lengths", extra.lengths});
  note({"extra_cache", extra.cache});
}

void AttentionInputs::set_batch(const PagedBatch& batch) {
  const BatchShape shape = batch_of(queries_, batch, call_.problem.page_size);
  call_.requests = shape.requests;
  call_.problem.requests = shape.count;
  call_.problem.max_keys = shape.max_keys;
  note({"block_table", batch.block_table});
  note({"query_starts", batch.query_starts});
  note({"kv_lens", batch.kv_lens});
  note({"page_starts", batch.page_starts});
}

void attention(const TensorView& q, const TensorView& k_cache, const TensorView& v_cache,
               const PagedBatch& batch, const AttentionOutput& out, const TensorView& workspace,
               const AttentionOptions& options, Stream stream) {
  AttentionInputs("attention", q, k_cache, v_cache, batch, options).run(out, always(workspace), stream);
}

void rope_attention(const TensorView& q, const NewTokens& tokens, const TensorView& k_cache,
                    const TensorView& v_cache, const PagedBatch& batch, const AttentionOutput& out,
                    const TensorView& workspace, const AttentionOptions& options, Stream stream) {
  AttentionInputs("rope_attention", q, tokens, k_cache, v_cache, batch, options)
      .run(out, always(workspace), stream);
}

void mla(const TensorView& q, const TensorView& cache, const PagedBatch& batch, const AttentionOutput& out,
         const TensorView& workspace, const MlaOptions& options, Stream stream) {
  AttentionInputs("mla", q, cache, batch, options).run(out, always(workspace), stream);
}

void sparse_mla(const TensorView& q, const TensorView& cache, const TensorView& indices,
                const AttentionOutput& out, const TensorView& workspace, const MlaOptions& options,
                Stream stream) {
  AttentionInputs("sparse_mla", q, cache, indices, options).run(out, always(workspace), stream);
}

void merge_attention(const AttentionOutput& first, const AttentionOutput& second, const AttentionOutput& out,
                     Stream stream) {
  constexpr const char* function = "merge_attention";
  const Anchor anchor{function, "first", first.values};
  MergeCall call = merge_inputs(anchor, first, second);
  call.out = output_rows(anchor, out, call.value_dim);
  call.stream = stream;
  if (call.tokens == 0) return;
  const NamedView first_lse("the lse of first", first.lse);
  const NamedView second_lse("the lse of second", second.lse);
  // A merge reads each element before it writes it.
  check_same_or_apart(function, {"out", out.values}, {"first", first.values});
  check_same_or_apart(function, {"out", out.values}, {"second", second.values});
  check_same_or_apart(function, {"lse", out.lse}, first_lse);
  check_same_or_apart(function, {"lse", out.lse}, second_lse);
  check_apart(function, {{"out", out.values}}, {{"lse", out.lse}, first_lse, second_lse});
  check_apart(function, {{"lse", out.lse}}, {{"first", first.values}, {"second", second.values}});
  const Device device = first.values.device;
  run_on(device, cpu::merge, TURNOUT_RUN(gpu::merge), call);
}

Plan explain_attention(const TensorView& q, const TensorView& k_cache, const TensorView& v_cache,
                       const PagedBatch& batch, const AttentionOptions& options) {
  return AttentionInputs("explain_attention", q, k_cache, v_cache, batch, options)
      .explain(facts_of(q.device));
}

Plan explain_rope_attention(const TensorView& q, const NewTokens& tokens, const TensorView& k_cache,
                            const TensorView& v_cache, const PagedBatch& batch,
                            const AttentionOptions& options) {
  return AttentionInputs("explain_rope_attention", q, tokens, k_cache, v_cache, batch, options)
      .explain(facts_of(q.device));
}

Plan explain_mla(const TensorView& q, const TensorView& cache, const PagedBatch& batch,
                 const MlaOptions& options) {
  return AttentionInputs("explain_mla", q, cache, batch, options).explain(facts_of(q.device));
}

Plan explain_sparse_mla(const TensorView& q, const TensorView& cache, const TensorView& indices,
                        const MlaOptions& options) {
  return AttentionInputs("explain_sparse_mla", q, cache, indices, options).explain(facts_of(q.device));
}

void reference_merge_attention(const AttentionOutput& first, const AttentionOutput& second,
                               const AttentionOutput& out) {
  const Anchor anchor{"reference_merge_attention", "first", first.values};
  const MergeCall call = merge_inputs(anchor, first, second);
  reference::merge(call, reference_result(anchor, out, call.value_dim));
}

}  // namespace turnout
