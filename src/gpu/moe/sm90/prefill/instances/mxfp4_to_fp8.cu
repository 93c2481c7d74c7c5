#include "gpu/moe/sm90/prefill/kernel.cuh"

TURNOUT_INSTANTIATE_PREFILL(Format::mxfp4, DType::e4m3)
