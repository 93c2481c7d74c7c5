// What each weight format is: the one table that the host and the device both read.
#pragma once

#include <type_traits>

#include "base/base.h"
#include "turnout/weight.h"

namespace turnout {

/// How one value is coded, before any scale. `e4m3` covers e4m3fnuz: see `WeightData::fp8_dtype`.
enum class Code : uint8_t { of_dtype, e4m3, e2m1, int4 };

struct FormatTraits {
  const char* name = nullptr;
  Code code = Code::of_dtype;
  /// Of one value. Dense weights count as 16, which is how the tensor cores take them.
  int bits = 0;
  /// A row's length is a multiple of this.
  int column_multiple = 0;
  /// The columns that share a scale, or 0 if each weight says.
  int block_columns = 0;
  bool has_scales = false;
  bool has_global_scale = false;
  /// Its codes are small integers times a constant, so the CPU multiplies them by int8 inputs in integers.
  bool integer_codes = false;
  bool has_zero_points = false;
};

/// A `Format` with no row here fails to compile, by -Werror=switch.
TURNOUT_HOST_DEVICE constexpr FormatTraits traits_of(Format format) {
  switch (format) {
    case Format::dense:
      return {"dense", Code::of_dtype, 16, 8, 0, false, false, false};
    case Format::mxfp4:
      return {"mxfp4", Code::e2m1, 4, 32, 32, true, false, true};
    case Format::fp8:
      return {"fp8", Code::e4m3, 8, 32, 0, true, false, false};
    case Format::nvfp4:
      return {"nvfp4", Code::e2m1, 4, 16, 16, true, true, false};
    case Format::int4:
      return {"int4", Code::int4, 4, 32, 0, true, false, true};
    case Format::int4_zeros:
      return {"int4", Code::int4, 4, 32, 0, true, false, false, true};
  }
  return {};
}

/// Whether `traits_of(format).*Field == Value`, for inner loops. This compiles to comparisons with constants,
/// where `traits_of` of a run-time format loads from a table.
template <auto Field, auto Value, int Index = 0>
TURNOUT_HOST_DEVICE constexpr bool trait_is(Format format) {
  constexpr auto candidate = static_cast<Format>(Index);
  if constexpr (traits_of(candidate).bits == 0) {
    return false;
  } else {
    constexpr bool matches = traits_of(candidate).*Field == Value;
    return (matches && format == candidate) || trait_is<Field, Value, Index + 1>(format);
  }
}

template <Format F>
using FormatConstant = std::integral_constant<Format, F>;

/// Calls `visit(FormatConstant<format>{})`. It is instantiated for every format, so a kernel that specialises
/// on formats fails to compile until it has heard of a new one.
template <Format F = Format{}, class Visit>
auto visit_format(Format format, Visit&& visit) {
  constexpr auto next = static_cast<Format>(static_cast<int>(F) + 1);
  if constexpr (traits_of(next).bits != 0) {
    if (format != F) return visit_format<next>(format, visit);
  }
  return visit(FormatConstant<F>{});
}

}  // namespace turnout
