// The CPU rows of each kernel table: one for each instruction set.
#include <array>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/cpu.h"
#include "cpu/operations.h"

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
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}
#else
// These rows stay in the table, so that `kernel=` can say why they do not apply, but they never run.
bool has_avx2() { return false; }
bool has_avx512() { return false; }
const InstructionSet& avx2_set = generic_set;
const InstructionSet& avx512_set = generic_set;
#endif

template <class Problem>
const char* refuses_avx512(const Problem& /*problem*/, const DeviceFacts& /*device*/) {
  return has_avx512() ? nullptr : "this CPU lacks AVX-512F or BW";
}

template <class Problem>
const char* refuses_avx2(const Problem& /*problem*/, const DeviceFacts& /*device*/) {
  return has_avx2() ? nullptr : "this CPU lacks AVX2, FMA or F16C";
}

template <class Problem>
void lay_out_row(const Problem& problem, const DeviceFacts& /*device*/, WorkspaceLayout& layout) {
  lay_out(problem, layout);
}

template <class Problem>
std::string describe_row(const Problem& problem, const DeviceFacts& /*device*/) {
  return describe(problem);
}

template <class Problem, class Call>
constexpr std::array<KernelRow<Problem, Call>, 3> rows{{
    {"avx512", refuses_avx512, never, lay_out_row, describe_row,
     [](const Call& call) { run(call, avx512_set); }},
    {"avx2", refuses_avx2, never, lay_out_row, describe_row, [](const Call& call) { run(call, avx2_set); }},
    {"generic", never, never, lay_out_row, describe_row, [](const Call& call) { run(call, generic_set); }},
}};

/// For what has no table, since every instruction set gives the same bits or nearly.
const InstructionSet& best_set() { return has_avx512() ? avx512_set : (has_avx2() ? avx2_set : generic_set); }

}  // namespace

std::span<const MoeKernel> moe_kernels() { return rows<MoeProblem, MoeCall>; }
std::span<const AttentionKernel> attention_kernels() { return rows<AttentionProblem, AttentionCall>; }
std::span<const IndexerKernel> indexer_kernels() { return rows<IndexerProblem, IndexerCall>; }

void write_cache(const CacheWrite& call) { run(call, best_set()); }
void merge(const MergeCall& call) { run(call, best_set()); }

}  // namespace turnout::cpu
