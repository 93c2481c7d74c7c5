// What every weight decoder has in common. docs/internals/portable.md has the overview.
//
// A row is decoded in blocks of 32 columns. Four lanes share a block, and each converts its eight codes to
// registers of the tensor cores' operand type.
#pragma once

#include "formats/traits.h"
#include "gpu/dequant/pairs.cuh"

namespace turnout::gpu {

inline constexpr int block_columns = 32;
inline constexpr int k_tile_blocks = 4;
inline constexpr int k_tile_columns = k_tile_blocks * block_columns;
static_assert(k_tile_columns == fp8_input_group);

/// Where a block's scale is applied.
enum class Scaling : uint8_t {
  none,
  /// To the converted codes, since code times scale is exact in the operand's type.
  folded,
  /// To the block's fp32 accumulators.
  promoted,
};

/// A lane's eight codes of one block of a row: in `x` if they have 4 bits, and in both words if 8.
using BlockWords = uint2;

/// Each format specialises this in formats/<name>.cuh. `Type` is x's dtype, and `Operand` the tensor cores'.
/// A specialisation derives from `DecoderTraits` and, unless it is dense, has:
/// - `convert(words, out)`, which gives a lane's codes without their scale. With zero points it also takes
///   `offsets_of` the block's;
/// - `scale_value(bits)`, a staged scale in fp32, if one may be promoted;
/// - `folded_scales(bits)`, if they are folded: the factors of a block's two halves, as a `Pair`;
/// - `Fragment<Rows>`, which holds a K tile's scales for the warp-specialised kernels: see fragments.cuh.
template <Format F, DType Type, DType Operand = Type>
struct FormatDecoder;

/// `ScaleBytes` is the size of one scale if the format fixes it, and 0 if each weight has a dtype for them.
template <Format F, DType Type, Scaling How, int ScaleBytes = 0, DType Operand = Type>
struct DecoderTraits {
  static_assert((How != Scaling::none) == traits_of(F).has_scales);

  static constexpr Format format = F;
  static constexpr DType dtype = Type;
  static constexpr DType operand_type = Operand;
  static constexpr bool fp8_inputs = Operand == DType::e4m3;
  static constexpr int bits = traits_of(F).bits;
  static constexpr bool has_global_scale = traits_of(F).has_global_scale;
  static constexpr bool has_zero_points = traits_of(F).has_zero_points;
  static constexpr Scaling scaling = How;

  /// Scales of a fixed size and block can be copied to shared memory beside the codes.
  static constexpr bool staged_scales = ScaleBytes > 0;
  /// Any others are read by each thread from global memory: see `BlockScales`.
  static constexpr bool direct_scales = How != Scaling::none && !staged_scales;
  /// What one row's staged scales take for a K tile.
  static constexpr int staged_scale_bytes =
      staged_scales ? ScaleBytes * k_tile_columns / traits_of(F).block_columns : 0;

  /// If so, `can_fold(bits)` tells which scales are too large to fold, and `folded_one` stands in for them.
  static constexpr bool has_unfoldable_scales = false;
  /// Undoes a power of two that decoding leaves in every weight.
  static constexpr float output_factor = 1.0F;

  /// The bytes of a row's staged scales that come before `column`, which starts a block.
  static constexpr __device__ int scale_bytes_before(unsigned column) {
    return static_cast<int>(column / block_columns * (staged_scale_bytes / k_tile_blocks));
  }
};

/// Eight 4-bit codes convert to the pairs (0, 4), (1, 5), (2, 6), (3, 7), since those lie 16 bits apart in
/// their word. This puts eight inputs in the same order.
__device__ inline uint4 in_nibble_order(uint4 inputs) {
  return {byte_perm(inputs.x, inputs.z, 0x5410), byte_perm(inputs.x, inputs.z, 0x7632),
          byte_perm(inputs.y, inputs.w, 0x5410), byte_perm(inputs.y, inputs.w, 0x7632)};
}

__device__ inline uint4 from_nibble_order(uint4 values) {
  return {byte_perm(values.x, values.y, 0x5410), byte_perm(values.z, values.w, 0x5410),
          byte_perm(values.x, values.y, 0x7632), byte_perm(values.z, values.w, 0x7632)};
}

}  // namespace turnout::gpu
