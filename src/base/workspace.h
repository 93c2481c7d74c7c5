#pragma once

#include <array>

#include "base/base.h"

namespace turnout {

/// The parts of a workspace. Each kernel uses some, with its own layout inside. ops/explain.h names them.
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
  first_result,
  accumulators,
  partial_outputs,
  partial_lses,
  merge_tasks,
  scores,
};
inline constexpr int region_count = static_cast<int>(Region::scores) + 1;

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

}  // namespace turnout
