// The steps of a call, and how threads share them. Each pass sorts its slots by expert and widens x to fp32;
// multiplies by gate_up and activates; multiplies by down; and adds each token's slots in their own order.
// One thread computes the whole of each sum, so no bit depends on how the work is cut.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "cpu/cpu.h"
#include "cpu/moe/passes.h"
#include "cpu/operations.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

/// A task is one group times some rows of a weight. Its sums lie on its thread's stack.
constexpr int max_task_sums = 256 * max_group_slots;
constexpr int max_task_rows = 256;
/// A transposed weight is read in runs as long as a task's rows.
constexpr int max_transposed_task_rows = 2048;
constexpr int tasks_per_thread = 4;
constexpr int combined_channels = 1024;

/// The form in which a weight's kernel wants its input: the order of the channels, and their rounding.
class InputForm {
 public:
  InputForm(const InstructionSet& instructions, const WeightData& weight, InputPrecision precision)
      : instructions_(instructions),
        weight_(weight),
        precision_(precision),
        integers_(precision == InputPrecision::int8 && has_integer_codes(weight.format)
                      ? instructions.integers
                      : nullptr) {
    for (int column = 0; column < block_columns; ++column) {
      positions_[column] =
          integers_ != nullptr ? integers_->position(column) : instructions.position(weight.format, column);
    }
  }

  /// Stores channels `first` (the start of a block) to `first + count`, and zeros to the end of that block.
  template <class Value>
  void store(float* input, int first, int count, Value value) const {
    for (int start = 0; start < count; start += block_columns) {
      float* block = input + first + start;
      const int width = std::min(block_columns, count - start);
      if (width < block_columns) std::fill_n(block, block_columns, 0.0F);
      for (int i = 0; i < width; ++i) block[positions_[i]] = value(start + i);
    }
  }

  /// Rounds a stored input to 8 bits. Groups are whole blocks, so their order does not matter.
  void round(float* input, const Array2d& static_scale, int expert) const {
    if (integers_ != nullptr) return integers_->pack(weight_.format, input, weight_.columns);
    const TileSteps& steps = instructions_.tiles;
    const int padded = round_up(weight_.columns, block_columns);
    for (int first = 0; first < padded; first += fp8_input_group) {
      float* values = input + first;
      const int count = std::min(fp8_input_group, padded - first);
      const float largest = steps.largest_magnitude(values, count);
      const bool fp8 = precision_ == InputPrecision::fp8;
      const float scale = fp8 ? fp8_input_scale(static_scale, expert, largest) : int8_input_scale(largest);
      if (fp8) {
        std::array<uint8_t, fp8_input_group> codes;
        const uint8_t* row = codes.data();
        steps.narrow(values, {DType::e4m3, count, scale}, codes.data());
        steps.widen({&row, 1}, {DType::e4m3, count}, values);
      } else {
        constexpr float rounder = 0x1.8p23F;  // whose last place is 1
        for (int i = 0; i < count; ++i) values[i] = values[i] / scale + rounder - rounder;
      }
      for (int i = 0; i < count; ++i) values[i] *= scale;
    }
  }

  void multiply(const Group& group, int first_row, int rows, const float* const* inputs, float* sums,
                int64_t stride) const {
    const Product product{&weight_, group.expert, first_row, rows, inputs, group.count, sums, stride};
    integers_ != nullptr ? integers_->multiply(product) : instructions_.multiply(product);
  }

 private:
  const InstructionSet& instructions_;
  const WeightData& weight_;
  InputPrecision precision_;
  const IntegerProducts* integers_;
  std::array<int, block_columns> positions_{};
};

/// What a thread needs for one task.
struct TaskScratch {
  alignas(64) std::array<float, max_task_sums> sums;
  alignas(64) std::array<float, max_transposed_task_rows> gate;
  alignas(64) std::array<float, max_transposed_task_rows> up;
  std::array<float, max_transposed_task_rows> gate_bias;
  std::array<float, max_transposed_task_rows> bias;
  std::array<const float*, max_group_slots> inputs;
};

/// The tokens of one pass. All threads share one Pass, and call `run` together.
class Pass {
 public:
  Pass(const MoeCall& call, const InstructionSet& instructions, const PassShape& shape, int first_token)
      : call_(call),
        experts_(*call.problem.experts),
        instructions_(instructions),
        shape_(shape),
        buffers_(call),
        input_form_(instructions, experts_.gate_up, experts_.input_precision),
        intermediate_form_(instructions, experts_.down, experts_.input_precision),
        top_k_(call.problem.top_k),
        first_token_(first_token),
        tokens_(std::min(shape.tokens, call.problem.tokens - first_token)) {
    sort_slots();
  }

