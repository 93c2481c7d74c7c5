// The activations, one value at a time, in any precision.
#pragma once

#include <cmath>

#include "base/base.h"
#include "turnout/experts.h"

namespace turnout {

/// cap * tanh(value / cap), which an infinite cap leaves as it is.
template <class Real>
TURNOUT_HOST_DEVICE Real soft_capped(Real value, float cap) {
  return cap == INFINITY ? value : cap * std::tanh(value / cap);
}

struct ActivationData {
  Activation kind = Activation::silu;
  float limit = INFINITY;
  float alpha = 1.0F;

  /// Comparisons, not fmin and fmax, so that NaN stays NaN.
  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE Real ungated(Real value) const {
    const Real g = value > limit ? static_cast<Real>(limit) : value;
    switch (kind) {
      case Activation::swiglu_step: {
        const Real silu = value / (1 + std::exp(-value));
        return silu > limit ? static_cast<Real>(limit) : silu;
      }
      case Activation::situ:
        return soft_capped(value, alpha) / (1 + std::exp(-value));
      case Activation::gelu:
        return g / 2 * std::erfc(-g * static_cast<Real>(0.70710678118654752));
      case Activation::gelu_tanh:  // (1 + tanh(z)) / 2 is sigmoid(2z)
        return g / (1 + std::exp(-static_cast<Real>(1.5957691216057308) * g *
                                 (1 + static_cast<Real>(0.044715) * g * g)));
      case Activation::relu2:
        return g < 0 ? 0 : g * g;
      default:
        return g / (1 + std::exp(-static_cast<Real>(alpha) * g));
    }
  }

  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE Real gated(Real gate, Real up) const {
    if (kind == Activation::situ) return ungated(gate) * soft_capped(up, limit);
    if (up > limit) up = limit;
    if (up < -limit) up = -limit;
    return ungated(gate) * (kind == Activation::swiglu_oai ? up + 1 : up);
  }
};

}  // namespace turnout
