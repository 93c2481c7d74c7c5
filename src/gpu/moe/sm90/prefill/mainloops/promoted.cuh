// A prefill consumer's products for formats whose scales multiply the sums. Each wgmma's bare sums are waited
// for and scaled at once, while the other warpgroup keeps the tensor cores busy.
#pragma once

#include "gpu/moe/sm90/prefill/consumer.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class PromotedMainloop : public StageReader<Decoder> {
  using C = Config<Decoder>;
  using Fragment = typename Decoder::template Fragment<2>;
  /// wgmmas in a block.
  static constexpr int steps = Decoder::fp8_inputs ? 1 : 2;

 public:
  __device__ __forceinline__ PromotedMainloop(SharedStorage<Decoder>& shared, PipelineState<C::stages>& at,
                                              const Gemm& product, const Job& job, int warp)
      : StageReader<Decoder>(shared, at, product),
        product_(product),
        scales_(product.block_scales),
        product_index_(job.product),
        warp_(warp),
        static_inputs_(Decoder::fp8_inputs &&
                       any_in_wave(is_usable_scale(static_scale_of(product.in.static_scales, job.expert)))),
        matrices_{operand_matrices<Decoder>(job.product, warp, 0),
                  operand_matrices<Decoder>(job.product, warp, 1)} {
    if constexpr (Decoder::staged_scales) {
#pragma unroll
      for (int i = 0; i < 4; ++i) scale_offsets_[i] = window_offset<Decoder>(product, job.product, warp, i);
    } else {
      expert_scales_ = scales_.of_expert(uniform(job.expert));
    }
  }

  __device__ __forceinline__ void aim(int row_tile) {
    if constexpr (Decoder::direct_scales) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scale_offsets_[i] = scales_.row_offset(product_.weight_row(row_tile, own_row(lane_index() / 4, i)));
    }
  }

  template <int Width>
  __device__ __forceinline__ void multiply(Sums<Width>& sums) {
    fetch_scales(0);
#pragma unroll 1
    for (int first = 0; first < this->blocks(); first += k_tile_blocks) {
      const Stage<Decoder>& stage = this->await_stage();
      const Fragment spans[2] = {span_of(stage, 0), span_of(stage, 1)};
      fetch_scales((first + k_tile_blocks) * block_columns);
      const int blocks = min(this->blocks() - first, k_tile_blocks);
      if (blocks == k_tile_blocks && spans_share_scales()) {
        if constexpr (Decoder::direct_scales) promote<Width, k_tile_blocks>(stage, spans, 0, sums);
      } else {
#pragma unroll 1
        for (int block = 0; block < blocks; ++block) promote<Width, 1>(stage, spans, block, sums);
      }
      this->release(this->advance());
    }
  }

 protected:
  [[nodiscard]] __device__ __forceinline__ int own_row(int quad, int index) const {
    return tile_row<Decoder>(product_index_, warp_, quad, index);
  }

  __device__ __forceinline__ void fetch_scales(int column) {
    if constexpr (Decoder::direct_scales) {
      const uint32_t offset = scales_.own_offset(column);
      scales_.reader.load(
          scale_bits_, [&](int i) TURNOUT_INLINE { return expert_scales_ + (scale_offsets_[i] + offset); });
    }
  }

  [[nodiscard]] __device__ __forceinline__ Fragment span_of(const Stage<Decoder>& stage, int m) const {
    if constexpr (Decoder::staged_scales) {
      return Fragment({StagedScales::at(stage.scales[0], scale_offsets_[2 * m]),
                       StagedScales::at(stage.scales[0], scale_offsets_[2 * m + 1])});
    } else {
      return Fragment(scales_.reader, {scale_bits_[2 * m], scale_bits_[2 * m + 1]});
    }
  }

  [[nodiscard]] __device__ bool spans_share_scales() const {
    return Decoder::direct_scales && scales_.covers_k_tile;
  }

  /// Adds `Blocks` blocks that share their scales to the sums.
  template <int Width, int Blocks>
  __device__ __forceinline__ void promote(const Stage<Decoder>& stage, const Fragment (&spans)[2], int first,
                                          Sums<Width>& sums) const {
    // Where registers allow, the second wgmma's operands are decoded while the first runs.
    constexpr bool decodes_ahead = Blocks * steps <= 4;
    uint32_t operands[2][Blocks * steps][4];
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m == 0 || !decodes_ahead) decode<Blocks>(stage, spans[m], m, first, operands[m]);
      float bare[Width / 2];
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < Blocks * steps; ++step) {
        wgmma<Decoder::operand_type, Width>(bare, operands[m][step], inputs_of(stage, first * steps + step),
                                            step > 0);
      }
      wgmma_commit();
      if (m == 0 && decodes_ahead) decode<Blocks>(stage, spans[1], 1, first, operands[1]);
      add_scaled<Width>(stage, {spans[m].factor(0, first), spans[m].factor(1, first)}, bare, sums[m]);
    }
  }

  template <int Blocks>
  __device__ __forceinline__ void decode(const Stage<Decoder>& stage, const Fragment& span, int m, int first,
                                         uint32_t (&operands)[Blocks * steps][4]) const {
    constexpr int block_vectors = Decoder::bits / 4;
    uint32_t words[ceil_div(Blocks * block_vectors, 2)][4];
#pragma unroll
    for (int i = 0; i < ceil_div(Blocks * block_vectors, 2); ++i) {
      ldmatrix(words[i],
               shared_address(stage.weights) + (matrices_[m] ^ (first * block_vectors + 2 * i) * 16));
    }
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      uint32_t decoded[2][4];
      span.decode({block_words<Decoder>(words, block, 0), block_words<Decoder>(words, block, 1)},
                  first + block, decoded);
#pragma unroll
      for (int i = 0; i < 4 * steps; ++i) {
        operands[block * steps + i / 4][i % 4] = decoded[i % 2][i / 2];
        fence_operand(operands[block * steps + i / 4][i % 4]);
      }
    }
  }

  /// Waits for `bare`. `factors` are those of its two rows.
  template <int Width>
  __device__ __forceinline__ void add_scaled(const Stage<Decoder>& stage, float2 factors,
                                             float (&bare)[Width / 2], float (&sums)[Width / 2]) const {
    const auto add = [&](auto slot_scale) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) {
        sums[i] = fmaf(
            bare[i],
            (i / 2 % 2 == 0 ? factors.x : factors.y) * slot_scale(i / 4 * 8 + lane_index() % 4 * 2 + i % 2),
            sums[i]);
      }
    };
    const float shared_scale = Decoder::fp8_inputs ? stage.input_scales[0] : 1.0F;
    wgmma_wait<0>();
