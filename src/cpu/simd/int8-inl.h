// Integer products of int8 inputs with MXFP4 or int4 weights, for AVX2. Included by avx2.cpp.
//
// A chunk is 8 blocks, each in a 32-bit lane of 8 vectors, so a lane's sum has one scale and needs no
// shuffle. Weights are made unsigned by adding their `zero`, and each input carries what that adds to its
// sums. Sums wrap in 16 bits, where the true one fits: 16 products of at most 12 x 127.
//
// Four rows are decoded into the L1 cache, and all tokens pass over them. A chunk of a row takes about 10
// cycles to decode and 6 a token (Zen 3), so memory bounds one token and the integer units bound many.

constexpr int chunk_blocks = lanes;
constexpr int chunk_columns = chunk_blocks * block_columns;
constexpr int chunk_bytes = chunk_columns / 2;
constexpr int chunk_steps = block_columns / 4;
constexpr int int8_panel_rows = 4;
/// A panel then takes 18 KiB.
constexpr int span_chunks = 16;

/// Two blocks share each load, so even blocks land in the lower half.
constexpr int lane_of_block(int block) { return block % 2 * 4 + block / 2; }

/// Step s of a block holds four even columns of its sth eight, and step s + 4 the odd ones.
constexpr int int8_position(int column) { return column / 8 * 8 + column % 2 * 4 + column % 8 / 2; }

struct InputChunk {
  std::array<Ints, chunk_steps> codes;
  /// In 16-bit lanes: minus what the weights' zero adds.
  Ints offsets;
  Vec scales;
};
static_assert(sizeof(InputChunk) == int8_chunk_floats * sizeof(float));

struct WeightChunk {
  std::array<Ints, chunk_steps> codes;
  Vec scales;
};

TURNOUT_INLINE __m256i raw(Ints values) { return __builtin_bit_cast(__m256i, values); }
TURNOUT_INLINE Ints ints(__m256i values) { return __builtin_bit_cast(Ints, values); }

/// Also keeps the compiler from reordering integer sums, which spills them.
TURNOUT_INLINE Ints in_register(Ints values) {
  asm("" : "+x"(values));
  return values;
}

/// Adds products of unsigned and signed bytes, two to each 16-bit lane.
TURNOUT_INLINE Ints add_products(Ints sums, Ints weights, Ints inputs) {
  return in_register(ints(_mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(weights), raw(inputs)))));
}

/// Codes are twice the e2m1 values.
class IntegerMxfp4 {
 public:
  static constexpr int zero = 12;
  static constexpr float unit = 0.5F;

  TURNOUT_INLINE static Ints codes(Ints nibbles) {
    static constexpr std::array<uint8_t, 16> table{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return ints(shuffle(table, raw(nibbles)));
  }

  TURNOUT_INLINE void seek(const WeightData& weight, const Span& span) {
    scales_ = weight.scales.row(span.expert, span.row) + span.first_block;
    prefetch(scales_, 16 * weight.scales.row_stride);
    prefetch(scales_, 16 * weight.scales.row_stride + cache_line);
  }

  /// As `e8m0_value`. Those past `blocks` are 1.
  [[nodiscard]] TURNOUT_INLINE Vec scales(int first, int blocks) const {
    uint64_t eight = 0x7F7F7F7F7F7F7F7F;
    if (blocks == chunk_blocks) {
      std::memcpy(&eight, scales_ + first, sizeof eight);
    } else {
      for (int block = blocks - 1; block >= 0; --block) eight = eight << 8 | scales_[first + block];
    }
    const Ints order{0, 2, 4, 6, 1, 3, 5, 7};
    const __m256i bytes =
        _mm256_shuffle_epi8(_mm256_set1_epi64x(static_cast<int64_t>(eight)), raw(order | ~0xFF));
    const Vec powers =
        _mm256_castsi256_ps(_mm256_max_epi32(_mm256_slli_epi32(bytes, 23), _mm256_set1_epi32(1 << 22)));
    return multiply_add(powers, Vec{}, powers);  // infinity becomes NaN
  }

 private:
  const uint8_t* scales_;
};

class IntegerInt4 {
 public:
  static constexpr int zero = 8;
  static constexpr float unit = 1;

  TURNOUT_INLINE static Ints codes(Ints nibbles) { return nibbles; }

