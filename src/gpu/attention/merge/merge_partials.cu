// Merges the partial results of cut tiles. Each block of the attention kernel whose share starts inside a
// tile stands for a slice of that tile's outputs, so the work is even however the cuts fall. An item is eight
// values of one row; where a tile has many parts, several lanes share an item. Latency bounds it.
#include "gpu/attention/item.cuh"
#include "gpu/attention/scheduler/partials.h"
#include "gpu/dequant/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int threads = 128;
constexpr int blocks_per_cut = 4;
/// On AMD's cards, more than one would leave too few registers.
constexpr int resident_blocks = wave_size == 64 ? 1 : blocks_per_cut;
constexpr int item_values = 8;
/// The items of partial results that a thread has in flight.
constexpr int in_flight = 12;

struct Merge {
  Shares shares;
  Partials partials;
  AttentionRows out;
  FastDivmod row_items;
  int heads;
  Array2d sinks;

  [[nodiscard]] __device__ int items_of(const Cut& cut) const {
    return (cut.rows.count << partials.span_bits) * row_items.value();
  }
};

struct WeightedSum {
  float largest = lowest_score;
  float weight = 0;
  float values[item_values] = {};

  __device__ void raise(float to) {
    const float factor = fast_exp2(largest - to);
    largest = to;
    weight *= factor;
#pragma unroll
    for (float& value : values) value *= factor;
  }

  template <DType Type>
  __device__ void add(float lse, uint4 item) {
    const float factor = fast_exp2(lse - largest);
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
    for (int distance = apart; distance < warp_size; distance *= 2) to = fmaxf(to, shuffle_xor(to, distance));
    raise(to);
    for (int distance = apart; distance < warp_size; distance *= 2) {
      weight += shuffle_xor(weight, distance);
#pragma unroll
      for (float& value : values) value += shuffle_xor(value, distance);
    }
  }
};

/// An item of every `step`-th part from `first` on.
template <int Count>
struct Batch {
  float lses[Count];
  uint4 items[Count];

  __device__ void load(const Merge& merge, const Cut& cut, int item, int first, int step) {
    const Partials& partials = merge.partials;
    const int row = merge.row_items.divide(item);
    const int parts = item < merge.items_of(cut) ? cut.parts : 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int part = first + i * step;
      const int partial = 2 * (cut.first_block + part * merge.shares.team) + (i == 0 && part == 0 ? 1 : 0);
      const int first_row = partials.index_of(partial, 0, 0);
      const auto* from =
          reinterpret_cast<const uint4*>(partials.values) + (first_row * merge.row_items.value() + item);
      lses[i] = part < parts ? load_cache_global(partials.lses + (first_row + row)) : -INFINITY;
      items[i] = part < parts ? load_cache_global(from) : uint4{};
    }
  }

  template <DType Type>
  __device__ void add_to(WeightedSum& sum) const {
    float largest = sum.largest;
#pragma unroll
    for (const float lse : lses) largest = fmaxf(largest, lse);
    sum.raise(largest);
#pragma unroll
    for (int i = 0; i < Count; ++i) sum.add<Type>(lses[i], items[i]);
  }
};

template <DType Type>
__device__ void store(const Merge& merge, TileRows rows, int item, const WeightedSum& sum) {
  const int spanned_row = merge.row_items.divide(item);
  const int column = item - spanned_row * merge.row_items.value();
  const int row = spanned_row >> merge.partials.span_bits;
  if (row >= rows.count) return;
  rows.kv_head += spanned_row - (row << merge.partials.span_bits);
  const QueryRow at(merge.shares, rows, row);
  const int token = rows.first_token + at.query;
  const int head = at.head;
  const float inverse = sum.weight == 0 ? 0 : fast_reciprocal(sum.weight);
  const auto pair = [&](int i) {
    return Pair<Type>::pack(sum.values[2 * i] * inverse, sum.values[2 * i + 1] * inverse);
  };
  store_item(merge.out.values.row(token, head), column, {pair(0), pair(1), pair(2), pair(3)},
             merge.partials.transposed);
  if (column == 0 && merge.out.lse != nullptr)
    merge.out.lse_of(token, head) = (sum.largest + log2f(sum.weight)) * ln_2;
}

