// A validated routing call, and the scalar rules that the back ends share.
#pragma once

#include <algorithm>
#include <cmath>

#include "formats/weight_data.h"
#include "turnout/route.h"

namespace turnout {

struct Router {
  /// [tokens, experts]
  Array2d logits;
  int experts = 0;
  int top_k = 0;
  Score score = Score::softmax;
  bool normalize = true;
  float epsilon = 0.0F;
  /// Read at (0, expert), or absent.
  Array2d bias;
  int groups = 1;
  int top_groups = 1;
  float scale = 1.0F;
  /// Bytes, read at (token, 0), or absent.
  Array2d padding;

  [[nodiscard]] TURNOUT_HOST_DEVICE bool is_padding(int64_t token) const {
    return padding.data != nullptr && static_cast<const uint8_t*>(padding.data)[padding.index(token, 0)] != 0;
  }

  /// Scores rise with logits, so without a bias experts are ranked by logit, where rounding makes no ties.
  [[nodiscard]] TURNOUT_HOST_DEVICE bool ranks_by_logit() const { return bias.data == nullptr; }

  /// The score of a logit, given its row's largest logit and sum of exp(logit - largest).
  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE Real score_of(Real logit, Real largest, Real exp_sum) const {
    if (score == Score::softmax) return std::exp(logit - largest) / exp_sum;
    if (score == Score::sigmoid) return 1 / (1 + std::exp(-logit));
    return std::sqrt(logit > 20 ? logit : std::log1p(std::exp(logit)));
  }

  /// The gate of a chosen score, unless `may_underflow` holds.
  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE Real gate_of(Real chosen, Real chosen_sum) const {
    return (normalize ? chosen / (chosen_sum + epsilon) : chosen) * scale;
  }

  /// Whether some of the scores to be normalised may have underflowed. Each is then an exponential of its
  /// logit, so their ratios follow from the logits: see `ratio_to_top` and `gate_of_ratio`.
  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE bool may_underflow(Real chosen_sum) const {
    return normalize && chosen_sum < static_cast<Real>(0x1p-36);
  }

  /// A tiny score divided by that of `top`, the largest chosen logit.
  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE Real ratio_to_top(Real logit, Real top) const {
    return top == -INFINITY ? 0 : std::exp((logit - top) / (score == Score::sqrt_softplus ? 2 : 1));
  }

  /// The gate, from one `ratio_to_top` and the sum of them all.
  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE Real gate_of_ratio(Real ratio, Real ratio_sum, Real top, Real largest,
                                                       Real exp_sum) const {
    if (epsilon > 0) {
      const Real log_top_score = score == Score::softmax ? top - largest - std::log(exp_sum)
                                                         : top / (score == Score::sqrt_softplus ? 2 : 1);
      ratio_sum += std::exp(std::log(static_cast<Real>(epsilon)) - log_top_score);
    }
    return ratio_sum == 0 ? 0 : ratio / ratio_sum * scale;
  }

  /// The gates of a token's `top_k` chosen logits, one at a time.
  template <class Real>
  void gates_of(const Real* chosen, Real largest, Real exp_sum, Real* gates) const {
    Real sum = 0;
    for (int i = 0; i < top_k; ++i) sum += gates[i] = score_of(chosen[i], largest, exp_sum);
    if (!may_underflow(sum)) {
      for (int i = 0; i < top_k; ++i) gates[i] = gate_of(gates[i], sum);
      return;
    }
    const Real top = *std::max_element(chosen, chosen + top_k);
    sum = 0;
    for (int i = 0; i < top_k; ++i) sum += gates[i] = ratio_to_top(chosen[i], top);
    for (int i = 0; i < top_k; ++i) gates[i] = gate_of_ratio(gates[i], sum, top, largest, exp_sum);
  }
};

/// Orders floats as unsigned integers. NaN ranks last, but above 0, which marks what cannot be chosen. Low
/// bits that are zero stay zero, and NaN's key has as many zero bits as an expert's id takes.
TURNOUT_HOST_DEVICE inline uint32_t rank_key(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t key = bits >= 0x80000000U ? 0 - bits : bits | 0x80000000U;
  return std::isnan(value) ? max_experts : key;
}

/// Each token's experts and gates: both [tokens, top_k].
struct Choices {
  Array2d ids;
  Array2d gates;

  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t id(int64_t token, int choice) const {
    return ids.integer_at(token, choice);
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE float gate(int64_t token, int choice) const {
    return gates.at(token, choice);
  }
  /// For int32 ids and fp32 gates, which is what a router writes.
  TURNOUT_HOST_DEVICE void set(int64_t token, int choice, int id, float gate) const {
    static_cast<int32_t*>(ids.data)[ids.index(token, choice)] = id;
    static_cast<float*>(gates.data)[gates.index(token, choice)] = gate;
  }
};

struct RouteCall {
  Router router;
  int tokens = 0;
  Choices out;
  Stream stream = nullptr;
};

namespace cpu {
void route(const RouteCall& call);
}
namespace gpu {
void route(const RouteCall& call);
}
namespace reference {
void route(const RouteCall& call);
}

}  // namespace turnout
