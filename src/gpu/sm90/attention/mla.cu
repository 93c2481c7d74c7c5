// Latent attention, dense and sparse: they differ only in where a key's row is looked up.
//
// A tile is 64 query rows (tokens x heads) by 64 keys. One warpgroup gathers, and widens an FP8 cache. A 64 x
// 512 output takes half the registers, so two warpgroups hold half the columns each. The first also scores,
// and hands its weights to the second thread by thread, as they lie in its registers.
//
// A cache with four scales a key is widened under the power of two of each scale, which is exact. What is
// left of a scale would have to be rounded, and spoil large scores, so a tile with any takes a slow path:
// `Remainders`.
//
// Shared memory holds the queries and two stages of keys, 72 KiB each at latent 512, and 9 KiB for the
// hand-over. Memory bounds it up to 64 rows a request, and the tensor cores from there.
#include "gpu/sm90/attention/epilogue.cuh"
#include "gpu/sm90/attention/remainders.cuh"

namespace turnout::gpu::sm90::mla {
namespace {

constexpr int producer_registers = 120;
constexpr int scorer_registers = 208;
constexpr int summer_registers = 176;

/// Only a `Careful` kernel joins segments, and keeps a bad value from the rows that mask it. The code for
/// that costs a short call 2 us, even unused.
template <DType Type, int Latent, bool Careful = true, bool Grouped = false>
struct Config {
  static constexpr bool careful = Careful;
  static constexpr bool grouped = Grouped;
  static constexpr DType type = Type;
  static constexpr int latent = Latent;
  static constexpr int latent_blocks = Latent / 64;
  static constexpr int stages = Latent == 512 ? 2 : 4;
  /// The blocks that the second warpgroup sums. The scorer sums the rest of the latent's.
  static constexpr int late_blocks = latent_blocks / 2;
  using Rows = Tile<keys, latent_blocks + max_rope / 64>;
  /// A warpgroup's half of the output.
  using Sums = float[Latent / 4];
};

/// One tile's weights with the factors that go before them, or a piece's last factors with its log-sum-exps
/// in place of weights.
struct Handover {
  uint4 weights[steps][warpgroup_size];
  RowFactors quad_factors[warpgroup_size / 4];
  Barrier full;
  Barrier empty;

  [[nodiscard]] __device__ RowFactors factors(uint32_t thread) const { return quad_factors[thread / 4]; }
  __device__ void set(uint32_t thread, RowFactors factors) {
    if (thread % 4 == 0) quad_factors[thread / 4] = factors;
  }
};

template <class C>
struct SharedStorage {
  typename C::Rows queries;
  typename C::Rows keys[C::stages];
  Handover handover;
  /// For the scorer's blocks and the rope's, which are filled again while the `late` ones are still in use.
  KeyRing<C::stages, mla::keys> ring;
  Ring<C::stages> late;
  PieceChannel channel;
  ShareSearch<attention_threads> search;
  /// Unused unless `C::grouped`.
  Remainders remainders[C::stages];

  __device__ void initialize() {
    ring.initialize(warpgroup_size);
    late.initialize(warpgroup_size);
    handover.full.initialize(warpgroup_size);
    handover.empty.initialize(warpgroup_size);
    channel.initialize();
    publish_barriers();
  }
};

template <class C>
struct Loader {
  using Rows = typename C::Rows;
  static constexpr int lag = 0;

  const Wide& attention;
  SharedStorage<C>& shared;
  RingCursor<C::stages> at = {};

  static __device__ int own_key_row() { return Rows::own_row(); }

  __device__ void load_queries(const Piece& piece) {
    shared.queries.template copy<C::latent_blocks>(own_query(attention, piece.rows, Rows::own_row()),
                                                   2 * attention.problem.key_dim);
  }

  __device__ __forceinline__ void step(const Piece& /*piece*/, const OwnKey& key, bool /*starts*/,
                                       bool /*finishes*/) {
    shared.ring.empty[at.index].wait(at.parity ^ 1);
    shared.ring.masks[at.index].set(key.present);
    fetch<C::late_blocks, Rows::blocks>(key, shared.ring.full[at.index]);
    shared.late.empty[at.index].wait(at.parity ^ 1);
    fetch<0, C::late_blocks>(key, shared.late.full[at.index]);
    at.advance();
  }

