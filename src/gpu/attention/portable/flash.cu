// The attention kernel for every GPU and problem: paged, MLA and sparse MLA, over any cache.
//
// Tile: 32 or 64 query rows by 16 to 64 keys; see `flash_shapes`.
// Warp roles: none; all waves load and compute. While one tile of keys is in shared memory, the next is on
//   its way to registers, and the pages of the third are looked up.
// Shared memory: one tile of keys and values, at most 54 KB.
// Bound: memory in decode, and the reads of shared memory in prefill.
#include "gpu/attention/portable/mainloop.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::portable {
namespace {

/// The block's first warps look up the keys' pages, one key a thread.
template <class C>
class PageLookup {
 public:
  __device__ PageLookup(const AttentionParams& params, const Split& split) : params_(params), split_(split) {}

  __device__ void look_up(int first_position) {
    position_ = first_position + thread_index();
    entry_ = -1;
    if (thread_index() < C::keys && position_ < split_.keys.end)
      entry_ = params_.entry_of<C::is_mla>(split_.request, position_);
  }

  __device__ void skip_before_window() {
    if (position_ < params_.schedule.first_key_of(split_)) entry_ = -1;
  }

  __device__ void publish(typename C::SharedStorage& shared, int buffer) const {
    if (thread_index() >= round_up(C::keys, warp_size)) return;
    const KeyLocation location = params_.locate<C::is_mla>(position_, entry_);
    if (thread_index() < C::keys) shared.locations[buffer][thread_index()] = location;
    const uint32_t valid = ballot(location.page >= 0);
    if (lane_index() == 0) shared.valid[buffer][thread_index() / warp_size] = valid;
  }

 private:
  const AttentionParams& params_;
  const Split& split_;
  int position_;
  int entry_;
};

template <class C>
__device__ __forceinline__ void attend_split(const AttentionParams& params, const Split& split) {
  auto& shared = shared_storage<typename C::SharedStorage>();
  const AttentionProblem& problem = params.problem;
  PageLookup<C> lookup(params, split);
  lookup.look_up(split.keys.begin);
  if constexpr (!C::is_mla) lookup.skip_before_window();
  FlashMainloop<C> mainloop(params, split, shared);
  typename C::KeyLoader keys;
  typename C::ValueLoader values;
  // The first round only starts the loads.
  int buffer = 0;
  for (int position = split.keys.begin - C::keys; position < split.keys.end; position += C::keys) {
    const bool started = position >= split.keys.begin;
    __syncthreads();
    if (started) {
      keys.store(problem.format, shared.key_rows);
      if constexpr (C::is_mla) keys.store_significands(problem.format, shared.significands);
      if constexpr (!C::is_mla) values.store(problem.format, shared.value_rows);
    }
    lookup.publish(shared, buffer ^ 1);
    __syncthreads();
    const auto& locations = shared.locations[buffer ^ 1];
    if constexpr (C::is_mla) {
      const KeyList& list = params.lists[uniform(params.list_of(position + C::keys))];
      keys.load(list.rows, problem.format, 0, problem.key_dim, locations, list.page_size);
    } else {
      keys.load(params.keys, problem.format, split.rows.kv_head, problem.key_dim, locations);
      values.load(params.values, problem.format, split.rows.kv_head, problem.value_dim, locations);
    }
    lookup.look_up(position + 2 * C::keys);
    if (started) {
      const uint32_t* valid = shared.valid[buffer];
      mainloop.attend(shared, position, valid[0] | (C::keys > warp_size ? uint64_t{valid[1]} << 32 : 0));
    }
    buffer ^= 1;
  }
  mainloop.epilogue();
}

template <class C>
__global__ void __launch_bounds__(C::threads, C::resident)
    flash_kernel(const __grid_constant__ AttentionParams params) {
  auto& range = shared_storage<typename C::SharedStorage>().range;
  range.start(params.schedule, params.partials.merge_tasks);
  while (range.next(params.schedule)) attend_split<C>(params, range.split());
}

template <DType Type, int Index = 0>
void launch_shape(const AttentionParams& params, Stream stream) {
  if constexpr (Index + 1 < flash_shapes.size()) {
    if (flash_shape_index(params.problem) > Index) return launch_shape<Type, Index + 1>(params, stream);
  }
  using C = FlashConfig<Type, Index>;
  launch<flash_kernel<C>>("launching the portable attention kernel",
                          {params.schedule.blocks(), C::threads, sizeof(typename C::SharedStorage), stream,
                           Start::after_previous},
                          params);
}

}  // namespace

void run_attention(const AttentionCall& call) {
  const AttentionProblem& problem = call.problem;
  const AttentionTile tile = flash_shape(problem).tile();
  const StreamKSchedule schedule =
      StreamKSchedule::of(problem, call.requests, tile, flash_blocks(problem, call.device));
  const auto params = AttentionParams::of(call, schedule);
  with_dtype(problem.dtype, [&](auto type) { launch_shape<type.value>(params, call.stream); });
  launch_merge_partials(call, schedule, params.partials);
}

}  // namespace turnout::gpu::portable
