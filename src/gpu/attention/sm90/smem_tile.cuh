// A tile in shared memory as wgmma reads it, and the copies by which the producer warpgroup fills it.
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
inline constexpr int vector_bytes = 16;
inline constexpr int line_bytes = 128;

/// The row in global memory that a lane has looked up, and a bit for each lane whose row is valid.
struct LaneRow {
  const uint8_t* data;
  uint32_t valid;

  [[nodiscard]] __device__ const uint8_t* of_lane(int lane) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointers
    return reinterpret_cast<const uint8_t*>(shuffle(reinterpret_cast<uint64_t>(data), lane));
  }
};

/// One TMA copy takes this many rows of a page.
inline constexpr int box_rows = 16;

/// `Rows` rows, in panels that are 128 bytes wide and have the 128-byte swizzle. Each producer warp fills a
/// quarter of the rows, of which lane i looks up the i-th. Invalid rows, and columns past a row's end, become
/// zeros, so unused memory is never read.
template <int Rows, int Panels>
struct alignas(1024) SmemTile {
  static constexpr int panels = Panels;
  static constexpr int warp_rows = Rows / warpgroup_warps;
  static constexpr int panel_bytes = Rows * line_bytes;
  /// A warp copies FP8 codes for this many rows at a time.
  static constexpr int fp8_rows = 8;

  uint4 vectors[Panels][Rows * line_bytes / vector_bytes];

  static __device__ int lane_row() {
    return static_cast<int>(threadIdx.x / warp_size) * warp_rows + lane_index() % warp_rows;
  }

  /// Starts `cp.async` copies of the panels from `First` up to `End`, of rows that are `bytes` long. The
  /// panels before `Full` need no bounds check.
  template <int Full = 0, int First = 0, int End = Panels>
  __device__ void copy(LaneRow source, int bytes, uint64_t policy = evict_normal_policy()) {
    const int row = lane_index() / 8;
    const int vector = lane_index() % 8;
    const uint32_t valid = source.valid >> row;
    const uint32_t to = shared_address(vectors) + vector_bytes * swizzled(row, vector);
#pragma unroll
    for (int first = 0; first < warp_rows; first += 4) {
      const uint8_t* from = source.of_lane(first + row) + vector * vector_bytes;
#pragma unroll
      for (int panel = First; panel < End; ++panel) {
        const int column = panel * line_bytes;
        cp_async_zfill((valid >> first & 1) != 0 && (panel < Full || vector * vector_bytes + column < bytes),
                       (to ^ first % 8 * vector_bytes) + first * line_bytes + panel * panel_bytes,
                       from + column, policy);
      }
    }
  }

  /// `copy` by TMA, for a warp whose rows are all valid and whose boxes each lie in one page. Each lane
  /// arrives on `full`.
  template <int First, int End>
  __device__ void copy_tma(const CUtensorMap& map, int page, int offset, int head, Mbarrier& full,
                           uint64_t policy) {
    constexpr int boxes = warp_rows / box_rows;
    int2 starts[boxes];
#pragma unroll
    for (int box = 0; box < boxes; ++box)
      starts[box] = {shuffle(offset, box * box_rows), shuffle(page, box * box_rows)};
    const uint32_t to = shared_address(vectors) + warp_index() * warp_rows * line_bytes;
    if (!elect_one()) return full.arrive();
    full.arrive_expect_tx((End - First) * warp_rows * line_bytes);
#pragma unroll
    for (int box = 0; box < boxes; ++box) {
#pragma unroll
      for (int panel = First; panel < End; ++panel) {
        tma_load(to + box * box_rows * line_bytes + panel * panel_bytes, map,
                 {panel * line_bytes, starts[box].x, head, starts[box].y}, full, policy);
      }
    }
  }

  /// Starts to copy `count` e4m3 codes of each row. A panel's 64 go to half of the line that their values
  /// will take, so `convert_fp8` works in place and needs no other warp.
  __device__ void copy_fp8(LaneRow source, int count, uint64_t policy = evict_normal_policy()) {
    const int row = lane_index() / 4;
    const int vector = lane_index() % 4;
    const uint32_t valid = source.valid >> row;
    const uint32_t to = shared_address(vectors) + vector_bytes * codes_index(0);
#pragma unroll
    for (int first = 0; first < warp_rows; first += fp8_rows) {
      const uint8_t* from = source.of_lane(first + row) + vector * vector_bytes;
#pragma unroll
      for (int panel = 0; panel < Panels; ++panel) {
        const int column = panel * line_bytes / 2;
        cp_async_zfill((valid >> first & 1) != 0 && vector * vector_bytes + column < count,
                       to + first * line_bytes + panel * panel_bytes, from + column, policy);
      }
    }
  }

