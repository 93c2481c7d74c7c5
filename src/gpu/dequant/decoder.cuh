// A weight format is one decoder type, which the tensor-core kernels are templated on. This is what they
// share.
//
// Rows are decoded in blocks of 32 columns. Thread t of a quad holds word t of each 16 bytes, and a decoder
// turns its words of a block into registers of `operand_type`. A decoder's `Fragment<Rows>` does that for
// `Rows` rows over up to 128 columns, and holds their scales.
#pragma once

#include "formats/codes.h"
#include "gpu/dequant/pairs.cuh"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu {

inline constexpr int block_columns = 32;
inline constexpr int k_tile_blocks = 4;
inline constexpr int k_tile_columns = k_tile_blocks * block_columns;
static_assert(k_tile_columns == fp8_input_group);

enum class Scaling : uint8_t {
  none,
  /// Code times scale is exact in the operand's type, so `decode` applies the scale.
  folded,
  /// `decode` gives bare codes, and the fp32 sums are multiplied by `factor`.
  promoted,
};

/// `Type` is x's. `WindowBytes` is what a span's scales take in a row, if they come through shared memory.
template <DType Type, int Bits, Scaling How, int WindowBytes = 0, DType Operand = Type>
struct DecoderTraits {
  static constexpr DType dtype = Type;
  static constexpr DType operand_type = Operand;
  static constexpr int bits = Bits;
  static constexpr Scaling scaling = How;
  static constexpr bool fp8_inputs = Operand == DType::e4m3;
  static constexpr bool staged_scales = WindowBytes > 0;
  /// Otherwise each thread reads its own from global memory: see `BlockScales`.
  static constexpr bool direct_scales = How != Scaling::none && !staged_scales;
  static constexpr int staged_scale_bytes = WindowBytes;
  static constexpr bool has_global_scale = false;
  /// Undoes a power of two that decoding leaves in every weight.
  static constexpr float output_factor = 1.0F;

  /// The bytes of a row's windowed scales that come before `column`, which starts a block.
  static constexpr __device__ int scale_bytes_before(unsigned column) {
    return static_cast<int>(column / block_columns * (WindowBytes / k_tile_blocks));
  }
};

template <DType Type>
struct Dense : DecoderTraits<Type, 16, Scaling::none> {};

/// A thread's words of one block of a row: one if 4-bit, two if 8-bit.
using BlockWords = uint2;

/// Picks them from ldmatrix results, each of which holds two rows of one vector and then of the next.
template <class Decoder, int Loads>
__device__ __forceinline__ BlockWords block_words(const uint32_t (&words)[Loads][4], int block, int row) {
  if constexpr (Decoder::bits == 4) {
    return {words[block / 2][block % 2 * 2 + row], 0};
  } else {
    return {words[block][row], words[block][2 + row]};
  }
}

/// A row's scales as they were copied: whole aligned words, the span's first scale `shift` % 32 bits in.
struct StagedScales {
  const uint32_t* words;
  uint32_t shift;

  static __device__ StagedScales at(const uint32_t* words, uint32_t offset) {
    return {words + offset / 4, 8 * offset};
  }

  [[nodiscard]] __device__ uint32_t four_bytes(int word = 0) const {
    return __funnelshift_r(words[word], words[word + 1], shift);
  }
};

/// A word of eight 4-bit codes decodes to the pairs (0, 4), (1, 5), (2, 6), (3, 7), since those lie 16 bits
/// apart. This puts eight inputs in the same order.
__device__ inline uint4 in_nibble_order(uint4 inputs) {
  return {byte_perm(inputs.x, inputs.z, 0x5410), byte_perm(inputs.x, inputs.z, 0x7632),
          byte_perm(inputs.y, inputs.w, 0x5410), byte_perm(inputs.y, inputs.w, 0x7632)};
}

__device__ inline uint4 from_nibble_order(uint4 values) {
  return {byte_perm(values.x, values.y, 0x5410), byte_perm(values.z, values.w, 0x5410),
          byte_perm(values.x, values.y, 0x7632), byte_perm(values.z, values.w, 0x7632)};
}

/// A span whose `decode` may have to be followed by `rescale`.
template <class Fragment>
concept Rescales = requires(const Fragment& span) {
  span.needs_rescale();
};

}  // namespace turnout::gpu
