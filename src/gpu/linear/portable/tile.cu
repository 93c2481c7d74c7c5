// `linear` on the tensor cores, for few tokens. Reading the weight bounds it.
//
// A block takes a tile of 16 rows by up to 16 tokens. Its waves take turns along the columns, a stage of 128
// bytes of each row at a time, and add their sums in a fixed order, so a token has the same bits in any
// batch. A wave loads a stage in whole lines, and passes it to the lanes that decode it through 3 KB of
// shared memory of its own. The next stage waits in registers.
#include "gpu/dequant/dequantizer.cuh"
#include "gpu/linear/output.cuh"
#include "gpu/linear/portable/plan.h"
#include "gpu/runtime/launch.h"

namespace turnout::gpu::portable {
namespace {

/// One for each output of a tile.
constexpr int threads = tile_side * tile_side;
constexpr int waves = threads / wave_size;
constexpr int line_vectors = 8;

struct Params {
  WeightData weight;
  BlockScales scales;
  HeadRows x;
  LinearOutput out;
  int tokens;
  int token_tiles;
  int row_tiles;
  int64_t tiles;
};

struct Tile {
  int matrix;
  int first_row;
  int first_token;
};

/// One wave's part of a tile. Rows and tokens past the end repeat the last; columns past it are zeros.
template <class Decoder>
class Mainloop {
 public:
  static constexpr int block_vectors = Decoder::bits / 4;
  /// A block's room after each row keeps the lanes' reads out of each other's banks.
  using Stage = uint4[tile_side][line_vectors + block_vectors];

  __device__ __forceinline__ Mainloop(const Params& params, const Tile& tile) : params_(params) {
    const WeightData& weight = params.weight;
    const auto row_at = [&](int row) { return min(tile.first_row + row, weight.rows - 1); };
#pragma unroll
    for (int pass = 0; pass < passes; ++pass)
      code_rows_[pass] = reinterpret_cast<const uint4*>(weight.values.row(tile.matrix, row_at(line(pass))));
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      const int own = matrix::own_row(r);
      const int token = min(tile.first_token + own, params.tokens - 1);
      input_rows_[r] = reinterpret_cast<const uint4*>(params.x.row(token, tile.matrix));
      if constexpr (!dense) scale_rows_[r] = params.scales.row(tile.matrix, row_at(own));
      if constexpr (Decoder::has_zero_points) zero_rows_[r] = weight.zeros.row(tile.matrix, row_at(own));
    }
  }

  [[nodiscard]] __device__ __forceinline__ matrix::Accumulator run(Stage& stage) const {
    constexpr int step = waves * stage_columns;
    matrix::Accumulator acc{};
    int column = wave_index() * stage_columns;
    Loaded next = load(column);
#pragma unroll 1
    for (; column < params_.weight.columns; column += step) {
      sync_wave();
#pragma unroll
      for (int pass = 0; pass < passes; ++pass)
        stage[line(pass)][wave_lane() % line_vectors] = next.codes[pass];
      sync_wave();
      const Scales scales = prepared(next.scales);
      next = load(column + step);
#pragma unroll
      for (int block = 0; block < blocks; ++block) add_block(stage, scales, column, block, acc);
    }
    return acc;
  }

 private:
  using Dequant = Dequantizer<Decoder>;
  static constexpr bool dense = Decoder::scaling == Scaling::none;
  /// Promoting all of MXFP4's scales saves the check for those too large to fold.
  static constexpr bool promoted = Decoder::scaling == Scaling::promoted || Decoder::has_unfoldable_scales;
  static constexpr int lane_rows = matrix::lane_rows;
  static constexpr int passes = tile_side * line_vectors / wave_size;
  static constexpr int blocks = line_vectors / block_vectors;
  static constexpr int stage_columns = blocks * block_columns;
  static constexpr int k_tiles = ceil_div(blocks, k_tile_blocks);

  /// Each quarter of a row's lanes holds those of one of a K tile's four blocks.
  struct Scales {
    uint32_t bits[k_tiles][lane_rows];
    uint32_t zeros[k_tiles][lane_rows];
  };

  struct Loaded {
    uint4 codes[passes];
    Scales scales;
  };

  static __device__ int line(int pass) { return (pass * wave_size + wave_lane()) / line_vectors; }

