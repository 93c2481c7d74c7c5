// Latent attention, dense and sparse: they differ only in where a key's row is looked up.
//
// A tile is 64 query rows (tokens x heads) by 64 keys. One warpgroup gathers, and widens an FP8 cache. A 64 x
// 512 output takes half the registers, so two warpgroups hold half the columns each. The first also scores,
// and hands its weights to the second thread by thread, as they lie in its registers.
//
// Shared memory holds the queries and two stages of keys, 72 KiB each at latent 512, and 9 KiB for the
// hand-over. Memory bounds it up to 64 rows a request, and the tensor cores from there.
#include "gpu/runtime/launch.h"
#include "gpu/sm90/attention/epilogue.cuh"

namespace turnout::gpu::sm90::mla {
namespace {

constexpr int producer_registers = 120;
constexpr int scorer_registers = 208;
constexpr int summer_registers = 176;

constexpr int keys = tile.keys;
constexpr int steps = keys / 16;

template <DType Type, int Latent>
struct Config {
  static constexpr DType type = Type;
  static constexpr int latent = Latent;
  static constexpr int latent_blocks = Latent / 64;
  static constexpr int stages = Latent == 512 ? 2 : 4;
  using Rows = Tile<keys, latent_blocks + max_rope / 64>;
  /// A warpgroup's half of the output.
  using Sums = float[Latent / 4];
};

/// One tile's weights with the factors that go before them, or a piece's last factors alone.
struct Handover {
  uint4 weights[steps][warpgroup_size];
  RowFactors factors[warpgroup_size];
  Barrier full;
  Barrier empty;
};

template <class C>
struct SharedStorage {
  typename C::Rows queries;
  typename C::Rows keys[C::stages];
  Handover handover;
  KeyMask<mla::keys> masks[C::stages];
  FullBarrier full[C::stages];
  EmptyBarrier empty[C::stages];
  PieceChannel channel;
  ShareSearch<attention_threads> search;

  __device__ void initialize() {
    for (int stage = 0; stage < C::stages; ++stage) {
      full[stage].initialize();
      empty[stage].initialize(consumer_warp_count);
    }
    handover.full.initialize(warpgroup_size);
    handover.empty.initialize(warpgroup_size);
    channel.initialize(consumer_warp_count);
    publish_barriers();
  }
};

template <class C>
struct Loader {
  using Rows = typename C::Rows;
  static constexpr int lag = 0;

  const Attention& attention;
  SharedStorage<C>& shared;
  RingCursor<C::stages> at = {};

  static __device__ int own_key_row() { return Rows::own_row(); }

  __device__ void load_queries(const Piece& piece) {
    shared.queries.template copy<0, C::latent_blocks>(
        own_query(attention.gather, piece.rows, Rows::own_row()), 2 * attention.key_dim);
  }

  __device__ __forceinline__ void step(const Piece& /*piece*/, const OwnKey& key, bool /*starts*/,
                                       bool /*finishes*/) {
    shared.empty[at.index].wait(at.parity ^ 1);
    shared.masks[at.index].set(key.present);
    attention.key_boxes.fetch<C::latent_blocks>(shared.keys[at.index], attention.keys, attention.key_dim, key,
                                                0, shared.full[at.index], attention.policy());
    at.advance();
  }
};

/// Shared memory has no room for a third tile, so the next one's FP8 codes wait in registers.
template <class C, bool Grouped>
struct Fp8Loader : Loader<C> {
  using Rows = typename C::Rows;
  static constexpr int lag = 1;
  static constexpr int row_groups = Rows::warp_rows / Rows::staged_rows;
  static constexpr int last = C::latent_blocks;

  /// By block. The last is the rope's codes, or the latent's scales if `Grouped`.
  uint4 held[row_groups][last + 1] = {};
  OwnRow held_row = {};

