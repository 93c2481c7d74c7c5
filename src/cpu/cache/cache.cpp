// Cache writes.
#include <array>
#include <cmath>
#include <cstring>

#include "base/calls/cache.h"
#include "cpu/simd/instruction_set.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

using Row = std::array<float, max_key_dim>;

/// A token's cosines, then its sines.
void read_angles(const TileOps& ops, const Rotation& rotation, int token, Row& angles) {
  const int row = rotation.row_of(token);
  if (row < 0) return angles.fill(NAN);
  const Array2d& table = rotation.cos_sin;
  const uint8_t* from = static_cast<const uint8_t*>(table.data) + table.index(row, 0) * size_of(table.dtype);
  if (table.dtype != DType::fp32) return ops.to_float({&from, 1}, {table.dtype, rotation.dim}, angles.data());
  std::memcpy(angles.data(), from, rotation.dim * sizeof(float));
}

void normalize(const TileOps& ops, const CacheWrite& call, const CachePart& part, Row& values) {
  alignas(cache_line) Row weights;
  const auto* from = reinterpret_cast<const uint8_t*>(part.norm);
  ops.to_float({&from, 1}, {call.dtype, part.dim}, weights.data());
  float squares = 0;
  for (int i = 0; i < part.dim; ++i) squares += values[i] * values[i];
  const float factor = 1 / std::sqrt(squares / static_cast<float>(part.dim) + call.epsilon);
  for (int i = 0; i < part.dim; ++i) values[i] = values[i] * factor * weights[i];
}

void rotate(const Rotation& rotation, const Row& angles, Row& values) {
  const int pairs = rotation.dim / 2;
  for (int i = 0; i < pairs; ++i) {
    float& first = values[rotation.interleaved ? 2 * i : i];
    float& second = values[rotation.interleaved ? 2 * i + 1 : i + pairs];
    const float rotated = first * angles[i] - second * angles[pairs + i];
    second = second * angles[i] + first * angles[pairs + i];
    first = rotated;
  }
}

void write_row(const TileOps& ops, const CacheWrite& call, const CachePart& part, const uint8_t* from,
               int head, int page, int offset) {
  uint8_t* to = part.to.row(page, offset, head);
  if (part.conversion == CacheConversion::none) {
    std::memcpy(to, from, part.dim * sizeof(uint16_t));
    return;
  }
  alignas(cache_line) Row values;
  ops.to_float({&from, 1}, {call.dtype, part.dim}, values.data());
  switch (part.conversion) {
    case CacheConversion::to_bf16:
      return ops.from_float(values.data(), {DType::bf16, part.dim}, to);
    case CacheConversion::given_scale:
      return ops.from_float(values.data(), {call.fp8, part.dim, part.scale.of(head)}, to);
    case CacheConversion::group_scales:
      for (int first = 0; first < part.dim; first += GroupedRow::group) {
        const float scale = group_scale(ops.amax(&values[first], GroupedRow::group));
        reinterpret_cast<float*>(to + GroupedRow::scales_offset)[first / GroupedRow::group] = scale;
        ops.from_float(&values[first], {DType::e4m3, GroupedRow::group, scale}, to + first);
      }
      return;
    case CacheConversion::e8m0_scales: {
      uint8_t* scales = E8m0Row::scales_of(to, offset, call.page_size);
      for (int first = 0; first < part.dim; first += E8m0Row::group) {
        const float scale = index_key_scale(ops.amax(&values[first], E8m0Row::group), true, DType::e4m3);
        *scales++ = e8m0_code(scale);
        ops.from_float(&values[first], {DType::e4m3, E8m0Row::group, scale}, to + first);
      }
      *scales = 0;
      return;
    }
    default:
      const float scale = index_key_scale(ops.amax(values.data(), part.dim),
                                          part.conversion == CacheConversion::row_scale_pow2, call.fp8);
      part.row_scales.at(page, offset) = scale;
      ops.from_float(values.data(), {call.fp8, part.dim, scale}, to);
  }
}

void write_token(const TileOps& ops, const CacheWrite& call, int token) {
  const int slot = call.slot(token);
  alignas(cache_line) Row angles;
  alignas(cache_line) Row values;
  alignas(cache_line) std::array<uint8_t, 2 * max_key_dim> rounded;
  if (call.rotation.dim > 0) read_angles(ops, call.rotation, token, angles);
  for (const CachePart& part : call.parts) {
    if (part.dim == 0 || (slot < 0 && !part.by_token)) continue;
    for (int head = 0; head < part.heads; ++head) {
      const uint8_t* from = part.from.row(token, head);
      if (part.norm != nullptr || part.rotates) {
        ops.to_float({&from, 1}, {call.dtype, part.dim}, values.data());
        if (part.norm != nullptr) normalize(ops, call, part, values);
        if (part.rotates) rotate(call.rotation, angles, values);
        ops.from_float(values.data(), {call.dtype, part.dim}, rounded.data());
        from = rounded.data();
      }
      write_row(ops, call, part, from, head, part.by_token ? 0 : slot / call.page_size,
                part.by_token ? token : slot % call.page_size);
    }
  }
}

}  // namespace

void write_cache(const CacheWrite& call) {
  const TileOps& ops = best_instruction_set().tile_ops;
  int values = 0;
  for (const CachePart& part : call.parts) values += part.heads * part.dim;
  parallel_rows(call.tokens, values, [&](int token) { write_token(ops, call, token); });
}

}  // namespace turnout::cpu
