// Integer products of int8 inputs with MXFP4 or int4 weights, for AVX2 and AVX-512.
//
// A row's chunk fills 256 bits of each vector, so AVX-512 holds two rows in one, and gives AVX2's sums.
// Four rows are decoded into the L1 cache, and all tokens pass over them. A chunk of a row takes about 10
// cycles to decode and 6 a token (Zen 3), so memory bounds one token and the integer units bound many.

#include "cpu/simd/int8_inputs-inl.h"

constexpr int chunk_bytes = chunk_columns / 2;
constexpr int vector_rows = lanes / chunk_blocks;
constexpr int int8_panel_rows = 4;
constexpr int int8_panel_vectors = int8_panel_rows / vector_rows;
/// A panel then takes 18 KiB.
constexpr int span_chunks = 16;

struct WeightChunk {
  std::array<Ints, chunk_steps> codes;
  std::array<EightFloats, vector_rows> scales;
};

/// Codes are twice the e2m1 values.
class IntegerMxfp4 {
 public:
  static constexpr int zero = 12;
  static constexpr float unit = 0.5F;

  TURNOUT_INLINE static Ints codes(Ints nibbles) {
    static constexpr std::array<uint8_t, 16> table{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_bytes(table, nibbles);
  }

  TURNOUT_INLINE void seek(const WeightData& weight, const Span& span) {
    scales_ = weight.scales.row(span.expert, span.row) + span.first_block;
    prefetch(scales_, 16 * weight.scales.row_stride);
    prefetch(scales_, 16 * weight.scales.row_stride + cache_line);
  }

  /// As `e8m0_value`. Those past `blocks` are 1.
  [[nodiscard]] TURNOUT_INLINE EightFloats scales(int first, int blocks) const {
    uint64_t eight = 0x7F7F7F7F7F7F7F7F;
    if (blocks == chunk_blocks) {
      std::memcpy(&eight, scales_ + first, sizeof eight);
    } else {
      for (int block = blocks - 1; block >= 0; --block) eight = eight << 8 | scales_[first + block];
    }
    const EightInts order{0, 2, 4, 6, 1, 3, 5, 7};
    const __m256i bytes =
        _mm256_shuffle_epi8(_mm256_set1_epi64x(static_cast<int64_t>(eight)), raw(order | ~0xFF));
    const EightFloats powers =
        _mm256_castsi256_ps(_mm256_max_epi32(_mm256_slli_epi32(bytes, 23), _mm256_set1_epi32(1 << 22)));
    return _mm256_fmadd_ps(powers, EightFloats{}, powers);  // infinity becomes NaN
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

  [[nodiscard]] TURNOUT_INLINE EightFloats scales(int first, int /*blocks*/) const {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(&scales_[first]),
                                    _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  }

 private:
  std::array<float, span_chunks * chunk_blocks + lanes> scales_;
};

/// One vector's rows, which start at `bytes`. Reads only their first `blocks` blocks.
template <class Decoder>
TURNOUT_INLINE void decode_chunk(const uint8_t* bytes, int64_t row_stride, int blocks, WeightChunk& chunk) {
  std::array<Ints, 4> pairs;
  TURNOUT_UNROLL for (int i = 0; i < 4; ++i) {
    const EightInts block_of_lane = EightInts{0, 0, 0, 0, 1, 1, 1, 1} + 2 * i;
    std::array<EightInts, vector_rows> rows;
    TURNOUT_UNROLL for (int row = 0; row < vector_rows; ++row) {
      const uint8_t* from = bytes + row * row_stride + 32 * i;
      rows[row] =
          ints(blocks == chunk_blocks ? _mm256_loadu_si256(as<__m256i>(from))
                                      : _mm256_maskload_epi32(as<int>(from), raw(block_of_lane < blocks)));
    }
    pairs[i] = join_rows(rows);
  }
  TURNOUT_UNROLL for (int half = 0; half < 2; ++half) {
    const Ints a = interleave_words(pairs[0], pairs[1], half);
    const Ints b = interleave_words(pairs[2], pairs[3], half);
    TURNOUT_UNROLL for (int i = 0; i < 2; ++i) {
      const Ints eights = interleave_pairs(a, b, i);
      chunk.codes[2 * half + i] = Decoder::codes(eights & 0x0F0F0F0F);
      chunk.codes[2 * half + i + 4] = Decoder::codes(eights >> 4 & 0x0F0F0F0F);
    }
  }
}

using IntegerPanel = std::array<std::array<WeightChunk, int8_panel_vectors>, span_chunks>;

/// Multiplies a panel by tokens from `first_token` on. Meanwhile it prefetches `step` bytes for each chunk.
template <int Tokens>
Prefetcher multiply_integer_tile(const Product& product, const IntegerPanel& panel, const Span& span,
                                 int first_token, Prefetcher prefetcher, int64_t step) {
  std::array<const InputChunk*, Tokens> inputs;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    inputs[token] = as<InputChunk>(product.inputs[first_token + token]) + span.first_block / chunk_blocks;
  }
  Tile<int8_panel_vectors, Tokens> tile{};
  for (int chunk = 0; chunk < ceil_div(span.blocks, chunk_blocks); ++chunk) {
    std::array<std::array<Ints, int8_panel_vectors>, Tokens> sums;
    TURNOUT_UNROLL for (int i = 0; i < chunk_steps; ++i) {
      if (i < int8_panel_rows) prefetcher.advance(step);
      std::array<Ints, Tokens> codes;
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        codes[token] = in_register(bits_in(load_for_each_row(&inputs[token][chunk].codes[i])));
      }
      TURNOUT_UNROLL for (int vector = 0; vector < int8_panel_vectors; ++vector) {
        const Ints weights = in_register(panel[chunk][vector].codes[i]);
        TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
          const Ints before =
              i == 0 ? bits_in(load_for_each_row(&inputs[token][chunk].offsets)) : sums[token][vector];
          sums[token][vector] = in_register(add_products(before, weights, codes[token]));
        }
      }
    }
    TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
      const Vec scales = load_for_each_row(&inputs[token][chunk].scales);
      TURNOUT_UNROLL for (int vector = 0; vector < int8_panel_vectors; ++vector) {
        tile[token][vector] = multiply_add(sum_halves(sums[token][vector]) * scales,
                                           load(panel[chunk][vector].scales.data()), tile[token][vector]);
      }
    }
  }
  Tile<int8_panel_rows, Tokens, EightFloats> rows;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    TURNOUT_UNROLL for (int row = 0; row < int8_panel_rows; ++row) {
      rows[token][row] = row_of(tile[token][row / vector_rows], row % vector_rows);
    }
  }
  add_to_sums<int8_panel_rows, Tokens>(
      rows, product.sums + first_token * product.sums_stride + (span.row - product.first_row),
      product.sums_stride);
  return prefetcher;
}

