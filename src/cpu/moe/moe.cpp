// The MoE layer. For each chunk of tokens it sorts the slots by expert, converts x to fp32, runs the gate_up
// GEMM with the activation, runs the down GEMM, and combines each token's slots in their own order.
// One thread computes the whole of each accumulator, so no bit depends on how the work is divided.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "cpu/kernel_rows.h"
#include "cpu/moe/chunk.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

constexpr int combine_channels = 1024;

/// What a thread needs for one task.
struct TaskScratch {
  alignas(64) std::array<float, max_task_acc> acc;
  alignas(64) std::array<float, max_transposed_task_rows> gate;
  alignas(64) std::array<float, max_transposed_task_rows> up;
  std::array<float, max_transposed_task_rows> gate_bias;
  std::array<float, max_transposed_task_rows> bias;
  std::array<const float*, max_tile_tokens> inputs;
};

/// One chunk of tokens. All threads share one Chunk.
class Chunk {
 public:
  Chunk(const MoeCall& call, const InstructionSet& instructions, const ChunkShape& shape, int first_token)
      : call_(call),
        experts_(*call.problem.experts),
        instructions_(instructions),
        shape_(shape),
        buffers_{call},
        gate_up_(instructions, experts_.gate_up, experts_.input_precision),
        down_(instructions, experts_.down, experts_.input_precision),
        top_k_(call.problem.top_k),
        first_token_(first_token),
        tokens_(std::min(shape.tokens, call.problem.tokens - first_token)) {
    sort_slots();
  }

  /// The steps before and after the GEMMs wake no thread for a few tokens.
  void run() const {
    const int hidden = experts_.hidden;
    parallel_rows(tokens_, shape_.inputs_per_token * hidden + 1, [&](int token) { convert_input(token); });
    const int64_t work =
        int64_t{tokens_} * top_k_ * hidden * (experts_.gate_up.rows + experts_.intermediate + 1);
    run_team(work >= min_threaded_work, [&](TeamThread& thread) { run_gemms(thread); });
    const int parts = ceil_div(hidden, combine_channels);
    parallel_rows(tokens_ * parts, top_k_ * combine_channels, [&](int index) {
      const int first = index % parts * combine_channels;
      combine(index / parts, first, std::min(combine_channels, hidden - first));
    });
  }

 private:
  void run_gemms(TeamThread& thread) const {
    TaskScratch scratch;
    parallel_gemm(
        thread, experts_.gate_up, experts_.intermediate,
        [&](const SlotTile& tile, int first, int count) { gate_up_task(tile, first, count, scratch); });
    if (down_.quantizes()) {
      thread.parallel_for(sorted_slots_, [&](int index) {
        const int slot = buffers_.order[index];
        down_.quantize(intermediate(slot), experts_.down_input_scale, expert_of(slot));
      });
    }
    parallel_gemm(thread, experts_.down, experts_.hidden, [&](const SlotTile& tile, int first, int count) {
      down_task(tile, first, count, scratch);
    });
  }

  [[nodiscard]] int expert_of(int slot) const {
    return experts_.map.local(call_.choices.id(first_token_ + slot / top_k_, slot % top_k_));
  }
  [[nodiscard]] float gate_of(int slot) const {
    return call_.choices.gate(first_token_ + slot / top_k_, slot % top_k_);
  }
  [[nodiscard]] float* input(int slot) const {
    return buffers_.inputs + (shape_.inputs_per_token == 1 ? slot / top_k_ : slot) * shape_.hidden_stride;
  }
  [[nodiscard]] float* intermediate(int slot) const {
    return buffers_.intermediate + slot * shape_.intermediate_stride;
  }
  [[nodiscard]] float* slot_output(int slot) const {
    return buffers_.slot_outputs + slot * shape_.hidden_stride;
  }

