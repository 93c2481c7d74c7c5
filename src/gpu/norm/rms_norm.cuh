// RMSNorm of one row by some whole warps. The norm's own kernel uses it, and so does `linear`'s prologue.
#pragma once

#include "base/calls/norm.h"
#include "gpu/dequant/fp32x8.cuh"

namespace turnout::gpu {

__device__ inline uint4 load_vector(const uint16_t* row, int vector) {
  return reinterpret_cast<const uint4*>(row)[vector];
}

/// A thread keeps its first vectors in registers, so a row of usual length is read once. Without `Long`, no
/// row has more.
template <DType Type, bool Long = true, int Held = 4>
class RowNorm {
 public:
  static constexpr int held = Held;

  /// `thread` counts among the `threads` that share the row. It reads nothing yet.
  __device__ __forceinline__ RowNorm(const NormCall& call, int token, int thread, int threads)
      : x_(reinterpret_cast<const uint4*>(call.x.row(token)) + thread),
        residual_(reinterpret_cast<const uint4*>(call.residual.row(token)) + thread),
        weights_(reinterpret_cast<const uint4*>(call.weight) + thread),
        has_residual_(call.residual.data != nullptr),
        end_(call.columns / 8 - thread),
        threads_(threads),
        epsilon_(call.epsilon),
        inverse_columns_(fast_reciprocal(static_cast<float>(call.columns))) {}

  __device__ __forceinline__ void start_loads() {
#pragma unroll
    for (int i = 0; i < held; ++i) held_[i] = load(i * threads_);
  }

  /// The sum of the squares that this warp has.
  [[nodiscard]] __device__ __forceinline__ float warp_squares() {
    float squares = 0;
    for_each([&](int /*offset*/, Vector& own) TURNOUT_INLINE {
      own.x = summed(own);
      const Fp32x8 values(own.x, Type);
      squares += values.dot(values);
    });
    return warp_sum(squares);
  }

  /// After `warp_squares`, calls `store(offset from this thread's first vector, sum with the residual,
  /// result)`.
  template <class Store>
  __device__ __forceinline__ void finish(float squares, Store store) {
    const float factor = fast_rsqrt(fmaf(squares, inverse_columns_, epsilon_));
    for_each([&](int offset, const Vector& own) TURNOUT_INLINE {
      const uint4 sum = !Long || offset < held * threads_ ? own.x : summed(own);
      Fp32x8 values(sum, Type);
      const Fp32x8 weights(own.weights, Type);
#pragma unroll
      for (int i = 0; i < 8; ++i) values.values[i] = values.values[i] * factor * weights.values[i];
      store(offset, sum, values.packed(Type, 1));
    });
  }

 private:
  struct Vector {
    uint4 x;
    uint4 residual;
    uint4 weights;
  };

  [[nodiscard]] __device__ __forceinline__ Vector load(int offset) const {
    const bool inside = offset < end_;
    return {inside ? x_[offset] : uint4{}, inside && has_residual_ ? residual_[offset] : uint4{},
            inside ? weights_[offset] : uint4{}};
  }

  [[nodiscard]] __device__ __forceinline__ uint4 summed(const Vector& own) const {
    if (!has_residual_) return own.x;
    Fp32x8 sum(own.x, Type);
    sum.add(1, Fp32x8(own.residual, Type));
    return sum.packed(Type, 1);
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if (i * threads_ < end_) body(i * threads_, held_[i]);
    }
#pragma unroll 1
    for (int offset = held * threads_; Long && offset < end_; offset += threads_) {
      Vector own = load(offset);
      body(offset, own);
    }
  }

  /// This thread's first vectors.
  const uint4* x_;
  const uint4* residual_;
  const uint4* weights_;
  bool has_residual_;
  /// The vectors from there on.
  int end_;
  int threads_;
  float epsilon_;
  float inverse_columns_;
  Vector held_[held] = {};
};

/// Writes whichever of its two results the call asks for.
__device__ inline void store_norm(const NormCall& call, int token, int vector, uint4 sum, uint4 result) {
  if (call.summed.data != nullptr) reinterpret_cast<uint4*>(call.summed.row(token))[vector] = sum;
  if (call.out.data != nullptr) reinterpret_cast<uint4*>(call.out.row(token))[vector] = result;
}

}  // namespace turnout::gpu
