// The mainloop for MXFP4 weights and FP8 inputs.
//
// Each weight row keeps its accumulators in units of one shared exponent. A block's drop, how far its scale
// lies below that, goes into its e4m3 codes. A K tile then needs one promotion, by the slot's scale. Lane t
// of a quad decodes all of block t, and so needs one scale a row: the inputs are stored in that order.
#pragma once

#include "gpu/dequant/e2m1_table.cuh"
#include "gpu/dequant/e4m3_pairs.cuh"
#include "gpu/moe/sm90/prefill/mainloops/outliers.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class SharedExponentMainloop : public MainloopBase<Decoder> {
  using C = Config<Decoder>;

 public:
  __device__ __forceinline__ SharedExponentMainloop(SharedStorage<Decoder>& shared, typename C::State& state,
                                                    const Gemm& gemm, const WorkTile& work, int warp)
      : MainloopBase<Decoder>(shared, state, gemm),
        gemm_(gemm),
        gemm_index_(uniform(work.gemm)),
        warp_(warp) {}

  __device__ __forceinline__ void start_tile(int row_tile) {
    const int lane = reread_thread_index() & 31;
    const auto row = [&](int i) { return tile_row<Decoder>(gemm_index_, warp_, lane / 4, i); };
    // Rows past the weight's end have stale scales, so they take those of a row within it.
    const auto scale_offset = [&](int i) {
      return staged_scale_offset<Decoder>(gemm_, gemm_.in_bounds(row_tile, row(i)) ? row(i) : row(i) % 32) +
             lane % 4;
    };
    code_offset_ = keep_in_registers(swizzled_row<Decoder>(row(0)) ^ lane % 4 * 16);
#pragma unroll
    for (int m = 0; m < 2; ++m)
      scale_offsets_[m] = keep_in_registers(scale_offset(2 * m) | scale_offset(2 * m + 1) << 16);

    // A row that ends within a stage is walked from both ends, so that stage comes first. Past the end, the
    // codes and the inputs are zeros.
    const int last_block = (this->blocks() - 1) % k_tile_blocks;
    const uint32_t scales = read_scales(this->wait(), max(lane % 4 - last_block, 0)).packed();
    exponents_ = raised(min_exponent * each_byte, __vaddus4(scales, headroom * each_byte));
    find_drops(scales);
    bool has_outliers = false;
    if (mask_ == 0)
      has_outliers =
          any_out_of_range(exponents_ - select_bits(empty_blocks(this->stage(), scales), exponents_, scales));
    by_mma_ =
        uniform(NamedBarrier(Barrier::vote, warp_ / 4).sync_and(warpgroup_size, has_outliers) ? 1 : 0) != 0;
    if (by_mma_) {
      exponents_ = bias * each_byte;
      drops_ = exponents_ - scales;
    }
  }

  template <int Width>
  __device__ __forceinline__ void multiply(Accumulators<Width>& acc, const Outliers<Decoder>& /*outliers*/) {
    Operands operands[2];
    decode(read(this->stage(), 0), 0, operands[0]);
    // A load from shared memory takes over 100 cycles beside wgmmas, so codes are read a promotion ahead.
    Codes codes = read(this->stage(), 1);
#pragma unroll 1
    for (int remaining = ceil_div(this->blocks(), k_tile_blocks); remaining > 0;) {
      if (mask_ == 0) {
        if (!by_mma_) adapt<Width>(this->stage(), acc);
        while (mask_ == 0) {
#pragma unroll 1
          for (int first = 0; first < k_tile_blocks; first += 2)
            add_outliers<Width>(this->stage(), first, acc);
          if (!by_mma_) break;
          this->release(this->advance());
          if (--remaining == 0) return;
          drops_ = exponents_ - read_scales(this->wait()).packed();
        }
        // The stage is held already, but ptxas moves little across a wait.
        decode(read(this->wait(), 0), 0, operands[0]);
        codes = read(this->stage(), 1);
      }
      const Stage<Decoder>& stage = this->stage();
      const auto state = this->advance();
      --remaining;
      // After the last stage, nothing uses what is read from this.
      const Stage<Decoder>& next = remaining > 0 ? this->stage() : stage;
      Scales scales;
      float unscaled[chunk_of(Width) / 2];
      multiply_rows<Width, 0>(stage, operands[0], unscaled, acc, [&]() TURNOUT_INLINE {
        decode(codes, 1, operands[1]);
        if (remaining > 0) this->wait();
        scales = read_scales(next);
        codes = read(next, 0);
      });
      multiply_rows<Width, 1>(stage, operands[1], unscaled, acc, [&]() TURNOUT_INLINE {
        find_drops(scales.packed());
        decode(codes, 0, operands[0]);
        this->end_basic_block(state);
        codes = read(next, 1);
      });
      this->release(state);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float4 units() const {
    const auto unit = [&](int row) { return float_from_bits(byte_of(exponents_, row) << 23); };
    return {unit(0), unit(1), unit(2), unit(3)};
  }

 private:
  /// Of one wgmma's rows, for each of a K tile's steps.
  using Operands = uint32_t[k_tile_blocks][4];

  /// This lane's block of two rows.
  struct Codes {
    uint4 rows[2];
  };

  /// Of this lane's block in each of its four rows.
  struct Scales {
    uint32_t bytes[4];

    [[nodiscard]] __device__ uint32_t packed() const {
      return bytes[0] + (bytes[1] << 8) + (bytes[2] << 16) + (bytes[3] << 24);
    }
  };

  static constexpr uint32_t each_byte = 0x01010101U;
  /// E8M0's: the scale byte of 1.
  static constexpr uint32_t bias = 127;
  /// Within these, no drop wraps round into the valid range, and the change of units loses no normal value.
  static constexpr uint32_t min_exponent = 16;
  static constexpr uint32_t max_exponent = 150;
  /// Of the 11 binades that drops may cover, those left above the first stage's largest scale.
  static constexpr uint32_t headroom = 4;

  /// The slots that are promoted at once, which registers limit.
  static constexpr __device__ int chunk_of(int width) { return width <= 96 ? width : 64; }

  /// The offset in this lane's row `index` that matches `offset` in its first.
  [[nodiscard]] __device__ uint32_t in_row(uint32_t offset, int index) const {
    const uint32_t second_wgmma =
        gemm_index_ == down_gemm ? swizzled_row<Decoder>(2) : swizzled_row<Decoder>(half_rows);
    return offset ^ (index / 2 * second_wgmma ^ swizzled_row<Decoder>(index % 2));
  }

  /// By a dot product, since the pipe that would permute it is the busiest.
  static __device__ uint32_t byte_of(uint32_t bytes, int index) { return __dp4a(bytes, 1U << 8 * index, 0U); }

  /// Of the block that is `back` before this lane's own.
  [[nodiscard]] __device__ __forceinline__ Scales read_scales(const Stage<Decoder>& stage,
                                                              int back = 0) const {
    const uint32_t first = shared_address(stage.scales) - back;
    Scales scales;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const uint32_t address = __dp2a_lo(scale_offsets_[row / 2], 1U << row % 2 * 8, first);
      scales.bytes[row] = *static_cast<const uint8_t*>(__cvta_shared_to_generic(address));
    }
    return scales;
  }

  /// For each row, the largest of `exponents` and of the quad's `scales`.
  static __device__ __forceinline__ uint32_t raised(uint32_t exponents, uint32_t scales) {
    scales = __vmaxu4(scales, shuffle_xor(scales, 1));
    scales = __vmaxu4(scales, shuffle_xor(scales, 2));
    return __vmaxu4(exponents, __vminu4(scales, max_exponent * each_byte));
  }

  /// In the whole warp.
  static __device__ __forceinline__ bool any_out_of_range(uint32_t drops) {
    return any_in_wave(((drops | (drops + (127 - E2m1Table::max_drop) * each_byte)) & 0x80808080U) != 0);
  }

  __device__ __forceinline__ void find_drops(uint32_t scales) {
    drops_ = exponents_ - scales;
    mask_ = any_out_of_range(drops_) ? 0 : E2m1Table::magnitude_bits;
  }

  [[nodiscard]] __device__ __forceinline__ Codes read(const Stage<Decoder>& stage, int m) const {
    return {*reinterpret_cast<const uint4*>(stage.weights[0] + in_row(code_offset_, 2 * m)),
            *reinterpret_cast<const uint4*>(stage.weights[0] + in_row(code_offset_, 2 * m + 1))};
  }

  __device__ __forceinline__ void decode(const Codes& codes, int m, Operands& operands) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const E2m1Table table(byte_of(drops_, 2 * m + row));
      const uint32_t words[] = {codes.rows[row].x, codes.rows[row].y, codes.rows[row].z, codes.rows[row].w};
#pragma unroll
      for (int step = 0; step < k_tile_blocks; ++step) {
        const uint2 values = table.convert(words[step], mask_);
        operands[step][row] = values.x;
        operands[step][2 + row] = values.y;
      }
    }
    fence_operand(operands);
  }

  /// Adds a K tile of wgmma `M`'s rows to the slots from `First` on, a chunk at a time. `meanwhile` overlaps
  /// the last chunk's wgmmas.
  template <int Width, int M, int First = 0, class Meanwhile>
  __device__ __forceinline__ void multiply_rows(const Stage<Decoder>& stage, const Operands& operands,
                                                float (&unscaled)[chunk_of(Width) / 2],
                                                Accumulators<Width>& acc, Meanwhile meanwhile) {
    constexpr int slots = chunk_of(Width) < Width - First ? chunk_of(Width) : Width - First;
    constexpr bool is_last = First + slots == Width;
    constexpr bool tight = Width == C::width;
    // Never true, but ptxas cannot know. It then keeps `unscaled` in one place, where it would spill for two.
    const bool adds = tight && M + First > 0 && gemm_.k_iters == 0;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < k_tile_blocks; ++step) {
      wgmma<DType::e4m3, slots>(unscaled, operands[step],
                                advance_descriptor(b_descriptor(stage, 0), First * panel_bytes + 32 * step),
                                step > 0 || adds);
    }
    wgmma_commit();
    float2 scales[slots / 8];
    const auto read_slot_scales = [&](int from, int to) TURNOUT_INLINE {
#pragma unroll
      for (int i = from; i < to; ++i)
        scales[i] = reinterpret_cast<const float2*>(stage.input_scales)[First / 2 + 4 * i + lane_index() % 4];
    };
    constexpr int early = tight && is_last ? 2 : slots / 8;
    read_slot_scales(0, early);
    if constexpr (is_last) meanwhile();
    read_slot_scales(early, slots / 8);
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < slots / 2; ++i) {
      float& sum = acc[M][First / 2 + i];
      fence_operand(unscaled[i]);
      sum = fmaf(unscaled[i], i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y, sum);
      fence_operand(sum);
    }
    if constexpr (!is_last) multiply_rows<Width, M, First + slots>(stage, operands, unscaled, acc, meanwhile);
  }

  /// The scale in `row`'s byte of `scales`, in units of that of `exponents`.
  static __device__ __forceinline__ float in_units(uint32_t scales, uint32_t exponents, int row) {
    return e8m0_value(byte_of(scales, row)) * float_from_bits((2 * bias - byte_of(exponents, row)) << 23);
  }

  /// All ones in the byte of each row whose block is zeros, as padding is, and has a scale that is not NaN.
  [[nodiscard]] __device__ __forceinline__ uint32_t empty_blocks(const Stage<Decoder>& stage,
                                                                 uint32_t scales) const {
    uint32_t empty = 0;
#pragma unroll 1
    for (int row = 0; row < 4; ++row) {
      const uint4 words = *reinterpret_cast<const uint4*>(stage.weights[0] + in_row(code_offset_, row));
      if ((words.x | words.y | words.z | words.w) == 0 && byte_of(scales, row) != 255)
        empty |= 255U << 8 * row;
    }
    return empty;
  }

  /// For a stage in which some of this warp's drops are out of range: raises the exponents. If `mask_` stays
  /// 0, all of the warp's blocks are outliers.
  template <int Width>
  __device__ __forceinline__ void adapt(const Stage<Decoder>& stage, Accumulators<Width>& acc) {
    const uint32_t before = exponents_;
    const uint32_t scales = before - drops_;
    const uint32_t empty = empty_blocks(stage, scales);
    exponents_ = raised(before, scales & ~empty);
    find_drops(select_bits(empty, exponents_, scales));
    const auto factor = [&](int row) { return in_units(before, exponents_, row); };
    const float factors[4] = {factor(0), factor(1), factor(2), factor(3)};
#pragma unroll
    for (int i = 0; i < Width; ++i) acc[i % 2][i / 2] *= factors[i % 2 * 2 + i / 4 % 2];
  }

  /// Adds blocks `first` and `first + 1` by mma, in fp16. Lane t takes a block's word t, whose inputs lie
  /// among those of wgmma's step t.
  template <int Width>
  __device__ __forceinline__ void add_outliers(const Stage<Decoder>& stage, int first,
                                               Accumulators<Width>& acc) const {
    const int lane = reread_thread_index() & 31;
    // The whole quad has these. The shuffle keeps what follows from them out of the caller's registers.
    const uint32_t exponents = matrix::from_quarter(exponents_, first);
    uint4 weights[2][4];
    float factors[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t scales = exponents - matrix::from_quarter(drops_, first + i);
      const uint32_t own_word = code_offset_ ^ (lane % 4 ^ (first + i)) * 16 ^ lane % 4 * 4;
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const uint32_t offset = in_row(own_word, row);
        const uint2 codes =
            E2m1Table(0).convert(*reinterpret_cast<const uint32_t*>(stage.weights[0] + offset));
        weights[i][row] = e4m3_pairs<DType::fp16>(codes.x, codes.y);
        factors[i][row] = in_units(scales, exponents, row);
      }
    }
    uint32_t offset = lane / 4 * panel_bytes + (lane % 4 * 2 ^ lane / 4) * 16 + 4 * first;
    uint2 codes[2][2];
    const auto read_inputs = [&]() TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        codes[i / 2][i % 2] =
            *reinterpret_cast<const uint2*>(stage.inputs[0][i / 2 * 8] + (offset ^ i % 2 * 16));
    };
    read_inputs();
    // Unrolled, this would spill.
