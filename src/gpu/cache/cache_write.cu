// Cache writes. A warp takes 256 values of one token's `CachePart`, over all its heads, and a lane eight of
// them. Memory bounds a large batch, and the latency of one load and one store a small one.
#include <bit>

#include "gpu/cache/prepare.cuh"
#include "gpu/cache/whole_heads.h"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/fast_divmod.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 4;

struct WriteParams {
  CacheWrite call;
  /// Of each part: the lanes that share a row's norm, and a row's vectors, padded to a multiple of those.
  int norm_lanes[3];
  FastDivmod row_vectors[3];
  /// A token's warps before each part, and in all.
  int first_warps[4];
  FastDivmod token_blocks;
};

/// `index` counts a token's vectors over all heads. A part with scales of its own has only one head, so the
/// lanes that share a scale are neighbours in one warp.
template <DType Type>
__device__ void write_vector(const WriteParams& params, int which, int token, int index) {
  constexpr int group_lanes = GroupedRow::group / 8;
  constexpr int e8m0_lanes = E8m0Row::group / 8;
  const CacheWrite& call = params.call;
  const CachePart& part = call.parts[which];
  const int head = params.row_vectors[which].divide(index);
  const int vector = index - head * params.row_vectors[which].value();
  const bool inside = head < part.heads && vector < part.dim / 8;
  // Loaded beside the values, and not before them.
  const int slot = part.by_token ? 0 : call.slot(token);
  const RowVector at{token, min(head, part.heads - 1), vector, params.norm_lanes[which],
                     part.rotates ? call.rotation.row_of(token) : 0};
  const uint4 prepared = prepared_vector<Type>(call, part, at);
  const uint4 codes = inside ? prepared : uint4{};
  const Fp32x8 own(codes, Type);
  float scale = 0;
  if (part.conversion == CacheConversion::group_scales) {
    scale = group_scale(max_over_lanes<1, group_lanes>(own.largest_magnitude()));
  } else if (part.conversion == CacheConversion::e8m0_scales) {
    scale = index_key_scale(max_over_lanes<1, e8m0_lanes>(own.largest_magnitude()), true, DType::e4m3);
  } else if (part.conversion == CacheConversion::row_scale ||
             part.conversion == CacheConversion::row_scale_pow2) {
    // Such a row is at most one warp wide.
    scale = index_key_scale(max_over_lanes<1, warp_size>(own.largest_magnitude()),
                            part.conversion == CacheConversion::row_scale_pow2, call.fp8);
  }
  if (slot < 0 || !inside) return;

  const int page = slot / call.page_size;
  const int offset = part.by_token ? token : slot % call.page_size;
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
    case CacheConversion::e8m0_scales: {
      uint8_t* scales = E8m0Row::scales_of(to, offset, call.page_size);
      if (vector % e8m0_lanes == 0) scales[vector / e8m0_lanes] = e8m0_code(scale);
      if (vector == 0) scales[E8m0Row::groups] = 0;
      break;
    }
    case CacheConversion::row_scale:
    case CacheConversion::row_scale_pow2:
      if (vector == 0) part.row_scales.at(page, offset) = scale;
  }
  reinterpret_cast<uint2*>(to)[vector] = own.as_fp8(scale, call.fp8);
}

template <DType Type>
__global__ void __launch_bounds__(warps* warp_size) write_kernel(const __grid_constant__ WriteParams params) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int blocks = params.call.tokens * params.token_blocks.value();
  for (int block = static_cast<int>(blockIdx.x); block < blocks; block += static_cast<int>(gridDim.x)) {
    const int token = params.token_blocks.divide(block);
    const int warp = (block - token * params.token_blocks.value()) * warps + warp_index();
    if (warp >= params.first_warps[3]) continue;
    const int which = warp < params.first_warps[1] ? 0 : (warp < params.first_warps[2] ? 1 : 2);
    write_vector<Type>(params, which, token, (warp - params.first_warps[which]) * warp_size + lane_index());
  }
}

}  // namespace

void write_cache(const CacheWrite& call) {
  if (try_write_whole_heads(call)) return;
  WriteParams params{call, {}, {}, {}, {}};
  for (int which = 0; which < 3; ++which) {
    const CachePart& part = call.parts[which];
    const int lanes = part.norm != nullptr
                          ? std::min(static_cast<int>(std::bit_ceil<unsigned>(part.dim / 8)), warp_size)
                          : 1;
    const int vectors = round_up(part.dim / 8, lanes);
    params.norm_lanes[which] = lanes;
    params.row_vectors[which] = FastDivmod(vectors);
    params.first_warps[which + 1] = params.first_warps[which] + ceil_div(part.heads * vectors, warp_size);
  }
  params.token_blocks = FastDivmod(ceil_div(params.first_warps[3], warps));
  const int blocks = grid_blocks(int64_t{call.tokens} * params.token_blocks.value());
  const Launch shape{blocks, warps * warp_size, 0, call.stream, Start::early};
  with_dtype(call.dtype, [&](auto type) {
    launch<write_kernel<type.value>>("launching the cache write", shape, params);
  });
}

}  // namespace turnout::gpu