  TURNOUT_INLINE void seek(const WeightData& weight, const Span& span) {
    spread_scales(weight, span, scales_.data());
    store(&scales_[span.blocks], Vec{});
  }

  [[nodiscard]] TURNOUT_INLINE Vec scales(int first, int /*blocks*/) const {
    return _mm256_permutevar8x32_ps(load(&scales_[first]), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  }

 private:
  std::array<float, span_chunks * chunk_blocks + lanes> scales_;
};

/// Rounds one group of an input into its lanes of a chunk.
TURNOUT_INLINE void pack_group(const float* values, int first_block, int blocks, float unit,
                               InputChunk& chunk) {
  const float scale = int8_input_scale(largest_magnitude(values, blocks * block_columns));
  Ints unordered{};
  for (int block = 0; block < blocks; ++block) {
    std::array<Ints, block_vectors> rounded;
    TURNOUT_UNROLL for (int i = 0; i < block_vectors; ++i) {
      const Vec scaled = load(values + block * block_columns + i * lanes) / scale;
      unordered |= bits_in(_mm256_cmp_ps(scaled, scaled, _CMP_UNORD_Q));
      rounded[i] = ints(_mm256_cvtps_epi32(scaled));
    }
    const Ints steps = ints(_mm256_packs_epi16(_mm256_packs_epi32(raw(rounded[0]), raw(rounded[1])),
                                               _mm256_packs_epi32(raw(rounded[2]), raw(rounded[3]))));
    TURNOUT_UNROLL for (int step = 0; step < chunk_steps; ++step) {
      chunk.codes[step][lane_of_block(first_block + block)] = steps[step];
    }
  }
  // No integer is NaN, so the scale carries it.
  const bool has_nan = _mm256_testz_si256(raw(unordered), raw(unordered)) == 0;
  for (int block = 0; block < blocks; ++block) {
    chunk.scales[lane_of_block(first_block + block)] = has_nan ? NAN : scale * unit;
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
    Ints added{};
    for (const Ints& codes : chunk.codes)
      added = add_products(added, ints(_mm256_set1_epi8(Decoder::zero)), codes);
    chunk.offsets = ints(_mm256_sub_epi16(_mm256_setzero_si256(), raw(added)));
    std::memcpy(input + first / chunk_columns * int8_chunk_floats, &chunk, sizeof chunk);
  }
}

/// Reads only the first `blocks` blocks.
template <class Decoder>
TURNOUT_INLINE void decode_chunk(const uint8_t* bytes, int blocks, WeightChunk& chunk) {
  std::array<Ints, 4> pairs;
  TURNOUT_UNROLL for (int i = 0; i < 4; ++i) {
    const Ints block_of_lane = Ints{0, 0, 0, 0, 1, 1, 1, 1} + 2 * i;
    pairs[i] = blocks == chunk_blocks
                   ? bits_in(load(bytes + 32 * i))
                   : ints(_mm256_maskload_epi32(as<int>(bytes + 32 * i), raw(block_of_lane < blocks)));
  }
  TURNOUT_UNROLL for (int half = 0; half < 2; ++half) {
    const __m256i a = half == 0 ? _mm256_unpacklo_epi32(raw(pairs[0]), raw(pairs[1]))
                                : _mm256_unpackhi_epi32(raw(pairs[0]), raw(pairs[1]));
    const __m256i b = half == 0 ? _mm256_unpacklo_epi32(raw(pairs[2]), raw(pairs[3]))
                                : _mm256_unpackhi_epi32(raw(pairs[2]), raw(pairs[3]));
    TURNOUT_UNROLL for (int i = 0; i < 2; ++i) {
      const Ints eights = ints(i == 0 ? _mm256_unpacklo_epi64(a, b) : _mm256_unpackhi_epi64(a, b));
      chunk.codes[2 * half + i] = Decoder::codes(eights & 0x0F0F0F0F);
      chunk.codes[2 * half + i + 4] = Decoder::codes(eights >> 4 & 0x0F0F0F0F);
    }
  }
}

using IntegerPanel = std::array<std::array<WeightChunk, int8_panel_rows>, span_chunks>;

/// Multiplies a panel by tokens from `first_token` on. Meanwhile it prefetches `step` bytes for each chunk.
template <int Tokens>
Prefetcher multiply_integer_tile(const Product& product, const IntegerPanel& panel, const Span& span,
                                 int first_token, Prefetcher prefetcher, int64_t step) {
  std::array<const InputChunk*, Tokens> inputs;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    inputs[token] = as<InputChunk>(product.inputs[first_token + token]) + span.first_block / chunk_blocks;
  }
  Tile<int8_panel_rows, Tokens> tile{};
  for (int chunk = 0; chunk < ceil_div(span.blocks, chunk_blocks); ++chunk) {
    std::array<std::array<Ints, int8_panel_rows>, Tokens> sums;
    TURNOUT_UNROLL for (int i = 0; i < chunk_steps; ++i) {
      if (i < int8_panel_rows) prefetcher.advance(step);
      std::array<Ints, Tokens> codes;
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        codes[token] = in_register(inputs[token][chunk].codes[i]);
      }
      TURNOUT_UNROLL for (int row = 0; row < int8_panel_rows; ++row) {
        const Ints weights = in_register(panel[chunk][row].codes[i]);
        TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
          sums[token][row] =
              add_products(i == 0 ? inputs[token][chunk].offsets : sums[token][row], weights, codes[token]);
        }
      }
    }
    TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
      TURNOUT_UNROLL for (int row = 0; row < int8_panel_rows; ++row) {
        const Vec blocks = _mm256_cvtepi32_ps(_mm256_madd_epi16(raw(sums[token][row]), _mm256_set1_epi16(1)));
        tile[token][row] =
            multiply_add(blocks * inputs[token][chunk].scales, panel[chunk][row].scales, tile[token][row]);
      }
    }
  }
  add_to_sums<int8_panel_rows, Tokens>(
      tile, product.sums + first_token * product.sums_stride + (span.row - product.first_row),
      product.sums_stride);
  return prefetcher;
}

