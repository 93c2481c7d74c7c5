// Rows in shared memory as wgmma reads them, and how a warpgroup gathers them there.
#pragma once

#include "gpu/dequant/e4m3_pairs.cuh"
#include "gpu/ptx/cache_hints.cuh"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/tma.cuh"
#include "gpu/ptx/warp_roles.cuh"
#include "gpu/ptx/wgmma.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/shared_memory.cuh"

namespace turnout::gpu::sm90 {

inline constexpr int warpgroup_warps = warpgroup_size / warp_size;
inline constexpr int chunk_bytes = 16;
inline constexpr int block_row_bytes = 128;

/// The row that a lane stands for, and which of its warp's rows exist.
struct OwnRow {
  const uint8_t* data;
  uint32_t present;

  [[nodiscard]] __device__ const uint8_t* of_lane(int lane) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointers
    return reinterpret_cast<const uint8_t*>(shuffle(reinterpret_cast<uint64_t>(data), lane));
  }
};

/// The tensor copy engine takes this many rows of a page at once.
inline constexpr int box_rows = 16;

/// `Rows` rows, cut into blocks 128 bytes wide, each under the 128-byte swizzle. The block's first warpgroup
/// fills it, each warp a quarter of the rows, lane i standing for the i-th of them. Absent rows, and columns
/// past a row's end, become zeros: so nothing unused is ever read.
template <int Rows, int Blocks>
struct alignas(1024) Tile {
  static constexpr int blocks = Blocks;
  static constexpr int warp_rows = Rows / warpgroup_warps;
  static constexpr int block_bytes = Rows * block_row_bytes;
  /// A warp stages FP8 codes for this many rows at a time.
  static constexpr int staged_rows = 8;

  uint4 chunks[Blocks][Rows * block_row_bytes / chunk_bytes];

  static __device__ int own_row() {
    return static_cast<int>(threadIdx.x / warp_size) * warp_rows + lane_index() % warp_rows;
  }

  /// Starts to copy the blocks from `First` up to `End` of rows that are `bytes` long. Those before `Sure`
  /// are known to be full.
  template <int Sure = 0, int First = 0, int End = Blocks>
  __device__ void copy(OwnRow own, int bytes, uint64_t policy = evict_normal_policy()) {
    const int row = lane_index() / 8;
    const int chunk = lane_index() % 8;
    const uint32_t present = own.present >> row;
    const uint32_t to = shared_address(chunks) + chunk_bytes * place(row, chunk);
#pragma unroll
    for (int first = 0; first < warp_rows; first += 4) {
      const uint8_t* from = own.of_lane(first + row) + chunk * chunk_bytes;
#pragma unroll
      for (int block = First; block < End; ++block) {
        const int column = block * block_row_bytes;
        cp_async_zfill((present >> first & 1) != 0 && (block < Sure || chunk * chunk_bytes + column < bytes),
                       (to ^ first % 8 * chunk_bytes) + first * block_row_bytes + block * block_bytes,
                       from + column, policy);
      }
    }
  }

  /// `copy` by the tensor copy engine, for a warp whose rows are all present and whose boxes each lie in one
  /// page. Each lane arrives on `full`.
  template <int First, int End>
  __device__ void copy_boxes(const CUtensorMap& map, int page, int offset, int head, Mbarrier& full,
                             uint64_t policy) {
    constexpr int boxes = warp_rows / box_rows;
    int2 starts[boxes];
#pragma unroll
    for (int box = 0; box < boxes; ++box)
      starts[box] = {shuffle(offset, box * box_rows), shuffle(page, box * box_rows)};
    const uint32_t to = shared_address(chunks) + warp_index() * warp_rows * block_row_bytes;
    if (!elect_one()) return full.arrive();
    full.arrive_expect_tx((End - First) * warp_rows * block_row_bytes);
#pragma unroll
    for (int box = 0; box < boxes; ++box) {
#pragma unroll
      for (int block = First; block < End; ++block) {
        tma_load(to + box * box_rows * block_row_bytes + block * block_bytes, map,
                 {block * block_row_bytes, starts[box].x, head, starts[box].y}, full, policy);
      }
    }
  }

