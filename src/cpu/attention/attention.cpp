// Attention, MLA and sparse MLA, by an online softmax over tiles of keys.
//
// A block is the query rows that share each widened key: some tokens of a request, times the heads of a KV
// head. A request with few blocks also cuts its keys into chunks, whose sums meet in the workspace. All cuts
// follow from the request alone, so no bit depends on the threads or on the rest of the batch.
#include <bit>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <utility>

#include "cpu/attention/requests.h"
#include "cpu/operations.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

/// Up to this head size a block has `max_block_rows`; past it half as many, in the same memory.
constexpr int max_narrow_dim = 256;
constexpr int max_block_rows = 64;
/// Where rows are few, a block takes several KV heads, which often lie side by side.
constexpr int max_block_kv_heads = 16;
constexpr int max_lanes = 16;

/// A request is cut into about this many tasks, if that leaves each `min_chunk_keys`.
constexpr int tasks_per_request = 64;
/// A chunk costs about as much as 10 more keys.
constexpr int min_chunk_keys = 256;
/// 16 MiB: the chunks of four requests, at the most that one can have.
constexpr int64_t max_partial_floats = int64_t{4} << 20;

constexpr float log2_e = std::numbers::log2e_v<float>;

bool is_wide(const AttentionProblem& problem) {
  return std::max(problem.key_dim, problem.value_dim) > max_narrow_dim;
}

int block_rows(const AttentionProblem& problem) {
  return is_wide(problem) ? max_block_rows / 2 : max_block_rows;
}

int chunks_of(int keys, int most) { return std::clamp(keys / min_chunk_keys, 1, most); }

struct Block {
  TokenRun tokens;
  int first_kv_head;
  int kv_heads;
  /// Within each KV head's group.
  int first_head;
  int heads;
  KeyRange keys;
  /// One for each chunk.
  int tasks;
  /// The sums of each chunk, if there are several.
  float* partials;

  /// Of one KV head: each token's heads in turn.
  [[nodiscard]] int rows() const { return tokens.queries * heads; }
};

/// The rows, with the padding that `Scoring` needs.
int width_of(int rows, int lanes) {
  return rows < lanes ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))) : round_up(rows, lanes);
}

/// The row of sums of one query ends in its largest score and the total of its weights.
struct SumsRow {
  explicit SumsRow(int value_dim) : stride(stride_of(value_dim)), largest(stride - 2), total(stride - 1) {}

  int stride;
  int largest;
  int total;
};

/// What a thread needs for one task.
struct alignas(cache_line) TaskScratch {
  static constexpr int floats = max_block_rows * stride_of(max_key_dim / 2);
  static constexpr int states = max_block_kv_heads * max_lanes;
  static_assert(floats >= max_block_rows / 2 * stride_of(max_key_dim) && max_tile_keys <= max_block_rows);

  std::array<float, floats> queries;
  std::array<float, floats> tile;
  std::array<float, floats> sums;
  std::array<float, max_tile_keys * max_block_rows + max_lanes> scores;
  std::array<float, states> largest;
  std::array<float, states> totals;
  std::array<float, max_block_rows> factors;
};

/// One thread's work on one block.
class BlockWork {
 public:
  BlockWork(const AttentionCall& call, const TileSteps& steps, const Block& block, TaskScratch& scratch)
      : call_(call),
        problem_(call.problem),
        steps_(steps),
        block_(block),
        scratch_(scratch),
        row_(problem_.value_dim),
        width_(width_of(block.rows(), steps.lanes)),
        span_(std::max(width_, steps.lanes)),
        chunk_floats_(block.kv_heads * block.rows() * row_.stride) {}

