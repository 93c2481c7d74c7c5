// How attention and the indexer divide a batch: into requests, query blocks, and chunks of tasks.
#pragma once

#include <algorithm>
#include <array>

#include "base/paged.h"
#include "cpu/simd/padding.h"

namespace turnout::cpu {

/// Neighbouring tokens of one request.
struct TokenRange : Request {
  /// The request's row of the block table.
  const int32_t* table = nullptr;
  /// See `Requests::position_step`.
  int position_step = 1;

  [[nodiscard]] int position_of(int query) const { return first_position + query * position_step; }

  /// At most `limit` of its tokens, from number `first` on.
  [[nodiscard]] TokenRange part(int first, int limit) const {
    return {
        {first_token + first, std::min(limit, queries - first), position_of(first)}, table, position_step};
  }
};

/// Visits every token once, even if the starts do not ascend. Tokens of no request sit before position 0.
template <class Visit>
void for_each_request(const Requests& requests, int count, int tokens, Visit visit) {
  int done = 0;
  const auto visit_gap = [&](int end) {
    if (end > done) visit(TokenRange{{done, end - done, done - end}});
    done = std::max(done, end);
  };
  for (int index = 0; index < count; ++index) {
    const TokenRange run{requests.at(index, tokens), requests.pages_of(index), requests.position_step};
    if (run.queries == 0 || run.first_token + run.queries <= done) continue;
    visit_gap(run.first_token);
    visit(run.part(done - run.first_token, run.queries));
    done = run.first_token + run.queries;
  }
  visit_gap(tokens);
}

/// The query blocks of one chunk. Each has a task for each of its `Block::splits`, and may take some floats
/// from a region of the workspace.
template <class Block>
class TaskList {
 public:
  TaskList(float* region, size_t region_bytes)
      : region_(region_bytes > 0 ? align_to_cache_line(region) : nullptr),
        room_(region_bytes > 0 ? static_cast<int64_t>(region_bytes / sizeof(float)) - line_floats : 0) {}

  [[nodiscard]] bool has_room(int64_t floats) const { return count_ < capacity && used_ + floats <= room_; }

  float* allocate(int64_t floats) {
    used_ += floats;
    return region_ + (used_ - floats);
  }

  void add(const Block& block, int64_t multiply_adds) {
    ends_[count_] = tasks() + block.splits;
    blocks_[count_++] = block;
    work_ += multiply_adds;
  }

  void clear() { work_ = used_ = count_ = 0; }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int tasks() const { return count_ > 0 ? ends_[count_ - 1] : 0; }
  [[nodiscard]] int64_t work() const { return work_; }
  [[nodiscard]] bool uses_workspace() const { return used_ > 0; }
  [[nodiscard]] const Block& block(int index) const { return blocks_[index]; }

  /// Calls `run(block, split)`. Later tokens see more keys, so the last blocks go first.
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

}  // namespace turnout::cpu
