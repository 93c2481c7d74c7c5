// What every attention kernel is launched with.
#pragma once

#include "gpu/attention/scheduler/partials.h"

namespace turnout::gpu {

inline void lay_out_segments(const AttentionProblem& problem, int blocks, int block_floats,
                             WorkspaceLayout& layout) {
  if (may_have_segments(problem)) layout.add<float>(Region::accumulators, int64_t{blocks} * block_floats);
}

/// What finds the queries and the keys, for the indexer too.
struct Gather {
  Shares shares;
  int pages;
  FastDivmod page_size;
  HeadRows q;
};

struct AttentionArguments : Gather {
  AttentionProblem problem;
  PagedRows keys;
  PagedRows values;
  CacheScale key_scale;
  CacheScale value_scale;
  float scale;
  Array2d sinks;
  AttentionRows out;
  Partials partials;
  float* segment_sums;

  static AttentionArguments of(const AttentionCall& call, const Shares& shares) {
    return {{shares, call.problem.pages, FastDivmod(call.problem.page_size), call.q},
            call.problem,
            call.keys,
            call.values,
            call.key_scale,
            call.value_scale,
            call.scale,
            call.sinks,
            call.out,
            Partials::of(call, shares.tile),
            call.region<float>(Region::accumulators)};
  }

  /// Where a row of a piece goes: to the output if the piece is whole, else to the block's partial results.
  [[nodiscard]] TURNOUT_HOST_DEVICE uint16_t* output_row(const Piece& piece, int row) const {
    if (piece.partial >= 0) return partials.row(piece.partial, row, piece.rows.kv_head);
    const QueryRow at(shares, piece.rows, row);
    return reinterpret_cast<uint16_t*>(out.values.row(piece.rows.first_token + at.query, at.head));
  }

  /// `lse` is in base 2.
  TURNOUT_HOST_DEVICE void store_lse(const Piece& piece, int row, float lse) const {
    if (piece.partial >= 0) {
      partials.lse(piece.partial, row, piece.rows.kv_head) = lse;
    } else if (out.lse != nullptr) {
      const QueryRow at(shares, piece.rows, row);
      out.lse_of(piece.rows.first_token + at.query, at.head) = lse * ln_2;
    }
  }
};

}  // namespace turnout::gpu