  template <int First, int End>
  __device__ __forceinline__ void fetch(const OwnKey& key, Barrier& full) {
    attention.key_boxes.fetch<C::latent_blocks, First, End>(
        shared.keys[at.index], attention.keys, attention.problem.key_dim, key, 0, full, attention.policy());
  }
};

/// Shared memory has no room for a third tile, so FP8 codes wait in registers: half a tile's are on their way
/// while the other half's are widened.
template <class C>
struct Fp8Loader : Loader<C> {
  using Rows = typename C::Rows;
  static constexpr int lag = 1;
  static constexpr int last = C::latent_blocks;
  static constexpr int coded_blocks = C::grouped ? last : last + 1;
  static_assert(Rows::warp_rows == 2 * Rows::staged_rows);

  /// By block. The last is the rope's codes, or the latent's scales if `C::grouped`.
  uint4 held[2][last + 1] = {};
  OwnRow held_row = {};

  /// A wait for one load is a wait for all, so each half is used once before the other's loads start.
  __device__ __forceinline__ void step(const Piece& /*piece*/, const OwnKey& key, bool /*starts*/,
                                       bool finishes) {
    const OwnRow next = key.in(this->attention.keys);
    if (!finishes) {
      prefetch(next);
      held_row = next;
      return load(0);
    }
    load(1);
    prefetch(next);
    begin_stage();
    set_remainders(0);
    widen(0, 0, coded_blocks);
    // The second half is first used here: by its scales, or if it has none, by its first block.
    set_remainders(1);
    constexpr int early = C::grouped ? 0 : 1;
    widen(1, 0, early);
    // Each wait returns at once. Its branch keeps ptxas from moving the loads.
    wait_for_stage();
    held_row = next;
    load(0);
    wait_for_stage();
    widen(1, early, coded_blocks);
    publish_stores();
    this->shared.ring.full[this->at.index].arrive();
    this->shared.late.full[this->at.index].arrive();
    this->at.advance();
  }

  __device__ __forceinline__ void load(int half) {
    const int column = lane_index() % 4 * chunk_bytes;
    const uint64_t policy = this->attention.policy();
    const int row = half * Rows::staged_rows + lane_index() / 4;
    const uint8_t* from = held_row.of_lane(row);
    const bool present = (held_row.present >> row & 1) != 0;
#pragma unroll
    for (int block = 0; block < last; ++block)
      held[half][block] = load_or_zero(present, from + 64 * block + column, policy);
    held[half][last] = C::grouped
                           ? load_or_zero(present, from + GroupedRow::scales_offset, policy)
                           : load_or_zero(present && C::latent + column < this->attention.problem.key_dim,
                                          from + C::latent + column, policy);
  }

  /// So that the loads, which can start only once the registers are free, find their bytes in L2.
  __device__ __forceinline__ void prefetch(OwnRow next) const {
    const int bytes =
        C::grouped ? grouped_row_bytes(this->attention.problem.key_dim) : this->attention.problem.key_dim;
    if ((next.present >> lane_index() & 1) == 0) return;
#pragma unroll
    for (int line = 0; line < last / 2 + 2; line += 2)
      prefetch_to_l2(next.data + min((line + lane_index() / Rows::warp_rows) * block_row_bytes, bytes - 1));
  }

  __device__ void wait_for_stage() { this->shared.late.empty[this->at.index].wait(this->at.parity ^ 1); }

  __device__ __forceinline__ void begin_stage() {
    auto& shared = this->shared;
    const int stage = this->at.index;
    shared.ring.empty[stage].wait(this->at.parity ^ 1);
    wait_for_stage();
    if constexpr (C::grouped) {
      // As if the latent's values came before the rope's.
      constexpr int shift = 2 * C::latent - GroupedRow::rope_offset;
      shared.keys[stage].template copy<0, last>({held_row.data - shift, held_row.present},
                                                2 * this->attention.problem.key_dim,
                                                this->attention.policy());
    }
    shared.ring.full[stage].arrive_after_copies();
    shared.late.full[stage].arrive();
    shared.ring.masks[stage].set(held_row.present);
  }

  __device__ __forceinline__ void set_remainders(int half) {
    if constexpr (C::grouped) {
      const int key =
          thread_index() / warp_size * Rows::warp_rows + half * Rows::staged_rows + lane_index() / 4;
      this->shared.remainders[this->at.index].set(key, held[half][last]);
    }
  }

