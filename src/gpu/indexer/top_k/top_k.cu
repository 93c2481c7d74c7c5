// Selects each token's exact top-k keys from its scores, in order of position. A block of 16 warps owns a
// token, with 57 KB of shared memory.
//
// A radix select finds the k-th rank, and one ordered pass writes the keys that reach it. Histograms cost far
// more a score than reading does, so a long row is prefiltered: of the maxima of 4096 interleaved groups, the
// k-th best is a lower bound on the k-th best score, and little more than k scores reach it. These candidates
// are compacted into shared memory. If they do not fit, the radix select reads the whole row.
#include "gpu/indexer/plan.h"
#include "gpu/indexer/top_k/selection.h"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 16;
constexpr int threads = warps * warp_size;
constexpr int digit_bits = 11;
constexpr int bins = 1 << digit_bits;
constexpr int groups = 4096;
constexpr int max_candidates = 6144;
/// With random scores, -groups x ln(1 - k / groups) reach the bound: 5678 at this k.
constexpr int max_prefiltered_top_k = 3072;
static_assert(bins == 4 * threads && groups % (4 * threads) == 0);

struct Params {
  IndexerProblem problem;
  Requests requests;
  ScoreRows scores;
  int32_t* indices;
  int64_t indices_stride;
  bool positions;
};

struct SharedStorage {
  alignas(16) float scores[max_candidates];
  int positions[max_candidates];
  int4 histogram[bins / 4];
  int warp_totals[2][warps];
  /// The bin that holds the last key chosen: its digit, its size, and how many of its keys are chosen.
  int digit;
  int bin_size;
  int wanted;
};
static_assert(sizeof(SharedStorage) <= indexer_shared_bytes);

/// In global or shared memory, 16-byte aligned and readable up to a multiple of four.
struct Scores {
  const float* data;
  int count;

  /// Minus infinity past the end.
  [[nodiscard]] __device__ float4 four_at(int index) const {
    const float4 none{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    const float4 four = index < count ? *reinterpret_cast<const float4*>(data + index) : none;
    return {four.x, index + 1 < count ? four.y : none.y, index + 2 < count ? four.z : none.z,
            index + 3 < count ? four.w : none.w};
  }
};

template <class Body>
__device__ __forceinline__ void for_each_of(float4 four, int index, Body body) {
  body(four.x, index);
  body(four.y, index + 1);
  body(four.z, index + 2);
  body(four.w, index + 3);
}

struct PrefixSum {
  int before;
  int all;
};

/// Sums the `total` of each warp's last lane. Consecutive calls must alternate between the two `warp_totals`.
__device__ PrefixSum sum_over_warps(int total, int (&warp_totals)[warps]) {
  const int warp = warp_index();
  if (lane_index() == warp_size - 1) warp_totals[warp] = total;
  __syncthreads();
  const int other = lane_index() < warps ? warp_totals[lane_index()] : 0;
  return {warp_sum(lane_index() < warp ? other : 0), warp_sum(other)};
}

/// Finds the bin that holds the `wanted`-th key, counting from bin 0. False if there are no more than that.
__device__ bool find_bin(SharedStorage& shared, int wanted) {
  const int4 own = shared.histogram[thread_index()];
  const int sizes[4] = {own.x, own.y, own.z, own.w};
  const int own_total = own.x + own.y + own.z + own.w;
  const int inclusive = warp_inclusive_sum(own_total);
  const PrefixSum prefix_sum = sum_over_warps(inclusive, shared.warp_totals[0]);
  int before = prefix_sum.before + inclusive - own_total;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (before < wanted && before + sizes[i] >= wanted) {
      shared.digit = bins - 1 - (4 * thread_index() + i);
      shared.bin_size = sizes[i];
      shared.wanted = wanted - before;
    }
    before += sizes[i];
  }
  __syncthreads();
  return prefix_sum.all > wanted;
}

