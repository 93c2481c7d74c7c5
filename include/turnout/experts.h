#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "turnout/tensor.h"
#include "turnout/weight.h"

namespace turnout {

/// With g the gate and u the up projection, the intermediate is f(g) * u; without a gate it is f(u).
/// `swiglu_oai` is g * sigmoid(alpha * g) * (u + 1), and `relu2` is max(g, 0)^2 * u.
/// `swiglu_step` is `silu`, but `limit` clamps f(g) and not g.
/// `situ` is alpha * tanh(g / alpha) * sigmoid(g) * limit * tanh(u / limit), with no other clamp.
enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, swiglu_oai, relu2, swiglu_step, situ };

/// Where the gate rows of `gate_up` are: the first half, the even rows, or nowhere.
enum class GateLayout : std::uint8_t { separated, interleaved, none };

/// What both GEMMs read: x's own dtype, or e4m3 or int8 with a scale per token and 128 channels.
/// The FP8 inputs of an e4m3fnuz weight are e4m3fnuz too. int8 is for the CPU only.
enum class InputPrecision : std::uint8_t { native, fp8, int8 };

struct ExpertsOptions {
  Activation activation = Activation::silu;
  GateLayout gate_layout = GateLayout::separated;
  /// Clamps g to at most `limit` and u to [-limit, limit]; without a gate, u to at most `limit`.
  /// Default: 7 for `swiglu_oai` and `swiglu_step`, 25 for `situ`, else none. Infinity means none.
  std::optional<float> limit;
  /// Only for `swiglu_oai` and `situ`. Default: 1.702 and 4.
  std::optional<float> alpha;
  /// bf16, fp16 or fp32 [experts, rows of that weight].
  std::optional<TensorView> gate_up_bias;
  std::optional<TensorView> down_bias;
  InputPrecision input_precision = InputPrecision::native;
  /// Static scales of FP8 inputs, both or neither: fp32 [1] or [experts]. Where one is not positive and
  /// finite, that input has dynamic scales.
  std::optional<TensorView> gate_up_input_scale;
  std::optional<TensorView> down_input_scale;
  /// For one rank of an expert-parallel layer: int32 [global experts], the local index of each global id.
  /// An entry outside [0, experts) marks an expert held elsewhere.
  std::optional<TensorView> expert_map;
};

struct ExpertsData;
class BorrowedTensors;

/// The routed experts of one layer: `gate_up` [E, 2I, H] (or [E, I, H] without a gate) and `down` [E, H, I].
/// Immutable, and safe to use from several threads and streams at once.
class Experts {
 public:
  Experts(const Weight& gate_up, const Weight& down, const ExpertsOptions& options = {});

  [[nodiscard]] Device device() const;
  /// The range of valid ids: the length of `expert_map`, or E without one.
  [[nodiscard]] std::int64_t global_experts() const;
  [[nodiscard]] std::int64_t hidden() const;
  [[nodiscard]] std::int64_t intermediate() const;

 private:
  friend struct Access;
  std::shared_ptr<const ExpertsData> data_;
  std::shared_ptr<const BorrowedTensors> tensors_;
};

}  // namespace turnout
