// Every header that the SIMD kernels use, and the macros that switch instruction sets.
//
// The linker keeps one copy of each inline function, from any file. Under a flag like -mavx2, that copy could
// be one the baseline cannot run. So all files are compiled for the baseline, and shared headers come first.
// Only the code between TURNOUT_BEGIN_TARGET and TURNOUT_END_TARGET, in an unnamed namespace, may use more.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
// GCC 12 warns of the undefined vectors that its own AVX-512 intrinsics make on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "base/paged.h"
#include "cpu/simd/instruction_set.h"

#define TURNOUT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TURNOUT_BEGIN_TARGET(features) \
  TURNOUT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TURNOUT_END_TARGET TURNOUT_PRAGMA(clang attribute pop)
#else
#define TURNOUT_BEGIN_TARGET(features) TURNOUT_PRAGMA(GCC push_options) TURNOUT_PRAGMA(GCC target(features))
#define TURNOUT_END_TARGET TURNOUT_PRAGMA(GCC pop_options)
#endif

#define TURNOUT_INLINE __attribute__((always_inline)) inline
/// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define TURNOUT_UNROLL TURNOUT_PRAGMA(GCC unroll 32)

namespace turnout::cpu {

/// The values of the 16 codes of a nibble. Each is exact in bf16.
using NibbleValues = std::array<float, 16>;

template <class T>
TURNOUT_INLINE const T* as(const void* bytes) {
  return static_cast<const T*>(bytes);
}

/// An FP8 code, shifted into the fields of an fp16, reads as its value divided by this, subnormals too.
template <DType Fp8>
inline constexpr float fp8_over_fp16 = Fp8 == DType::e4m3fnuz ? 128.0F : 256.0F;

}  // namespace turnout::cpu
