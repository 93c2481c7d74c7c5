// The GPU's rows of the kernel table: what each kernel takes, when it is the fastest, and what it needs.
#include <array>
#include <limits>
#include <sstream>

#include "gpu/gpu.h"
#include "gpu/portable/portable.h"
#include "gpu/sm90/moe/decode_plan.h"
#include "gpu/sm90/moe/prefill_plan.h"

namespace turnout::gpu {
namespace {

namespace decode = sm90::decode;
namespace prefill = sm90::prefill;

/// Decode reads a weight again for every 8 of an expert's slots. Measured on an H100: see docs/kernels.md.
constexpr int max_decode_slots_per_expert = 4;
/// Bounds decode's workspace, which every larger batch's must cover.
constexpr int max_decode_slots = 4096;

/// Steps between rows are kept in 32 bits, and those between halves in a tensor map's 40.
constexpr int64_t max_row_stride = int64_t{1} << 22;

const char* never(const MoeProblem& /*problem*/, const DeviceFacts& /*device*/) { return nullptr; }

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

const char* hopper_refuses_weight(const WeightData& weight, DType dtype) {
  if (weight.format != Format::dense && weight.format != Format::mxfp4)
    return "it takes dense and MXFP4 weights";
  if (weight.format == Format::dense && weight.values.dtype != dtype)
    return "dense weights must have x's dtype";
  if (weight.column_stride != 1)
    return "each row of a weight must be contiguous, which a transposed view's is not";
  const ByteRows& values = weight.values;
  if (!is_aligned(values.data) || values.row_stride % 16 != 0 || values.expert_stride % 16 != 0 ||
      !is_aligned(weight.scales.data)) {
    return "a weight's rows, and its first scale, must be 16-byte aligned";
  }
  if (weight.scales.expert_stride % 16 != 0) return "each expert's scales must be 16-byte aligned";
  if (values.row_stride == 0 || values.expert_stride == 0)
    return "a weight must not repeat its rows by a stride of 0";
  if (std::max(values.row_stride, weight.scales.row_stride) > max_row_stride)
    return "a weight's rows must lie within 4 MiB of each other";
  return nullptr;
}

/// What both Hopper kernels need.
const char* hopper_refuses(const MoeProblem& problem, const DeviceFacts& device) {
  const ExpertsData& experts = *problem.experts;
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  if (experts.count == 0 || experts.intermediate == 0) return "this rank holds no weights";
  if (experts.hidden % 32 != 0 || experts.intermediate % 32 != 0)
    return "hidden and intermediate must be multiples of 32";
  if (experts.input_precision != InputPrecision::native) return "it takes native inputs";
  if (experts.gate_up.format != experts.down.format) return "gate_up and down must share a format";
  const char* reason = hopper_refuses_weight(experts.gate_up, problem.dtype);
  return reason != nullptr ? reason : hopper_refuses_weight(experts.down, problem.dtype);
}

/// Adds the regions that hold each slot's intermediate, as `Element`, and its output.
template <class Element>
void lay_out_slots(const MoeProblem& problem, TileShape shape, WorkspaceLayout& layout) {
  lay_out_sort(problem, shape, layout);
  layout.add<Element>(Region::intermediate, int64_t{problem.slots()} * problem.experts->intermediate);
  layout.add<uint16_t>(Region::slot_outputs, int64_t{problem.slots()} * problem.experts->hidden);
}

const char* sort_text(const MoeProblem& problem) {
  return sort_blocks(problem.tokens) == 1 ? "sort the slots by expert in one block; "
                                          : "sort the slots by expert; ";
}

const char* decode_refuses(const MoeProblem& problem, const DeviceFacts& device) {
  if (const char* reason = hopper_refuses(problem, device)) return reason;
  return problem.slots() > max_decode_slots ? "it takes at most 4096 slots (tokens x top_k)" : nullptr;
}

const char* decode_defers(const MoeProblem& problem, const DeviceFacts& /*device*/) {
  if (problem.batch_invariant) return "batch_invariant needs one order of summing for every batch size";
  const int experts = problem.experts->map.global_count;
  if (problem.tokens > decode::tile_shape.width && problem.slots() > max_decode_slots_per_expert * experts) {
    return "with this many slots an expert, prefill is faster";
  }
  return nullptr;
}

void lay_out_decode(const MoeProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  MoeProblem bounded = problem;
  bounded.tokens = std::min(problem.tokens, max_decode_slots / problem.top_k);
  lay_out_slots<uint16_t>(bounded, decode::tile_shape, layout);
}

std::string describe_decode(const MoeProblem& problem, const DeviceFacts& device) {
  std::ostringstream text;
  text << sort_text(problem) << "stream the weights through " << device.multiprocessors
       << " blocks, splitting gate_up's columns " << decode::Split::of(problem.experts->gate_up).splits
       << " ways and down's " << decode::Split::of(problem.experts->down).splits << "; combine";
  return text.str();
}

const char* prefill_refuses(const MoeProblem& problem, const DeviceFacts& device) {
  if (const char* reason = hopper_refuses(problem, device)) return reason;
  const ExpertsData& experts = *problem.experts;
  const int64_t jobs =
      int64_t{max_slot_tiles(problem, prefill::tile_shape(problem))} *
      (ceil_div(experts.gate_up.rows, prefill::tile_rows) + ceil_div(experts.hidden, prefill::tile_rows));
  return jobs > std::numeric_limits<int32_t>::max() / 2 ? "it numbers its tiles in 31 bits" : nullptr;
}

void lay_out_prefill(const MoeProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  lay_out_slots<uint16_t>(problem, prefill::tile_shape(problem), layout);
  if (prefill::reorders_inputs(problem.experts->gate_up.format)) {
    layout.add<uint16_t>(Region::inputs, int64_t{problem.tokens} * problem.experts->hidden);
  }
}

std::string describe_prefill(const MoeProblem& problem, const DeviceFacts& device) {
  std::ostringstream text;
  text << sort_text(problem)
       << (prefill::reorders_inputs(problem.experts->gate_up.format) ? "reorder x's channels; " : "")
       << "both products by wgmma in " << device.multiprocessors << " persistent blocks, in tiles of "
       << prefill::tile_rows << " rows by up to " << prefill::tile_shape(problem).width << " slots; combine";
  return text.str();
}

void lay_out_portable(const MoeProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  lay_out_slots<float>(problem, portable::tile_shape, layout);
}

std::string describe_portable(const MoeProblem& problem, const DeviceFacts& /*device*/) {
  return std::string(sort_text(problem)) + "both products in fp32, decoding one weight at a time; combine";
}

constexpr std::array<MoeKernel, 3> kernels{{
    {"decode", decode_refuses, decode_defers, lay_out_decode, describe_decode, decode::run},
    {"prefill", prefill_refuses, never, lay_out_prefill, describe_prefill, prefill::run},
    {"portable", never, never, lay_out_portable, describe_portable, portable::run_moe},
}};

}  // namespace

std::span<const MoeKernel> moe_kernels() { return kernels; }

}  // namespace turnout::gpu