template <class Decoder>
void multiply_integers(const Product& product) {
  constexpr int block_bytes = block_columns / 2;
  const WeightData& weight = *product.weight;
  const int blocks = weight.columns / block_columns;
  // The next panel is prefetched in equal shares, by the decoder and by each tile.
  const int step = ceil_div(chunk_bytes, 1 + ceil_div(product.tokens, 2));
  IntegerPanel panel;
  Decoder decoder;
  for (int first_block = 0; first_block < blocks; first_block += span_chunks * chunk_blocks) {
    const int count = std::min(span_chunks * chunk_blocks, blocks - first_block);
    for (int first = product.first_row; first < product.first_row + product.rows; first += int8_panel_rows) {
      const Span top{product.expert, first, first_block, count};
      Prefetcher prefetcher(values_of<block_bytes>(weight, top), int8_panel_rows * weight.values.row_stride,
                            int64_t{count} * block_bytes, weight.values.row_stride);
      for (int row = 0; row < int8_panel_rows; ++row) {
        const Span span{product.expert, first + row, first_block, count};
        const uint8_t* bytes = values_of<block_bytes>(weight, span);
        decoder.seek(weight, span);
        int chunk = 0;
        for (; chunk < count / chunk_blocks; ++chunk) {
          prefetcher.advance(step);
          decode_chunk<Decoder>(bytes + chunk * chunk_bytes, chunk_blocks, panel[chunk][row]);
          panel[chunk][row].scales = decoder.scales(chunk * chunk_blocks, chunk_blocks);
        }
        if (const int left = count % chunk_blocks; left > 0) {
          prefetcher.advance(step);
          decode_chunk<Decoder>(bytes + chunk * chunk_bytes, left, panel[chunk][row]);
          panel[chunk][row].scales = decoder.scales(chunk * chunk_blocks, left);
        }
      }
      int token = 0;
      for (; token + 2 <= product.tokens; token += 2) {
        prefetcher = multiply_integer_tile<2>(product, panel, top, token, prefetcher, step);
      }
      if (token < product.tokens) multiply_integer_tile<1>(product, panel, top, token, prefetcher, step);
    }
  }
}

inline void pack_int8(Format format, float* input, int columns) {
  format == Format::mxfp4 ? pack_input<IntegerMxfp4>(input, columns)
                          : pack_input<IntegerInt4>(input, columns);
}

inline void multiply_int8(const Product& product) {
  clear_sums(product);
  product.weight->format == Format::mxfp4 ? multiply_integers<IntegerMxfp4>(product)
                                          : multiply_integers<IntegerInt4>(product);
}
