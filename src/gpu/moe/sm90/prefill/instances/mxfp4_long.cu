#include "gpu/moe/sm90/prefill/kernel.cuh"

namespace turnout::gpu::sm90::prefill {
template void launch_kernel<Mxfp4InLongStages>(const MoeCall&, const Params&);
}  // namespace turnout::gpu::sm90::prefill
