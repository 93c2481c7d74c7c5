// A validated MoE call.
#pragma once

#include "base/calls/route.h"
#include "base/experts_data.h"
#include "base/kernel_row.h"
#include "turnout/moe.h"

namespace turnout {

/// All that a plan may know of a call. It inherits the options, so a new one reaches every kernel by itself.
struct MoeProblem : MoeOptions {
  const ExpertsData* experts = nullptr;
  int tokens = 0;
  int top_k = 0;
  DType dtype = DType::bf16;

  [[nodiscard]] int slots() const { return tokens * top_k; }
};

/// Rows of bf16 or fp16 codes, each contiguous and 16-byte aligned.
struct TokenRows {
  uint16_t* data = nullptr;
  int64_t stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE uint16_t* row(int64_t token) const { return data + token * stride; }
};

/// `problem.tokens` is at least 1. `out` may be `x`.
struct MoeCall {
  MoeProblem problem;
  DeviceFacts device;
  TokenRows x;
  TokenRows out;
  /// If not null, the kernel routes first, and `choices` is room in the workspace for the result.
  const Router* router = nullptr;
  Choices choices;
  uint8_t* workspace = nullptr;
  WorkspaceLayout layout;
  Stream stream = nullptr;

  template <class T>
  [[nodiscard]] T* region(Region which) const {
    return reinterpret_cast<T*>(workspace + layout.offset(which));
  }
  [[nodiscard]] RouteCall route_call() const { return {*router, problem.tokens, choices, stream}; }
};

using MoeKernel = KernelRow<MoeProblem, MoeCall>;

}  // namespace turnout
