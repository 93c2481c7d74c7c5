// NVFP4 weights: E2M1 codes with an e4m3 scale for each 16 columns. The epilogue applies the global scale.
#pragma once

#include "gpu/dequant/e2m1_pairs.cuh"
#include "gpu/dequant/e4m3_pairs.cuh"

namespace turnout::gpu {

/// A code times a scale has six significant bits, and with these powers of two it is always in range.
template <DType Type>
struct FormatDecoder<Format::nvfp4, Type> : DecoderTraits<Format::nvfp4, Type, Scaling::folded, 1> {
  static constexpr float output_factor = Type == DType::bf16 ? 0x1p8F : 0x1p7F;

  template <class Shifts = ShiftsFor<1>>
  static __device__ void convert(BlockWords words, uint32_t (&out)[4]) {
    e2m1_pairs<Type, Shifts>(words.x, out);
  }

  static __device__ uint32_t folded_scales(uint32_t bits) {
    constexpr float bias = Type == DType::bf16 ? 0x1p118F : 0x1p7F;
    const float2 scales = e4m3_values(bits, 0);
    return Pair<Type>::pack(scales.x * bias, scales.y * bias);
  }

  template <int Rows>
  struct Fragment : FoldedFragment<FormatDecoder, Rows> {
    Fragment() = default;
    __device__ explicit Fragment(const StagedScales (&staged)[Rows]) {
      // Of a block's four lanes, the last two hold its second 16 columns, and so take its second scale.
      const uint32_t own = lane_index() % 4 < 2 ? 0x6240U : 0x7351U;
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const uint32_t codes = byte_perm(staged[row].four_bytes(0), staged[row].four_bytes(1), own);
#pragma unroll
        for (int i = 0; i < 2; ++i) this->factors_[row][i] = folded_scales(codes >> 16 * i);
      }
    }
  };
};

}  // namespace turnout::gpu
