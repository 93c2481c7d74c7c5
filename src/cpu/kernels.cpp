// The CPU rows of the kernel table: one for each instruction set.
#include <array>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/cpu.h"
#include "cpu/moe.h"
#include "cpu/passes.h"

namespace turnout::cpu {
namespace {

#ifdef __x86_64__
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

/// The builtin also checks that the operating system saves the registers.
bool has_avx2() {
  static const bool has = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  return has;
}
bool has_avx512() { return has_avx2() && __builtin_cpu_supports("avx512f"); }
#else
// These rows stay in the table, so that `kernel=` can say why they do not apply, but they never run.
bool has_avx2() { return false; }
bool has_avx512() { return false; }
const InstructionSet& avx2_set = generic_set;
const InstructionSet& avx512_set = generic_set;
#endif

const char* refuses_avx512(const MoeProblem& /*problem*/, const DeviceFacts& /*device*/) {
  return has_avx512() ? nullptr : "this CPU lacks AVX-512F";
}

const char* refuses_avx2(const MoeProblem& /*problem*/, const DeviceFacts& /*device*/) {
  return has_avx2() ? nullptr : "this CPU lacks AVX2, FMA or F16C";
}

const char* never(const MoeProblem& /*problem*/, const DeviceFacts& /*device*/) { return nullptr; }

void lay_out(const MoeProblem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  lay_out_pass(problem, layout);
}

std::string describe_reading(const WeightData& weight) {
  if (is_transposed(weight)) return "vectors along its rows, since it is transposed";
  if (weight.column_stride != 1) return "one value at a time, since it has no contiguous axis";
  return "vectors along its columns";
}

std::string describe(const MoeProblem& problem, const DeviceFacts& /*device*/) {
  const bool fp8 = problem.experts->fp8_inputs();
  return "in passes of at most " + std::to_string(PassShape(problem).tokens) +
         " tokens: sort slots by expert; gate_up (" + describe_reading(problem.experts->gate_up) +
         ") and activation; down (" + describe_reading(problem.experts->down) +
         "); combine. Products are fp32" + (fp8 ? ", on inputs rounded to FP8" : "");
}

void run_avx512(const MoeCall& call) { run_moe(call, avx512_set); }
void run_avx2(const MoeCall& call) { run_moe(call, avx2_set); }
void run_generic(const MoeCall& call) { run_moe(call, generic_set); }

constexpr std::array kernels{
    MoeKernel{"avx512", refuses_avx512, never, lay_out, describe, run_avx512},
    MoeKernel{"avx2", refuses_avx2, never, lay_out, describe, run_avx2},
    MoeKernel{"generic", never, never, lay_out, describe, run_generic},
};

}  // namespace

std::span<const MoeKernel> moe_kernels() { return kernels; }

}  // namespace turnout::cpu