#pragma unroll
    for (float& each : bare) fence_operand(each);
    if (Decoder::fp8_inputs && !static_inputs_) {
      add([&](int slot) { return stage.input_scales[slot]; });
    } else {
      add([&](int) { return shared_scale; });
    }
  }

  // The steps of the overlapped loops under FP8 inputs.

  template <int Count>
  static __device__ __forceinline__ void issue_span(const Stage<Decoder>& stage,
                                                    const uint32_t (&operands)[k_tile_blocks][4],
                                                    float (&bare)[Count]) {
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < k_tile_blocks; ++block)
      wgmma<DType::e4m3, 2 * Count>(bare, operands[block], inputs_of(stage, block), block > 0);
    wgmma_commit();
  }

  template <int Count>
  static __device__ __forceinline__ void add_span(const float2 (&scales)[Count / 4], float (&bare)[Count],
                                                  float (&sums)[Count]) {
    wgmma_wait<0>();
    fence_operand(bare);
#pragma unroll
    for (int i = 0; i < Count; ++i)
      sums[i] = fmaf(bare[i], i % 2 == 0 ? scales[i / 4].x : scales[i / 4].y, sums[i]);
    fence_operand(sums);
  }

  /// Of this thread's slots.
  template <int Count>
  static __device__ __forceinline__ void read_slot_scales(const Stage<Decoder>& stage,
                                                          float2 (&scales)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      scales[i] = reinterpret_cast<const float2*>(stage.input_scales)[4 * i + lane_index() % 4];
  }

  const Gemm& product_;
  const BlockScales& scales_;
  int product_index_;
  int warp_;
  /// All of a job's slots then have one scale, which spares a multiply for each sum. It comes from a vote,
  /// since ptxas spills if it cannot see that the warp agrees.
  bool static_inputs_;

  const uint8_t* expert_scales_ = nullptr;
  /// Byte offsets: of this lane's part in each wgmma's ldmatrix, and of the scales of this thread's four
  /// rows.
  uint32_t matrices_[2];
  uint32_t scale_offsets_[4];
  /// The next span's, read ahead.
  uint32_t scale_bits_[4] = {};
};

}  // namespace turnout::gpu::sm90::prefill
