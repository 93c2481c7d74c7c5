// Attention for requests of few query rows: paged decode, and MLA on a tensor-parallel rank.
//
// A tile is 16 query rows by 16 keys and values, or by 32 latent rows. Four warps gather, with one copy
// for each row, into a ring of up to 112 KiB. Each other warp multiplies one slice of those rows by
// mma: a KV head, or 128 of the latent's channels, whose scores it adds to the other warps'. FP8 codes are
// widened in registers, to fp16 whatever the queries' dtype, since that takes one instruction a pair. FP8
// latents have two crews of such warps, which take tiles in turn.
//
// Memory bounds it, so what counts besides is the instructions before the first copy and after the last.

#include "gpu/attention/sm90/decode/consumer.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::sm90::decode_attention {
namespace {

/// `ShareSearch` for `FlatShares`. All the block's threads call this. It synchronises them twice.
template <class C>
__device__ __forceinline__ void find_start(const Narrow& narrow, SharedStorage<C>& shared) {
  const Shares& shares = narrow.shares;
  const int each = ceil_div(shares.request_count, C::threads);
  int request = min(thread_index() * each, shares.request_count);
  int own = 0;
  FlatCost cost;
#pragma unroll 1
  for (int index = min(request + each, shares.request_count) - 1; index >= request; --index) {
    cost = narrow.flat.cost_of(shares, index);
    own += cost.total();
  }
  const int through = warp_inclusive_sum(own);
  if (lane_index() == warp_size - 1) shared.warp_totals[thread_index() / warp_size] = through;
  if (thread_index() == 0) shared.start.length = 0;
  __syncthreads();
  const int warp_total = lane_index() < C::threads / warp_size ? shared.warp_totals[lane_index()] : 0;
  const int total = warp_sum(warp_total);
  const int before = warp_sum(lane_index() < thread_index() / warp_size ? warp_total : 0) + through - own;
  const int share = narrow.flat.share_of(total);
  const int begin = share * static_cast<int>(blockIdx.x);
  if (int offset = begin - before; offset >= 0 && offset < own) {
    for (; offset >= cost.total(); cost = narrow.flat.cost_of(shares, ++request)) offset -= cost.total();
    shared.start = {request, offset, share, min(total - begin, share), cost};
  }
  __syncthreads();
}

/// A producer warp copies a quarter of a stage's rows. Values follow their keys there.
template <class C>
class Producer {
 public:
  __device__ Producer(const Narrow& narrow, SharedStorage<C>& shared)
      : narrow_(narrow), shared_(shared), warp_(warp_index()) {}

  __device__ __forceinline__ void run() {
    FlatWalk walk(static_cast<int>(blockIdx.x), shared_.start);
    Piece piece;
    uint32_t count = 0;
    for (; walk.next(narrow_.shares, narrow_.flat, piece); ++count) gather(piece, count);
    piece.rows.count = 0;
    send(piece, count);
  }

 private:
  __device__ void send(const Piece& piece, uint32_t count) {
    if (thread_index() != 0) return;
    shared_.channel.write(count, piece);
    shared_.channel.send(count);
  }

  /// A table's entry takes as long to come as a tile does, so they are fetched several tiles ahead.
  __device__ __forceinline__ void gather(const Piece& piece, uint32_t count) {
    const Gather& gather = narrow_;
    const int32_t* table = gather.shares.requests.pages_of(piece.request);
    const int first = piece.keys.begin + warp_ * producer_rows % C::keys + lane_index();
    const bool copies_keys = C::latent || warp_ * producer_rows < C::keys;
    const int end = lane_index() < producer_rows ? piece.keys.end : 0;
    const bool sparse = C::latent && gather.shares.sparse;
    const auto entry = [&](uint32_t tile) -> int& {
      return shared_.entries[tile % lookahead][thread_index()];
    };
    const auto look_up = [&](int tile) TURNOUT_INLINE {
      const int position = first + tile * C::keys;
      cp_async_if<4>(position < end, shared_address(&entry(tile)),
                     table + (sparse ? position : gather.page_size.divide(position)));
      cp_async_commit();
    };
#pragma unroll 1
    for (int tile = 0; tile < lookahead - 1; ++tile) look_up(tile);
    send(piece, count);
    const PagedRows& rows = copies_keys ? narrow_.keys : narrow_.values;
    const Landing& landing = narrow_.landing;
    const CUtensorMap& map = landing.maps[copies_keys ? 0 : 1];
    const int first_line = piece.rows.kv_head * static_cast<int>(rows.head_stride) / block_row_bytes;
    const uint64_t policy = narrow_.policy();
    const int tiles = gather.shares.key_tiles(piece.keys);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, at_.advance(narrow_.stages)) {
      look_up(tile + lookahead - 1);
      cp_async_wait<lookahead - 1>();
      const int position = first + tile * C::keys;
      const OwnKey key = OwnKey::of(gather, sparse, position, position < end ? entry(tile) : -1);
      const uint8_t* from = rows.row(key.page, key.offset, piece.rows.kv_head);
      const int row = warp_ * producer_rows + lane_index();
      uint32_t place = (at_.index * stage_rows + row) * landing.pitch;
      if (C::grouped) place += reinterpret_cast<uintptr_t>(from) & landing.kept_bits;
      Mbarrier& full = shared_.full[at_.index];

      shared_.empty[at_.index].wait(at_.phase ^ 1);
      if (C::grouped && lane_index() < producer_rows) {
        shared_.places[at_.index][row] = place;
        if (lane_index() > 0) full.arrive();
      }
      if (lane_index() == 0) {
        reinterpret_cast<uint8_t*>(&shared_.masks[at_.index])[warp_] = copies_keys ? key.present : 0xFF;
        full.arrive_expect_tx(__popc(key.present) * narrow_.row_bytes);
      }
      __syncwarp();
      if ((key.present >> lane_index() & 1) == 0) continue;
      const uint32_t to = shared_address(shared_.rows()) + place;
      if (C::swizzles && landing.swizzled_bits != 0) {
        tma_load(to, map, {0, first_line, key.offset, key.page}, full, policy);
      } else {
        tma_load_bulk(to, from, narrow_.row_bytes, full, policy);
      }
    }
  }

