// A block's copy of the batch's small arrays. It is taken while the previous kernel may still be writing
// them, and each thread later checks one word.
#pragma once

#include "gpu/attention/params.h"
#include "gpu/attention/sm90/short/plan.h"
#include "gpu/pipeline/prefetch.cuh"

namespace turnout::gpu::sm90::short_attention {

/// Thread t takes word t. A word that the call lacks is 0.
class Snapshot {
  static constexpr int kv_lens = max_requests + 4;
  static constexpr int page_starts = kv_lens + max_requests;
  /// These two have a low and a high word for each new token.
  static constexpr int slots = page_starts + max_requests;
  static constexpr int positions = slots + 2 * max_tokens;

 public:
  static constexpr int size = positions + 2 * max_tokens;

  /// Where this thread's word comes from, or null.
  static __device__ __forceinline__ const int32_t* source(const AttentionProblem& problem,
                                                          const Requests& requests, const CacheWrite& write) {
    const int word = thread_index();
    const auto entry = [&](const int32_t* array, int index, int count) TURNOUT_INLINE {
      return array != nullptr && index < count ? array + index : nullptr;
    };
    if (word < kv_lens) return entry(requests.query_starts, word, problem.requests + 1);
    if (word < page_starts) return entry(requests.kv_lens, word - kv_lens, problem.requests);
    if (word < slots) return entry(requests.page_starts, word - page_starts, problem.requests);
    const Array2d& array = word < positions ? write.slots : write.rotation.positions;
    const int index = word - (word < positions ? slots : positions);
    if (array.data == nullptr || index / 2 >= problem.tokens) return nullptr;
    return entry(reinterpret_cast<const int32_t*>(address_of(array, 0, index / 2)), index % 2,
                 array.dtype == DType::int64 ? 2 : 1);
  }

  [[nodiscard]] __device__ int32_t& own_word() { return words_[thread_index()]; }

  /// The same requests, read from here.
  [[nodiscard]] __device__ __forceinline__ Requests of(Requests requests) const {
    requests.query_starts = words_;
    requests.kv_lens = words_ + kv_lens;
    if (requests.page_starts != nullptr) requests.page_starts = words_ + page_starts;
    return requests;
  }

  /// A new token's slot, or -1.
  [[nodiscard]] __device__ int slot(const CacheWrite& write, int token) const {
    return below(slots + 2 * token, write.pages * write.page_size);
  }

  /// A new token's row of the rotation's table, or -1.
  [[nodiscard]] __device__ int angles_row(const Rotation& rotation, int token) const {
    if (rotation.positions.data == nullptr) return token < rotation.rows ? token : -1;
    return below(positions + 2 * token, rotation.rows);
  }

 private:
  [[nodiscard]] __device__ int below(int low, int end) const {
    return words_[low + 1] == 0 && words_[low] >= 0 && words_[low] < end ? words_[low] : -1;
  }

  int32_t words_[size];
};

}  // namespace turnout::gpu::sm90::short_attention
