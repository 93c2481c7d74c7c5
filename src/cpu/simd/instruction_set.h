// What each instruction set offers the rest of the back end, which is compiled for the baseline.
#pragma once

#include "base/activation.h"
#include "base/calls/norm.h"
#include "cpu/simd/tile_ops.h"
#include "formats/weight_data.h"

namespace turnout::cpu {

/// Rows of accumulators start at, and are padded to, multiples of this: whole vectors in every instruction
/// set.
inline constexpr int acc_row_multiple = 64;

/// acc[token, i] = inputs[token] . weight[expert, first_row + i], for i below `rows`.
struct Gemm {
  const WeightData* weight = nullptr;
  int expert = 0;
  int first_row = 0;
  /// A multiple of 8 for an `IntegerGemm`.
  int rows = 0;
  /// Within a block, column c lies at `InstructionSet::position(weight->format, c)`.
  const float* const* inputs = nullptr;
  int tokens = 0;
  float* acc = nullptr;
  int64_t acc_stride = 0;
};

/// Whether a weight's columns, and not its rows, are contiguous.
inline bool is_transposed(const WeightData& weight) {
  return weight.column_stride != 1 && weight.values.row_stride == size_of(weight.values.dtype);
}

/// An int8 input takes the room of this many floats for each superblock of up to 256 columns.
inline constexpr int superblock_floats = 80;

/// The GEMM of int8 inputs with a weight whose format has `integer_codes`.
struct IntegerGemm {
  int (*position)(int column);
  /// Quantises an input to int8 in place, in the layout that `run` reads.
  void (*quantize)(Format format, float* input, int columns);
  void (*run)(const Gemm& gemm);
};

struct InstructionSet {
  /// Where the decoder of this format puts a column of its block. Permuting the inputs to match is far
  /// cheaper than permuting the weights.
  int (*position)(Format format, int column);
  /// An accumulator's bits depend on its row and its input alone, never on the rest of the GEMM.
  void (*gemm)(const Gemm& gemm);
  /// Writes the intermediate over `up`. `gate` is null if there is none. Both are padded to whole vectors.
  void (*activate)(const ActivationData& activation, const float* gate, float* up, int count);
  void (*rms_norm)(const NormCall& call, int token);
  TileOps tile_ops;
  /// Writes one row of a packed weight as bf16, fp16 or fp32.
  void (*dequantize_row)(const WeightData& weight, int expert, int row, DType dtype, uint8_t* out);
  /// Null if there is none: int8 inputs are then multiplied in fp32.
  const IntegerGemm* integer_gemm;
};

extern const InstructionSet generic_set;
#ifdef __x86_64__
extern const InstructionSet avx2_set;
extern const InstructionSet avx512_set;
#else
// Their rows stay in the kernel tables, so that `kernel=` can say why they do not apply, but never run.
inline const InstructionSet& avx2_set = generic_set;
inline const InstructionSet& avx512_set = generic_set;
#endif

bool has_avx2();
bool has_avx512();

/// For the operations that have no kernel table, and so no `kernel=`.
const InstructionSet& best_instruction_set();

}  // namespace turnout::cpu
