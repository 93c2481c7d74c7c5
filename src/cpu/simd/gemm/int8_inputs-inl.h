// Quantises an input to int8, in the layout that int8-inl.h reads. That is in 256-bit vectors, whatever the
// instruction set.
//
// A superblock is 8 blocks in 8 vectors. Each block keeps to one 32-bit lane, so a lane's accumulator has one
// scale and needs no shuffle. Weights are made unsigned by adding their `zero`, and each input carries the
// correction for that. The 16-bit accumulators may wrap, since the true sum fits: 16 x 12 x 127 at most.

constexpr int superblock_blocks = 8;
constexpr int superblock_columns = superblock_blocks * block_columns;
constexpr int superblock_vectors = block_columns / 4;

/// Two blocks share each load, so even blocks land in the lower half.
constexpr int lane_of_block(int block) { return block % 2 * 4 + block / 2; }

/// Vector v holds the even ones of a block's columns 8v to 8v + 7, and vector v + 4 the odd ones.
constexpr int int8_position(int column) { return column / 8 * 8 + column % 2 * 4 + column % 8 / 2; }

struct InputSuperblock {
  std::array<I32x8, superblock_vectors> codes;
  /// In 16-bit lanes: minus what the weights' zero adds.
  I32x8 offsets;
  F32x8 scales;
};
static_assert(sizeof(InputSuperblock) == superblock_floats * sizeof(float));

/// Quantises one scale group of an input into its lanes of a superblock.
TURNOUT_INLINE void quantize_group(const float* values, int first_block, int blocks, float post_scale,
                                   InputSuperblock& superblock) {
  const float scale = int8_input_scale(amax(values, blocks * block_columns));
  int unordered = 0;
  for (int block = 0; block < blocks; ++block) {
    std::array<I32x8, block_columns / 8> codes;
    TURNOUT_UNROLL for (int i = 0; i < block_columns / 8; ++i) {
      const F32x8 scaled = _mm256_loadu_ps(values + block * block_columns + i * 8) / scale;
      unordered |= _mm256_movemask_ps(_mm256_cmp_ps(scaled, scaled, _CMP_UNORD_Q));
      codes[i] = ints(_mm256_cvtps_epi32(scaled));
    }
    const I32x8 words = ints(_mm256_packs_epi16(_mm256_packs_epi32(raw(codes[0]), raw(codes[1])),
                                                _mm256_packs_epi32(raw(codes[2]), raw(codes[3]))));
    TURNOUT_UNROLL for (int vector = 0; vector < superblock_vectors; ++vector) {
      superblock.codes[vector][lane_of_block(first_block + block)] = words[vector];
    }
  }
  // An integer cannot hold NaN, so the scale carries it.
  for (int block = 0; block < blocks; ++block) {
    superblock.scales[lane_of_block(first_block + block)] = unordered != 0 ? NAN : scale * post_scale;
  }
}

template <class Decoder>
void quantize_input(float* input, int columns) {
  constexpr int group_blocks = fp8_input_group / block_columns;
  for (int first = 0; first < columns; first += superblock_columns) {
    const int blocks = std::min(superblock_blocks, (columns - first) / block_columns);
    InputSuperblock superblock{};
    for (int block = 0; block < blocks; block += group_blocks) {
      quantize_group(input + first + block * block_columns, block, std::min(group_blocks, blocks - block),
                     Decoder::post_scale, superblock);
    }
    for (const I32x8& codes : superblock.codes) {
      const __m256i added = _mm256_maddubs_epi16(_mm256_set1_epi8(Decoder::zero), raw(codes));
      superblock.offsets = ints(_mm256_sub_epi16(raw(superblock.offsets), added));
    }
    std::memcpy(input + first / superblock_columns * superblock_floats, &superblock, sizeof superblock);
  }
}
