#include "paged.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "ops/attention/internal.h"

namespace turnout::test {

Pages::Pages(const std::vector<RequestSpec>& specs, int size) : requests(specs), page_size(size) {
  int longest = 0;
  std::vector<double> first_tokens{0};
  std::vector<double> keys;
  for (const RequestSpec& request : requests) {
    longest = std::max(longest, ceil_div(request.keys, page_size));
    count += ceil_div(request.keys, page_size);
    first_tokens.push_back(tokens += request.queries);
    keys.push_back(request.keys);
  }
  std::vector<int> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  std::shuffle(ids.begin(), ids.end(), std::mt19937(1));
  const int64_t rows = std::ssize(requests);
  table = Buffer(DType::int32, {rows, longest});
  starts = Buffer::of(DType::int32, {rows + 1}, first_tokens);
  lengths = Buffer::of(DType::int32, {rows}, keys);
  auto next = ids.begin();
  for (int64_t row = 0; row < rows; ++row) {
    for (int page = 0; page < longest; ++page) {
      table.set(row * longest + page, page * page_size < requests[row].keys ? *next++ : ids.back());
    }
  }
}

int Pages::slot(int request, int position) const {
  const double page = table.get(request * table.view().shape[1] + position / page_size);
  return static_cast<int>(page) * page_size + position % page_size;
}

Buffer Pages::seen_slots(int window) const {
  std::vector<double> slots;
  for (int index = 0; const auto& [queries, keys] : requests) {
    const int first = window > 0 ? std::max(0, keys - queries + 1 - window) : 0;
    for (int position = first; position < keys && queries > 0; ++position)
      slots.push_back(slot(index, position));
    ++index;
  }
  return Buffer::of(DType::int64, {std::ssize(slots)}, slots);
}

Buffer noise(DType dtype, const std::vector<int64_t>& shape, float limit, int seed) {
  Buffer buffer(dtype, shape);
  const int64_t size = buffer.size();
  const int64_t bytes = size_of(dtype);
  // Elements are copies of a thousand drawn ones, since tests are built without optimisation.
  constexpr int kinds = 1024;
  const Buffer drawn = Random().fill(Buffer(dtype, {kinds}), -limit, limit);
  const uint8_t* from = drawn.address(0);
  auto* to = static_cast<uint8_t*>(buffer.view().data);
  uint64_t state = seed;
  for (int64_t i = 0; i < size; ++i) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    std::memcpy(to + i * bytes, from + (state >> 40) % kinds * bytes, bytes);
  }
  return buffer;
}

bool same_bytes(const Buffer& a, const Buffer& b) {
  return a.size() == b.size() && a.size() > 0 &&
         std::memcmp(a.view().data, b.view().data, a.size() * size_of(a.view().dtype)) == 0;
}

testing::AssertionResult agree(const Attended& out, const Attended& expected) {
  for (int64_t row = 0; row < expected.lse.size(); ++row) {
    const double lse = out.lse.get(row);
    const double wanted = expected.lse.get(row);
    if (lse != wanted && !(std::abs(lse - wanted) <= 1e-4)) {
      return testing::AssertionFailure() << "row " << row << " has lse " << lse << ", not " << wanted;
    }
  }
  return rows_agree(out.values, expected.values, cpu_tolerance(out.values.view().dtype));
}

AttentionCase::AttentionCase(const AttentionSpec& given)
    : spec(given),
      pages(spec.requests, spec.page_size),
      batch(pages.batch()),
      q(noise(spec.dtype, {pages.tokens, spec.heads, spec.key_dim}, 4)) {
  if (spec.sinks) sinks = noise(DType::bf16, {spec.heads}, 6);
  if (spec.cache == DType::e4m3) {
    key_scale = Random().fill(Buffer(DType::fp32, {spec.kv_heads}), 0.01, 0.02);
    value_scale = Random().fill(Buffer(DType::fp32, {spec.kv_heads}), 0.03, 0.09);
  }
  const Buffer slots = pages.seen_slots(spec.window);
  const int64_t count = slots.size();
  if (spec.operation == Operation::attention) {
    keys = Buffer(spec.cache, {pages.count, spec.page_size, spec.kv_heads, spec.key_dim});
    values = Buffer(spec.cache, {pages.count, spec.page_size, spec.kv_heads, spec.value_dim});
    write_kv_cache(noise(spec.dtype, {count, spec.kv_heads, spec.key_dim}, 2, 2).view(),
                   noise(spec.dtype, {count, spec.kv_heads, spec.value_dim}, 2, 3).view(), keys.view(),
                   values.view(), slots.view(), view_of(key_scale), view_of(value_scale));
    return;
  }
  const int rope = spec.key_dim - spec.value_dim;
  keys = spec.cache == DType::e8m0
             ? Buffer(DType::uint8, {pages.count, spec.page_size, 584})
             : Buffer(spec.cache, {pages.count, spec.page_size,
                                   spec.cache == DType::uint8 ? 528 + 2 * rope : spec.key_dim});
  const Buffer latent = noise(spec.dtype, {count, spec.value_dim}, 2, 2);
  // A large value here and there, so that the scales of a row differ.
  for (int64_t i = 0; i < latent.size(); i += 331) latent.set(i, 3 * latent.get(i));
  write_mla_cache(latent.view(), noise(spec.dtype, {count, rope}, 2, 3).view(), keys.view(), slots.view(),
                  view_of(key_scale));
  if (spec.operation != Operation::sparse_mla) return;
  const int64_t top_k = pages.table.view().shape[1] * spec.page_size;
  indices = Buffer(DType::int32, {pages.tokens, top_k});
  for (int index = 0, token = 0; const auto& [queries, length] : spec.requests) {
    for (int query = 0; query < queries; ++query, ++token) {
      for (int position = 0; position <= length - queries + query; ++position) {
        indices.set(token * top_k + position, pages.slot(index, position));
      }
    }
    ++index;
  }
}

