// How the work of attention is cut into equal shares, from lengths that only the device knows.
//
// A request's query rows (tokens x grouped heads) of one KV head are cut into tiles. A team of blocks works
// on one band of tiles at a time, each block on one of them. A band is either tiles of one KV head, whose
// keys memory then serves once, or the same tile of neighbouring heads, whose keys lie side by side. Every
// band has an estimated cost. The bands of all requests lie end to end, and each team takes an equal stretch.
// Only a share's first and last band can be cut, so a block has at most two partial results.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/calls/attention.h"
#include "gpu/runtime/aligned_count.h"
#include "gpu/runtime/fast_divmod.h"

namespace turnout::gpu {

/// What a kernel tells the schedule of itself. `rows` and `keys` are powers of two or multiples of 64.
struct AttentionTile {
  int rows = 0;
  int keys = 0;
  /// What starting and ending a tile of rows costs, in keys.
  int overhead = 0;
  /// A smaller share, in keys, would cost more to merge than it saves.
  int least_share = 0;
};

/// Above the cost of any band.
inline constexpr int max_band_cost = 2 * max_positions;

/// The tensor cores truncate as they add, so a sum of values of one sign loses about 2^-28 of itself for each
/// key. A longer piece than this is summed in segments. On an H100, 2^20 keys in one lose 5e-3.
inline int segment_keys_of(const AttentionProblem& problem) {
  const int keys = problem.dtype == DType::fp16 ? 1 << 14 : 1 << 18;
  return problem.max_keys > keys ? keys : max_band_cost;
}

inline bool may_have_segments(const AttentionProblem& problem) {
  return segment_keys_of(problem) < max_band_cost;
}

/// The query rows of a tile. Row r belongs to token `first_token + r / group`.
struct TileRows {
  int first_token = 0;
  int first_row = 0;
  int count = 0;
  int kv_head = 0;
};

/// A tile of rows, and those of its keys that fall in one share.
struct Piece {
  TileRows rows;
  int request = 0;
  /// That of `rows.first_token`.
  int first_position = 0;
  KeyRange keys;
  /// Where its partial result goes, or -1 if it is whole.
  int partial = -1;
  /// True for one piece of each tile, which counts the sink.
  bool leads = false;
  /// A very long piece comes in segments: whether one follows this, and whether one came before. Only the
  /// last has a result to store, and `leads`.
  bool continues = false;
  bool resumes = false;
};

/// The partial results of the tile that a block's share starts inside: the second of block `first_block`,
/// then the first of every `team`-th block after it.
struct Cut {
  /// `rows.count` is 0 if the share starts with a band.
  TileRows rows;
  int first_block = 0;
  int parts = 0;
};

/// Band b of each KV head of a request costs `base + b * slope`.
struct RequestCost {
  Request request;
  int bands = 0;
  int base = 0;
  int slope = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE int of(int band) const { return base + band * slope; }
  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t before(int band) const {
    return int64_t{band} * base + int64_t{band} * (band - 1) / 2 * slope;
  }
};

/// All that the host knows of a call's shares.
struct Shares {
  Requests requests;
  int request_count = 0;
  int tokens = 0;
  /// Only these tokens are worked on.
  int first_token = 0;
  int end_token = 0;
  /// The KV heads, over those that a band spans.
  int head_steps = 0;
  FastDivmod group;
  int window = 0;
  int max_keys = 0;
  /// Each token is a request that sees `max_keys` keys.
  bool sparse = false;
  AttentionTile tile;
  FastDivmod tile_keys;
  FastDivmod band_rows;
  /// A power of two.
  int team = 1;
  bool across_heads = false;
  int teams = 0;
  /// The teams that work if all requests cost the same.
  int equal_teams = 0;
  int segment_keys = max_band_cost;

  /// For at most `blocks` blocks, which should all be resident.
  static Shares of(const AttentionProblem& problem, const Requests& requests, AttentionTile tile,
                   int blocks) {
    const int row_team = row_team_for(problem, tile, blocks);
    // On an H100, heads of 64 are read 4.5% faster by teams of 8 than of 4, though four SMs then idle.
    const int head_team =
        row_team > 1 ? 1 : std::gcd(problem.kv_heads, team_of(problem.key_dim > 64 ? 4 : 8, blocks));
    const int team = row_team * head_team;
    return {requests,
            problem.requests,
            problem.tokens,
            0,
            problem.tokens,
            problem.kv_heads / head_team,
            FastDivmod(problem.group()),
            problem.window,
            problem.max_keys,
            problem.kind == AttentionKind::sparse_mla,
            tile,
            FastDivmod(tile.keys),
            FastDivmod(row_team * tile.rows),
            team,
            head_team > 1,
            blocks / team,
            blocks / team,
            segment_keys_of(problem)};
  }

