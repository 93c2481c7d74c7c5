#include "gpu/moe/sm90/prelude.h"

#include "gpu/moe/sm90/decode/plan.h"
#include "gpu/moe/sm90/input_copy.cuh"
#include "gpu/moe/sm90/prefill/plan.h"
#include "gpu/moe/sort/launch.cuh"

namespace turnout::gpu::sm90 {
namespace {

/// The first ones blank, and the rest copy.
struct FusedWork {
  static constexpr int warp_vectors = 4 * warp_size;

  InputCopy copy;
  uint4* blanked = nullptr;
  int64_t blanked_vectors = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE int blankings() const {
    return static_cast<int>(ceil_div(blanked_vectors, warp_vectors));
  }
  [[nodiscard]] int count() const { return blankings() + copy.count(); }
  [[nodiscard]] bool reads_choices() const { return copy.reads_choices(); }

  __device__ __forceinline__ void run(int index) const {
    if (index >= blankings()) return copy.run(index - blankings());
#pragma unroll
    for (int i = 0; i < warp_vectors; i += warp_size) {
      const int64_t at = int64_t{index} * warp_vectors + i + lane_index();
      if (at < blanked_vectors) blanked[at] = {~0U, ~0U, ~0U, ~0U};
    }
  }
};

}  // namespace

void launch_decode_prelude(const MoeCall& call, InputOrder order, std::span<uint8_t> blanked) {
  launch_sort_fused(call, decode::tile_shape,
                    FusedWork{call.problem.experts->fp8_inputs() ? InputCopy(call, order) : InputCopy(),
                              reinterpret_cast<uint4*>(blanked.data()),
                              static_cast<int64_t>(blanked.size() / sizeof(uint4))});
}

void launch_prefill_prelude(const MoeCall& call, InputOrder order) {
  const TileShape shape = prefill::tile_shape(call.problem);
  if (call.problem.experts->down.format == Format::dense) return launch_sort(call, shape);
  // The copy hides a sort of any size in one launch, if a token has some 256 channels for each of its slots.
  launch_sort_fused(call, shape, FusedWork{InputCopy(call, order)});
}

}  // namespace turnout::gpu::sm90
