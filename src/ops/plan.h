// The choice of a kernel and the layout of its workspace: pure host functions, for any operation's table.
#pragma once

#include <span>
#include <string_view>
#include <type_traits>

#include "gpu/gpu.h"
#include "turnout/plan.h"

namespace turnout {

/// A back end's rows, best first. If a larger batch can move the choice to an earlier row, the two must share
/// a layout.
std::span<const MoeKernel> kernel_table(const DeviceFacts& device);
std::span<const AttentionKernel> attention_kernel_table(const DeviceFacts& device);
std::span<const IndexerKernel> indexer_kernel_table(const DeviceFacts& device);

template <class Problem>
auto table_for(const DeviceFacts& device) {
  if constexpr (std::is_same_v<Problem, MoeProblem>) return kernel_table(device);
  if constexpr (std::is_same_v<Problem, AttentionProblem>) return attention_kernel_table(device);
  if constexpr (std::is_same_v<Problem, IndexerProblem>) return indexer_kernel_table(device);
}

template <class Problem>
using KernelFor = typename decltype(table_for<Problem>({}))::value_type;

template <class Problem>
struct KernelPlan {
  const KernelFor<Problem>* kernel = nullptr;
  WorkspaceLayout layout;
  /// Enough for `layout`, and for the plan of any smaller batch.
  size_t workspace_bytes = 0;
};

/// Throws if `forced` is not empty and names no kernel that applies.
template <class Problem>
KernelPlan<Problem> plan_for(const char* function, const Problem& problem, const DeviceFacts& device,
                             std::string_view forced = {});

/// That plan, in words.
template <class Problem>
Plan explain_problem(const char* function, const Problem& problem, const DeviceFacts& device,
                     std::string_view forced = {});

DeviceFacts facts_of(Device device);

/// Calls `run(call)` with its device current. A plan is for the whole card, so that one workspace serves on
/// any stream; the grids are for the stream's share of it.
template <class Call>
void run_on(Device device, void (*run)(const Call&), Call call) {
  if (device.is_cpu()) return run(call);
  const gpu::DeviceScope scope(device);
  if constexpr (requires { call.device; })
    call.device.multiprocessors = gpu::DeviceScope::multiprocessors(call.stream, call.device.multiprocessors);
  run(call);
}

}  // namespace turnout
