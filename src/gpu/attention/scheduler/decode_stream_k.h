// Equal shares for requests of few rows, in a quarter of the instructions that `ShareWalk` takes to its first
// key. All of a request's bands cost the same, a cost counts tiles of keys in 32 bits, and there are no
// teams: one block takes a `span` of neighbouring KV heads.
#pragma once

#include <limits>

#include "gpu/attention/scheduler/stream_k.h"

namespace turnout::gpu {

struct FlatCost {
  Request request;
  int bands = 0;
  int each = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE int total() const { return bands * each; }
};

struct FlatStart {
  int request = 0;
  /// The cost of that request that earlier shares cover.
  int offset = 0;
  int share = 0;
  /// 0 if there is no work left for this block.
  int length = 0;
  FlatCost cost;
};

/// What goes with the `Shares` that `adopt` changed.
class FlatShares {
 public:
  /// Whether no sum of costs can overflow, whatever the lengths.
  static bool can_count(const AttentionProblem& problem) {
    const int64_t most_queries = problem.kind == AttentionKind::sparse_mla ? 1 : problem.tokens;
    const int64_t bands = ceil_div(most_queries * problem.group(), tile_rows) * problem.kv_heads;
    return bands * least_band_cost <= most_cost(problem.requests);
  }

  /// Regroups `shares` for at most `blocks` blocks.
  static FlatShares adopt(Shares& shares, const AttentionProblem& problem, int span, int blocks) {
    shares.head_steps = problem.kv_heads / span;
    shares.team = 1;
    const int64_t bands =
        int64_t{problem.requests} * shares.head_steps * ceil_div(problem.group(), tile_rows);
    // Memory bounds these requests with a few SMs idle too, so unequal ones lose nothing by it.
    shares.teams = aligned_count(bands, blocks);
    FlatShares flat;
    flat.head_steps_ = FastDivmod(shares.head_steps);
    flat.blocks_ = FastDivmod(shares.teams);
    flat.span_ = span;
    flat.most_cost_ = most_cost(problem.requests);
    flat.may_cut_ = !shares.sparse || bands % shares.teams != 0;
    return flat;
  }

  [[nodiscard]] bool may_cut() const { return may_cut_; }
  [[nodiscard]] TURNOUT_HOST_DEVICE int span() const { return span_; }

  [[nodiscard]] TURNOUT_HOST_DEVICE int share_of(int total) const {
    const int even = blocks_.divide(total + blocks_.value() - 1);
    return even > least_share ? even : least_share;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE FlatCost cost_of(const Shares& shares, int index) const {
    const Request request = shares.request_at(index);
    const int rows = request.queries * shares.group.value();
    if (rows == 0) return {request};
    const int bands = (rows + tile_rows - 1) / tile_rows * head_steps_.value();
    const int tiles = shares.key_tiles(
        {visible_keys(request.first_position, shares.window, shares.max_keys).begin,
         visible_keys(request.first_position + request.queries - 1, shares.window, shares.max_keys).end});
    const int each = tiles > least_band_cost ? tiles : least_band_cost;
    return {request, bands, int64_t{bands} * each <= most_cost_ ? each : most_cost_ / bands};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE TileRows rows_of(const Shares& shares, const Request& request,
                                                     int band) const {
    const int row_tile = head_steps_.divide(band);
    const int first_row = row_tile * tile_rows;
    return {request.first_token, first_row,
            clamped(request.queries * shares.group.value() - first_row, 0, tile_rows),
            (band - row_tile * head_steps_.value()) * span_};
  }

  static constexpr int tile_rows = 16;

 private:
  /// However few its keys, a band waits for its table, its queries and its keys in turn.
  static constexpr int least_band_cost = 4;
  /// A smaller one would cost more to merge than it saves.
  static constexpr int least_share = 2;

  /// Of one request. Half the range is left for rounding up.
  static int most_cost(int requests) { return std::numeric_limits<int>::max() / 2 / std::max(requests, 1); }

  FastDivmod head_steps_;
  FastDivmod blocks_;
  int span_ = 1;
  int most_cost_ = 0;
  bool may_cut_ = true;
};

/// One block's pieces, in order. Each names the first KV head of its span.
class FlatWalk {
 public:
  TURNOUT_HOST_DEVICE FlatWalk(int block, const FlatStart& start) : block_(block), at_(start) {
    if (start.length == 0 || start.offset < start.cost.each) return;
    band_ = start.offset / start.cost.each;
    at_.offset -= band_ * start.cost.each;
  }

  /// Valid before the first `next`.
  [[nodiscard]] TURNOUT_HOST_DEVICE Cut cut(const Shares& shares, const FlatShares& flat) const {
    if (at_.length == 0 || at_.offset == 0) return {};
    const int before = ceil_div(at_.offset, at_.share);
    return {flat.rows_of(shares, at_.cost.request, band_), block_ - before,
            before + ceil_div(at_.cost.each - at_.offset, at_.share)};
  }

  /// False once the share is done.
  TURNOUT_HOST_DEVICE bool next(const Shares& shares, const FlatShares& flat, Piece& piece) {
    if (at_.length == 0) return false;
    for (; band_ == at_.cost.bands; band_ = 0) at_.cost = flat.cost_of(shares, ++at_.request);
    const int from = at_.offset;
    const int to = clamped(from + at_.length, 0, at_.cost.each);
    const bool ends = to == at_.cost.each;
    piece.rows = flat.rows_of(shares, at_.cost.request, band_);
    const KeyRange keys =
        shares.keys_of(at_.cost.request, piece.rows.first_row, piece.rows.first_row + piece.rows.count);
    const auto key_at = [&](int tiles) {
      return clamped(keys.begin + tiles * shares.tile.keys, 0, keys.end);
    };
    piece.request = at_.request;
    piece.first_position = at_.cost.request.first_position;
    piece.keys = {key_at(from) + segmented_, ends ? keys.end : key_at(to)};
    piece.partial = from == 0 && ends ? -1 : 2 * block_ + (from == 0 ? 1 : 0);
    piece.resumes = segmented_ > 0;
    // By its keys, since a cost may have been capped.
    piece.continues = piece.keys.end - piece.keys.begin > shares.segment_keys;
    piece.leads = from == 0 && !piece.continues;
    if (piece.continues) {
      piece.keys.end = piece.keys.begin + shares.segment_keys;
      segmented_ += shares.segment_keys;
      return true;
    }
    at_.length -= to - from;
    at_.offset = 0;
    segmented_ = 0;
    ++band_;
    return true;
  }

 private:
  int block_;
  /// What is left of the share. Its offset counts within `band_`.
  FlatStart at_;
  int band_ = 0;
  /// The keys of this piece that its earlier segments cover.
  int segmented_ = 0;
};

}  // namespace turnout::gpu