  /// Whether the requests average one band of each KV head, and so read each key once.
  [[nodiscard]] bool is_decode() const {
    return int64_t{tokens} * group.value() <= int64_t{request_count} * band_rows.value();
  }

  /// Lets a few teams idle where that spares equal requests their cuts, and the cuts would cost more.
  void align_equal_requests() {
    constexpr int most_bands_each = 4;
    const int64_t bands = int64_t{request_count} * head_steps;
    if (is_decode() && bands <= most_bands_each * teams) equal_teams = aligned_count(bands, teams);
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int blocks() const { return team * teams; }

  /// From the cost of all requests, and of the first.
  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t share_of(int64_t total, int64_t first_total) const {
    const int64_t even =
        ceil_div(total, static_cast<uint64_t>(first_total) * request_count == static_cast<uint64_t>(total)
                            ? equal_teams
                            : teams);
    return even > tile.least_share ? even : tile.least_share;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int key_tiles(KeyRange keys) const {
    return tile_keys.divide(keys.end - keys.begin + tile.keys - 1);
  }

  /// What any of a request's rows from `first_row` up to `end_row` sees.
  [[nodiscard]] TURNOUT_HOST_DEVICE KeyRange keys_of(const Request& request, int first_row,
                                                     int end_row) const {
    return {visible_keys(request.first_position + group.divide(first_row), window, max_keys).begin,
            visible_keys(request.first_position + group.divide(end_row - 1), window, max_keys).end};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE Request request_at(int index) const {
    return sparse ? Request{index, 1, max_keys - 1} : requests.at(index, tokens);
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE RequestCost cost_of(int index) const {
    const Request whole = request_at(index);
    const int first = clamped(whole.first_token, first_token, end_token);
    const Request request{first, clamped(whole.first_token + whole.queries, first, end_token) - first,
                          whole.first_position + first - whole.first_token};
    const int rows = request.queries * group.value();
    if (rows == 0) return {request};
    const int bands = band_rows.divide(rows + band_rows.value() - 1);
    const auto cost = [&](int band) {
      const int first_row = band * band_rows.value();
      return tile.overhead +
             tile.keys * key_tiles(keys_of(request, first_row, clamped(first_row + tile.rows, 0, rows)));
    };
    const int last = cost(bands - 1);
    if (bands == 1 || (window > 0 && request.first_position + request.queries / 2 >= window))
      return {request, bands, last, 0};
    const int base = cost(0);
    return {request, bands, base, last > base ? (last - base) / (bands - 1) : 0};
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t total_of(const RequestCost& cost) const {
    return cost.before(cost.bands) * head_steps;
  }

 private:
  /// A size for a team.
  static int team_of(int team, int blocks) {
    return static_cast<int>(std::bit_floor<unsigned>(std::min(team, blocks)));
  }

  /// A member with no tile idles, so a team is as large as one token fills, unless the requests are long.
  static int row_team_for(const AttentionProblem& problem, AttentionTile tile, int blocks) {
    constexpr int long_request_tiles = 32;
    const int64_t rows = int64_t{problem.tokens} * problem.group();
    const bool long_requests = problem.kind != AttentionKind::sparse_mla &&
                               rows >= int64_t{problem.requests} * long_request_tiles * tile.rows;
    return long_requests ? team_of(4, blocks)
                         : std::gcd(ceil_div(problem.group(), tile.rows), team_of(4, blocks));
  }
};

/// Row `row` of a tile.
struct QueryRow {
  /// Counted in its request.
  int query;
  int head;

  TURNOUT_HOST_DEVICE QueryRow(const Shares& shares, const TileRows& rows, int row)
      : query(shares.group.divide(rows.first_row + row)),
        head((rows.kv_head - query) * shares.group.value() + rows.first_row + row) {}
};

/// Where a team's share starts.
struct ShareStart {
  /// `Shares::request_count` if there is no work left for it.
  int request = 0;
  /// The cost of that request that earlier shares cover.
  int64_t offset = 0;
  int64_t share = 0;
  /// Less than `share` for the last team, which so never walks the empty requests that pad a batch.
  int64_t length = 0;
  RequestCost cost;
};

/// One block's pieces, in order.
class ShareWalk {
 public:
  TURNOUT_HOST_DEVICE ShareWalk(const Shares& shares, int block, const ShareStart& start)
      : block_(block),
        request_(start.request),
        left_(start.length),
        share_(static_cast<int>(start.share < max_band_cost ? start.share : max_band_cost)),
        cost_(start.cost) {
    if (request_ >= shares.request_count) return;
    const int64_t head_cost = cost_.before(cost_.bands);
    head_step_ = start.offset < head_cost ? 0 : static_cast<int>(start.offset / head_cost);
    const int64_t offset = start.offset - head_step_ * head_cost;
    for (int end = cost_.bands; end - band_ > 1;) {
      const int middle = (band_ + end) / 2;
      if (cost_.before(middle) <= offset) {
        band_ = middle;
      } else {
        end = middle;
      }
    }
    skipped_ = static_cast<int>(offset - cost_.before(band_));
  }

  /// Valid before the first `next`.
  [[nodiscard]] TURNOUT_HOST_DEVICE Cut cut(const Shares& shares) const {
    if (skipped_ == 0) return {};
    const int before = ceil_div(skipped_, share_);
    return {rows(shares), block_ - before * shares.team,
            before + ceil_div(cost_.of(band_) - skipped_, share_)};
  }

  /// False once the share is done.
  template <bool MaySegment = true>
  TURNOUT_HOST_DEVICE bool next(const Shares& shares, Piece& piece) {
    while (left_ > 0 && request_ < shares.request_count) {
      if (band_ == cost_.bands) {
        next_head(shares);
        continue;
      }
      const int cost = cost_.of(band_);
      const int from = skipped_;
      const int first = from - segmented_;
      piece.resumes = first < from;
      const int end = left_ < cost - from ? from + static_cast<int>(left_) : cost;
      piece.continues = MaySegment && end - from > shares.segment_keys;
      const int to = piece.continues ? from + shares.segment_keys : end;
      piece.rows = rows(shares);
      left_ -= to - from;
      skipped_ = piece.continues ? to : 0;
      segmented_ = piece.continues ? to - first : 0;
      band_ += piece.continues ? 0 : 1;
      if (piece.rows.count == 0) continue;
      const KeyRange keys =
          shares.keys_of(cost_.request, piece.rows.first_row, piece.rows.first_row + piece.rows.count);
      piece.request = request_;
      piece.first_position = cost_.request.first_position;
      piece.keys = {key_at(shares, keys, from, cost), key_at(shares, keys, to, cost)};
      piece.leads = first == 0 && !piece.continues;
      piece.partial = first == 0 && to == cost ? -1 : 2 * block_ + (piece.leads ? 1 : 0);
      return true;
    }
    return false;
  }

 private:
  [[nodiscard]] TURNOUT_HOST_DEVICE TileRows rows(const Shares& shares) const {
    const int member = block_ & (shares.team - 1);
    const int first_row =
        band_ * shares.band_rows.value() + (shares.across_heads ? 0 : member * shares.tile.rows);
    return {cost_.request.first_token, first_row,
            clamped(cost_.request.queries * shares.group.value() - first_row, 0, shares.tile.rows),
            shares.across_heads ? head_step_ * shares.team + member : head_step_};
  }

  TURNOUT_HOST_DEVICE void next_head(const Shares& shares) {
    band_ = 0;
    if (cost_.bands > 0 && ++head_step_ < shares.head_steps) return;
    head_step_ = 0;
    if (++request_ < shares.request_count) cost_ = shares.cost_of(request_);
  }

  /// The key where a band is cut once `spent` of its `cost` is spent. The overhead is spent first.
  static TURNOUT_HOST_DEVICE int key_at(const Shares& shares, KeyRange keys, int spent, int cost) {
    if (spent == cost) return keys.end;
    if (spent <= shares.tile.overhead) return keys.begin;
    const float part =
        static_cast<float>(spent - shares.tile.overhead) / static_cast<float>(cost - shares.tile.overhead);
    // Just short of a half, since even shares often fall on halves, and must all round alike.
    const int tiles = static_cast<int>(fmaf(part, static_cast<float>(shares.key_tiles(keys)), 0.49F));
    return clamped(keys.begin + tiles * shares.tile.keys, keys.begin, keys.end);
  }

  int block_;
  int request_;
  int64_t left_;
  /// Capped above any band's cost.
  int share_;
  RequestCost cost_;
  int head_step_ = 0;
  int band_ = 0;
  /// The cost of the current band that is covered, and how much of that by this block's own segments.
  int skipped_ = 0;
  int segmented_ = 0;
};

}  // namespace turnout::gpu
