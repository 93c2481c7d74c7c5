// The GPU's kernel tables. The build defines TURNOUT_BACK_ENDS as a ROWS(operation, name) for each back end.
#include "gpu/runtime/back_end.h"

namespace turnout::gpu {

#define ROWS(operation, name)                        \
  namespace name {                                   \
  void add_##operation##_rows(KernelTables& tables); \
  }
TURNOUT_BACK_ENDS
#undef ROWS

static const KernelTables& tables() {
  static const KernelTables all = [] {
    KernelTables added;
#define ROWS(operation, name) name::add_##operation##_rows(added);
    TURNOUT_BACK_ENDS
#undef ROWS
    return added;
  }();
  return all;
}

std::span<const MoeKernel> moe_kernels() { return tables().moe; }
std::span<const AttentionKernel> attention_kernels() { return tables().attention; }
std::span<const IndexerKernel> indexer_kernels() { return tables().indexer; }
std::span<const LinearKernel> linear_kernels() { return tables().linear; }
std::span<const AbsorbedMlaKernel> absorbed_mla_kernels() { return tables().absorbed_mla; }

}  // namespace turnout::gpu