__device__ void clear_tokens(const Merge& merge, int first, int end) {
  const int row_items = merge.row_items.value();
  for (int token = first + static_cast<int>(blockIdx.x); token < end; token += static_cast<int>(gridDim.x)) {
    for (int item = static_cast<int>(threadIdx.x); item < merge.heads * row_items; item += threads) {
      const int head = merge.row_items.divide(item);
      reinterpret_cast<uint4*>(merge.out.values.row(token, head))[item - head * row_items] = {};
      if (item == head * row_items && merge.out.lse != nullptr)
        merge.out.lse_of(token, head) =
            merge.sinks.data != nullptr ? float_of(merge.sinks, 0, head) : -INFINITY;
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

/// This warp's place among those that merge a cut.
struct Slice {
  int index;
  int count;
};

template <DType Type, int Parts, int AtOnce>
__device__ void merge_few_parts(const Merge& merge, const Cut& cut, Slice slice) {
  const int items = merge.items_of(cut);
  const int step = slice.count * warp_size;
  for (int first = slice.index * warp_size + lane_index(); first < items; first += AtOnce * step) {
    Batch<Parts> batches[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) batches[i].load(merge, cut, first + i * step, 0, 1);
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      WeightedSum sum;
      batches[i].template add_to<Type>(sum);
      store<Type>(merge, cut.rows, first + i * step, sum);
    }
  }
}

template <DType Type>
__device__ void merge_many_parts(const Merge& merge, const Cut& cut, Slice slice) {
  const int items = merge.items_of(cut);
  // Each sharer reads another line, and an SM asks for only one line every other cycle.
  const int most_sharers = items > 2048 ? 4 : 8;
  int sharers = 1;
  int warp_items = warp_size;
  for (; sharers < most_sharers && sharers * in_flight < cut.parts; sharers *= 2) warp_items /= 2;
  const int sharer = lane_index() * sharers / warp_size;
  for (int first = slice.index * warp_items; first < items; first += slice.count * warp_items) {
    const int item = first + lane_index() - sharer * warp_items;
    WeightedSum sum;
    for (int part = sharer; part < cut.parts; part += in_flight * sharers) {
      Batch<in_flight> batch;
      batch.load(merge, cut, item, part, sharers);
      batch.add_to<Type>(sum);
    }
    sum.join_lanes(warp_items);
    if (sharer == 0) store<Type>(merge, cut.rows, item, sum);
  }
}

template <DType Type>
__global__ void __launch_bounds__(threads, resident_blocks)
    merge_kernel(const __grid_constant__ Merge merge) {
  const int block = static_cast<int>(blockIdx.x / blocks_per_cut);
  const Cut cut = merge.partials.cuts[block];
  clear_unclaimed_tokens(merge);
  const int blocks = (cut.parts - 1) * blocks_per_cut;
  const Slice slice{warp_index() * blocks +
                        ((block - cut.first_block) / merge.shares.team - 1) * blocks_per_cut +
                        static_cast<int>(blockIdx.x % blocks_per_cut),
                    threads / warp_size * blocks};
  const bool item_each = merge.items_of(cut) <= slice.count * warp_size;
  // The call ends only once this kernel has, so one block must wait in any case.
  if (cut.rows.count == 0 && blockIdx.x > 0) return;
  griddepcontrol_wait();

  if (cut.rows.count == 0) return;
  if (item_each && cut.parts <= 5) {
    merge_few_parts<Type, 5, 1>(merge, cut, slice);
  } else if (cut.parts <= 3) {
    merge_few_parts<Type, 3, in_flight / 3>(merge, cut, slice);
  } else {
    merge_many_parts<Type>(merge, cut, slice);
  }
}

}  // namespace

void launch_merge_partials(const AttentionCall& call, const Shares& shares, const Partials& partials) {
  const Merge merge{
      shares,    partials, call.out, FastDivmod(call.problem.value_dim / item_values), call.problem.heads,
      call.sinks};

  const Launch shape{shares.blocks() * blocks_per_cut, threads, 0, call.stream, Start::early};
  with_dtype(call.problem.dtype, [&](auto type) {
    launch<merge_kernel<type.value>>("launching the merge of partial results", shape, merge);
  });
}

}  // namespace turnout::gpu