  /// Where in a panel `copy_fp8` puts this thread's codes, for the `fp8_rows` rows from `first_row` on. A
  /// row's are adjacent, as they are in the cache, and odd rows take the other banks.
  static __device__ int codes_index(int first_row) {
    return (static_cast<int>(threadIdx.x / warp_size) * warp_rows + first_row + lane_index() / 4) * 8 +
           lane_index() % 8;
  }

  /// Where the first half of their values goes.
  static __device__ int fp8_index(int first_row) {
    return swizzled(lane_index() / 4, lane_index() % 4 * 2) + first_row * 8;
  }

  /// Stores the values of those 16 codes. `pair(word, half)` converts two.
  template <class Convert>
  __device__ __forceinline__ void store_converted(int first_row, int panel, uint4 codes, Convert pair) {
    const int at = fp8_index(first_row);
    const int beside = (fp8_index(0) ^ 1) + first_row * 8;  // `at ^ 1` would take a register for each row
    vectors[panel][at] = {pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1)};
    vectors[panel][beside] = {pair(codes.z, 0), pair(codes.z, 1), pair(codes.w, 0), pair(codes.w, 1)};
  }

  /// Converts all the codes that this warp copied to 16-bit values. The whole warp calls it.
  template <DType Type>
  __device__ void convert_fp8() {
    constexpr int count = warp_rows / fp8_rows * Panels;
    constexpr int at_once = 4;
    static_assert(count % at_once == 0);

#pragma unroll
    for (int first = 0; first < count; first += at_once) {
      uint4 codes[at_once];
#pragma unroll
      for (int i = first; i < first + at_once; ++i)
        codes[i - first] = vectors[i % Panels][codes_index(i / Panels * fp8_rows)];
      __syncwarp();  // A lane's values overwrite its neighbours' codes.
#pragma unroll
      for (int i = first; i < first + at_once; ++i)
        store_converted(i / Panels * fp8_rows, i % Panels, codes[i - first],
                        [](uint32_t word, int half) { return e4m3_pair<Type>(word, half); });
    }
  }

  /// The rows from `first_row` on, as a K-major operand: Q or K.
  [[nodiscard]] __device__ uint64_t k_major_descriptor(int first_row = 0) const {
    return smem_descriptor(shared_address(vectors) + first_row * line_bytes);
  }

  /// The offset from a `k_major_descriptor` to its `step`-th 32 bytes.
  static constexpr __device__ int step_bytes(int step) { return step / 4 * panel_bytes + step % 4 * 32; }

  /// The panels from `first_panel` on, as an MN-major operand: V.
  [[nodiscard]] __device__ uint64_t mn_major_descriptor(int first_panel = 0) const {
    return transposed_smem_descriptor(shared_address(vectors[first_panel]), panel_bytes);
  }

 private:
  /// The swizzled index of a vector, in one of the first eight of this warp's rows.
  static __device__ int swizzled(int row, int vector) {
    return (static_cast<int>(threadIdx.x / warp_size) * warp_rows + row) * 8 + (vector ^ row);
  }
};

/// Issues and commits `acc` = A x transposed B, where A is the 64 rows of `a` from `a_row` on.
template <DType Type, int Count, int ARows, int BRows, int Panels>
__device__ __forceinline__ void issue_gemm(float (&acc)[Count], const SmemTile<ARows, Panels>& a, int a_row,
                                           const SmemTile<BRows, Panels>& b) {
  const uint64_t left = a.k_major_descriptor(a_row);
  const uint64_t right = b.k_major_descriptor();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4 * Panels; ++step)
    wgmma_ss<Type>(acc, advance_descriptor(left, a.step_bytes(step)),
                   advance_descriptor(right, b.step_bytes(step)), step > 0);
  wgmma_commit();
}

}  // namespace turnout::gpu::sm90
