// A fragment is the registers in which a lane holds the scales of `Rows` rows over one K tile. Its `decode`
// turns the lane's codes of one block of those rows into tensor-core operands.
#pragma once

#include "gpu/dequant/decoder.cuh"
#include "gpu/dequant/float_reader.cuh"
#include "gpu/runtime/matrix_tile.cuh"

namespace turnout::gpu {

/// Picks a row's block from ldmatrix results, each of which holds two rows of one vector and then of the
/// next.
template <class Decoder, int Loads>
__device__ __forceinline__ BlockWords block_words(const uint32_t (&words)[Loads][4], int block, int row) {
  static_assert(Decoder::bits == 4 || Decoder::bits == 8);
  if constexpr (Decoder::bits == 4) {
    return {words[block / 2][block % 2 * 2 + row], 0};
  } else {
    return {words[block][row], words[block][2 + row]};
  }
}

/// A row's scales in shared memory. They were copied as whole aligned words, so the K tile's first scale is
/// `shift` % 32 bits in.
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

/// For `Scaling::promoted`: the kernel multiplies each block's accumulators by `factor`.
template <class Decoder, int Rows>
class PromotedFragment {
 public:
  PromotedFragment() = default;

  /// Lane t of each four brings the direct scale of block t.
  __device__ PromotedFragment(const FloatReader& reader, const uint32_t (&bits)[Rows]) {
#pragma unroll
    for (int row = 0; row < Rows; ++row) scales_[row] = bits_of(reader.scale(bits[row]));
  }

  __device__ explicit PromotedFragment(const StagedScales (&staged)[Rows]) {
    static_assert(Decoder::staged_scale_bytes == k_tile_blocks, "one byte for each block");
#pragma unroll
    for (int row = 0; row < Rows; ++row) scales_[row] = staged[row].four_bytes();
  }

  /// The fragment that decodes `block`, where one scale does not cover the K tile.
  [[nodiscard]] __device__ const PromotedFragment& for_block(int /*block*/) const { return *this; }

  __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) Decoder::convert(words[row], out[row]);
  }

  [[nodiscard]] __device__ float factor(int row, int block) const {
    if constexpr (Decoder::staged_scales) {
      return Decoder::scale_value(scales_[row] >> 8 * block & 255U);
    } else {
      return float_from_bits(matrix::from_quarter(scales_[row], block));
    }
  }

  /// Where one direct scale covers the K tile.
  [[nodiscard]] __device__ float k_tile_factor(int row) const { return float_from_bits(scales_[row]); }

 private:
  uint32_t scales_[Rows];
};

/// Not const, so that no compiler knows them; a template, so that only the modules that use them hold them.
template <int Rows>
static __constant__ uint32_t powers_of_two[9] = {1, 2, 4, 8, 16, 32, 64, 128, 256};

/// Hopper's prefill kernel, which takes four rows at once, shifts by multiplying. ptxas would give some of
/// its shifts to the ALU pipe that all the masks go through, which costs 2 to 3%.
template <int Rows>
struct ShiftsFor {
  static __device__ uint32_t left(uint32_t value, int bits) {
    if constexpr (Rows == 4) {
      return value * powers_of_two<Rows>[bits];
    } else {
      return value << bits;
    }
  }
};

/// For `Scaling::folded`. A format derives from it, and fills `factors_` from its staged scales.
template <class Decoder, int Rows>
class FoldedFragment {
 public:
  __device__ void decode(const BlockWords (&words)[Rows], int block, uint32_t (&out)[Rows][4]) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      Decoder::template convert<ShiftsFor<Rows>>(words[row], out[row]);
      const uint32_t factors = block % 2 == 0 ? factors_[row][0] : factors_[row][1];
      multiply_pairs<Decoder::dtype>(out[row], Pair<Decoder::dtype>::repeat(factors, block / 2));
    }
  }

 protected:
  /// Pairs: of blocks 0 and 2, then of 1 and 3.
  uint32_t factors_[Rows][2];
};

/// A fragment whose `decode` may have to be followed by `rescale`.
template <class Fragment>
concept Rescales = requires(const Fragment& fragment) {
  fragment.needs_rescale();
};

}  // namespace turnout::gpu