  __device__ __forceinline__ void step(const Piece& /*piece*/, const OwnKey& key, bool /*starts*/,
                                       bool finishes) {
    const OwnRow next = key.in(this->attention.keys);
    if (finishes) prefetch(next);
    if (finishes) finish();
    held_row = next;
    const int column = lane_index() % 4 * chunk_bytes;
    const uint64_t policy = this->attention.policy();
#pragma unroll
    for (int group = 0; group < row_groups; ++group) {
      const int row = group * Rows::staged_rows + lane_index() / 4;
      const uint8_t* from = held_row.of_lane(row);
      const bool present = (held_row.present >> row & 1) != 0;
#pragma unroll
      for (int block = 0; block < last; ++block)
        held[group][block] = load_or_zero(present, from + 64 * block + column, policy);
      held[group][last] = Grouped ? load_or_zero(present, from + GroupedRow::scales_offset, policy)
                                  : load_or_zero(present && C::latent + column < this->attention.key_dim,
                                                 from + C::latent + column, policy);
    }
  }

  /// So that the loads, which can start only once the registers are free, find their bytes in L2.
  __device__ __forceinline__ void prefetch(OwnRow next) const {
    const int bytes = Grouped ? GroupedRow::rope_offset + 2 * (this->attention.key_dim - C::latent)
                              : this->attention.key_dim;
    if ((next.present >> lane_index() & 1) == 0) return;
#pragma unroll
    for (int line = 0; line < last / 2 + 2; line += 2)
      prefetch_to_l2(next.data + min((line + lane_index() / Rows::warp_rows) * block_row_bytes, bytes - 1));
  }

  __device__ __forceinline__ void finish() {
    auto& shared = this->shared;
    const int stage = this->at.index;
    shared.empty[stage].wait(this->at.parity ^ 1);
    if constexpr (Grouped) {
      shared.keys[stage].template copy<last>({held_row.data + GroupedRow::rope_offset, held_row.present},
                                             2 * (this->attention.key_dim - C::latent),
                                             this->attention.policy());
    }
    shared.full[stage].arrive_after_copies();
    shared.masks[stage].set(held_row.present);
#pragma unroll
    for (int group = 0; group < row_groups; ++group) {
      const uint32_t scales[4] = {held[group][last].x, held[group][last].y, held[group][last].z,
                                  held[group][last].w};
#pragma unroll
      for (int block = 0; block < (Grouped ? last : last + 1); ++block) {
        shared.keys[stage].template store_widened<C::type, Grouped>(
            group * Rows::staged_rows, block, held[group][block], __uint_as_float(scales[block / 2 % 4]));
      }
    }
    publish_stores();
    shared.full[stage].arrive_after_stores();
    this->at.advance();
  }
};

template <class C>
__device__ __forceinline__ void score_and_sum(const Attention& attention, SharedStorage<C>& shared) {
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  Handover& handover = shared.handover;
  RingCursor<C::stages> at;
  uint32_t handed = 0;
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
    const int tiles = uniform(attention.gather.shares.key_tiles(piece.keys));
    Softmax<keys> softmax(attention, piece, warp_row());
    typename C::Sums sums = {};
    if (tiles == 0) shared.channel.release();
    for (int left = tiles; left > 0; --left, at.advance(), handed ^= 1) {
      typename Softmax<keys>::Scores scores = {};
      shared.full[at.index].wait(at.parity);

      multiply_rows<C::type>(scores, shared.queries, 0, shared.keys[at.index]);
      const KeyMask<keys> mask = shared.masks[at.index];
      handover.empty.wait(handed ^ 1);
      wgmma_wait<0>();
      pin(scores);
      const RowFactors factors = softmax.template prepare<false>(attention, scores, mask);
      factors.apply(sums);
      pin(sums);
      const uint64_t values = shared.keys[at.index].columns_operand();
      uint32_t weights[steps][4];
      // Each product runs under the next one's exponentials.
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        softmax.exponentiate(scores, step);
        softmax.template pack<C::type>(scores, step, weights[step]);
        handover.weights[step][thread] = {weights[step][0], weights[step][1], weights[step][2],
                                          weights[step][3]};
        if (step == steps - 1) {
          handover.factors[thread] = factors;
          handover.full.arrive();
        }
        pin(weights[step]);
        wgmma_fence();
        wgmma_transposed<C::type>(sums, weights[step], advanced(values, step * 16 * block_row_bytes));
      }
      wgmma_commit();
      if (left == 1) shared.channel.release();
      wgmma_wait<0>();
      pin(sums);
      shared.empty[at.index].release();
    }
    float lses[2];
    const RowFactors factors = softmax.finish(attention.value_scale.of(0), lses);
    handover.empty.wait(handed ^ 1);
    handover.factors[thread] = factors;
    handover.full.arrive();
    handed ^= 1;
    store_piece<C::type>(attention, piece, warp_row(), 0, sums, factors, lses);
  });
}

