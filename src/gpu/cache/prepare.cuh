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

/// Eight cosines, and the sines that lie `gap` columns after them.
struct Angles {
  Fp32x8 cosines;
  Fp32x8 sines;

  __device__ __forceinline__ void load(const Array2d& table, int row, int column, int gap) {
    const int64_t at = row * table.row_stride + column;
    if (table.dtype == DType::fp32) {
      const auto* from = reinterpret_cast<const float4*>(static_cast<const float*>(table.data) + at);
      cosines = Fp32x8(from[0], from[1]);
      sines = Fp32x8(from[gap / 4], from[gap / 4 + 1]);
      return;
    }
    const auto* from = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(table.data) + at);
    const uint4 codes[2] = {from[0], from[gap / 8]};
    cosines = Fp32x8(codes[0], table.dtype);
    sines = Fp32x8(codes[1], table.dtype);
  }
};

/// What a row with this sum of squares is multiplied by, before the norm's weights.
__device__ __forceinline__ float norm_factor(const CacheWrite& call, const CachePart& part, float squares) {
  return fast_rsqrt(fmaf(squares, fast_reciprocal(static_cast<float>(part.dim)), call.epsilon));
}

/// The codes of a vector after the part's norm and rotation. All the row's lanes call this. `Lanes` is 0, or
/// says that a row has just so many vectors.
template <DType Type, int Lanes = 0>
__device__ __forceinline__ uint4 prepared_vector(const CacheWrite& call, const CachePart& part,
                                                 const RowVector& at) {
  const auto* row = reinterpret_cast<const uint4*>(part.from.row(at.token, at.head));
  const int vectors = Lanes > 0 ? Lanes : part.dim / 8;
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
  Angles angles;
  if (rotates && at.angles_row >= 0)
    angles.load(rotation.cos_sin, at.angles_row, 8 * (rotation.interleaved ? own / 2 : min(own, partner)),
                8 * half);

  Fp32x8 values(codes, Type);
  Fp32x8 partners(partner_codes, Type);
  if (norm != nullptr) {
    float squares = 0;
    if constexpr (Lanes > 0) {
      squares = sum_over_lanes<1, Lanes>(values.dot(values));
    } else {
#pragma unroll 1
      for (int vector = at.vector & (at.lanes - 1); vector < vectors; vector += at.lanes) {
        const Fp32x8 each(row[vector], Type);
        squares += each.dot(each);
      }
      for (int distance = at.lanes / 2; distance > 0; distance /= 2)
        squares += shuffle_xor(squares, distance);
    }
    const float factor = norm_factor(call, part, squares);
    const Fp32x8 weights[2] = {{own_weights, Type}, {partner_weights, Type}};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values.values[i] = values.values[i] * factor * weights[0].values[i];
      partners.values[i] = partners.values[i] * factor * weights[1].values[i];
    }
  }
  if (!rotates) return values.packed(Type, 1);
  if (at.angles_row < 0) return values.packed(Type, float_from_bits(nan_bits));
  Fp32x8 rotated;
  if (rotation.interleaved) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Of copies, or clang would choose between addresses, and put the angles in scratch memory.
      const float cosines[2] = {angles.cosines.values[i], angles.cosines.values[4 + i]};
      const float sines[2] = {angles.sines.values[i], angles.sines.values[4 + i]};
      const float cosine = own % 2 == 0 ? +cosines[0] : +cosines[1];
      const float sine = own % 2 == 0 ? +sines[0] : +sines[1];
      rotated.values[2 * i] = fmaf(values.values[2 * i], cosine, -values.values[2 * i + 1] * sine);
      rotated.values[2 * i + 1] = fmaf(values.values[2 * i + 1], cosine, values.values[2 * i] * sine);
    }
  } else {
    const float sign = is_first ? -1 : 1;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      rotated.values[i] = fmaf(values.values[i], angles.cosines.values[i],
                               sign * partners.values[i] * angles.sines.values[i]);
  }
  return rotated.packed(Type, 1);
}

}  // namespace turnout::gpu
