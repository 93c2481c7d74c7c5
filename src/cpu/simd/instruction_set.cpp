// Which instruction sets this CPU has.
#include "cpu/simd/instruction_set.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace turnout::cpu {

#ifdef __x86_64__
static bool has_f16c() {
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
bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

static bool asks_for_amx() {
  constexpr unsigned amx_bf16_and_tile = 1U << 22 | 1U << 24;
  constexpr int arch_req_xcomp_perm = 0x1023;
  constexpr int xfeature_xtiledata = 18;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & amx_bf16_and_tile) == amx_bf16_and_tile &&
         syscall(SYS_arch_prctl, arch_req_xcomp_perm, xfeature_xtiledata) == 0;
}

bool has_amx() {
  static const bool has = has_avx512_bf16() && asks_for_amx();
  return has;
}
bool is_intel() { return __builtin_cpu_is("intel"); }
#else
bool has_avx2() { return false; }
bool has_avx512() { return false; }
bool has_avx512_bf16() { return false; }
bool has_amx() { return false; }
bool is_intel() { return false; }
#endif

const InstructionSet& best_instruction_set() {
  return has_avx512() ? avx512_set : (has_avx2() ? avx2_set : generic_set);
}

}  // namespace turnout::cpu
