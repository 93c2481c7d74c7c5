#include <algorithm>
#include <cmath>

#include "base/calls/attention.h"
#include "ops/cache/reference_rows.h"

namespace turnout::reference {
namespace {

std::vector<Key> keys_chosen(const KeyList& list, int token) {
  std::vector<Key> keys;
  for (int position = list.first_position; position < list.end(token); ++position) {
    const int slot = *list.entry(token, position);
    if (slot >= 0 && slot / list.page_size < list.pages)
      keys.push_back({position, slot / list.page_size, slot % list.page_size});
  }
  return keys;
}

/// The first `count` values of a cached row.
Vector cached_values(const AttentionProblem& problem, const PagedRows& cache, int page_size, const Key& key,
                     int kv_head, int count, double scale) {
  const uint8_t* row = cache.row(key.page, key.offset, kv_head);
  if (problem.format == CacheFormat::plain) return values_of(row, problem.dtype, count);
  if (is_all_fp8(problem.format)) return values_of(row, fp8_dtype_of(problem.format), count, scale);
  Vector values(count);
  if (problem.format == CacheFormat::e4m3_e8m0) {
    const uint8_t* scales = E8m0Row::scales_of(row, key.offset, page_size);
    for (int i = 0; i < count; ++i) {
      values[i] = i < E8m0Row::codes ? double{e4m3_value(row[i])} * e8m0_value(scales[i / E8m0Row::group])
                                     : load_float(row + E8m0Row::codes, DType::bf16, i - E8m0Row::codes);
    }
    return values;
  }
  for (int i = 0; i < count; ++i) {
    values[i] = i < GroupedRow::latent
                    ? double{e4m3_value(row[i])} *
                          load_float(row + GroupedRow::scales_offset, DType::fp32, i / GroupedRow::group)
                    : load_float(row + GroupedRow::rope_offset, DType::bf16, i - GroupedRow::latent);
  }
  return values;
}

/// Writes the softmax-weighted sum of `values`, and returns the log of the denominator. Logits past the last
/// value only add to the denominator, and the value of a logit of minus infinity is ignored.
double softmax_sum(const Vector& logits, const std::vector<Vector>& values, double* out, int value_dim) {
  std::fill_n(out, value_dim, 0.0);
  double largest = -INFINITY;
  for (const double logit : logits) largest = logit > largest || std::isnan(logit) ? logit : largest;
  if (largest == -INFINITY) return largest;
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - largest);
  for (size_t key = 0; key < values.size(); ++key) {
    if (logits[key] == -INFINITY) continue;
    const double probability = std::exp(logits[key] - largest) / total;
    for (int i = 0; i < value_dim; ++i) out[i] += probability * values[key][i];
  }
  return largest + std::log(total);
}

void attend(const AttentionCall& call, int token, int kv_head, const AttentionResult& out) {
  const AttentionProblem& problem = call.problem;
  std::vector<Vector> keys;
  std::vector<Vector> values;
  const auto add = [&](const PagedRows& key_rows, const PagedRows& value_rows, int page_size,
                       const Key& key) {
    keys.push_back(cached_values(problem, key_rows, page_size, key, kv_head, problem.key_dim,
                                 call.key_scale.of(kv_head)));
    values.push_back(cached_values(problem, value_rows, page_size, key, kv_head, problem.value_dim,
                                   call.value_scale.of(kv_head)));
  };
  if (problem.kind == AttentionKind::sparse_mla) {
    for (const KeyList& list : call.lists) {
      for (const Key& key : keys_chosen(list, token)) add(list.rows, list.rows, list.page_size, key);
    }
  } else {
    for (const Key& key : keys_seen(problem, call.requests, token, problem.window))
      add(call.keys, call.values, problem.page_size, key);
  }
  for (int head = kv_head * problem.group(); head < (kv_head + 1) * problem.group(); ++head) {
    std::vector<uint8_t> codes(size_t{2} * problem.key_dim);
    call.gather_query(token, head, codes.data());
    const Vector query = values_of(codes.data(), problem.dtype, problem.key_dim);
    Vector logits;
    for (const Vector& key : keys) {
      const double score = call.scale * dot(query, key);
      logits.push_back(problem.softcap > 0 ? problem.softcap * std::tanh(score / problem.softcap) : score);
    }
    logits.push_back(call.sinks.at_or(0, head, -INFINITY));
    const int64_t row = int64_t{token} * problem.heads + head;
    out.lse[row] = softmax_sum(logits, values, out.values + row * problem.value_dim, problem.value_dim);
  }
}

}  // namespace

void attention(const AttentionCall& call, const AttentionResult& out) {
  const int kv_heads = call.problem.kv_heads;
#pragma omp parallel for schedule(dynamic)
  for (int task = 0; task < call.problem.tokens * kv_heads; ++task) {
    attend(call, task / kv_heads, task % kv_heads, out);
  }
}

void merge(const MergeCall& call, const AttentionResult& out) {
  for (int64_t row = 0; row < int64_t{call.tokens} * call.heads; ++row) {
    const int token = static_cast<int>(row / call.heads);
    const int head = static_cast<int>(row % call.heads);
    out.lse[row] = softmax_sum({call.first.lse_of(token, head), call.second.lse_of(token, head)},
                               {values_of(call.first.values.row(token, head), call.dtype, call.value_dim),
                                values_of(call.second.values.row(token, head), call.dtype, call.value_dim)},
                               out.values + row * call.value_dim, call.value_dim);
  }
}

}  // namespace turnout::reference
