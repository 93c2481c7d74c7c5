// Seeded random layers and batches, and ways to run and to check them.
#pragma once

#include <gtest/gtest.h>
#include <omp.h>

#include <array>
#include <random>
#include <string>
#include <vector>

#include "buffer.h"
#include "cpu/simd/instruction_set.h"
#include "turnout/turnout.h"

namespace turnout::test {

/// A format, with each layout of its values and scales that takes a path of its own.
enum class Storage : uint8_t {
  bf16,
  fp16,
  fp32,
  bf16_transposed,
  fp16_transposed,
  fp32_transposed,
  bf16_scattered,
  mxfp4,
  nvfp4,
  fp8_blocks,
  fp8_e8m0_blocks,
  fp8_rows,
  fp8_tensor,
  int4_groups_of_32,
  int4_two_groups,
  int4_zeros_groups_of_32,
  int4_zeros_two_groups,
};

std::vector<Storage> all_storages();
const char* name_of(Storage storage);
/// What hidden and intermediate sizes must be multiples of.
int size_multiple(Storage storage);

inline constexpr std::array activations{Activation::silu,       Activation::gelu,  Activation::gelu_tanh,
                                        Activation::swiglu_oai, Activation::relu2, Activation::swiglu_step,
                                        Activation::situ};
inline constexpr std::array gate_layouts{GateLayout::separated, GateLayout::interleaved, GateLayout::none};
inline constexpr std::array token_dtypes{DType::bf16, DType::fp16};

struct LayerSpec {
  Storage gate_up = Storage::bf16;
  Storage down = gate_up;
  int experts = 4;
  int hidden = 64;
  int intermediate = 64;
  bool biases = true;
  /// Unused, poisoned elements after each row of values and of scales, as in a view of a wider tensor.
  int row_gap = 0;
  ExpertsOptions options{};
};

struct Batch {
  Buffer x;
  Buffer ids;
  Buffer gates;

  [[nodiscard]] Batch rows(int64_t first, int64_t count) const {
    return {x.rows(first, count), ids.rows(first, count), gates.rows(first, count)};
  }
};

/// Owns what it makes. Weights are scaled so that GEMM outputs have a standard deviation near 1.
class Random {
 public:
  /// Uniform values from `low` to `high`.
  Buffer fill(Buffer buffer, double low, double high);
  Experts experts(const LayerSpec& spec);
  /// Ids are uniform, so a token may choose an expert twice.
  Batch batch(const Experts& experts, int tokens, int top_k, DType dtype = DType::bf16);
  /// Top-1, with `counts[e]` tokens for expert e, in shuffled order.
  Batch batch_with_counts(const Experts& experts, const std::vector<int>& counts, DType dtype = DType::bf16);
  /// `spec` gives the number of matrices and the gap after each row.
  Weight weight(Storage storage, const LayerSpec& spec, int64_t rows, int64_t columns, bool has_halves);

 private:
  std::mt19937 engine_{1};
  std::vector<Buffer> kept_;
};

/// Exactly the planned size, and no better aligned than the API demands.
Buffer workspace_for(const Experts& experts, const Batch& batch, const MoeOptions& options);

Buffer run_moe(const Experts& experts, const Batch& batch, const MoeOptions& options);
Buffer run_reference(const Experts& experts, const Batch& batch, bool gate_input = false);

/// Each row's L2 error is at most `tolerance` times its norm or the RMS of the rows' norms, which is not 0.
testing::AssertionResult rows_agree(const Buffer& out, const Buffer& expected, double tolerance);

/// The CPU kernels round only their output, so they are held to half a unit in its last place.
double cpu_tolerance(DType dtype);

/// Runs each test on each CPU row of the kernel table, and skips the rows that this CPU lacks.
class OnEachCpuKernel : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  [[nodiscard]] Buffer run(const Experts& experts, const Batch& batch) const {
    return run_moe(experts, batch, options);
  }
  [[nodiscard]] testing::AssertionResult matches_reference(const Experts& experts, const Batch& batch) const {
    return rows_agree(run(experts, batch), run_reference(experts, batch, options.gate_input),
                      cpu_tolerance(batch.x.view().dtype));
  }

  MoeOptions options;
  Random random;
};

/// Sets OpenMP's number of threads while it lives.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) { omp_set_num_threads(threads); }
  ~ThreadCount() { omp_set_num_threads(before_); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ThreadCount(ThreadCount&&) = delete;
  ThreadCount& operator=(ThreadCount&&) = delete;

 private:
  int before_ = omp_get_max_threads();
};

/// Those that take every problem. The bf16 kernels have tests of their own.
std::vector<std::string> cpu_kernel_names();
const cpu::InstructionSet& instructions_of(const std::string& kernel);

#define TURNOUT_ON_EACH_CPU_KERNEL(Suite)                                  \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(cpu_kernel_names()), \
                           [](const auto& kernel) { return kernel.param; })

}  // namespace turnout::test
