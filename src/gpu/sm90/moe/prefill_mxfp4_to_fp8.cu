#include "gpu/sm90/moe/prefill_kernel.cuh"

namespace turnout::gpu::sm90::prefill {

template void launch_products<Mxfp4ToFp8<DType::bf16>>(const MoeCall&, const Arguments&);
template void launch_products<Mxfp4ToFp8<DType::fp16>>(const MoeCall&, const Arguments&);

}  // namespace turnout::gpu::sm90::prefill
