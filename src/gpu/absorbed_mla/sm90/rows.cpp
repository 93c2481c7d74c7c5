// Hopper's row of `absorbed_mla`'s table.
#include "gpu/absorbed_mla/sm90/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::sm90 {
namespace absorbed_mla {
namespace {

const char* refuses(const AbsorbedMlaProblem& problem, const DeviceFacts& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (problem.format != CacheFormat::plain) return "it takes only a 16-bit cache";
  if (problem.heads > max_heads || problem.nope != head_dim || problem.value != head_dim ||
      problem.latent != latent_dim || problem.rope != rope_dim) {
    return "it takes only up to 16 heads of DeepSeek's sizes";
  }
  if (problem.tokens > problem.requests) return "each of a request's queries would read its keys again";
  if (problem.max_keys > max_keys(problem.tokens)) return "a request may be too long";
  return problem.tokens > max_tokens || problem.requests > max_requests ? "the batch is too large" : nullptr;
}

void lay_out(const AbsorbedMlaProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  const int64_t rows = int64_t{problem.tokens} * problem.heads;
  layout.add<uint16_t>(Region::inputs, rows * (latent_dim + rope_dim));
  layout.add<uint16_t>(Region::partial_outputs, rows * splits_of(problem) * latent_dim);
  layout.add<float>(Region::partial_lses, rows * splits_of(problem));
}

}  // namespace
}  // namespace absorbed_mla

void add_absorbed_mla_rows(KernelTables& tables) {
  tables.absorbed_mla.push_back({"short", absorbed_mla::refuses, never, absorbed_mla::lay_out, nullptr,
                                 TURNOUT_RUN(absorbed_mla::run)});
}

}  // namespace turnout::gpu::sm90