  [[nodiscard]] __device__ __forceinline__ Loaded load(int first_column) const {
    constexpr int vector_columns = block_columns / block_vectors;
    const int columns = params_.weight.columns;
    const int vector = first_column / vector_columns + wave_lane() % line_vectors;
    Loaded loaded{};
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (vector * vector_columns < columns) loaded.codes[pass] = load_streaming(code_rows_[pass] + vector);
    }
    if constexpr (!dense) {
#pragma unroll
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
        const int block = k_tile * k_tile_blocks + matrix::own_quarter();
        const int column = min(first_column + block * block_columns, columns - block_columns);
        const uint32_t offset = Dequant::scale_offset(params_.scales, column);
#pragma unroll
        for (int r = 0; r < lane_rows; ++r) {
          loaded.scales.bits[k_tile][r] = Dequant::load_scale(params_.scales, scale_rows_[r] + offset);
          if constexpr (Decoder::has_zero_points)
            loaded.scales.zeros[k_tile][r] = __ldg(zero_rows_[r] + params_.scales.index(column));
        }
      }
    }
    return loaded;
  }

  [[nodiscard]] __device__ __forceinline__ Scales prepared(Scales scales) const {
    if constexpr (!dense) {
#pragma unroll
      for (int i = 0; i < k_tiles * lane_rows; ++i) {
        uint32_t& bits = scales.bits[i / lane_rows][i % lane_rows];
        bits = Dequant::template prepare<promoted>(params_.scales, bits);
      }
    }
    return scales;
  }

  __device__ __forceinline__ void add_block(const Stage& stage, const Scales& scales, int first_column,
                                            int block, matrix::Accumulator& acc) const {
    const int quarter = matrix::own_quarter();
    const int vector = first_column / 8 + 4 * block + quarter;
    uint4 weights[lane_rows];
    uint4 inputs[lane_rows] = {};
    float factors[lane_rows] = {};
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      if (8 * vector < params_.weight.columns) inputs[r] = input_rows_[r][vector];
      if constexpr (Decoder::bits == 4) inputs[r] = in_nibble_order(inputs[r]);
      const uint4* codes = &stage[matrix::own_row(r)][block * block_vectors];
      if constexpr (dense) {
        weights[r] = codes[quarter];
      } else {
        const uint32_t scale = matrix::from_quarter(scales.bits[block / 4][r], block % 4);
        const uint32_t zero =
            Decoder::has_zero_points ? matrix::from_quarter(scales.zeros[block / 4][r], block % 4) : 0;
        factors[r] = Dequant::template factor<promoted>(scale);
        weights[r] = Dequant::template decode<promoted>(
            reinterpret_cast<const typename Dequant::Codes*>(codes)[quarter], scale, zero);
      }
    }
    matrix::Accumulator sums = promoted ? matrix::Accumulator{} : acc;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      matrix::multiply<Decoder::dtype>(sums, matrix::operand_of(weights, half),
                                       matrix::operand_of(inputs, half));
    }
#pragma unroll
    for (int i = 0; i < 4 * lane_rows; ++i) {
      const float sum = sums.values[i / 4][i % 4];
      float& total = acc.values[i / 4][i % 4];
      total = promoted ? fmaf(sum, factors[i / 4], total) : sum;
    }
  }

  const Params& params_;
  const uint4* code_rows_[passes];
  const uint4* input_rows_[lane_rows];
  const uint8_t* scale_rows_[lane_rows];
  const uint8_t* zero_rows_[lane_rows];
};

template <class Decoder>
__global__ void __launch_bounds__(threads, 2) tile_linear_kernel(const __grid_constant__ Params params) {
  __shared__ typename Mainloop<Decoder>::Stage stages[waves];
  __shared__ float wave_sums[waves][tile_side][tile_side];
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();
  for (int64_t index = blockIdx.x; index < params.tiles; index += gridDim.x) {
    // Tiles of the same rows are neighbours, so that L2 serves all but the first.
    const auto row_tile = static_cast<int>(index / params.token_tiles);
    const Tile tile{row_tile / params.row_tiles, row_tile % params.row_tiles * tile_side,
                    static_cast<int>(index - int64_t{row_tile} * params.token_tiles) * tile_side};
    const int wave = wave_index();
    const matrix::Accumulator acc = Mainloop<Decoder>(params, tile).run(stages[wave]);
#pragma unroll
    for (int i = 0; i < 4 * matrix::lane_rows; ++i)
      wave_sums[wave][matrix::own_column(i % 4)][matrix::own_row(i / 4)] = acc.values[i / 4][i % 4];
    __syncthreads();
    const int token = tile.first_token + thread_index() / tile_side;
    const int row = tile.first_row + thread_index() % tile_side;
    if (token < params.tokens && row < params.weight.rows) {
      float sum = 0;
#pragma unroll
      for (const auto& sums : wave_sums) sum += sums[thread_index() / tile_side][thread_index() % tile_side];
      if constexpr (Decoder::has_global_scale) sum *= params.weight.row_scale(tile.matrix, row);
      store_output(params.out, params.out.index(token, tile.matrix, row), sum * Decoder::output_factor,
                   bias_bits(params.out, token, row));
    }
    __syncthreads();
  }
}

}  // namespace

void run_tile_linear(const LinearCall& call) {
  const LinearProblem& problem = call.problem;
  const WeightData& weight = *problem.weight;
  const int token_tiles = ceil_div(problem.tokens, tile_side);
  const int row_tiles = ceil_div(weight.rows, tile_side);
  const Params params{weight,         BlockScales::of(weight),
                      call.x,         call.out,
                      problem.tokens, token_tiles,
                      row_tiles,      int64_t{weight.experts} * row_tiles * token_tiles};
  with_portable_decoder(weight, problem.dtype, [&]<class Decoder>(Decoder) {
    launch<tile_linear_kernel<Decoder>>("launching the portable linear kernel",
                                        {grid_blocks(params.tiles), threads, 0, call.stream, Start::early},
                                        params);
  });
}

}  // namespace turnout::gpu::portable
