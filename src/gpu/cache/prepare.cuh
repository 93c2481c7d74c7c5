// The norm and the rotation of a new row, eight values to a lane. The cache write uses them, and so does the
// attention kernel that fuses it.
#pragma once

#include "base/calls/cache.h"
#include "gpu/dequant/fp32x8.cuh"

namespace turnout::gpu {

/// A lane's eight values of a row.
struct RowVector {
  int token;
  int head;
  int vector;
  /// The neighbouring lanes that share the row's norm: a power of two.
  int lanes;
  /// The token's `Rotation::row_of`.
  int angles_row;
};

__device__ __forceinline__ Fp32x8 load_angles(const Array2d& table, int row, int column) {
  const int64_t at = table.index(row, column);
  if (table.dtype != DType::fp32)
    return {*reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(table.data) + at), table.dtype};
  const auto* from = reinterpret_cast<const float4*>(static_cast<const float*>(table.data) + at);
  const float4 halves[2] = {from[0], from[1]};
  return __builtin_bit_cast(Fp32x8, halves);
}

/// The codes of a vector after the part's norm and rotation. All the row's lanes call this.
__device__ __forceinline__ uint4 prepared_vector(const CacheWrite& call, const CachePart& part, DType dtype,
                                                 const RowVector& at) {
  const auto* row = reinterpret_cast<const uint4*>(part.from.row(at.token, at.head));
  const int vectors = part.dim / 8;
  const int own = min(at.vector, vectors - 1);
  const uint4 codes = row[own];
  if (part.norm == nullptr && !part.rotates) return codes;

  // All the loads come first.
  const Rotation& rotation = call.rotation;
  const int half = rotation.dim / 16;
  const bool rotates = part.rotates && own < 2 * half;
  const bool is_first = own < half;
  const int partner = !rotates || rotation.interleaved ? own : own + (is_first ? half : -half);
  const uint4 partner_codes = row[partner];
  const auto* norm = reinterpret_cast<const uint4*>(part.norm);
  const uint4 own_weights = norm != nullptr ? norm[own] : uint4{};
  const uint4 partner_weights = norm != nullptr ? norm[partner] : uint4{};
  Fp32x8 cosines;
  Fp32x8 sines;
  if (rotates && at.angles_row >= 0) {
    const int column = 8 * (rotation.interleaved ? own / 2 : min(own, partner));
    cosines = load_angles(rotation.cos_sin, at.angles_row, column);
    sines = load_angles(rotation.cos_sin, at.angles_row, column + 8 * half);
  }

  Fp32x8 values(codes, dtype);
  Fp32x8 partners(partner_codes, dtype);
  if (norm != nullptr) {
    float squares = 0;
    for (int vector = at.vector & (at.lanes - 1); vector < vectors; vector += at.lanes) {
      const Fp32x8 each(vector == own ? codes : row[vector], dtype);
      squares += each.dot(each);
    }
    for (int distance = 1; distance < at.lanes; distance *= 2) squares += shuffle_xor(squares, distance);
    const float factor = 1 / sqrtf(squares / static_cast<float>(part.dim) + call.epsilon);
    const Fp32x8 weights[2] = {{own_weights, dtype}, {partner_weights, dtype}};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values.values[i] = values.values[i] * factor * weights[0].values[i];
      partners.values[i] = partners.values[i] * factor * weights[1].values[i];
    }
  }
  if (!rotates) return values.packed(dtype, 1);
  Fp32x8 rotated;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto angle = [&](const Fp32x8& table) TURNOUT_INLINE {
      if (!rotation.interleaved) return table.values[i];
      return own % 2 == 0 ? table.values[i / 2] : table.values[4 + i / 2];
    };
    const float other = rotation.interleaved ? values.values[i ^ 1] : partners.values[i];
    const bool subtracts = rotation.interleaved ? i % 2 == 0 : is_first;
    rotated.values[i] = fmaf(values.values[i], angle(cosines), (subtracts ? -other : other) * angle(sines));
  }
  return rotated.packed(dtype, at.angles_row >= 0 ? 1 : float_from_bits(nan_bits));
}

}  // namespace turnout::gpu
