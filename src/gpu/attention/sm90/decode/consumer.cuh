// A warp of the narrow kernel that multiplies one slice of each row.
#pragma once

#include "gpu/attention/sm90/decode/storage.cuh"
#include "gpu/attention/sm90/epilogue.cuh"
#include "gpu/ptx/mma.cuh"

namespace turnout::gpu::sm90::decode_attention {

/// Keeps weights within fp16's range once a key's scale, which may be any float, has multiplied them. Each
/// row's are counted in a unit that moves as lazily as the softmax's reference.
class WeightUnits {
 public:
  /// Takes the softmax's factors, and returns those for the sums.
  template <int Count>
  __device__ __forceinline__ RowFactors adjust(float (&weights)[Count], RowFactors factors) {
    float largest[2] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) largest[half_of(i)] = fmaxf(largest[half_of(i)], fabsf(weights[i]));
    const auto fits = [&](int half) {
      return factors.of[half] == 1 && largest[half] * gains_[half] <= headroom;
    };
    if (!__all_sync(full_mask, fits(0) && fits(1))) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float old = unit(half) * factors.of[half];
        gains_[half] = fast_reciprocal(fmaxf(fmaxf(old, least), max_over_lanes<1, 4>(largest[half])));
        factors.of[half] = old * gains_[half];
      }
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) weights[i] *= gains_[half_of(i)];
    return factors;
  }

  [[nodiscard]] __device__ float unit(int half) const { return fast_reciprocal(gains_[half]); }

 private:
  static constexpr float headroom = 0x1p14F;
  static constexpr float least = 0x1p-120F;

  float gains_[2] = {1 / least, 1 / least};
};

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Narrow& narrow, SharedStorage<C>& shared, int warp)
      : narrow_(narrow),
        shared_(shared),
        slice_(C::crews > 1 ? warp % latent_slices : warp),
        crew_(C::crews > 1 ? warp / latent_slices : 0) {}

  __device__ __forceinline__ void run(const Piece& sent) {
    Piece piece = own_part(sent);
    load_queries(piece.rows);
    Softmax<C::keys, C::type> softmax(narrow_, piece, 0);
    const float value_scale = narrow_.value_scale.of(piece.rows.kv_head);
    const bool both_halves = uniform(piece.rows.count) > 8;
    int left = uniform(narrow_.shares.key_tiles(piece.keys));
    shared_.channel.release();
    if constexpr (C::coded) queries_to_fp16();
    WeightUnits units;
    Sums sums = {};
    for (; left > 0; --left, at_.advance(narrow_.stages)) {
      if (at_.index % C::crews != crew_) {
        softmax.skip();
        continue;
      }
      shared_.full[at_.index].wait(at_.phase);
      const KeyMask<C::keys> mask = shared_.masks[at_.index];
      find_rows();
      Scores scores = {};
      Scores scales;
      score(scores, scales, mask);
      if constexpr (C::latent) add_other_slices(scores, both_halves);
      RowFactors factors = softmax.template prepare<!C::latent>(narrow_, scores, mask);
#pragma unroll
      for (int step = 0; step < key_steps; ++step) softmax.exponentiate(scores, step);
      if constexpr (C::grouped) {
#pragma unroll
        for (int i = 0; i < C::keys / 2; ++i) scores[i] *= scales[i];
        factors = units.adjust(scores, factors);
      }
      factors.apply(sums);
      sum(scores, sums, mask);
      // Or the arrival, and the copy that it allows, could overtake this warp's last loads.
      fence_proxy_async();
      shared_.empty[at_.index].arrive();
    }
    float lses[2];
    RowFactors factors = softmax.finish(narrow_, own_part(sent), 0, value_scale, lses);
    if constexpr (C::grouped) factors = {factors.of[0] * units.unit(0), factors.of[1] * units.unit(1)};
    if constexpr (C::crews > 1) {
      if (!join_crews(sums, factors, lses)) return;
    }
    const Piece own = own_part(sent);
    const Piece& ended = C::latent ? sent : own;
    finish_piece<C::threads>(narrow_, ended, 0, first_channel(), sums, factors, lses,
                             [&](RowFactors last) TURNOUT_INLINE {
                               store(ended, sums, last, !C::latent || slice_ == 0 ? lses : nullptr);
                             });
  }

 private:
  /// A product takes 16 channels, or 16 keys.
  static constexpr int channel_steps = C::channels / 16;
  static constexpr int key_steps = C::keys / 16;
  /// One load of four matrices takes two chunks of 16 keys.
  static constexpr int loads = C::slice_bytes / (2 * chunk_bytes);
  /// Each slice also scores 16 of the rope's channels.
  static constexpr bool coded_rope = C::coded && !C::grouped;
  static constexpr int coded_steps = channel_steps + (C::latent && coded_rope ? 1 : 0);

  using Scores = typename Softmax<C::keys, C::type>::Scores;
  /// Four for each eight channels. Of 16 codes, the even ones come first.
  using Sums = float[C::channels / 2];

  template <int Count>
  static __device__ __forceinline__ auto& four_of(float (&values)[Count], int index) {
    return reinterpret_cast<float(&)[4]>(values[4 * index]);
  }

  [[nodiscard]] __device__ Piece own_part(Piece piece) const {
    if (!C::latent) piece.rows.kv_head += slice_;
    if (crew_ > 0) piece.leads = false;
    return piece;
  }

  [[nodiscard]] __device__ int first_channel() const { return C::latent ? slice_ * C::channels : 0; }

  /// A word of codes holds four neighbouring channels, so their queries are taken in that order.
  __device__ __forceinline__ void load_queries(const TileRows& rows) {
    const int own = lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow at(narrow_.shares, rows, min(row_of(half), rows.count - 1));
      const auto* row =
          reinterpret_cast<const uint32_t*>(narrow_.q.row(rows.first_token + at.query, at.head));
#pragma unroll
      for (int step = 0; step < channel_steps + (C::latent ? 1 : 0); ++step) {
        const bool rope = step == channel_steps;
        const int column = rope ? GroupedRow::latent + 16 * slice_ : first_channel() + 16 * step;
        const uint32_t* from = row + column / 2;
        const bool coded = C::coded && step < coded_steps;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int pair = coded ? 2 * own + i : own + 4 * i;
          queries_[step][2 * i + half] =
              !rope || column + 2 * pair < narrow_.problem.key_dim ? __ldg(from + pair) : 0;
        }
      }
    }
  }

  /// Moves the largest of a row's bf16 queries to the top of fp16's range, which then holds exactly those
  /// down to 2^-31 of it.
  __device__ __forceinline__ void queries_to_fp16() {
    if (narrow_.problem.dtype == DType::fp16) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t exponents = 0;
#pragma unroll
      for (int i = 0; i < 2 * coded_steps; ++i)
        exponents = __vmaxu2(exponents, queries_[i / 2][i % 2 * 2 + half] & 0x7F807F80U);
      const float largest =
          max_over_lanes<1, 4>(__uint_as_float(max(exponents << 16, exponents & 0xFFFF0000U)));
      const int raise = min(127 + 14 - static_cast<int>(bits_of(largest) >> 23), 126);
      const float gain = __int_as_float((127 + raise) << 23);
      query_units_[half] = __int_as_float((127 - raise) << 23);
#pragma unroll
      for (int i = 0; i < 2 * coded_steps; ++i) {
        uint32_t& pair = queries_[i / 2][i % 2 * 2 + half];
        const float2 values = Pair<DType::bf16>::unpack(pair);
        pair = Pair<DType::fp16>::pack(values.x * gain, values.y * gain);
      }
    }
  }

  __device__ void find_rows() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * half + lane_index() % 16;
      places_[half] = C::grouped ? shared_.places[at_.index][row]
                                 : (at_.index * stage_rows + row) * narrow_.landing.pitch;
    }
  }

  /// Where this lane points a load of matrices: `load` loads past `offset`, in its row of a half of the
  /// stage.
  [[nodiscard]] __device__ uint32_t address_of(int half, uint32_t offset, bool wanted, int load = 0) const {
    const Landing& landing = narrow_.landing;
    const uint32_t in_line = C::swizzles ? offset % block_row_bytes : 0;
    const uint32_t start = wanted ? shared_address(shared_.rows()) + places_[half] + offset - in_line
                                  : shared_address(shared_.zeros);
    const uint32_t further = 2 * chunk_bytes * load;
    if (!C::swizzles) return start + further;
    const uint32_t line = (lane_index() % 8 * landing.pitch + offset + further) / block_row_bytes;
    return start + ((in_line + further) ^ (line * chunk_bytes & landing.swizzled_bits));
  }

  static __device__ bool has_key(KeyMask<C::keys> mask, int step) {
    return (mask.words[0] >> (16 * step + lane_index() % 16) & 1) != 0;
  }

  [[nodiscard]] __device__ int slice_offset() const {
    return slice_ * C::slice_bytes + lane_index() / 16 * chunk_bytes;
  }

  __device__ __forceinline__ void score(Scores& scores, Scores& scales, KeyMask<C::keys> mask) const {
#pragma unroll
    for (int load = 0; load < loads; ++load) {
#pragma unroll
      for (int step = 0; step < key_steps; ++step) {
        uint32_t words[4];
        ldmatrix(words, address_of(step, slice_offset(), has_key(mask, step), load));
#pragma unroll
        for (int i = 0; i < (C::coded ? 4 : 2); ++i) {
          auto& four = four_of(scores, 2 * step + i % 2);
          if constexpr (C::coded) {
            score_codes(four, 2 * load + i / 2, words[i]);
          } else {
            mma<C::type>(four, queries_[load], words[i], words[i + 2]);
          }
        }
      }
    }
    if constexpr (C::latent && coded_rope) score_rope(scores, mask);
    if constexpr (C::grouped) load_scales(scales, mask);
#pragma unroll
    for (int i = 0; C::coded && i < C::keys / 2; ++i) {
      scores[i] *= query_units_[half_of(i)];
      if constexpr (C::grouped) scores[i] *= scales[i];
    }
    if constexpr (C::latent && !coded_rope) score_rope(scores, mask);
  }

  __device__ __forceinline__ void score_codes(float (&four)[4], int step, uint32_t codes) const {
    mma<DType::fp16>(four, queries_[step], e4m3_fp16_pair(codes, 0), e4m3_fp16_pair(codes, 1));
  }

  __device__ __forceinline__ void score_rope(Scores& scores, KeyMask<C::keys> mask) const {
    constexpr int rope_offset = C::grouped ? GroupedRow::rope_offset : latent_slices * C::slice_bytes;
    const int offset = rope_offset + chunk_bytes * (coded_rope ? slice_ : 2 * slice_ + lane_index() / 16);
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      uint32_t words[4];
      ldmatrix(words, address_of(step, offset, has_key(mask, step) && offset < narrow_.row_bytes));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto& four = four_of(scores, 2 * step + i);
        if constexpr (coded_rope) {
          score_codes(four, channel_steps, words[i]);
        } else {
          mma<C::grouped ? DType::bf16 : C::type>(four, queries_[channel_steps], words[i], words[i + 2]);
        }
      }
    }
  }

  __device__ __forceinline__ void load_scales(Scores& scales, KeyMask<C::keys> mask) const {
    const uint8_t* row = shared_.rows() + (lane_index() < 16 ? places_[0] : places_[1]);
    const float own = (mask.words[0] >> lane_index() & 1) != 0
                          ? reinterpret_cast<const float*>(row + GroupedRow::scales_offset)[slice_]
                          : 0;
#pragma unroll
    for (int i = 0; i < C::keys / 2; ++i)
      scales[i] = half_of(i) == 0 ? shuffle(own, i / 4 * 8 + lane_index() % 4 * 2 + i % 2) : scales[i - 2];
  }

  /// In one order for all warps, which must agree on every bit of the softmax. The scores of a half with no
  /// rows stay this slice's own.
  __device__ __forceinline__ void add_other_slices(Scores& scores, bool both_halves) {
    auto& parts = shared_.scores[2 * crew_ + exchanges_++ % 2];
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
    NamedBarrier(Barrier::score_exchange, crew_).sync(latent_slices * warp_size);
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

  __device__ __forceinline__ void sum(const Scores& scores, Sums& sums, KeyMask<C::keys> mask) const {
#pragma unroll
    for (int step = 0; step < key_steps; ++step) {
      uint32_t weights[4];
      Softmax<C::keys, C::type>::pack(scores, step, weights);
#pragma unroll
      for (int load = 0; load < loads; ++load) {
        uint32_t words[4];
        ldmatrix_trans(words, address_of(C::latent ? step : 1, slice_offset(), has_key(mask, step), load));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int chunk = 2 * load + i;
          if constexpr (C::coded) {
            // Each word is two channels of one key, then of the next.
            const uint32_t first = byte_perm(words[2 * i], 0, 0x3120);
            const uint32_t second = byte_perm(words[2 * i + 1], 0, 0x3120);
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
              mma<C::type>(four_of(sums, 2 * chunk + odd), weights, e4m3_fp16_pair(first, odd),
                           e4m3_fp16_pair(second, odd));
            }
          } else {
            mma<C::type>(four_of(sums, chunk), weights, words[2 * i], words[2 * i + 1]);
          }
        }
      }
    }
  }

  /// The second crew hands its result to the first, which alone gets true.
  __device__ __forceinline__ bool join_crews(Sums& sums, RowFactors& factors, float (&lses)[2]) const {
    constexpr int vectors = C::channels / 8;
    auto& handed = shared_.handed[slice_];
    const auto meet_partner = [&] { NamedBarrier(Barrier::group_merge, slice_).sync(2 * warp_size); };
    meet_partner();  // who has then read the last piece's
    if (crew_ > 0) {
#pragma unroll
      for (int i = 0; i < vectors; ++i)
        handed[i][lane_index()] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
      handed[vectors][lane_index()] = {factors.of[0], factors.of[1], lses[0], lses[1]};
    }
    meet_partner();
    if (crew_ > 0) return false;
    const float4 other = handed[vectors][lane_index()];
    RowFactors others{other.x, other.y};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float lse = half == 0 ? other.z : other.w;
      const float top = fmaxf(fmaxf(lses[half], lse), lowest_score);
      const float weights[2] = {fast_exp2(lses[half] - top), fast_exp2(lse - top)};
      const float total = weights[0] + weights[1];
      const float inverse = total == 0 ? 0 : fast_reciprocal(total);
      factors.of[half] *= weights[0] * inverse;
      others.of[half] *= weights[1] * inverse;
      lses[half] = top + __log2f(total);
    }
