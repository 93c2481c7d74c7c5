#include <algorithm>
#include <cmath>

#include "base/calls/absorbed_mla.h"
#include "ops/absorbed_mla/internal.h"
#include "ops/cache/checks.h"
#include "ops/cache/internal.h"
#include "ops/plan.h"

namespace turnout {

bool try_absorbed_mla(const AbsorbedMlaInputs& inputs, const TensorView& out,
                      const WorkspaceSource& workspace, Stream stream) {
  constexpr const char* function = "absorbed_mla";
  const Anchor queries{function, "q_rope", inputs.q_rope};
  AbsorbedMlaCall call;
  call.write = rope_mla_write(queries, inputs.latent, inputs.rope, inputs.cache, inputs.slots,
                              inputs.rotation, inputs.options);
  const int tokens = call.write.tokens;
  const int heads = call.write.parts[2].heads;
  const int latent = call.write.parts[0].dim;
  const auto rows_of = [&](const char* name, const TensorView& view, std::initializer_list<Extent> shape) {
    return head_rows(queries.argument(name, view).dtype({call.write.dtype}).shape(shape));
  };
  call.q_nope = rows_of("q_nope", inputs.q_nope, {tokens, heads, "nope"});
  call.key_up = rows_of("key_up", inputs.key_up, {heads, inputs.q_nope.shape[2], latent});
  call.value_up = rows_of("value_up", inputs.value_up, {heads, "value", latent});
  call.out = rows_of("out", out, {tokens, heads, inputs.value_up.shape[1]});
  if (!(inputs.scale > 0 && std::isfinite(inputs.scale)))
    fail(function, "scale is ", inputs.scale, "; expected a positive, finite number.");
  const BatchShape batch = batch_of(queries, inputs.batch, call.write.page_size);
  call.problem = {inputs.cache.dtype == call.write.dtype ? CacheFormat::plain : CacheFormat::e4m3,
                  tokens,
                  batch.count,
                  heads,
                  static_cast<int>(inputs.q_nope.shape[2]),
                  call.write.parts[1].dim,
                  latent,
                  static_cast<int>(out.shape[2]),
                  batch.max_keys};
  const DeviceFacts device = facts_of(out.device);
  const auto applies = [&](const AbsorbedMlaKernel& row) {
    return row.refuses(call.problem, device) == nullptr;
  };
  if (tokens == 0 || std::ranges::none_of(kernel_table(call.problem, device), applies)) return false;
  call.requests = batch.requests;
  call.scale = inputs.scale;
  call.stream = stream;
  run_on(out.device, plan_call(call, queries, {}, workspace, function).first->run, call);
  return true;
}

}  // namespace turnout
