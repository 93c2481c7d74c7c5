// The mainloop for int4, whose code times its scale has more bits than a 16-bit operand holds.
//
// A scale's sign and power of two go into the operand, exactly. Its mantissa is the unit in which the row's
// accumulators count, so before each group they are multiplied by the old unit over the new. That costs what
// promotion does, but needs no second accumulators, and one wgmma's rows are rescaled while the other's run.
#pragma once

#include "gpu/moe/sm90/prefill/mainloops/outliers.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class RescaledMainloop : public MainloopBase<Decoder> {
  using Base = MainloopBase<Decoder>;
  using Halves = Pair<Decoder::dtype>;

 public:
  __device__ __forceinline__ RescaledMainloop(SharedStorage<Decoder>& shared, typename Base::State& state,
                                              const Gemm& gemm, const WorkTile& work, int warp)
      : Base(shared, state, gemm),
        gemm_(gemm),
        gemm_index_(uniform(work.gemm)),
        expert_(uniform(work.expert)),
        warp_(warp),
        group_blocks_(gemm.block_scales.covers_k_tile ? 4
                                                      : 2 - gemm.weight.block_columns / block_columns % 2),
        ldmatrix_offsets_{ldmatrix_offset<Decoder>(work.gemm, warp, 0),
                          ldmatrix_offset<Decoder>(work.gemm, warp, 1)} {}

  __device__ __forceinline__ void start_tile(int row_tile) {
    row_tile_ = row_tile;
    fetch_groups(0);
  }

  template <int Width>
  __device__ __forceinline__ void multiply(Accumulators<Width>& acc, const Outliers<Decoder>& outliers) {
#pragma unroll
    for (float& unit : units_) unit = 1;
    // Of the four that the quad holds.
    int group = 0;
#pragma unroll 1
    for (int first = 0; first < this->blocks(); first += k_tile_blocks) {
      if (group % 4 == 0) {
        take_groups();
        const int next = first + 4 * group_blocks_;
        if (next < this->blocks()) fetch_groups(next);
      }
      const Stage<Decoder>& stage = this->wait();
      if (first + k_tile_blocks > this->blocks()) {
#pragma unroll 1
        for (int block = 0; first + block < this->blocks(); ++block) {
          const bool starts_group = (block & (group_blocks_ - 1)) == 0;
          multiply_blocks<Width, 1, 1>(stage, block, starts_group ? group++ : group - 1, starts_group, acc);
        }
      } else if (group_blocks_ == 4) {
        multiply_blocks<Width, k_tile_blocks, 4>(stage, 0, group++, true, acc);
      } else if (group_blocks_ == 2) {
        multiply_blocks<Width, k_tile_blocks, 2>(stage, 0, group, true, acc);
        group += 2;
      } else {
        multiply_blocks<Width, k_tile_blocks, 1>(stage, 0, group, true, acc);
        group += 4;
      }
      if (has_outliers_) add_outliers<Width>(outliers, stage, first, group - 1, acc);
      this->release(this->advance());
    }
  }

  [[nodiscard]] __device__ __forceinline__ float4 units() const {
    return {of_group(units_[0], 3), of_group(units_[1], 3), of_group(units_[2], 3), of_group(units_[3], 3)};
  }

 private:
  /// The number that a code's bits are the low mantissa of.
  static constexpr float code_base = Decoder::dtype == DType::bf16 ? 128 : 1024;

  [[nodiscard]] __device__ bool has_zero_points() const { return gemm_.weight.zeros.data != nullptr; }

  /// Within these bounds, the operand's type holds `code_base` plus any code, times the scale's power.
  static __device__ bool is_outlier(float scale) {
    constexpr float least = Decoder::dtype == DType::bf16 ? 0x1p-126F : 0x1p-24F;
    constexpr float end = Decoder::dtype == DType::bf16 ? 0x1p120F : 0x1p6F;
    return !(fabsf(scale) < end) || (fabsf(scale) < least && scale != 0);
  }

  /// The lanes of a quad load the four groups from `block` on. Past the row's end, they repeat its last.
  __device__ __forceinline__ void fetch_groups(int block) {
    const BlockScales& scales = gemm_.block_scales;
    const int lane = reread_thread_index() & 31;
    const uint32_t index = scales.index((block + lane % 4 * group_blocks_) * block_columns);
    uint32_t rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows[i] = gemm_.weight_row(row_tile_, tile_row<Decoder>(gemm_index_, warp_, lane / 4, i));
    if (has_zero_points()) {
      const auto stride = static_cast<uint32_t>(gemm_.weight.zeros.row_stride);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        zero_bytes_[i] = __ldg(gemm_.weight.zeros.row(expert_, 0) + (rows[i] * stride + index));
    }
    const uint32_t offset = index * scales.reader.bytes();
    const auto stride = static_cast<uint32_t>(scales.scales.row_stride);
    scales.reader.load(scale_bits_, [&](int i) TURNOUT_INLINE {
      return scales.of_expert(expert_) + (rows[i] * stride + offset);
    });
  }

  /// Adds `Blocks` blocks from `first` on, which is in `group`. The code has no branch, or ptxas would
  /// serialise its wgmmas.
  template <int Width, int Blocks, int GroupBlocks>
  __device__ __forceinline__ void multiply_blocks(const Stage<Decoder>& stage, int first, int group,
                                                  bool starts_group, Accumulators<Width>& acc) const {
    uint32_t words[2][4];
    uint32_t factors[4];
    uint32_t operands[2][2][4];
#pragma unroll
    for (int i = 0; i < 2 * Blocks; ++i) {
      const int block = i / 2;
      const int m = i % 2;
      if (block % 2 == 0)
        ldmatrix(words[m], shared_address(stage.weights) + (ldmatrix_offsets_[m] ^ (first + block) * 16));
      float ratios[2];
      if (block % GroupBlocks == 0) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          factors[2 * m + row] = of_group(factors_[2 * m + row], group + block / GroupBlocks);
          ratios[row] = of_group(starts_group ? ratios_[2 * m + row] : 1.0F, group + block / GroupBlocks);
        }
      }
      if (block > 0) wgmma_wait<1>();
      if (block % GroupBlocks == 0) {
        fence_operand(acc[m]);
#pragma unroll
        for (int n = 0; n < Width / 2; ++n) acc[m][n] *= ratios[n / 2 % 2];
        fence_operand(acc[m]);
      }