  [[nodiscard]] bool is_worth_threads() const {
    return int64_t{tokens_} * top_k_ * experts_.hidden *
               (experts_.gate_up.rows + experts_.intermediate + 1) >=
           min_threaded_work;
  }

  void run(Member& member) const {
    TaskScratch scratch;
    member.share(tokens_, [&](int token) { widen_input(token); });
    share_product(
        member, experts_.gate_up, experts_.intermediate,
        [&](const Group& group, int first, int count) { gate_up_task(group, first, count, scratch); });
    if (experts_.quantizes_inputs()) {
      member.share(sorted_slots_, [&](int place) {
        const int slot = buffers_.order[place];
        intermediate_form_.round(intermediate(slot), experts_.down_input_scale, expert_of(slot));
      });
    }
    share_product(member, experts_.down, experts_.hidden,
                  [&](const Group& group, int first, int count) { down_task(group, first, count, scratch); });
    const int pieces = ceil_div(experts_.hidden, combined_channels);
    member.share(tokens_ * pieces, [&](int task) {
      const int first = task % pieces * combined_channels;
      combine(task / pieces, first, std::min(combined_channels, experts_.hidden - first),
              scratch.sums.data());
    });
  }

 private:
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

  /// A counting sort. An expert with many slots is cut into equal groups.
  void sort_slots() {
    std::array<int32_t, max_experts> next;
    std::fill_n(next.begin(), experts_.count, 0);
    for (int slot = 0; slot < tokens_ * top_k_; ++slot) {
      if (const int expert = expert_of(slot); expert >= 0) ++next[expert];
    }
    for (int expert = 0; expert < experts_.count; ++expert) {
      int left = std::exchange(next[expert], sorted_slots_);
      for (int parts = ceil_div(left, max_group_slots); parts > 0; --parts) {
        const int count = left / parts;
        buffers_.groups[groups_++] = {expert, sorted_slots_, count};
        largest_group_ = std::max(largest_group_, count);
        sorted_slots_ += count;
        left -= count;
      }
    }
    for (int slot = 0; slot < tokens_ * top_k_; ++slot) {
      if (const int expert = expert_of(slot); expert >= 0) buffers_.order[next[expert]++] = slot;
    }
  }

  void widen_input(int token) const {
    if (groups_ == 0) return;
    const uint16_t* codes = call_.x.row(first_token_ + token);
    for (int slot = token * top_k_; slot < token * top_k_ + shape_.inputs_per_token; ++slot) {
      const int expert = experts_.gate_up_input_scale.row_stride != 0 ? expert_of(slot) : 0;
      if (expert < 0) continue;
      if (call_.problem.dtype == DType::bf16) {
        input_form_.store(input(slot), 0, experts_.hidden, [&](int i) { return bf16_value(codes[i]); });
      } else {
        input_form_.store(input(slot), 0, experts_.hidden, [&](int i) { return fp16_value(codes[i]); });
      }
      if (experts_.quantizes_inputs()) input_form_.round(input(slot), experts_.gate_up_input_scale, expert);
    }
  }

  /// Cuts a product's `outputs` into tasks: as wide as their sums have room for, but narrow enough to give
  /// every thread several.
  template <class Task>
  void share_product(Member& member, const WeightData& weight, int outputs, Task task) const {
    if (groups_ == 0 || outputs == 0) return;
    const int rows = std::min(is_transposed(weight) ? max_transposed_task_rows : max_task_rows,
                              max_task_sums / largest_group_);
    const int widest = rows / (weight.rows / outputs) / sum_row_multiple * sum_row_multiple;
    const int wanted =
        std::max(ceil_div(outputs, widest), ceil_div(tasks_per_thread * member.threads(), groups_));
    const int width =
        round_up(ceil_div(outputs, wanted), is_transposed(weight) ? sum_row_multiple : block_columns);
    const int pieces = ceil_div(outputs, width);
    member.share(groups_ * pieces, [&](int index) {
      const int first = index % pieces * width;
      task(buffers_.groups[index / pieces], first, std::min(width, outputs - first));
    });
  }

