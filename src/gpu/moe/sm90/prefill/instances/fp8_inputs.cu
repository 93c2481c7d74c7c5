#include "gpu/moe/sm90/prefill/kernel.cuh"

TURNOUT_INSTANTIATE_PREFILL(Format::fp8, DType::e4m3)