#pragma unroll
      for (int n = 0; n < 8; ++n)
        operands[m][n / 4][n % 4] = decode(words[m][block % 2 * 2 + n % 2], n / 2, factors[2 * m + n % 2]);
      fence_operand(operands[m]);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2; ++step)
        wgmma<Decoder::dtype, Width>(acc[m], operands[m][step],
                                     b_descriptor(stage, 2 * (first + block) + step), true);
      wgmma_commit();
    }
    wgmma_wait<0>();
    fence_operand(acc);
  }

  __device__ __forceinline__ void take_groups() {
    bool outliers = false;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float scale = gemm_.block_scales.reader.value(scale_bits_[row]);
      const float unit = float_from_bits(select_bits(0x007FFFFFU, bits_of(scale), bits_of(1.0F)));
      ratios_[row] =
          of_group(lane_index() % 4 == 3 ? units_[row] : unit, lane_index() + 3) * fast_reciprocal(unit);
      units_[row] = unit;
      outliers |= is_outlier(scale);
      const float power = is_outlier(scale) ? 0.0F : float_from_bits(bits_of(scale) & 0xFF800000U);
      const uint32_t zero_point = zero_bytes_[row] & 15U;
      const float offset =
          float_from_bits(bits_of(code_base) + zero_point * (0x800000U / static_cast<uint32_t>(code_base)));
      factors_[row] = Halves::pack(power, -offset * power);
    }
    has_outliers_ = any_in_wave(outliers);
  }

  /// A pair of a word's codes, less the zero point and times the power, with no rounding.
  static __device__ __forceinline__ uint32_t decode(uint32_t word, int pair, uint32_t factors) {
    const uint32_t codes = select_bits(0x000F000FU, word >> 4 * pair, Decoder::base);
    return Halves::bits(__hfma2(Halves::native(codes), Halves::native(Halves::repeat(factors, 0)),
                                Halves::native(Halves::repeat(factors, 1))));
  }

  /// From the lane of this quad that holds `group`.
  template <class T>
  static __device__ T of_group(T value, int group) {
    return __shfl_sync(full_mask, value, group, 4);
  }

  /// The accumulators count in the units of `group`.
  template <int Width>
  __device__ __forceinline__ void add_outliers(const Outliers<Decoder>& outliers, const Stage<Decoder>& stage,
                                               int first, int group, Accumulators<Width>& acc) const {
    const auto convert = [&](uint32_t word, int index, int row, int block, auto& out) {
      const BlockScales& scales = gemm_.block_scales;
      const int weight_row = gemm_.weight_row(row_tile_, row);
      const int column = (first + block) * block_columns;
      const float scale =
          scales.reader.value(scales.reader.load(scales.row(expert_, weight_row) + scales.offset(column)));
      const uint32_t zero_point =
          has_zero_points() ? gemm_.weight.zeros.row(expert_, weight_row)[scales.index(column)] : 8;
      Decoder::convert({word, 0}, out, Decoder::offsets_of(zero_point));
      const float unit = of_group(index < 2 ? units_[0] : units_[2], group);
      const float next_unit = of_group(index < 2 ? units_[1] : units_[3], group);
      return is_outlier(scale) ? scale * fast_reciprocal(index % 2 == 0 ? unit : next_unit) : 0.0F;
    };
    outliers.template add<Width>(stage, min(this->blocks() - first, k_tile_blocks), acc, convert);
  }

  const Gemm& gemm_;
  int gemm_index_;
  int expert_;
  int warp_;
  /// Between two changes of unit: 1, 2 or 4.
  int group_blocks_;
  int row_tile_;
  /// Of each wgmma.
  uint32_t ldmatrix_offsets_[2];
  /// By row, of this lane's next group.
  uint32_t scale_bits_[4];
  uint32_t zero_bytes_[4] = {8, 8, 8, 8};
  /// By row, for this lane's group: its unit, the unit before over that, and as a pair its power and what
  /// takes the zero point off.
  float units_[4];
  float ratios_[4];
  uint32_t factors_[4];
  /// Among the warp's four groups of each row.
  bool has_outliers_;
};

}  // namespace turnout::gpu::sm90::prefill
