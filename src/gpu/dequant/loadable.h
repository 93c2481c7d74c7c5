// Which weights the portable kernels load in vectors and multiply on the tensor cores.
#pragma once

#include "formats/weight_data.h"

namespace turnout::gpu {

/// Why a weight must be decoded one value at a time, or null. `dtype` is x's.
inline const char* why_not_loadable(const WeightData& weight, DType dtype) {
  const FormatTraits traits = traits_of(weight.format);
  if (traits.code == Code::of_dtype && weight.values.dtype != dtype)
    return "dense weights are not in x's dtype";
  const ByteRows& values = weight.values;
  const bool transposed = weight.column_stride != 1;
  if (transposed && values.row_stride != 2) return "neither a weight's rows nor its columns are contiguous";
  const int64_t stride = transposed ? 2 * weight.column_stride : values.row_stride;
  if (reinterpret_cast<uintptr_t>(values.data) % 16 != 0 || stride % 16 != 0 ||
      values.expert_stride % 16 != 0 || weight.row_bytes() % 16 != 0) {
    return "a weight's rows are not whole, aligned runs of 16 bytes";
  }
  const ByteRows& scales = weight.scales;
  // The two scales of a block of 32 columns are read by one load.
  if (traits.block_columns == 16 &&
      (reinterpret_cast<intptr_t>(scales.data) | scales.row_stride | scales.expert_stride) % 2 != 0) {
    return "a weight's rows of scales start at odd addresses";
  }
  return scales.row_stride >= int64_t{1} << 31 ? "a weight's scales lie 2 GiB apart" : nullptr;
}

}  // namespace turnout::gpu
