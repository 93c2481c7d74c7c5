// Latent attention over an FP8 cache for few query rows, as on a tensor-parallel rank. The codes stay as they
// are in shared memory and are widened in registers, which leaves room for enough of them to be in flight.
//
// A tile is 16 query rows by 32 keys, and two blocks share an SM. One warpgroup gathers by cp.async. Each
// warp of the other has 128 of the latent's channels, which is one group of scales: it scores them, adds the
// other warps' scores, and sums the same channels as values.
//
// Shared memory holds four stages of 21 KiB, and 16 KiB for the scores. The instructions that widen bound it.
#include "gpu/runtime/launch.h"
#include "gpu/sm90/attention/epilogue.cuh"
#include "gpu/sm90/ptx/bytes.cuh"
#include "gpu/sm90/ptx/mma.cuh"

namespace turnout::gpu::sm90::narrow_mla {
namespace {

constexpr int threads = 2 * warpgroup_size;
constexpr int producer_registers = 72;
constexpr int consumer_registers = 184;
constexpr int stages = 4;
constexpr int keys = tile.keys;
constexpr int half_rows = tile.rows / 2;
constexpr int latent = GroupedRow::latent;
constexpr int group = GroupedRow::group;
/// An odd number of chunks, so that neighbouring rows meet no bank conflict.
constexpr int row_bytes = GroupedRow::rope_offset + 2 * mla::max_rope;
/// A product takes eight keys or channels.
constexpr int key_steps = keys / 8;
constexpr int group_chunks = group / chunk_bytes;

struct SharedStorage {
  alignas(chunk_bytes) uint8_t rows[stages][keys][row_bytes];
  float4 scores[2][warpgroup_warps][key_steps][warp_size];
  KeyMask<keys> masks[stages];
  FullBarrier full[stages];
  EmptyBarrier empty[stages];
  PieceChannel channel;
  ShareSearch<threads> search;

  __device__ void initialize() {
    for (int stage = 0; stage < stages; ++stage) {
      full[stage].initialize();
      empty[stage].initialize(warpgroup_warps);
    }
    channel.initialize(warpgroup_warps);
  }
};

/// The rest of a sparse row's first and last line is of no use.
template <bool Sparse>
struct Loader {
  static constexpr int lag = 0;
  static constexpr int warp_rows = keys / warpgroup_warps;

  const Attention& attention;
  SharedStorage& shared;
  RingCursor<stages> at = {};

  static __device__ int own_key_row() {
    return thread_index() / warp_size * warp_rows + lane_index() % warp_rows;
  }

  /// The consumers keep them in registers.
  static __device__ void load_queries(const Piece& /*piece*/) {}

  __device__ __forceinline__ void step(const Piece& /*piece*/, const OwnKey& key, bool /*starts*/,
                                       bool /*finishes*/) {
    const int rope = attention.key_dim - latent;
    const int bytes =
        attention.format == CacheFormat::e4m3 ? attention.key_dim : GroupedRow::rope_offset + 2 * rope;
    const int column = lane_index() % 8 * chunk_bytes;
    const OwnRow own = key.in(attention.keys);
    const uint64_t policy = attention.policy();
    shared.empty[at.index].wait(at.parity ^ 1);
#pragma unroll
    for (int first = 0; first < warp_rows; first += 4) {
      const int row = first + lane_index() / 8;
      const uint8_t* from = own.of_lane(row) + column;
      const uint32_t to =
          shared_address(&shared.rows[at.index][thread_index() / warp_size * warp_rows + row][column]);
      const bool present = (own.present >> row & 1) != 0;
#pragma unroll
      for (int offset = 0; offset < row_bytes; offset += block_row_bytes) {
        if (offset + block_row_bytes <= row_bytes || offset + column < row_bytes)
          copy_or_clear<!Sparse>(present && (offset < latent || offset + column < bytes), to + offset,
                                 from + offset, policy);
      }
    }
    shared.masks[at.index].set(key.present);
    shared.full[at.index].arrive_after_copies();
    shared.full[at.index].arrive_after_stores();
    at.advance();
  }
};

/// Bytes `First` and `Second` of `codes` as a pair. In bf16 they are only laid on its bits, which is twice as
/// fast as converting: each reads as its value over `2^shrinkage`, and a NaN code as a number.
template <DType Type, uint32_t First, uint32_t Second>
__device__ uint32_t pair_of(uint32_t codes) {
  if constexpr (Type == DType::bf16) {
    return sign_extended_bytes<First, Second>(codes) * 16 & 0x87F087F0U;
  } else if constexpr (Second == First + 1) {
    return e4m3_fp16_pair(codes, First / 2);
  } else {
    return e4m3_fp16_pair(__byte_perm(codes, 0, 0x3120), First);
  }
}

constexpr int shrinkage = 120;

/// 2^exponent, twice, in bf16.
constexpr __device__ uint32_t power_pair(int exponent) { return (127 + exponent) * 0x00800080U; }

/// A byte's top bit is set if its code is NaN: only those change sign when one is added.
__device__ uint32_t nan_flags(uint32_t codes) { return codes ^ (codes + 0x01010101U); }

/// Any order of the channels will do in the scores, so a thread takes whole chunks: thread t of each four has
/// chunks 2t and 2t + 1 of its warp's group, and four of its warp's 16 rope channels.
template <DType Type, bool Grouped>
class Consumer {
 public:
  __device__ Consumer(const Attention& attention, SharedStorage& shared)
      : attention_(attention), shared_(shared), warp_(warp_index() % warpgroup_warps) {}

