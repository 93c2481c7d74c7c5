// A radix select: three histograms find the rank of the last score chosen, a digit at a time.
#include "cpu/indexer/top_k.h"

#include <array>

#include "formats/codes.h"

namespace turnout::cpu {
namespace {

constexpr int digit_bits = 11;

/// Orders as the scores do. 0 for one that is never chosen.
uint32_t rank_of(float score) {
  const uint32_t bits = bits_of(score + 0.0F);  // -0 ties with 0
  const uint32_t rank = bits ^ ((0U - (bits >> 31)) | 0x80000000U);
  return score > -INFINITY ? rank : 0;
}

}  // namespace

int top_positions(const float* scores, int count, int top_k, int32_t* positions) {
  // All above `threshold` are chosen, and the first `ties` of those at it.
  uint64_t threshold = 0;
  int ties = top_k;
  for (int shift = 2 * digit_bits; shift >= 0 && count > top_k; shift -= digit_bits) {
    std::array<int, 1 << digit_bits> histogram{};
    for (int i = 0; i < count; ++i) {
      const uint64_t digit = (rank_of(scores[i]) - threshold) >> shift;
      if (digit < histogram.size()) ++histogram[digit];
    }
    uint64_t digit = histogram.size() - 1;
    for (; histogram[digit] < ties; --digit) ties -= histogram[digit];
    threshold += digit << shift;
  }
  if (threshold == 0) ties = 0;
  int chosen = 0;
  for (int i = 0; i < count; ++i) {
    const uint32_t rank = rank_of(scores[i]);
    if (rank > threshold || (rank == threshold && ties-- > 0)) positions[chosen++] = i;
  }
  return chosen;
}

}  // namespace turnout::cpu
