// Cache writes.
#include <array>
#include <cstring>

#include "base/calls/cache.h"
#include "cpu/simd/instruction_set.h"
#include "cpu/threads/team.h"

namespace turnout::cpu {
namespace {

void write_row(const TileOps& ops, const CachePart& part, DType dtype, int token, int head, int page,
               int offset) {
  const uint8_t* from = part.from.row(token, head);
  uint8_t* to = part.to.row(page, offset, head);
  if (part.conversion == CacheConversion::none) {
    std::memcpy(to, from, part.dim * sizeof(uint16_t));
    return;
  }
  alignas(cache_line) std::array<float, max_key_dim> values;
  ops.to_float({&from, 1}, {dtype, part.dim}, values.data());
  switch (part.conversion) {
    case CacheConversion::to_bf16:
      return ops.from_float(values.data(), {DType::bf16, part.dim}, to);
    case CacheConversion::given_scale:
      return ops.from_float(values.data(), {DType::e4m3, part.dim, part.scale.of(head)}, to);
    case CacheConversion::group_scales:
      for (int first = 0; first < part.dim; first += GroupedRow::group) {
        const float scale = group_scale(ops.amax(&values[first], GroupedRow::group));
        reinterpret_cast<float*>(to + GroupedRow::scales_offset)[first / GroupedRow::group] = scale;
        ops.from_float(&values[first], {DType::e4m3, GroupedRow::group, scale}, to + first);
      }
      return;
    default:
      const float scale = index_key_scale(ops.amax(values.data(), part.dim),
                                          part.conversion == CacheConversion::row_scale_pow2);
      part.row_scales.at(page, offset) = scale;
      ops.from_float(values.data(), {DType::e4m3, part.dim, scale}, to);
  }
}

void write_token(const TileOps& ops, const CacheWrite& call, int token) {
  const int slot = call.slot(token);
  if (slot < 0) return;
  for (const CachePart& part : call.parts) {
    for (int head = 0; head < call.heads && part.dim > 0; ++head) {
      write_row(ops, part, call.dtype, token, head, slot / call.page_size, slot % call.page_size);
    }
  }
}

}  // namespace

void write_cache(const CacheWrite& call) {
  const TileOps& ops = best_instruction_set().tile_ops;
  parallel_rows(call.tokens, call.heads * (call.parts[0].dim + call.parts[1].dim),
                [&](int token) { write_token(ops, call, token); });
}

}  // namespace turnout::cpu
