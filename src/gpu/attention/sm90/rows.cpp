// Hopper's rows of the attention table, which also serves dense and sparse MLA.
#include <sstream>

#include "gpu/attention/sm90/decode/plan.h"
#include "gpu/attention/sm90/gather/plan.h"
#include "gpu/attention/sm90/mla/plan.h"
#include "gpu/attention/sm90/paged/plan.h"
#include "gpu/attention/sm90/short/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::sm90 {
namespace {

constexpr const char* not_invariant = "batch_invariant needs one kernel for prefill and decode";

const char* paged_refuses(const AttentionProblem& problem, const DeviceFacts& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (problem.kind != AttentionKind::paged) return "it does not run MLA";
  if (problem.format == CacheFormat::e4m3fnuz) return "it does not read e4m3fnuz";
  if (paged::head_size_of(problem) < paged::head_sizes.size()) return nullptr;
  return problem.batch_invariant && problem.dtype == DType::fp16
             ? "with batch_invariant in float16, its largest head size is 128"
             : "its largest head size is 256";
}

const char* mla_refuses(const AttentionProblem& problem, const DeviceFacts& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (problem.kind == AttentionKind::paged) return "it runs only MLA";
  if (problem.format == CacheFormat::e4m3fnuz) return "it does not read e4m3fnuz";
  if (problem.value_dim != 512 && problem.value_dim != 256) return "latent must be 512 or 256";
  if (problem.batch_invariant && (problem.value_dim != 512 || problem.dtype != DType::bf16))
    return "batch_invariant needs a latent of 512 in bfloat16";
  if (problem.key_dim - problem.value_dim > mla::max_rope) return "rope must be at most 64";
  if (problem.format == CacheFormat::e4m3_groups && problem.dtype != DType::bf16)
    return "a cache with rope values in bfloat16 needs q in bfloat16";
  if ((problem.extra_start > 0 || problem.format == CacheFormat::e4m3_e8m0) && !takes_key_lists(problem)) {
    return "a second cache or rows of 584 bytes need sparse_mla in bfloat16, over at most 262144 such rows "
           "or rows of 512 bfloat16";
  }
  return nullptr;
}

/// The decode kernel takes a subset of what the other two take.
const char* decode_refuses(const AttentionProblem& problem, const DeviceFacts& device) {
  const bool is_paged = problem.kind == AttentionKind::paged;
  if (const char* reason = (is_paged ? paged_refuses : mla_refuses)(problem, device)) return reason;
  if (problem.batch_invariant) return not_invariant;
  if (!decode_attention::has_sizes_for(problem)) {
    return is_paged ? "keys and values must both have 64 or 128 channels, and neighbouring KV heads must "
                      "fill 512 bytes"
                    : "latent must be 512";
  }
  if (problem.heads_apart) return "a key's KV heads must lie side by side";
  return DecodeSchedule::can_count(problem) ? nullptr : "the batch is too large for its 32-bit scheduler";
}

/// It reads the keys again for each tile of query rows, so it pays only if requests average one tile.
const char* decode_defers(const AttentionProblem& problem, const DeviceFacts& device) {
  if (takes_key_lists(problem)) {
    // On an H200 with 640 keys, one token of 128 heads takes 10.9 us here and 12.8 by wgmma. With 256 keys,
    // 32 tokens of 64 heads take 17.5 and 19.9. A prefill of 16 heads takes 1.1 to 1.3 times as long here.
    constexpr int few_tiles = 32;
    constexpr int few_keys = 256;
    const int64_t tiles = int64_t{problem.tokens} * ceil_div(problem.heads, DecodeSchedule::tile_rows);
    if (tiles <= (problem.max_keys <= few_keys ? device.multiprocessors : few_tiles)) return nullptr;
    if (problem.tokens > 2 * device.multiprocessors) return "in a prefill, a wgmma kernel is faster";
  }
  return int64_t{problem.tokens} * problem.group() > int64_t{DecodeSchedule::tile_rows} * problem.requests
             ? "with more than 16 query rows a request, a wgmma kernel is faster"
             : nullptr;
}

const char* short_refuses(const AttentionProblem& problem, const DeviceFacts& device) {
  if (const char* reason = paged_refuses(problem, device)) return reason;
  if (problem.batch_invariant) return not_invariant;
  if (problem.format != CacheFormat::plain) return "it takes only a 16-bit cache";
  if (problem.key_dim != problem.value_dim || (problem.key_dim != 64 && problem.key_dim != 128))
    return "keys and values must both have 64 or 128 channels";
  if (problem.softcap > 0) return "it takes no softcap";
  return problem.tokens > short_attention::max_tokens || problem.requests > short_attention::max_requests
             ? "it takes at most 8 tokens and 32 requests"
             : nullptr;
}

/// The host does not know the lengths, so the kernel must not lose on the longest that the table allows.
const char* short_defers(const AttentionProblem& problem, const DeviceFacts& device) {
  // What a block reads in the time that a second launch takes.
  constexpr int short_bytes = 128 * 1024;
  const auto grid = short_attention::Grid::of(problem, device);
  const int blocks = grid.token_blocks(problem);
  if (problem.tokens * blocks > device.multiprocessors) return "its blocks would outnumber the SMs";
  if (int64_t{grid.keys} * 4 * problem.key_dim <= int64_t{short_bytes} * grid.cluster) return nullptr;
  if (problem.tokens > problem.requests) return "each of a request's queries would read its keys again";
  return blocks < short_attention::saturating_blocks ? "a long request would have too few SMs" : nullptr;
}

std::string describe_short(const AttentionProblem& problem, const DeviceFacts& device) {
  const auto grid = short_attention::Grid::of(problem, device);
  std::ostringstream text;
  text << "QK and PV GEMMs by mma, in tiles of " << short_attention::tile_heads << " heads by "
       << short_attention::tile_keys << " keys, in " << problem.tokens * grid.token_blocks(problem)
       << " blocks";
  if (grid.cluster > 1) text << ", merged within clusters of " << grid.cluster;
  return text.str();
}

const char* gather_refuses(const AttentionProblem& problem, const DeviceFacts& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (!takes_key_lists(problem) || problem.format != CacheFormat::plain)
    return "it takes only sparse_mla over at most 262144 rows of 512 bfloat16";
  if (problem.batch_invariant) return not_invariant;
  return problem.heads > gather::max_heads ? "it takes at most 16 heads" : nullptr;
}

/// On an H100, 160 tokens of 16 heads take 40.5 us here and 38.7 in the decode kernel; 200 take 40.5
/// and 47.2.
const char* gather_defers(const AttentionProblem& problem, const DeviceFacts& device) {
  return problem.tokens > 3 * device.multiprocessors / 2 ? nullptr
                                                         : "a block for each token would leave SMs idle";
}

std::string describe_gather(const AttentionProblem& problem, const DeviceFacts& /*device*/) {
  std::ostringstream text;
  text << "QK and PV GEMMs by mma, in tiles of " << gather::tile_keys << " keys, in " << problem.tokens
       << " blocks";
  return text.str();
}

AttentionTile wgmma_tile(const AttentionProblem& problem) {
  if (problem.kind != AttentionKind::paged) return mla::tile;
  return paged::tile_of(paged::head_sizes.at(paged::head_size_of(problem)));
}

/// All the rows have one layout, since fewer tokens or requests can move the choice either way.
void lay_out(const AttentionProblem& problem, const DeviceFacts& device, WorkspaceLayout& layout) {
  int rows = Partials::rows_of(problem, wgmma_tile(problem));
  if (decode_attention::has_sizes_for(problem) && !problem.batch_invariant)
    rows = std::max(rows, decode_attention::heads_per_block_of(problem) *
                              Partials::rows_of(problem, decode_attention::tile_of(problem)));
  lay_out_attention(problem, device.multiprocessors, rows, segment_floats, layout);
}

std::string steps_text(const char* instruction, const StreamKSchedule& schedule, int kv_heads,
                       bool may_split) {
  std::ostringstream text;
  text << "QK and PV GEMMs by " << instruction << ", in tiles of " << schedule.tile.rows << " query rows by "
       << schedule.tile.keys << " keys";
  if (kv_heads > 1) text << " of " << kv_heads << " KV heads";
  text << ", scheduled on the device as " << schedule.block_groups << " stream-K ranges";
  if (schedule.blocks_per_group > 1) text << " for " << schedule.blocks_per_group << " blocks each";
  if (may_split) text << schedule.merge_text();
  return text.str();
}

std::string describe_wgmma(const AttentionProblem& problem, const DeviceFacts& device) {
  return steps_text("wgmma", StreamKSchedule::of(problem, {}, wgmma_tile(problem), device.multiprocessors), 1,
                    true);
}

std::string describe_decode(const AttentionProblem& problem, const DeviceFacts& device) {
  StreamKSchedule schedule =
      StreamKSchedule::of(problem, {}, decode_attention::tile_of(problem), device.multiprocessors);
  const int heads_per_block = decode_attention::heads_per_block_of(problem);
  const bool may_split =
      DecodeSchedule::adapt(schedule, problem, heads_per_block, device.multiprocessors).may_split();
  return steps_text("mma", schedule, heads_per_block, may_split);
}

}  // namespace

void add_attention_rows(KernelTables& tables) {
  constexpr const char* family = "hopper";
  tables.attention.push_back({"short", short_refuses, short_defers, lay_out, describe_short,
                              TURNOUT_RUN(short_attention::run), family,
                              [](const AttentionProblem&) { return true; }});
  tables.attention.push_back(
      {"gather", gather_refuses, gather_defers, lay_out, describe_gather, TURNOUT_RUN(gather::run), family});
  tables.attention.push_back({"decode", decode_refuses, decode_defers, lay_out, describe_decode,
                              TURNOUT_RUN(decode_attention::run), family});
  tables.attention.push_back(
      {"paged", paged_refuses, never, lay_out, describe_wgmma, TURNOUT_RUN(paged::run), family});
  tables.attention.push_back(
      {"mla", mla_refuses, never, lay_out, describe_wgmma, TURNOUT_RUN(mla::run), family});
}

}  // namespace turnout::gpu::sm90
