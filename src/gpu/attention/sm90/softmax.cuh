// The online softmax, for the two rows that a thread has in an MMA accumulator.
#pragma once

#include "gpu/attention/sm90/params.cuh"

namespace turnout::gpu::sm90 {

/// Which of a thread's two rows an accumulator belongs to: 0 among its warp's first eight, else 1.
constexpr __device__ int half_of(int index) { return index / 2 % 2; }

/// The row of a warp's 16 that holds this thread's `half`.
__device__ inline int row_of(int half) { return lane_index() / 4 + 8 * half; }

/// This warp's first row of a warpgroup's 64.
__device__ inline int warp_row() { return thread_index() / warp_size % warpgroup_warps * 16; }

/// What the accumulators of each of a thread's rows must be multiplied by.
struct alignas(8) RowFactors {
  float of[2];

  template <int Count>
  __device__ __forceinline__ void apply(float (&acc)[Count]) const {
    if (__all_sync(full_mask, of[0] == 1 && of[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] *= of[half_of(i)];
  }
};

/// Works in base 2, for probabilities of `Type`. The running max is lazy: it rises only when a score exceeds
/// it by `rescale_threshold`. After the first tiles that is rare, and so is the rescaling of the output.
template <int Keys, DType Type>
class Softmax {
 public:
  using Scores = float[Keys / 2];

  /// For the 16 rows from `first_row` on.
  __device__ Softmax(const HopperParams& params, const Split& split, int first_row)
      : first_key_(split.keys.begin) {
    scale_ = params.scale * params.key_scale.of(split.rows.kv_head) * log2_e;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ends_[half] = split.first_position + query_row(params, split, first_row, half).query + 1;
  }

  /// Soft-caps and masks the next tile's scores, and updates the running max. Here and below, `Halves` may be
  /// 1 if the warp has at most eight rows. That halves the work, and changes no bit of those.
  template <bool MayCap, int Halves = 2>
  __device__ __forceinline__ RowFactors update_max(const HopperParams& params, Scores& scores,
                                                   const KeyMask<Keys>& mask) {
    if (MayCap && params.problem.softcap > 0) apply_softcap(scores, params.problem.softcap);
    apply_mask(scores, mask, params.schedule.window);
    first_key_ += Keys;
    if (!may_raise_max<Halves>(scores)) return {1, 1};
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < Keys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
    RowFactors factors{1, 1};
#pragma unroll
    for (int half = 0; half < Halves; ++half) {
      const float top = scale_ * max_over_lanes<1, 4>(fmaxf(largest[2 * half], largest[2 * half + 1]));
      const bool rises = top > row_max_[half] + rescale_threshold;
      const float new_max = top - max_offset<Type>;
      factors.of[half] = rises ? fast_exp2(row_max_[half] - new_max) : 1;
      row_max_[half] = rises ? new_max : row_max_[half];
      row_sum_[half] *= factors.of[half];
    }
    return factors;
  }

  /// For a tile that other warps take.
  __device__ void skip() { first_key_ += Keys; }

  /// After `update_max`, turns the scores of 16 keys into unnormalised probabilities.
  template <int Halves = 2>
  __device__ __forceinline__ void exponentiate(Scores& scores, int step) {
#pragma unroll
    for (int i = 8 * step; i < 8 * step + 8; ++i) {
      if (half_of(i) >= Halves) continue;
      scores[i] = fast_exp2(fmaf(scores[i], scale_, -row_max_[half_of(i)]));
      row_sum_[half_of(i)] += scores[i];
    }
  }

  /// The probabilities of 16 keys, as the PV GEMM's A operand.
  template <int Halves = 2>
  static __device__ __forceinline__ void pack(const Scores& probs, int step, uint32_t (&operand)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      operand[i] =
          i % 2 < Halves ? Pair<Type>::pack(probs[8 * step + 2 * i], probs[8 * step + 2 * i + 1]) : 0;
  }

  /// Returns the factors that normalise the output, and sets each row's log-sum-exp. The sink is added only
  /// here, since beside a large one the probabilities would underflow fp16.
  __device__ __forceinline__ RowFactors finalize(const HopperParams& params, const Split& split,
                                                 int first_row, float value_scale, float (&lses)[2]) const {
    RowFactors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float row_sum = row_sum_[half] + __shfl_xor_sync(full_mask, row_sum_[half], 1);
      row_sum += __shfl_xor_sync(full_mask, row_sum, 2);
      float row_max = row_max_[half];
      float rescale = 1;
      if (params.sinks.data != nullptr && split.is_first) {
        const int head = query_row(params, split, first_row, half).head;
        const float sink = min_nan(float_of(params.sinks, 0, head) * log2_e, -lowest_score);
        row_max = fmaxf(row_max, sink);
        rescale = fast_exp2(row_max_[half] - row_max);
        row_sum = fmaf(row_sum, rescale, fast_exp2(sink - row_max));
      }
      factors.of[half] = row_sum == 0 ? 0 : __fdividef(value_scale, row_sum) * rescale;
      lses[half] = row_max + __log2f(row_sum);
    }
    return factors;
  }

 private:
  /// Probabilities stay below 2^15, which fp16 holds.
  static constexpr float rescale_threshold = 8 + max_offset<Type>;

  static __device__ QueryRow query_row(const HopperParams& params, const Split& split, int first_row,
                                       int half) {
    return {params.schedule, split.rows, min(first_row + row_of(half), split.rows.count - 1)};
  }

  /// False if no score can raise the running max. It takes half the instructions of the true maxima, and no
  /// shuffle: positive floats keep their order as integers, and one instruction gives the largest of three.
  template <int Halves>
  [[nodiscard]] __device__ __forceinline__ bool may_raise_max(const Scores& scores) const {
    int bounds[2] = {};
#pragma unroll
    for (int i = 0; i < Keys / 2; i += 2) {
      int& bound = bounds[half_of(i)];
      bound = __vimax3_s32(bound, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    const auto stays = [&](int half) {
      return scale_ * __int_as_float(bounds[half]) <= row_max_[half] + rescale_threshold;
    };
    return !__all_sync(full_mask, stays(0) && (Halves == 1 || stays(1)));
  }

  /// Leaves the scores unscaled. The 11 bits of `tanh.approx` are too few under a cap of 50. tanh from an
  /// exponential is off by about 2^-22 of the cap, so under a large cap a series handles the scores near 0.
  __device__ __forceinline__ void apply_softcap(Scores& scores, float softcap) const {
    const float inner = __fdividef(2 * scale_, softcap);
    const float outer = __fdividef(softcap * log2_e, scale_);
    const auto capped = [&](float score) TURNOUT_INLINE {
      return fmaf(fast_reciprocal(fast_exp2(score * inner) + 1), -2 * outer, outer);
    };
    if (softcap <= 128) {
#pragma unroll
      for (float& score : scores) score = capped(score);
      return;
    }
#pragma unroll
    for (float& score : scores) {
      const float x = score * inner * (ln_2 / 2);
      const float square = x * x;
      const float series = fmaf(fmaf(fmaf(-17.0F / 315, square, 2.0F / 15), square, -1.0F / 3), square, 1);
      score = square < 0.0625F ? score * series : capped(score);
    }
  }

  /// The bits below `count`, which may be out of range either way.
  static __device__ uint32_t low_bits(int count) { return __funnelshift_lc(~0U, 0, max(count, 0)); }

  __device__ __forceinline__ void apply_mask(Scores& scores, KeyMask<Keys> mask, int window) const {
    const int reach = window > 0 ? window : 2 * max_positions;
    uint32_t all = ~0U;
#pragma unroll
    for (const uint32_t word : mask.words) all &= word;
    if (__all_sync(full_mask, all == ~0U && first_key_ + Keys <= ends_[0] && first_key_ >= ends_[1] - reach))
      return;
#pragma unroll
    for (int word = 0; word < ceil_div(Keys, 32); ++word) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int end = ends_[half] - first_key_ - 32 * word;
        const uint32_t seen =
            (mask.words[word] & low_bits(end) & ~low_bits(end - reach)) >> lane_index() % 4 * 2;
#pragma unroll
        for (int i = 0; i < min(Keys / 4, 8); ++i) {
          float& score = scores[16 * word + i / 2 * 4 + 2 * half + i % 2];
          score = (seen >> (i / 2 * 8 + i % 2) & 1) != 0 ? score : -INFINITY;
        }
      }
    }
  }

  float scale_;
  int first_key_;
  /// The position after each row's own.
  int ends_[2];
  float row_max_[2] = {lowest_score, lowest_score};
  /// The running sum, over this thread's keys only.
  float row_sum_[2] = {};
};

}  // namespace turnout::gpu::sm90