  /// A piece of up to eight rows has one of a thread's two `Halves`, and the other's scores are left at zero.
  template <int Halves>
  __device__ __forceinline__ void run(const Piece& piece) {
    load_queries(piece.rows);
    shared_.channel.release();
    Softmax<keys> softmax(attention_, piece, 0);
    Sums sums = {};
    for (int left = uniform(attention_.gather.shares.key_tiles(piece.keys)); left > 0;
         --left, at_.advance()) {
      shared_.full[at_.index].wait(at_.parity);
      Scores scores;
      Scores scales;
      score(scores, scales);
      add_other_warps<Halves>(scores);
      softmax.template prepare<false>(attention_, scores, shared_.masks[at_.index]).apply(sums);
      uint32_t weights[keys / 16][4];
#pragma unroll
      for (int step = 0; step < keys / 16; ++step) {
        softmax.exponentiate(scores, step);
#pragma unroll
        for (int i = 8 * step; Grouped && i < 8 * step + 8; ++i) scores[i] *= scales[i];
        softmax.template pack<Type>(scores, step, weights[step]);
        if (Halves == 1) weights[step][1] = weights[step][3] = 0;
      }
      sum(weights, sums);
      shared_.empty[at_.index].release();
    }
    float lses[2];
    store(piece, sums, softmax.finish(attention_.value_scale.of(0), lses), lses);
  }

 private:
  using Scores = Softmax<keys>::Scores;
  /// By chunk; then its even channels' four, and its odd ones'.
  using Sums = float[group_chunks * 8];

  template <int Count>
  static __device__ __forceinline__ auto& four_of(float (&values)[Count], int index) {
    return reinterpret_cast<float(&)[4]>(values[4 * index]);
  }

  __device__ __forceinline__ void load_queries(const TileRows& rows) {
    const int own = lane_index() % 4;
    const int rope_column = latent + 16 * warp_ + 4 * own;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow at(attention_.gather.shares, rows, min(row_of(half), rows.count - 1));
      const auto* from =
          reinterpret_cast<const uint2*>(attention_.gather.q.row(rows.first_token + at.query, at.head));
#pragma unroll
      for (int step = 0; step <= group_chunks; ++step) {
        const int column = step < group_chunks ? warp_ * group + 32 * own + 4 * step : rope_column;
        const uint2 four =
            step < group_chunks || column < attention_.key_dim ? __ldg(from + column / 4) : uint2{};
        queries_[step][half] = four.x;
        queries_[step][2 + half] = four.y;
      }
    }
    if constexpr (Type == DType::bf16) undo_shrinkage();
  }

