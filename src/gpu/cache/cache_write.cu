// Cache writes. A warp owns one head's row of one `CachePart`, and a lane eight values at a time; memory
// bounds it.
#include "base/calls/cache.h"
#include "gpu/dequant/fp32x8.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 4;

__device__ void write_row(const CachePart& part, DType dtype, int token, int head, int page, int offset) {
  constexpr int group_lanes = GroupedRow::group / 8;
  const auto* from = reinterpret_cast<const uint4*>(part.from.row(token, head));
  uint8_t* to = part.to.row(page, offset, head);
  for (int first = 0; first < part.dim / 8; first += warp_size) {
    const int vector = first + lane_index();
    const bool inside = vector < part.dim / 8;
    const uint4 codes = inside ? from[vector] : uint4{};
    const Fp32x8 own(codes, dtype);
    if (part.conversion == CacheConversion::none || part.conversion == CacheConversion::to_bf16) {
      if (inside)
        reinterpret_cast<uint4*>(to)[vector] =
            part.conversion == CacheConversion::none ? codes : own.as_bf16();
      continue;
    }
    float scale = part.scale.of(head);
    if (part.conversion == CacheConversion::group_scales) {
      scale = group_scale(max_over_lanes<1, group_lanes>(own.largest_magnitude()));
      if (inside && vector % group_lanes == 0)
        reinterpret_cast<float*>(to + GroupedRow::scales_offset)[vector / group_lanes] = scale;
    } else if (part.conversion != CacheConversion::given_scale) {
      // Such a row is at most one warp wide.
      scale = index_key_scale(max_over_lanes<1, warp_size>(own.largest_magnitude()),
                              part.conversion == CacheConversion::row_scale_pow2);
      if (vector == 0) part.row_scales.at(page, offset) = scale;
    }
    if (inside) reinterpret_cast<uint2*>(to)[vector] = own.as_e4m3(scale);
  }
}

__global__ void __launch_bounds__(warps* warp_size) write_kernel(const __grid_constant__ CacheWrite call) {
  for (int64_t item = int64_t{blockIdx.x} * warps + warp_index();
       item < int64_t{2} * call.tokens * call.heads; item += int64_t{gridDim.x} * warps) {
    const int token = static_cast<int>(item / 2 / call.heads);
    const int slot = call.slot(token);
    if (slot < 0) continue;
    write_row(call.parts[item % 2], call.dtype, token, static_cast<int>(item / 2 % call.heads),
              slot / call.page_size, slot % call.page_size);
  }
}

}  // namespace

void write_cache(const CacheWrite& call) {
  const int blocks = grid_blocks(ceil_div(int64_t{2} * call.tokens * call.heads, warps));
  launch<write_kernel>("launching the cache write",
                       {blocks, warps * warp_size, 0, call.stream, Start::after_previous}, call);
}

}  // namespace turnout::gpu
