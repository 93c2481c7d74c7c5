// The GPU's rows of the attention kernel table, which also serves dense and sparse MLA.
#include <array>
#include <sstream>

#include "gpu/gpu.h"
#include "gpu/portable/attention_plan.h"
#include "gpu/sm90/attention/plan.h"

namespace turnout::gpu {
namespace {

namespace paged = sm90::paged;
namespace mla = sm90::mla;
namespace narrow = sm90::narrow;

const char* hopper_refuses(const AttentionProblem& problem, const DeviceFacts& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (problem.kind == AttentionKind::paged)
    return paged::head_size_of(problem) < paged::head_sizes.size() ? nullptr : "its largest head size is 256";
  if (problem.value_dim != 512 && problem.value_dim != 256) return "latent must be 512 or 256";
  if (problem.key_dim - problem.value_dim > mla::max_rope) return "rope must be at most 64";
  if (problem.format == CacheFormat::e4m3_groups && problem.dtype != DType::bf16)
    return "a cache with rope values in bfloat16 needs q in bfloat16";
  return nullptr;
}

AttentionTile hopper_tile(const AttentionProblem& problem) {
  if (problem.kind != AttentionKind::paged) return mla::tile;
  return paged::tile_of(paged::head_sizes.at(paged::head_size_of(problem)));
}

void lay_out_hopper(const AttentionProblem& problem, const DeviceFacts& device, WorkspaceLayout& layout) {
  // With other counts of tokens and requests the choice may change, so there is room for either kernel.
  int rows = Partials::rows_of(problem, hopper_tile(problem));
  if (narrow::has_sizes_for(problem))
    rows = std::max(rows, narrow::span_of(problem) * Partials::rows_of(problem, narrow::tile_of(problem)));
  Partials::lay_out(problem, rows, device.multiprocessors, layout);
  lay_out_segments(problem, device.multiprocessors, sm90::segment_floats, layout);
}

std::string describe_hopper(const AttentionProblem& problem, const DeviceFacts& device) {
  const bool is_narrow = narrow::is_faster(problem);
  Shares shares = Shares::of(problem, {}, is_narrow ? narrow::tile_of(problem) : hopper_tile(problem),
                             device.multiprocessors);
  const int span = is_narrow ? narrow::span_of(problem) : 1;
  const bool may_cut =
      !is_narrow || FlatShares::adopt(shares, problem, span, device.multiprocessors).may_cut();
  std::ostringstream text;
  text << "both products by " << (is_narrow ? "mma" : "wgmma") << ", in tiles of " << shares.tile.rows
       << " query rows by " << shares.tile.keys << " keys";
  if (span > 1) text << " of " << span << " KV heads (by wgmma if the cache keeps its heads apart)";
  text << ", cut on the device into " << shares.teams << " equal shares";
  if (shares.team > 1) text << " for " << shares.team << " blocks each";
  if (may_cut) text << "; merge the tiles that were cut";
  return text.str();
}

void run_hopper(const AttentionCall& call) {
  if (narrow::is_faster(call.problem) && narrow::can_read(call)) return narrow::run(call);
  if (call.problem.kind == AttentionKind::paged) return paged::run(call);
  mla::run(call);
}

std::string describe_portable(const AttentionProblem& /*problem*/, const DeviceFacts& /*device*/) {
  return "both products by warp-wide tensor core tiles, cut on the device into equal shares; merge the tiles "
         "that were cut";
}

constexpr std::array<AttentionKernel, 2> kernels{{
    {"hopper", hopper_refuses, never, lay_out_hopper, describe_hopper, run_hopper},
    {"portable", never, never, portable::lay_out_attention, describe_portable, portable::run_attention},
}};

}  // namespace

std::span<const AttentionKernel> attention_kernels() { return kernels; }

}  // namespace turnout::gpu
