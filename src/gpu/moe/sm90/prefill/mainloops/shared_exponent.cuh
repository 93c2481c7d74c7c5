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

/// Calls `body.operator()<I>()` for each I below `Count`.
template <int Count, int Index = 0, class Body>
__device__ __forceinline__ void unrolled(Body body) {
  body.template operator()<Index>();
  if constexpr (Index + 1 < Count) unrolled<Count, Index + 1>(body);
}

/// A stage's rounds. Each multiplies one wgmma's rows by a chunk of the slots, and promotes the sums. The
/// second wgmma takes the chunks backwards, so that two rounds share their slots' scales.
template <int Width>
struct Rounds {
  /// As many slots as there are registers for.
  static constexpr int chunk = Width <= 96 ? Width : Width <= 128 ? 64 : 48;
  static constexpr int chunks = ceil_div(Width, chunk);
  static constexpr int count = 2 * chunks;

  static constexpr __device__ int first_slot(int round) {
    return chunk * (round < chunks ? round : count - 1 - round);
  }
  static constexpr __device__ int slots(int round) {
    return chunk < Width - first_slot(round) ? chunk : Width - first_slot(round);
  }

  /// The round under which a thread's row `row` is decoded: one of the other wgmma's last two.
  static constexpr __device__ int decoding(int row) {
    return (row < 2 ? count : chunks) - (chunks > 1 ? 2 - row % 2 : 1);
  }
};

template <class Decoder>
class SharedExponentMainloop : public MainloopBase<Decoder> {
  using C = Config<Decoder>;

 public:
  __device__ __forceinline__ SharedExponentMainloop(SharedStorage<Decoder>& shared, typename C::State& state,
                                                    const Gemm& gemm, const WorkTile& work, int warp)
      : MainloopBase<Decoder>(shared, state, gemm),
        state_(state),
        gemm_(gemm),
        gemm_index_(uniform(work.gemm)),
        warp_(warp) {}

