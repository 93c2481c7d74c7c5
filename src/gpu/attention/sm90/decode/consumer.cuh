// The decode kernel's consumer warp, which attends to one slice of each row. It converts FP8 codes in
// registers, to fp16 whatever the queries' dtype, since that takes one instruction a pair and keeps NaN.
#pragma once

#include "gpu/attention/sm90/decode/prob_units.cuh"
#include "gpu/attention/sm90/decode/storage.cuh"
#include "gpu/attention/sm90/epilogue.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::decode_attention {

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Params& params, SharedStorage<C>& shared, int warp)
      : params_(params),
        shared_(shared),
        slice_(C::consumer_groups > 1 ? warp % latent_slices : warp),
        group_(C::consumer_groups > 1 ? warp / latent_slices : 0) {}

  __device__ __forceinline__ void run(const Split& sent) {
    Split split = slice_of(sent);
    load_queries(split.rows);
    Softmax<C::keys, C::type> softmax(params_, split, 0);
    const float value_scale = params_.value_scale.of(split.rows.kv_head);
    const bool both_halves = uniform(split.rows.count) > 8;
    int left = uniform(params_.schedule.key_tiles(split.keys));
    shared_.splits.release();
    if constexpr (C::fp8) queries_to_fp16();
    ProbUnits units[C::e8m0 ? 2 : 1];
    Acc acc = {};
    for (; left > 0; --left, state_.advance(params_.stages)) {
      if (state_.index % C::consumer_groups != group_) {
        softmax.skip();
        continue;
      }
      shared_.pipeline.consumer_wait(state_);
      const KeyMask<C::keys> mask = shared_.masks[state_.index];
      find_rows();
      Scores scores = {};
      Scores scales;
      if constexpr (C::e8m0) {
        gemm_qk_e8m0(scores, mask);
      } else {
        gemm_qk(scores, scales, mask);
      }
      if constexpr (C::is_mla) reduce_slices(scores, both_halves);
      RowFactors factors = softmax.template update_max<!C::is_mla>(params_, scores, mask);
#pragma unroll
      for (int step = 0; step < key_steps; ++step) softmax.exponentiate(scores, step);
      if constexpr (C::group_scales) {
#pragma unroll
        for (int i = 0; i < C::keys / 2; ++i) scores[i] *= scales[i];
        factors = units[0].adjust(scores, factors);
      }
      if constexpr (C::e8m0) {
        gemm_pv_e8m0(scores, factors, units, acc, mask);
      } else {
        factors.apply(acc);
        gemm_pv<0, loads>(scores, acc, mask);
      }
      // Otherwise the release, and the TMA copy that it allows, could overtake this warp's `ldmatrix`.
      fence_proxy_async();
      shared_.pipeline.consumer_release(state_);
    }
    float lses[2];
    RowFactors factors = softmax.finalize(params_, slice_of(sent), 0, value_scale, lses);
    if constexpr (C::group_scales)
      factors = {factors.of[0] * units[0].unit(0), factors.of[1] * units[0].unit(1)};
    if constexpr (C::e8m0) {
#pragma unroll
      for (int i = 0; i < C::columns / 2; ++i)
        acc[i] *= factors.of[half_of(i)] * units[i / (E8m0Row::group / 2)].unit(half_of(i));
      factors = {1, 1};
    }
    if constexpr (C::consumer_groups > 1) {
      if (!merge_groups(acc, factors, lses)) return;
    }
    const Split own = slice_of(sent);
    const Split& ended = C::is_mla ? sent : own;
    const auto finish = [&](RowFactors last) TURNOUT_INLINE {
      store(ended, acc, last, !C::is_mla || slice_ == 0 ? lses : nullptr);
    };
    if constexpr (C::key_lists) {
      finish(factors);
    } else {
      finish_split<C::threads>(params_, ended, 0, first_column(), acc, factors, lses, finish);
    }
  }

 private:
  /// One mma takes 16 columns in the QK GEMM, and 16 keys in the PV GEMM.
  static constexpr int column_steps = C::columns / 16;
  static constexpr int key_steps = C::keys / 16;
  /// One `ldmatrix` takes two vectors of each of 16 keys.
  static constexpr int loads = C::slice_bytes / (2 * vector_bytes);
  /// Each slice also scores 16 of the rope's columns.
  static constexpr bool fp8_rope = C::has_rope && C::fp8 && !C::group_scales;
  static constexpr int fp8_steps = column_steps + (fp8_rope ? 1 : 0);

  using Scores = typename Softmax<C::keys, C::type>::Scores;
  /// Four for each eight columns. Of 16 FP8 columns, the even ones come first.
  using Acc = float[C::columns / 2];
  /// For each of this thread's keys, the slice's two E8M0 scales in bf16.
  using ScalePairs = uint32_t[C::keys / 4];

  template <int Count>
  static __device__ __forceinline__ auto& four_of(float (&values)[Count], int index) {
    return reinterpret_cast<float(&)[4]>(values[4 * index]);
  }

  [[nodiscard]] __device__ Split slice_of(Split split) const {
    if (!C::is_mla) split.rows.kv_head += slice_;
    if (group_ > 0) split.is_first = false;
    return split;
  }

  [[nodiscard]] __device__ int first_column() const { return C::is_mla ? slice_ * C::columns : 0; }

  /// The second half of an `E8m0Row`'s last slice is bf16.
  [[nodiscard]] __device__ bool is_bf16(int step) const {
    return C::e8m0 && step >= column_steps / 2 && slice_ == latent_slices - 1;
  }

  /// A word of codes holds four neighbouring columns, so the queries are loaded in that order.
  __device__ __forceinline__ void load_queries(const TileRows& rows) {
    const int own = lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow at(params_.schedule, rows, min(row_of(half), rows.count - 1));
      const int token = rows.first_token + at.query;
#pragma unroll
      for (int step = 0; step < column_steps + (C::has_rope ? 1 : 0); ++step) {
        const bool rope = step == column_steps;
        const int column = rope ? GroupedRow::latent + 16 * slice_ : first_column() + 16 * step;
        const auto* from =
            reinterpret_cast<const uint32_t*>(rope ? params_.q_rope.row(token, at.head) + 2 * 16 * slice_
                                                   : params_.q.row(token, at.head) + 2 * column);
        const bool fp8 = C::fp8 && step < fp8_steps && !is_bf16(step);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int pair = fp8 ? 2 * own + i : own + 4 * i;
          queries_[step][2 * i + half] =
              !rope || column + 2 * pair < params_.problem.key_dim ? __ldg(from + pair) : 0;
        }
      }
    }
  }

  /// Scales each row of bf16 queries by a power of two that puts its largest at the top of fp16's range. fp16
  /// then holds exactly those down to 2^-31 of it.
  __device__ __forceinline__ void queries_to_fp16() {
    if (params_.problem.dtype == DType::fp16) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t exponents = 0;
#pragma unroll
      for (int i = 0; i < 2 * fp8_steps; ++i)
        exponents =
            __vmaxu2(exponents, queries_[i / 2][i % 2 * 2 + half] & (is_bf16(i / 2) ? 0 : 0x7F807F80U));
      const float largest =
          max_over_lanes<1, 4>(__uint_as_float(max(exponents << 16, exponents & 0xFFFF0000U)));
      const int raise = min(127 + 14 - static_cast<int>(bits_of(largest) >> 23), 126);
      const float gain = __int_as_float((127 + raise) << 23);
      query_units_[half] = __int_as_float((127 - raise) << 23);
#pragma unroll
      for (int i = 0; i < 2 * fp8_steps; ++i) {
        uint32_t& pair = queries_[i / 2][i % 2 * 2 + half];
        const float2 values = Pair<DType::bf16>::unpack(pair);
        if (!is_bf16(i / 2)) pair = Pair<DType::fp16>::pack(values.x * gain, values.y * gain);
      }
    }
  }

  __device__ void find_rows() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * half + lane_index() % 16;
      row_offsets_[half] = C::group_scales ? shared_.row_offsets[state_.index][row]
                                           : (state_.index * stage_rows + row) * params_.layout.pitch;
    }
  }

  /// This lane's address for an `ldmatrix`: `load` loads past `offset`, in its row of one half of the stage.
  [[nodiscard]] __device__ uint32_t address_of(int half, uint32_t offset, bool wanted, int load = 0) const {
    const RowLayout& layout = params_.layout;
    const uint32_t in_line = C::swizzles ? offset % line_bytes : 0;
    const uint32_t start = wanted ? shared_address(shared_.rows()) + row_offsets_[half] + offset - in_line
                                  : shared_address(shared_.zeros);
    const uint32_t further = 2 * vector_bytes * load;
    if (!C::swizzles) return start + further;
    const uint32_t line = (lane_index() % 8 * layout.pitch + offset + further) / line_bytes;
    return start + ((in_line + further) ^ (line * vector_bytes & layout.swizzled_bits));
  }

  static __device__ bool has_key(KeyMask<C::keys> mask, int step) {
    return (mask.words[0] >> (16 * step + lane_index() % 16) & 1) != 0;
  }

  [[nodiscard]] __device__ int slice_offset() const {
    return slice_ * C::slice_bytes + lane_index() / 16 * vector_bytes;
  }

  /// Adds the scores of the columns in the loads from `First` up to `End`.
  template <int First, int End>
  __device__ __forceinline__ void qk_columns(Scores& scores, KeyMask<C::keys> mask) const {
#pragma unroll
    for (int load = First; load < End; ++load) {
#pragma unroll
      for (int step = 0; step < key_steps; ++step) {
        uint32_t words[4];
        ldmatrix(words, address_of(step, slice_offset(), has_key(mask, step), load));
#pragma unroll
        for (int i = 0; i < (C::fp8 ? 4 : 2); ++i) {
          auto& four = four_of(scores, 2 * step + i % 2);
          if constexpr (C::fp8) {
            qk_fp8(four, 2 * load + i / 2, words[i]);
          } else {
            mma<C::type>(four, queries_[load], words[i], words[i + 2]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void gemm_qk(Scores& scores, Scores& scales, KeyMask<C::keys> mask) const {
    qk_columns<0, loads>(scores, mask);
    if constexpr (fp8_rope) qk_rope(scores, mask);
    if constexpr (C::group_scales) load_scales(scales, mask);
#pragma unroll
    for (int i = 0; C::fp8 && i < C::keys / 2; ++i) {
      scores[i] *= query_units_[half_of(i)];
      if constexpr (C::group_scales) scores[i] *= scales[i];
    }
    if constexpr (C::has_rope && !fp8_rope) qk_rope(scores, mask);
  }

  /// There are no registers to keep these from one GEMM to the other.
  __device__ __forceinline__ void load_scale_pairs(ScalePairs& pairs) const {
    const uint32_t codes = shared_.scales[state_.index][lane_index()][slice_];
    // Code 0 is subnormal in bf16. NaN's code gives infinity, which leaves no value of its group finite.
    const uint32_t own =
        __vmaxu2(byte_perm(codes, 127, is_bf16(column_steps) ? 0x5450 : 0x5150) << 7, 0x00400040U);
#pragma unroll
    for (int i = 0; i < C::keys / 4; ++i) pairs[i] = shuffle(own, i / 2 * 8 + lane_index() % 4 * 2 + i % 2);
  }

  /// The scale that the slice's first or second `group` of columns has in the key of score `index`.
  static __device__ float scale_of(const ScalePairs& pairs, int index, int group) {
    const float2 pair = Pair<DType::bf16>::unpack(pairs[index / 4 * 2 + index % 2]);
    return group == 0 ? pair.x : pair.y;
  }

  /// Each half of the slice has a scale of its own. That of the half in bf16 is 1.
  __device__ __forceinline__ void gemm_qk_e8m0(Scores& scores, KeyMask<C::keys> mask) const {
    ScalePairs pairs;
    load_scale_pairs(pairs);
    Scores second = {};
    qk_columns<0, loads / 2>(scores, mask);
    if (is_bf16(column_steps)) {
#pragma unroll
      for (int i = 0; i < column_steps / 2 * key_steps; ++i) {
        const int step = i % key_steps;
        uint32_t words[4];
        ldmatrix(words, address_of(step, slice_offset(), has_key(mask, step), loads / 2 + i / key_steps));
#pragma unroll
        for (int j = 0; j < 2; ++j)
          mma<DType::bf16>(four_of(second, 2 * step + j), queries_[column_steps / 2 + i / key_steps],
                           words[j], words[j + 2]);
      }
    } else {
      qk_columns<loads / 2, loads>(second, mask);
#pragma unroll
      for (int i = 0; i < C::keys / 2; ++i)
        second[i] = second[i] * query_units_[half_of(i)] * scale_of(pairs, i, 1);
    }
#pragma unroll
    for (int i = 0; i < C::keys / 2; ++i)
      scores[i] = fmaf(scores[i] * query_units_[half_of(i)], scale_of(pairs, i, 0), second[i]);
  }

  __device__ __forceinline__ void qk_fp8(float (&four)[4], int step, uint32_t codes) const {
    mma<DType::fp16>(four, queries_[step], e4m3_fp16_pair(codes, 0), e4m3_fp16_pair(codes, 1));
  }

  __device__ __forceinline__ void qk_rope(Scores& scores, KeyMask<C::keys> mask) const {
    constexpr int rope_offset = C::group_scales ? GroupedRow::rope_offset : latent_slices * C::slice_bytes;
    const int offset = rope_offset + vector_bytes * (fp8_rope ? slice_ : 2 * slice_ + lane_index() / 16);
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      uint32_t words[4];
      ldmatrix(words, address_of(step, offset, has_key(mask, step) && offset < params_.row_bytes));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto& four = four_of(scores, 2 * step + i);
        if constexpr (fp8_rope) {
          qk_fp8(four, column_steps, words[i]);
        } else {
          mma<C::group_scales ? DType::bf16 : C::type>(four, queries_[column_steps], words[i], words[i + 2]);
        }
      }
    }
  }

  __device__ __forceinline__ void load_scales(Scores& scales, KeyMask<C::keys> mask) const {
    const uint8_t* row = shared_.rows() + (lane_index() < 16 ? row_offsets_[0] : row_offsets_[1]);
    const float own = (mask.words[0] >> lane_index() & 1) != 0
                          ? reinterpret_cast<const float*>(row + GroupedRow::scales_offset)[slice_]
                          : 0;
#pragma unroll
    for (int i = 0; i < C::keys / 2; ++i)
      scales[i] = half_of(i) == 0 ? shuffle(own, i / 4 * 8 + lane_index() % 4 * 2 + i % 2) : scales[i - 2];
  }

  /// Sums the slices' scores, in the same order in all warps, which must agree on every bit of the softmax. A
  /// half with no rows keeps this slice's own.
  __device__ __forceinline__ void reduce_slices(Scores& scores, bool both_halves) {
    auto& parts = shared_.scores[2 * group_ + exchanges_++ % 2];
    // A vector holds one half's scores of 16 keys.
    const auto score = [&](int half, int step, int i) -> float& {
      return scores[8 * step + i / 2 * 4 + 2 * half + i % 2];
    };
    const auto for_each_vector = [&](auto body) TURNOUT_INLINE {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int step = 0; step < key_steps && (half == 0 || both_halves); ++step) body(half, step);
      }
    };
    for_each_vector([&](int half, int step) TURNOUT_INLINE {
      parts[slice_][2 * step + half][lane_index()] = {score(half, step, 0), score(half, step, 1),
                                                      score(half, step, 2), score(half, step, 3)};
    });
    NamedBarrier(Barrier::score_exchange, group_).sync(latent_slices * warp_size);
    for_each_vector([&](int half, int step) TURNOUT_INLINE {
      float4 sum = parts[0][2 * step + half][lane_index()];
#pragma unroll
      for (int slice = 1; slice < latent_slices; ++slice) {
        const float4 part = parts[slice][2 * step + half][lane_index()];
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      score(half, step, 0) = sum.x;
      score(half, step, 1) = sum.y;
      score(half, step, 2) = sum.z;
      score(half, step, 3) = sum.w;
    });
  }

  /// For the columns in the loads from `First` up to `End`.
  template <int First, int End>
  __device__ __forceinline__ void gemm_pv(const Scores& scores, Acc& acc, KeyMask<C::keys> mask) const {
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      uint32_t probs[4];
      Softmax<C::keys, C::type>::pack(scores, step, probs);
#pragma unroll
      for (int load = First; load < End; ++load) {
        uint32_t words[4];
        ldmatrix_trans(words, address_of(C::is_mla ? step : 1, slice_offset(), has_key(mask, step), load));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int vector = 2 * load + i;
          if constexpr (C::fp8) {
            // Each word is two columns of one key, then of the next.
            const uint32_t first = byte_perm(words[2 * i], 0, 0x3120);
            const uint32_t second = byte_perm(words[2 * i + 1], 0, 0x3120);
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
              mma<C::type>(four_of(acc, 2 * vector + odd), probs, e4m3_fp16_pair(first, odd),
                           e4m3_fp16_pair(second, odd));
            }
          } else {
            mma<C::type>(four_of(acc, vector), probs, words[2 * i], words[2 * i + 1]);
          }
        }
      }
    }
  }

  /// Each half of the slice has probabilities in units of its own.
  __device__ __forceinline__ void gemm_pv_e8m0(const Scores& probs, RowFactors factors, ProbUnits* units,
                                               Acc& acc, KeyMask<C::keys> mask) const {
    constexpr int group_acc = E8m0Row::group / 2;
    ScalePairs pairs;
    load_scale_pairs(pairs);
    Scores scaled;
    const auto scale_for = [&](int group) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < C::keys / 2; ++i) scaled[i] = probs[i] * scale_of(pairs, i, group);
      units[group]
          .adjust(scaled, factors)
          .apply(reinterpret_cast<float(&)[group_acc]>(acc[group * group_acc]));
    };
    scale_for(0);
    gemm_pv<0, loads / 2>(scaled, acc, mask);
    scale_for(1);
    if (!is_bf16(column_steps)) return gemm_pv<loads / 2, loads>(scaled, acc, mask);
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      uint32_t operand[4];
      Softmax<C::keys, DType::bf16>::pack(scaled, step, operand);
