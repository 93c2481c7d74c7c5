// Whether two tensor arguments share memory.
#include "base/checks.h"

namespace turnout {
namespace {

/// The bytes from a view's first to its last, leaving out the axes that step by a multiple of any `period`.
uint64_t extent_of(const TensorView& view, uint64_t period = 0) {
  uint64_t extent = size_of(view.dtype);
  for (int axis = 0; axis < view.rank; ++axis) {
    const uint64_t step = bytes_between(view, axis);
    if (period == 0 || step % period != 0) extent += (view.shape[axis] - 1) * step;
  }
  return extent;
}

bool are_apart(const TensorView& a, const TensorView& b) {
  if (is_empty(a) || is_empty(b)) return true;
  const auto start_a = reinterpret_cast<uintptr_t>(a.data);
  const auto start_b = reinterpret_cast<uintptr_t>(b.data);
  if (start_a > start_b) return are_apart(b, a);
  const uint64_t distance = start_b - start_a;
  if (distance >= extent_of(a)) return true;
  // Interleaved views, such as K and V in one buffer, each keep to their own part of some period.
  for (int axis = 0; axis < a.rank + b.rank; ++axis) {
    const uint64_t period = axis < a.rank ? bytes_between(a, axis) : bytes_between(b, axis - a.rank);
    if (period == 0) continue;
    const uint64_t phase = distance % period;
    if (phase >= extent_of(a, period) && phase + extent_of(b, period) <= period) return true;
  }
  return false;
}

}  // namespace

void check_apart(const char* function, std::initializer_list<NamedView> written,
                 std::span<const NamedView> read) {
  const auto check = [&](const NamedView& output, const NamedView& other) {
    if (output.view != nullptr && other.view != nullptr && !are_apart(*output.view, *other.view)) {
      fail(function, output.name, " overlaps ", other.name, "; expected memory of its own.");
    }
  };
  for (const NamedView* output = written.begin(); output != written.end(); ++output) {
    for (const NamedView* later = output + 1; later != written.end(); ++later) check(*output, *later);
    for (const NamedView& input : read) check(*output, input);
  }
}

void check_same_or_apart(const char* function, const NamedView& output, const NamedView& input) {
  if (output.view == nullptr || input.view == nullptr) return;
  bool same = output.view->data == input.view->data && output.view->dtype == input.view->dtype &&
              output.view->rank == input.view->rank;
  for (int axis = 0; axis < input.view->rank; ++axis) {
    same &= input.view->shape[axis] == 1 || output.view->strides[axis] == input.view->strides[axis];
  }
  if (!same && !are_apart(*output.view, *input.view)) {
    fail(function, output.name, " overlaps ", input.name, " in part; expected ", input.name,
         " itself, or memory of its own.");
  }
}

}  // namespace turnout
