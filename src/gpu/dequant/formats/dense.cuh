// Dense weights in x's dtype, which the tensor cores take as they are.
#pragma once

#include "gpu/dequant/decoder.cuh"

namespace turnout::gpu {

template <DType Type>
struct FormatDecoder<Format::dense, Type> : DecoderTraits<Format::dense, Type, Scaling::none> {};

template <DType Type>
using Dense = FormatDecoder<Format::dense, Type>;

}  // namespace turnout::gpu
