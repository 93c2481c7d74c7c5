#include "buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

namespace turnout::test {
namespace {

/// Larger tensors are mostly gaps, made to test far offsets; poisoning those would commit their memory.
constexpr size_t max_poisoned_bytes = size_t{1} << 30;

template <class T>
void write(uint8_t* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

template <class T>
double read(const uint8_t* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return static_cast<double>(value);
}

}  // namespace

Buffer::Buffer(DType dtype, const std::vector<int64_t>& shape, const std::vector<int64_t>& strides,
               int alignment) {
  view_.dtype = dtype;
  view_.rank = static_cast<int>(shape.size());
  int64_t elements = 1;
  int64_t last = 0;
  for (int axis = view_.rank - 1; axis >= 0; --axis) {
    view_.shape[axis] = shape[axis];
    view_.strides[axis] = strides.empty() ? elements : strides[axis];
    elements *= shape[axis];
    last += (shape[axis] - 1) * view_.strides[axis];
  }
  if (elements == 0) return;

  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t bytes = round_up((last + 1) * size_of(dtype), alignment);
  const size_t mapped = round_up(bytes, page) + page;
  void* start =
      mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_.reset(start, [mapped](void* address) { munmap(address, mapped); });
  uint8_t* guard = static_cast<uint8_t*>(start) + mapped - page;
  if (mprotect(guard, page, PROT_NONE) != 0) throw std::bad_alloc();
  if (bytes <= max_poisoned_bytes) std::memset(start, 0xFF, mapped - page);
  view_.data = guard - bytes;
}

Buffer Buffer::of(DType dtype, const std::vector<int64_t>& shape, const std::vector<double>& values) {
  Buffer buffer(dtype, shape);
  for (int64_t i = 0; i < buffer.size(); ++i) buffer.set(i, values.at(i));
  return buffer;
}

int64_t Buffer::size() const {
  int64_t elements = 1;
  for (int axis = 0; axis < view_.rank; ++axis) elements *= view_.shape[axis];
  return elements;
}

uint8_t* Buffer::address(int64_t element) const {
  const int64_t* shape = view_.shape.data();
  const int64_t* strides = view_.strides.data();
  int64_t offset = 0;
  for (int axis = view_.rank - 1; axis >= 0; --axis) {
    offset += element % shape[axis] * strides[axis];
    element /= shape[axis];
  }
  return static_cast<uint8_t*>(view_.data) + offset * size_of(view_.dtype);
}

void Buffer::set(int64_t element, double value) const {
  uint8_t* to = address(element);
  switch (view_.dtype) {
    case DType::bf16:
    case DType::fp16:
      return write(to, half_code(static_cast<float>(value), view_.dtype));
    case DType::fp32:
      return write(to, static_cast<float>(value));
    case DType::fp64:
      return write(to, value);
    case DType::e4m3:
    case DType::e4m3fnuz:
      return write(to, fp8_code(static_cast<float>(value), view_.dtype));
    case DType::e8m0:
    case DType::uint8:
      return write(to, static_cast<uint8_t>(value));
    case DType::int32:
      return write(to, static_cast<int32_t>(static_cast<int64_t>(value)));
    case DType::int64:
      return write(to, static_cast<int64_t>(value));
  }
}

double Buffer::get(int64_t element) const {
  const uint8_t* from = address(element);
  switch (view_.dtype) {
    case DType::fp64:
      return read<double>(from);
    case DType::uint8:
      return *from;
    case DType::int32:
      return read<int32_t>(from);
    case DType::int64:
      return read<int64_t>(from);
    case DType::e4m3fnuz:
      return e4m3fnuz_value(*from);
    default:
      return load_float(from, view_.dtype, 0);
  }
}

std::vector<double> Buffer::values() const {
  std::vector<double> all(size());
  for (int64_t i = 0; double& value : all) value = get(i++);
  return all;
}

Buffer Buffer::rows(int64_t first, int64_t count) const {
  Buffer part = *this;
  part.view_.data = static_cast<uint8_t*>(view_.data) + first * view_.strides[0] * size_of(view_.dtype);
  part.view_.shape[0] = count;
  return part;
}

}  // namespace turnout::test
