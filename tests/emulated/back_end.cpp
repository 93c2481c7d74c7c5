// Stands in for the CPU back end, so that calls on host tensors reach the emulated GPU's portable kernels.
#include "gpu/runtime/back_end.h"
#include "base/calls/cache.h"
#include "base/calls/dequantize.h"

namespace turnout::cpu {
namespace {

DeviceFacts card() { return gpu::facts_of(Device::gpu(0)); }

template <class Problem, class Call, std::span<const KernelRow<Problem, Call>> (*Table)()>
std::span<const KernelRow<Problem, Call>> portable_row() {
  static const KernelRow<Problem, Call> row{
      Table().back().name,
      Table().back().refuses,
      Table().back().defers,
      [](const Problem& problem, const DeviceFacts&, WorkspaceLayout& layout) {
        Table().back().lay_out(problem, card(), layout);
      },
      [](const Problem& problem, const DeviceFacts&) { return Table().back().describe(problem, card()); },
      [](const Call& given) {
        Call call = given;
        call.device = card();
        Table().back().run(call);
      }};
  return {&row, 1};
}

}  // namespace

std::span<const MoeKernel> moe_kernels() { return portable_row<MoeProblem, MoeCall, gpu::moe_kernels>(); }
std::span<const AttentionKernel> attention_kernels() {
  return portable_row<AttentionProblem, AttentionCall, gpu::attention_kernels>();
}
std::span<const IndexerKernel> indexer_kernels() {
  return portable_row<IndexerProblem, IndexerCall, gpu::indexer_kernels>();
}

std::span<const LinearKernel> linear_kernels() {
  return portable_row<LinearProblem, LinearCall, gpu::linear_kernels>();
}

void rms_norm(const NormCall& call) { gpu::rms_norm(call); }
void silu_mul(const SiluMulCall& call) { gpu::silu_mul(call); }
void dequantize(const DequantizeCall& call) { gpu::dequantize(call); }
void route(const RouteCall& call) { gpu::route(call); }
void write_cache(const CacheWrite& call) { gpu::write_cache(call); }
void merge(const MergeCall& call) { gpu::merge(call); }

}  // namespace turnout::cpu
