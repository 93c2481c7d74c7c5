// The integer GEMM of int8 inputs with a weight that has `integer_codes`, for AVX2 and AVX-512.
//
// A row's superblock fills 256 bits of each vector, so AVX-512 holds two rows in one and gives AVX2's bits.
// Four rows are decoded into the L1 cache, and multiplied by all the tokens. A superblock of a row takes
// about 10 cycles to decode and 6 a token (Zen 3), so memory bounds one token and the integer units bound
// many. Its 256 columns take 20 vector operations, against 32 in fp32, on twice as many of Zen 3's units.

#include "cpu/simd/gemm/int8_inputs-inl.h"

constexpr int superblock_bytes = superblock_columns / 2;
constexpr int vector_rows = lanes / superblock_blocks;
constexpr int int8_panel_rows = 4;
constexpr int int8_panel_vectors = int8_panel_rows / vector_rows;
/// A panel then takes 18 KiB.
constexpr int k_tile_superblocks = 16;

struct WeightSuperblock {
  std::array<Ints, superblock_vectors> codes;
  std::array<F32x8, vector_rows> scales;
};

/// Each format with `integer_codes` specialises this. `codes` gives unsigned bytes, each of which stands for
/// (byte - `zero`) * `post_scale`. `scales` gives a superblock's scales, ordered by `lane_of_block`.
template <Format F>
class IntegerDecoder;

template <>
class IntegerDecoder<Format::mxfp4> {
 public:
  static constexpr int zero = 12;
  static constexpr float post_scale = 0.5F;

  TURNOUT_INLINE static Ints codes(Ints nibbles) {
    static constexpr std::array<uint8_t, 16> table{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return lookup_bytes(table, nibbles);
  }

  TURNOUT_INLINE void seek(const WeightData& weight, const KTile& k_tile) {
    scales_ = weight.scales.row(k_tile.expert, k_tile.row) + k_tile.first_block;
    prefetch(scales_, 16 * weight.scales.row_stride);
    prefetch(scales_, 16 * weight.scales.row_stride + cache_line);
  }

  /// As `e8m0_value`. Those past `blocks` are 1.
  [[nodiscard]] TURNOUT_INLINE F32x8 scales(int first, int blocks) const {
    uint64_t exponents = 0x7F7F7F7F7F7F7F7F;
    if (blocks == superblock_blocks) {
      std::memcpy(&exponents, scales_ + first, sizeof exponents);
    } else {
      for (int block = blocks - 1; block >= 0; --block) exponents = exponents << 8 | scales_[first + block];
    }
    const I32x8 order{0, 2, 4, 6, 1, 3, 5, 7};
    const __m256i bytes =
        _mm256_shuffle_epi8(_mm256_set1_epi64x(static_cast<int64_t>(exponents)), raw(order | ~0xFF));
    const F32x8 powers =
        _mm256_castsi256_ps(_mm256_max_epi32(_mm256_slli_epi32(bytes, 23), _mm256_set1_epi32(1 << 22)));
    return _mm256_fmadd_ps(powers, F32x8{}, powers);  // infinity becomes NaN
  }

 private:
  const uint8_t* scales_;
};

template <>
class IntegerDecoder<Format::int4> {
 public:
  static constexpr int zero = 8;
  static constexpr float post_scale = 1;

  TURNOUT_INLINE static Ints codes(Ints nibbles) { return nibbles; }

  TURNOUT_INLINE void seek(const WeightData& weight, const KTile& k_tile) {
    expand_scales(weight, k_tile, scales_.data());
    store(&scales_[k_tile.blocks], Vec{});
  }

  [[nodiscard]] TURNOUT_INLINE F32x8 scales(int first, int /*blocks*/) const {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(&scales_[first]),
                                    _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
  }