  __device__ __forceinline__ void start_tile(int row_tile) {
    const int lane = reread_thread_index() & 31;
    const int first = tile_row<Decoder>(gemm_index_, warp_, lane / 4, 0);
    // Rows past the weight's end have stale scales, so they take those of a row within it.
    const int scaled = gemm_.in_bounds(row_tile, first & 255) ? first : first & 31;
    const auto scale_offset = [&](int i) {
      return staged_scale_offset<Decoder>(gemm_, ((scaled ^ i % 2) + i / 2 * second_wgmma()) & 255) +
             lane % 4;
    };
    code_offset_ = keep_in_registers(first * C::row_bytes + lane % 4 * 16);
#pragma unroll
    for (int m = 0; m < 2; ++m)
      scale_offsets_[m] = keep_in_registers(scale_offset(2 * m) | scale_offset(2 * m + 1) << 16);

    // A row that ends within a stage is walked from both ends, so that stage comes first. Past the end, the
    // codes and the inputs are zeros.
    const int last_block = (this->blocks() - 1) % k_tile_blocks;
    const uint32_t scales = read_scales(this->wait(), max(lane % 4 - last_block, 0)).packed();
    exponents_ = raised(min_exponent * each_byte, scales, headroom);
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
    uint4 codes[4];
    const auto start_stage = [&](const Stage<Decoder>& stage) TURNOUT_INLINE {
#pragma unroll
      for (int row = 0; row < 2; ++row) decode(read(stage, row), row, operands[0]);
#pragma unroll
      for (int row = 2; row < 4; ++row) {
        if (Rounds<Width>::decoding(row) == 0) codes[row] = read(stage, row);
      }
    };
    start_stage(this->stage());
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
        start_stage(this->wait());
      }
#pragma unroll 1
      do {
        --remaining;
        multiply_stage<Width>(remaining, operands, codes, acc);
      } while (min(static_cast<uint32_t>(remaining), mask_) != 0);
    }
    this->advance();
  }

  [[nodiscard]] __device__ __forceinline__ float4 units() const {
    const auto unit = [&](int row) { return float_from_bits(byte_of(exponents_, row) << 23); };
    return {unit(0), unit(1), unit(2), unit(3)};
  }

 private:
  /// Of one wgmma's rows, for each of a K tile's steps.
  using Operands = uint32_t[k_tile_blocks][4];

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

  /// How many rows after those of the first wgmma lie a thread's of the second.
  [[nodiscard]] __device__ int second_wgmma() const { return gemm_index_ == down_gemm ? 2 : half_rows; }

  /// The offset in this lane's row `index` that matches `offset` in its first.
  [[nodiscard]] __device__ uint32_t in_row(uint32_t offset, int index) const {
    return (offset ^ index % 2 * C::row_bytes) + index / 2 * second_wgmma() * C::row_bytes;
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

  /// For each row, the largest of `exponents` and of the quad's `scales` plus `margin`. Hopper compares
  /// halves of a word in one instruction, and bytes in seven.
  static __device__ __forceinline__ uint32_t raised(uint32_t exponents, uint32_t scales,
                                                    uint32_t margin = 0) {
    constexpr uint32_t each_half = 0x00010001U;
    const auto of_bytes = [&](uint32_t selector) {
      uint32_t pair = prmt(scales, 0, selector);
      pair = __vmaxu2(pair, shuffle_xor(pair, 1));
      pair = __vmaxu2(pair, shuffle_xor(pair, 2));
      return __vmaxu2(prmt(exponents, 0, selector),
                      __vminu2(pair + margin * each_half, max_exponent * each_half));
    };
    return prmt(of_bytes(0x4140), of_bytes(0x4342), 0x6420);
  }

  /// In the whole warp.
  static __device__ __forceinline__ bool any_out_of_range(uint32_t drops) {
    return any_in_wave(((drops | (drops + (127 - E2m1Table::max_drop) * each_byte)) & 0x80808080U) != 0);
  }

  __device__ __forceinline__ void find_drops(uint32_t scales) {
    drops_ = exponents_ - scales;
    mask_ = any_out_of_range(drops_) ? 0 : E2m1Table::magnitude_bits;
  }

  /// This lane's block of its row `row`.
  [[nodiscard]] __device__ __forceinline__ uint4 read(const Stage<Decoder>& stage, int row) const {
    return *reinterpret_cast<const uint4*>(stage.weights[0] + in_row(code_offset_, row));
  }

  __device__ __forceinline__ void decode(uint4 codes, int row, Operands& operands) const {
    const E2m1Table table(byte_of(drops_, row));
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int step = 0; step < k_tile_blocks; ++step) {
      const uint2 values = table.convert(words[step], mask_);
      fence_operand(operands[step][row % 2] = values.x);
      fence_operand(operands[step][2 + row % 2] = values.y);
    }
  }

  /// Ends a basic block with a branch that would read `bits`. It is never taken, but ptxas cannot know. So
  /// what comes before it stays there, if `bits` depend on it.
  template <class Bits>
  static __device__ __forceinline__ void pin(bool never, Bits bits) {
    if (!never) return;
    const uint32_t until = bits();
    while (any_in_wave(static_cast<uint32_t>(clock()) < until)) {
    }
  }

  /// Adds the present stage, and prepares the next of the `remaining`. After the last, it prepares that
  /// again.
  template <int Width>
  __device__ __forceinline__ void multiply_stage(int remaining, Operands (&operands)[2], uint4 (&codes)[4],
                                                 Accumulators<Width>& acc) {
    using R = Rounds<Width>;
    const Stage<Decoder>& stage = this->stage();
    const typename C::State held = state_;
    state_.index += min(remaining, 1) - 1;
    state_.advance();
    const Stage<Decoder>& next = this->stage();
    // Each pin compares this with another value that it never has, or the compiler would keep only the first.
    auto opaque = static_cast<uint32_t>(remaining);
    fence_operand(opaque);
    Scales scales;
    float unscaled[R::chunk / 2];
    float4 slot_scales[R::chunk / width_step];
    unrolled<R::count>([&]<int Round>() TURNOUT_INLINE {
      constexpr int first = R::first_slot(Round);
      constexpr int slots = R::slots(Round);
      constexpr int m = Round / R::chunks;
      // Never true either. ptxas then keeps `unscaled` in one place, where it would spill for two.
      const bool adds = Width >= 128 && slots == R::chunk && Round > 0 && gemm_.k_iters == 0;
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < k_tile_blocks; ++step) {
        wgmma<DType::e4m3, slots>(unscaled, operands[m][step],
                                  advance_descriptor(b_descriptor(stage, 0), first * panel_bytes + 32 * step),
                                  step > 0 || adds);
      }
      wgmma_commit();
      if constexpr (Round != R::chunks) {
#pragma unroll
        for (int i = 0; i < slots / width_step; ++i)
          slot_scales[i] = read_slot_scales(stage, first / width_step + i);
      } else {
        find_drops(scales.packed());
      }
      // Left alone, ptxas would decode much of a stage where none of this warp's wgmmas run.
      constexpr int other = 1 - m;
      if constexpr (R::decoding(2 * other) == Round || R::decoding(2 * other + 1) == Round) {
        pin(opaque == ~(2U * Round + 1), [&] { return opaque; });
#pragma unroll
        for (int row = 2 * other; row < 2 * other + 2; ++row) {
          if (R::decoding(row) == Round) decode(codes[row], row, operands[other]);
        }
        pin(opaque == ~(2U * Round), [&]() TURNOUT_INLINE {
          uint32_t bits = 0;
#pragma unroll
          for (int i = 0; i < 4 * k_tile_blocks; ++i) {
            if (R::decoding(2 * other + i % 2) == Round) bits ^= operands[other][i / 4][i % 4];
          }
          return bits;
        });
      }
      if constexpr (Round == R::chunks - 1) scales = read_scales(this->wait());
        // A load from shared memory takes over 100 cycles beside wgmmas, so codes are read a round ahead.
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        if (R::decoding(row) == (Round + 1) % R::count)
          codes[row] = read(row < 2 || Round == R::count - 1 ? next : stage, row);
      }
      wgmma_wait<0>();
#pragma unroll
      for (int i = 0; i < slots / 2; ++i) {
        float& sum = acc[m][first / 2 + i];
        fence_operand(unscaled[i]);
        sum = fmaf(unscaled[i], scale_of(slot_scales[i / 8], i % 8), sum);
        fence_operand(sum);
      }
    });
    this->release(held);
  }

  /// Of this thread's four of the 16 slots of `step`. A quad's lanes are as far apart in these as in a row's
  /// codes, which saves a register.
  [[nodiscard]] __device__ float4 read_slot_scales(const Stage<Decoder>& stage, int step) const {
    const uint32_t first = select_bits(3 * sizeof(float4), code_offset_, shared_address(&stage)) +
                           offsetof(Stage<Decoder>, input_scales);
    return static_cast<const float4*>(__cvta_shared_to_generic(first))[4 * step];
  }

  /// Among those, the scale of accumulator `index`. See `input_scale_place`.
  static __device__ float scale_of(float4 scales, int index) {
    if (index < 4) return index % 2 == 0 ? scales.y : scales.x;
    return index % 2 == 0 ? scales.w : scales.z;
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
    float own_factors[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) own_factors[row] = in_units(exponents - drops_, exponents, row);
    uint4 weights[2][4];
    float factors[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t own_word = code_offset_ ^ (lane % 4 ^ (first + i)) * 16 ^ lane % 4 * 4;
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const uint32_t offset = in_row(own_word, row);
        const uint2 codes =
            E2m1Table(0).convert(*reinterpret_cast<const uint32_t*>(stage.weights[0] + offset));
        weights[i][row] = e4m3_pairs<DType::fp16>(codes.x, codes.y);
        factors[i][row] = float_from_bits(matrix::from_quarter(bits_of(own_factors[row]), first + i));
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
      const float4 scales = read_slot_scales(stage, step);
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        const auto& [low, high] = codes[eight];
        const uint4 b[2] = {e4m3_pairs<DType::fp16>(low.x, high.x), e4m3_pairs<DType::fp16>(low.y, high.y)};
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

  /// Registers cannot be indexed, so this branches to the accumulators of `step`, which is `First` but for
  /// the bits up to `Bit`. Comparisons would become a slower jump through a table.
  template <int Width, int First = 0, int Bit = 8>
  static __device__ __forceinline__ void promote_step(int step, const float (&sums)[2][width_step / 2],
                                                      float4 scales, Accumulators<Width>& acc) {
    if constexpr (Bit > 0) {
      if constexpr (First + Bit < Width / width_step) {
        if ((step & Bit) != 0) return promote_step<Width, First + Bit, Bit / 2>(step, sums, scales, acc);
      }
      promote_step<Width, First, Bit / 2>(step, sums, scales, acc);
    } else {
#pragma unroll
      for (int i = 0; i < width_step; ++i) {
        const int n = i / 2;
        float& sum = acc[i % 2][First * width_step / 2 + n];
        sum = fmaf(sums[i % 2][n], scale_of(scales, n), sum);
        fence_operand(sum);
      }
    }
  }

  typename C::State& state_;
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