/// A rank that exactly `wanted` scores reach, or all that may be chosen if there are no more.
__device__ uint64_t find_threshold(SharedStorage& shared, Scores scores, int wanted) {
  uint64_t prefix = 0;
  uint64_t known = 0;
  // The last digit overlaps the one before it. Ranks differ, so by then a bin holds one key.
  for (int shift = 64 - digit_bits;; shift = max(shift - digit_bits, 0)) {
    shared.histogram[thread_index()] = {};
    __syncthreads();
    auto* histogram = reinterpret_cast<int*>(shared.histogram);
#pragma unroll 2
    for (int first = 4 * thread_index(); first < scores.count; first += 4 * threads) {
      for_each_of(scores.four_at(first), first, [&](float score, int index) {
        const uint64_t rank = rank_of(score, index);
        if (rank != 0 && (rank & known) == prefix) atomicAdd(histogram + (~(rank >> shift) & (bins - 1)), 1);
      });
    }
    __syncthreads();
    if (!find_bin(shared, wanted)) return min_rank;
    prefix |= static_cast<uint64_t>(shared.digit) << shift;
    known = ~uint64_t{0} << shift;
    wanted = shared.wanted;
    if (shared.bin_size == wanted) return prefix;
  }
}

/// Calls `keep(place, score, index)` for each score that `passes(score, index)`, where `place` counts them in
/// order of index. Returns their number.
template <class Test, class Keep>
__device__ __forceinline__ int compact(SharedStorage& shared, Scores scores, Test passes, Keep keep) {
  // A warp takes four runs of 128 scores at a time, and counts each run in one byte.
  constexpr int runs = 4;
  constexpr int run = 4 * warp_size;
  constexpr int step = warps * runs * run;
  const int own_first = warp_index() * runs * run + 4 * lane_index();
  float4 next[runs];
#pragma unroll
  for (int i = 0; i < runs; ++i) next[i] = scores.four_at(own_first + i * run);
  int kept = 0;
  for (int first = 0; first < scores.count; first += step) {
    float4 fours[runs];
    uint32_t counts = 0;
#pragma unroll
    for (int i = 0; i < runs; ++i) {
      fours[i] = next[i];
      next[i] = scores.four_at(first + step + own_first + i * run);
      for_each_of(fours[i], first + own_first + i * run,
                  [&](float score, int index) { counts += passes(score, index) ? 1U << 8 * i : 0U; });
    }
    const uint32_t inclusive = warp_inclusive_sum(counts);
    const uint32_t totals = shuffle(inclusive, warp_size - 1);
    const auto byte = [](uint32_t word, int i) { return static_cast<int>(word >> 8 * i & 255U); };
    const PrefixSum prefix_sum =
        sum_over_warps(byte(totals, 0) + byte(totals, 1) + byte(totals, 2) + byte(totals, 3),
                       shared.warp_totals[first / step % 2]);
    int run_place = kept + prefix_sum.before;
    kept += prefix_sum.all;
#pragma unroll
    for (int i = 0; i < runs; ++i) {
      int place = run_place + byte(inclusive - counts, i);
      run_place += byte(totals, i);
      for_each_of(fours[i], first + own_first + i * run, [&](float score, int index) {
        if (passes(score, index)) keep(place++, score, index);
      });
    }
  }
  __syncthreads();
  return kept;
}

/// Leaves in `shared` some scores that include the `top_k` best. Returns their number, which may not fit.
__device__ int prefilter(SharedStorage& shared, Scores row, int top_k) {
  constexpr int own_fours = groups / (4 * threads);
  float4 maxima[own_fours];
#pragma unroll
  for (float4& four : maxima) four = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll 4
  for (int first = 0; first < row.count; first += groups) {
#pragma unroll
    for (int i = 0; i < own_fours; ++i) {
      const float4 four = row.four_at(first + 4 * (i * threads + thread_index()));
      maxima[i] = {fmaxf(maxima[i].x, four.x), fmaxf(maxima[i].y, four.y), fmaxf(maxima[i].z, four.z),
                   fmaxf(maxima[i].w, four.w)};
    }
  }
#pragma unroll
  for (int i = 0; i < own_fours; ++i)
    reinterpret_cast<float4*>(shared.scores)[i * threads + thread_index()] = maxima[i];
  const float bound = min_score(find_threshold(shared, {shared.scores, groups}, top_k));
  return compact(
      shared, row, [bound](float score, int) { return score >= bound; },
      [&](int place, float score, int position) {
        if (place >= max_candidates) return;
        shared.scores[place] = score;
        shared.positions[place] = position;
      });
}