 private:
  std::array<float, k_tile_superblocks * superblock_blocks + lanes> scales_;
};

/// Decodes one vector's rows, which start at `bytes`. Reads only their first `blocks` blocks.
template <class Decoder>
TURNOUT_INLINE void decode_superblock(const uint8_t* bytes, int64_t row_stride, int blocks,
                                      WeightSuperblock& superblock) {
  std::array<Ints, 4> pairs;
  TURNOUT_UNROLL for (int i = 0; i < 4; ++i) {
    const I32x8 block_of_lane = I32x8{0, 0, 0, 0, 1, 1, 1, 1} + 2 * i;
    std::array<I32x8, vector_rows> rows;
    TURNOUT_UNROLL for (int row = 0; row < vector_rows; ++row) {
      const uint8_t* from = bytes + row * row_stride + 32 * i;
      rows[row] = ints(blocks == superblock_blocks
                           ? _mm256_loadu_si256(as<__m256i>(from))
                           : _mm256_maskload_epi32(as<int>(from), raw(block_of_lane < blocks)));
    }
    pairs[i] = join_rows(rows);
  }
  TURNOUT_UNROLL for (int half = 0; half < 2; ++half) {
    const Ints a = interleave_words(pairs[0], pairs[1], half);
    const Ints b = interleave_words(pairs[2], pairs[3], half);
    TURNOUT_UNROLL for (int i = 0; i < 2; ++i) {
      const Ints words = interleave_pairs(a, b, i);
      superblock.codes[2 * half + i] = Decoder::codes(words & 0x0F0F0F0F);
      superblock.codes[2 * half + i + 4] = Decoder::codes(words >> 4 & 0x0F0F0F0F);
    }
  }
}

using IntegerPanel = std::array<std::array<WeightSuperblock, int8_panel_vectors>, k_tile_superblocks>;

/// Multiplies a panel by tokens from `first_token` on. It prefetches `step` bytes for each superblock.
template <int Tokens>
Prefetcher multiply_integer_tile(const Gemm& gemm, const IntegerPanel& panel, const KTile& k_tile,
                                 int first_token, Prefetcher prefetcher, int64_t step) {
  std::array<const InputSuperblock*, Tokens> inputs;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    inputs[token] =
        as<InputSuperblock>(gemm.inputs[first_token + token]) + k_tile.first_block / superblock_blocks;
  }
  RegisterTile<int8_panel_vectors, Tokens> tile{};
  for (int superblock = 0; superblock < ceil_div(k_tile.blocks, superblock_blocks); ++superblock) {
    std::array<std::array<Ints, int8_panel_vectors>, Tokens> acc;
    TURNOUT_UNROLL for (int i = 0; i < superblock_vectors; ++i) {
      if (i < int8_panel_rows) prefetcher.advance(step);
      std::array<Ints, Tokens> codes;
      TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
        codes[token] = in_register(as_ints(load_for_each_row(&inputs[token][superblock].codes[i])));
      }
      TURNOUT_UNROLL for (int vector = 0; vector < int8_panel_vectors; ++vector) {
        const Ints weights = in_register(panel[superblock][vector].codes[i]);
        TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
          const Ints before =
              i == 0 ? as_ints(load_for_each_row(&inputs[token][superblock].offsets)) : acc[token][vector];
          acc[token][vector] = in_register(multiply_add_bytes(before, weights, codes[token]));
        }
      }
    }
    TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
      const Vec scales = load_for_each_row(&inputs[token][superblock].scales);
      TURNOUT_UNROLL for (int vector = 0; vector < int8_panel_vectors; ++vector) {
        tile[token][vector] =
            multiply_add(sum_halves(acc[token][vector]) * scales,
                         load(panel[superblock][vector].scales.data()), tile[token][vector]);
      }
    }
  }
  RegisterTile<int8_panel_rows, Tokens, F32x8> rows;
  TURNOUT_UNROLL for (int token = 0; token < Tokens; ++token) {
    TURNOUT_UNROLL for (int row = 0; row < int8_panel_rows; ++row) {
      rows[token][row] = row_of(tile[token][row / vector_rows], row % vector_rows);
    }
  }
  reduce_into<int8_panel_rows, Tokens>(
      rows, gemm.acc + first_token * gemm.acc_stride + (k_tile.row - gemm.first_row), gemm.acc_stride);
  return prefetcher;
}