#pragma unroll 1
    for (int step = 0; step < Width / width_step; ++step) {
      float sums[2][width_step / 2];
      float2 scales[2];
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        const auto& [low, high] = codes[eight];
        const uint4 b[2] = {e4m3_pairs<DType::fp16>(low.x, high.x), e4m3_pairs<DType::fp16>(low.y, high.y)};
        scales[eight] = reinterpret_cast<const float2*>(stage.input_scales)[8 * step + 4 * eight + lane % 4];
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          float unscaled[2][4] = {};
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const uint4 upper = weights[i][2 * m];
            const uint4 lower = weights[i][2 * m + 1];
            mma<DType::fp16>(unscaled[i], {upper.x, lower.x, upper.y, lower.y}, b[i].x, b[i].y);
            mma<DType::fp16>(unscaled[i], {upper.z, lower.z, upper.w, lower.w}, b[i].z, b[i].w);
          }
#pragma unroll
          for (int n = 0; n < 4; ++n) {
            const int row = 2 * m + n / 2;
            sums[m][4 * eight + n] = fmaf(unscaled[0][n], factors[0][row], unscaled[1][n] * factors[1][row]);
          }
        }
      }
      // After the last step, this stays within the stage, and nothing uses what it reads.
      offset += width_step * panel_bytes;
      read_inputs();
      promote_step<Width>(step, sums, scales, acc);
    }
  }

  /// Registers cannot be indexed, so this branches to the accumulators of `step`, from `First` to `End` - 1.
  template <int Width, int First = 0, int End = Width / width_step>
  static __device__ __forceinline__ void promote_step(int step, const float (&sums)[2][width_step / 2],
                                                      const float2 (&scales)[2], Accumulators<Width>& acc) {
    if constexpr (End - First > 1) {
      constexpr int middle = (First + End) / 2;
      if (step < middle) return promote_step<Width, First, middle>(step, sums, scales, acc);
      promote_step<Width, middle, End>(step, sums, scales, acc);
    } else {
#pragma unroll
      for (int i = 0; i < width_step; ++i) {
        const int n = i / 2;
        float& sum = acc[i % 2][First * width_step / 2 + n];
        sum = fmaf(sums[i % 2][n], n % 2 == 0 ? scales[n / 4].x : scales[n / 4].y, sum);
        fence_operand(sum);
      }
    }
  }

  const Gemm& gemm_;
  int gemm_index_;
  int warp_;
  uint32_t code_offset_;
  /// Of this lane's block's scales, in 16 bits for each of a wgmma's two rows.
  uint32_t scale_offsets_[2];
  /// With a byte for each row.
  uint32_t exponents_;
  uint32_t drops_;
  /// For `E2m1Table::convert`: 0 unless all of the warp's drops in this stage are in range.
  uint32_t mask_;
  /// Every warp of the warpgroup had outliers in the first stage, so the whole tile goes without wgmma.
  bool by_mma_;
};

}  // namespace turnout::gpu::sm90::prefill
