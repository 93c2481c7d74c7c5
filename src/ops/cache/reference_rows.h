// For the references of attention and the indexer: which keys a token sees, and a row's values.
#pragma once

#include <vector>

#include "base/paged.h"
#include "formats/codes.h"

namespace turnout::reference {

using Vector = std::vector<double>;

struct Key {
  int position;
  int page;
  int offset;
};

/// In order of position. `Problem` is that of attention or of the indexer.
template <class Problem>
std::vector<Key> keys_seen(const Problem& problem, const Requests& requests, int token, int window) {
  std::vector<Key> keys;
  for (int index = 0; index < problem.requests; ++index) {
    const Request request = requests.at(index, problem.tokens);
    const int query = token - request.first_token;
    if (query < 0 || query >= request.queries) continue;
    const KeyRange range =
        visible_keys(requests.last_key(requests.position_of(request, query)), window, problem.max_keys);
    for (int position = range.begin; position < range.end; ++position) {
      const int page = requests.pages_of(index)[position / problem.page_size];
      if (page >= 0 && page < problem.pages) keys.push_back({position, page, position % problem.page_size});
    }
    break;
  }
  return keys;
}

inline Vector values_of(const uint8_t* row, DType dtype, int count, double scale = 1) {
  Vector values(count);
  for (int i = 0; i < count; ++i)
    values[i] = scale * (is_fp8(dtype) ? fp8_value(row[i], dtype) : load_float(row, dtype, i));
  return values;
}

inline double dot(const Vector& a, const Vector& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace turnout::reference
