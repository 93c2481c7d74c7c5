// What the narrow kernel's warps share: its arguments, its sizes and its shared memory.
#pragma once

#include "gpu/sm90/attention/arguments.cuh"
#include "gpu/sm90/ptx/copy.cuh"

namespace turnout::gpu::sm90::narrow {

inline constexpr int producer_warps = warpgroup_warps;
inline constexpr int producer_rows = 8;
inline constexpr int stage_rows = producer_warps * producer_rows;
inline constexpr int most_stages = 8;
/// With more on its way, requests queue and some SMs get less than others: 32 MLA requests of 4k keys take
/// 60 us with 75 KB, 62 with 112 and 66 with 187.
inline constexpr int ring_bytes = 100 * 1024;
inline constexpr int lookahead = 8;
inline constexpr int latent_slices = GroupedRow::latent / GroupedRow::group;

struct Narrow : Attention {
  FlatShares flat;
  int row_bytes;
  /// Of rows in shared memory, which lie out of step so that neighbours meet few bank conflicts.
  int pitch;
  int stages;
  DType dtype;
};

/// `Type` is that of the products.
template <DType Type, CacheFormat Format, bool Latent, int Channels = GroupedRow::group>
struct Config {
  static constexpr DType type = Type;
  static constexpr bool coded = Format != CacheFormat::plain;
  static constexpr bool grouped = Format == CacheFormat::e4m3_groups;
  static constexpr bool latent = Latent;
  /// Of a slice.
  static constexpr int channels = Channels;
  static constexpr int slice_bytes = coded ? Channels : 2 * Channels;
  static constexpr int keys = Latent ? latent_tile.keys : paged_tile.keys;
  static constexpr int most_slices =
      Latent ? latent_slices : std::min(most_span, most_row_bytes / slice_bytes);
  static constexpr int threads = (producer_warps + most_slices) * warp_size;
  /// Of each thread. With fewer, ptxas makes each product wait for the last one to free its operands.
  static constexpr int registers = most_slices == most_span ? 168 : 192;
};

/// A `RingCursor` whose size the host chooses.
struct StageCursor {
  int index = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++index < stages) return;
    index = 0;
    parity ^= 1;
  }
};

/// The stages follow it.
template <class C>
struct alignas(block_row_bytes) SharedStorage {
  /// Read in place of a key that is absent, whose row holds anything.
  uint4 zeros[C::slice_bytes / chunk_bytes];
  float4 scores[C::latent ? 2 : 1][C::latent ? latent_slices : 1][C::keys / 8][warp_size];
  int entries[lookahead][producer_warps * warp_size];
  KeyMask<C::keys> masks[most_stages];
  Barrier full[most_stages];
  Barrier empty[most_stages];
  PieceChannel channel;
  int warp_totals[C::threads / warp_size];
  FlatStart start;

  [[nodiscard]] __device__ const uint8_t* rows() const { return reinterpret_cast<const uint8_t*>(this + 1); }

  /// One warp calls this.
  __device__ void initialize(int slices) {
    if (lane_index() < C::slice_bytes / chunk_bytes) zeros[lane_index()] = {};
    if (!elect_one()) return;
#pragma unroll
    for (int stage = 0; stage < most_stages; ++stage) {
      full[stage].initialize(producer_warps);
      empty[stage].initialize(slices * warp_size);
    }
    channel.initialize_for_one_sender(slices * warp_size);
    publish_barriers();
  }
};

}  // namespace turnout::gpu::sm90::narrow
