// The kernels, written once. Each instruction set includes this after its SIMD layer, inside its namespace.

constexpr int block_vectors = block_columns / lanes;
constexpr int span_blocks = span_columns / block_columns;

TURNOUT_INLINE Vec load(const void* from) {
  Vec values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

TURNOUT_INLINE void store(float* to, Vec values) { std::memcpy(to, &values, sizeof values); }

/// Asks for the cache line `offset` bytes on, which may lie past the end of the tensor.
TURNOUT_INLINE void prefetch(const uint8_t* bytes, int64_t offset) {
  __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<uintptr_t>(bytes) + offset));
}

/// Makes the compiler load a vector once, where it would read memory again in each instruction that uses it.
/// It also keeps it from reordering integer sums, which spills them.
template <class Vector>
TURNOUT_INLINE Vector in_register(Vector values) {
#ifdef __x86_64__
  asm("" : "+v"(values));
#endif
  return values;
}

inline int position(Format format, int column) {
  return format == Format::dense || format == Format::fp8 ? column : nibble_position(column);
}

#include "cpu/simd/activation-inl.h"
#include "cpu/simd/decoders-inl.h"
#include "cpu/simd/row_major-inl.h"
#include "cpu/simd/transposed-inl.h"

// These use the parts above.
#include "cpu/simd/rows-inl.h"

#include "cpu/simd/attention-inl.h"

template <DType Type>
void multiply_dense(const Product& product) {
  if (is_transposed(*product.weight)) return multiply_transposed<Type>(product);
  multiply_row_major<Dense<Type>>(product);
}

inline void clear_sums(const Product& product) {
  for (int token = 0; token < product.tokens; ++token) {
    std::fill_n(product.sums + token * product.sums_stride, round_up(product.rows, sum_row_multiple), 0.0F);
  }
}

inline void multiply(const Product& product) {
  clear_sums(product);
  const WeightData& weight = *product.weight;
  if (weight.columns == 0) return;
  switch (weight.format) {
    case Format::mxfp4:
      return multiply_row_major<Mxfp4>(product);
    case Format::nvfp4:
      return multiply_row_major<Nvfp4>(product);
    case Format::int4:
      return multiply_row_major<Int4>(product);
    case Format::fp8:
      return multiply_row_major<Fp8>(product);
    case Format::dense:
      if (weight.values.dtype == DType::bf16) return multiply_dense<DType::bf16>(product);
      if (weight.values.dtype == DType::fp16) return multiply_dense<DType::fp16>(product);
      return multiply_dense<DType::fp32>(product);
  }
}
