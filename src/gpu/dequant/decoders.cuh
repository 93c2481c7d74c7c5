// Every decoder, and which one a problem takes.
#pragma once

#include "base/calls/moe.h"
#include "gpu/dequant/block_decoders.cuh"
#include "gpu/dequant/e2m1_decoders.cuh"

namespace turnout::gpu {

/// Calls `body` with a value of the problem's decoder. FP8 inputs go with FP8 and MXFP4 weights only.
template <class Body>
void with_decoder(const MoeProblem& problem, Body body) {
  const bool fp8_inputs = problem.experts->fp8_inputs();
  with_dtype(problem.dtype, [&]<DType Type>(std::integral_constant<DType, Type>) {
    switch (problem.experts->down.format) {
      case Format::dense:
        return body(Dense<Type>{});
      case Format::mxfp4:
        return fp8_inputs ? body(Mxfp4ToFp8<Type>{}) : body(Mxfp4<Type>{});
      case Format::fp8:
        return fp8_inputs ? body(Fp8<Type, DType::e4m3>{}) : body(Fp8<Type>{});
      case Format::nvfp4:
        return body(Nvfp4<Type>{});
      case Format::int4:
        return body(Int4<Type>{});
    }
  });
}

}  // namespace turnout::gpu
