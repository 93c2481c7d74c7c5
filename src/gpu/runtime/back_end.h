// How a back end joins the kernel tables.
//
// A back end is a folder src/gpu/<operation>/<name>/ with a rows.cpp, which defines `add_<operation>_rows` in
// namespace `turnout::gpu::<name>`. The build finds it, and compiles its kernels for the cards of that name.
#pragma once

#include <vector>

#include "gpu/gpu.h"
#include "turnout/error.h"

namespace turnout::gpu {

/// Each back end adds its rows best first. The portable one comes last.
struct KernelTables {
  std::vector<MoeKernel> moe;
  std::vector<AttentionKernel> attention;
  std::vector<IndexerKernel> indexer;
};

/// No plan reaches this, since a card that the build has no code for is refused before.
template <class Call>
void not_built(const Call& /*call*/) {
  throw Error(Error::Kind::value, "this Turnout was built without that kernel's code.");
}

}  // namespace turnout::gpu

/// A row's `run`. Rows are in every build, so that any card's plans can be made anywhere; kernels are not.
#ifdef TURNOUT_PLANS_ONLY
#define TURNOUT_RUN(...) ::turnout::gpu::not_built
#else
#define TURNOUT_RUN(...) __VA_ARGS__
#endif
