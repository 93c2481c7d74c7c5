// A packed weight in bf16, fp16 or fp32. A warp takes 256 columns of four rows, and a lane eight of each row.
// Writing the result bounds it.
#include "base/calls/dequantize.h"
#include "gpu/dequant/decoders.cuh"
#include "gpu/dequant/fp32x8.cuh"
#include "gpu/runtime/launch.h"

namespace turnout::gpu {
namespace {

constexpr int warps = 4;
constexpr int tile_rows = 4;
constexpr int tile_columns = 8 * warp_size;

struct Params {
  DequantizeCall call;
  BlockScales scales;
  /// One load takes a lane's codes.
  bool aligned;
  int column_tiles;
  FastDivmod row_tiles;
  int64_t tiles;
};

template <int Bits>
__device__ __forceinline__ BlockWords load_codes(const uint8_t* bytes, bool aligned) {
  if (aligned) {
    if constexpr (Bits == 8) return *reinterpret_cast<const uint2*>(bytes);
    return {*reinterpret_cast<const uint32_t*>(bytes), 0};
  }
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < Bits; ++i) words[i / 4] |= uint32_t{bytes[i]} << i % 4 * 8;
  return {words[0], words[1]};
}

/// In order, and before any scale.
template <class Decoder>
__device__ __forceinline__ Fp32x8 code_values(BlockWords words, uint32_t zero_point) {
  uint32_t pairs[4];
  if constexpr (Decoder::has_zero_points) {
    Decoder::convert(words, pairs, Decoder::offsets_of(zero_point));
  } else {
    Decoder::convert(words, pairs);
  }
  constexpr float factor = traits_of(Decoder::format).code == Code::e2m1 ? 0x1p14F : 1.0F;  // see e2m1_pairs
  Fp32x8 codes;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = Pair<DType::fp16>::unpack(pairs[i]);
    codes.values[Decoder::bits == 4 ? i : 2 * i] = pair.x * factor;
    codes.values[Decoder::bits == 4 ? i + 4 : 2 * i + 1] = pair.y * factor;
  }
  return codes;
}

/// An inexact product goes to its odd neighbour, which is no tie of a narrower type.
__device__ inline float product_rounded_to_odd(float a, float b) {
  const float product = a * b;
  const float error = fmaf(a, b, -product);
  const uint32_t bits = bits_of(product);
  return fabsf(error) > 0 ? float_from_bits((bits - ((bits ^ bits_of(error)) >> 31)) | 1U) : product;
}

__device__ __forceinline__ void store_products(const DequantizeCall& call, int64_t vector, Fp32x8 codes,
                                               float scale) {
  if (call.dtype == DType::fp32) {
    const float* values = codes.values;
#pragma unroll
    for (int half = 0; half < 2; ++half, values += 4) {
      reinterpret_cast<float4*>(call.out)[2 * vector + half] =
          float4{values[0] * scale, values[1] * scale, values[2] * scale, values[3] * scale};
    }
    return;
  }
#pragma unroll
  for (float& value : codes.values) value = product_rounded_to_odd(value, scale);
  reinterpret_cast<uint4*>(call.out)[vector] = codes.packed(call.dtype, 1);
}

template <class Decoder>
__global__ void __launch_bounds__(warps* warp_size) dequantize_kernel(const __grid_constant__ Params params) {
  const WeightData& weight = params.call.weight;
  const BlockScales& scales = params.scales;
  for (int64_t tile = int64_t{blockIdx.x} * warps + warp_index(); tile < params.tiles;
       tile += int64_t{gridDim.x} * warps) {
    const auto row_tile = static_cast<int>(tile / params.column_tiles);
    const int column =
        static_cast<int>(tile - int64_t{row_tile} * params.column_tiles) * tile_columns + 8 * lane_index();
    if (column >= weight.columns) continue;
    const int expert = params.row_tiles.divide(row_tile);
    const int first_row = (row_tile - expert * params.row_tiles.value()) * tile_rows;
    const auto row_at = [&](int i) TURNOUT_INLINE { return min(first_row + i, weight.rows - 1); };
    BlockWords words[tile_rows];
    uint32_t zeros[tile_rows] = {};
    uint32_t scale_bits[tile_rows];
#pragma unroll
    for (int i = 0; i < tile_rows; ++i) {
      words[i] = load_codes<Decoder::bits>(weight.values.row(expert, row_at(i)) + column / 8 * Decoder::bits,
                                           params.aligned);
      if constexpr (Decoder::has_zero_points)
        zeros[i] = weight.zeros.row(expert, row_at(i))[scales.index(column)];
    }
    scales.reader.load(scale_bits, [&](int i) TURNOUT_INLINE {
      return scales.row(expert, row_at(i)) + scales.offset(column);
    });
#pragma unroll
    for (int i = 0; i < tile_rows; ++i) {
      if (first_row + i >= weight.rows) continue;
      Fp32x8 codes = code_values<Decoder>(words[i], zeros[i]);
      float scale = scales.reader.scale(scale_bits[i]);
      if constexpr (Decoder::has_global_scale) {
#pragma unroll
        for (float& code : codes.values) code *= e4m3_values(scale_bits[i], 0).x;
        scale = weight.row_scale(expert, first_row + i);
      }
      const int64_t row = int64_t{expert} * weight.rows + first_row + i;
      store_products(params.call, row * (weight.columns / 8) + column / 8, codes, scale);
    }
  }
}

}  // namespace

void dequantize(const DequantizeCall& call) {
  const WeightData& weight = call.weight;
  const ByteRows& values = weight.values;
  const int64_t starts = reinterpret_cast<intptr_t>(values.data) | values.row_stride | values.expert_stride;
  const int column_tiles = ceil_div(weight.columns, tile_columns);
  const int row_tiles = ceil_div(weight.rows, tile_rows);
  const Params params{
      call,         BlockScales::of(weight), starts % traits_of(weight.format).bits == 0,
      column_tiles, FastDivmod(row_tiles),   int64_t{weight.experts} * row_tiles * column_tiles};
  const Launch shape{grid_blocks(ceil_div(params.tiles, warps)), warps * warp_size, 0, call.stream,
                     Start::after_previous};
  const auto run = [&]<class Decoder>(Decoder) {
    launch<dequantize_kernel<Decoder>>("launching the dequantisation", shape, params);
  };
  // fp16 holds every code exactly.
  if (weight.fp8_dtype() == DType::e4m3fnuz) return run(E4m3fnuzDecoder<DType::fp16>{});
  visit_format(weight.format, [&]<Format F>(FormatConstant<F>) {
    if constexpr (traits_of(F).has_scales) run(FormatDecoder<F, DType::fp16>{});
  });
}

}  // namespace turnout::gpu