  void attend(int chunk) const {
    float* sums = block_.tasks > 1 ? block_.partials + chunk * chunk_floats_ : scratch_.sums.data();
    std::fill_n(sums, chunk_floats_, 0.0F);
    // Not minus infinity, so that a masked score minus this is never NaN.
    std::fill_n(scratch_.largest.begin(), block_.kv_heads * span_, -FLT_MAX);
    std::fill_n(scratch_.totals.begin(), block_.kv_heads * span_, 0.0F);
    KeyWalk walk({call_.keys, call_.values, problem_.pages, problem_.page_size}, block_.tokens.table,
                 is_sparse(), {chunk_start(chunk), chunk_start(chunk + 1)}, tile_keys());
    if (block_.keys.end > block_.keys.begin) load_queries();
    while (walk.advance()) {
      for (int kv = 0; kv < block_.kv_heads; ++kv)
        add_tile(walk, kv, sums + kv * block_.rows() * row_.stride);
    }
    for (int row = 0; row < block_.kv_heads * block_.rows(); ++row) {
      const int first = row / block_.rows() * span_;
      float* ends = sums + row * row_.stride;
      ends[row_.largest] = scratch_.largest[first + row % block_.rows()];
      for (int i = row % block_.rows(); i < span_; i += width_)
        ends[row_.total] += scratch_.totals[first + i];
    }
    if (block_.tasks == 1) finish(sums);
  }

