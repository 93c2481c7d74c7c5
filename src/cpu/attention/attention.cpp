// Attention, MLA and sparse MLA, by an online softmax over tiles of keys.
//
// A query block is the rows that share each converted key: some tokens of a request, times the heads of a KV
// head. A request with few blocks also splits its keys (split-KV), and the partial results are merged from
// the workspace. Blocks and splits follow from the request alone, so no bit depends on the threads or on the
// rest of the batch. Under `batch_invariant` each token is a request of its own, as it is in a decode.
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/calls/attention.h"
#include "cpu/attention/requests.h"
#include "cpu/attention/tiles.h"
#include "cpu/kernel_rows.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

/// Up to this head size a block has `max_block_rows`; past it half as many, in the same memory.
constexpr int max_small_head_dim = 256;
constexpr int max_block_rows = 64;
/// Where rows are few, a block takes several KV heads, which often lie side by side.
constexpr int max_block_kv_heads = 16;
constexpr int max_lanes = 16;

/// A request is divided into about this many tasks, if that leaves each `min_split_keys`.
constexpr int tasks_per_request = 64;
/// A split costs about as much as 10 more keys.
constexpr int min_split_keys = 256;
/// 16 MiB: the splits of four requests, at the most that one can have.
constexpr int64_t max_partial_floats = int64_t{4} << 20;

constexpr float log2_e = std::numbers::log2e_v<float>;

bool has_large_heads(const AttentionProblem& problem) {
  return std::max(problem.key_dim, problem.value_dim) > max_small_head_dim;
}

int block_rows(const AttentionProblem& problem) {
  return has_large_heads(problem) ? max_block_rows / 2 : max_block_rows;
}

int splits_of(int keys, int limit) { return std::clamp(keys / min_split_keys, 1, limit); }

struct QueryBlock {
  TokenRange tokens;
  int first_kv_head;
  int kv_heads;
  /// Within each KV head's group.
  int first_head;
  int heads;
  KeyRange keys;
  /// The ranges that its keys are divided into. Each is one task.
  int splits;
  /// The accumulators of each split, if there are several.
  float* partials;

  /// Of one KV head: each token's heads in turn.
  [[nodiscard]] int rows() const { return tokens.queries * heads; }
};

/// The rows, with the padding that `QkGemm` needs.
int width_of(int rows, int lanes) {
  return rows < lanes ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))) : round_up(rows, lanes);
}

/// One query row's accumulators are followed by its running max and running sum, at these offsets.
struct AccRow {
  explicit AccRow(int value_dim) : stride(padded_stride(value_dim)), max(stride - 2), sum(stride - 1) {}

  int stride;
  int max;
  int sum;
};

/// What a thread needs for one task.
struct alignas(cache_line) TaskScratch {
  static constexpr int floats = max_block_rows * padded_stride(max_key_dim / 2);
  static constexpr int states = max_block_kv_heads * max_lanes;
  static_assert(floats >= max_block_rows / 2 * padded_stride(max_key_dim) && max_tile_keys <= max_block_rows);

  std::array<float, floats> queries;
  std::array<float, floats> tile;
  std::array<float, floats> acc;
  std::array<float, max_tile_keys * max_block_rows + max_lanes> scores;
  std::array<float, states> running_max;
  std::array<float, states> running_sum;
  std::array<float, max_block_rows> rescale;
};

/// One thread's work on one block.
class BlockTask {
 public:
  BlockTask(const AttentionCall& call, const TileOps& ops, const QueryBlock& block, TaskScratch& scratch)
      : call_(call),
        problem_(call.problem),
        ops_(ops),
        block_(block),
        scratch_(scratch),
        row_(problem_.value_dim),
        width_(width_of(block.rows(), ops.lanes)),
        state_stride_(std::max(width_, ops.lanes)),
        split_floats_(block.kv_heads * block.rows() * row_.stride) {}