  /// Starts to copy `count` e4m3 codes of each row. A thread's 16 codes land in the first half of the room
  /// that their values will take, so `widen` needs no other buffer and no other thread.
  __device__ void stage(OwnRow own, int count, uint64_t policy = evict_normal_policy()) {
    const int row = lane_index() / 4;
    const int chunk = lane_index() % 4;
    const uint32_t present = own.present >> row;
    const uint32_t to = shared_address(chunks) + chunk_bytes * place(row, 2 * chunk);
#pragma unroll
    for (int first = 0; first < warp_rows; first += staged_rows) {
      const uint8_t* from = own.of_lane(first + row) + chunk * chunk_bytes;
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        const int column = block * block_row_bytes / 2;
        cp_async_zfill((present >> first & 1) != 0 && chunk * chunk_bytes + column < count,
                       to + first * block_row_bytes + block * block_bytes, from + column, policy);
      }
    }
  }

  /// Where `stage` puts a thread's codes of block 0, for the `staged_rows` rows from `first_row` on.
  static __device__ int staged_place(int first_row) {
    return place(lane_index() / 4, lane_index() % 4 * 2) + first_row * 8;
  }

  /// Stores the values of 16 codes that belong there. `pair(word, half)` widens two.
  template <class Widen>
  __device__ __forceinline__ void store_widened(int first_row, int block, uint4 codes, Widen pair) {
    const int at = staged_place(first_row);
    chunks[block][at] = {pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)};
    chunks[block][at ^ 1] = {pair(codes.z, 0), pair(codes.z, 1), pair(codes.w, 0), pair(codes.w, 1)};
  }

  /// Turns all this thread's staged codes into 16-bit values.
  template <DType Type>
  __device__ void widen() {
    constexpr int count = warp_rows / staged_rows * Blocks;
    constexpr int at_once = 4;
    static_assert(count % at_once == 0);

#pragma unroll
    for (int first = 0; first < count; first += at_once) {
      uint4 codes[at_once];
#pragma unroll
      for (int i = first; i < first + at_once; ++i)
        codes[i - first] = chunks[i % Blocks][staged_place(i / Blocks * staged_rows)];
#pragma unroll
      for (int i = first; i < first + at_once; ++i)
        store_widened(i / Blocks * staged_rows, i % Blocks, codes[i - first],
                      [](uint32_t word, int half) { return e4m3_pair<Type>(word, half); });
    }
  }

  /// The rows from `first_row` on, as an operand that is summed along each row.
  [[nodiscard]] __device__ uint64_t rows_operand(int first_row = 0) const {
    return smem_descriptor(shared_address(chunks) + first_row * block_row_bytes);
  }

  /// From a `rows_operand` to its `step`-th 32 bytes.
  static constexpr __device__ int step_bytes(int step) { return step / 4 * block_bytes + step % 4 * 32; }

  /// The blocks from `first_block` on, as an operand that is summed down each column.
  [[nodiscard]] __device__ uint64_t columns_operand(int first_block = 0) const {
    return transposed_smem_descriptor(shared_address(chunks[first_block]), block_bytes);
  }

 private:
  /// Of one of the first eight of this warp's rows.
  static __device__ int place(int row, int chunk) {
    return (static_cast<int>(threadIdx.x / warp_size) * warp_rows + row) * 8 + (chunk ^ row);
  }
};

/// Starts `sums` = 64 rows of `a` times the rows of `b`, over all their blocks.
template <DType Type, int Count, int ARows, int BRows, int Blocks>
__device__ __forceinline__ void multiply_rows(float (&sums)[Count], const Tile<ARows, Blocks>& a, int a_row,
                                              const Tile<BRows, Blocks>& b) {
  const uint64_t left = a.rows_operand(a_row);
  const uint64_t right = b.rows_operand();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * Blocks; ++step)
    wgmma_ss<Type>(sums, advance_descriptor(left, a.step_bytes(step)),
                   advance_descriptor(right, b.step_bytes(step)), step > 0);
  wgmma_commit();
}

}  // namespace turnout::gpu::sm90
