#include "base/calls/dequantize.h"

#include "ops/access.h"
#include "ops/dequantize/internal.h"
#include "ops/plan.h"

namespace turnout {

void dequantize(const Weight& weight, const TensorView& out, Stream stream) {
  constexpr const char* function = "dequantize";
  const WeightData& data = Access::data(weight);
  if (!data.has_scales()) fail(function, "weight is dense; expected a packed format.");
  Argument(function, "out", out)
      .floating()
      .shape({data.experts, data.rows, data.columns})
      .on(data.device, "weight")
      .contiguous()
      .aligned(vector_bytes);
  for (const TensorView& tensor : Access::tensors(weight))
    check_apart(function, {{"out", out}}, {{"weight", tensor}});
  if (is_empty(out)) return;
  run_on(data.device, cpu::dequantize, TURNOUT_RUN(gpu::dequantize),
         DequantizeCall{data, static_cast<uint8_t*>(out.data), out.dtype, stream});
}

}  // namespace turnout
