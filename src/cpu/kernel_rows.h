// The CPU's rows of a kernel table: one for each instruction set, best first. The last refuses nothing.
#pragma once

#include <array>

#include "base/kernel_row.h"
#include "cpu/simd/instruction_set.h"

namespace turnout::cpu {

template <class Problem>
const char* refuses_avx512(const Problem& /*problem*/, const DeviceFacts& /*device*/) {
  return has_avx512() ? nullptr : "this CPU lacks AVX-512F or BW";
}

template <class Problem>
const char* refuses_avx2(const Problem& /*problem*/, const DeviceFacts& /*device*/) {
  return has_avx2() ? nullptr : "this CPU lacks AVX2, FMA or F16C";
}

/// `Run` takes the call and an `InstructionSet`. `LayOut` and `Describe` are as in `KernelRow`.
template <class Row, auto LayOut, auto Describe, auto Run>
constexpr std::array<Row, 3> kernel_rows{{
    {"avx512", refuses_avx512, never, LayOut, Describe, [](const auto& call) { Run(call, avx512_set); }},
    {"avx2", refuses_avx2, never, LayOut, Describe, [](const auto& call) { Run(call, avx2_set); }},
    {"generic", never, never, LayOut, Describe, [](const auto& call) { Run(call, generic_set); }},
}};

}  // namespace turnout::cpu