__global__ void __launch_bounds__(threads, 2) top_k_kernel(const __grid_constant__ Params params) {
  auto& shared = shared_storage<SharedStorage>();
  const IndexerProblem& problem = params.problem;
  const int token = params.scores.end_token - 1 - static_cast<int>(blockIdx.x);
  const SeenKeys seen = keys_seen_by(problem, params.requests, token);
  Scores scores{params.scores.row(token), seen.count};
  bool prefiltered = false;
  if (seen.count > max_candidates && problem.top_k <= max_prefiltered_top_k) {
    const int candidates = prefilter(shared, scores, problem.top_k);
    prefiltered = candidates <= max_candidates;
    if (prefiltered) scores = {shared.scores, candidates};
  }
  const uint64_t threshold =
      scores.count > problem.top_k ? find_threshold(shared, scores, problem.top_k) : min_rank;
  int32_t* out = params.indices + token * params.indices_stride;
  const int chosen = compact(
      shared, scores, [threshold](float score, int index) { return rank_of(score, index) >= threshold; },
      [&](int place, float, int index) { out[place] = prefiltered ? shared.positions[index] : index; });
  // Separate from the compaction, so that the block table's loads overlap.
#pragma unroll 4
  for (int place = thread_index(); place < problem.top_k; place += threads) {
    if (place >= chosen) {
      out[place] = -1;
    } else if (!params.positions) {
      const int position = out[place];
      const auto page = static_cast<uint32_t>(seen.pages[position / problem.page_size]);
      out[place] = static_cast<int32_t>(page * problem.page_size + position % problem.page_size);
    }
  }
}

__global__ void __launch_bounds__(threads) fill_unseen_kernel(const __grid_constant__ Params params) {
  for (int token = static_cast<int>(blockIdx.x); token < params.problem.tokens;
       token += static_cast<int>(gridDim.x)) {
    float* row = params.scores.row(token);
    const int seen = keys_seen_by(params.problem, params.requests, token).count;
    for (int64_t column = seen + thread_index(); column < params.scores.columns; column += threads)
      row[column] = -INFINITY;
  }
}

}  // namespace

void run_indexer(const IndexerCall& call, ScoreLauncher launch_scoring) {
  const IndexerProblem& problem = call.problem;
  Params params{problem, call.requests, call.scores, call.indices, call.indices_stride, call.positions};
  const bool any_keys = problem.requests > 0 && problem.max_keys > 0;
  if (problem.top_k == 0) {
    if (any_keys && call.scores.columns > 0) launch_scoring(call, call.scores);
    return launch<fill_unseen_kernel>(
        "launching the indexer",
        {grid_blocks(problem.tokens), threads, 0, call.stream, Start::after_previous}, params);
  }
  const int chunk_tokens = indexer_chunk_tokens(problem);
  for (int first = 0; first < problem.tokens; first += chunk_tokens) {
    const int tokens = std::min(chunk_tokens, problem.tokens - first);
    params.scores = {call.region<float>(Region::scores), round_up(problem.max_keys, 4), problem.max_keys,
                     first, first + tokens};
    if (any_keys) launch_scoring(call, params.scores);
    launch<top_k_kernel>("launching the indexer's top-k",
                         {tokens, threads, sizeof(SharedStorage), call.stream, Start::after_previous},
                         params);
  }
}

}  // namespace turnout::gpu
