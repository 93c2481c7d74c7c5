#include "gpu/runtime/tensor_map.h"

#include <algorithm>

#include "gpu/runtime/driver.h"

namespace turnout::gpu {

namespace {

CUtensorMap encode(const void* data, const std::array<int64_t, 4>& sizes,
                   const std::array<int64_t, 3>& strides, const std::array<int, 3>& box,
                   CUtensorMapDataType type, CUtensorMapSwizzle swizzle) {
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
      &map, type, 4, const_cast<void*>(data), global_sizes.data(), global_strides.data(), box_sizes.data(),
      steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "making a tensor map");
  return map;
}

}  // namespace

CUtensorMap swizzled_tensor_map(const void* data, const std::array<int64_t, 4>& sizes,
                                const std::array<int64_t, 3>& strides, const std::array<int, 3>& box) {
  return encode(data, sizes, strides, box, CU_TENSOR_MAP_DATA_TYPE_UINT8,
                box[0] == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B);
}

CUtensorMap plain_tensor_map(const void* data, std::array<int64_t, 4> sizes,
                             const std::array<int64_t, 3>& strides, std::array<int, 3> box) {
  // A box has at most 256 elements each way.
  sizes[0] /= plain_element_bytes;
  box[0] /= plain_element_bytes;
  return encode(data, sizes, strides, box, CU_TENSOR_MAP_DATA_TYPE_UINT64, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace turnout::gpu
