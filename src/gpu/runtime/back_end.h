// How a back end joins the kernel tables.
//
// A back end is a folder src/gpu/<operation>/<name>/ with a rows.cpp, which defines `add_<operation>_rows` in
// namespace `turnout::gpu::<name>`. The build finds it, and compiles its kernels for the cards of that name.
#pragma once

#include <vector>

#include "base/calls/absorbed_mla.h"
#include "base/calls/attention.h"
#include "base/calls/indexer.h"
#include "base/calls/linear.h"
#include "base/calls/moe.h"
#include "gpu/gpu.h"

namespace turnout::gpu {

/// Each back end adds its rows best first. The portable one comes last.
struct KernelTables {
  std::vector<MoeKernel> moe;
  std::vector<AttentionKernel> attention;
  std::vector<IndexerKernel> indexer;
  std::vector<LinearKernel> linear;
  std::vector<AbsorbedMlaKernel> absorbed_mla;
};

}  // namespace turnout::gpu
