// A validated call of `rms_norm`.
#pragma once

#include "base/token_rows.h"
#include "turnout/tensor.h"

namespace turnout {

/// `tokens` and `columns` are at least 1. `out` may be `x`, and `summed` may be any input.
struct NormCall {
  DType dtype = DType::bf16;
  int tokens = 0;
  /// A multiple of 8.
  int columns = 0;
  float epsilon = 0;
  const uint16_t* weight = nullptr;
  TokenRows x;
  /// Each may be absent. `pending` and `summed` need `residual`.
  TokenRows residual;
  TokenRows pending;
  TokenRows summed;
  TokenRows out;
  Stream stream = nullptr;
};

namespace cpu {
void rms_norm(const NormCall& call);
}
namespace gpu {
void rms_norm(const NormCall& call);
}
namespace reference {
/// Writes a token's result to `out`, and nothing else.
void rms_norm(const NormCall& call, int token, double* out);
}  // namespace reference

}  // namespace turnout
