// A validated cache write. Each public write is up to three parts, done in one launch.
#pragma once

#include "base/calls/indexer.h"

namespace turnout {

/// How a part's values are stored.
enum class CacheConversion : uint8_t {
  none,           ///< a copy
  to_bf16,        ///< the last values of a `GroupedRow` or an `E8m0Row`
  given_scale,    ///< FP8 under `CachePart::scale`
  group_scales,   ///< the latent and scales of a `GroupedRow`, each by `group_scale`
  e8m0_scales,    ///< the codes and scales of an `E8m0Row`
  row_scale,      ///< FP8 under a scale of the row's own, kept in `CachePart::row_scales`
  row_scale_pow2  ///< the same, with the scale raised to a power of two
};

TURNOUT_HOST_DEVICE inline float raised_to_power_of_two(float scale) {
  constexpr uint32_t mantissa = (1U << 23) - 1;
  return float_from_bits((bits_of(scale) + mantissa) & ~mantissa);
}

/// A power of two, so that bf16 holds every dequantised value exactly.
TURNOUT_HOST_DEVICE inline float group_scale(float amax) {
  return raised_to_power_of_two(fp8_input_scale(amax));
}

/// The scale of `row_scale`, `row_scale_pow2` and `e8m0_scales`.
TURNOUT_HOST_DEVICE inline float index_key_scale(float amax, bool power_of_two, DType fp8) {
  const float scale = fmaxf(amax, 1e-4F) / scaled_amax(fp8);
  return power_of_two ? raised_to_power_of_two(scale) : scale;
}

/// Of a positive, normal power of two. Infinity gets the code of NaN.
TURNOUT_HOST_DEVICE inline uint8_t e8m0_code(float scale) {
  return static_cast<uint8_t>(bits_of(scale) >> 23);
}

struct CachePart {
  HeadRows from;
  /// Points at the part's first byte in a row.
  PagedRows to;
  /// A multiple of 8, or 0 for an absent part.
  int dim = 0;
  CacheConversion conversion = CacheConversion::none;
  CacheScale scale;
  KeyScales row_scales;
  int heads = 1;
  /// Before the conversion, a row may be normalised by these weights, and then rotated. It is rounded once.
  const uint16_t* norm = nullptr;
  bool rotates = false;
  /// Queries, which go to `to.row(0, token, head)` whatever the token's slot.
  bool by_token = false;
};

/// A checked `Rope`.
struct Rotation {
  /// Its rows are 16-byte aligned.
  Array2d cos_sin;
  int rows = 0;
  /// A multiple of 16.
  int dim = 0;
  /// Row 0 holds one for each token. It may be absent.
  Array2d positions;
  bool interleaved = false;

  /// A token's row of `cos_sin`, or -1 if that is outside it.
  [[nodiscard]] TURNOUT_HOST_DEVICE int row_of(int token) const {
    const int64_t given = positions.data != nullptr ? positions.integer_at(0, token) : token;
    return given >= 0 && given < rows ? static_cast<int>(given) : -1;
  }
};

/// `tokens` is at least 1, and `pages` may be 0.
struct CacheWrite {
  DType dtype = DType::bf16;
  /// Of the cache's codes, if it has any.
  DType fp8 = DType::e4m3;
  int tokens = 0;
  int pages = 0;
  int page_size = 0;
  /// Row 0 holds one for each token, in int32 or int64.
  Array2d slots;
  /// Keys, values and queries; or MLA's latents, rope parts and queries.
  CachePart parts[3];  // NOLINT(modernize-avoid-c-arrays): device code indexes it
  Rotation rotation;
  /// Of the norms.
  float epsilon = 0;
  Stream stream = nullptr;

  /// A token's slot, or -1 if that is outside the cache.
  [[nodiscard]] TURNOUT_HOST_DEVICE int slot(int token) const {
    const int64_t given = slots.integer_at(0, token);
    return given >= 0 && given < int64_t{pages} * page_size ? static_cast<int>(given) : -1;
  }
};

namespace cpu {
void write_cache(const CacheWrite& call);
}
namespace gpu {
void write_cache(const CacheWrite& call);
}
namespace reference {
void write_cache(const CacheWrite& call);
}

}  // namespace turnout