  __device__ __forceinline__ void widen(int half, int first_block, int end_block) {
    const uint32_t scales[4] = {held[half][last].x, held[half][last].y, held[half][last].z,
                                held[half][last].w};
#pragma unroll
    for (int block = first_block; block < end_block; ++block) {
      const uint32_t powers = Remainders::powers_of(scales[block / 2 % 4]);
      this->shared.keys[this->at.index].store_widened(
          half * Rows::staged_rows, block, held[half][block], [&](uint32_t word, int part) TURNOUT_INLINE {
            const uint32_t codes = e4m3_pair<C::type>(word, part);
            return C::grouped ? Pair<C::type>::multiply(codes, powers) : codes;
          });
    }
  }
};

/// Over the blocks from `First` up to `End`.
template <class C, int First, int End>
__device__ __forceinline__ void start_scores(Scores& scores, SharedStorage<C>& shared, int stage, bool adds) {
  const uint64_t left = shared.queries.rows_operand();
  const uint64_t right = shared.keys[stage].rows_operand();
  wgmma_fence();
#pragma unroll
  for (int step = 4 * First; step < 4 * End; ++step) {
    const int bytes = C::Rows::step_bytes(step);
    wgmma_shared<C::type>(scores, advanced(left, bytes), advanced(right, bytes), adds || step > 4 * First);
  }
}

/// Scores each group from `Group` on, and starts on the rope.
template <class C, int Group = 0>
__device__ __forceinline__ void score_by_groups(Scores& scores, SharedStorage<C>& shared, int stage) {
  start_scores<C, 2 * Group, 2 * Group + (Group < Remainders::groups ? 2 : 1)>(scores, shared, stage,
                                                                               Group > 0);
  if constexpr (Group < Remainders::groups) {
    wgmma_commit();
    float4 ratios[steps];
#pragma unroll
    for (int step = 0; step < steps; ++step) ratios[step] = shared.remainders[stage].of(Group, step);
    wgmma_wait<0>();
    pin(scores);
#pragma unroll
    for (int step = 0; step < steps; ++step) Remainders::apply(ratios[step], scores, step);
    pin(scores);
    score_by_groups<C, Group + 1>(scores, shared, stage);
  }
}

/// Starts to add 16 keys' values to one of the `Parts` of a warpgroup's sums.
template <class C, int Parts>
__device__ __forceinline__ void start_sums(typename C::Sums& sums, int part, const uint32_t (&weights)[4],
                                           uint64_t values, int step) {
  constexpr int count = C::latent / 4 / Parts;
  wgmma_transposed<C::type>(reinterpret_cast<float(&)[count]>(sums[part * count]), weights,
                            advanced(values, step * 16 * block_row_bytes + 2 * part * C::Rows::block_bytes));
}

/// ptxas serialises the products of sums that have two shapes, unless they lie in memory in between.
template <int Count>
__device__ __forceinline__ void reshape(float (&sums)[Count]) {
  volatile float memory[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) memory[i] = sums[i];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] = memory[i];
}

/// Calls `body(by_groups, left)` as each of a piece's tiles becomes `full`. From the first with a remainder
/// on, the constant `by_groups` is true.
template <class C, class Body>
__device__ __forceinline__ void for_each_tile(const SharedStorage<C>& shared, Barrier (&full)[C::stages],
                                              RingCursor<C::stages>& at, int left, typename C::Sums& sums,
                                              Body body) {
  for (; left > 0; --left, at.advance()) {
    full[at.index].wait(at.parity);
    if (C::grouped && shared.remainders[at.index].any()) break;
    body(std::false_type{}, left);
  }
  if constexpr (C::grouped) {
    if (__builtin_expect(left == 0, 1)) return;
    reshape(sums);
    for (; left > 0; --left, at.advance()) {
      full[at.index].wait(at.parity);
      body(std::true_type{}, left);
    }
    reshape(sums);
  }
}

/// Within its warpgroup. With two paths there is no register to keep it in.
template <class C>
__device__ __forceinline__ uint32_t own_thread() {
  return (C::grouped ? thread_index_anew() : threadIdx.x) % warpgroup_size;
}

/// The scorer's half, which is the second, stores the log-sum-exps.
template <class C>
__device__ __forceinline__ void finish_half(const Wide& attention, const Piece& piece, int first_column,
                                            typename C::Sums& sums, RowFactors factors, float (&lses)[2]) {
  const auto store = [&](RowFactors last) TURNOUT_INLINE {
    store_piece<C::type>(attention, piece, warp_row(), first_column, sums, last,
                         first_column > 0 ? lses : nullptr);
  };
  if constexpr (C::careful) {
    finish_piece<attention_threads>(attention, piece, warp_row(), first_column, sums, factors, lses, store);
  } else {
    store(factors);
  }
}

template <class C>
__device__ __forceinline__ void score_and_sum(const Wide& attention, SharedStorage<C>& shared) {
  Handover& handover = shared.handover;
  RingCursor<C::stages> at;
  uint32_t handed = 0;
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
    const int tiles = uniform(attention.shares.key_tiles(piece.keys));
    Softmax<keys, C::type> softmax(attention, piece, warp_row());
    typename C::Sums sums = {};
    if (tiles == 0) shared.channel.release();
    for_each_tile(shared, shared.ring.full, at, tiles, sums, [&](auto by_groups, int left) TURNOUT_INLINE {
      Scores scores = {};
      if constexpr (by_groups.value) {
        shared.late.full[at.index].wait(at.parity);
        score_by_groups(scores, shared, at.index);
      } else {
        start_scores<C, C::late_blocks, C::Rows::blocks>(scores, shared, at.index, false);
        shared.late.full[at.index].wait(at.parity);
        start_scores<C, 0, C::late_blocks>(scores, shared, at.index, true);
      }
      wgmma_commit();
      const KeyMask<keys> mask = shared.ring.masks[at.index];
      const uint32_t thread = own_thread<C>();
      handover.empty.wait(handed ^ 1);
      wgmma_wait<0>();
      pin(scores);
      const RowFactors factors = softmax.template prepare<false>(attention, scores, mask);
      factors.apply(sums);
      pin(sums);
      const uint64_t values = shared.keys[at.index].columns_operand(C::late_blocks);
      constexpr int own_groups = by_groups.value ? 2 : 1;
      uint32_t weights[steps][own_groups][4];
      // Each product runs under the next one's exponentials.
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        softmax.exponentiate(scores, step);
        uint32_t theirs[4];
        if constexpr (by_groups.value) {
          const Remainders& ratios = shared.remainders[at.index];
          ratios.apply(ratios.of(3, step), scores, step);
          softmax.pack(scores, step, weights[step][1]);
          ratios.apply(ratios.of(2, step), scores, step);
          softmax.pack(scores, step, weights[step][0]);
          ratios.apply(ratios.of(1, step), scores, step);
        } else {
          softmax.pack(scores, step, weights[step][0]);
        }
        softmax.pack(scores, step, theirs);
        handover.weights[step][thread] = {theirs[0], theirs[1], theirs[2], theirs[3]};
        if (step == steps - 1) {
          handover.set(thread, factors);
          handover.full.arrive();
        }
        pin(weights[step]);
        wgmma_fence();
#pragma unroll
        for (int group = 0; group < own_groups; ++group)
          start_sums<C, own_groups>(sums, group, weights[step][group], values, step);
      }
      wgmma_commit();
      if (left == 1) shared.channel.release();
      wgmma_wait<0>();
      pin(sums);
      shared.ring.empty[at.index].arrive();
      handed ^= 1;
    });
    float lses[2];
    const RowFactors factors =
        softmax.finish(attention, piece, warp_row(), attention.value_scale.of(0), lses);
    const uint32_t thread = own_thread<C>();
    handover.empty.wait(handed ^ 1);
    handover.set(thread, factors);
    if constexpr (C::careful) handover.weights[0][thread] = {bits_of(lses[0]), bits_of(lses[1]), 0, 0};
    handover.full.arrive();
    handed ^= 1;
    finish_half<C>(attention, piece, C::latent / 2, sums, factors, lses);
  });
}

