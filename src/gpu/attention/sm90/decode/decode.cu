// Attention by mma for requests of few query rows: paged decode, and MLA on a tensor-parallel rank.
//
// Tile: 16 query rows by 16 keys and values of up to eight KV heads, or by 32 MLA keys.
// Warp roles: four producer warps issue one TMA copy for each row. Each consumer warp takes one slice of the
//   rows: a KV head, or 128 columns of the latent. FP8 latents have two consumer groups, for alternate tiles.
// Shared memory: up to eight stages in 112 KiB, and MLA's exchanges between consumer warps.
// Bound: memory. A short call also feels the instructions before the first copy and after the last.
#include "gpu/attention/sm90/decode/consumer.cuh"

namespace turnout::gpu::sm90::decode_attention {
namespace {

/// `RangeSearch` for a `DecodeSchedule`. All the block's threads call this. It synchronises them twice.
template <class C>
__device__ __forceinline__ void find_start(const Params& params, SharedStorage<C>& shared) {
  const StreamKSchedule& schedule = params.schedule;
  const int per_thread = ceil_div(schedule.request_count, C::threads);
  int request = min(thread_index() * per_thread, schedule.request_count);
  int own = 0;
  DecodeCost cost;
#pragma unroll 1
  for (int index = min(request + per_thread, schedule.request_count) - 1; index >= request; --index) {
    cost = params.decode.cost_of(schedule, index);
    own += cost.total();
  }
  const int inclusive = warp_inclusive_sum(own);
  if (lane_index() == warp_size - 1) shared.warp_totals[thread_index() / warp_size] = inclusive;
  if (thread_index() == 0) shared.start.length = 0;
  __syncthreads();
  const int warp_total = lane_index() < C::threads / warp_size ? shared.warp_totals[lane_index()] : 0;
  const int total = warp_sum(warp_total);
  const int before = warp_sum(lane_index() < thread_index() / warp_size ? warp_total : 0) + inclusive - own;
  const int range_cost = params.decode.range_cost_of(total);
  const int begin = range_cost * static_cast<int>(blockIdx.x);
  if (int offset = begin - before; offset >= 0 && offset < own) {
    for (; offset >= cost.total(); cost = params.decode.cost_of(schedule, ++request)) offset -= cost.total();
    shared.start = {request, offset, range_cost, min(total - begin, range_cost), cost};
  }
  __syncthreads();
}

/// A producer warp copies a quarter of a stage's rows. Values follow their keys there.
template <class C>
class Producer {
 public:
  __device__ Producer(const Params& params, SharedStorage<C>& shared)
      : params_(params), shared_(shared), warp_(warp_index()) {}

  __device__ __forceinline__ void run() {
    DecodeRangeIterator range(static_cast<int>(blockIdx.x), shared_.start);
    Split split;
    uint32_t count = 0;
    for (; range.next(params_.schedule, params_.decode, split); ++count) load_split(split, count);
    split.rows.count = 0;
    send(split, count);
    if (C::e8m0) cp_async_wait_all();
  }

 private:
  __device__ void send(const Split& split, uint32_t count) {
    if (thread_index() != 0) return;
    shared_.splits.write(count, split);
    shared_.splits.send(count, [](Mbarrier& /*full*/) {});
  }

  __device__ int& entry(uint32_t tile) { return shared_.entries[tile % lookahead][thread_index()]; }

