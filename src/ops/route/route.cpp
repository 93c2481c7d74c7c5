#include "turnout/route.h"

#include <cmath>

#include "base/checks.h"
#include "ops/plan.h"
#include "ops/route/internal.h"

namespace turnout {
namespace {

void check_groups(const char* function, const Router& router) {
  if (router.groups < 1 || router.experts % router.groups != 0) {
    fail(function, "groups is ", router.groups, "; expected a divisor of the ", router.experts, " experts.");
  }
  check_range(function, "top_groups", router.top_groups, 1, router.groups);
  const int group_size = router.experts / router.groups;
  if (router.top_k > router.top_groups * group_size) {
    fail(function, "top_k is ", router.top_k, "; expected at most the ", router.top_groups * group_size,
         router.groups > 1 ? " experts in top_groups groups." : " experts.");
  }
}

RouteCall make_call(const TensorView& logits, int top_k, const TensorView& ids, const TensorView& gates,
                    const RouteOptions& options, Stream stream) {
  constexpr const char* function = "route";
  const Router router = make_router(function, logits, top_k, options);
  const auto output = [&](const char* name, const TensorView& view, DType dtype) {
    return Argument(function, name, view)
        .dtype({dtype})
        .shape({logits.shape[0], top_k})
        .on(logits.device, "logits")
        .writable()
        .array();
  };
  return {router,
          static_cast<int>(logits.shape[0]),
          {output("ids", ids, DType::int32), output("gates", gates, DType::fp32)},
          stream};
}

}  // namespace

Router make_router(const char* function, const TensorView& logits, int top_k, const RouteOptions& options) {
  Router router;
  router.logits = Argument(function, "logits", logits).floating().shape({"tokens", "experts"}).array();
  check_range(function, "the number of experts in logits", logits.shape[1], 1, max_experts);
  check_range(function, "top_k", top_k, 1, max_top_k);
  check_range(function, "the number of tokens in logits", logits.shape[0], 0, max_slots / top_k);
  check_range(function, "score", static_cast<int>(options.score), 0, static_cast<int>(Score::sqrt_softplus));
  if (!std::isfinite(options.epsilon) || options.epsilon < 0) {
    fail(function, "epsilon is ", options.epsilon, "; expected a finite number of 0 or more.");
  }
  if (!std::isfinite(options.scale))
    fail(function, "scale is ", options.scale, "; expected a finite number.");
  router.experts = static_cast<int>(logits.shape[1]);
  router.top_k = top_k;
  router.score = options.score;
  router.normalize = options.normalize;
  router.epsilon = options.epsilon;
  router.groups = options.groups;
  router.top_groups = options.top_groups;
  router.scale = options.scale;
  check_groups(function, router);
  if (options.bias) {
    Argument(function, "bias", *options.bias)
        .dtype({DType::fp32})
        .shape({router.experts})
        .on(logits.device, "logits");
    router.bias = {options.bias->data, DType::fp32, 0, options.bias->strides[0]};
  }
  if (options.padding) {
    Argument(function, "padding", *options.padding)
        .dtype({DType::uint8})
        .shape({logits.shape[0]})
        .on(logits.device, "logits");
    router.padding = {options.padding->data, DType::uint8, options.padding->strides[0], 0};
  }
  return router;
}

void route(const TensorView& logits, int top_k, const TensorView& ids, const TensorView& gates,
           const RouteOptions& options, Stream stream) {
  const RouteCall call = make_call(logits, top_k, ids, gates, options, stream);
  if (call.tokens == 0) return;
  check_apart("route", {{"ids", ids}, {"gates", gates}},
              {{"logits", logits}, {"bias", options.bias}, {"padding", options.padding}});
  run_on(logits.device, cpu::route, TURNOUT_RUN(gpu::route), call);
}

void reference_route(const TensorView& logits, int top_k, const TensorView& ids, const TensorView& gates,
                     const RouteOptions& options) {
  Argument("route", "logits", logits).on(Device::cpu(), "the reference");
  reference::route(make_call(logits, top_k, ids, gates, options, nullptr));
}

}  // namespace turnout