template <class C>
__device__ __forceinline__ void sum_late_half(const Wide& attention, SharedStorage<C>& shared) {
  Handover& handover = shared.handover;
  RingCursor<C::stages> at;
  uint32_t handed = 0;
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
    const int tiles = uniform(attention.shares.key_tiles(piece.keys));
    shared.channel.release();
    typename C::Sums sums = {};
    for_each_tile(shared, shared.late.full, at, tiles, sums,
                  [&](auto by_groups, int /*left*/) TURNOUT_INLINE {
                    const uint32_t thread = own_thread<C>();
                    handover.full.wait(handed);
                    uint32_t weights[steps][4];
#pragma unroll
                    for (int step = 0; step < steps; ++step) {
                      const uint4 words = handover.weights[step][thread];
                      memcpy(weights[step], &words, sizeof words);
                    }
                    handover.factors(thread).apply(sums);
                    constexpr int own_groups = by_groups.value ? 2 : 1;
                    const auto start_group = [&](int group) TURNOUT_INLINE {
                      pin(sums);
                      pin(weights);
                      const uint64_t values = shared.keys[at.index].columns_operand();
                      wgmma_fence();
#pragma unroll
                      for (int step = 0; step < steps; ++step)
                        start_sums<C, own_groups>(sums, group, weights[step], values, step);
                      wgmma_commit();
                    };
                    start_group(own_groups - 1);
                    handover.empty.arrive();
                    wgmma_wait<0>();
                    if constexpr (by_groups.value) {
                      pin(weights);
#pragma unroll
                      for (int step = 0; step < steps; ++step) {
                        const float4 ratios = shared.remainders[at.index].of(0, step);
#pragma unroll
                        for (int i = 0; i < 4; ++i) {
                          const float2 pair = Pair<C::type>::unpack(weights[step][i]);
                          weights[step][i] = Pair<C::type>::pack(pair.x * (i < 2 ? ratios.x : ratios.z),
                                                                 pair.y * (i < 2 ? ratios.y : ratios.w));
                        }
                      }
                      start_group(0);
                      wgmma_wait<0>();
                    }
                    pin(sums);
                    shared.late.empty[at.index].arrive();
                    handed ^= 1;
                  });
    const uint32_t thread = own_thread<C>();
    handover.full.wait(handed);
    const RowFactors factors = handover.factors(thread);
    float lses[2] = {float_from_bits(handover.weights[0][thread].x),
                     float_from_bits(handover.weights[0][thread].y)};
    handover.empty.arrive();
    handed ^= 1;
    finish_half<C>(attention, piece, 0, sums, factors, lses);
  });
}