  /// A block table's entry takes as long to arrive as a tile does, so entries are loaded several tiles ahead.
  __device__ __forceinline__ void load_split(const Split& split, uint32_t count) {
    const int32_t* table = params_.schedule.requests.pages_of(split.request);
    const int first = split.keys.begin + warp_ * producer_rows % C::keys + lane_index();
    const bool copies_keys = C::is_mla || warp_ * producer_rows < C::keys;
    const int end = lane_index() < producer_rows ? split.keys.end : 0;
    const bool sparse = C::is_mla && params_.schedule.sparse;
    const auto has_entry = [&](int position) {
      return position < end && (!C::key_lists || params_.has_entry(position));
    };
    const auto look_up = [&](int tile) TURNOUT_INLINE {
      const int position = first + tile * C::keys;
      cp_async_if<4>(has_entry(position), shared_address(&entry(tile)),
                     C::key_lists ? params_.lists[params_.list_of(position)].entry(split.request, position)
                                  : table + (sparse ? position : params_.page_size.divide(position)));
      cp_async_commit();
    };
    // A token's lists are short, so its consumers start on the queries as soon as they can.
    constexpr int before_send = C::key_lists ? 1 : lookahead - 1;
#pragma unroll 1
    for (int tile = 0; tile < before_send; ++tile) look_up(tile);
    const int first_end = C::key_lists ? params_.lists[0].end(split.request) : 0;
    send(split, count);
#pragma unroll 1
    for (int tile = before_send; tile < lookahead - 1; ++tile) look_up(tile);
    const PagedRows& rows = copies_keys ? params_.keys : params_.values;
    const RowLayout& layout = params_.layout;
    const CUtensorMap& map = layout.maps[copies_keys ? 0 : 1];
    const int first_line = split.rows.kv_head * static_cast<int>(rows.head_stride) / line_bytes;
    const uint64_t policy = params_.policy();
    const int tiles = params_.schedule.key_tiles(split.keys);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, state_.advance(params_.stages)) {
      look_up(tile + lookahead - 1);
      cp_async_wait<lookahead - 1>();
      const int position = first + tile * C::keys;
      const int found = has_entry(position) ? entry(tile) : -1;
      const LaneKey in_pages = C::key_lists ? LaneKey{} : LaneKey::of(params_, sparse, position, found);
      const auto [key, scales] = C::key_lists ? params_.listed_key(position, found, first_end)
                                              : ListedKey{in_pages.in(rows, split.rows.kv_head), nullptr};
      const bool valid = (key.valid >> lane_index() & 1) != 0;
      const int row = warp_ * producer_rows + lane_index();
      uint32_t row_offset = (state_.index * stage_rows + row) * layout.pitch;
      if (C::group_scales) row_offset += reinterpret_cast<uintptr_t>(key.data) & layout.kept_bits;
      Mbarrier& full = shared_.pipeline.full_barrier(state_);

      shared_.pipeline.producer_acquire(state_);
      if (C::group_scales && lane_index() < producer_rows) {
        shared_.row_offsets[state_.index][row] = row_offset;
        if (lane_index() > 0) full.arrive();
      }
      if (C::e8m0 && lane_index() < producer_rows) {
        const uint32_t to = shared_address(shared_.scales[state_.index][row]);
        cp_async_word(to, scales, valid ? 4 : 0);
        cp_async_word(to + 4, scales + 4, valid ? 4 : 0);
        full.arrive_on_cp_async();
      }
      if (lane_index() == 0) {
        reinterpret_cast<uint8_t*>(&shared_.masks[state_.index])[warp_] = copies_keys ? key.valid : 0xFF;
        full.arrive_expect_tx(__popc(key.valid) * params_.row_bytes);
      }
      __syncwarp();
      if (!valid) continue;
      const uint32_t to = shared_address(shared_.rows()) + row_offset;
      if (C::swizzles && layout.swizzled_bits != 0) {
        tma_load(to, map, {0, first_line, in_pages.offset, in_pages.page}, full, policy);
      } else {
        tma_load_bulk(to, key.data, params_.row_bytes, full, policy);
      }
    }
  }

