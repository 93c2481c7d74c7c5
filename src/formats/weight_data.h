// A validated Weight as every back end sees it, and the value of one of its elements.
#pragma once

#include "base/base.h"
#include "formats/codes.h"
#include "formats/traits.h"
#include "turnout/weight.h"

namespace turnout {

/// A 2-D array with any strides, in elements. Absent if `data` is null.
struct Array2d {
  void* data = nullptr;
  DType dtype = DType::fp32;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t index(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE float at(int64_t row, int64_t column) const {
    return load_float(data, dtype, index(row, column));
  }
  /// For int32 or int64.
  [[nodiscard]] TURNOUT_HOST_DEVICE int64_t integer_at(int64_t row, int64_t column) const {
    const int64_t at = index(row, column);
    return dtype == DType::int64 ? static_cast<const int64_t*>(data)[at]
                                 : static_cast<const int32_t*>(data)[at];
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE float at_or(int64_t row, int64_t column, float absent) const {
    return data != nullptr ? at(row, column) : absent;
  }
};

/// Rows of bytes, one set per expert. Strides count bytes.
struct ByteRows {
  const uint8_t* data = nullptr;
  DType dtype = DType::uint8;
  int64_t expert_stride = 0;
  int64_t row_stride = 0;

  [[nodiscard]] TURNOUT_HOST_DEVICE const uint8_t* row(int64_t expert, int64_t index) const {
    return data + expert * expert_stride + index * row_stride;
  }
};

struct WeightData {
  Format format = Format::dense;
  Device device;
  int experts = 0;
  int rows = 0;
  int columns = 0;
  ByteRows values;
  /// Elements between neighbouring columns: 1, unless the weight is dense and strided.
  int64_t column_stride = 1;
  /// One scale per `block_rows` x `block_columns` values. Absent if dense.
  ByteRows scales;
  /// With `has_zero_points` only: a byte for each scale.
  ByteRows zeros;
  int block_rows = 1;
  int block_columns = 1;
  /// With `has_global_scale` only: [experts, 2], for each half of the rows. The column stride is 0 if both
  /// share one.
  Array2d global_scale;

  /// The bytes that a row's values take.
  [[nodiscard]] int row_bytes() const {
    const FormatTraits traits = traits_of(format);
    return columns * (traits.code == Code::of_dtype ? 8 * size_of(values.dtype) : traits.bits) / 8;
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE float block_scale(int expert, int row, int column) const {
    return load_float(scales.row(expert, row / block_rows), scales.dtype, column / block_columns);
  }

  [[nodiscard]] TURNOUT_HOST_DEVICE float row_scale(int expert, int row) const {
    return global_scale.at_or(expert, 2 * row >= rows ? 1 : 0, 1.0F);
  }

  template <Code C>
  [[nodiscard]] TURNOUT_HOST_DEVICE bool has_code() const {
    return trait_is<&FormatTraits::code, C>(format);
  }
  [[nodiscard]] TURNOUT_HOST_DEVICE bool has_scales() const {
    return !trait_is<&FormatTraits::has_scales, false>(format);
  }

  /// Of an FP8 weight's codes, and of any weight's FP8 inputs.
  [[nodiscard]] TURNOUT_HOST_DEVICE DType fp8_dtype() const {
    return values.dtype == DType::e4m3fnuz ? DType::e4m3fnuz : DType::e4m3;
  }

  /// The int4 code that stands for 0.
  [[nodiscard]] TURNOUT_HOST_DEVICE int zero_point(int expert, int row, int column) const {
    return zeros.data != nullptr ? zeros.row(expert, row)[column / block_columns] & 15 : 8;
  }

  /// The element before any scale.
  [[nodiscard]] TURNOUT_HOST_DEVICE float code_value(int expert, int row, int column) const {
    const uint8_t* bytes = values.row(expert, row);
    if (has_code<Code::of_dtype>()) return load_float(bytes, values.dtype, column * column_stride);
    if (has_code<Code::e4m3>()) return fp8_value(bytes[column], values.dtype);
    const uint32_t nibble = bytes[column / 2] >> (column % 2 * 4) & 15U;
    if (!has_code<Code::int4>()) return e2m1_value(nibble);
    return static_cast<float>(static_cast<int>(nibble) - zero_point(expert, row, column));
  }

  template <class Real>
  [[nodiscard]] TURNOUT_HOST_DEVICE Real value(int expert, int row, int column) const {
    const Real code = code_value(expert, row, column);
    if (!has_scales()) return code;
    return code * block_scale(expert, row, column) * row_scale(expert, row);
  }
};

static_assert(
    [] {
      for (int index = 0; traits_of(static_cast<Format>(index)).bits != 0; ++index) {
        const Code code = traits_of(static_cast<Format>(index)).code;
        if (code != Code::of_dtype && code != Code::e4m3 && code != Code::e2m1 && code != Code::int4)
          return false;
      }
      return true;
    }(),
    "Decode the new Code in WeightData::code_value, then list it here.");

}  // namespace turnout
