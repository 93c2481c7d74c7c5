// Cache writes. A warp takes 256 values of one token's `CachePart`, over all its heads, and a lane eight of
// them. Memory bounds a large batch, and the latency of one load and one store a small one.
#include "base/calls/cache.h"
#include "gpu/dequant/fp32x8.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/fast_divmod.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 4;

struct WriteParams {
  CacheWrite call;
  /// The vectors in one head's row of each part.
  FastDivmod row_vectors[2];
  /// A token's warps for the first part, and for both.
  int first_warps;
  int token_warps;
  FastDivmod token_blocks;
};

/// `index` counts a token's vectors over all heads. A part with scales of its own has only one head, so the
/// lanes that share a scale are neighbours in one warp.
__device__ void write_vector(const WriteParams& params, int which, int token, int index) {
  constexpr int group_lanes = GroupedRow::group / 8;
  const CacheWrite& call = params.call;
  const CachePart& part = call.parts[which];
  const int head = params.row_vectors[which].divide(index);
  const int vector = index - head * params.row_vectors[which].value();
  const bool inside = head < call.heads;
  // Loaded beside the slot, and not after it.
  const uint4 codes = inside ? reinterpret_cast<const uint4*>(part.from.row(token, head))[vector] : uint4{};
  const int slot = call.slot(token);
  const Fp32x8 own(codes, call.dtype);
  float scale = 0;
  if (part.conversion == CacheConversion::group_scales) {
    scale = group_scale(max_over_lanes<1, group_lanes>(own.largest_magnitude()));
  } else if (part.conversion == CacheConversion::row_scale ||
             part.conversion == CacheConversion::row_scale_pow2) {
    // Such a row is at most one warp wide.
    scale = index_key_scale(max_over_lanes<1, warp_size>(own.largest_magnitude()),
                            part.conversion == CacheConversion::row_scale_pow2);
  }
  if (slot < 0 || !inside) return;

  const int page = slot / call.page_size;
  const int offset = slot % call.page_size;
  uint8_t* to = part.to.row(page, offset, head);
  switch (part.conversion) {
    case CacheConversion::none:
      reinterpret_cast<uint4*>(to)[vector] = codes;
      return;
    case CacheConversion::to_bf16:
      reinterpret_cast<uint4*>(to)[vector] = own.as_bf16();
      return;
    case CacheConversion::given_scale:
      scale = part.scale.of(head);
      break;
    case CacheConversion::group_scales:
      if (vector % group_lanes == 0)
        reinterpret_cast<float*>(to + GroupedRow::scales_offset)[vector / group_lanes] = scale;
      break;
    case CacheConversion::row_scale:
    case CacheConversion::row_scale_pow2:
      if (vector == 0) part.row_scales.at(page, offset) = scale;
  }
  reinterpret_cast<uint2*>(to)[vector] = own.as_e4m3(scale);
}

__global__ void __launch_bounds__(warps* warp_size) write_kernel(const __grid_constant__ WriteParams params) {
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  const int blocks = params.call.tokens * params.token_blocks.value();
  for (int block = static_cast<int>(blockIdx.x); block < blocks; block += static_cast<int>(gridDim.x)) {
    const int token = params.token_blocks.divide(block);
    const int warp = (block - token * params.token_blocks.value()) * warps + warp_index();
    if (warp >= params.token_warps) continue;
    const int which = warp < params.first_warps ? 0 : 1;
    write_vector(params, which, token, (warp - which * params.first_warps) * warp_size + lane_index());
  }
}

}  // namespace

void write_cache(const CacheWrite& call) {
  const auto vectors = [&](int part) { return call.parts[part].dim / 8; };
  const auto warps_of = [&](int part) { return ceil_div(call.heads * vectors(part), warp_size); };
  const int token_warps = warps_of(0) + warps_of(1);
  const FastDivmod token_blocks(ceil_div(token_warps, warps));
  const WriteParams params{
      call, {FastDivmod(vectors(0)), FastDivmod(vectors(1))}, warps_of(0), token_warps, token_blocks};
  const int blocks = grid_blocks(int64_t{call.tokens} * token_blocks.value());
  launch<write_kernel>("launching the cache write", {blocks, warps * warp_size, 0, call.stream, Start::early},
                       params);
}

}  // namespace turnout::gpu
