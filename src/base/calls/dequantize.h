// A validated call of `dequantize`.
#pragma once

#include "formats/weight_data.h"

namespace turnout {

/// Each value is the exact product of its code and scales, rounded once. The weight is packed, and not empty.
struct DequantizeCall {
  WeightData weight;
  /// Contiguous [experts, rows, columns], 16-byte aligned.
  uint8_t* out = nullptr;
  /// bf16, fp16 or fp32.
  DType dtype = DType::fp32;
  Stream stream = nullptr;
};

namespace cpu {
void dequantize(const DequantizeCall& call);
}
namespace gpu {
void dequantize(const DequantizeCall& call);
}

}  // namespace turnout
