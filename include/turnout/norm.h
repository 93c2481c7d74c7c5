#pragma once

#include <optional>

#include "turnout/tensor.h"

namespace turnout {

/// RMSNorm, after an optional residual add. All tensors have x's dtype, and rows that are contiguous and
/// 16-byte aligned.
struct Norm {
  /// [columns]
  TensorView weight;
  /// Added to the mean square. Finite, and not negative.
  float epsilon = 1e-6F;
  /// [tokens, columns]. It is added to x first, in fp32.
  std::optional<TensorView> residual = std::nullopt;
  /// Where to write that sum, rounded. It may be `residual`, `pending` or `x`.
  std::optional<TensorView> summed = std::nullopt;
  /// [tokens, columns]. An earlier update that `residual` still lacks, and that is added to it before x is.
  std::optional<TensorView> pending = std::nullopt;
};

/// out = h * weight / sqrt(mean(h^2) + epsilon) for each row, where h is x, or x + residual.
///
/// `x`, `out`: bf16 or fp16 [tokens, columns], the columns a multiple of 8; `out` may be `x`.
void rms_norm(const TensorView& x, const Norm& norm, const TensorView& out, Stream stream = nullptr);

}  // namespace turnout