AttentionOptions AttentionCase::options(const std::string& kernel) const {
  return {1 / std::sqrt(static_cast<float>(spec.key_dim)),
          spec.window,
          spec.softcap,
          view_of(sinks),
          view_of(key_scale),
          view_of(value_scale),
          kernel,
          spec.causal,
          spec.batch_invariant};
}

MlaOptions AttentionCase::mla_options(const std::string& kernel) const {
  return {options(kernel).scale, spec.value_dim,   view_of(sinks), view_of(key_scale),  kernel,
          std::nullopt,          view_of(lengths), extra,          spec.batch_invariant};
}

Plan AttentionCase::plan(const std::string& kernel) const {
  if (spec.operation == Operation::mla) return explain_mla(q.view(), keys.view(), batch, mla_options(kernel));
  if (spec.operation == Operation::sparse_mla) {
    return explain_sparse_mla(q.view(), keys.view(), indices.view(), mla_options(kernel));
  }
  return explain_attention(q.view(), keys.view(), values.view(), batch, options(kernel));
}

void AttentionCase::run_into(const Attended& out, const Buffer& workspace, const std::string& kernel) const {
  if (spec.operation == Operation::mla) {
    mla(q.view(), keys.view(), batch, out.output(), workspace.view(), mla_options(kernel));
  } else if (spec.operation == Operation::sparse_mla) {
    sparse_mla(q.view(), keys.view(), indices.view(), out.output(), workspace.view(), mla_options(kernel));
  } else {
    attention(q.view(), keys.view(), values.view(), batch, out.output(), workspace.view(), options(kernel));
  }
}

Attended AttentionCase::run(const std::string& kernel) const {
  Attended out(spec.dtype, q.view().shape[0], spec.heads, spec.value_dim);
  run_into(out, workspace_for(plan(kernel)), kernel);
  return out;
}

Attended AttentionCase::reference() const {
  Attended out(DType::fp64, q.view().shape[0], spec.heads, spec.value_dim);
  if (spec.operation == Operation::mla) {
    AttentionInputs("reference_mla", q.view(), keys.view(), batch, mla_options(""))
        .run_reference(out.output());
  } else if (spec.operation == Operation::sparse_mla) {
    AttentionInputs("reference_sparse_mla", q.view(), keys.view(), indices.view(), mla_options(""))
        .run_reference(out.output());
  } else {
    AttentionInputs("reference_attention", q.view(), keys.view(), values.view(), batch, options(""))
        .run_reference(out.output());
  }
  return out;
}

static AttentionSpec with_other_pages(AttentionSpec spec) {
  spec.page_size = 2;
  for (RequestSpec& request : spec.requests) request.keys += 40;
  return spec;
}

TwoCacheCase::TwoCacheCase(const AttentionSpec& given)
    : AttentionCase(given), second(with_other_pages(given)) {
  lengths = Buffer(DType::int32, {pages.tokens});
  second.lengths = Buffer(DType::int32, {pages.tokens});
  for (int token = 0; token < pages.tokens; ++token) {
    lengths->set(token, 66 - 30 * token);
    second.lengths->set(token, token == 0 ? INT32_MAX : 13 * (token - 1));
  }
  extra = {second.keys.view(), second.indices.view(), second.lengths->view()};
}

IndexerCase::IndexerCase(const IndexerSpec& spec)
    : pages(spec.requests, spec.page_size),
      q(noise(spec.q, {pages.tokens, spec.heads, spec.dim}, 1)),
      weights(noise(DType::fp32, {pages.tokens, spec.heads}, 1, 2)),
      keys(spec.cache, {pages.count, spec.page_size, spec.dim}) {
  if (spec.cache == DType::e4m3) scales = Buffer(DType::fp32, {pages.count, spec.page_size});
  const Buffer slots = pages.seen_slots();
  write_index_cache(noise(scales ? DType::bf16 : spec.cache, {slots.size(), spec.dim}, 1, 3).view(), cache(),
                    slots.view());
}

Buffer IndexerCase::scores(int columns, const std::string& kernel) const {
  Buffer out(DType::fp32, {q.view().shape[0], columns});
  index_scores(q.view(), weights.view(), cache(), pages.batch(), out.view(), {.kernel = kernel});
  return out;
}

Buffer IndexerCase::top_k(int count, const IndexerOptions& options) const {
  Buffer out(DType::int32, {q.view().shape[0], count});
  std::memset(out.view().data, 0x55, out.size() * sizeof(int32_t));  // since -1 is a valid answer
  const Plan plan = explain_index_top_k(q.view(), weights.view(), cache(), pages.batch(), count, options);
  index_top_k(q.view(), weights.view(), cache(), pages.batch(), out.view(), workspace_for(plan).view(),
              options);
  return out;
}

}  // namespace turnout::test
