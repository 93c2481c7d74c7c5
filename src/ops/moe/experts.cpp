#include "turnout/experts.h"

#include <cmath>

#include "base/checks.h"
#include "ops/access.h"

namespace turnout {
namespace {

constexpr const char* function = "Experts";

void check_weights(const ExpertsData& data) {
  const WeightData& gate_up = data.gate_up;
  const WeightData& down = data.down;
  if (down.device != gate_up.device) {
    fail(function, "down is on ", name_of(down.device), "; expected ", name_of(gate_up.device),
         ", the device of gate_up.");
  }
  if (gate_up.columns == 0) fail(function, "gate_up has 0 columns; expected a hidden size of at least 8.");
  if (data.gated() && gate_up.rows % 2 != 0) {
    fail(function, "gate_up has ", gate_up.rows, " rows; expected an even number, half of them gates.");
  }
  const int intermediate = data.gated() ? gate_up.rows / 2 : gate_up.rows;
  if (down.experts != gate_up.experts || down.rows != gate_up.columns || down.columns != intermediate) {
    fail(function, "down has shape [", down.experts, ", ", down.rows, ", ", down.columns, "]; expected [",
         gate_up.experts, ", ", gate_up.columns, ", ", intermediate, "], since gate_up is [", gate_up.experts,
         ", ", gate_up.rows, ", ", gate_up.columns, data.gated() ? "] with" : "] without", " a gate.");
  }
  if (gate_up.global_scale.column_stride != 0 && data.gate_layout != GateLayout::separated) {
    fail(function, "gate_up has a global scale for each half of its rows; expected gate_layout separated.");
  }
  if (down.global_scale.column_stride != 0) {
    fail(function, "down has two global scales an expert; expected one.");
  }
}

ActivationData defaults_of(Activation kind) {
  if (kind == Activation::swiglu_oai) return {kind, 7.0F, 1.702F};
  if (kind == Activation::swiglu_step) return {kind, 7.0F};
  if (kind == Activation::situ) return {kind, 25.0F, 4.0F};
  return {kind};
}

ActivationData activation_of(const ExpertsOptions& options) {
  check_range(function, "activation", static_cast<int>(options.activation), 0,
              static_cast<int>(Activation::situ));
  check_range(function, "gate_layout", static_cast<int>(options.gate_layout), 0,
              static_cast<int>(GateLayout::none));
  const bool situ = options.activation == Activation::situ;
  if (options.alpha && !situ && options.activation != Activation::swiglu_oai) {
    fail(function, "alpha is ", *options.alpha, "; expected none, since only swiglu_oai and situ have one.");
  }
  const ActivationData usual = defaults_of(options.activation);
  const ActivationData activation{usual.kind, options.limit.value_or(usual.limit),
                                  options.alpha.value_or(usual.alpha)};
  if (!(activation.limit > 0)) {
    fail(function, "limit is ", activation.limit, "; expected a positive number, or none.");
  }
  if (!std::isfinite(activation.alpha) || (situ && activation.alpha <= 0))
    fail(function, "alpha is ", activation.alpha, "; expected a finite number", situ ? " above 0." : ".");
  if (situ && options.gate_layout == GateLayout::none && options.limit)
    fail(function, "limit is ", activation.limit, "; expected none, since situ has one only with a gate.");
  return activation;
}

Array2d bias_of(const char* name, const std::optional<TensorView>& bias, const WeightData& weight) {
  if (!bias) return {};
  return Argument(function, name, *bias)
      .floating()
      .shape({weight.experts, weight.rows})
      .on(weight.device, "gate_up")
      .array();
}

Array2d input_scale_of(const char* name, const TensorView& scale, const WeightData& weight) {
  const Argument argument(function, name, scale);
  argument.dtype({DType::fp32}).on(weight.device, "gate_up");
  if (scale.rank == 1 && scale.shape[0] == 1) return {scale.data, scale.dtype, 0, 0};
  argument.shape({weight.experts}, "[1], for all experts, will do too.");
  return {scale.data, scale.dtype, scale.strides[0], 0};
}

void add_input_precision(ExpertsData& data, const ExpertsOptions& options) {
  check_range(function, "input_precision", static_cast<int>(options.input_precision), 0,
              static_cast<int>(InputPrecision::int8));
  data.input_precision = options.input_precision;
  check_input_precision(function, data.input_precision, !data.gate_up.device.is_cpu());
  if (!options.gate_up_input_scale && !options.down_input_scale) return;
  if (options.input_precision != InputPrecision::fp8) {
    fail(function, "input_scales were given with input_precision ", name_of(options.input_precision),
         "; expected fp8.");
  }
  if (!options.gate_up_input_scale || !options.down_input_scale) {
    fail(function, "input_scales holds one scale; expected one for gate_up and one for down.");
  }
  data.gate_up_input_scale = input_scale_of("input_scales[0]", *options.gate_up_input_scale, data.gate_up);
  data.down_input_scale = input_scale_of("input_scales[1]", *options.down_input_scale, data.down);
}

ExpertMap map_of(const std::optional<TensorView>& table, const WeightData& weight) {
  if (!table) return {nullptr, weight.experts, weight.experts};
  Argument(function, "expert_map", *table)
      .dtype({DType::int32})
      .shape({"global experts"})
      .on(weight.device, "gate_up")
      .contiguous_rows();
  check_range(function, "the length of expert_map", table->shape[0], 1, max_experts);
  return {static_cast<const int32_t*>(table->data), static_cast<int>(table->shape[0]), weight.experts};
}

std::shared_ptr<const BorrowedTensors> borrowed_by(const Weight& gate_up, const Weight& down,
                                                   const ExpertsOptions& options) {
  auto tensors = std::make_shared<BorrowedTensors>();
  for (const TensorView& view : Access::tensors(gate_up)) tensors->add("a tensor of gate_up", view);
  for (const TensorView& view : Access::tensors(down)) tensors->add("a tensor of down", view);
  tensors->add("gate_up_bias", options.gate_up_bias);
  tensors->add("down_bias", options.down_bias);
  tensors->add("input_scales[0]", options.gate_up_input_scale);
  tensors->add("input_scales[1]", options.down_input_scale);
  tensors->add("expert_map", options.expert_map);
  return tensors;
}

}  // namespace

Experts::Experts(const Weight& gate_up, const Weight& down, const ExpertsOptions& options) {
  ExpertsData data;
  data.gate_up = Access::data(gate_up);
  data.down = Access::data(down);
  data.gate_layout = options.gate_layout;
  data.activation = activation_of(options);
  check_weights(data);
  data.count = data.down.experts;
  data.hidden = data.down.rows;
  data.intermediate = data.down.columns;
  data.gate_up_bias = bias_of("gate_up_bias", options.gate_up_bias, data.gate_up);
  data.down_bias = bias_of("down_bias", options.down_bias, data.down);
  add_input_precision(data, options);
  data.map = map_of(options.expert_map, data.gate_up);
  data_ = std::make_shared<const ExpertsData>(data);
  tensors_ = borrowed_by(gate_up, down, options);
}

Device Experts::device() const { return data_->gate_up.device; }
int64_t Experts::global_experts() const { return data_->map.global_count; }
int64_t Experts::hidden() const { return data_->hidden; }
int64_t Experts::intermediate() const { return data_->intermediate; }

}  // namespace turnout
