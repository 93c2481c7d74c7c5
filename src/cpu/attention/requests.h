// How attention and the indexer walk a batch: its requests, their keys, and the tasks of a pass.
#pragma once

#include <algorithm>
#include <array>

#include "base/paged.h"
#include "cpu/simd/tiles.h"

namespace turnout::cpu {

/// Neighbouring tokens of one request.
struct TokenRun : Request {
  /// The request's row of the block table, or of the indices.
  const int32_t* table = nullptr;

  /// At most `most` of its tokens, from number `first` on.
  [[nodiscard]] TokenRun part(int first, int most) const {
    return {{first_token + first, std::min(most, queries - first), first_position + first}, table};
  }
};

/// Visits every token once, even if the starts do not ascend. Tokens of no request sit before position 0.
template <class Visit>
void for_each_request(const Requests& requests, int count, int tokens, Visit visit) {
  int done = 0;
  const auto pass_over = [&](int end) {
    if (end > done) visit(TokenRun{{done, end - done, done - end}});
    done = std::max(done, end);
  };
  for (int index = 0; index < count; ++index) {
    const TokenRun run{requests.at(index, tokens), requests.pages_of(index)};
    if (run.queries == 0 || run.first_token + run.queries <= done) continue;
    pass_over(run.first_token);
    visit(run.part(done - run.first_token, run.queries));
    done = run.first_token + run.queries;
  }
  pass_over(tokens);
}

inline constexpr int max_tile_keys = 64;

/// Keys that are in the cache, in order of position.
struct KeyTile {
  int count = 0;
  std::array<int, max_tile_keys> positions;
  std::array<int, max_tile_keys> pages;
  std::array<int, max_tile_keys> offsets;
  /// Where head 0 of each key starts in each cache.
  std::array<const uint8_t*, max_tile_keys> keys;
  std::array<const uint8_t*, max_tile_keys> values;

  /// How many lie before `position`.
  [[nodiscard]] int before(int position) const {
    return static_cast<int>(std::lower_bound(positions.begin(), positions.begin() + count, position) -
                            positions.begin());
  }
};

/// The keys of a range, a tile at a time, and one tile ahead so that it can be prefetched.
class KeyWalk {
 public:
  struct Cache {
    PagedRows keys;
    PagedRows values;
    int pages;
    int page_size;
  };

  /// If `sparse`, the table holds a slot for each position, and not a page for each `page_size`.
  KeyWalk(const Cache& cache, const int32_t* table, bool sparse, KeyRange range, int tile_keys)
      : cache_(cache), table_(table), sparse_(sparse), range_(range), tile_keys_(tile_keys) {
    fill(tiles_[1]);
  }

  /// Moves to the next tile, if there is one.
  bool advance() {
    fill(tiles_[current_]);
    current_ ^= 1;
    return tile().count > 0;
  }

  [[nodiscard]] const KeyTile& tile() const { return tiles_[current_]; }
  [[nodiscard]] const KeyTile& next() const { return tiles_[current_ ^ 1]; }

 private:
  void fill(KeyTile& tile) {
    const Cache cache = cache_;
    int count = 0;
    int position = range_.begin;
    while (position < range_.end && count < tile_keys_) {
      const int slot = sparse_ ? table_[position] : position;
      const int page = slot < 0 ? -1 : (sparse_ ? slot / cache.page_size : table_[slot / cache.page_size]);
      const int offset = slot % cache.page_size;
      const int run =
          sparse_ ? 1 : std::min({cache.page_size - offset, range_.end - position, tile_keys_ - count});
      for (int i = 0; i < run && page >= 0 && page < cache.pages; ++i, ++count) {
        tile.positions[count] = position + i;
        tile.pages[count] = page;
        tile.offsets[count] = offset + i;
        tile.keys[count] = cache.keys.row(page, offset + i);
        tile.values[count] = cache.values.row(page, offset + i);
      }
      position += run;
    }
    range_.begin = position;
    tile.count = count;
  }

  Cache cache_;
  const int32_t* table_;
  bool sparse_;
  KeyRange range_;
  int tile_keys_;
  std::array<KeyTile, 2> tiles_;
  int current_ = 0;
};

/// The blocks of one pass. Each is cut into `Block::tasks` tasks, and may hold some of a region of floats.
template <class Block>
class PassList {
 public:
  PassList(float* region, size_t region_bytes)
      : region_(region_bytes > 0 ? on_cache_line(region) : nullptr),
        room_(region_bytes > 0 ? static_cast<int64_t>(region_bytes / sizeof(float)) - line_floats : 0) {}

  [[nodiscard]] bool has_room(int64_t floats) const { return count_ < capacity && used_ + floats <= room_; }

  float* take(int64_t floats) {
    used_ += floats;
    return region_ + (used_ - floats);
  }

  void add(const Block& block, int64_t multiply_adds) {
    ends_[count_] = tasks() + block.tasks;
    blocks_[count_++] = block;
    work_ += multiply_adds;
  }

  void clear() { work_ = used_ = count_ = 0; }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int tasks() const { return count_ > 0 ? ends_[count_ - 1] : 0; }
  [[nodiscard]] int64_t work() const { return work_; }
  [[nodiscard]] bool holds_floats() const { return used_ > 0; }
  [[nodiscard]] const Block& block(int index) const { return blocks_[index]; }

  /// Calls `run(block, its task)`. Later tokens see more keys, so the last blocks go first.
  template <class Run>
  void run_task(int task, Run run) const {
    const int reversed = tasks() - 1 - task;
    const auto end = std::upper_bound(ends_.begin(), ends_.begin() + count_, reversed);
    run(blocks_[end - ends_.begin()], *end - 1 - reversed);
  }

 private:
  static constexpr int capacity = 512;

  float* region_;
  int64_t room_;
  int64_t used_ = 0;
  int64_t work_ = 0;
  int count_ = 0;
  std::array<int, capacity> ends_;
  std::array<Block, capacity> blocks_;
};

/// Stores a query as row `row` of `Scoring::queries`, times `scale`.
inline void place_query(const float* values, int dim, float scale, int row, int width, int lanes,
                        float* queries) {
  if (width < lanes) {
    float* to = queries + row * stride_of(dim);
    for (int i = 0; i < round_up(dim, block_columns); ++i) to[i] = scale * values[i];
  } else {
    for (int i = 0; i < dim; ++i) queries[i * width + row] = scale * values[i];
  }
}

}  // namespace turnout::cpu
