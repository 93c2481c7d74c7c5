// How weights reach the mma kernel: to shared memory once they are ready, and to L2 before that.
#pragma once

#include "gpu/linear/sm90/mma/storage.cuh"
#include "gpu/ptx/warp_roles.cuh"

namespace turnout::gpu::sm90::linear_mma {

/// Each consumer warp is its own producer. Its loads run ahead through its steps of all the block's work
/// tiles.
template <class C>
class WeightLoader {
 public:
  __device__ WeightLoader(const Params& params, const SharedMemory& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        step_(warp),
        index_(warp < params.tiling.steps ? static_cast<int>(blockIdx.x) : params.work_tiles),
        work_(params.work_tile(static_cast<int>(blockIdx.x))) {}

  /// Starts the next load, if there is one, into a stage that the warp has finished reading.
  __device__ __forceinline__ void load(int stage) {
    if (index_ >= params_.work_tiles) return;
    if (elect_one()) {
      Mbarrier& full = shared_.barriers().full[warp_][stage];
      full.arrive_expect_tx(params_.tiling.rows * C::step_bytes);
      tma_load(shared_address(shared_.stage(warp_, stage)), params_.map,
               {step_ * C::step_bytes, work_.first_row, work_.matrix, 0}, full,
               params_.tiling.token_groups > 1 ? evict_normal_policy() : evict_first_policy());
    }
    step_ += consumer_warps;
    if (step_ < params_.tiling.steps) return;
    step_ = warp_;
    index_ += static_cast<int>(gridDim.x);
    work_ = params_.work_tile(index_);
    // Memory will soon be idle, so the next kernel may start to prefetch.
    if (index_ >= params_.work_tiles && warp_ == 0) griddepcontrol_launch_dependents();
  }

 private:
  const Params& params_;
  const SharedMemory& shared_;
  int warp_;
  int step_;
  int index_;
  WorkTile work_;
};

/// The prefetch warp. It stops once the real loads begin, or it would fetch again what they have evicted.
template <class C>
__device__ __forceinline__ void prefetch_weights(const Params& params, const SharedMemory& shared) {
  const WeightData& weight = params.weight;
  if (params.step == InputStep::norm && blockIdx.x == 0)
    prefetch_bytes(params.norm.weight, 2 * weight.columns);
  const auto started = [&] { return shared.barriers().started.test_wait(0); };
  constexpr int max_work_tiles = 2;
  int index = static_cast<int>(blockIdx.x);
#pragma unroll 1
  for (int count = 0; count < max_work_tiles && index < params.work_tiles; ++count, index += gridDim.x) {
    const WorkTile work = params.work_tile(index);
    const int rows = params.tiling.rows_from(work.first_row);
    if (work.first_token > 0) continue;
    if (const Array2d& bias = params.out.bias; bias.data != nullptr && bias.row_stride == 0) {
      prefetch_to_l2(address_of(bias, 0, work.first_row + lane_index() * rows / warp_size));
    }
    if constexpr (!C::is_dense) {
      const int last = work.first_row + rows - 1;
      const auto prefetch_rows = [&](const uint8_t* from, const uint8_t* to) TURNOUT_INLINE {
        prefetch_bytes(from, min(to - from + 1, int64_t{32} * 1024));
      };
      prefetch_rows(params.scales.row(work.matrix, work.first_row),
                    params.scales.row(work.matrix, last) + params.scales.offset(weight.columns));
      if constexpr (C::Decoder::has_zero_points) {
        prefetch_rows(weight.zeros.row(work.matrix, work.first_row),
                      weight.zeros.row(work.matrix, last) + params.scales.index(weight.columns));
      }
    }
    const uint8_t* first = weight.values.row(work.matrix, work.first_row);
    if (count == 0 && params.weight_ready) {  // The pipeline's own loads go first.
      while (!shared.barriers().full[0][params.tiling.stages - 1].test_wait(0))
        if (started()) return;
    }
    const RowPrefetch& prefetch = count == 0 ? params.first_prefetch : params.prefetch;
    if (!prefetch.run(first + (count == 0 ? params.early_bytes : 0), rows, started)) return;
  }
  if (index >= params.work_tiles) griddepcontrol_launch_dependents();
}

}  // namespace turnout::gpu::sm90::linear_mma
