#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/calls/route.h"

namespace turnout::reference {
namespace {

using Vector = std::vector<double>;

/// Best first: the larger key, NaN last, and the lower index in a tie.
std::vector<int> ranking(const Vector& keys) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) {
    return keys[a] > keys[b] || (std::isnan(keys[b]) && !std::isnan(keys[a]));
  });
  return order;
}

std::vector<bool> open_groups(const Router& router, const Vector& keys) {
  const std::ptrdiff_t size = router.experts / router.groups;
  Vector group_keys(router.groups);
  for (int group = 0; group < router.groups; ++group) {
    const Vector members(keys.begin() + group * size, keys.begin() + (group + 1) * size);
    const std::vector<int> order = ranking(members);
    group_keys[group] = members[order[0]] + (router.ranks_by_logit() || size < 2 ? 0 : members[order[1]]);
  }
  const std::vector<int> order = ranking(group_keys);
  std::vector<bool> open(router.groups);
  for (int place = 0; place < router.top_groups; ++place) open[order[place]] = true;
  return open;
}

void route_token(const Router& router, int token, const Choices& out) {
  if (router.is_padding(token)) {
    for (int choice = 0; choice < router.top_k; ++choice) out.set(token, choice, -1, 0);
    return;
  }
  Vector keys(router.experts);
  for (int expert = 0; expert < router.experts; ++expert) keys[expert] = router.logits.at(token, expert);
  const double largest = keys[ranking(keys)[0]];
  double exp_sum = 0;
  for (const double logit : keys) exp_sum += std::exp(logit - largest);
  for (int expert = 0; expert < router.experts && !router.ranks_by_logit(); ++expert)
    keys[expert] = router.score_of(keys[expert], largest, exp_sum) + router.bias.at(0, expert);

  const std::vector<bool> open = open_groups(router, keys);
  std::vector<int> chosen = ranking(keys);
  std::erase_if(chosen, [&](int expert) { return !open[expert / (router.experts / router.groups)]; });
  Vector logits(router.top_k);
  for (int choice = 0; choice < router.top_k; ++choice)
    logits[choice] = router.logits.at(token, chosen[choice]);
  Vector gates(router.top_k);
  router.gates_of(logits.data(), largest, exp_sum, gates.data());
  for (int choice = 0; choice < router.top_k; ++choice)
    out.set(token, choice, chosen[choice], static_cast<float>(gates[choice]));
}

}  // namespace

void route(const RouteCall& call) {
  for (int token = 0; token < call.tokens; ++token) route_token(call.router, token, call.out);
}

}  // namespace turnout::reference