  /// Raises each row of the queries as far towards `2^shrinkage` as it fits, and leaves the rest to its
  /// scores.
  __device__ __forceinline__ void undo_shrinkage() {
    constexpr int coded_steps = Grouped ? group_chunks : group_chunks + 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t exponents = 0;
#pragma unroll
      for (int i = 0; i < 2 * coded_steps; ++i)
        exponents = __vmaxu2(exponents, queries_[i / 2][i % 2 * 2 + half] & 0x7F807F80U);
      const float largest =
          max_over_lanes<1, 4>(__uint_as_float(max(exponents << 16, exponents & 0xFFFF0000U)));
      const int raise = clamped(254 - static_cast<int>(bits_of(largest) >> 23), 0, shrinkage);
      rest_[half] = __uint_as_float((127 + shrinkage - raise) << 23);
#pragma unroll
      for (int i = 0; i < 2 * coded_steps; ++i) {
        uint32_t& pair = queries_[i / 2][i % 2 * 2 + half];
        pair = Pair<Type>::multiply(pair, power_pair(raise));
      }
    }
  }

  /// Over this warp's channels.
  __device__ __forceinline__ void score(Scores& scores, Scores& scales) const {
    const int own = lane_index() % 4;
    const auto& rows = shared_.rows[at_.index];
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      const uint8_t* row = rows[8 * step + lane_index() / 4];
      const auto* chunks = reinterpret_cast<const uint4*>(row + warp_ * group) + 2 * own;
      const uint4 first = chunks[0];
      const uint4 second = chunks[1];
      const uint32_t words[group_chunks] = {first.x,  first.y,  first.z,  first.w,
                                            second.x, second.y, second.z, second.w};
      float four[4] = {};
      uint32_t flags = 0;
#pragma unroll
      for (int i = 0; i < group_chunks; ++i) {
        mma<Type>(four, queries_[i], pair_of<Type, 0, 1>(words[i]), pair_of<Type, 2, 3>(words[i]));
        flags |= nan_flags(words[i]);
      }
      uint2 rope;
      if constexpr (Grouped) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          scales[4 * step + i] = reinterpret_cast<const float*>(rows[8 * step + 2 * own + i % 2] +
                                                                GroupedRow::scales_offset)[warp_];
          four[i] = four[i] * rest_[half_of(i)] * scales[4 * step + i];
        }
        rope = reinterpret_cast<const uint2*>(row + GroupedRow::rope_offset)[4 * warp_ + own];
      } else {
        const uint32_t codes = reinterpret_cast<const uint32_t*>(row + latent)[4 * warp_ + own];
        rope = {pair_of<Type, 0, 1>(codes), pair_of<Type, 2, 3>(codes)};
        flags |= nan_flags(codes);
      }
      if (Type == DType::bf16 && (flags & 0x80808080U) != 0) rope.x = ~0U;
      mma<Type>(four, queries_[group_chunks], rope.x, rope.y);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[4 * step + i] = Grouped || Type == DType::fp16 ? four[i] : four[i] * rest_[half_of(i)];
    }
  }

  /// In one order for all warps, which must agree on every bit of the softmax.
  template <int Halves>
  __device__ __forceinline__ void add_other_warps(Scores& scores) const {
    static_assert(stages % 2 == 0);
    auto& parts = shared_.scores[at_.index % 2];
    // Vector v holds half v % 2 of two steps.
    const auto score = [&](int vector, int i) -> float& {
      return scores[vector / 2 * 8 + i / 2 * 4 + vector % 2 * 2 + i % 2];
    };
#pragma unroll
    for (int vector = 0; vector < key_steps; vector += 2 / Halves)
      parts[warp_][vector][lane_index()] = {score(vector, 0), score(vector, 1), score(vector, 2),
                                            score(vector, 3)};
    meet(1, warpgroup_size);
#pragma unroll
    for (int vector = 0; vector < key_steps; ++vector) {
      float4 sum = vector % 2 < Halves ? parts[0][vector][lane_index()] : float4{};
#pragma unroll
      for (int warp = 1; vector % 2 < Halves && warp < warpgroup_warps; ++warp) {
        const float4 part = parts[warp][vector][lane_index()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      score(vector, 0) = sum.x;
      score(vector, 1) = sum.y;
      score(vector, 2) = sum.z;
      score(vector, 3) = sum.w;
    }
  }

  __device__ __forceinline__ void sum(const uint32_t (&weights)[keys / 16][4], Sums& sums) const {
    const auto whole = [](uint32_t pair) {
      return Type == DType::bf16 ? Pair<Type>::multiply(pair, power_pair(shrinkage)) : pair;
    };
    const uint32_t address = shared_address(&shared_.rows[at_.index][lane_index()][warp_ * group]);
#pragma unroll
    for (int chunk = 0; chunk < group_chunks; ++chunk) {
      // Each word is two channels of one key, then of the next.
      uint32_t words[4];
      load_matrices_transposed(words, address + chunk * chunk_bytes);
#pragma unroll
      for (int step = 0; step < keys / 16; ++step) {
        const uint32_t first = words[2 * step];
        const uint32_t second = words[2 * step + 1];
        mma<Type>(four_of(sums, 2 * chunk), weights[step], whole(pair_of<Type, 0, 2>(first)),
                  whole(pair_of<Type, 0, 2>(second)));
        mma<Type>(four_of(sums, 2 * chunk + 1), weights[step], whole(pair_of<Type, 1, 3>(first)),
                  whole(pair_of<Type, 1, 3>(second)));
      }
    }
  }

  __device__ __forceinline__ void store(const Piece& piece, const Sums& sums, RowFactors factors,
                                        const float (&lses)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(half) >= piece.rows.count) return;
      if (warp_ == 0) store_lse(attention_, piece, row_of(half), lses[half]);
      auto* to = reinterpret_cast<uint2*>(output_row(attention_, piece, row_of(half)) + warp_ * group);
#pragma unroll
      for (int chunk = 0; chunk < group_chunks; ++chunk) {
        const auto pair = [&](int i) {
          const int even = 8 * chunk + 2 * half + i;
          return Pair<Type>::pack(sums[even] * factors.of[half], sums[even + 4] * factors.of[half]);
        };
        to[4 * chunk + lane_index() % 4] = {pair(0), pair(1)};
      }
    }
  }

  const Attention& attention_;
  SharedStorage& shared_;
  int warp_;
  RingCursor<stages> at_;
  /// A operands: the group's, then the rope's.
  uint32_t queries_[group_chunks + 1][4];
  float rest_[2] = {1, 1};
};