  /// Joins the chunks and the sink, and stores the block's output.
  void finish(const float* sums) const {
    for (int kv = 0; kv < block_.kv_heads; ++kv) {
      for (int row = 0; row < block_.rows(); ++row, sums += row_.stride) {
        finish_row(sums, token_of(row), head_of(kv, row));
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
    return scratch_.queries.data() + kv * width_ * stride_of(problem_.key_dim);
  }

  /// This tile and the next must stay in the L2 cache: with 8 heads of 128, 16 keys ran 1.5 times as fast
  /// as 64.
  [[nodiscard]] int tile_keys() const {
    const int columns = block_.kv_heads * std::max(problem_.key_dim, problem_.value_dim);
    return max_tile_keys / (columns <= max_narrow_dim ? 1 : (columns <= max_key_dim ? 2 : 4));
  }

  [[nodiscard]] int chunk_start(int chunk) const {
    const int keys = block_.keys.end - block_.keys.begin;
    const int tiles = static_cast<int>(int64_t{ceil_div(keys, max_tile_keys)} * chunk / block_.tasks);
    return block_.keys.begin + std::min(keys, tiles * max_tile_keys);
  }

  [[nodiscard]] RowFormat cached(int dim, float scale) const {
    if (problem_.format == CacheFormat::plain) return {problem_.dtype, dim};
    return {problem_.format == CacheFormat::e4m3 ? DType::e4m3 : DType::uint8, dim, scale};
  }

  static int bytes_of(const RowFormat& format) {
    if (format.dtype != DType::uint8) return format.dim * size_of(format.dtype);
    return GroupedRow::rope_offset + (format.dim - GroupedRow::latent) * size_of(DType::bf16);
  }

  /// What to prefetch of the next tile while KV head `kv` runs. Heads that lie side by side are fetched
  /// together, in the order of their addresses.
  [[nodiscard]] Lookahead share_of(RowList next, const PagedRows& cache, const RowFormat& format,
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
    float* values = scratch_.tile.data();
    for (int kv = 0; kv < block_.kv_heads; ++kv) {
      if (width_ > block_.rows()) std::fill(queries(kv), queries(kv + 1), 0.0F);
      for (int row = 0; row < block_.rows(); ++row) {
        const uint8_t* codes = call_.q.row(token_of(row), head_of(kv, row));
        steps_.widen({&codes, 1}, {problem_.dtype, problem_.key_dim}, values);
        place_query(values, problem_.key_dim, call_.scale * log2_e, row, width_, steps_.lanes, queries(kv));
      }
    }
  }

  /// The keys of a tile that a token of the block sees.
  [[nodiscard]] KeyRange seen_by(int query, const KeyTile& tile) const {
    if (is_sparse()) return {0, tile.count};
    const KeyRange keys =
        visible_keys(block_.tokens.first_position + query, problem_.window, problem_.max_keys);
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

  void add_tile(const KeyWalk& walk, int kv, float* sums) const {
    const KeyTile& keys = walk.tile();
    const int head = block_.first_kv_head + kv;
    float* tile = scratch_.tile.data();
    float* scores = scratch_.scores.data();
    const KeyTile& next = walk.next();
    const bool paged = problem_.kind == AttentionKind::paged;
    const RowFormat key_format = cached(problem_.key_dim, call_.key_scale.of(head));
    Lookahead early = share_of({next.keys.data(), next.count}, call_.keys, key_format, kv);
    Lookahead late = early;
    // MLA's values are its keys, so both products share their prefetching.
    if (!paged) {
      early.rows = late.rows.part(0, next.count / 2);
      late.rows = late.rows.part(next.count / 2, next.count);
    }

    steps_.widen({keys.keys.data(), keys.count, head * call_.keys.head_stride}, key_format, tile);
    steps_.score({queries(kv), width_, problem_.key_dim, tile, keys.count, scores, problem_.softcap * log2_e},
                 early);
    const bool at_edge =
        seen_by(0, keys).end < keys.count || seen_by(block_.tokens.queries - 1, keys).begin > 0;
    if (at_edge) mask(keys);
    steps_.soften({scores, width_, keys.count, &scratch_.largest[kv * span_], &scratch_.totals[kv * span_],
                   scratch_.factors.data()});

    if (paged) {
      const RowFormat format = cached(problem_.value_dim, call_.value_scale.of(head));
      late = share_of({next.values.data(), next.count}, call_.values, format, kv);
      steps_.widen({keys.values.data(), keys.count, head * call_.values.head_stride}, format, tile);
    }
    const int stride = stride_of(paged ? problem_.value_dim : problem_.key_dim);
    // At an edge each token takes only its own values, since a weight of 0 would not stop a NaN.
    const int rows = at_edge ? block_.heads : block_.rows();
    for (int row = 0; row < block_.rows(); row += rows) {
      const KeyRange seen = seen_by(row / block_.heads, keys);
      if (seen.end == seen.begin) continue;
      steps_.weigh({scores + seen.begin * width_ + row, width_, rows, &scratch_.factors[row],
                    tile + seen.begin * stride, stride, seen.end - seen.begin, problem_.value_dim,
                    sums + row * row_.stride},
                   std::exchange(late, {}));
    }
  }

  void finish_row(const float* sums, int token, int head) const {
    const float sink = call_.sinks.at_or(0, head, -INFINITY) * log2_e;
    float largest = std::max(sink, -FLT_MAX);
    for (int chunk = 0; chunk < block_.tasks; ++chunk) {
      largest = std::max(largest, sums[chunk * chunk_floats_ + row_.largest]);
    }
    std::array<float, tasks_per_request> weights;
    float total = sink == -INFINITY ? 0 : std::exp2(sink - largest);
    for (int chunk = 0; chunk < block_.tasks; ++chunk) {
      weights[chunk] = std::exp2(sums[chunk * chunk_floats_ + row_.largest] - largest);
      total += weights[chunk] * sums[chunk * chunk_floats_ + row_.total];
    }
    const int padded = round_up(problem_.value_dim, block_columns);
    float* values = scratch_.tile.data();
    std::fill_n(values, padded, 0.0F);
    for (int chunk = 0; chunk < block_.tasks && total != 0; ++chunk, sums += chunk_floats_) {
      const float weight = weights[chunk] / total;
      for (int i = 0; i < padded; ++i) values[i] += weight * sums[i];
    }
    steps_.narrow(values, {problem_.dtype, problem_.value_dim}, call_.out.values.row(token, head));
    if (call_.out.lse != nullptr) call_.out.lse_of(token, head) = largest / log2_e + std::log(total);
  }

  const AttentionCall& call_;
  const AttentionProblem& problem_;
  const TileSteps& steps_;
  const Block& block_;
  TaskScratch& scratch_;
  SumsRow row_;
  int width_;
  /// The softmax's state of one KV head has this many values.
  int span_;
  int chunk_floats_;
};

/// Cuts requests into blocks, and runs a pass whenever its list or the workspace is full.
class Passes {
 public:
  Passes(const AttentionCall& call, const TileSteps& steps)
      : call_(call),
        problem_(call.problem),
        steps_(steps),
        list_(call.region<float>(Region::partial_outputs), call.layout.size(Region::partial_outputs)) {}

  void add(const TokenRun& request) {
    const int most_rows = block_rows(problem_);
    const int group = problem_.group();
    const int heads = std::min(group, most_rows);
    const int tokens = std::min(request.queries, most_rows / heads);
    const int kv_heads =
        std::min({problem_.kv_heads, max_block_kv_heads, most_rows / width_of(tokens * heads, steps_.lanes)});
    const int blocks =
        ceil_div(request.queries, tokens) * ceil_div(group, heads) * ceil_div(problem_.kv_heads, kv_heads);
    for (int kv = 0; kv < problem_.kv_heads; kv += kv_heads) {
      for (int query = 0; query < request.queries; query += tokens) {
        const TokenRun part = request.part(query, tokens);
        const KeyRange keys = keys_of(part);
        const int chunks = chunks_of(keys.end - keys.begin, std::max(1, tasks_per_request / blocks));
        for (int head = 0; head < group; head += heads) {
          add({part, kv, std::min(kv_heads, problem_.kv_heads - kv), head, std::min(heads, group - head),
               keys, chunks, nullptr});
        }
      }
    }
  }

  void run() {
    run_team(list_.tasks() > 1 && list_.work() >= min_threaded_work, [&](Member& member) {
      TaskScratch scratch;
      member.share(list_.tasks(), [&](int task) {
        list_.run_task(task, [&](const Block& block, int chunk) {
          BlockWork(call_, steps_, block, scratch).attend(chunk);
        });
      });
      if (!list_.holds_floats()) return;
      member.share(list_.count(), [&](int index) {
        const Block& block = list_.block(index);
        if (block.tasks > 1) BlockWork(call_, steps_, block, scratch).finish(block.partials);
      });
    });
    list_.clear();
  }

 private:
  [[nodiscard]] KeyRange keys_of(const TokenRun& tokens) const {
    if (problem_.kind == AttentionKind::sparse_mla) return {0, problem_.max_keys};
    const int last = tokens.first_position + tokens.queries - 1;
    return {visible_keys(tokens.first_position, problem_.window, problem_.max_keys).begin,
            visible_keys(last, problem_.window, problem_.max_keys).end};
  }

  void add(Block block) {
    const int64_t rows = block.kv_heads * block.rows();
    const int64_t floats = block.tasks > 1 ? block.tasks * rows * stride_of(problem_.value_dim) : 0;
    if (!list_.has_room(floats)) run();
    block.partials = list_.take(floats);
    list_.add(block,
              rows * (block.keys.end - block.keys.begin + 1) * (problem_.key_dim + problem_.value_dim));
  }

  const AttentionCall& call_;
  const AttentionProblem& problem_;
  const TileSteps& steps_;
  PassList<Block> list_;
};

int most_chunks(const AttentionProblem& problem) {
  const int keys =
      problem.window > 0 ? std::min(problem.max_keys, problem.window + max_block_rows) : problem.max_keys;
  return chunks_of(keys, tasks_per_request);
}

}  // namespace

void lay_out(const AttentionProblem& problem, WorkspaceLayout& layout) {
  if (most_chunks(problem) == 1) return;
  const int64_t rows = int64_t{problem.tokens} * problem.heads * most_chunks(problem);
  layout.add<float>(Region::partial_outputs,
                    std::min(rows * stride_of(problem.value_dim), max_partial_floats) + line_floats);
}

std::string describe(const AttentionProblem& problem) {
  const int chunks = most_chunks(problem);
  return "online softmax in fp32, on blocks of up to " + std::to_string(block_rows(problem)) +
         " query rows that share each widened key" +
         (chunks > 1 ? "; merge the chunks, at most " + std::to_string(chunks) +
                           ", into which a request with few rows cuts its keys"
                     : "");
}

void run(const AttentionCall& call, const InstructionSet& instructions) {
  const AttentionProblem& problem = call.problem;
  Passes passes(call, instructions.tiles);
  if (problem.kind == AttentionKind::sparse_mla) {
    for (int token = 0; token < problem.tokens; ++token) {
      passes.add(TokenRun{{token, 1, 0}, call.requests.pages_of(token)});
    }
  } else {
    for_each_request(call.requests, problem.requests, problem.tokens,
                     [&](const TokenRun& request) { passes.add(request); });
  }
  passes.run();
}

}  // namespace turnout::cpu
