// The GPU's rows of the kernel table.
#include <array>

#include "gpu/gpu.h"
#include "gpu/portable/portable.h"

namespace turnout::gpu {
namespace {

const char* never(const MoeProblem& /*problem*/, const DeviceFacts& /*device*/) { return nullptr; }

void lay_out_portable(const MoeProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  const int64_t slots = problem.slots();
  lay_out_sort(problem, portable::tile_slots, layout);
  layout.add<float>(Region::intermediate, slots * problem.experts->intermediate);
  layout.add<uint16_t>(Region::slot_outputs, slots * problem.experts->hidden);
}

std::string describe_portable(const MoeProblem& /*problem*/, const DeviceFacts& /*device*/) {
  return "sort the slots by expert; both products in fp32, decoding one weight at a time; combine";
}

constexpr std::array<MoeKernel, 1> kernels{{
    {"portable", never, never, lay_out_portable, describe_portable, portable::run_moe},
}};

}  // namespace

std::span<const MoeKernel> moe_kernels() { return kernels; }

}  // namespace turnout::gpu
