#include "turnout/tensor.h"

#include <algorithm>

#include "base/checks.h"

namespace turnout {

TensorView TensorView::contiguous(const void* data, DType dtype, std::initializer_list<int64_t> shape,
                                  Device device) {
  const auto rank = static_cast<int>(shape.size());
  check_range("TensorView::contiguous", "the length of shape", rank, 0, max_rank);
  TensorView view{const_cast<void*>(data), dtype, device, rank};
  std::ranges::copy(shape, view.shape.begin());
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

}  // namespace turnout