template <class C>
__device__ __forceinline__ void gather_rows(const Wide& attention, SharedStorage<C>& shared) {
  if (C::grouped || attention.problem.format == CacheFormat::e4m3) {
    produce<C::careful>(attention, shared.search.start(), shared.channel, Fp8Loader<C>{{attention, shared}});
  } else {
    produce<C::careful>(attention, shared.search.start(), shared.channel, Loader<C>{attention, shared});
  }
}

template <class C>
__global__ void __launch_bounds__(attention_threads, 1) mla_kernel(const __grid_constant__ Wide attention) {
  auto& shared = tile_storage<SharedStorage<C>>();
  if (threadIdx.x == attention_threads - 1) shared.initialize();
  shared.search.run(attention.shares);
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
    sum_late_half(attention, shared);
  }
}

template <class C>
void launch_for(const AttentionCall& call) {
  launch_wide<mla_kernel<C>, SharedStorage<C>>("launching the MLA kernel", call, tile, attention_threads);
}

template <bool Grouped>
void launch_usual(const AttentionCall& call) {
  // A tile of one token's heads masks no key that it reads.
  if (call.problem.heads % tile.rows == 0 && !may_have_segments(call.problem))
    return launch_for<Config<DType::bf16, 512, false, Grouped>>(call);
  launch_for<Config<DType::bf16, 512, true, Grouped>>(call);
}

}  // namespace

void run(const AttentionCall& call) {
  if (call.problem.format == CacheFormat::e4m3_groups) return launch_usual<true>(call);
  with_dtype(call.problem.dtype, [&](auto type) {
    if (call.problem.value_dim != 512) return launch_for<Config<type.value, 256>>(call);
    if (type.value == DType::bf16) return launch_usual<false>(call);
    launch_for<Config<DType::fp16, 512>>(call);
  });
}

}  // namespace turnout::gpu::sm90::mla
