// Python's tensors, their streams and their allocator, through DLPack's C exchange API.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <optional>

#include "ops/access.h"
#include "turnout/tensor.h"

struct DLManagedTensorVersioned;

namespace turnout::python {

namespace nb = nanobind;

/// What a kernel needs of an argument's strides. A tensor that lacks it is replaced by a contiguous copy.
enum class Layout : std::uint8_t { any, contiguous_rows, aligned_rows };

/// A view that keeps its memory alive.
struct Tensor : TensorView {
  static constexpr Layout layout = Layout::any;

  /// The caller's tensor.
  nb::object object;
  /// If there is one, the view is of this.
  nb::object copy;

  /// 0 if there is no such axis: outputs are sized before the call has checked its arguments.
  [[nodiscard]] std::int64_t size(int axis) const { return axis < rank ? shape[axis] : 0; }
};

struct ContiguousRows : Tensor {
  static constexpr Layout layout = Layout::contiguous_rows;
};

/// Rows that are contiguous and 16-byte aligned.
struct AlignedRows : Tensor {
  static constexpr Layout layout = Layout::aligned_rows;
};

/// Raises, naming the argument, for anything but a tensor that kernels can read.
Tensor tensor_of(const char* name, nb::handle given, Layout layout = Layout::any);

/// The outputs, workspace and stream of one call. The tensors that it is given must outlive it.
class Launch {
 public:
  /// The call runs on `input`'s device.
  explicit Launch(const Tensor& input) : input_(input) {}
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  /// `given`, or a new contiguous tensor.
  template <class T>
  Tensor output(const std::optional<T>& given, DType dtype, std::initializer_list<std::int64_t> shape) {
    return given ? writes(*given) : empty(dtype, shape);
  }

  /// `given`, or a new contiguous tensor like the input, which PyTorch makes sooner than any other.
  template <class T>
  Tensor output(const std::optional<T>& given) {
    return given ? writes(*given) : empty_like_input();
  }

  /// For an output that exists only if the caller gives it.
  template <class T>
  void also_writes(const std::optional<T>& given) {
    if (given) writes(*given);
  }

  /// `given`, or memory of the current stream's that lasts as long as this. Ask the source only once.
  WorkspaceSource workspace(const std::optional<Tensor>& given);

  /// Calls `work` with the current stream, then delivers what it wrote to the caller's tensors. CPU work lets
  /// other Python threads run; a GPU launch is over sooner than the GIL could be won back.
  template <class Work>
  void run(const Work& work) {
    Stream stream = current_stream();
    {
      std::optional<nb::gil_scoped_release> released;
      if (input_.device.is_cpu()) released.emplace();
      work(stream);
    }
    deliver();
  }

 private:
  const Tensor& writes(const Tensor& given) { return *(written_.at(written_count_++) = &given); }
  [[nodiscard]] Tensor empty(DType dtype, std::initializer_list<std::int64_t> shape) const;
  [[nodiscard]] Tensor empty_like_input() const;
  /// It does not need the GIL.
  TensorView allocate(std::size_t bytes);
  [[nodiscard]] Stream current_stream() const;
  void deliver() const;

  const Tensor& input_;
  std::array<const Tensor*, 4> written_{};
  std::size_t written_count_ = 0;
  DLManagedTensorVersioned* allocated_ = nullptr;
  nb::object allocated_in_python_;
};

}  // namespace turnout::python
