// The running softmax of the two rows that a thread has in a warp's tile of scores.
#pragma once

#include "gpu/attention/sm90/arguments.cuh"

namespace turnout::gpu::sm90 {

/// Which of a thread's two rows a sum belongs to.
constexpr __device__ int half_of(int index) { return index / 2 % 2; }

/// The row of a warp's 16 that holds this thread's `half`.
__device__ inline int row_of(int half) { return lane_index() / 4 + 8 * half; }

/// This warp's first row of a warpgroup's 64.
__device__ inline int warp_row() { return thread_index() / warp_size % warpgroup_warps * 16; }

/// What a row's sums must be multiplied by.
struct alignas(8) RowFactors {
  float of[2];

  template <int Count>
  __device__ __forceinline__ void apply(float (&sums)[Count]) const {
    if (__all_sync(full_mask, of[0] == 1 && of[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] *= of[half_of(i)];
  }
};

/// Works in base 2, for weights of `Type`. A row's reference moves only when a score passes it by `headroom`,
/// which after the first tiles is rare, and so is the rescaling of the output.
template <int Keys, DType Type>
class Softmax {
 public:
  using Scores = float[Keys / 2];

  /// For the 16 rows from `first_row` on.
  __device__ Softmax(const Attention& attention, const Piece& piece, int first_row)
      : first_key_(piece.keys.begin) {
    scale_ = attention.scale * attention.key_scale.of(piece.rows.kv_head) * log2_e;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ends_[half] = piece.first_position + query_row(attention, piece, first_row, half).query + 1;
  }

  /// Caps and masks the next tile's scores, and moves the references.
  template <bool MayCap>
  __device__ __forceinline__ RowFactors prepare(const Attention& attention, Scores& scores,
                                                const KeyMask<Keys>& mask) {
    if (MayCap && attention.problem.softcap > 0) cap(scores, attention.problem.softcap);
    hide(scores, mask, attention.shares.window);
    first_key_ += Keys;
    if (!may_move(scores)) return {1, 1};
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < Keys / 2; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
    RowFactors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = scale_ * max_over_lanes<1, 4>(fmaxf(largest[2 * half], largest[2 * half + 1]));
      const bool moves = top > references_[half] + headroom;
      const float moved = top - weight_lift<Type>;
      factors.of[half] = moves ? fast_exp2(references_[half] - moved) : 1;
      references_[half] = moves ? moved : references_[half];
      totals_[half] *= factors.of[half];
    }
    return factors;
  }

  /// For a tile that other warps take.
  __device__ void skip() { first_key_ += Keys; }

  /// Turns the prepared scores of 16 keys into weights.
  __device__ __forceinline__ void exponentiate(Scores& scores, int step) {
#pragma unroll
    for (int i = 8 * step; i < 8 * step + 8; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale_, -references_[half_of(i)]));
      totals_[half_of(i)] += scores[i];
    }
  }

  /// The weights of 16 keys as an A operand.
  static __device__ __forceinline__ void pack(const Scores& weights, int step, uint32_t (&operand)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      operand[i] = Pair<Type>::pack(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
  }

  /// The factors that normalise the output, and each row's log-sum-exp. A sink joins only here, since beside
  /// a large one the weights would underflow fp16.
  __device__ __forceinline__ RowFactors finish(const Attention& attention, const Piece& piece, int first_row,
                                               float value_scale, float (&lses)[2]) const {
    RowFactors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float total = totals_[half] + __shfl_xor_sync(full_mask, totals_[half], 1);
      total += __shfl_xor_sync(full_mask, total, 2);
      float reference = references_[half];
      float kept = 1;
      if (attention.sinks.data != nullptr && piece.leads) {
        const int head = query_row(attention, piece, first_row, half).head;
        const float sink = min_nan(float_of(attention.sinks, 0, head) * log2_e, -lowest_score);
        reference = fmaxf(reference, sink);
        kept = fast_exp2(references_[half] - reference);
        total = fmaf(total, kept, fast_exp2(sink - reference));
      }
      factors.of[half] = total == 0 ? 0 : __fdividef(value_scale, total) * kept;
      lses[half] = reference + __log2f(total);
    }
    return factors;
  }

 private:
  /// Weights stay below 2^15, which fp16 holds.
  static constexpr float headroom = 8 + weight_lift<Type>;

  static __device__ QueryRow query_row(const Attention& attention, const Piece& piece, int first_row,
                                       int half) {
    return {attention.shares, piece.rows, min(first_row + row_of(half), piece.rows.count - 1)};
  }

  /// False if no score can move a reference, at half the instructions of the maxima and with no shuffle. As
  /// integers, positive floats keep their order, and an instruction takes the largest of three.
  [[nodiscard]] __device__ __forceinline__ bool may_move(const Scores& scores) const {
    int bounds[2] = {};
#pragma unroll
    for (int i = 0; i < Keys / 2; i += 2) {
      int& bound = bounds[half_of(i)];
      bound = __vimax3_s32(bound, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
    const auto stays = [&](int half) {
      return scale_ * __int_as_float(bounds[half]) <= references_[half] + headroom;
    };
    return !__all_sync(full_mask, stays(0) && stays(1));
  }

  /// Leaves the scores unscaled. The tanh instruction's 11 bits would not do under a cap of 50. The form by
  /// an exponential is off by some 2^-22 of the cap, so under a large one a series takes the scores near 0.
  __device__ __forceinline__ void cap(Scores& scores, float softcap) const {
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

  __device__ __forceinline__ void hide(Scores& scores, KeyMask<Keys> mask, int window) const {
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
  float references_[2] = {lowest_score, lowest_score};
  /// Over this thread's keys only.
  float totals_[2] = {};
};

}  // namespace turnout::gpu::sm90
