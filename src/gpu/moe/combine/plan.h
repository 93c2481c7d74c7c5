// The host side of the combine, which every GPU back end ends with.
#pragma once

#include "gpu/moe/sort/plan.h"

namespace turnout::gpu {

/// Whether the combine drops the slot outputs from L2 once it has read them. Each row must be whole lines.
inline bool discards_slot_outputs(const MoeCall& call) {
  constexpr int line_bytes = 128;
  // Fewer bytes cost less to write back than to discard.
  constexpr int64_t min_bytes = 1 << 20;
  const int64_t row_bytes = int64_t{2} * call.problem.experts->hidden;
  return reinterpret_cast<uintptr_t>(call.region<void>(Region::slot_outputs)) % line_bytes == 0 &&
         row_bytes % line_bytes == 0 && row_bytes * call.problem.slots() >= min_bytes;
}

inline const char* combine_text(const MoeProblem& problem) {
  return problem.dtype == DType::fp16 ? "; combine; recompute in fp32 any token that left fp16's range"
                                      : "; combine";
}

/// Sums each token's rows of `Region::slot_outputs`, weighted by their gates, in the order of its choices. It
/// reads the sort's result before `griddepcontrol_wait`, so the previous kernel must not launch its
/// dependents until the sort has ended.
void launch_combine(const MoeCall& call);

}  // namespace turnout::gpu