  /// A counting sort. An expert with many slots is split into equal parts, which a task splits into slot
  /// tiles.
  void sort_slots() {
    std::array<int32_t, max_experts> next;
    std::fill_n(next.begin(), experts_.count, 0);
    for (int slot = 0; slot < tokens_ * top_k_; ++slot) {
      if (const int expert = expert_of(slot); expert >= 0) ++next[expert];
    }
    for (int expert = 0; expert < experts_.count; ++expert) {
      int left = std::exchange(next[expert], sorted_slots_);
      for (int parts = ceil_div(left, max_task_slots); parts > 0; --parts) {
        const int count = left / parts;
        buffers_.tiles[tiles_++] = {expert, sorted_slots_, count};
        largest_tile_ = std::max(largest_tile_, ceil_div(count, ceil_div(count, max_tile_tokens)));
        sorted_slots_ += count;
        left -= count;
      }
    }
    for (int slot = 0; slot < tokens_ * top_k_; ++slot) {
      if (const int expert = expert_of(slot); expert >= 0) buffers_.order[next[expert]++] = slot;
    }
  }

  void convert_input(int token) const {
    if (tiles_ == 0) return;
    const uint16_t* codes = call_.x.row(first_token_ + token);
    for (int slot = token * top_k_; slot < token * top_k_ + shape_.inputs_per_token; ++slot) {
      const int expert = experts_.gate_up_input_scale.row_stride != 0 ? expert_of(slot) : 0;
      if (expert < 0) continue;
      gate_up_.convert(codes, call_.problem.dtype, input(slot));
      if (gate_up_.quantizes()) gate_up_.quantize(input(slot), experts_.gate_up_input_scale, expert);
    }
  }

  template <class Task>
  void parallel_gemm(TeamThread& thread, const WeightData& weight, int outputs, Task task) const {
    if (tiles_ == 0 || outputs == 0) return;
    const int width = task_width(weight, outputs, tiles_, largest_tile_, thread.threads());
    const int parts = ceil_div(outputs, width);
    thread.parallel_for(tiles_ * parts, [&](int index) {
      const int first = index % parts * width;
      SlotTile rest = buffers_.tiles[index / parts];
      for (int left = ceil_div(rest.count, max_tile_tokens); left > 0; --left) {
        const int count = rest.count / left;
        task({rest.expert, rest.first, count}, first, std::min(width, outputs - first));
        rest = {rest.expert, rest.first + count, rest.count - count};
      }
    });
  }

  void gate_up_task(const SlotTile& tile, int first, int count, TaskScratch& scratch) const {
    const int32_t* slots = buffers_.order + tile.first;
    for (int i = 0; i < tile.count; ++i) scratch.inputs[i] = input(slots[i]);
    const auto inputs = std::span(scratch.inputs).first(tile.count);

    // Channel c has its gate at acc[c * step], and its up projection `up_offset` after that.
    const int padded = round_up(count, acc_row_multiple);
    const int64_t stride = experts_.gated() ? 2 * padded : padded;
    const int step = experts_.gate_layout == GateLayout::interleaved ? 2 : 1;
    int up_offset = step - 1;
    float* acc = scratch.acc.data();
    gate_up_.run(tile.expert, experts_.gate_row(first), count * step, inputs, acc, stride);
    if (experts_.gate_layout == GateLayout::separated) {
      up_offset = padded;
      gate_up_.run(tile.expert, experts_.up_row(first), count, inputs, acc + padded, stride);
    }

    for (int c = 0; c < count; ++c) {
      scratch.gate_bias[c] = experts_.gate_up_bias.at_or(tile.expert, experts_.gate_row(first + c), 0.0F);
      scratch.bias[c] = experts_.gate_up_bias.at_or(tile.expert, experts_.up_row(first + c), 0.0F);
    }
    std::fill(scratch.gate.begin() + count, scratch.gate.begin() + padded, 0.0F);
    std::fill(scratch.up.begin() + count, scratch.up.begin() + padded, 0.0F);
    for (int i = 0; i < tile.count; ++i, acc += stride) {
      const float scale = call_.problem.gate_input ? gate_of(slots[i]) : 1.0F;
      for (int64_t c = 0; c < count; ++c) {
        scratch.gate[c] = scale * acc[c * step] + scratch.gate_bias[c];
        scratch.up[c] = scale * acc[c * step + up_offset] + scratch.bias[c];
      }
      instructions_.activate(experts_.activation, experts_.gated() ? scratch.gate.data() : nullptr,
                             scratch.up.data(), count);
      down_.store(intermediate(slots[i]), first, count, [&](int c) { return scratch.up[c]; });
    }
  }

