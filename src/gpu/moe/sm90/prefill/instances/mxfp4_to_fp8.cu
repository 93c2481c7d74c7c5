#include "gpu/moe/sm90/prefill/kernel.cuh"
#include "gpu/moe/sm90/prefill/mainloops/shared_exponent.cuh"

namespace turnout::gpu::sm90::prefill {

template <DType X>
struct MainloopOf<Mxfp4ToFp8<X>> {
  using Type = ReferencedMainloop<Mxfp4ToFp8<X>>;
};

template void launch_products<Mxfp4ToFp8<DType::bf16>>(const MoeCall&, const Arguments&);
template void launch_products<Mxfp4ToFp8<DType::fp16>>(const MoeCall&, const Arguments&);

}  // namespace turnout::gpu::sm90::prefill
