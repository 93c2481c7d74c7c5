// The indexer. A task scores a few tokens of a request against a split of its keys. For `index_top_k` the
// scores go to the workspace, a chunk at a time, and a radix select then chooses from each token's row.
#include <cmath>

#include "base/calls/indexer.h"
#include "cpu/attention/requests.h"
#include "cpu/attention/tiles.h"
#include "cpu/indexer/top_k.h"
#include "cpu/kernel_rows.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

/// The query rows that share each converted key.
constexpr int max_block_rows = 128;
constexpr int query_floats = max_block_rows * 128;
constexpr int split_keys = 2048;
/// 32 MiB: 64 tokens at 128k keys.
constexpr int64_t max_chunk_scores = int64_t{8} << 20;

struct QueryBlock {
  TokenRange tokens;
  /// Each token has a row of this many scores.
  int columns;
  float* scores;
  int64_t stride;
  /// The ranges that its keys are divided into. Each is one task.
  int splits;
};

/// What a thread needs for one task.
struct alignas(cache_line) TaskScratch {
  std::array<float, query_floats> queries;
  std::array<float, max_tile_keys * padded_stride(max_index_dim)> tile;
  std::array<float, max_tile_keys * max_block_rows> head_scores;
  std::array<float, max_block_rows> weights;
  std::array<float, max_tile_keys> sums;
};

/// Divides requests into query blocks, and runs a chunk of them whenever the list or the workspace is full.
class Scheduler {
 public:
  Scheduler(const IndexerCall& call, const TileOps& ops)
      : call_(call),
        problem_(call.problem),
        ops_(ops),
        rows_(std::min(max_block_rows, query_floats / problem_.dim / line_floats * line_floats)),
        heads_(std::min(rows_, round_up(problem_.heads, ops.lanes))),
        list_(call.region<float>(Region::scores), call.layout.size(Region::scores)) {}

  void add(const TokenRange& request) {
    const bool chooses = problem_.top_k > 0;
    const int64_t fitting = max_chunk_scores / std::max(1, keys_of(request, request.queries - 1));
    const int tokens = static_cast<int>(std::clamp<int64_t>(fitting, 1, rows_ / heads_));
    for (int query = 0; query < request.queries; query += tokens) {
      const TokenRange part = request.part(query, tokens);
      const int keys = keys_of(part, part.queries - 1);
      const int columns = chooses ? keys : call_.scores.columns;
      const int64_t floats = chooses ? int64_t{part.queries} * columns : 0;
      if (!list_.has_room(floats)) run();
      list_.add({part, columns, chooses ? list_.allocate(floats) : call_.scores.row(part.first_token),
                 chooses ? columns : call_.scores.stride, ceil_div(columns, split_keys)},
                part.queries * (int64_t{keys} * problem_.heads * problem_.dim + columns + problem_.top_k));
    }
  }

  void run() {
    run_team(list_.work() >= min_threaded_work, [&](TeamThread& thread) {
      TaskScratch scratch;
      thread.parallel_for(list_.tasks(), [&](int task) {
        list_.run_task(task, [&](const QueryBlock& block, int split) { score(block, split, scratch); });
      });
      if (problem_.top_k == 0) return;
      const int tokens = rows_ / heads_;
      thread.parallel_for(list_.count() * tokens, [&](int task) {
        const QueryBlock& block = list_.block(task / tokens);
        if (task % tokens < block.tokens.queries) choose(block, task % tokens);
      });
    });
    list_.clear();
  }

 private:
  [[nodiscard]] int keys_of(const TokenRange& tokens, int query) const {
    return visible_keys(call_.requests.last_key(tokens.first_position + query), 0, problem_.max_keys).end;
  }

  /// Each token gets `heads_` rows, from `first_head` on. Those past the last head get a head weight of 0.
  void load_queries(const TokenRange& tokens, int first_head, TaskScratch& scratch) const {
    const int width = tokens.queries * heads_;
    float* values = scratch.tile.data();
    for (int row = 0; row < width; ++row) {
      const int token = tokens.first_token + row / heads_;
      const int head = first_head + row % heads_;
      const uint8_t* codes = call_.q.row(token, std::min(head, problem_.heads - 1));
      ops_.to_float({&codes, 1}, {problem_.q_dtype, problem_.dim}, values);
      store_query(values, problem_.dim, 1, row, width, ops_.lanes, scratch.queries.data());
      scratch.weights[row] = head < problem_.heads ? call_.weights.at(token, head) : 0;
    }
  }