  void down_task(const SlotTile& tile, int first, int count, TaskScratch& scratch) const {
    const int32_t* slots = buffers_.order + tile.first;
    for (int i = 0; i < tile.count; ++i) scratch.inputs[i] = intermediate(slots[i]);
    const auto inputs = std::span(scratch.inputs).first(tile.count);
    const int64_t stride = round_up(count, acc_row_multiple);
    down_.run(tile.expert, first, count, inputs, scratch.acc.data(), stride);

    for (int row = 0; row < count; ++row) {
      scratch.bias[row] = experts_.down_bias.at_or(tile.expert, first + row, 0.0F);
    }
    for (int i = 0; i < tile.count; ++i) {
      const float* acc = scratch.acc.data() + i * stride;
      float* out = slot_output(slots[i]) + first;
      for (int row = 0; row < count; ++row) out[row] = acc[row] + scratch.bias[row];
    }
  }

  void combine(int token, int first, int count) const {
    alignas(cache_line) std::array<float, combine_channels> acc{};
    for (int slot = token * top_k_; slot < (token + 1) * top_k_; ++slot) {
      if (expert_of(slot) < 0) continue;
      const float gate = call_.problem.gate_input ? 1.0F : gate_of(slot);
      const float* values = slot_output(slot) + first;
      for (int i = 0; i < count; ++i) acc[i] += gate * values[i];
    }
    auto* out = reinterpret_cast<uint8_t*>(call_.out.row(first_token_ + token) + first);
    instructions_.tile_ops.from_float(acc.data(), {call_.problem.dtype, count}, out);
  }

  const MoeCall& call_;
  const ExpertsData& experts_;
  const InstructionSet& instructions_;
  ChunkShape shape_;
  ChunkBuffers buffers_;
  WeightGemm gate_up_;
  WeightGemm down_;
  int top_k_;
  int first_token_;
  int tokens_;
  int tiles_ = 0;
  int largest_tile_ = 1;
  int sorted_slots_ = 0;
};

const char* why_not_bf16(const MoeProblem& problem) {
  const ExpertsData& experts = *problem.experts;
  if (const char* reason = why_not_bf16_gemm(experts.gate_up, problem.dtype)) return reason;
  return experts.quantizes_inputs() ? "it takes no 8-bit inputs"
                                    : why_not_bf16_gemm(experts.down, problem.dtype);
}

template <bool InBf16>
std::string describe(const MoeProblem& problem, const DeviceFacts& /*device*/) {
  const ExpertsData& experts = *problem.experts;
  return "in chunks of at most " + std::to_string(ChunkShape(problem).tokens) +
         " tokens: sort slots by expert; gate_up GEMM (" +
         describe_gemm(experts.gate_up, experts.input_precision, InBf16) + ") and activation; down GEMM (" +
         describe_gemm(experts.down, experts.input_precision, InBf16) + "); combine";
}

void run(const MoeCall& call, const InstructionSet& instructions) {
  if (call.router != nullptr) cpu::route(call.route_call());
  const ChunkShape shape(call.problem);
  for (int first_token = 0; first_token < call.problem.tokens; first_token += shape.tokens) {
    Chunk(call, instructions, shape, first_token).run();
  }
}

}  // namespace

std::span<const MoeKernel> moe_kernels() {
  return gemm_kernel_rows<MoeKernel, lay_out, describe<false>, run, why_not_bf16, describe<true>>;
}

}  // namespace turnout::cpu