template <DType Type, bool Grouped>
__global__ void __launch_bounds__(threads, blocks_per_sm)
    narrow_kernel(const __grid_constant__ Attention attention) {
  auto& shared = shared_storage<SharedStorage>();
  if (threadIdx.x == threads - 1) shared.initialize();
  shared.search.run(attention.gather.shares);
  if (warp_index() < warpgroup_warps) {
    shrink_registers<producer_registers>();
    if (attention.gather.shares.sparse) {
      produce(attention.gather, shared.search.start(), shared.channel, Loader<true>{attention, shared});
    } else {
      produce(attention.gather, shared.search.start(), shared.channel, Loader<false>{attention, shared});
    }
  } else {
    grow_registers<consumer_registers>();
    if (threadIdx.x == threads - 1) attention.record_cut(shared.search.start());
    Consumer<Type, Grouped> consumer(attention, shared);
    shared.channel.for_each([&](const Piece& piece) TURNOUT_INLINE {
      if (uniform(piece.rows.count) > half_rows) return consumer.template run<2>(piece);
      consumer.template run<1>(piece);
    });
  }
}

}  // namespace

void run(const AttentionCall& call) {
  static_assert(blocks_per_sm * (sizeof(SharedStorage) + 1024) <= hopper_shared_bytes);
  Attention attention = Attention::of(call, tile, blocks_per_sm);
  attention.partials.transposed = false;
  const Shares& shares = attention.gather.shares;
  const Launch shape{shares.blocks(), threads, sizeof(SharedStorage), call.stream, Start::after_previous};
  constexpr const char* what = "launching the narrow MLA kernel";
  if (call.problem.format == CacheFormat::e4m3_groups) {
    launch<narrow_kernel<DType::bf16, true>>(what, shape, attention);
  } else {
    with_dtype(call.problem.dtype,
               [&](auto type) { launch<narrow_kernel<type.value, false>>(what, shape, attention); });
  }
  launch_merge_partials(call, shares);
}

}  // namespace turnout::gpu::sm90::narrow_mla