  void attend(int split) const {
    float* acc = block_.splits > 1 ? block_.partials + split * split_floats_ : scratch_.acc.data();
    std::fill_n(acc, split_floats_, 0.0F);
    // Not minus infinity, so that a masked score minus this is never NaN.
    std::fill_n(scratch_.running_max.begin(), block_.kv_heads * state_stride_, -FLT_MAX);
    std::fill_n(scratch_.running_sum.begin(), block_.kv_heads * state_stride_, 0.0F);
    if (block_.keys.end > block_.keys.begin) load_queries();
    const KeyRange range{split_start(split), split_start(split + 1)};
    if (is_sparse()) {
      for (const KeyList& list : call_.lists) add_listed_keys(list, range, acc);
    } else {
      add_keys({call_.keys, call_.values, problem_.pages, problem_.page_size}, block_.tokens.table, range,
               acc);
    }
    for (int row = 0; row < block_.kv_heads * block_.rows(); ++row) {
      const int first = row / block_.rows() * state_stride_;
      float* acc_row = acc + row * row_.stride;
      acc_row[row_.max] = scratch_.running_max[first + row % block_.rows()];
      for (int i = row % block_.rows(); i < state_stride_; i += width_)
        acc_row[row_.sum] += scratch_.running_sum[first + i];
    }
    if (block_.splits == 1) finish(acc);
  }

  /// Merges the splits and the sink, and stores the block's output.
  void finish(const float* acc) const {
    for (int kv = 0; kv < block_.kv_heads; ++kv) {
      for (int row = 0; row < block_.rows(); ++row, acc += row_.stride) {
        finish_row(acc, token_of(row), head_of(kv, row));
      }
    }
  }

 private:
  [[nodiscard]] bool is_sparse() const { return problem_.kind == AttentionKind::sparse_mla; }
  [[nodiscard]] int token_of(int row) const { return block_.tokens.first_token + row / block_.heads; }
  [[nodiscard]] int head_of(int kv, int row) const {
    return (block_.first_kv_head + kv) * problem_.group() + block_.first_head + row % block_.heads;
  }
  [[nodiscard]] float* queries(int kv) const {
    return scratch_.queries.data() + kv * width_ * padded_stride(problem_.key_dim);
  }

  /// This tile and the next must stay in the L2 cache: with 8 heads of 128, 16 keys ran 1.5 times as fast
  /// as 64.
  [[nodiscard]] int tile_keys() const {
    const int columns = block_.kv_heads * std::max(problem_.key_dim, problem_.value_dim);
    return max_tile_keys / (columns <= max_small_head_dim ? 1 : (columns <= max_key_dim ? 2 : 4));
  }

  [[nodiscard]] int split_start(int split) const {
    const int keys = block_.keys.end - block_.keys.begin;
    const int tiles = static_cast<int>(int64_t{ceil_div(keys, max_tile_keys)} * split / block_.splits);
    return block_.keys.begin + std::min(keys, tiles * max_tile_keys);
  }

  [[nodiscard]] RowFormat cached(int dim, float scale) const {
    if (problem_.format == CacheFormat::plain) return {problem_.dtype, dim};
    if (problem_.format == CacheFormat::e4m3_e8m0) return {DType::e8m0, dim};
    return {is_all_fp8(problem_.format) ? fp8_dtype_of(problem_.format) : DType::uint8, dim, scale};
  }

  static int bytes_of(const RowFormat& format) {
    if (format.dtype == DType::e8m0) return E8m0Row::bytes;
    if (format.dtype != DType::uint8) return format.dim * size_of(format.dtype);
    return GroupedRow::rope_offset + (format.dim - GroupedRow::latent) * size_of(DType::bf16);
  }

  /// What to prefetch of the next tile while KV head `kv` runs. Heads that lie side by side are fetched
  /// together, in the order of their addresses.
  [[nodiscard]] PrefetchList prefetch_list(RowList next, const PagedRows& cache, const RowFormat& format,
                                           int kv) const {
    const int bytes = bytes_of(format);
    const int heads = block_.kv_heads;
    next.offset = block_.first_kv_head * cache.head_stride;
    if (cache.head_stride == bytes)
      return {next.part(next.count * kv / heads, next.count * (kv + 1) / heads), heads * bytes};
    next.offset += kv * cache.head_stride;
    return {next, bytes};
  }

