// What each instruction set offers the rest of the back end, which is compiled for the baseline.
#pragma once

#include "base/activation.h"
#include "cpu/simd/tiles.h"
#include "formats/weight_data.h"

namespace turnout::cpu {

/// Rows of sums start at, and are padded to, multiples of this: whole vectors in every instruction set.
inline constexpr int sum_row_multiple = 64;

/// sums[token, i] = inputs[token] . weight[expert, first_row + i], for i below `rows`.
struct Product {
  const WeightData* weight = nullptr;
  int expert = 0;
  int first_row = 0;
  /// A multiple of 8.
  int rows = 0;
  /// Within a block, column c lies at `InstructionSet::position(weight->format, c)`.
  const float* const* inputs = nullptr;
  int tokens = 0;
  float* sums = nullptr;
  int64_t sums_stride = 0;
};

/// Whether neighbouring rows, not neighbouring columns, lie side by side in memory.
inline bool is_transposed(const WeightData& weight) {
  return weight.column_stride != 1 && weight.values.row_stride == size_of(weight.values.dtype);
}

/// A packed input takes this many floats for each 256 columns or fewer.
inline constexpr int int8_chunk_floats = 80;

inline bool has_integer_codes(Format format) { return format == Format::mxfp4 || format == Format::int4; }

/// Products of int8 inputs with a weight that `has_integer_codes`.
struct IntegerProducts {
  int (*position)(int column);
  /// Rounds an input to int8, and packs it in place as `multiply` reads it.
  void (*pack)(Format format, float* input, int columns);
  void (*multiply)(const Product& product);
};

struct InstructionSet {
  /// Where the decoder of this format puts a column of its block. Ordering the inputs alike is far cheaper
  /// than ordering the weights.
  int (*position)(Format format, int column);
  /// The bits of a sum depend on its row and its input alone, never on the rest of the Product.
  void (*multiply)(const Product& product);
  /// Writes the intermediate over `up`. `gate` is null if there is none. Both are padded to whole vectors.
  void (*activate)(const ActivationData& activation, const float* gate, float* up, int count);
  TileSteps tiles;
  /// Null if there are none: int8 inputs are then multiplied in fp32.
  const IntegerProducts* integers;
};

extern const InstructionSet generic_set;
#ifdef __x86_64__
extern const InstructionSet avx2_set;
extern const InstructionSet avx512_set;
#endif

}  // namespace turnout::cpu
