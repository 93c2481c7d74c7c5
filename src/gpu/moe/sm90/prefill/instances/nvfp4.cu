#include "gpu/moe/sm90/prefill/kernel.cuh"

namespace turnout::gpu::sm90::prefill {

template void launch_products<Nvfp4<DType::bf16>>(const MoeCall&, const Arguments&);
template void launch_products<Nvfp4<DType::fp16>>(const MoeCall&, const Arguments&);

}  // namespace turnout::gpu::sm90::prefill
