// int4 in groups of 128 with 16-bit scales, as AWQ and GPTQ usually are. A row's two scales for a slice fill
// one word and its two zero points half of one, so a producer copies them to the stage. That takes a quarter
// of the instructions from the consumers, which they bound.
#pragma once

#include "gpu/dequant/formats/int4.cuh"

namespace turnout::gpu::sm90::decode {

template <class Decoder>
struct InGroups : Decoder {
  static constexpr bool in_groups = true;
  static constexpr bool direct_scales = false;

  template <int Rows>
  struct Fragment {
    float factors[Rows];
    uint32_t offsets[Rows];

    __device__ void decode(const BlockWords (&words)[Rows], int /*block*/, uint32_t (&out)[Rows][4]) const {
#pragma unroll
      for (int row = 0; row < Rows; ++row) Decoder::convert(words[row], out[row], offsets[row]);
    }

    [[nodiscard]] __device__ float k_tile_factor(int row) const { return factors[row]; }
  };
};

template <class Decoder>
concept Int4Groups = Decoder::in_groups;

inline bool can_stage_groups(const WeightData& weight) {
  const auto is_aligned = [](const ByteRows& rows, int step_bytes) {
    return (reinterpret_cast<intptr_t>(rows.data) | rows.expert_stride) % 4 == 0 &&
           rows.row_stride % step_bytes == 0;
  };
  return weight.block_columns == k_tile_columns && weight.block_rows == 1 &&
         size_of(weight.scales.dtype) == 2 && is_aligned(weight.scales, 4) && is_aligned(weight.zeros, 2);
}

}  // namespace turnout::gpu::sm90::decode
