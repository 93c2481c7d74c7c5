// The CPU's rows of a kernel table: one for each instruction set, best first. The last refuses nothing.
#pragma once

#include <algorithm>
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

template <auto WhyNotBf16, class Problem>
const char* refuses_amx(const Problem& problem, const DeviceFacts& /*device*/) {
  if (const char* reason = WhyNotBf16(problem)) return reason;
  return has_amx() ? nullptr : "this CPU lacks AMX, or Linux does not allow it";
}

template <auto WhyNotBf16, class Problem>
const char* refuses_avx512_bf16(const Problem& problem, const DeviceFacts& /*device*/) {
  if (const char* reason = WhyNotBf16(problem)) return reason;
  return has_avx512_bf16() ? nullptr : "this CPU lacks AVX-512 BF16";
}

/// One core of an Emerald Rapids Xeon peaks at 69 GFLOP/s in bf16, and at 129 in fp32.
template <class Problem>
const char* defers_avx512_bf16(const Problem& /*problem*/, const DeviceFacts& /*device*/) {
  return is_intel() ? "on Intel's CPUs, fp32 is faster" : nullptr;
}

/// The same after the two rows whose GEMMs run in bf16, for which `DescribeBf16` stands in for `Describe`.
template <class Row, auto LayOut, auto Describe, auto Run, auto WhyNotBf16, auto DescribeBf16>
constexpr std::array<Row, 5> gemm_kernel_rows = [] {
  std::array<Row, 5> rows{{
      {"amx", refuses_amx<WhyNotBf16>, never, LayOut, DescribeBf16,
       [](const auto& call) { Run(call, amx_set); }},
      {"avx512_bf16", refuses_avx512_bf16<WhyNotBf16>, defers_avx512_bf16, LayOut, DescribeBf16,
       [](const auto& call) { Run(call, avx512_bf16_set); }},
  }};
  std::ranges::copy(kernel_rows<Row, LayOut, Describe, Run>, rows.begin() + 2);
  return rows;
}();

}  // namespace turnout::cpu
