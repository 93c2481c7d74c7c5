// A validated call of `attention`, `mla` or `sparse_mla`, and of `merge_attention`.
#pragma once

#include <algorithm>

#include "base/calls/cache.h"
#include "base/kernel_row.h"
#include "base/paged.h"
#include "formats/weight_data.h"

namespace turnout {

enum class AttentionKind : uint8_t { paged, mla, sparse_mla };

/// A cache of MLA, and for sparse MLA each token's keys in it. A token's positions run through its first
/// list and then, from a multiple of `alignment` on, through its second. So no tile of keys has both.
struct KeyList {
  static constexpr int alignment = 64;

  PagedRows rows;
  int pages = 0;
  int page_size = 1;
  /// No position reaches that of an absent list.
  int first_position = 4 * max_positions;
  int top_k = 0;
  const int32_t* indices = nullptr;
  int64_t stride = 0;
  /// May be null.
  const int32_t* lengths = nullptr;

  /// The position after a token's last key.
  [[nodiscard]] TURNOUT_HOST_DEVICE int end(int token) const {
    return first_position + (lengths != nullptr ? clamped(lengths[token], 0, top_k) : top_k);
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE const int32_t* entry(int token, int position) const {
    return indices + (token * stride + (position - first_position));
  }
};

/// All that a plan may know of a call. MLA is attention with one KV head, whose values start its keys.
struct AttentionProblem {
  AttentionKind kind = AttentionKind::paged;
  DType dtype = DType::bf16;
  CacheFormat format = CacheFormat::plain;
  /// Whether a key's or value's KV heads do not follow each other in memory.
  bool heads_apart = false;
  bool causal = true;
  int tokens = 0;
  /// For sparse MLA, the tokens.
  int requests = 0;
  int heads = 0;
  int kv_heads = 0;
  /// Multiples of 8; of 16 for an FP8 cache.
  int key_dim = 0;
  int value_dim = 0;
  int pages = 0;
  int page_size = 0;
  /// The positions that a row of the block table covers, or sparse MLA's lists. At most `max_positions`.
  int max_keys = 0;
  /// 0 for none, else at most `max_positions`.
  int window = 0;
  float softcap = 0;
  /// `rope_attention`: q and the new keys are rotated and the caches written first.
  bool has_new_tokens = false;
  /// Sparse MLA: the first position of the second list, or 0 if there is none.
  int extra_start = 0;
  /// Sparse MLA: whether the last list has lengths, so that tokens differ in cost.
  bool has_lengths = false;
  bool batch_invariant = false;

  /// For `explain`. Null if there is none.
  [[nodiscard]] const char* first_step() const {
    return has_new_tokens ? "rotate q and the new keys, and write the caches" : nullptr;
  }

  void lay_out_common(WorkspaceLayout& layout) const {
    if (has_new_tokens) layout.add<uint16_t>(Region::inputs, int64_t{tokens} * heads * key_dim);
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int group() const { return heads / kv_heads; }
  /// A query's columns from here on are in `q_rope`. Only MLA has any.
  [[nodiscard]] TURNOUT_HOST_DEVICE int rope_start() const {
    return kind == AttentionKind::paged ? key_dim : value_dim;
  }
};

/// Outputs by token and head, and their log-sum-exps.
struct AttentionRows {
  HeadRows values;
  /// May be null.
  float* lse = nullptr;
  int64_t lse_token_stride = 0;
  int64_t lse_head_stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE float& lse_of(int token, int head) const {
    return lse[token * lse_token_stride + head * lse_head_stride];
  }
};

/// `problem.tokens` is at least 1; requests, pages and max_keys may be 0. A kernel writes every row of `out`.
struct AttentionCall : PlannedCall {
  AttentionProblem problem;
  HeadRows q;
  HeadRows q_rope;
  /// For MLA, `values` is `keys` and `value_scale` is `key_scale`.
  PagedRows keys;
  PagedRows values;
  CacheScale key_scale;
  CacheScale value_scale;
  /// For sparse MLA, `block_table` and `table_stride` describe the first list's indices, `kv_lens` is the
  /// last list's lengths, and the rest is null.
  Requests requests;
  /// For MLA. The first has `keys` again.
  KeyList lists[2];  // NOLINT(modernize-avoid-c-arrays): device code indexes it
  float scale = 0;
  /// Row 0 holds one for each head. Its `data` is null if there are none.
  Array2d sinks;
  AttentionRows out;
  /// A kernel sees `problem.has_new_tokens` only if its row fuses this write.
  CacheWrite new_tokens;

  /// Copies both parts of a query, `2 * key_dim` bytes in all.
  void gather_query(int token, int head, uint8_t* to) const {
    to = std::copy_n(q.row(token, head), 2 * problem.rope_start(), to);
    std::copy_n(q_rope.row(token, head), 2 * (problem.key_dim - problem.rope_start()), to);
  }
};

using AttentionKernel = KernelRow<AttentionProblem, AttentionCall>;

/// `tokens` is at least 1. `out` may be `first` or `second`.
struct MergeCall {
  DType dtype = DType::bf16;
  int tokens = 0;
  int heads = 0;
  int value_dim = 0;
  AttentionRows first;
  AttentionRows second;
  AttentionRows out;
  Stream stream = nullptr;
};

namespace cpu {
std::span<const AttentionKernel> attention_kernels();
void merge(const MergeCall& call);
}  // namespace cpu
namespace gpu {
std::span<const AttentionKernel> attention_kernels();
void merge(const MergeCall& call);
}  // namespace gpu
inline auto kernel_table(const AttentionProblem& /*problem*/, const DeviceFacts& device) {
  return device.is_gpu ? gpu::attention_kernels() : cpu::attention_kernels();
}

namespace reference {
/// Contiguous: [tokens, heads, value_dim] and [tokens, heads]. It takes the place of the call's own output.
struct AttentionResult {
  double* values;
  double* lse;
};
void attention(const AttentionCall& call, const AttentionResult& out);
void merge(const MergeCall& call, const AttentionResult& out);
}  // namespace reference

}  // namespace turnout