  const Narrow& narrow_;
  SharedStorage<C>& shared_;
  int warp_;
  StageCursor at_;
};

template <class C>
__global__ void __maxnreg__(C::registers) narrow_kernel(const __grid_constant__ Narrow narrow) {
  auto& shared = tile_storage<SharedStorage<C>>();
  const int slices = C::latent ? latent_slices : narrow.flat.span();
  const int warp = warp_index() - producer_warps;
  if (warp == C::most_slices - 1) shared.initialize(slices);
  if (C::swizzles && narrow.landing.swizzled_bits != 0 && threadIdx.x < (C::latent ? 1 : 2))
    prefetch_tensor_map(narrow.landing.maps[threadIdx.x]);
  find_start(narrow, shared);
  if (warp < 0) return Producer<C>(narrow, shared).run();
  if (warp >= C::crews * slices) return;
  if (warp == 0 && lane_index() == 0) {
    const FlatWalk walk(static_cast<int>(blockIdx.x), shared.start);
    narrow.record(walk.cut(narrow.shares, narrow.flat));
  }
  Consumer<C> consumer(narrow, shared, warp);
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE { consumer.run(piece); });
}

std::array<int64_t, 3> line_strides(const PagedRows& rows) {
  return {block_row_bytes, rows.row_stride, rows.page_stride};
}

/// Whether rows are whole lines of 128 bytes, at strides that a tensor map can hold.
bool has_lines(const AttentionProblem& problem, const PagedRows& rows, int row_bytes) {
  return row_bytes % block_row_bytes == 0 && problem.pages > 0 && can_map(line_strides(rows));
}

CUtensorMap map_of_lines(const AttentionProblem& problem, const PagedRows& rows, int row_bytes) {
  const int lines = problem.kv_heads * head_bytes(problem) / block_row_bytes;
  return swizzled_tensor_map(rows.data, {block_row_bytes, lines, problem.page_size, problem.pages},
                             line_strides(rows), {block_row_bytes, row_bytes / block_row_bytes, 1});
}

template <class C>
Landing landing_for(const AttentionCall& call, int row_bytes) {
  constexpr int chunk_bits = block_row_bytes - chunk_bytes;
  const AttentionProblem& problem = call.problem;
  if (C::swizzles && has_lines(problem, call.keys, row_bytes) &&
      (C::latent || has_lines(problem, call.values, row_bytes))) {
    Landing landing{.pitch = row_bytes | block_row_bytes, .swizzled_bits = chunk_bits};
    landing.maps[0] = map_of_lines(problem, call.keys, row_bytes);
    if (!C::latent) landing.maps[1] = map_of_lines(problem, call.values, row_bytes);
    return landing;
  }
  if (C::grouped && call.keys.row_stride / chunk_bytes % 2 == 1)
    return {.pitch = round_up(row_bytes + chunk_bits, block_row_bytes), .kept_bits = chunk_bits};
  return {.pitch = row_bytes | chunk_bytes};
}

template <class C>
void launch_for(const AttentionCall& call) {
  const AttentionProblem& problem = call.problem;
  Shares shares = Shares::of(problem, call.requests, tile_of(problem), 1);
  int span = span_of(problem);
  const FlatShares flat = FlatShares::adopt(shares, problem, span, call.device.multiprocessors);
  const int row_bytes = span * head_bytes(problem);
  const Landing landing = landing_for<C>(call, row_bytes);
  const int stage_bytes = stage_rows * landing.pitch;
  int stages = std::min(most_stages, ring_bytes / stage_bytes) / C::crews * C::crews;
  Narrow narrow{Attention::of(call, shares), flat, row_bytes, stages, landing};
  narrow.partials.span_bits = std::countr_zero<unsigned>(span);
  narrow.partials.transposed = !C::coded;
  // Evict-first makes long MLA batches 4% slower, and paged ones 1% faster.
  if (C::latent) narrow.reads_once = false;
  launch<narrow_kernel<C>>("launching the narrow attention kernel",
                           {shares.blocks(), C::threads, sizeof(SharedStorage<C>) + stages * stage_bytes,
                            call.stream, Start::after_previous},
                           narrow);
  if (flat.may_cut()) launch_merge_partials(call, shares, narrow.partials);
}

template <DType Type, CacheFormat Format>
void launch_for_format(const AttentionCall& call) {
  if (call.problem.kind != AttentionKind::paged) return launch_for<Config<Type, Format, true>>(call);
  if (call.problem.key_dim == 64) return launch_for<Config<Type, Format, false, 64>>(call);
  launch_for<Config<Type, Format, false, 128>>(call);
}

}  // namespace

void run(const AttentionCall& call) {
  if (call.problem.format == CacheFormat::e4m3_groups)
    return launch_for<Config<DType::fp16, CacheFormat::e4m3_groups, true>>(call);
  if (call.problem.format == CacheFormat::e4m3)
    return launch_for_format<DType::fp16, CacheFormat::e4m3>(call);
  with_dtype(call.problem.dtype, [&](auto type) { launch_for_format<type.value, CacheFormat::plain>(call); });
}

}  // namespace turnout::gpu::sm90::decode_attention