/// Passes the tokens from `token` on over a panel, in tiles of `Tokens` and then in narrower ones.
template <int Tokens>
TURNOUT_INLINE void multiply_integer_tiles(const Product& product, const IntegerPanel& panel,
                                           const Span& span, int token, Prefetcher prefetcher, int64_t step) {
  for (; token + Tokens <= product.tokens; token += Tokens) {
    prefetcher = multiply_integer_tile<Tokens>(product, panel, span, token, prefetcher, step);
  }
  if constexpr (Tokens > 1) multiply_integer_tiles<Tokens - 1>(product, panel, span, token, prefetcher, step);
}

template <class Decoder>
void multiply_integers(const Product& product) {
  constexpr int block_bytes = block_columns / 2;
  const WeightData& weight = *product.weight;
  const int64_t row_stride = weight.values.row_stride;
  const int blocks = weight.columns / block_columns;
  // The next panel is prefetched in equal shares, by the decoder and by each tile.
  const int step = ceil_div(chunk_bytes, 1 + ceil_div(product.tokens, int8_tile_tokens));
  IntegerPanel panel;
  std::array<Decoder, vector_rows> decoders;
  for (int first_block = 0; first_block < blocks; first_block += span_chunks * chunk_blocks) {
    const int count = std::min(span_chunks * chunk_blocks, blocks - first_block);
    for (int first = product.first_row; first < product.first_row + product.rows; first += int8_panel_rows) {
      const Span top{product.expert, first, first_block, count};
      const uint8_t* values = values_of<block_bytes>(weight, top);
      Prefetcher prefetcher(values, int8_panel_rows * row_stride, int64_t{count} * block_bytes, row_stride);
      for (int vector = 0; vector < int8_panel_vectors; ++vector) {
        TURNOUT_UNROLL for (int row = 0; row < vector_rows; ++row) {
          decoders[row].seek(weight,
                             {product.expert, first + vector * vector_rows + row, first_block, count});
        }
        const uint8_t* bytes = values + vector * vector_rows * row_stride;
        const auto decode = [&](int chunk, int held) __attribute__((always_inline)) {
          TURNOUT_UNROLL for (int row = 0; row < vector_rows; ++row) {
            prefetcher.advance(step);
            panel[chunk][vector].scales[row] = decoders[row].scales(chunk * chunk_blocks, held);
          }
          decode_chunk<Decoder>(bytes + chunk * chunk_bytes, row_stride, held, panel[chunk][vector]);
        };
        for (int chunk = 0; chunk < count / chunk_blocks; ++chunk) decode(chunk, chunk_blocks);
        if (count % chunk_blocks > 0) decode(count / chunk_blocks, count % chunk_blocks);
      }
      multiply_integer_tiles<int8_tile_tokens>(product, panel, top, 0, prefetcher, step);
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

constexpr IntegerProducts integer_products{int8_position, pack_int8, multiply_int8};
