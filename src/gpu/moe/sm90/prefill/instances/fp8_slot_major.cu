#include "gpu/moe/sm90/prefill/kernel.cuh"

namespace turnout::gpu::sm90::prefill {

template void launch_kernel<Fp8SlotMajor<DType::bf16>>(const MoeCall&, const Params&);
template void launch_kernel<Fp8SlotMajor<DType::fp16>>(const MoeCall&, const Params&);

}  // namespace turnout::gpu::sm90::prefill
