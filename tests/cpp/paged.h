// Seeded random paged batches, in caches whose unused bytes are all NaN.
#pragma once

#include <optional>

#include "layer.h"

namespace turnout::test {

struct RequestSpec {
  int queries;
  int keys;
};

/// Each request's pages, in shuffled order, with a page that no request uses.
struct Pages {
  Pages(const std::vector<RequestSpec>& specs, int size);

  [[nodiscard]] PagedBatch batch() const { return {table.view(), starts.view(), lengths.view()}; }
  [[nodiscard]] int slot(int request, int position) const;
  /// Of the keys that some query sees through this window.
  [[nodiscard]] Buffer seen_slots(int window = 0) const;

  std::vector<RequestSpec> requests;
  int page_size;
  int count = 1;
  int tokens = 0;
  Buffer table;
  Buffer starts;
  Buffer lengths;
};

/// Uniform values from -`limit` to `limit`, contiguous. Far quicker than `Random::fill`.
Buffer noise(DType dtype, const std::vector<int64_t>& shape, float limit, int seed = 1);

inline std::optional<TensorView> view_of(const std::optional<Buffer>& buffer) {
  return buffer ? std::optional(buffer->view()) : std::nullopt;
}

inline Buffer workspace_for(const Plan& plan) {
  return {DType::uint8, {static_cast<int64_t>(plan.workspace_bytes)}, {}, 16};
}

/// Of two contiguous buffers.
bool same_bytes(const Buffer& a, const Buffer& b);

struct Attended {
  Attended(DType dtype, int64_t tokens, int64_t heads, int64_t value_dim)
      : values(dtype, {tokens, heads, value_dim}),
        lse(dtype == DType::fp64 ? dtype : DType::fp32, {tokens, heads}) {}

  [[nodiscard]] AttentionOutput output() const { return {values.view(), lse.view()}; }

  Buffer values;
  Buffer lse;
};

/// Each head's values are within the output's rounding of the reference's, and each lse within 1e-4.
testing::AssertionResult agree(const Attended& out, const Attended& expected);

enum class Operation : uint8_t { attention, mla, sparse_mla };

struct AttentionSpec {
  Operation operation = Operation::attention;
  std::vector<RequestSpec> requests{{1, 70}, {5, 5}, {3, 131}};
  int heads = 8;
  int kv_heads = 1;
  int key_dim = 64;
  int value_dim = 64;
  int page_size = 16;
  DType dtype = DType::bf16;
  /// uint8 for MLA's rows with four scales, and e8m0 for those of 584 bytes.
  DType cache = dtype;
  int window = 0;
  float softcap = 0;
  bool sinks = false;
  bool causal = true;
  bool batch_invariant = false;
};

/// The inputs of one call, which a test may change before it runs them. Sparse MLA chooses every visible key.
struct AttentionCase {
  explicit AttentionCase(const AttentionSpec& given);

  [[nodiscard]] Attended run(const std::string& kernel) const;
  void run_into(const Attended& out, const Buffer& workspace, const std::string& kernel) const;
  [[nodiscard]] Attended reference() const;
  [[nodiscard]] Plan plan(const std::string& kernel) const;

  AttentionSpec spec;
  Pages pages;
  PagedBatch batch;
  Buffer q;
  Buffer keys;
  Buffer values;
  Buffer indices;
  std::optional<Buffer> sinks;
  std::optional<Buffer> key_scale;
  std::optional<Buffer> value_scale;
  std::optional<Buffer> lengths;
  std::optional<ExtraKeys> extra;

 private:
  [[nodiscard]] AttentionOptions options(const std::string& kernel) const;
  [[nodiscard]] MlaOptions mla_options(const std::string& kernel) const;
};

/// `spec`'s sparse MLA, with a second cache of other pages. Lengths cut both lists short.
struct TwoCacheCase : AttentionCase {
  explicit TwoCacheCase(const AttentionSpec& given);

  AttentionCase second;
};

struct IndexerSpec {
  std::vector<RequestSpec> requests{{1, 70}, {5, 5}, {7, 131}};
  int heads = 32;
  int dim = 128;
  int page_size = 16;
  DType cache = DType::bf16;
  DType q = DType::bf16;
};

struct IndexerCase {
  explicit IndexerCase(const IndexerSpec& spec);

  [[nodiscard]] IndexCache cache() const { return {keys.view(), view_of(scales)}; }
  [[nodiscard]] Buffer scores(int columns, const std::string& kernel) const;
  [[nodiscard]] Buffer top_k(int count, const IndexerOptions& options) const;

  Pages pages;
  Buffer q;
  Buffer weights;
  Buffer keys;
  std::optional<Buffer> scales;
};

}  // namespace turnout::test
