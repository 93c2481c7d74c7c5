#include <cmath>
#include <cstring>

#include "base/calls/cache.h"

namespace turnout::reference {
namespace {

float next_power_of_two(double scale) { return static_cast<float>(std::exp2(std::ceil(std::log2(scale)))); }

/// NaN is ignored, so that it spoils only its own code.
float amax(const uint8_t* from, DType dtype, int first, int count) {
  float largest = 0;
  for (int i = first; i < first + count; ++i)
    largest = std::fmax(largest, std::fabs(load_float(from, dtype, i)));
  return largest;
}

void write_row(const CacheWrite& call, const CachePart& part, int token, int head, int page, int offset) {
  const DType dtype = call.dtype;
  const uint8_t* from = part.from.row(token, head);
  uint8_t* to = part.to.row(page, offset, head);
  const auto quantize = [&](int first, int count, float scale) {
    for (int i = first; i < first + count; ++i)
      to[i] = fp8_code(load_float(from, dtype, i) / scale, call.fp8);
  };
  switch (part.conversion) {
    case CacheConversion::none:
      std::memcpy(to, from, part.dim * sizeof(uint16_t));
      break;
    case CacheConversion::to_bf16:
      for (int i = 0; i < part.dim; ++i) {
        reinterpret_cast<uint16_t*>(to)[i] = bf16_code(load_float(from, dtype, i));
      }
      break;
    case CacheConversion::given_scale:
      quantize(0, part.dim, part.scale.of(head));
      break;
    case CacheConversion::group_scales:
      for (int first = 0; first < part.dim; first += GroupedRow::group) {
        const float scale = next_power_of_two(fp8_input_scale(amax(from, dtype, first, GroupedRow::group)));
        reinterpret_cast<float*>(to + GroupedRow::scales_offset)[first / GroupedRow::group] = scale;
        quantize(first, GroupedRow::group, scale);
      }
      break;
    case CacheConversion::e8m0_scales: {
      uint8_t* scales = E8m0Row::scales_of(to, offset, call.page_size);
      for (int first = 0; first < part.dim; first += E8m0Row::group) {
        const float scale =
            next_power_of_two(std::fmax(amax(from, dtype, first, E8m0Row::group), 1e-4F) / e4m3_max);
        *scales++ = static_cast<uint8_t>(std::fmin(std::log2(scale) + 127, 255));
        quantize(first, E8m0Row::group, scale);
      }
      *scales = 0;
      break;
    }
    case CacheConversion::row_scale:
    case CacheConversion::row_scale_pow2: {
      float scale = std::fmax(amax(from, dtype, 0, part.dim), 1e-4F) / scaled_amax(call.fp8);
      if (part.conversion == CacheConversion::row_scale_pow2) scale = next_power_of_two(scale);
      part.row_scales.at(page, offset) = scale;
      quantize(0, part.dim, scale);
    }
  }
}

}  // namespace

void write_cache(const CacheWrite& call) {
  for (int token = 0; token < call.tokens; ++token) {
    const int64_t slot = call.slots.integer_at(0, token);
    if (slot < 0 || slot / call.page_size >= call.pages) continue;
    for (const CachePart& part : call.parts) {
      for (int head = 0; head < part.heads && part.dim > 0; ++head) {
        write_row(call, part, token, head, static_cast<int>(slot / call.page_size),
                  static_cast<int>(slot % call.page_size));
      }
    }
  }
}

}  // namespace turnout::reference