  const Params& params_;
  SharedStorage<C>& shared_;
  int warp_;
  PipelineState<max_stages> state_;
};

template <class C>
__global__ void __maxnreg__(C::registers) decode_attention_kernel(const __grid_constant__ Params params) {
  auto& shared = tile_storage<SharedStorage<C>>();
  const int slices = C::is_mla ? latent_slices : params.decode.heads_per_block();
  const int warp = warp_index() - producer_warps;
  if (warp == C::max_slices - 1) shared.initialize(slices);
  if (C::swizzles && params.layout.swizzled_bits != 0 && threadIdx.x < (C::is_mla ? 1 : 2))
    prefetch_tensor_map(params.layout.maps[threadIdx.x]);
  griddepcontrol_wait();
  find_start(params, shared);
  if (warp < 0) return Producer<C>(params, shared).run();
  if (warp >= C::consumer_groups * slices) return;
  if (warp == 0 && lane_index() == 0) {
    const DecodeRangeIterator range(static_cast<int>(blockIdx.x), shared.start);
    params.publish(range.merge_task(params.schedule, params.decode));
  }
  Consumer<C> consumer(params, shared, warp);
  shared.splits.for_each([&](const Split& split) TURNOUT_INLINE { consumer.run(split); });
}

std::array<int64_t, 3> line_strides(const PagedRows& rows) {
  return {line_bytes, rows.row_stride, rows.page_stride};
}

/// Whether rows are whole lines of 128 bytes, at strides that a tensor map can hold.
bool has_lines(const AttentionProblem& problem, const PagedRows& rows, int row_bytes) {
  return row_bytes % line_bytes == 0 && problem.pages > 0 && can_map(line_strides(rows));
}

CUtensorMap map_of_lines(const AttentionProblem& problem, const PagedRows& rows, int row_bytes) {
  const int lines = problem.kv_heads * head_bytes(problem) / line_bytes;
  return swizzled_tensor_map(rows.data, {line_bytes, lines, problem.page_size, problem.pages},
                             line_strides(rows), {line_bytes, row_bytes / line_bytes, 1});
}

template <class C>
RowLayout layout_for(const AttentionCall& call, int row_bytes) {
  constexpr int vector_bits = line_bytes - vector_bytes;
  const AttentionProblem& problem = call.problem;
  if (C::swizzles && has_lines(problem, call.keys, row_bytes) &&
      (C::is_mla || has_lines(problem, call.values, row_bytes))) {
    RowLayout layout{.pitch = row_bytes | line_bytes, .swizzled_bits = vector_bits};
    layout.maps[0] = map_of_lines(problem, call.keys, row_bytes);
    if (!C::is_mla) layout.maps[1] = map_of_lines(problem, call.values, row_bytes);
    return layout;
  }
  if (C::group_scales && call.keys.row_stride / vector_bytes % 2 == 1)
    return {.pitch = round_up(row_bytes + vector_bits, line_bytes), .kept_bits = vector_bits};
  return {.pitch = row_bytes | vector_bytes};
}

template <class C>
void launch_for(const AttentionCall& call) {
  const AttentionProblem& problem = call.problem;
  StreamKSchedule schedule = StreamKSchedule::of(problem, call.requests, tile_of(problem), 1);
  int heads_per_block = heads_per_block_of(problem);
  const DecodeSchedule decode =
      DecodeSchedule::adapt(schedule, problem, heads_per_block, call.device.multiprocessors);
  const int row_bytes = heads_per_block * head_bytes(problem);
  const RowLayout layout = layout_for<C>(call, row_bytes);
  const int stage_bytes = stage_rows * layout.pitch;
  int stages = std::min(max_stages, pipeline_bytes / stage_bytes) / C::consumer_groups * C::consumer_groups;
  Params params{HopperParams::of(call, schedule), decode, row_bytes, stages, layout};
  params.partials.head_bits = std::countr_zero<unsigned>(heads_per_block);
  params.partials.transposed = !C::fp8;
  // Evict-first makes long MLA batches up to 4% slower. But it keeps a model's other data in L2, which saves
  // a layer of dense MLA 2 to 5 us at batch 32, and DeepSeek-V4's lists gain 3 to 8%.
  if (schedule.sparse && !C::e8m0) params.reads_once = false;
  launch<decode_attention_kernel<C>>(
      "launching the decode attention kernel",
      {schedule.blocks(), C::threads, sizeof(SharedStorage<C>) + stages * stage_bytes, call.stream,
       Start::early},
      params);
  if (decode.may_split()) launch_merge_partials(call, schedule, params.partials);
}

template <DType Type, CacheFormat Format>
void launch_for_format(const AttentionCall& call) {
  if (call.problem.kind != AttentionKind::paged) return launch_for<Config<Type, Format, true>>(call);
  if (call.problem.key_dim == 64) return launch_for<Config<Type, Format, false, 64>>(call);
  launch_for<Config<Type, Format, false, 128>>(call);
}

}  // namespace

void run(const AttentionCall& call) {
  if (call.problem.format == CacheFormat::e4m3_e8m0)
    return launch_for<Config<DType::fp16, CacheFormat::e4m3_e8m0, true, GroupedRow::group, true>>(call);
  if (call.problem.extra_start > 0)
    return launch_for<Config<DType::bf16, CacheFormat::plain, true, GroupedRow::group, true>>(call);
  if (call.problem.format == CacheFormat::e4m3_groups)
    return launch_for<Config<DType::fp16, CacheFormat::e4m3_groups, true>>(call);
  if (call.problem.format == CacheFormat::e4m3)
    return launch_for_format<DType::fp16, CacheFormat::e4m3>(call);
  with_dtype(call.problem.dtype, [&](auto type) { launch_for_format<type.value, CacheFormat::plain>(call); });
}

}  // namespace turnout::gpu::sm90::decode_attention
