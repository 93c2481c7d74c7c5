// Python's tensors, their streams and their allocator, through DLPack's C exchange API.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>

#include "turnout/tensor.h"

namespace turnout::python {

namespace nb = nanobind;

/// A view, and the tensor whose memory it is.
struct Tensor {
  nb::object object;
  TensorView view;
};

/// Raises, naming the argument, for anything but a tensor that kernels can read.
TensorView view_of(const char* name, nb::handle tensor);

/// `tensor` if its rows are contiguous and 16-byte aligned, or else a copy whose rows are.
Tensor with_aligned_rows(const char* name, nb::handle tensor);

/// Contiguous, and holding anything.
Tensor empty_like(const char* name, nb::handle tensor);

Stream current_stream(Device device);

struct ManagedTensor;

/// The caller's workspace, or if that is None, memory of the current stream's that lasts as long as this.
class Workspace {
 public:
  Workspace(nb::handle given, Device device);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  [[nodiscard]] bool is_given() const { return is_given_; }
  /// Call it once. It does not need the GIL.
  TensorView of_size(std::size_t bytes);

 private:
  bool is_given_;
  TensorView view_;
  ManagedTensor* allocated_ = nullptr;
  nb::object allocated_in_python_;
};

}  // namespace turnout::python