#pragma unroll
    for (int i = 0; i < vectors; ++i) {
      const float4 vector = handed[i][lane_index()];
      const float four[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        sums[4 * i + j] = fmaf(four[j], others.of[half_of(j)], sums[4 * i + j] * factors.of[half_of(j)]);
    }
    factors = {1, 1};
    return true;
  }

  __device__ __forceinline__ void store(const Piece& piece, const Sums& sums, RowFactors factors,
                                        const float* lses) const {
    if constexpr (!C::coded) {
      store_piece<C::type>(narrow_, piece, 0, first_channel(), sums, factors, lses);
    } else if (narrow_.problem.dtype == DType::bf16) {
      store_interleaved<DType::bf16>(piece, sums, factors, lses);
    } else {
      store_interleaved<DType::fp16>(piece, sums, factors, lses);
    }
  }

  template <DType Type>
  __device__ __forceinline__ void store_interleaved(const Piece& piece, const Sums& sums, RowFactors factors,
                                                    const float* lses) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row_of(half) >= piece.rows.count) return;
      if (lses != nullptr) store_lse(narrow_, piece, row_of(half), lses[half]);
      auto* to = reinterpret_cast<uint2*>(narrow_.output_row(piece, row_of(half)) + first_channel());
#pragma unroll
      for (int chunk = 0; chunk < channel_steps; ++chunk) {
        const auto pair = [&](int i) {
          const int even = 8 * chunk + 2 * half + i;
          return Pair<Type>::pack(sums[even] * factors.of[half], sums[even + 4] * factors.of[half]);
        };
        to[4 * chunk + lane_index() % 4] = {pair(0), pair(1)};
      }
    }
  }

  const Narrow& narrow_;
  SharedStorage<C>& shared_;
  int slice_;
  int crew_;
  StageCursor at_;
  /// Of this lane's row in each half of the stage.
  uint32_t places_[2] = {};
  uint32_t exchanges_ = 0;
  /// A operands. The last is the rope's.
  uint32_t queries_[channel_steps + 1][4];
  float query_units_[2] = {1, 1};
};

}  // namespace turnout::gpu::sm90::decode_attention
