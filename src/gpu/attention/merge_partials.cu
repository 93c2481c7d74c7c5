// Merges the partial results of cut tiles. Each block of the attention kernel whose share starts inside a
// tile stands for a slice of that tile's outputs, so the work is even however the cuts fall. An item is eight
// values of one row; where a tile has many parts, several lanes share an item. Latency bounds it.
#include "gpu/attention/partials.h"
#include "gpu/common/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int threads = 256;
constexpr int blocks_per_cut = 4;
constexpr int item_values = 8;
/// The parts that a thread has in flight.
constexpr int batch = 4;
constexpr float ln2 = 0.69314718F;
/// Below any real log-sum-exp, and finite, so that differences from it are never NaN.
constexpr float lowest = -3e38F;

struct Merge {
  Shares shares;
  Partials partials;
  AttentionRows out;
  FastDivisor row_items;
  int heads;
};

struct WeightedSum {
  float largest = lowest;
  float weight = 0;
  float values[item_values] = {};

  __device__ void raise(float to) {
    const float factor = exp2f(largest - to);
    largest = to;
    weight *= factor;
#pragma unroll
    for (float& value : values) value *= factor;
  }

  template <DType Type>
  __device__ void add(float lse, uint4 item) {
    const float factor = exp2f(lse - largest);
    const uint32_t pairs[4] = {item.x, item.y, item.z, item.w};
    weight += factor;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = Pair<Type>::unpack(pairs[i]);
      values[2 * i] = fmaf(factor, pair.x, values[2 * i]);
      values[2 * i + 1] = fmaf(factor, pair.y, values[2 * i + 1]);
    }
  }

  /// With the lanes a multiple of `apart` away.
  __device__ void join_lanes(int apart) {
    float to = largest;
    for (int distance = apart; distance < warp_size; distance *= 2)
      to = fmaxf(to, shuffle_xor(to, distance));
    raise(to);
    for (int distance = apart; distance < warp_size; distance *= 2) {
      weight += shuffle_xor(weight, distance);
#pragma unroll
      for (float& value : values) value += shuffle_xor(value, distance);
    }
  }
};

template <DType Type>
__device__ WeightedSum sum_parts(const Merge& merge, const Cut& cut, int row, int column, int first,
                                 int step) {
  WeightedSum sum;
  for (; first < cut.parts; first += batch * step) {
    float lses[batch];
    uint4 items[batch];
    float largest = sum.largest;
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const int part = first + i * step;
      const int partial = 2 * (cut.first_block + part * merge.shares.team) + (part == 0 ? 1 : 0);
      const bool there = part < cut.parts;
      lses[i] = there ? load_fresh(&merge.partials.lse(partial, row)) : -INFINITY;
      items[i] =
          there ? load_fresh(reinterpret_cast<const uint4*>(merge.partials.row(partial, row)) + column) : uint4{};
      largest = fmaxf(largest, lses[i]);
    }
    sum.raise(largest);
#pragma unroll
    for (int i = 0; i < batch; ++i) sum.add<Type>(lses[i], items[i]);
  }
  return sum;
}

template <DType Type>
__device__ void store(const Merge& merge, const TileRows& rows, int row, int column, const WeightedSum& sum) {
  const int group = merge.shares.group.value();
  const int query = merge.shares.group.divide(rows.first_row + row);
  const int token = rows.first_token + query;
  const int head = (rows.kv_head - query) * group + rows.first_row + row;
  const float inverse = sum.weight == 0 ? 0 : __frcp_rn(sum.weight);
  const auto pair = [&](int i) {
    return Pair<Type>::pack(sum.values[2 * i] * inverse, sum.values[2 * i + 1] * inverse);
  };
  reinterpret_cast<uint4*>(merge.out.values.row(token, head))[column] = {pair(0), pair(1), pair(2), pair(3)};
  if (column == 0 && merge.out.lse != nullptr)
    merge.out.lse_of(token, head) = (sum.largest + log2f(sum.weight)) * ln2;
}

__device__ void clear_tokens(const Merge& merge, int first, int end) {
  const int row_items = merge.row_items.value();
  for (int token = first + static_cast<int>(blockIdx.x); token < end; token += static_cast<int>(gridDim.x)) {
    for (int item = static_cast<int>(threadIdx.x); item < merge.heads * row_items; item += threads) {
      const int head = merge.row_items.divide(item);
      reinterpret_cast<uint4*>(merge.out.values.row(token, head))[item - head * row_items] = {};
      if (item == head * row_items && merge.out.lse != nullptr) merge.out.lse_of(token, head) = -INFINITY;
    }
  }
}

__device__ void clear_unclaimed_tokens(const Merge& merge) {
  const Shares& shares = merge.shares;
  if (shares.sparse) return;
  const bool any = shares.request_count > 0;
  const int first = any ? clamped(shares.requests.query_starts[0], 0, shares.tokens) : 0;
  const int end = any ? clamped(shares.requests.query_starts[shares.request_count], first, shares.tokens) : 0;
  clear_tokens(merge, 0, first);
  clear_tokens(merge, end, shares.tokens);
}

template <DType Type>
__global__ void __launch_bounds__(threads, blocks_per_cut) merge_kernel(const __grid_constant__ Merge merge) {
  clear_unclaimed_tokens(merge);
  const int block = static_cast<int>(blockIdx.x / blocks_per_cut);
  wait_for_previous_kernel();
  const Cut cut = merge.partials.cuts[block];
  if (cut.rows.count == 0) return;
  // Two lanes side by side read a whole sector.
  int sharers = 1;
  while (sharers < warp_size / 2 && sharers * batch < cut.parts) sharers *= 2;
  const int warp_items = warp_size / sharers;
  constexpr int warps = threads / warp_size;
  const int slices = (cut.parts - 1) * blocks_per_cut;
  const int slice = ((block - cut.first_block) / merge.shares.team - 1) * blocks_per_cut +
                    static_cast<int>(blockIdx.x % blocks_per_cut);
  const int items = cut.rows.count * merge.row_items.value();
  for (int first = (warp_index() * slices + slice) * warp_items; first < items;
       first += warps * slices * warp_items) {
    const int item = first + lane_index() % warp_items;
    const int row = merge.row_items.divide(min(item, items - 1));
    const int column = min(item, items - 1) - row * merge.row_items.value();
    WeightedSum sum = sum_parts<Type>(merge, cut, row, column, lane_index() / warp_items, sharers);
    sum.join_lanes(warp_items);
    if (item < items && lane_index() < warp_items) store<Type>(merge, cut.rows, row, column, sum);
  }
}

}  // namespace

void launch_merge_partials(const AttentionCall& call, const Shares& shares) {
  const Merge merge{shares, Partials::of(call, shares.tile), call.out,
                    FastDivisor(call.problem.value_dim / item_values), call.problem.heads};
  const Launch shape{shares.blocks() * blocks_per_cut, threads, 0, call.stream, Start::early};
  with_dtype(call.problem.dtype, [&](auto type) {
    launch<merge_kernel<type.value>>("launching the merge of partial results", shape, merge);
  });
}

}  // namespace turnout::gpu
