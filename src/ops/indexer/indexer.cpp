#include "turnout/indexer.h"

#include <bit>

#include "ops/cache/checks.h"
#include "ops/explain.h"
#include "ops/indexer/internal.h"

namespace turnout {

static std::string problem_text(const IndexerProblem& problem) {
  return join("problem:   ", counted(problem.tokens, "token"), " of ", name_of(problem.q_dtype), " in ",
              counted(problem.requests, "request"), ", top-", problem.top_k, " of up to ",
              counted(problem.max_keys, "key"), ", ", counted(problem.heads, "head"), " of ", problem.dim,
              "\ncache:     ", counted(problem.pages, "page"), " of ", problem.page_size, " in ",
              name_of(problem.key_dtype), '\n');
}

namespace {

/// The checked inputs of `index_scores` or `index_top_k`, and all that can be done with them.
class Inputs {
 public:
  Inputs(const char* function, const TensorView& q, const TensorView& weights, const IndexCache& cache,
         const PagedBatch& batch, int tokens_per_key)
      : queries_{function, "q", q}, weights_(weights), cache_(cache), batch_(batch) {
    const Argument argument(function, "q", q);
    argument.dtype({DType::bf16, DType::fp16, DType::e4m3, DType::e4m3fnuz})
        .shape({"tokens", "heads", "dim"}, q.rank > 3 ? "Flatten the batch into tokens." : "");
    check_query_rows(queries_);
    const KeyCache keys = key_cache_of(queries_, q.shape[2], cache);
    const BatchShape shape = batch_of(queries_, batch, keys.page_size);
    call_.q = head_rows(argument);
    call_.weights = queries_.argument("weights", weights).floating().shape({q.shape[0], q.shape[1]}).array();
    call_.keys = keys.keys;
    call_.scales = keys.scales;
    if (tokens_per_key < 1 || !std::has_single_bit(static_cast<unsigned>(tokens_per_key)))
      fail(function, "tokens_per_key is ", tokens_per_key, "; expected a power of two.");
    call_.requests = shape.requests;
    call_.requests.key_shift = std::countr_zero(static_cast<unsigned>(tokens_per_key));
    IndexerProblem& problem = call_.problem;
    problem.q_dtype = q.dtype;
    problem.key_dtype = cache.keys.dtype;
    problem.tokens = static_cast<int>(q.shape[0]);
    problem.requests = shape.count;
    problem.heads = static_cast<int>(q.shape[1]);
    problem.dim = static_cast<int>(q.shape[2]);
    problem.pages = keys.pages;
    problem.page_size = keys.page_size;
    problem.max_keys = shape.max_keys;
  }

  Inputs& choosing(int64_t top_k) {
    check_range(queries_.function, "top_k", top_k, 1, max_positions);
    call_.problem.top_k = static_cast<int>(top_k);
    return *this;
  }

  Inputs& into_scores(const TensorView& out) {
    check_output(out, DType::fp32, "positions");
    call_.scores = {static_cast<float*>(out.data), out.strides[0], static_cast<int>(out.shape[1]), 0,
                    call_.problem.tokens};
    return *this;
  }

  Inputs& into_indices(const TensorView& out, bool positions) {
    check_output(out, DType::int32, "top_k");
    call_.indices = static_cast<int32_t*>(out.data);
    call_.indices_stride = out.strides[0];
    call_.positions = positions;
    return choosing(out.shape[1]);
  }

  void run(const TensorView& out, const WorkspaceSource& workspace, std::string_view forced, Stream stream) {
    const auto [kernel, scratch] = plan_call(call_, queries_, forced, workspace, "explain_index_top_k");
    if (call_.problem.tokens == 0 || out.shape[1] == 0) return;
    check_apart(queries_.function, {{"workspace", scratch}, {"out", out}},
                {{"q", queries_.view},
                 {"weights", weights_},
                 {"cache", cache_.keys},
                 {"scales", cache_.scales},
                 {"block_table", batch_.block_table},
                 {"query_starts", batch_.query_starts},
                 {"kv_lens", batch_.kv_lens},
                 {"page_starts", batch_.page_starts}});
    call_.stream = stream;
    run_on(queries_.view.device, kernel->run, call_);
  }

  [[nodiscard]] const Anchor& queries() const { return queries_; }
  [[nodiscard]] const IndexerCall& call() const { return call_; }

 private:
  void check_output(const TensorView& out, DType dtype, const char* columns) const {
    queries_.argument("out", out)
        .dtype({dtype})
        .shape({call_.problem.tokens, columns})
        .contiguous_rows()
        .writable();
    check_range(queries_.function, "the second size of out", out.shape[1], 0, max_positions);
  }

  Anchor queries_;
  const TensorView& weights_;
  const IndexCache& cache_;
  const PagedBatch& batch_;
  IndexerCall call_;
};

}  // namespace

void index_scores(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                  const PagedBatch& batch, const TensorView& out, const IndexerOptions& options,
                  Stream stream) {
  Inputs("index_scores", q, weights, cache, batch, options.tokens_per_key)
      .into_scores(out)
      .run(out, always({}), options.kernel, stream);
}

void run_index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                     const PagedBatch& batch, const TensorView& out, const WorkspaceSource& workspace,
                     const IndexerOptions& options, Stream stream) {
  Inputs("index_top_k", q, weights, cache, batch, options.tokens_per_key)
      .into_indices(out, options.positions)
      .run(out, workspace, options.kernel, stream);
}

void index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                 const PagedBatch& batch, const TensorView& out, const TensorView& workspace,
                 const IndexerOptions& options, Stream stream) {
  run_index_top_k(q, weights, cache, batch, out, always(workspace), options, stream);
}

Plan explain_index_top_k_on(const DeviceFacts& device, const TensorView& q, const TensorView& weights,
                            const IndexCache& cache, const PagedBatch& batch, int top_k,
                            const IndexerOptions& options) {
  constexpr const char* function = "explain_index_top_k";
  const IndexerProblem problem =
      Inputs(function, q, weights, cache, batch, options.tokens_per_key).choosing(top_k).call().problem;
  return explain_problem(function, problem, device, options.kernel);
}

Plan explain_index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                         const PagedBatch& batch, int top_k, const IndexerOptions& options) {
  return explain_index_top_k_on(facts_of(q.device), q, weights, cache, batch, top_k, options);
}

void reference_index_scores(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                            const PagedBatch& batch, const TensorView& out, int tokens_per_key) {
  const Inputs inputs("reference_index_scores", q, weights, cache, batch, tokens_per_key);
  double* scores = reference_output(inputs.queries(), "out", out, {q.shape[0], "positions"});
  reference::index_scores(inputs.call(), scores, out.shape[1]);
}

void reference_index_top_k(const TensorView& q, const TensorView& weights, const IndexCache& cache,
                           const PagedBatch& batch, const TensorView& out, bool positions,
                           int tokens_per_key) {
  constexpr const char* function = "reference_index_top_k";
  Argument(function, "q", q).on(Device::cpu(), "the reference");
  reference::index_top_k(
      Inputs(function, q, weights, cache, batch, tokens_per_key).into_indices(out, positions).call());
}

}  // namespace turnout