  void gate_up_task(const Group& group, int first, int count, TaskScratch& scratch) const {
    const int32_t* slots = buffers_.order + group.first;
    for (int i = 0; i < group.count; ++i) scratch.inputs[i] = input(slots[i]);

    // Channel c has its gate at sums[c * step], and its up projection `up_offset` after that.
    const int padded = round_up(count, sum_row_multiple);
    const int64_t stride = experts_.gated() ? 2 * padded : padded;
    const int step = experts_.gate_layout == GateLayout::interleaved ? 2 : 1;
    int up_offset = step - 1;
    float* sums = scratch.sums.data();
    input_form_.multiply(group, experts_.gate_row(first), count * step, scratch.inputs.data(), sums, stride);
    if (experts_.gate_layout == GateLayout::separated) {
      up_offset = padded;
      input_form_.multiply(group, experts_.up_row(first), count, scratch.inputs.data(), sums + padded,
                           stride);
    }

    for (int c = 0; c < count; ++c) {
      scratch.gate_bias[c] = experts_.gate_up_bias.at_or(group.expert, experts_.gate_row(first + c), 0.0F);
      scratch.bias[c] = experts_.gate_up_bias.at_or(group.expert, experts_.up_row(first + c), 0.0F);
    }
    std::fill(scratch.gate.begin() + count, scratch.gate.begin() + padded, 0.0F);
    std::fill(scratch.up.begin() + count, scratch.up.begin() + padded, 0.0F);
    for (int i = 0; i < group.count; ++i, sums += stride) {
      const float scale = call_.problem.gate_input ? gate_of(slots[i]) : 1.0F;
      for (int64_t c = 0; c < count; ++c) {
        scratch.gate[c] = scale * sums[c * step] + scratch.gate_bias[c];
        scratch.up[c] = scale * sums[c * step + up_offset] + scratch.bias[c];
      }
      instructions_.activate(experts_.activation, experts_.gated() ? scratch.gate.data() : nullptr,
                             scratch.up.data(), count);
      intermediate_form_.store(intermediate(slots[i]), first, count, [&](int c) { return scratch.up[c]; });
    }
  }

  void down_task(const Group& group, int first, int count, TaskScratch& scratch) const {
    const int32_t* slots = buffers_.order + group.first;
    for (int i = 0; i < group.count; ++i) scratch.inputs[i] = intermediate(slots[i]);
    const int64_t stride = round_up(count, sum_row_multiple);
    intermediate_form_.multiply(group, first, count, scratch.inputs.data(), scratch.sums.data(), stride);

    for (int row = 0; row < count; ++row) {
      scratch.bias[row] = experts_.down_bias.at_or(group.expert, first + row, 0.0F);
    }
    for (int i = 0; i < group.count; ++i) {
      const float* sums = scratch.sums.data() + i * stride;
      float* out = slot_output(slots[i]) + first;
      for (int row = 0; row < count; ++row) out[row] = sums[row] + scratch.bias[row];
    }
  }

  void combine(int token, int first, int count, float* sums) const {
    std::fill_n(sums, count, 0.0F);
    for (int slot = token * top_k_; slot < (token + 1) * top_k_; ++slot) {
      if (expert_of(slot) < 0) continue;
      const float gate = call_.problem.gate_input ? 1.0F : gate_of(slot);
      const float* values = slot_output(slot) + first;
      for (int i = 0; i < count; ++i) sums[i] += gate * values[i];
    }
    uint16_t* out = call_.out.row(first_token_ + token) + first;
    if (call_.problem.dtype == DType::bf16) {
      for (int i = 0; i < count; ++i) out[i] = bf16_code(sums[i]);
    } else {
      for (int i = 0; i < count; ++i) out[i] = fp16_code(sums[i]);
    }
  }

  const MoeCall& call_;
  const ExpertsData& experts_;
  const InstructionSet& instructions_;
  PassShape shape_;
  PassBuffers buffers_;
  InputForm input_form_;
  InputForm intermediate_form_;
  int top_k_;
  int first_token_;
  int tokens_;
  int groups_ = 0;
  int largest_group_ = 1;
  int sorted_slots_ = 0;
};

const char* describe_products(InputPrecision precision) {
  if (precision == InputPrecision::native) return "Products are fp32";
  if (precision == InputPrecision::fp8) return "Products are fp32, on inputs rounded to FP8";
  return "Inputs are rounded to int8. Products are integer for MXFP4 and int4 on AVX2 or AVX-512, else fp32";
}

std::string describe_reading(const WeightData& weight) {
  if (is_transposed(weight)) return "vectors along its rows, since it is transposed";
  if (weight.column_stride != 1) return "one value at a time, since it has no contiguous axis";
  return "vectors along its columns";
}

}  // namespace

std::string describe(const MoeProblem& problem) {
  return "in passes of at most " + std::to_string(PassShape(problem).tokens) +
         " tokens: sort slots by expert; gate_up (" + describe_reading(problem.experts->gate_up) +
         ") and activation; down (" + describe_reading(problem.experts->down) + "); combine. " +
         describe_products(problem.experts->input_precision);
}

void run(const MoeCall& call, const InstructionSet& instructions) {
  if (call.router != nullptr) cpu::route(call.route_call());
  const PassShape shape(call.problem);
  for (int first_token = 0; first_token < call.problem.tokens; first_token += shape.tokens) {
    const Pass pass(call, instructions, shape, first_token);
    run_team(pass.is_worth_threads(), [&](Member& member) { pass.run(member); });
  }
}

}  // namespace turnout::cpu
