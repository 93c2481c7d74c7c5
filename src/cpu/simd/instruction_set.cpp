// Which instruction sets this CPU has.
#include "cpu/simd/instruction_set.h"

#ifdef __x86_64__
#include <cpuid.h>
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
#else
bool has_avx2() { return false; }
bool has_avx512() { return false; }
#endif

const InstructionSet& best_instruction_set() {
  return has_avx512() ? avx512_set : (has_avx2() ? avx2_set : generic_set);
}

}  // namespace turnout::cpu
