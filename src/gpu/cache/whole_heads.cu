// A large batch's cache write, where rows stay in 16 bits and are rotated whole or not at all.
//
// A lane holds both halves of eight rotated pairs, and takes them of four heads, so that it loads its angles
// and the norm's weights once. Memory then bounds it, where instructions bound the general kernel.
#include "gpu/cache/whole_heads.h"

#include <bit>

#include "gpu/cache/prepare.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/fast_divmod.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 4;
constexpr int passes = 4;
constexpr int lane_values = 16;

struct HeadsParams {
  CacheWrite call;
  /// Of each part: a row has 2 to this power lanes.
  int lane_bits[3];
  /// A token's tasks before each part. A task is one warp's.
  int first_tasks[3];
  FastDivmod token_tasks;
  FastDivmod page_size;
};

/// Turns the pair (x, y) by its angle.
__device__ __forceinline__ void turn(float& x, float& y, const Angles& angles, int index) {
  const float cosine = angles.cosines.values[index];
  const float sine = angles.sines.values[index];
  const float first = fmaf(x, cosine, -y * sine);
  y = fmaf(y, cosine, x * sine);
  x = first;
}

template <DType Type>
__device__ __forceinline__ void write_heads(const HeadsParams& params, int which, int token, int task) {
  const CacheWrite& call = params.call;
  const CachePart& part = call.parts[which];
  const int lanes = 1 << params.lane_bits[which];
  const int own = lane_index() & (lanes - 1);
  const bool interleaved = part.rotates && call.rotation.interleaved;
  const int vectors[2] = {interleaved ? 2 * own : own, interleaved ? 2 * own + 1 : own + lanes};
  const auto head_of = [&](int pass) TURNOUT_INLINE {
    return ((task * passes + pass) * warp_size + lane_index()) >> params.lane_bits[which];
  };
  const int slot = part.by_token ? 0 : call.slot(token);
  const int angles_row = part.rotates ? call.rotation.row_of(token) : 0;
  uint4 codes[passes][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * passes; ++i) {
    if (head_of(i / 2) < part.heads)
      codes[i / 2][i % 2] =
          reinterpret_cast<const uint4*>(part.from.row(token, head_of(i / 2)))[vectors[i % 2]];
  }
  const auto* norm = reinterpret_cast<const uint4*>(part.norm);
  const uint4 weights[2] = {norm != nullptr ? norm[vectors[0]] : uint4{},
                            norm != nullptr ? norm[vectors[1]] : uint4{}};
  Angles angles;
  if (part.rotates && angles_row >= 0) angles.load(call.rotation.cos_sin, angles_row, 8 * own, 8 * lanes);
  const int page = params.page_size.divide(max(slot, 0));
  const int offset = part.by_token ? token : slot - page * call.page_size;
#pragma unroll
  for (int pass = 0; pass < passes; ++pass) {
    if (part.rotates || norm != nullptr) {
      Fp32x8 halves[2] = {{codes[pass][0], Type}, {codes[pass][1], Type}};
      if (norm != nullptr) {
        // In the general kernel's order, which adds neighbouring vectors last, so that no batch changes a
        // bit.
        const auto over_lanes = [&](float sum) TURNOUT_INLINE {
          for (int distance = lanes / 2; distance > 0; distance /= 2) sum += shuffle_xor(sum, distance);
          return sum;
        };
        const float own_squares[2] = {halves[0].dot(halves[0]), halves[1].dot(halves[1])};
        const float squares = interleaved ? over_lanes(own_squares[0]) + over_lanes(own_squares[1])
                                          : over_lanes(own_squares[0] + own_squares[1]);
        const float factor = norm_factor(call, part, squares);
        const Fp32x8 factors[2] = {{weights[0], Type}, {weights[1], Type}};
#pragma unroll
        for (int i = 0; i < lane_values; ++i)
          halves[i / 8].values[i % 8] = halves[i / 8].values[i % 8] * factor * factors[i / 8].values[i % 8];
      }
      if (interleaved) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          turn(halves[i / 4].values[i % 4 * 2], halves[i / 4].values[i % 4 * 2 + 1], angles, i);
      } else if (part.rotates) {
#pragma unroll
        for (int i = 0; i < 8; ++i) turn(halves[0].values[i], halves[1].values[i], angles, i);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i)
        codes[pass][i] = halves[i].packed(Type, angles_row < 0 ? float_from_bits(nan_bits) : 1);
    }
    if (slot < 0 || head_of(pass) >= part.heads) continue;
    auto* to = reinterpret_cast<uint4*>(part.to.row(page, offset, head_of(pass)));
    to[vectors[0]] = codes[pass][0];
    to[vectors[1]] = codes[pass][1];
  }
}

template <DType Type>
__global__ void __launch_bounds__(warps* warp_size) heads_kernel(const __grid_constant__ HeadsParams params) {
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int index = static_cast<int>(blockIdx.x) * warps + warp_index();
  const int token = params.token_tasks.divide(index);
  if (token >= params.call.tokens) return;
  const int task = index - token * params.token_tasks.value();
  const int which = task < params.first_tasks[1] ? 0 : (task < params.first_tasks[2] ? 1 : 2);
  write_heads<Type>(params, which, token, task - params.first_tasks[which]);
}

}  // namespace

bool try_write_whole_heads(const CacheWrite& call) {
  // On an H200 the two kernels tie here. At 8192 tokens this one takes half the time.
  constexpr int min_tokens = 128;
  if (call.tokens < min_tokens) return false;
  HeadsParams params{call, {}, {}, {}, FastDivmod(call.page_size)};
  int tasks = 0;
  for (int which = 0; which < 3; ++which) {
    const CachePart& part = call.parts[which];
    params.first_tasks[which] = tasks;
    if (part.dim == 0) continue;
    const auto lanes = static_cast<unsigned>(part.dim / lane_values);
    if (part.conversion != CacheConversion::none || part.dim % lane_values != 0 ||
        !std::has_single_bit(lanes) || lanes > warp_size || (part.rotates && call.rotation.dim != part.dim)) {
      return false;
    }
    params.lane_bits[which] = std::countr_zero(lanes);
    tasks += ceil_div(part.heads << params.lane_bits[which], passes * warp_size);
  }
  const int64_t blocks = ceil_div(int64_t{call.tokens} * tasks, warps);
  if (blocks != grid_blocks(blocks)) return false;
  params.token_tasks = FastDivmod(tasks);
  const Launch shape{grid_blocks(blocks), warps * warp_size, 0, call.stream, Start::early};
  with_dtype(call.dtype, [&](auto type) {
    launch<heads_kernel<type.value>>("launching the cache write", shape, params);
  });
  return true;
}

}  // namespace turnout::gpu
