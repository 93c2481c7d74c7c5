// What the narrow kernel's warps share: its arguments, its sizes and its shared memory.
#pragma once

#include "gpu/attention/sm90/arguments.cuh"
#include "gpu/pipeline/named_barrier.cuh"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"

namespace turnout::gpu::sm90::decode_attention {

inline constexpr int producer_warps = warpgroup_warps;
inline constexpr int producer_rows = 8;
inline constexpr int stage_rows = producer_warps * producer_rows;
inline constexpr int most_stages = 8;
/// With more on its way, requests queue and some SMs get less than others.
inline constexpr int ring_bytes = 112 * 1024;
inline constexpr int lookahead = 8;
inline constexpr int latent_slices = GroupedRow::latent / GroupedRow::group;

enum class Barrier : uint8_t {
  /// One for each of the two consumer groups.
  score_exchange = 1,
  /// One for each slice.
  group_merge = 3,
};

/// How rows lie in shared memory. A copy is fastest if it keeps each byte's place within its line of 128, but
/// `ldmatrix` must not find eight rows in the same banks. So whole lines are swizzled, and rows that lie out
/// of step in the cache stay so. Any others are put out of step by the pitch.
struct Landing {
  int pitch;
  int swizzled_bits = 0;
  /// Of a row's address in the cache.
  int kept_bits = 0;
  /// If swizzled: of keys, and of values. Dimensions: bytes of a line, lines, offsets, pages.
  CUtensorMap maps[2] = {};
};

struct Narrow : Attention {
  FlatShares flat;
  int row_bytes;
  int stages;
  Landing landing;
};

/// `Type` is that of the products.
template <DType Type, CacheFormat Format, bool Latent, int Channels = GroupedRow::group>
struct Config {
  static constexpr DType type = Type;
  static constexpr bool coded = Format != CacheFormat::plain;
  static constexpr bool grouped = Format == CacheFormat::e4m3_groups;
  static constexpr bool latent = Latent;
  /// The usual rows of FP8 latents are no whole lines.
  static constexpr bool swizzles = !(Latent && coded);
  /// Of a slice.
  static constexpr int channels = Channels;
  static constexpr int slice_bytes = coded ? Channels : 2 * Channels;
  static constexpr int keys = Latent ? latent_tile.keys : paged_tile.keys;
  static constexpr int most_slices =
      Latent ? latent_slices : std::min(most_span, most_row_bytes / slice_bytes);
  /// One crew takes as long over a tile of FP8 latents as memory does. Each has stages of its own.
  static constexpr int crews = Latent && coded ? 2 : 1;
  static constexpr int threads = (producer_warps + crews * most_slices) * warp_size;
  /// Of each thread. With fewer, ptxas makes each product wait for the last one to free its operands.
  static constexpr int registers = crews * most_slices == most_span ? 168 : 192;
};

/// A `PipelineState` whose size the host chooses.
struct StageCursor {
  int index = 0;
  uint32_t phase = 0;

  __device__ void advance(int stages) {
    if (++index < stages) return;
    index = 0;
    phase ^= 1;
  }
};

/// The stages follow it.
template <class C>
struct alignas(1024) SharedStorage {
  /// Read in place of a key that is absent, whose row holds anything.
  uint4 zeros[2 * block_row_bytes / chunk_bytes];
  /// The second crew's sums, then its factors and log-sum-exps.
  float4 handed[C::crews > 1 ? latent_slices : 1][C::crews > 1 ? C::channels / 8 + 1 : 1][warp_size];
  float4 scores[C::latent ? 2 * C::crews : 1][C::latent ? latent_slices : 1][C::keys / 8][warp_size];
  int entries[lookahead][producer_warps * warp_size];
  KeyMask<C::keys> masks[most_stages];
  /// Where each row starts among the `rows`.
  uint32_t places[C::grouped ? most_stages : 1][stage_rows];
  Mbarrier full[most_stages];
  Mbarrier empty[most_stages];
  PieceChannel channel;
  int warp_totals[C::threads / warp_size];
  FlatStart start;

  [[nodiscard]] __device__ const uint8_t* rows() const { return reinterpret_cast<const uint8_t*>(this + 1); }

  /// One warp calls this.
  __device__ void initialize(int slices) {
    if (lane_index() < sizeof zeros / chunk_bytes) zeros[lane_index()] = {};
    if (!elect_one()) return;
#pragma unroll
    for (int stage = 0; stage < most_stages; ++stage) {
      full[stage].initialize(C::grouped ? stage_rows : producer_warps);
      empty[stage].initialize(slices * warp_size);
    }
    channel.initialize_for_one_sender(C::crews * slices * warp_size);
    fence_barrier_init();
  }
};

}  // namespace turnout::gpu::sm90::decode_attention
