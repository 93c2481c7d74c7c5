#include "gpu/moe/sm90/prefill/kernel.cuh"

TURNOUT_INSTANTIATE_PREFILL(Format::int4_zeros)