#pragma unroll
      for (int load = 0; load < column_steps / 2; ++load) {
        uint32_t words[4];
        ldmatrix_trans(words, address_of(step, slice_offset(), has_key(mask, step), loads / 2 + load));
#pragma unroll
        for (int i = 0; i < 2; ++i)
          mma<DType::bf16>(four_of(acc, group_acc / 4 + 2 * load + i), operand, words[2 * i],
                           words[2 * i + 1]);
      }
    }
  }

  /// Merges the second consumer group's result into the first's. Returns true in the first.
  __device__ __forceinline__ bool merge_groups(Acc& acc, RowFactors& factors, float (&lses)[2]) const {
    constexpr int vectors = C::columns / 8;
    auto& group_results = shared_.group_results[slice_];
    const auto sync_pair = [&] { NamedBarrier(Barrier::group_merge, slice_).sync(2 * warp_size); };
    sync_pair();  // The first group has now read the previous split's.
    if (group_ > 0) {
#pragma unroll
      for (int i = 0; i < vectors; ++i)
        group_results[i][lane_index()] = {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
      group_results[vectors][lane_index()] = {factors.of[0], factors.of[1], lses[0], lses[1]};
    }
    sync_pair();
    if (group_ > 0) return false;
    const float4 other = group_results[vectors][lane_index()];
    RowFactors others{other.x, other.y};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float lse = half == 0 ? other.z : other.w;
      const float top = fmaxf(fmaxf(lses[half], lse), lowest_score);
      const float exps[2] = {fast_exp2(lses[half] - top), fast_exp2(lse - top)};
      const float total = exps[0] + exps[1];
      const float inverse = total == 0 ? 0 : fast_reciprocal(total);
      factors.of[half] *= exps[0] * inverse;
      others.of[half] *= exps[1] * inverse;
      lses[half] = top + __log2f(total);
    }
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      const float4 vector = group_results[i][lane_index()];
      const float four[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        acc[4 * i + j] = fmaf(four[j], others.of[half_of(j)], acc[4 * i + j] * factors.of[half_of(j)]);
    }
    factors = {1, 1};
    return true;
  }

  __device__ __forceinline__ void store(const Split& split, const Acc& acc, RowFactors factors,
                                        const float* lses) const {
    if constexpr (!C::fp8) {
      store_split<C::type>(params_, split, 0, first_column(), acc, factors, lses);
    } else if (C::e8m0 || params_.problem.dtype == DType::bf16) {
      store_interleaved<DType::bf16>(split, acc, factors, lses);
    } else {
      store_interleaved<DType::fp16>(split, acc, factors, lses);
    }
  }

  template <DType Type>
  __device__ __forceinline__ void store_interleaved(const Split& split, const Acc& acc, RowFactors factors,
                                                    const float* lses) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(half) >= split.rows.count) return;
      if (lses != nullptr) store_lse(params_, split, row_of(half), lses[half]);
      auto* to = reinterpret_cast<uint2*>(params_.output_row(split, row_of(half)) + first_column());
#pragma unroll
      for (int vector = 0; vector < column_steps; ++vector) {
        const auto pair = [&](int first, int apart) {
          const int at = 8 * vector + 2 * half + first;
          return Pair<Type>::pack(acc[at] * factors.of[half], acc[at + apart] * factors.of[half]);
        };
        if (is_bf16(vector)) {
          uint32_t* words = reinterpret_cast<uint32_t*>(to + 4 * vector) + lane_index() % 4;
          words[0] = pair(0, 1);
          words[4] = pair(4, 1);
        } else {
          to[4 * vector + lane_index() % 4] = {pair(0, 4), pair(1, 4)};
        }
      }
    }
  }

  const Params& params_;
  SharedStorage<C>& shared_;
  int slice_;
  int group_;
  PipelineState<max_stages> state_;
  /// The offset of this lane's row in each half of the stage.
  uint32_t row_offsets_[2] = {};
  uint32_t exchanges_ = 0;
  /// The QK GEMM's A operands. The last is the rope's.
  uint32_t queries_[column_steps + 1][4];
  float query_units_[2] = {1, 1};
};

}  // namespace turnout::gpu::sm90::decode_attention