/// Multiplies a panel by the tokens from `token` on, in tiles of `Tokens` and then in smaller ones.
template <int Tokens>
TURNOUT_INLINE void multiply_integer_tiles(const Gemm& gemm, const IntegerPanel& panel, const KTile& k_tile,
                                           int token, Prefetcher prefetcher, int64_t step) {
  for (; token + Tokens <= gemm.tokens; token += Tokens) {
    prefetcher = multiply_integer_tile<Tokens>(gemm, panel, k_tile, token, prefetcher, step);
  }
  if constexpr (Tokens > 1) multiply_integer_tiles<Tokens - 1>(gemm, panel, k_tile, token, prefetcher, step);
}

template <class Decoder>
void gemm_by_integer_panels(const Gemm& gemm) {
  constexpr int block_bytes = block_columns / 2;
  const WeightData& weight = *gemm.weight;
  const int64_t row_stride = weight.values.row_stride;
  const int blocks = weight.columns / block_columns;
  // The next panel is prefetched in equal parts, by the decoder and by each tile.
  const int step = ceil_div(superblock_bytes, 1 + ceil_div(gemm.tokens, int8_tile_tokens));
  IntegerPanel panel;
  std::array<Decoder, vector_rows> decoders;
  for (int first_block = 0; first_block < blocks; first_block += k_tile_superblocks * superblock_blocks) {
    const int count = std::min(k_tile_superblocks * superblock_blocks, blocks - first_block);
    for (int first = gemm.first_row; first < gemm.first_row + gemm.rows; first += int8_panel_rows) {
      const KTile top{gemm.expert, first, first_block, count};
      const uint8_t* values = values_of<block_bytes>(weight, top);
      Prefetcher prefetcher(values, int8_panel_rows * row_stride, int64_t{count} * block_bytes, row_stride);
      for (int vector = 0; vector < int8_panel_vectors; ++vector) {
        TURNOUT_UNROLL for (int row = 0; row < vector_rows; ++row) {
          decoders[row].seek(weight, {gemm.expert, first + vector * vector_rows + row, first_block, count});
        }
        const uint8_t* bytes = values + vector * vector_rows * row_stride;
        const auto decode = [&](int superblock, int valid_blocks) __attribute__((always_inline)) {
          TURNOUT_UNROLL for (int row = 0; row < vector_rows; ++row) {
            prefetcher.advance(step);
            panel[superblock][vector].scales[row] =
                decoders[row].scales(superblock * superblock_blocks, valid_blocks);
          }
          decode_superblock<Decoder>(bytes + superblock * superblock_bytes, row_stride, valid_blocks,
                                     panel[superblock][vector]);
        };
        for (int superblock = 0; superblock < count / superblock_blocks; ++superblock)
          decode(superblock, superblock_blocks);
        if (count % superblock_blocks > 0) decode(count / superblock_blocks, count % superblock_blocks);
      }
      multiply_integer_tiles<int8_tile_tokens>(gemm, panel, top, 0, prefetcher, step);
    }
  }
}

inline void quantize_int8(Format format, float* input, int columns) {
  visit_format(format, [&]<Format F>(FormatConstant<F>) {
    if constexpr (traits_of(F).integer_codes) quantize_input<IntegerDecoder<F>>(input, columns);
  });
}

inline void run_integer_gemm(const Gemm& gemm) {
  clear_acc(gemm);
  visit_format(gemm.weight->format, [&]<Format F>(FormatConstant<F>) {
    if constexpr (traits_of(F).integer_codes) gemm_by_integer_panels<IntegerDecoder<F>>(gemm);
  });
}

constexpr NarrowGemm integer_gemm{int8_position, quantize_int8, run_integer_gemm};
