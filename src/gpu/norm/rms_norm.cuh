// RMSNorm of one row by some whole warps. The norm's own kernel uses it, and so does `linear`'s prologue.
#pragma once

#include "base/calls/norm.h"
#include "gpu/dequant/fp32x8.cuh"

namespace turnout::gpu {

__device__ inline uint4 load_vector(const uint16_t* row, int vector) {
  return reinterpret_cast<const uint4*>(row)[vector];
}

/// A thread keeps its first vectors in registers, so a row of usual length is read once.
template <DType Type>
class RowNorm {
 public:
  static constexpr int held = 4;

  /// Starts the loads. `thread` counts among the `threads` that share the row.
  __device__ __forceinline__ RowNorm(const NormCall& call, int token, int thread, int threads)
      : call_(call), token_(token), thread_(thread), threads_(threads) {
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if (const int vector = thread + i * threads; vector < vectors()) held_[i] = load(vector);
    }
  }

  /// The sum of the squares that this warp has.
  [[nodiscard]] __device__ __forceinline__ float warp_squares() {
    float squares = 0;
    for_each([&](int /*vector*/, Vector& own) TURNOUT_INLINE {
      own.x = summed(own);
      const Fp32x8 values(own.x, Type);
      squares += values.dot(values);
    });
    return warp_sum(squares);
  }

  /// After `warp_squares`, calls `store(vector, sum with the residual, result)` for this thread's vectors.
  template <class Store>
  __device__ __forceinline__ void finish(float squares, Store store) {
    const float factor = 1 / sqrtf(squares / static_cast<float>(call_.columns) + call_.epsilon);
    for_each([&](int vector, const Vector& own) TURNOUT_INLINE {
      const uint4 sum = vector < held * threads_ ? own.x : summed(own);
      Fp32x8 values(sum, Type);
      const Fp32x8 weights(own.weights, Type);
#pragma unroll
      for (int i = 0; i < 8; ++i) values.values[i] = values.values[i] * factor * weights.values[i];
      store(vector, sum, values.packed(Type, 1));
    });
  }

 private:
  struct Vector {
    uint4 x;
    uint4 residual;
    uint4 weights;
  };

  [[nodiscard]] __device__ int vectors() const { return call_.columns / 8; }

  [[nodiscard]] __device__ __forceinline__ Vector load(int vector) const {
    return {load_vector(call_.x.row(token_), vector),
            call_.residual.data != nullptr ? load_vector(call_.residual.row(token_), vector) : uint4{},
            load_vector(call_.weight, vector)};
  }

  [[nodiscard]] __device__ __forceinline__ uint4 summed(const Vector& own) const {
    if (call_.residual.data == nullptr) return own.x;
    Fp32x8 sum(own.x, Type);
    sum.add(1, Fp32x8(own.residual, Type));
    return sum.packed(Type, 1);
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if (const int vector = thread_ + i * threads_; vector < vectors()) body(vector, held_[i]);
    }
#pragma unroll 1
    for (int vector = thread_ + held * threads_; vector < vectors(); vector += threads_) {
      Vector own = load(vector);
      body(vector, own);
    }
  }

  const NormCall& call_;
  int token_;
  int thread_;
  int threads_;
  Vector held_[held] = {};
};

/// Writes whichever of its two results the call asks for.
__device__ inline void store_norm(const NormCall& call, int token, int vector, uint4 sum, uint4 result) {
  if (call.summed.data != nullptr) reinterpret_cast<uint4*>(call.summed.row(token))[vector] = sum;
  if (call.out.data != nullptr) reinterpret_cast<uint4*>(call.out.row(token))[vector] = result;
}

}  // namespace turnout::gpu
