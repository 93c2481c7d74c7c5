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
template <DType Type, bool Long, int Held>
class RowNorm {
 public:
  /// `thread` counts among the `threads` that share the row. It reads nothing yet.
  __device__ __forceinline__ RowNorm(const NormCall& call, int token, int thread, int threads)
      : call_(call),
        x_(call.x.row(token) + 8 * thread),
        residual_(call.residual.row(token) + 8 * thread),
        pending_(call.pending.row(token) + 8 * thread),
        weights_(call.weight + 8 * thread),
        end_(call.columns / 8 - thread),
        threads_(threads),
        inverse_columns_(fast_reciprocal(static_cast<float>(call.columns))) {}

  __device__ __forceinline__ void start_loads() {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      terms_[i] = load_terms(i * threads_);
      if (i < early_weights) held_[i].weights = load_weights(i * threads_);
    }
  }

  /// The sum of the squares that this warp has.
  [[nodiscard]] __device__ __forceinline__ float warp_squares() {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (i == 0 || i * threads_ < end_) held_[i].sum = sum_of(terms_[i]);
      if (i >= early_weights) held_[i].weights = load_weights(i * threads_);
    }
    float squares = 0;
    for_each([&](int /*offset*/, const Vector& own) TURNOUT_INLINE { squares += own.sum.dot(own.sum); });
    return warp_sum(squares);
  }

  /// After `warp_squares`, calls `store(offset from this thread's first vector, sum with the residual,
  /// result)`.
  template <class Store>
  __device__ __forceinline__ void finish(float squares, Store store) {
    const float factor = fast_rsqrt(fmaf(squares, inverse_columns_, call_.epsilon));
    for_each([&](int offset, const Vector& own) TURNOUT_INLINE {
      Fp32x8 values(own.weights, Type);
#pragma unroll
      for (int i = 0; i < 8; ++i) values.values[i] *= own.sum.values[i] * factor;
      store(offset, own.sum.packed(Type, 1), values.packed(Type, 1));
    });
  }

 private:
  /// The weights of later vectors wait for the registers that the sums leave.
  static constexpr int early_weights = 2;

  struct Terms {
    uint4 x;
    uint4 residual;
    uint4 pending;
  };

  struct Vector {
    Fp32x8 sum;
    uint4 weights;
  };

  [[nodiscard]] __device__ __forceinline__ Terms load_terms(int offset) const {
    const bool inside = offset < end_;
    return {inside ? load_vector(x_, offset) : uint4{},
            inside && call_.residual.data != nullptr ? load_vector(residual_, offset) : uint4{},
            inside && call_.pending.data != nullptr ? load_vector(pending_, offset) : uint4{}};
  }

  [[nodiscard]] __device__ __forceinline__ uint4 load_weights(int offset) const {
    return offset < end_ ? load_vector(weights_, offset) : uint4{};
  }

  [[nodiscard]] __device__ __forceinline__ Fp32x8 sum_of(const Terms& terms) const {
    Fp32x8 sum(terms.residual, Type);
    sum.add(1, Fp32x8(terms.pending, Type));
    sum.add(1, Fp32x8(terms.x, Type));
    return sum;
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (i * threads_ < end_) body(i * threads_, held_[i]);
    }
#pragma unroll 1
    for (int offset = Held * threads_; Long && offset < end_; offset += threads_)
      body(offset, {sum_of(load_terms(offset)), load_weights(offset)});
  }

  const NormCall& call_;
  /// This thread's first vectors.
  const uint16_t* x_;
  const uint16_t* residual_;
  const uint16_t* pending_;
  const uint16_t* weights_;
  /// The vectors from there on.
  int end_;
  int threads_;
  float inverse_columns_;
  Terms terms_[Held] = {};
  Vector held_[Held] = {};
};

/// Writes whichever of its two results the call asks for.
__device__ inline void store_norm(const NormCall& call, int token, int vector, uint4 sum, uint4 result) {
  if (call.summed.data != nullptr) reinterpret_cast<uint4*>(call.summed.row(token))[vector] = sum;
  if (call.out.data != nullptr) reinterpret_cast<uint4*>(call.out.row(token))[vector] = result;
}

}  // namespace turnout::gpu
