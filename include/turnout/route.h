#pragma once

#include <cstdint>
#include <optional>

#include "turnout/tensor.h"

namespace turnout {

enum class Score : std::uint8_t { softmax, sigmoid, sqrt_softplus };

struct RouteOptions {
  Score score = Score::softmax;
  /// Divides the chosen scores by their sum plus `epsilon`.
  bool normalize = true;
  float epsilon = 0.0F;
  /// fp32 [experts], added to the scores for the choice only.
  std::optional<TensorView> bias;
  /// Chooses only among the best `top_groups` of `groups` equal runs of experts. A group ranks by its best
  /// score; with a bias, by the sum of its best two.
  int groups = 1;
  int top_groups = 1;
  /// Multiplies the gates last.
  float scale = 1.0F;
  /// uint8 [tokens]. A token whose entry is not 0 gets ids of -1 and gates of 0, so no expert runs for it.
  std::optional<TensorView> padding = std::nullopt;
};

/// Chooses `top_k` experts for each row of `logits` (bf16, fp16 or fp32 [tokens, experts]), best first, into
/// `ids` (int32) and `gates` (fp32), both [tokens, top_k]. The lower id wins a tie, and NaN ranks last.
void route(const TensorView& logits, int top_k, const TensorView& ids, const TensorView& gates,
           const RouteOptions& options = {}, Stream stream = nullptr);

}  // namespace turnout
