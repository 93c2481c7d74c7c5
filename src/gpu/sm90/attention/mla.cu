// Latent attention, dense and sparse: they differ only in where a key's row is looked up.
//
// A tile is 64 query rows (tokens x heads) by 64 keys. One warpgroup gathers, and widens an FP8 cache. A 64 x
// 512 output takes half the registers, so two warpgroups hold half the columns each. The first also scores,
// and hands its weights to the second thread by thread, as they lie in its registers.
//
// Shared memory holds the queries and two stages of keys, 72 KiB each at latent 512, and 9 KiB for the
// hand-over. Memory bounds it up to 64 rows a request, and the tensor cores from there.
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
  /// The blocks that the second warpgroup sums. The scorer sums the rest of the latent's.
  static constexpr int late_blocks = latent_blocks / 2;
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
  /// For the scorer's blocks and the rope's, which are filled again while the `late` ones are still in use.
  KeyRing<C::stages, mla::keys> ring;
  Ring<C::stages> late;
  PieceChannel channel;
  ShareSearch<attention_threads> search;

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
    shared.queries.template copy<C::latent_blocks>(own_query(attention.gather, piece.rows, Rows::own_row()),
                                                   2 * attention.key_dim);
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
        shared.keys[at.index], attention.keys, attention.key_dim, key, 0, full, attention.policy());
  }
};

/// Shared memory has no room for a third tile, so FP8 codes wait in registers: half a tile's are on their way
/// while the other half's are widened.
template <class C, bool Grouped>
struct Fp8Loader : Loader<C> {
  using Rows = typename C::Rows;
  static constexpr int lag = 1;
  static constexpr int last = C::latent_blocks;
  static constexpr int coded_blocks = Grouped ? last : last + 1;
  static_assert(Rows::warp_rows == 2 * Rows::staged_rows);

  /// By block. The last is the rope's codes, or the latent's scales if `Grouped`.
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
    widen(0, 0, coded_blocks, scales_fit_fp16(0));
    // The second half is first used here: by its scales, or if it has none, by its first block.
    const bool fit = scales_fit_fp16(1);
    constexpr int early = Grouped ? 0 : 1;
    widen(1, 0, early, fit);
    // Each wait returns at once. Its branch keeps ptxas from moving the loads.
    wait_for_stage();
    held_row = next;
    load(0);
    wait_for_stage();
    widen(1, early, coded_blocks, fit);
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
    held[half][last] = Grouped ? load_or_zero(present, from + GroupedRow::scales_offset, policy)
                               : load_or_zero(present && C::latent + column < this->attention.key_dim,
                                              from + C::latent + column, policy);
  }

  /// So that the loads, which can start only once the registers are free, find their bytes in L2.
  __device__ __forceinline__ void prefetch(OwnRow next) const {
    const int bytes = Grouped ? grouped_row_bytes(this->attention.key_dim) : this->attention.key_dim;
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
    if constexpr (Grouped) {
      // As if the latent's values came before the rope's.
      constexpr int shift = 2 * C::latent - GroupedRow::rope_offset;
      shared.keys[stage].template copy<0, last>({held_row.data - shift, held_row.present},
                                                2 * this->attention.key_dim, this->attention.policy());
    }
    shared.ring.full[stage].arrive_after_copies();
    shared.late.full[stage].arrive();
    shared.ring.masks[stage].set(held_row.present);
  }

  /// Whether fp16 holds all the warp's scales as normal numbers, and their products with any code. Scaling
  /// there saves one instruction in six, and instructions bound this loader.
  [[nodiscard]] __device__ __forceinline__ bool scales_fit_fp16(int half) const {
    if (!Grouped) return false;
    const uint32_t least = bits_of(0x1p-14F);
    const uint4 bits = held[half][last];
    const uint32_t most = max(max(bits.x - least, bits.y - least), max(bits.z - least, bits.w - least));
    return __all_sync(whole_warp, most <= bits_of(128.0F) - least);
  }

  __device__ __forceinline__ void widen(int half, int first_block, int end_block, bool fit) {
    const uint32_t scales[4] = {held[half][last].x, held[half][last].y, held[half][last].z,
                                held[half][last].w};
    const auto store = [&](auto pair) TURNOUT_INLINE {
#pragma unroll
      for (int block = first_block; block < end_block; ++block) {
        const float scale = __uint_as_float(scales[block / 2 % 4]);
        this->shared.keys[this->at.index].store_widened(
            half * Rows::staged_rows, block, held[half][block],
            [&](uint32_t word, int part) TURNOUT_INLINE { return pair(word, part, scale); });
      }
    };
    if constexpr (!Grouped) {
      store([](uint32_t word, int part, float /*scale*/) { return e4m3_pair<C::type>(word, part); });
    } else if (__builtin_expect(fit, 1)) {
      store([](uint32_t word, int part, float scale) {
        using Halves = Pair<DType::fp16>;
        const float2 values =
            Halves::unpack(Halves::multiply(e4m3_fp16_pair(word, part), Halves::pack(scale, scale)));
        return Pair<C::type>::pack(values.x, values.y);
      });
    } else {
      store([](uint32_t word, int part, float scale) {
        const float2 values = e4m3_values(word, part);
        return Pair<C::type>::pack(values.x * scale, values.y * scale);
      });
    }
  }
};

