// Rounds an input to int8, and packs it as int8-inl.h reads it. The layout is in 256-bit vectors, whatever
// the instruction set.
//
// A chunk is 8 blocks, each in a 32-bit lane of 8 vectors, so a lane's sum has one scale and needs no
// shuffle. Weights are made unsigned by adding their `zero`, and each input carries what that adds to its
// sums. Sums wrap in 16 bits, where the true one fits: 16 products of at most 12 x 127.

constexpr int chunk_blocks = 8;
constexpr int chunk_columns = chunk_blocks * block_columns;
constexpr int chunk_steps = block_columns / 4;

/// Two blocks share each load, so even blocks land in the lower half.
constexpr int lane_of_block(int block) { return block % 2 * 4 + block / 2; }

/// Step s of a block holds four even columns of its sth eight, and step s + 4 the odd ones.
constexpr int int8_position(int column) { return column / 8 * 8 + column % 2 * 4 + column % 8 / 2; }

struct InputChunk {
  std::array<EightInts, chunk_steps> codes;
  /// In 16-bit lanes: minus what the weights' zero adds.
  EightInts offsets;
  EightFloats scales;
};
static_assert(sizeof(InputChunk) == int8_chunk_floats * sizeof(float));

/// Rounds one group of an input into its lanes of a chunk.
TURNOUT_INLINE void pack_group(const float* values, int first_block, int blocks, float unit,
                               InputChunk& chunk) {
  const float scale = int8_input_scale(largest_magnitude(values, blocks * block_columns));
  int unordered = 0;
  for (int block = 0; block < blocks; ++block) {
    std::array<EightInts, block_columns / 8> rounded;
    TURNOUT_UNROLL for (int i = 0; i < block_columns / 8; ++i) {
      const EightFloats scaled = _mm256_loadu_ps(values + block * block_columns + i * 8) / scale;
      unordered |= _mm256_movemask_ps(_mm256_cmp_ps(scaled, scaled, _CMP_UNORD_Q));
      rounded[i] = ints(_mm256_cvtps_epi32(scaled));
    }
    const EightInts steps = ints(_mm256_packs_epi16(_mm256_packs_epi32(raw(rounded[0]), raw(rounded[1])),
                                                    _mm256_packs_epi32(raw(rounded[2]), raw(rounded[3]))));
    TURNOUT_UNROLL for (int step = 0; step < chunk_steps; ++step) {
      chunk.codes[step][lane_of_block(first_block + block)] = steps[step];
    }
  }
  // No integer is NaN, so the scale carries it.
  for (int block = 0; block < blocks; ++block) {
    chunk.scales[lane_of_block(first_block + block)] = unordered != 0 ? NAN : scale * unit;
  }
}

template <class Decoder>
void pack_input(float* input, int columns) {
  constexpr int group_blocks = fp8_input_group / block_columns;
  for (int first = 0; first < columns; first += chunk_columns) {
    const int blocks = std::min(chunk_blocks, (columns - first) / block_columns);
    InputChunk chunk{};
    for (int block = 0; block < blocks; block += group_blocks) {
      pack_group(input + first + block * block_columns, block, std::min(group_blocks, blocks - block),
                 Decoder::unit, chunk);
    }
    for (const EightInts& codes : chunk.codes) {
      const __m256i added = _mm256_maddubs_epi16(_mm256_set1_epi8(Decoder::zero), raw(codes));
      chunk.offsets = ints(_mm256_sub_epi16(raw(chunk.offsets), added));
    }
    std::memcpy(input + first / chunk_columns * int8_chunk_floats, &chunk, sizeof chunk);
  }
}
