// The kernels, written once. Each instruction set includes this after its SIMD layer, inside its namespace.

constexpr int block_vectors = block_columns / lanes;
constexpr int k_tile_blocks = k_tile_columns / block_columns;

TURNOUT_INLINE Vec load(const void* from) {
  Vec values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

TURNOUT_INLINE void store(float* to, Vec values) { std::memcpy(to, &values, sizeof values); }

/// Prefetches the cache line `offset` bytes on, which may lie past the end of the tensor.
TURNOUT_INLINE void prefetch(const uint8_t* bytes, int64_t offset) {
  __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<uintptr_t>(bytes) + offset));
}

/// Makes the compiler load a vector once, where it would read memory again in each instruction that uses it.
/// It also keeps it from reordering integer additions, which would spill the accumulators.
template <class Vector>
TURNOUT_INLINE Vector in_register(Vector values) {
#ifdef __x86_64__
  asm("" : "+v"(values));
#endif
  return values;
}

/// Every 4-bit decoder yields its columns in the order of `lookup`.
inline int position(Format format, int column) {
  return trait_is<&FormatTraits::bits, 4>(format) ? nibble_position(column) : column;
}

#include "cpu/simd/activation-inl.h"
#include "cpu/simd/gemm/decoders-inl.h"
#include "cpu/simd/gemm/row_major-inl.h"
#include "cpu/simd/gemm/transposed-inl.h"

// These use the parts above.
#include "cpu/simd/convert-inl.h"

#include "cpu/simd/attention-inl.h"
#include "cpu/simd/dequantize-inl.h"
#include "cpu/simd/norm-inl.h"

template <DType Type>
void gemm_dense(const Gemm& gemm) {
  if (is_transposed(*gemm.weight)) return gemm_transposed<Type>(gemm);
  gemm_row_major<DenseDecoder<Type>>(gemm);
}

inline void clear_acc(const Gemm& gemm) {
  for (int token = 0; token < gemm.tokens; ++token) {
    std::fill_n(gemm.acc + token * gemm.acc_stride, round_up(gemm.rows, acc_row_multiple), 0.0F);
  }
}

inline void run_gemm(const Gemm& gemm) {
  clear_acc(gemm);
  const WeightData& weight = *gemm.weight;
  if (weight.columns == 0) return;
  visit_format(weight.format, [&]<Format F>(FormatConstant<F>) {
    if constexpr (traits_of(F).code == Code::of_dtype && !traits_of(F).has_scales) {
      if (weight.values.dtype == DType::bf16) return gemm_dense<DType::bf16>(gemm);
      if (weight.values.dtype == DType::fp16) return gemm_dense<DType::fp16>(gemm);
      gemm_dense<DType::fp32>(gemm);
    } else if constexpr (F == Format::fp8) {
      if (weight.fp8_dtype() == DType::e4m3fnuz) return gemm_row_major<Fp8Decoder<DType::e4m3fnuz>>(gemm);
      gemm_row_major<Fp8Decoder<DType::e4m3>>(gemm);
    } else {
      gemm_row_major<FormatDecoder<F>>(gemm);
    }
  });
}
