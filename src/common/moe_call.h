// A validated MoE call, and what a kernel must offer to stand in the kernel table.
#pragma once

#include <array>
#include <string>

#include "common/device_facts.h"
#include "common/experts_data.h"
#include "common/routing.h"

namespace turnout {

/// All that a plan may know of a call.
struct MoeProblem {
  const ExpertsData* experts = nullptr;
  int tokens = 0;
  int top_k = 0;
  DType dtype = DType::bf16;
  bool gate_input = false;
  bool batch_invariant = false;

  [[nodiscard]] int slots() const { return tokens * top_k; }
};

/// The parts of a workspace. Each kernel uses some, and gives them its own inner layout.
enum class Region : uint8_t {
  ids,
  gates,
  positions,
  counts,
  order,
  tiles,
  inputs,
  input_scales,
  intermediate,
  intermediate_scales,
  slot_outputs,
  sums,
};
inline constexpr int region_count = static_cast<int>(Region::sums) + 1;

/// Where each region lies. Allocation and launch both read this, and nothing else computes a size.
class WorkspaceLayout {
 public:
  /// Appends a region of `count` elements of T.
  template <class T>
  void add(Region region, int64_t count) {
    offsets_[index(region)] = round_up(bytes_, alignment);
    sizes_[index(region)] = static_cast<size_t>(count) * sizeof(T);
    bytes_ = offset(region) + size(region);
  }

  [[nodiscard]] size_t offset(Region region) const { return offsets_[index(region)]; }
  [[nodiscard]] size_t size(Region region) const { return sizes_[index(region)]; }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t alignment = 256;
  static size_t index(Region region) { return static_cast<size_t>(region); }

  std::array<size_t, region_count> offsets_{};
  std::array<size_t, region_count> sizes_{};
  size_t bytes_ = 0;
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

/// One row of the kernel table. All but `run` are pure host functions.
struct MoeKernel {
  const char* name;
  /// Why the kernel cannot run this problem, or null if it can.
  const char* (*refuses)(const MoeProblem&, const DeviceFacts&);
  /// Why a later row would be faster, or null. Must not depend on the batch under `batch_invariant`.
  const char* (*defers)(const MoeProblem&, const DeviceFacts&);
  /// Adds the kernel's regions. Their total must not shrink as `tokens` grows.
  void (*lay_out)(const MoeProblem&, const DeviceFacts&, WorkspaceLayout&);
  /// The steps it takes, for `explain`.
  std::string (*describe)(const MoeProblem&, const DeviceFacts&);
  void (*run)(const MoeCall&);
};

}  // namespace turnout
