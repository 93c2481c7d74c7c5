#include <algorithm>
#include <cmath>

#include "base/calls/indexer.h"
#include "ops/cache/reference_rows.h"

namespace turnout::reference {
namespace {

struct ScoredKey : Key {
  double score;
};

std::vector<ScoredKey> scored_keys(const IndexerCall& call, int token) {
  const IndexerProblem& problem = call.problem;
  std::vector<Vector> queries(problem.heads);
  for (int head = 0; head < problem.heads; ++head) {
    queries[head] = values_of(call.q.row(token, head), problem.q_dtype, problem.dim);
  }
  std::vector<ScoredKey> scored;
  for (const Key& key : keys_seen(problem, call.requests, token, 0)) {
    const Vector values = values_of(call.keys.row(key.page, key.offset), problem.key_dtype, problem.dim);
    double sum = 0;
    for (int head = 0; head < problem.heads; ++head) {
      const double score = dot(queries[head], values);
      sum += call.weights.at(token, head) * (score < 0 ? 0 : score);
    }
    scored.push_back({key, call.scales.data != nullptr ? call.scales.at(key.page, key.offset) * sum : sum});
  }
  return scored;
}

}  // namespace

void index_scores(const IndexerCall& call, double* out, int64_t columns) {
#pragma omp parallel for schedule(dynamic)
  for (int token = 0; token < call.problem.tokens; ++token) {
    std::fill_n(out + token * columns, columns, -INFINITY);
    for (const ScoredKey& key : scored_keys(call, token)) {
      if (key.position < columns) out[token * columns + key.position] = key.score;
    }
  }
}

void index_top_k(const IndexerCall& call) {
  const IndexerProblem& problem = call.problem;
#pragma omp parallel for schedule(dynamic)
  for (int token = 0; token < problem.tokens; ++token) {
    std::vector<ScoredKey> keys = scored_keys(call, token);
    std::erase_if(keys, [](const ScoredKey& key) { return !(key.score > -INFINITY); });
    std::ranges::stable_sort(keys, std::greater{}, &ScoredKey::score);
    keys.resize(std::min<size_t>(keys.size(), problem.top_k));
    std::ranges::sort(keys, {}, &ScoredKey::position);
    int32_t* out = call.indices + token * call.indices_stride;
    std::fill_n(out, problem.top_k, -1);
    for (const ScoredKey& key : keys) {
      *out++ = call.positions ? key.position : key.page * problem.page_size + key.offset;
    }
  }
}

}  // namespace turnout::reference
