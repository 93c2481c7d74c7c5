// A consumer warp's scales and zero points. It copies those of its own 16 rows to shared memory, a chunk of
// steps ahead. Two lanes copy each row, as the aligned vectors of 16 bytes that hold the chunk.
#pragma once

#include "gpu/linear/sm90/wgmma/storage.cuh"
#include "gpu/ptx/cp_async.cuh"

namespace turnout::gpu::sm90::linear_wgmma {

/// `half` chooses between the two rows that a lane multiplies.
template <class C>
class WarpScales {
  using Decoder = typename C::Decoder;
  /// Scales, and then zero points.
  static constexpr int kinds = Decoder::has_zero_points ? 2 : 1;

 public:
  __device__ WarpScales(const Params& params, SharedStorage& shared, const WorkTile& work, int warp)
      : params_(params), shared_(shared), work_(work), warp_(warp) {}

  /// Starts to copy the chunk that begins at `step`. It calls `wait(sources)` just before its loads.
  template <class Wait>
  __device__ __forceinline__ void load(int step, Wait wait) {
    const BlockScales& scales = params_.scales;
    const Layout& layout = params_.layout;
    const int own_row = warp_ * warp_rows + lane_index() / 2;
    const int row = min(work_.first_row + own_row, params_.weight.rows - 1);
    // L2 serves each line in turn, so of the rows that share their scales only the first copies them.
    int holder = own_row;
    if constexpr (Decoder::bits == 8)
      holder =
          max(scales.block_rows.divide(row) * scales.block_rows.value() - work_.first_row, warp_ * warp_rows);
    const uint32_t first = scales.index((work_.first_step + step) * C::columns);
    const int own = lane_index() % 2 * 16;
    const uint8_t* from[kinds];
    int bytes[kinds];
#pragma unroll
    for (int kind = 0; kind < kinds; ++kind) {
      const int size = kind == 0 ? scales.reader.bytes() : 1;
      from[kind] = (kind == 0 ? scales.row(work_.matrix, row) : params_.weight.zeros.row(work_.matrix, row)) +
                   first * size;
      const int skipped = static_cast<int>(reinterpret_cast<uintptr_t>(from[kind]) % 16);
      from[kind] -= skipped;
      bytes[kind] = skipped + static_cast<int>(scales.index(scales.last_column) + 1 - first) * size;
      loaded_[kind] = layout.scales_offset + buffer_ + kind * layout.zeros_offset +
                      holder * layout.scale_row_bytes + skipped;
    }
    wait(from);
#pragma unroll
    for (int i = 0; i < kinds * vectors; ++i) {
      const int kind = i / vectors;
      const int byte = own + i % vectors * 32;
      const int valid = clamped(bytes[kind] - byte, 0, 16);
      const uint32_t to = shared_address(shared_.stages()) + loaded_[kind] / 16 * 16 + byte;
      const uint8_t* source = from[kind] + (valid > 0 ? byte : 0);
      if (byte >= layout.scale_row_bytes || holder != own_row) continue;
      if (source == params_.ends[kind]) {
        // cp.async would read no more than this, but memcheck counts its whole vector.
        uint8_t* bytes_to = shared_.stages() + loaded_[kind] / 16 * 16 + byte;
#pragma unroll 1
        for (int at = 0; at < 16; ++at) bytes_to[at] = at < valid ? source[at] : 0;
      } else if constexpr (Decoder::bits == 8) {
        // Through L1, the warps share one load.
        cp_async<16>(to, source, valid);
      } else {
        cp_async_cg(to, source, valid);
      }
    }
  }

  /// Waits for the chunk that begins at `step`, and starts to copy the next.
  __device__ __forceinline__ void take(int step) {
    first_index_ = params_.scales.index((work_.first_step + step) * C::columns);
#pragma unroll
    for (int i = 0; i < 2 * kinds; ++i)
      starts_[i / 2][i % 2] = shuffle(loaded_[i / 2], lane_index() / 4 * 2 + i % 2 * 16);
    cp_async_wait_all();
    __syncwarp();
    buffer_ = params_.layout.chunk_bytes - buffer_;
    if (const int next = step + params_.layout.chunk_steps; next < work_.steps)
      load(next, [](const auto& /*sources*/) {});
  }

  /// For a decoder's `Fragment`. `step` counts from the chunk's first.
  [[nodiscard]] __device__ StagedScales of_step(int half, int step) const {
    return StagedScales::at(words() + step * (Decoder::staged_scale_bytes / 4), starts_[0][half]);
  }

  /// Of `column`'s scale and zero point, in the chunk.
  [[nodiscard]] __device__ uint32_t index(int column) const {
    return params_.scales.index(column) - first_index_;
  }

  [[nodiscard]] __device__ float scale(int half, uint32_t index) const {
    const FloatReader& reader = params_.scales.reader;
    const uint32_t at = starts_[0][half] + index * reader.bytes();
    return reader.scale(__funnelshift_r(words()[at / 4], 0, 8 * at) & ~0U >> (32 - 8 * reader.bytes()));
  }

  [[nodiscard]] __device__ uint32_t zero_point(int half, uint32_t index) const {
    return shared_.stages()[starts_[kinds - 1][half] + index];
  }

 private:
  /// The most that a lane copies of a row.
  static constexpr int vectors = ceil_div(max_chunk_row_bytes + 16, 32);

  [[nodiscard]] __device__ const uint32_t* words() const {
    return reinterpret_cast<const uint32_t*>(shared_.stages());
  }

  const Params& params_;
  SharedStorage& shared_;
  const WorkTile& work_;
  int warp_;
  /// Where the next chunk goes.
  int buffer_ = 0;
  /// Where the chunk on its way starts, in the row that this lane copies.
  uint32_t loaded_[kinds];
  /// Where the present chunk starts, in the rows that this lane multiplies.
  uint32_t starts_[kinds][2];
  uint32_t first_index_;
};

}  // namespace turnout::gpu::sm90::linear_wgmma