/// Over the blocks from `First` up to `End`. Those that end the row come first.
template <class C, int First, int End>
__device__ __forceinline__ void start_scores(float (&scores)[keys / 2], SharedStorage<C>& shared, int stage) {
  const uint64_t left = shared.queries.rows_operand();
  const uint64_t right = shared.keys[stage].rows_operand();
  wgmma_fence();
#pragma unroll
  for (int step = 4 * First; step < 4 * End; ++step) {
    const int bytes = C::Rows::step_bytes(step);
    wgmma_shared<C::type>(scores, advanced(left, bytes), advanced(right, bytes),
                          First == 0 || step > 4 * First);
  }
}

template <class C>
__device__ __forceinline__ void score_and_sum(const Wide& attention, SharedStorage<C>& shared) {
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  Handover& handover = shared.handover;
  RingCursor<C::stages> at;
  uint32_t handed = 0;
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
    const int tiles = uniform(attention.gather.shares.key_tiles(piece.keys));
    Softmax<keys, C::type> softmax(attention, piece, warp_row());
    typename C::Sums sums = {};
    if (tiles == 0) shared.channel.release();
    for (int left = tiles; left > 0; --left, at.advance(), handed ^= 1) {
      typename Softmax<keys, C::type>::Scores scores = {};
      shared.ring.full[at.index].wait(at.parity);

      start_scores<C, C::late_blocks, C::Rows::blocks>(scores, shared, at.index);
      shared.late.full[at.index].wait(at.parity);
      start_scores<C, 0, C::late_blocks>(scores, shared, at.index);
      wgmma_commit();
      const KeyMask<keys> mask = shared.ring.masks[at.index];
      handover.empty.wait(handed ^ 1);
      wgmma_wait<0>();
      pin(scores);
      const RowFactors factors = softmax.template prepare<false>(attention, scores, mask);
      factors.apply(sums);
      pin(sums);
      const uint64_t values = shared.keys[at.index].columns_operand(C::late_blocks);
      uint32_t weights[steps][4];
      // Each product runs under the next one's exponentials.
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        softmax.exponentiate(scores, step);
        softmax.pack(scores, step, weights[step]);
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
      shared.ring.empty[at.index].arrive();
    }
    float lses[2];
    const RowFactors factors =
        softmax.finish(attention, piece, warp_row(), attention.value_scale.of(0), lses);
    handover.empty.wait(handed ^ 1);
    handover.factors[thread] = factors;
    handover.full.arrive();
    handed ^= 1;
    store_piece<C::type>(attention, piece, warp_row(), C::latent / 2, sums, factors, lses);
  });
}

template <class C>
__device__ __forceinline__ void sum_late_half(const Wide& attention, SharedStorage<C>& shared) {
  const int thread = static_cast<int>(threadIdx.x % warpgroup_size);
  Handover& handover = shared.handover;
  RingCursor<C::stages> at;
  uint32_t handed = 0;
  shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
    const int tiles = uniform(attention.gather.shares.key_tiles(piece.keys));
    shared.channel.release();
    typename C::Sums sums = {};
    for (int left = tiles; left > 0; --left, at.advance(), handed ^= 1) {
      shared.late.full[at.index].wait(at.parity);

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
      const uint64_t values = shared.keys[at.index].columns_operand();
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps; ++step)
        wgmma_transposed<C::type>(sums, weights[step], advanced(values, step * 16 * block_row_bytes));
      wgmma_commit();
      handover.empty.arrive();
      wgmma_wait<0>();
      pin(sums);
      shared.late.empty[at.index].arrive();
    }
    handover.full.wait(handed);
    const RowFactors factors = handover.factors[thread];
    handover.empty.arrive();
    handed ^= 1;
    store_piece<C::type>(attention, piece, warp_row(), 0, sums, factors, nullptr);
  });
}

template <class C>
__device__ __forceinline__ void gather_rows(const Wide& attention, SharedStorage<C>& shared) {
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
__global__ void __launch_bounds__(attention_threads, 1) mla_kernel(const __grid_constant__ Wide attention) {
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
    sum_late_half(attention, shared);
  }
}

template <class C>
void launch_for(const AttentionCall& call) {
  launch_wide<mla_kernel<C>, SharedStorage<C>>("launching the MLA kernel", call, tile, attention_threads);
}

}  // namespace

void run(const AttentionCall& call) {
  with_dtype(call.problem.dtype, [&](auto type) {
    if (call.problem.value_dim == 512) return launch_for<Config<type.value, 512>>(call);
    launch_for<Config<type.value, 256>>(call);
  });
}

}  // namespace turnout::gpu::sm90::mla
