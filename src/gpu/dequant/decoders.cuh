// Every decoder, and the dispatch to them. A `Format` with no decoder here fails to compile.
#pragma once

#include "base/calls/moe.h"
#include "gpu/dequant/block_scales.cuh"
#include "gpu/dequant/formats/dense.cuh"
#include "gpu/dequant/formats/fp8.cuh"
#include "gpu/dequant/formats/int4.cuh"
#include "gpu/dequant/formats/mxfp4.cuh"
#include "gpu/dequant/formats/nvfp4.cuh"

namespace turnout::gpu {

/// Calls `body` with a value of the decoder from `format` to `dtype`.
template <class Body>
void with_decoder(Format format, DType dtype, Body body) {
  with_dtype(dtype, [&]<DType Type>(std::integral_constant<DType, Type>) {
    visit_format(format, [&]<Format F>(FormatConstant<F>) { body(FormatDecoder<F, Type>{}); });
  });
}

/// The same for a kernel that takes e4m3fnuz weights too. Any other's row must refuse them.
template <class Body>
void with_portable_decoder(const WeightData& weight, DType dtype, Body body) {
  if (weight.fp8_dtype() != DType::e4m3fnuz) return with_decoder(weight.format, dtype, body);
  with_dtype(dtype, [&]<DType Type>(std::integral_constant<DType, Type>) { body(E4m3fnuzDecoder<Type>{}); });
}

template <Format F, DType Type>
concept DecodesToFp8 = requires {
  FormatDecoder<F, Type, DType::e4m3>{};
};

/// The same for a kernel that runs FP8 inputs on the FP8 tensor cores. Its row must refuse them for a format
/// that has no such decoder.
template <class Body>
void with_decoder(const MoeProblem& problem, Body body) {
  const ExpertsData& experts = *problem.experts;
  with_decoder(experts.down.format, problem.dtype, [&]<Format F, DType Type>(FormatDecoder<F, Type> decoder) {
    if constexpr (DecodesToFp8<F, Type>) {
      if (experts.fp8_inputs()) return body(FormatDecoder<F, Type, DType::e4m3>{});
    }
    body(decoder);
  });
}

}  // namespace turnout::gpu
