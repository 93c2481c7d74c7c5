// fp16 may not hold a token's intermediate or slot outputs where it does hold the result. So in fp16, every
// MoE kernel is followed by the range check, which finds such tokens and recomputes them in fp32. It adds
// about 5 us on an H200.
#pragma once

#include <algorithm>

#include "base/calls/moe.h"

namespace turnout::gpu {

inline int range_check_blocks(const MoeProblem& problem, const DeviceFacts& device) {
  return std::min(problem.tokens, device.multiprocessors);
}

/// Each block's scratch: an input, an intermediate and a result.
TURNOUT_HOST_DEVICE inline int range_check_floats(const ExpertsData& experts) {
  return 2 * experts.hidden + experts.intermediate;
}

/// `first_result` is `call.out`, or else is copied there.
void launch_range_check(const MoeCall& call, TokenRows first_result);

template <void (*LayOut)(const MoeProblem&, const DeviceFacts&, WorkspaceLayout&)>
void lay_out_with_range_check(const MoeProblem& problem, const DeviceFacts& device, WorkspaceLayout& layout) {
  LayOut(problem, device, layout);
  if (problem.dtype != DType::fp16) return;
  layout.add<uint16_t>(Region::first_result, int64_t{problem.tokens} * problem.experts->hidden);
  layout.add<float>(Region::accumulators,
                    int64_t{range_check_blocks(problem, device)} * range_check_floats(*problem.experts));
}

template <void (*Run)(const MoeCall&)>
void run_with_range_check(const MoeCall& call) {
  if (call.problem.dtype != DType::fp16) return Run(call);
  MoeCall first = call;
  if (call.out.data == call.x.data)
    first.out = {call.region<uint16_t>(Region::first_result), call.problem.experts->hidden};
  Run(first);
  launch_range_check(call, first.out);
}

}  // namespace turnout::gpu
