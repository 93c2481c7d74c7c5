// What MLA's three short kernels share: their parameters, and how they find a token's keys.
#pragma once

#include "gpu/absorbed_mla/sm90/plan.h"
#include "gpu/attention/fresh_load.cuh"
#include "gpu/attention/merge/partials.h"
#include "gpu/ptx/memory_order.cuh"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu::sm90::absorbed_mla {

inline constexpr int warps = 8;
inline constexpr int threads = warps * warp_size;
inline constexpr int latent_vectors = latent_dim / 8;
inline constexpr int row_vectors = (latent_dim + rope_dim) / 8;
/// The blocks that share a head's product, on either side of attention.
inline constexpr int head_blocks = 8;

struct Params {
  AbsorbedMlaProblem problem;
  CacheWrite write;
  HeadRows q_nope;
  HeadRows key_up;
  HeadRows value_up;
  Requests requests;
  FastDivmod page_size;
  /// In base 2.
  float scale;
  int splits;
  /// By token and head, with their rope parts.
  uint4* queries;
  /// By token, head and split: normalised, with base-2 log-sum-exps.
  uint4* partials;
  float* lses;
  HeadRows out;

  [[nodiscard]] __device__ uint4* query(int token, int head) const {
    return queries + (token * problem.heads + head) * row_vectors;
  }
  [[nodiscard]] __device__ int partial_index(int token, int head, int split) const {
    return (token * problem.heads + head) * splits + split;
  }
};

/// The keys that a token sees. A whole warp finds them, with no wait: the call's first kernel lets the others
/// start only once all earlier work has ended.
struct TokenKeys {
  const int32_t* pages = nullptr;
  int count = 0;

  static __device__ __forceinline__ TokenKeys of(const Params& params, int token) {
    const AbsorbedMlaProblem& problem = params.problem;
    Request own;
    if (lane_index() < problem.requests) own = params.requests.at(lane_index(), problem.tokens, FreshLoad{});
    const int query = token - own.first_token;
    const uint32_t owners = ballot(query >= 0 && query < own.queries);
    if (owners == 0) return {};
    const int index = __ffs(static_cast<int>(owners)) - 1;
    return {params.requests.pages_of(index, FreshLoad{}),
            visible_keys(shuffle(params.requests.position_of(own, query), index), 0, problem.max_keys).end};
  }
};

}  // namespace turnout::gpu::sm90::absorbed_mla
