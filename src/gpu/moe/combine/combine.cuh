// The combine: the sum of a token's slot outputs, weighted by their gates. A warp takes 256 of its channels,
// and a lane eight.
#pragma once

#include "gpu/dequant/pairs.cuh"
#include "gpu/moe/sort/plan.h"

namespace turnout::gpu {

/// Lane j holds the token's j-th slot.
struct OwnSlot {
  /// Negative if it adds nothing.
  int position = -1;
  float gate = 1.0F;
};

struct Combine {
  static constexpr int vector_channels = 8;

  const uint4* slot_outputs;
  const int32_t* positions;
  Array2d gates;
  TokenRows out;
  int top_k;
  int row_vectors;

  static Combine of(const MoeCall& call) {
    return {call.region<uint4>(Region::slot_outputs),
            SortedSlots::of(call).positions,
            call.problem.gate_input ? Array2d{} : call.choices.gates,
            call.out,
            call.problem.top_k,
            call.problem.experts->hidden / vector_channels};
  }

  /// Bypasses L1, which may still hold the previous call's values at the same addresses.
  [[nodiscard]] __device__ OwnSlot own_slot(int token, int choice = lane_index()) const {
    OwnSlot own;
    if (choice < top_k) {
      own.position = load_cache_global(positions + token * top_k + choice);
      if (gates.data != nullptr) own.gate = load_gate(gates.index(token, choice));
    }
    if (own.position < 0) own.gate = 0;
    return own;
  }

  /// A vector of one slot's output, or null where there is nothing to add.
  [[nodiscard]] __device__ const uint4* vector_of(OwnSlot own, int choice, int vector) const {
    const int64_t position = shuffle(own.position, choice);
    return position >= 0 && vector < row_vectors ? slot_outputs + position * row_vectors + vector : nullptr;
  }

  /// Sums in the order of the choices. `load(from, rows)` reads `Batch` vectors at once, and zeros for null.
  template <DType Type, int Batch, class Load>
  __device__ __forceinline__ void sum(OwnSlot own, int token, int vector, Load load) const {
    float2 acc[4] = {};
#pragma unroll 1
    for (int first = 0; first < top_k; first += Batch) {
      const uint4* from[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) from[i] = vector_of(own, first + i, vector);
      uint4 rows[Batch];
      load(from, rows);
#pragma unroll
      for (int i = 0; i < Batch; ++i) add<Type>(shuffle(own.gate, first + i), rows[i], acc);
    }
    if (vector < row_vectors) reinterpret_cast<uint4*>(out.row(token))[vector] = rounded<Type>(acc);
  }

  template <DType Type>
  static __device__ __forceinline__ void add(float gate, uint4 row, float2 (&acc)[4]) {
    const uint32_t pairs[4] = {row.x, row.y, row.z, row.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 values = Pair<Type>::unpack(pairs[j]);
      acc[j] = {fmaf(gate, values.x, acc[j].x), fmaf(gate, values.y, acc[j].y)};
    }
  }

  template <DType Type>
  static __device__ __forceinline__ uint4 rounded(const float2 (&acc)[4]) {
    const auto packed = [&](int j) { return Pair<Type>::pack(acc[j].x, acc[j].y); };
    return {packed(0), packed(1), packed(2), packed(3)};
  }

 private:
  [[nodiscard]] __device__ float load_gate(int64_t at) const {
    return float_of(gates.dtype == DType::fp32
                        ? load_cache_global(static_cast<const uint32_t*>(gates.data) + at)
                        : load_cache_global(static_cast<const uint16_t*>(gates.data) + at),
                    gates.dtype);
  }
};

}  // namespace turnout::gpu