  void score(const QueryBlock& block, int split, TaskScratch& scratch) const {
    const TokenRange& tokens = block.tokens;
    const int first = split * split_keys;
    const int count = std::min(split_keys, block.columns - first);
    for (int query = 0; query < tokens.queries; ++query) {
      std::fill_n(block.scores + query * block.stride + first, count, -INFINITY);
    }
    const KeyRange range{first, std::min(first + count, keys_of(tokens, tokens.queries - 1))};
    for (int head = 0; head < problem_.heads && range.begin < range.end; head += heads_) {
      load_queries(tokens, head, scratch);
      KeyTileIterator iterator({call_.keys, call_.keys, problem_.pages, problem_.page_size}, tokens.table,
                               false, range, max_tile_keys);
      while (iterator.advance()) score_tile(block, iterator, head > 0, scratch);
    }
  }

  /// If `adds`, the scores already hold the sums of earlier heads.
  void score_tile(const QueryBlock& block, const KeyTileIterator& iterator, bool adds,
                  TaskScratch& scratch) const {
    const KeyTile& keys = iterator.tile();
    const int width = block.tokens.queries * heads_;
    ops_.to_float({keys.keys.data(), keys.count}, {problem_.key_dtype, problem_.dim}, scratch.tile.data());
    std::array<float, max_tile_keys> scales;
    for (int key = 0; key < keys.count; ++key) {
      scales[key] = call_.scales.data != nullptr ? call_.scales.at(keys.pages[key], keys.offsets[key]) : 1;
    }
    ops_.qk_gemm(
        {scratch.queries.data(), width, problem_.dim, scratch.tile.data(), keys.count,
         scratch.head_scores.data()},
        {{iterator.next().keys.data(), iterator.next().count}, problem_.dim * size_of(problem_.key_dtype)});
    for (int query = 0; query < block.tokens.queries; ++query) {
      const int seen = keys.before(keys_of(block.tokens, query));
      ops_.sum_heads(&scratch.head_scores[query * heads_], width, seen, &scratch.weights[query * heads_],
                     heads_, scratch.sums.data());
      float* row = block.scores + query * block.stride;
      for (int key = 0; key < seen; ++key) {
        float& score = row[keys.positions[key]];
        score = (adds ? score : 0) + scales[key] * scratch.sums[key];
      }
    }
  }

  void choose(const QueryBlock& block, int query) const {
    int32_t* out = call_.indices + (block.tokens.first_token + query) * call_.indices_stride;
    const int count = top_positions(block.scores + query * block.stride, block.columns, problem_.top_k, out);
    std::fill(out + count, out + problem_.top_k, -1);
    if (call_.positions) return;
    const int page_size = problem_.page_size;
    for (int i = 0; i < count; ++i)
      out[i] = block.tokens.table[out[i] / page_size] * page_size + out[i] % page_size;
  }

  const IndexerCall& call_;
  const IndexerProblem& problem_;
  const TileOps& ops_;
  /// The rows that a block has room for, and those of each token.
  int rows_;
  int heads_;
  TaskList<QueryBlock> list_;
};

void lay_out(const IndexerProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  if (problem.top_k == 0 || problem.max_keys == 0) return;
  const int64_t keys = problem.max_keys;
  layout.add<float>(Region::scores,
                    std::min(problem.tokens * keys, std::max(keys, max_chunk_scores)) + line_floats);
}

std::string describe(const IndexerProblem& /*problem*/, const DeviceFacts& /*device*/) {
  return "in chunks of at most " + std::to_string(max_chunk_scores) +
         " scores, or one token: score the keys in fp32; choose each token's by a radix select";
}

void run(const IndexerCall& call, const InstructionSet& instructions) {
  Scheduler scheduler(call, instructions.tile_ops);
  for_each_request(call.requests, call.problem.requests, call.problem.tokens,
                   [&](const TokenRange& request) { scheduler.add(request); });
  scheduler.run();
}

}  // namespace

std::span<const IndexerKernel> indexer_kernels() {
  return kernel_rows<IndexerKernel, lay_out, describe, run>;
}

}  // namespace turnout::cpu
