// Runs a small MoE layer on the CPU, with no Python, and checks it against plain loops.
#include <turnout/turnout.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

namespace {

using turnout::DType;
using turnout::TensorView;

constexpr int tokens = 5;
constexpr int expert_count = 8;
constexpr int top_k = 2;
constexpr int hidden = 128;
constexpr int intermediate = 64;

float value_of(std::uint16_t bf16) { return std::bit_cast<float>(std::uint32_t{bf16} << 16); }

std::vector<std::uint16_t> random_bf16(int count, float deviation, std::mt19937& engine) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<std::uint16_t> codes(count);
  for (std::uint16_t& code : codes) code = std::bit_cast<std::uint32_t>(normal(engine)) >> 16;
  return codes;
}

double dot(const std::uint16_t* row, const std::vector<double>& input) {
  double sum = 0;
  for (const double value : input) sum += value_of(*row++) * value;
  return sum;
}

/// Adds one expert's output for one token, times `gate`, to `out`.
void add_expert(const std::uint16_t* gate_up, const std::uint16_t* down, const std::uint16_t* x, double gate,
                double* out) {
  std::vector<double> input(hidden);
  std::transform(x, x + hidden, input.begin(), value_of);
  std::vector<double> activated(intermediate);
  for (int i = 0; i < intermediate; ++i) {
    const double g = dot(gate_up + i * hidden, input);
    activated[i] = g / (1 + std::exp(-g)) * dot(gate_up + (intermediate + i) * hidden, input);
  }
  for (int i = 0; i < hidden; ++i) out[i] += gate * dot(down + i * intermediate, activated);
}

/// Returns the layer's relative error.
double run_layer() {
  std::mt19937 engine(1);
  const auto gate_up = random_bf16(expert_count * 2 * intermediate * hidden, 0.1F, engine);
  const auto down = random_bf16(expert_count * hidden * intermediate, 0.1F, engine);
  const auto x = random_bf16(tokens * hidden, 1, engine);
  const auto logits = random_bf16(tokens * expert_count, 1, engine);
  const auto bf16 = [](const std::vector<std::uint16_t>& codes, std::initializer_list<std::int64_t> shape) {
    return TensorView::contiguous(codes.data(), DType::bf16, shape);
  };

  // Weights borrow their memory. For a GPU, give each view its Device, and each call a stream.
  const turnout::Experts experts(
      turnout::Weight::dense(bf16(gate_up, {expert_count, 2 * intermediate, hidden})),
      turnout::Weight::dense(bf16(down, {expert_count, hidden, intermediate})));
  const turnout::Plan plan = turnout::explain(experts, tokens, top_k);
  std::cout << plan.description << '\n';

  std::vector<std::uint8_t> workspace(plan.workspace_bytes);
  std::vector<std::int32_t> ids(tokens * top_k);
  std::vector<float> gates(tokens * top_k);
  std::vector<std::uint16_t> out(tokens * hidden);
  const auto ids_view = TensorView::contiguous(ids.data(), DType::int32, {tokens, top_k});
  const auto gates_view = TensorView::contiguous(gates.data(), DType::fp32, {tokens, top_k});
  turnout::route(bf16(logits, {tokens, expert_count}), top_k, ids_view, gates_view);
  turnout::moe(bf16(x, {tokens, hidden}), experts, ids_view, gates_view, bf16(out, {tokens, hidden}),
               TensorView::contiguous(workspace.data(), DType::uint8, {std::ssize(workspace)}));

  std::vector<double> expected(tokens * hidden);
  for (int slot = 0; slot < tokens * top_k; ++slot) {
    const int first = slot / top_k * hidden;
    add_expert(&gate_up[ids[slot] * 2 * intermediate * hidden], &down[ids[slot] * hidden * intermediate],
               &x[first], gates[slot], &expected[first]);
  }
  double error = 0;
  double norm = 0;
  for (int i = 0; i < tokens * hidden; ++i) {
    error = std::hypot(error, value_of(out[i]) - expected[i]);
    norm = std::hypot(norm, expected[i]);
  }
  return error / norm;
}

}  // namespace

int main() {
  try {
    const double error = run_layer();
    std::cout << "relative error: " << error << '\n';
    return error < 6e-3 ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
