// What the CPU back end offers the core.
#pragma once

#include <span>

#include "base/calls/attention.h"
#include "base/calls/cache.h"
#include "base/calls/moe.h"

namespace turnout::cpu {

/// This back end's rows of the kernel table, best first. The last one refuses nothing.
std::span<const MoeKernel> moe_kernels();
std::span<const AttentionKernel> attention_kernels();
std::span<const IndexerKernel> indexer_kernels();

void route(const RouteCall& call);
void write_cache(const CacheWrite& call);
void merge(const MergeCall& call);

}  // namespace turnout::cpu
