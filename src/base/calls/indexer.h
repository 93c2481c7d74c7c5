// A validated call of `index_scores` or `index_top_k`.
#pragma once

#include "base/kernel_row.h"
#include "base/paged.h"
#include "formats/weight_data.h"

namespace turnout {

/// One scale for each key of an e4m3 index cache. Strides count floats.
struct KeyScales {
  float* data = nullptr;
  int64_t page_stride = 0;
  int64_t row_stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE float& at(int page, int offset) const {
    return data[page * page_stride + offset * row_stride];
  }
};

inline constexpr int max_index_dim = 256;

struct IndexerProblem {
  DType q_dtype = DType::bf16;
  DType key_dtype = DType::bf16;
  int tokens = 0;
  int requests = 0;
  int heads = 0;
  /// A multiple of 16, up to `max_index_dim`.
  int dim = 0;
  int pages = 0;
  int page_size = 0;
  /// The positions that a row of the block table covers, at most `max_positions`.
  int max_keys = 0;
  /// 0 for `index_scores`.
  int top_k = 0;
};

/// Rows of scores, from that of token `first_token` up to that of `end_token`.
struct ScoreRows {
  float* data = nullptr;
  int64_t stride = 0;
  int columns = 0;
  int first_token = 0;
  int end_token = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE float* row(int token) const {
    return data + (token - first_token) * stride;
  }
};

/// `problem.tokens` is at least 1; requests, pages and max_keys may be 0.
struct IndexerCall : PlannedCall {
  IndexerProblem problem;
  HeadRows q;
  Array2d weights;
  PagedRows keys;
  /// Its `data` is null unless the keys are e4m3.
  KeyScales scales;
  Requests requests;
  /// The output of `index_scores`.
  ScoreRows scores;
  /// The output of `index_top_k`, with contiguous rows.
  int32_t* indices = nullptr;
  int64_t indices_stride = 0;
  bool positions = false;
};

using IndexerKernel = KernelRow<IndexerProblem, IndexerCall>;

namespace cpu {
std::span<const IndexerKernel> indexer_kernels();
}
namespace gpu {
std::span<const IndexerKernel> indexer_kernels();
}
inline auto kernel_table(const IndexerProblem& /*problem*/, const DeviceFacts& device) {
  return device.is_gpu ? gpu::indexer_kernels() : cpu::indexer_kernels();
}

namespace reference {
/// Writes to `out`, and not to the call's own output.
void index_scores(const IndexerCall& call, double* out, int64_t columns);
void index_top_k(const IndexerCall& call);
}  // namespace reference

}  // namespace turnout