  void load_queries() const {
    std::array<uint8_t, size_t{2} * max_key_dim> query{};
    const uint8_t* codes = query.data();
    float* values = scratch_.tile.data();
    for (int kv = 0; kv < block_.kv_heads; ++kv) {
      if (width_ > block_.rows()) std::fill(queries(kv), queries(kv + 1), 0.0F);
      for (int row = 0; row < block_.rows(); ++row) {
        call_.gather_query(token_of(row), head_of(kv, row), query.data());
        ops_.to_float({&codes, 1}, {problem_.dtype, problem_.key_dim}, values);
        store_query(values, problem_.key_dim, call_.scale * log2_e, row, width_, ops_.lanes, queries(kv));
      }
    }
  }

  /// The keys of a tile that a token of the block sees.
  [[nodiscard]] KeyRange seen_by(int query, const KeyTile& tile) const {
    if (is_sparse()) return {0, tile.count};
    const KeyRange keys = visible_keys(block_.tokens.position_of(query), problem_.window, problem_.max_keys);
    return {keys.begin <= tile.positions[0] ? 0 : tile.before(keys.begin),
            keys.end > tile.positions[tile.count - 1] ? tile.count : tile.before(keys.end)};
  }

  void mask(const KeyTile& tile) const {
    for (int query = 0; query < block_.tokens.queries; ++query) {
      const KeyRange seen = seen_by(query, tile);
      for (const KeyRange hidden : {KeyRange{0, seen.begin}, KeyRange{seen.end, tile.count}}) {
        for (int key = hidden.begin; key < hidden.end; ++key) {
          std::fill_n(&scratch_.scores[key * width_ + query * block_.heads], block_.heads, -INFINITY);
        }
      }
    }
  }

  void add_listed_keys(const KeyList& list, KeyRange range, float* acc) const {
    const int token = block_.tokens.first_token;
    const int first = std::max(range.begin, list.first_position);
    const int count = std::min(range.end, list.end(token)) - first;
    if (count > 0)
      add_keys({list.rows, list.rows, list.pages, list.page_size}, list.entry(token, first), {0, count}, acc);
  }

  void add_keys(KeyTileIterator::Cache cache, const int32_t* table, KeyRange range, float* acc) const {
    // MLA has no values of its own, so a tile's point at the rows' scales.
    if (problem_.format == CacheFormat::e4m3_e8m0 && cache.pages > 0) {
      cache.values.data = E8m0Row::scales_of(cache.keys.data, 0, cache.page_size);
      cache.values.row_stride = E8m0Row::scale_bytes;
    }
    KeyTileIterator iterator(cache, table, is_sparse(), range, tile_keys());
    while (iterator.advance()) {
      for (int kv = 0; kv < block_.kv_heads; ++kv)
        add_tile(iterator, kv, acc + kv * block_.rows() * row_.stride);
    }
  }

