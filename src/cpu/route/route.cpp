// The router: scalar fp32, one token at a time, with tokens shared among threads.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/calls/route.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

/// About 20 us of work: less is not worth waking a thread for.
constexpr int task_logits = 2048;

/// What `rank_key` leaves for entries that cannot be chosen.
constexpr uint32_t excluded = 0;

/// The first index of the largest key, which is then excluded.
int take_best(uint32_t* keys, int count) {
  uint32_t best = excluded;
  for (int i = 0; i < count; ++i) best = std::max(best, keys[i]);
  uint32_t* found = std::find(keys, keys + count, best);
  *found = excluded;
  return static_cast<int>(found - keys);
}

uint32_t group_key(const float* ranked, int size, bool best_two) {
  float first = NAN;
  float second = NAN;
  for (int i = 0; i < size; ++i) {
    if (rank_key(ranked[i]) > rank_key(first)) {
      second = first;
      first = ranked[i];
    } else if (rank_key(ranked[i]) > rank_key(second)) {
      second = ranked[i];
    }
  }
  return rank_key(best_two && size > 1 ? first + second : first);
}

void exclude_losing_groups(const Router& router, const float* ranked, uint32_t* keys) {
  const int64_t size = router.experts / router.groups;
  std::array<uint32_t, max_experts> group_keys;
  for (int group = 0; group < router.groups; ++group) {
    group_keys[group] = group_key(ranked + group * size, static_cast<int>(size), !router.ranks_by_logit());
  }
  for (int kept = 0; kept < router.top_groups; ++kept) take_best(group_keys.data(), router.groups);
  for (int group = 0; group < router.groups; ++group) {
    if (group_keys[group] != excluded) std::fill_n(keys + group * size, size, excluded);
  }
}

void route_token(const Router& router, int token, const Choices& out) {
  if (router.is_padding(token)) {
    for (int choice = 0; choice < router.top_k; ++choice) out.set(token, choice, -1, 0);
    return;
  }
  std::array<float, max_experts> logits;
  float largest = -INFINITY;
  for (int expert = 0; expert < router.experts; ++expert) {
    logits[expert] = router.logits.at(token, expert);
    if (logits[expert] > largest) largest = logits[expert];
  }
  float exp_sum = 0;
  if (router.score == Score::softmax) {
    for (int expert = 0; expert < router.experts; ++expert) exp_sum += std::exp(logits[expert] - largest);
  }
  const auto score = [&](int expert) { return router.score_of(logits[expert], largest, exp_sum); };

  std::array<float, max_experts> ranked;
  std::array<uint32_t, max_experts> keys;
  for (int expert = 0; expert < router.experts; ++expert) {
    ranked[expert] = router.ranks_by_logit() ? logits[expert] : score(expert) + router.bias.at(0, expert);
    keys[expert] = rank_key(ranked[expert]);
  }
  if (router.top_groups < router.groups) exclude_losing_groups(router, ranked.data(), keys.data());

  std::array<int, max_top_k> ids;
  std::array<float, max_top_k> chosen;
  for (int choice = 0; choice < router.top_k; ++choice) {
    ids[choice] = take_best(keys.data(), router.experts);
    chosen[choice] = logits[ids[choice]];
  }
  std::array<float, max_top_k> gates;
  router.gates_of(chosen.data(), largest, exp_sum, gates.data());
  for (int choice = 0; choice < router.top_k; ++choice) out.set(token, choice, ids[choice], gates[choice]);
}

}  // namespace

void route(const RouteCall& call) {
  const int task_tokens = ceil_div(task_logits, call.router.experts);
  const int tasks = ceil_div(call.tokens, task_tokens);
  run_team(tasks > 1, [&](TeamThread& thread) {
    thread.parallel_for(tasks, [&](int task) {
      const int end = std::min(call.tokens, (task + 1) * task_tokens);
      for (int token = task * task_tokens; token < end; ++token) route_token(call.router, token, call.out);
    });
  });
}

}  // namespace turnout::cpu
