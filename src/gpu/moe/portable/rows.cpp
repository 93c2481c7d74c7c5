#include "gpu/moe/portable/plan.h"

#include <sstream>

#include "gpu/dequant/loadable.h"
#include "gpu/moe/combine/plan.h"
#include "gpu/moe/fp16_range/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::portable {
namespace {

/// A narrow tile reads its weights again for every 8 of an expert's slots.
constexpr int max_narrow_slots_per_expert = 5;

}  // namespace

const char* why_scalar(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  if (experts.count == 0 || experts.intermediate == 0) return "this rank holds no weights";
  if (experts.intermediate % 8 != 0) return "intermediate is no multiple of 8";
  const char* reason = why_not_loadable(experts.gate_up, problem.dtype);
  return reason != nullptr ? reason : why_not_loadable(experts.down, problem.dtype);
}

bool is_narrow(const MoeProblem& problem) {
  return !problem.batch_invariant &&
         (problem.tokens <= narrow_tile.slots ||
          problem.slots() <= max_narrow_slots_per_expert * problem.experts->map.global_count);
}

int moe_shared_bytes(const MoeProblem& problem, const DeviceFacts& device) {
  if (why_scalar(problem) != nullptr) return scalar_shared_bytes;
  const WorkTileShape shape = work_tile_shape(problem);
  return std::max(shape.shared_bytes(traits_of(problem.experts->gate_up.format).bits, device),
                  shape.shared_bytes(traits_of(problem.experts->down.format).bits, device));
}

void lay_out_moe(const MoeProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  const ExpertsData& experts = *problem.experts;
  const int64_t slots = problem.slots();
  const bool scalar = why_scalar(problem) != nullptr;
  // Narrow tiles are the most numerous, and a smaller batch in this workspace may use them.
  lay_out_sort(problem, narrow_tile.tile_shape(), layout);
  layout.add<uint8_t>(Region::intermediate,
                      slots * experts.intermediate * (scalar || experts.fp8_inputs() ? 4 : 2));
  layout.add<uint16_t>(Region::slot_outputs, slots * experts.hidden);
  if (scalar || !experts.fp8_inputs()) return;
  const int64_t x_rows = quantizes_by_slot(experts) ? slots : problem.tokens;
  layout.add<uint16_t>(Region::inputs, std::max(x_rows * experts.hidden, slots * experts.intermediate));
  layout.add<float>(Region::input_scales, x_rows * ceil_div(experts.hidden, fp8_input_group));
  layout.add<float>(Region::intermediate_scales, slots * ceil_div(experts.intermediate, fp8_input_group));
}

static std::string describe_gemms(const MoeProblem& problem, const DeviceFacts& device) {
  std::ostringstream text;
  if (const char* reason = why_scalar(problem)) {
    text << "both GEMMs in fp32, decoding one weight at a time, since " << reason;
    return text.str();
  }
  const WorkTileShape shape = work_tile_shape(problem);
  text << "both GEMMs by " << (device.is_amd ? "MFMA" : "mma")
       << (problem.experts->fp8_inputs() ? " in 16 bits, on inputs quantised to FP8," : "") << " in tiles of "
       << shape.rows() << " rows by up to " << shape.slots << " slots, through "
       << ceil_div(moe_shared_bytes(problem, device), 1024) << " KB of shared memory";
  return text.str();
}

static std::string describe(const MoeProblem& problem, const DeviceFacts& device) {
  return sort_text + describe_gemms(problem, device) + combine_text(problem);
}

void add_moe_rows(KernelTables& tables) {
  tables.moe.push_back({"portable", never, never, lay_out_with_range_check<lay_out_moe>, describe,
                        TURNOUT_RUN(run_with_range_check<run_moe>)});
}

}  // namespace turnout::gpu::portable