  void add_tile(const KeyTileIterator& iterator, int kv, float* acc) const {
    const KeyTile& keys = iterator.tile();
    const int head = block_.first_kv_head + kv;
    float* tile = scratch_.tile.data();
    float* scores = scratch_.scores.data();
    const KeyTile& next = iterator.next();
    const bool paged = problem_.kind == AttentionKind::paged;
    const RowFormat key_format = cached(problem_.key_dim, call_.key_scale.of(head));
    PrefetchList during_qk = prefetch_list({next.keys.data(), next.count}, call_.keys, key_format, kv);
    PrefetchList during_pv = during_qk;
    // MLA's values are its keys, so each GEMM prefetches half of them.
    if (!paged) {
      during_qk.rows = during_pv.rows.part(0, next.count / 2);
      during_pv.rows = during_pv.rows.part(next.count / 2, next.count);
    }

    ops_.to_float({keys.keys.data(), keys.count, head * call_.keys.head_stride, keys.values.data()},
                  key_format, tile);
    ops_.qk_gemm({queries(kv), width_, problem_.key_dim, tile, keys.count, scores, problem_.softcap * log2_e},
                 during_qk);
    const bool at_edge =
        seen_by(0, keys).end < keys.count || seen_by(block_.tokens.queries - 1, keys).begin > 0;
    if (at_edge) mask(keys);
    ops_.softmax({scores, width_, keys.count, &scratch_.running_max[kv * state_stride_],
                  &scratch_.running_sum[kv * state_stride_], scratch_.rescale.data()});

    if (paged) {
      const RowFormat format = cached(problem_.value_dim, call_.value_scale.of(head));
      during_pv = prefetch_list({next.values.data(), next.count}, call_.values, format, kv);
      ops_.to_float({keys.values.data(), keys.count, head * call_.values.head_stride}, format, tile);
    }
    const int stride = padded_stride(paged ? problem_.value_dim : problem_.key_dim);
    // At a mask's edge each token takes only the values that it sees, since a probability of 0 would not stop
    // a NaN.
    const int rows = at_edge ? block_.heads : block_.rows();
    for (int row = 0; row < block_.rows(); row += rows) {
      const KeyRange seen = seen_by(row / block_.heads, keys);
      if (seen.end == seen.begin) continue;
      ops_.pv_gemm({scores + seen.begin * width_ + row, width_, rows, &scratch_.rescale[row],
                    tile + seen.begin * stride, stride, seen.end - seen.begin, problem_.value_dim,
                    acc + row * row_.stride},
                   std::exchange(during_pv, {}));
    }
  }

  void finish_row(const float* acc, int token, int head) const {
    const float sink = call_.sinks.at_or(0, head, -INFINITY) * log2_e;
    float largest = std::max(sink, -FLT_MAX);
    for (int split = 0; split < block_.splits; ++split) {
      largest = std::max(largest, acc[split * split_floats_ + row_.max]);
    }
    std::array<float, tasks_per_request> scales;
    float total = sink == -INFINITY ? 0 : std::exp2(sink - largest);
    for (int split = 0; split < block_.splits; ++split) {
      scales[split] = std::exp2(acc[split * split_floats_ + row_.max] - largest);
      total += scales[split] * acc[split * split_floats_ + row_.sum];
    }
    const int padded = round_up(problem_.value_dim, block_columns);
    float* values = scratch_.tile.data();
    std::fill_n(values, padded, 0.0F);
    for (int split = 0; split < block_.splits && total != 0; ++split, acc += split_floats_) {
      const float scale = scales[split] / total;
      for (int i = 0; i < padded; ++i) values[i] += scale * acc[i];
    }
    ops_.from_float(values, {problem_.dtype, problem_.value_dim}, call_.out.values.row(token, head));
    if (call_.out.lse != nullptr) call_.out.lse_of(token, head) = largest / log2_e + std::log(total);
  }

  const AttentionCall& call_;
  const AttentionProblem& problem_;
  const TileOps& ops_;
  const QueryBlock& block_;
  TaskScratch& scratch_;
  AccRow row_;
  int width_;
  /// The softmax's state of one KV head has this many values.
  int state_stride_;
  int split_floats_;
};

/// Divides requests into query blocks, and runs a chunk of them whenever the list or the workspace is full.
class Scheduler {
 public:
  Scheduler(const AttentionCall& call, const TileOps& ops)
      : call_(call),
        problem_(call.problem),
        ops_(ops),
        list_(call.region<float>(Region::partial_outputs), call.layout.size(Region::partial_outputs)) {}

  void add(const TokenRange& request) {
    const int max_rows = block_rows(problem_);
    const int group = problem_.group();
    const int heads = std::min(group, max_rows);
    const int tokens = std::min(request.queries, max_rows / heads);
    const int kv_heads =
        std::min({problem_.kv_heads, max_block_kv_heads, max_rows / width_of(tokens * heads, ops_.lanes)});
    const int blocks =
        ceil_div(request.queries, tokens) * ceil_div(group, heads) * ceil_div(problem_.kv_heads, kv_heads);
    for (int kv = 0; kv < problem_.kv_heads; kv += kv_heads) {
      for (int query = 0; query < request.queries; query += tokens) {
        const TokenRange part = request.part(query, tokens);
        const KeyRange keys = keys_of(part);
        const int splits = splits_of(keys.end - keys.begin, std::max(1, tasks_per_request / blocks));
        for (int head = 0; head < group; head += heads) {
          add({part, kv, std::min(kv_heads, problem_.kv_heads - kv), head, std::min(heads, group - head),
               keys, splits, nullptr});
        }
      }
    }
  }

