// bf16-inl.h's GEMM on AMX, with its inputs and its care for subnormals. Reading the weight bounds it.
//
// A tile register holds a block of 16 rows of the weight, loaded as it is stored. It multiplies up to four
// groups of 16 tokens, which are transposed first, as the sums are afterwards. Every batch takes this one
// path.

constexpr int tile_side = 16;
static_assert(lanes == tile_side);
using Tile = std::array<Vec, tile_side>;

/// Registers 0 to 3 hold the groups' sums. The weights and the inputs each alternate between two more.
constexpr int weight_register = 4;
constexpr int input_register = 6;
/// 128 KiB of transposed inputs make a K tile. Sums carry over from one to the next, so its size changes no
/// bit.
constexpr int packed_input_tiles = 128;

/// [rows, tokens].
using TransposedSums = std::array<std::array<Vec, max_tile_tokens / tile_side>, max_task_rows>;

TURNOUT_INLINE Tile transposed(Tile tile) {
  TURNOUT_UNROLL for (int round = 0; round < 4; ++round) {
    Tile next;
    TURNOUT_UNROLL for (int i = 0; i < tile_side; ++i) next[i] =
        zip(tile[i / 2], tile[i / 2 + tile_side / 2], i % 2);
    tile = next;
  }
  return tile;
}

/// By block, then by group. The last token fills its group.
inline void pack_inputs(const Gemm& gemm, ByteRange range, int groups, Tile* packed) {
  for (int group = 0; group < groups; ++group) {
    BytePointers<tile_side> tokens;
    for (int i = 0; i < tile_side; ++i)
      tokens[i] = as<uint8_t>(gemm.inputs[std::min(group * tile_side + i, gemm.tokens - 1)]);
    Tile* to = packed + group;
    for (int64_t at = range.begin; at < range.end; at += pair_bytes, to += groups) {
      Tile tile;
      TURNOUT_UNROLL for (int i = 0; i < tile_side; ++i) tile[i] = load(tokens[i] + at);
      *to = transposed(tile);
    }
  }
}

/// Up to 16 rows of the GEMM, `spacing` apart.
struct AmxPanel {
  int first;
  int spacing;
  int rows;
};

template <int Count, class Body>
TURNOUT_INLINE void for_each_register(Body body) {
  if constexpr (Count > 1) for_each_register<Count - 1>(body);
  body(std::integral_constant<int, Count - 1>{});
}

template <int Groups, int Weights>
TURNOUT_INLINE void multiply_amx_block(const uint8_t* values, int64_t stride, const Tile* inputs) {
  tileloadd<Weights>(values, stride);
  for_each_register<Groups>([&]<int Group>(std::integral_constant<int, Group>) {
    tileloadd<input_register + Group % 2>(inputs + Group, pair_bytes);
    tdpbf16ps<Group, Weights, input_register + Group % 2>();
  });
}

template <int Groups>
void multiply_amx_panel(const Gemm& gemm, AmxPanel panel, ByteRange range, const Tile* inputs,
                        TransposedSums& sums) {
  const ByteRows& weight = gemm.weight->values;
  const uint8_t* values = weight.row(gemm.expert, gemm.first_row + panel.first);
  const int64_t stride = panel.spacing * weight.row_stride;
  const int64_t sums_stride = panel.spacing * int64_t{sizeof sums[0]};
  for_each_register<Groups>([&]<int Group>(std::integral_constant<int, Group>) {
    range.begin == 0 ? tilezero<Group>() : tileloadd<Group>(&sums[panel.first][Group], sums_stride);
  });
  int64_t at = range.begin;
  for (; panel.rows == tile_side && at + pair_bytes <= range.end; at += pair_bytes, inputs += Groups) {
    at / pair_bytes % 2 == 0 ? multiply_amx_block<Groups, weight_register>(values + at, stride, inputs)
                             : multiply_amx_block<Groups, weight_register + 1>(values + at, stride, inputs);
  }
  // A load of a whole tile would pass the weight's last row or column.
  for (; at < range.end; at += pair_bytes, inputs += Groups) {
    const int pairs = static_cast<int>(std::min<int64_t>(range.end - at, pair_bytes)) / 4;
    Tile padded{};
    for (int row = 0; row < panel.rows; ++row)
      padded[row] = load_first_pairs(values + row * stride + at, pairs);
    multiply_amx_block<Groups, weight_register>(as<uint8_t>(&padded), pair_bytes, inputs);
  }
  for_each_register<Groups>([&]<int Group>(std::integral_constant<int, Group>) {
    tilestored<Group>(&sums[panel.first][Group], sums_stride);
  });
}

inline void store_sums(const Gemm& gemm, const TransposedSums& sums) {
  for (int first = 0; first < gemm.tokens; first += tile_side) {
    for (int row = 0; row < gemm.rows; row += tile_side) {
      Tile tile;
      TURNOUT_UNROLL for (int i = 0; i < tile_side; ++i) tile[i] = sums[row + i][first / tile_side];
      tile = transposed(tile);
      TURNOUT_UNROLL for (int i = 0; i < tile_side; ++i) {
        if (first + i < gemm.tokens) store(gemm.acc + (first + i) * gemm.acc_stride + row, tile[i]);
      }
    }
  }
}

inline void run_amx_gemm(const Gemm& gemm) {
  const int64_t row_bytes = int64_t{2} * gemm.weight->columns;
  if (row_bytes == 0) return clear_acc(gemm);
  // PyTorch's kernels may count on finding their own configuration again.
  TileConfig callers;
  sttilecfg(callers);
  TileConfig own{.palette = 1};
  std::fill_n(own.row_bytes.begin(), 8, pair_bytes);
  std::fill_n(own.rows.begin(), 8, tile_side);
  ldtilecfg(own);

  constexpr std::array kernels{multiply_amx_panel<1>, multiply_amx_panel<2>, multiply_amx_panel<3>,
                               multiply_amx_panel<4>};
  static_assert(kernels.size() * tile_side == max_tile_tokens);
  const int groups = ceil_div(gemm.tokens, tile_side);
  const int whole = gemm.rows / tile_side;
  const int64_t step = int64_t{packed_input_tiles / groups} * pair_bytes;
  alignas(cache_line) std::array<Tile, packed_input_tiles> inputs;
  alignas(cache_line) TransposedSums sums;
  for (int64_t begin = 0; begin < row_bytes; begin += step) {
    const ByteRange range{begin, std::min(begin + step, row_bytes)};
    pack_inputs(gemm, range, groups, inputs.data());
    // As in `gemm_streaming`, a panel takes one row from each of 16 streams. Software prefetches gained
    // under 10% for one token, and lost as much for 64.
    for (int i = 0; i < whole; ++i)
      kernels[groups - 1](gemm, {i, whole, tile_side}, range, inputs.data(), sums);
    if (const int rest = gemm.rows % tile_side)
      kernels[groups - 1](gemm, {whole * tile_side, 1, rest}, range, inputs.data(), sums);
  }
  ldtilecfg(callers);
  store_sums(gemm, sums);
  recompute_small_sums(gemm);
}

constexpr NarrowGemm amx_gemm{bf16_position, round_to_bf16, run_amx_gemm};
