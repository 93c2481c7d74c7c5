// `ActivationData`, a vector at a time. Part of kernels-inl.h.

/// Comparisons, so that NaN stays NaN.
TURNOUT_INLINE Vec at_most(Vec values, float limit) { return values > limit ? splat(limit) : values; }
TURNOUT_INLINE Vec at_least(Vec values, float limit) { return values < limit ? splat(limit) : values; }

/// exp(x) as 2^n * exp(r), with |r| at most ln(2) / 2, where the Taylor series to r^6 is within 2e-7.
/// The ends of the range give n = -127 and n = 128, whose bits are 0 and infinity.
TURNOUT_INLINE Vec exponential(Vec x) {
  x = at_least(at_most(x, 89.0F), -88.0F);
  // Adding 1.5 * 2^23 rounds to an integer, which the low bits then hold: here n plus the exponent's bias.
  constexpr float rounder = 0x1.8p23F + 127;
  const Vec rounded = x * 1.44269504F + rounder;
  const Vec n = rounded - rounder;
  const Vec r =
      x - n * 0.693359375F + n * 2.12194440e-4F;  // ln(2) in two parts, so n times the first is exact
  Vec series = splat(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = multiply_add(series, r, splat(term));
  }
  return series * __builtin_bit_cast(Vec, (__builtin_bit_cast(Ints, rounded) & 255) << 23);
}

/// cap * tanh(values / cap).
TURNOUT_INLINE Vec soft_capped(Vec values, float cap) {
  const Vec x = values / cap;
  const Vec square = x * x;
  // Near 0 the exponential's form cancels, so the series of tanh(x) / x takes over, within 4e-7.
  Vec series = splat(-17.0F / 315);
  for (const float term : {2.0F / 15, -1.0F / 3, 1.0F}) series = multiply_add(series, square, splat(term));
  return square < 0.0625F ? values * series : cap * (1.0F - 2.0F / (exponential(x + x) + 1.0F));
}

TURNOUT_INLINE Vec ungated(const ActivationData& activation, Vec values) {
  const Vec g = at_most(values, activation.limit);
  switch (activation.kind) {
    case Activation::silu:
    case Activation::swiglu_oai:
      return g / (1.0F + exponential(-activation.alpha * g));
    case Activation::gelu_tanh:
      return g / (1.0F + exponential(-1.59576912F * g * (1.0F + 0.044715F * g * g)));
    case Activation::relu2:
      return at_least(g, 0) * at_least(g, 0);
    case Activation::swiglu_step:
      return at_most(values / (1.0F + exponential(-values)), activation.limit);
    case Activation::situ:
      return soft_capped(values, activation.alpha) / (1.0F + exponential(-values));
    case Activation::gelu:
      break;
  }
  for (int lane = 0; lane < lanes; ++lane) values[lane] = activation.ungated<float>(values[lane]);
  return values;
}

inline void activate(const ActivationData& activation, const float* gate, float* up, int count) {
  const float offset = activation.kind == Activation::swiglu_oai ? 1.0F : 0.0F;
  for (int i = 0; i < count; i += lanes) {
    Vec result = ungated(activation, load((gate != nullptr ? gate : up) + i));
    if (gate != nullptr && activation.kind == Activation::situ) {
      result *= soft_capped(load(up + i), activation.limit);
    } else if (gate != nullptr) {
      result *= at_least(at_most(load(up + i), activation.limit), -activation.limit) + offset;
    }
    store(up + i, result);
  }
}