  void run() {
    run_team(list_.tasks() > 1 && list_.work() >= min_threaded_work, [&](TeamThread& thread) {
      TaskScratch scratch;
      thread.parallel_for(list_.tasks(), [&](int task) {
        list_.run_task(task, [&](const QueryBlock& block, int split) {
          BlockTask(call_, ops_, block, scratch).attend(split);
        });
      });
      if (!list_.uses_workspace()) return;
      thread.parallel_for(list_.count(), [&](int index) {
        const QueryBlock& block = list_.block(index);
        if (block.splits > 1) BlockTask(call_, ops_, block, scratch).finish(block.partials);
      });
    });
    list_.clear();
  }

 private:
  [[nodiscard]] KeyRange keys_of(const TokenRange& tokens) const {
    if (problem_.kind == AttentionKind::sparse_mla)
      return {0, call_.lists[problem_.extra_start > 0 ? 1 : 0].end(tokens.first_token)};
    const int last = tokens.position_of(tokens.queries - 1);
    return {visible_keys(tokens.first_position, problem_.window, problem_.max_keys).begin,
            visible_keys(last, problem_.window, problem_.max_keys).end};
  }

  void add(QueryBlock block) {
    const int64_t rows = block.kv_heads * block.rows();
    const int64_t floats = block.splits > 1 ? block.splits * rows * padded_stride(problem_.value_dim) : 0;
    if (!list_.has_room(floats)) run();
    block.partials = list_.allocate(floats);
    list_.add(block,
              rows * (block.keys.end - block.keys.begin + 1) * (problem_.key_dim + problem_.value_dim));
  }

  const AttentionCall& call_;
  const AttentionProblem& problem_;
  const TileOps& ops_;
  TaskList<QueryBlock> list_;
};

int max_splits(const AttentionProblem& problem) {
  const int keys =
      problem.window > 0 ? std::min(problem.max_keys, problem.window + max_block_rows) : problem.max_keys;
  return splits_of(keys, tasks_per_request);
}

void lay_out(const AttentionProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  if (max_splits(problem) == 1) return;
  const int64_t rows = int64_t{problem.tokens} * problem.heads * max_splits(problem);
  layout.add<float>(Region::partial_outputs,
                    std::min(rows * padded_stride(problem.value_dim), max_partial_floats) + line_floats);
}

std::string describe(const AttentionProblem& problem, const DeviceFacts& /*device*/) {
  const int splits = max_splits(problem);
  return "online softmax in fp32, on blocks of up to " + std::to_string(block_rows(problem)) +
         (problem.batch_invariant ? " of one token's heads" : " query rows") +
         " that share each converted key" +
         (splits > 1 ? "; split the keys of a request with few rows, at most " + std::to_string(splits) +
                           " ways, and merge the splits"
                     : "");
}

void run(const AttentionCall& call, const InstructionSet& instructions) {
  const AttentionProblem& problem = call.problem;
  Scheduler scheduler(call, instructions.tile_ops);
  if (problem.kind == AttentionKind::sparse_mla) {
    for (int token = 0; token < problem.tokens; ++token) {
      scheduler.add(TokenRange{{token, 1, 0}});
    }
  } else {
    for_each_request(call.requests, problem.requests, problem.tokens, [&](const TokenRange& request) {
      const int step = problem.batch_invariant ? 1 : request.queries;
      for (int query = 0; query < request.queries; query += step) scheduler.add(request.part(query, step));
    });
  }
  scheduler.run();
}

}  // namespace

std::span<const AttentionKernel> attention_kernels() {
  return kernel_rows<AttentionKernel, lay_out, describe, run>;
}

}  // namespace turnout::cpu
