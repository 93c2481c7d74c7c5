// bf16 queries as the operand of an fp16 GEMM, with no loss of range.
#pragma once

#include "gpu/attention/sm90/softmax.cuh"

namespace turnout::gpu::sm90::paged {

/// A warpgroup converts its queries in place, and gets what each thread's scores must be multiplied by.
///
/// A row whose largest value is below 1 or beyond fp16's range is first scaled, by a power of two that puts
/// that at the top of the range. So no value is off by more than 2^-25 of its row's largest, and most tiles'
/// scores need no multiplication.
__device__ __forceinline__ RowFactors convert_to_fp16(SmemTile<64, 2>& queries) {
  constexpr int vectors = line_bytes / vector_bytes;
  constexpr int bias = 127;
  constexpr int top = bias + 14;
  const int thread = reread_thread_index() % warpgroup_size;
  // Two lanes have each row, a panel each. They start at different vectors, against bank conflicts.
  uint4* own = queries.vectors[thread % 2] + thread / 2 * vectors;
  uint32_t pairs[vectors][4];
  uint32_t magnitudes = 0;
#pragma unroll
  for (int i = 0; i < vectors; ++i) {
    const uint4 vector = own[i ^ thread % vectors];
    memcpy(pairs[i], &vector, sizeof vector);
#pragma unroll
    for (const uint32_t pair : pairs[i]) magnitudes = __vmaxu2(magnitudes, pair & 0x7FFF7FFFU);
  }
  magnitudes = __vmaxu2(magnitudes, shuffle_xor(magnitudes, 1));
  const int exponent = static_cast<int>(max(magnitudes >> 16, magnitudes & 0xFFFFU) >> 7);
  const bool fits = magnitudes == 0 || (exponent >= bias && exponent <= top);
  const int raise = fits ? 0 : min(top - exponent, bias - 1);
  const float gain = __int_as_float((bias + raise) << 23);
  const auto convert = [&](uint32_t pair) TURNOUT_INLINE {
    const float2 values = Pair<DType::bf16>::unpack(pair);
    return Pair<DType::fp16>::pack(values.x * gain, values.y * gain);
  };
#pragma unroll
  for (int i = 0; i < vectors; ++i)
    own[i ^ thread % vectors] = {convert(pairs[i][0]), convert(pairs[i][1]), convert(pairs[i][2]),
                                 convert(pairs[i][3])};
  const float unit = __int_as_float((bias - raise) << 23);
  return {shuffle(unit, 2 * row_of(0)), shuffle(unit, 2 * row_of(1))};
}

}  // namespace turnout::gpu::sm90::paged
