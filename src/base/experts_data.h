// Validated Experts as every back end sees them.
#pragma once

#include "base/activation.h"
#include "formats/weight_data.h"
#include "turnout/experts.h"

namespace turnout {

/// Global ids to local experts.
struct ExpertMap {
  /// [global_count]; null where ids are local already.
  const int32_t* table = nullptr;
  int global_count = 0;
  int local_count = 0;

  /// The local expert, or -1 for an id that adds nothing here.
  [[nodiscard]] TURNOUT_HOST_DEVICE int local(int64_t id) const {
    if (id < 0 || id >= global_count) return -1;
    const int expert = table != nullptr ? table[id] : static_cast<int>(id);
    return expert >= 0 && expert < local_count ? expert : -1;
  }
};

/// A checkpoint leaves 0 for an expert that calibration never reached. NaN is not usable either.
TURNOUT_HOST_DEVICE inline bool is_usable_scale(float scale) {
  return scale >= 0x1p-120F && scale <= 0x1p118F;
}

/// 0 if there is none.
TURNOUT_HOST_DEVICE inline float static_scale_of(const Array2d& scales, int expert) {
  return scales.data != nullptr ? static_cast<const float*>(scales.data)[scales.index(expert, 0)] : 0.0F;
}

/// An expert's static scale if it has a usable one, or else the dynamic scale of a group of FP8 inputs.
TURNOUT_HOST_DEVICE inline float fp8_input_scale(const Array2d& static_scales, int expert, float amax,
                                                 DType fp8 = DType::e4m3) {
  const float scale = static_scale_of(static_scales, expert);
  return is_usable_scale(scale) ? scale : fp8_input_scale(amax, fp8);
}

/// `count` and `intermediate` may be 0, on an empty rank; a down bias still counts.
struct ExpertsData {
  WeightData gate_up;
  WeightData down;
  int count = 0;
  int hidden = 0;
  int intermediate = 0;
  GateLayout gate_layout = GateLayout::separated;
  ActivationData activation;
  /// [count, rows], or absent.
  Array2d gate_up_bias;
  Array2d down_bias;
  InputPrecision input_precision = InputPrecision::native;
  /// Static FP8 input scales, read at (expert, 0). Absent where scales are dynamic.
  Array2d gate_up_input_scale;
  Array2d down_input_scale;
  ExpertMap map;

  [[nodiscard]] TURNOUT_HOST_DEVICE bool gated() const { return gate_layout != GateLayout::none; }

  [[nodiscard]] TURNOUT_HOST_DEVICE bool fp8_inputs() const { return input_precision == InputPrecision::fp8; }

  [[nodiscard]] bool quantizes_inputs() const { return input_precision != InputPrecision::native; }

  /// The rows of `gate_up` behind one channel of the intermediate. Without a gate they are the same row.
  [[nodiscard]] TURNOUT_HOST_DEVICE int gate_row(int channel) const {
    return gate_layout == GateLayout::interleaved ? 2 * channel : channel;
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE int up_row(int channel) const {
    if (gate_layout == GateLayout::interleaved) return 2 * channel + 1;
    return gate_layout == GateLayout::separated ? intermediate + channel : channel;
  }

  /// One channel of the intermediate from the gate_up GEMM's accumulators, before their biases.
  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE Real activate(int expert, int channel, Real gate, Real up) const {
    up += gate_up_bias.at_or(expert, up_row(channel), 0.0F);
    if (!gated()) return activation.ungated(up);
    return activation.gated<Real>(gate + gate_up_bias.at_or(expert, gate_row(channel), 0.0F), up);
  }
};

}  // namespace turnout
