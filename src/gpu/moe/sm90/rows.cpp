// Hopper's rows of the MoE table: what each kernel takes, when it is the fastest, and what it needs.
#include <limits>
#include <sstream>

#include "gpu/moe/chunks.h"
#include "gpu/moe/combine/plan.h"
#include "gpu/moe/fp16_range/plan.h"
#include "gpu/moe/sm90/cost.h"
#include "gpu/moe/sm90/decode/plan.h"
#include "gpu/moe/sm90/prefill/plan.h"
#include "gpu/moe/sm90/prefill/trailing_combine.h"
#include "gpu/moe/sm90/serial/plan.h"
#include "gpu/runtime/back_end.h"

namespace turnout::gpu::sm90 {
namespace {

/// Bounds decode's workspace, which every larger batch's must cover.
constexpr int max_decode_slots = 4096;

/// The kernels keep strides between rows in 32 bits, and a tensor map those between halves in 40.
constexpr int64_t max_row_stride = int64_t{1} << 22;

bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

const char* hopper_refuses_weight(const WeightData& weight, DType dtype) {
  if (traits_of(weight.format).code == Code::of_dtype && weight.values.dtype != dtype)
    return "dense weights must have x's dtype";
  if (weight.fp8_dtype() == DType::e4m3fnuz) return "it does not read e4m3fnuz";
  if (weight.column_stride != 1)
    return "each row of a weight must be contiguous, which a transposed view's is not";
  const ByteRows& values = weight.values;
  if (!is_aligned(values.data) || values.row_stride % 16 != 0 || values.expert_stride % 16 != 0)
    return "a weight's rows must be 16-byte aligned";
  const ByteRows& scales = weight.scales;
  if (decoder_facts(weight.format).staged_scale_bytes > 0 &&
      (!is_aligned(scales.data) || scales.expert_stride % 16 != 0 ||
       scales.row_stride * weight.block_columns % 32 != 0)) {
    return "each expert's scales must be 16-byte aligned, and each row's start where a block of 32 could";
  }
  const int64_t scale_stride = std::max(scales.row_stride, weight.zeros.row_stride);
  if (ceil_div(weight.rows, weight.block_rows) * scale_stride > std::numeric_limits<int32_t>::max())
    return "an expert's scales must lie within 2 GiB";
  if (values.row_stride == 0 || values.expert_stride == 0)
    return "a weight must not repeat its rows by a stride of 0";
  if (std::max(values.row_stride, scale_stride) > max_row_stride)
    return "a weight's rows must lie within 4 MiB of each other";
  return nullptr;
}

const char* hopper_refuses_experts(const ExpertsData& experts, DType dtype) {
  if (experts.count == 0 || experts.intermediate == 0) return "this rank holds no weights";
  if (experts.hidden % 32 != 0 || experts.intermediate % 32 != 0)
    return "hidden and intermediate must be multiples of 32";
  if (experts.fp8_inputs() && !decoder_facts(experts.down.format).takes_fp8_inputs)
    return "FP8 inputs need FP8 or MXFP4 weights";
  if (experts.gate_up.format != experts.down.format) return "gate_up and down must share a format";
  const char* reason = hopper_refuses_weight(experts.gate_up, dtype);
  return reason != nullptr ? reason : hopper_refuses_weight(experts.down, dtype);
}

/// What all Hopper kernels need.
const char* hopper_refuses(const MoeProblem& problem, const DeviceFacts& device) {
  if (device.compute_capability != 90) return "it needs a Hopper GPU";
  const char* reason = hopper_refuses_experts(*problem.experts, problem.dtype);
  return reason != nullptr || problem.shared == nullptr
             ? reason
             : hopper_refuses_experts(*problem.shared, problem.dtype);
}

/// Adds the sort's regions, and those that hold the intermediate and each slot's output.
void lay_out_slots(const MoeProblem& problem, TileShape shape, int64_t intermediate_bytes,
                   WorkspaceLayout& layout) {
  lay_out_sort(problem, shape, layout);
  layout.add<uint8_t>(Region::intermediate, intermediate_bytes);
  const int64_t outputs = problem.slots() + (problem.shared != nullptr ? 1 : 0);
  layout.add<uint16_t>(Region::slot_outputs, outputs * problem.experts->hidden);
}

const char* copy_text(const MoeProblem& problem, bool permutes) {
  if (problem.experts->fp8_inputs()) return "quantise x to FP8; ";
  return permutes ? "permute x's channels; " : "";
}

const char* decode_refuses(const MoeProblem& problem, const DeviceFacts& device) {
  if (const char* reason = hopper_refuses(problem, device)) return reason;
  return problem.slots() > max_decode_slots ? "it takes at most 4096 slots (tokens x top_k)" : nullptr;
}

const char* decode_defers(const MoeProblem& problem, const DeviceFacts& device) {
  if (problem.batch_invariant) return "batch_invariant needs one order of summation for every batch size";
  const Microseconds time = predict(problem, device);
  return time.prefill < time.decode ? "with this many slots per expert, prefill is faster" : nullptr;
}

MoeProblem within_decode_slots(MoeProblem problem) {
  problem.tokens = std::min(problem.tokens, max_decode_slots / problem.top_k);
  return problem;
}

void lay_out_decode(const MoeProblem& problem, const DeviceFacts& device, WorkspaceLayout& layout) {
  const MoeProblem bounded = within_decode_slots(problem);
  lay_out_slots(bounded, decode::tile_shape, decode::intermediate_bytes(bounded, device), layout);
  if (problem.experts->fp8_inputs()) lay_out_inputs(bounded, *decode::input_form(*problem.experts), layout);
}

std::string describe_decode(const MoeProblem& problem, const DeviceFacts& device) {
  std::ostringstream text;
  text << sort_text << copy_text(problem, false) << "both GEMMs by mma in "
       << decode::block_count(problem, device) << " persistent blocks, with K split among "
       << decode::SplitK::of(problem.experts->gate_up).splits << " warps for gate_up and "
       << decode::SplitK::of(problem.experts->down).splits << " for down" << combine_text(problem);
  return text.str();
}

const char* serial_refuses(const MoeProblem& problem, const DeviceFacts& device) {
  if (const char* reason = decode_refuses(problem, device)) return reason;
  const ExpertsData& experts = *problem.experts;
  if (!problem.batch_invariant) return "it is only for batch_invariant";
  if (experts.fp8_inputs() || !serial::takes(experts.down.format, problem.dtype))
    return "it takes only 16-bit inputs, with dense or NVFP4 weights, or in bfloat16 with MXFP4";
  return serial::can_copy_scales(experts.gate_up) && serial::can_copy_scales(experts.down)
             ? nullptr
             : "a weight's scales must be contiguous, with an even number of at most 256 in each row";
}

/// Near one slot for each expert, the two are within 4% of each other on an H100 and an H200.
const char* serial_defers(const MoeProblem& problem, const DeviceFacts& /*device*/) {
  return problem.slots() > problem.experts->map.global_count
             ? "with this many slots per expert, prefill is faster"
             : nullptr;
}

void lay_out_serial(const MoeProblem& whole, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  const MoeProblem problem = within_decode_slots(whole);
  const InputForm form = prefill::input_form(*problem.experts);
  const int64_t slots = problem.slots();
  lay_out_slots(problem, serial::tile_shape, slots * form.row_bytes(problem.experts->intermediate), layout);
  if (prefill::copies_inputs(problem)) lay_out_inputs(problem, form, layout);
}

std::string describe_serial(const MoeProblem& problem, const DeviceFacts& device) {
  std::ostringstream text;
  text << sort_text << copy_text(problem, prefill::copies_inputs(problem))
       << "each GEMM by mma in the prefill kernel's order, in tiles of "
       << serial::Grid::of(problem, device, false).warps * serial::tile_rows << " rows for gate_up and "
       << serial::Grid::of(problem, device, true).warps * serial::tile_rows << " for down"
       << combine_text(problem);
  return text.str();
}

void lay_out_prefill(const MoeProblem& whole, const DeviceFacts& device, WorkspaceLayout& layout) {
  const MoeProblem problem = first_chunk(whole);
  const ExpertsData& experts = *problem.experts;
  const int64_t slots = problem.slots();
  const InputForm form = prefill::input_form(experts);
  lay_out_slots(problem, prefill::tile_shape(problem), slots * form.row_bytes(experts.intermediate), layout);
  prefill::TrailingCombineRegion::lay_out(problem, device, layout);
  if (prefill::copies_inputs(problem)) lay_out_inputs(problem, form, layout);
  if (experts.fp8_inputs())
    layout.add<float>(Region::intermediate_scales, slots * ceil_div(experts.intermediate, fp8_input_group));
}

std::string describe_prefill(const MoeProblem& problem, const DeviceFacts& device) {
  std::ostringstream text;
  text << sort_text << copy_text(problem, prefill::copies_inputs(problem)) << "both GEMMs by wgmma in "
       << device.multiprocessors << " persistent blocks, in "
       << (prefill::is_slot_major(problem) ? "slot-major tiles of " : "tiles of ") << prefill::tile_rows
       << " rows by up to " << prefill::tile_shape(problem).width << " slots" << combine_text(problem);
  const int chunk_tokens = first_chunk(problem).tokens;
  if (prefill::combine_trails(first_chunk(problem))) text << "; the combine starts while down runs";
  if (chunk_tokens < problem.tokens) text << "; in chunks of " << chunk_tokens << " tokens";
  return text.str();
}

}  // namespace

void add_moe_rows(KernelTables& tables) {
  tables.moe.push_back({"decode", decode_refuses, decode_defers, lay_out_with_range_check<lay_out_decode>,
                        describe_decode, TURNOUT_RUN(run_with_range_check<decode::run>), nullptr,
                        decode::fuses_router});
  tables.moe.push_back({"serial", serial_refuses, serial_defers, lay_out_with_range_check<lay_out_serial>,
                        describe_serial, TURNOUT_RUN(run_with_range_check<serial::run>)});
  tables.moe.push_back({"prefill", hopper_refuses, never, lay_out_with_range_check<lay_out_prefill>,
                        describe_prefill, TURNOUT_RUN(run_with_range_check<run_in_chunks<prefill::run>>)});
}

}  // namespace turnout::gpu::sm90
