// The GPU's rows of the attention kernel table, which also serves dense and sparse MLA.
#include <array>
#include <sstream>

#include "gpu/attention/sm90/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::sm90 {
namespace {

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
  if (decode_attention::has_sizes_for(problem))
    rows = std::max(rows, decode_attention::span_of(problem) *
                              Partials::rows_of(problem, decode_attention::tile_of(problem)));
  Partials::lay_out(problem, rows, device.multiprocessors, layout);
  lay_out_segments(problem, device.multiprocessors, segment_floats, layout);
}

std::string describe_hopper(const AttentionProblem& problem, const DeviceFacts& device) {
  const bool is_narrow = decode_attention::is_faster(problem);
  Shares shares =
      Shares::of(problem, {}, is_narrow ? decode_attention::tile_of(problem) : hopper_tile(problem),
                 device.multiprocessors);
  const int span = is_narrow ? decode_attention::span_of(problem) : 1;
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

}  // namespace

void add_attention_rows(KernelTables& tables) {
  tables.attention.push_back({"hopper", hopper_refuses, never, lay_out_hopper, describe_hopper,
                              TURNOUT_RUN([](const AttentionCall& call) {
                                if (decode_attention::is_faster(call.problem) &&
                                    decode_attention::can_read(call))
                                  return decode_attention::run(call);
                                if (call.problem.kind == AttentionKind::paged) return paged::run(call);
                                mla::run(call);
                              })});
}

}  // namespace turnout::gpu::sm90
