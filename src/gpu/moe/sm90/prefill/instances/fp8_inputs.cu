#include "gpu/moe/sm90/prefill/kernel.cuh"

namespace turnout::gpu::sm90::prefill {

template void launch_products<Fp8<DType::bf16, DType::e4m3>>(const MoeCall&, const Arguments&);
template void launch_products<Fp8<DType::fp16, DType::e4m3>>(const MoeCall&, const Arguments&);

}  // namespace turnout::gpu::sm90::prefill
