#include "gpu/runtime/tensor_map.h"

#include <algorithm>

#include "gpu/runtime/driver.h"

namespace turnout::gpu {

CUtensorMap swizzled_tensor_map(const void* data, const std::array<int64_t, 4>& sizes,
                                const std::array<int64_t, 3>& strides, const std::array<int, 3>& box) {
  std::array<cuuint64_t, 4> global_sizes{};
  std::array<cuuint64_t, 3> global_strides{};
  std::ranges::copy(sizes, global_sizes.begin());
  std::ranges::copy(strides, global_strides.begin());
  std::array<cuuint32_t, 4> box_sizes{1, 1, 1, 1};
  std::ranges::copy(box, box_sizes.begin());
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map;
  // Boxes 64 bytes wide read a fifth faster with 128-byte promotion than with none, and 2% faster than with
  // 256.
  const CUresult status = driver().tensor_map_encode_tiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, const_cast<void*>(data), global_sizes.data(),
      global_strides.data(), box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      box[0] == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "making a tensor map");
  return map;
}

}  // namespace turnout::gpu
