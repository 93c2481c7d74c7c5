// Routing in a launch of its own: a warp for each token.
#include "base/calls/route.h"
#include "gpu/route/router.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 4;

template <int PerLane>
__global__ void __launch_bounds__(warps* warp_size) route_kernel(const __grid_constant__ RouteCall call) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int token = static_cast<int>(blockIdx.x) * warps + warp_index();
  if (token >= call.tokens) return;
  const Choice choice = route_token<PerLane>(call.router, token);
  if (lane_index() < call.router.top_k) call.out.set(token, lane_index(), choice.id, choice.gate);
}

}  // namespace

void route(const RouteCall& call) {
  with_keys_per_lane(call.router.experts, [&](auto per_lane) {
    launch<route_kernel<per_lane.value>>(
        "launching route", {ceil_div(call.tokens, warps), warps * warp_size, 0, call.stream, Start::early},
        call);
  });
}

}  // namespace turnout::gpu
