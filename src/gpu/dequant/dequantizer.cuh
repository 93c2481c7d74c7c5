// How a kernel whose lanes load their own scales drives a decoder, one block of 32 columns at a time.
//
// One lane loads a block's scale and prepares it, and the block's other lanes get it by shuffle. `Promoted`
// says that the stage's accumulators are multiplied by `factor`. That is so for `Scaling::promoted`, under
// FP8 inputs, and in a stage that has a scale too large to fold.
#pragma once

#include "gpu/dequant/decoders.cuh"

namespace turnout::gpu {

template <class Decoder>
struct Dequantizer {
  using Codes = std::conditional_t<Decoder::bits == 4, uint32_t, uint2>;
  static constexpr int block_scale_bytes = Decoder::staged_scale_bytes / k_tile_blocks;
  static_assert(Decoder::scaling == Scaling::none ||
                (Decoder::bits == sizeof(Codes) && block_scale_bytes <= 2));

  template <bool Promoted>
  static constexpr bool folds =
      Decoder::scaling == Scaling::folded && !(Promoted && Decoder::has_unfoldable_scales);

  static __device__ uint32_t scale_offset(const BlockScales& scales, int column) {
    if constexpr (Decoder::direct_scales) {
      return scales.offset(column);
    } else {
      return static_cast<uint32_t>(column) / (block_columns / block_scale_bytes);
    }
  }

  static __device__ uint32_t load_scale(const BlockScales& scales, const uint8_t* address) {
    if constexpr (Decoder::direct_scales) return scales.reader.load(address);
    return block_scale_bytes == 2 ? __ldg(reinterpret_cast<const uint16_t*>(address)) : __ldg(address);
  }

  template <bool Promoted>
  static __device__ uint32_t prepare(const BlockScales& scales, uint32_t bits) {
    if constexpr (folds<Promoted>) {
      return Decoder::folded_scales(bits);
    } else if constexpr (Decoder::direct_scales) {
      return bits_of(scales.reader.scale(bits));
    } else {
      return bits_of(Decoder::scale_value(bits));
    }
  }

  template <bool Promoted>
  static __device__ float factor(uint32_t prepared) {
    return folds<Promoted> ? 1.0F : float_from_bits(prepared);
  }

  template <bool Promoted>
  static __device__ uint4 decode(Codes codes, uint32_t prepared, uint32_t zero_point) {
    uint32_t pairs[4];
    if constexpr (Decoder::has_zero_points) {
      Decoder::convert(words_of(codes), pairs, Decoder::offsets_of(zero_point));
    } else {
      Decoder::convert(words_of(codes), pairs);
    }
    if constexpr (folds<Promoted>) {
      // Of a block's four lanes, the last two hold its second 16 columns.
      if (block_scale_bytes == 2)
        prepared = byte_perm(prepared, 0, matrix::own_quarter() < 2 ? 0x1010 : 0x3232);
      multiply_pairs<Decoder::dtype>(pairs, prepared);
    } else if constexpr (Decoder::has_unfoldable_scales) {
      multiply_pairs<Decoder::dtype>(pairs, Decoder::folded_one);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

 private:
  static __device__ BlockWords words_of(uint32_t codes) { return {codes, 0}; }
  static __device__ BlockWords words_of(uint2 codes) { return codes; }
};

}  // namespace turnout::gpu