template <class C>
__device__ __forceinline__ void sum_second_half(const Attention& attention, SharedStorage<C>& shared) {
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  Handover& handover = shared.handover;
  RingCursor<C::stages> at;
  uint32_t handed = 0;
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
    const int tiles = uniform(attention.gather.shares.key_tiles(piece.keys));
    shared.channel.release();
    typename C::Sums sums = {};
    for (int left = tiles; left > 0; --left, at.advance(), handed ^= 1) {
      shared.full[at.index].wait(at.parity);

      handover.full.wait(handed);
      uint32_t weights[steps][4];
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        const uint4 words = handover.weights[step][thread];
        memcpy(weights[step], &words, sizeof words);
      }
      const RowFactors factors = handover.factors[thread];
      factors.apply(sums);
      pin(sums);
      pin(weights);
      const uint64_t values = shared.keys[at.index].columns_operand(C::latent_blocks / 2);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps; ++step)
        wgmma_transposed<C::type>(sums, weights[step], advanced(values, step * 16 * block_row_bytes));
      wgmma_commit();
      handover.empty.arrive();
      wgmma_wait<0>();
      pin(sums);
      shared.empty[at.index].release();
    }
    handover.full.wait(handed);
    const RowFactors factors = handover.factors[thread];
    handover.empty.arrive();
    handed ^= 1;
    store_piece<C::type>(attention, piece, warp_row(), C::latent / 2, sums, factors, nullptr);
  });
}

template <class C>
__device__ __forceinline__ void gather_rows(const Attention& attention, SharedStorage<C>& shared) {
  const auto produce_with = [&](auto loader) TURNOUT_INLINE {
    produce(attention.gather, shared.search.start(), shared.channel, loader);
  };
  if (attention.format == CacheFormat::plain) {
    produce_with(Loader<C>{attention, shared});
  } else if (attention.format == CacheFormat::e4m3) {
    produce_with(Fp8Loader<C, false>{{attention, shared}});
  } else if constexpr (C::latent == GroupedRow::latent && C::type == DType::bf16) {
    produce_with(Fp8Loader<C, true>{{attention, shared}});
  }
}

template <class C>
__global__ void __launch_bounds__(attention_threads, 1)
    mla_kernel(const __grid_constant__ Attention attention) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == attention_threads - 1) shared.initialize();

  shared.search.run(attention.gather.shares);
  const int warpgroup = warp_index() / warpgroup_warps;
  if (warpgroup == 0) {
    shrink_registers<producer_registers>();
    gather_rows(attention, shared);
  } else if (warpgroup == 1) {
    grow_registers<scorer_registers>();
    score_and_sum(attention, shared);
  } else {
    grow_registers<summer_registers>();
    if (threadIdx.x == attention_threads - 1) attention.record_cut(shared.search.start());
    sum_second_half(attention, shared);
  }
}

template <class C>
void launch_for(const AttentionCall& call) {
  static_assert(sizeof(SharedStorage<C>) <= hopper_shared_bytes);
  const Attention attention = Attention::of(call, tile);
  const Shares& shares = attention.gather.shares;
  launch<mla_kernel<C>>(
      "launching the MLA kernel",
      {shares.blocks(), attention_threads, sizeof(SharedStorage<C>), call.stream, Start::after_previous},
      attention);
  launch_merge_partials(call, shares, attention.partials.transposed);
}

}  // namespace

void run(const AttentionCall& call) {
  with_dtype(call.problem.dtype, [&](auto type) {
    if (call.problem.value_dim == 512) return launch_for<Config<type.value, 512>>(call);
    launch_for<Config<type.value, 256>>(call);
  });
}

}  // namespace turnout::gpu::sm90::mla
