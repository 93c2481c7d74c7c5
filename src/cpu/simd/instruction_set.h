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

/// A K tile of this many inputs must stay in a 512 KiB L2 cache: 64 ran at 78 GFLOP/s, and 96 at 75.
inline constexpr int max_tile_tokens = 64;
/// Of one GEMM with a weight that is not transposed.
inline constexpr int max_task_rows = 256;

/// acc[token, i] = inputs[token] . weight[expert, first_row + i], for i below `rows`.
struct Gemm {
  const WeightData* weight = nullptr;
  int expert = 0;
  int first_row = 0;
  /// A multiple of 8 for the integer GEMM.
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

/// A GEMM whose inputs are narrower than fp32.
struct NarrowGemm {
  int (*position)(int column);
  /// Converts an input in place, to the layout that `run` reads.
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
  /// For int8 inputs and a format with `integer_codes`. Null if there is none: they are then multiplied in
  /// fp32.
  const NarrowGemm* integer_gemm;
  /// For bf16 inputs and a dense bf16 weight with contiguous rows. The row of a set that has one takes no
  /// others.
  const NarrowGemm* bf16_gemm = nullptr;
};

extern const InstructionSet generic_set;
#ifdef __x86_64__
extern const InstructionSet avx2_set;
extern const InstructionSet avx512_set;
extern const InstructionSet avx512_bf16_set;
extern const InstructionSet amx_set;
#else
// Their rows stay in the kernel tables, so that `kernel=` can say why they do not apply, but never run.
inline const InstructionSet& avx2_set = generic_set;
inline const InstructionSet& avx512_set = generic_set;
inline const InstructionSet& avx512_bf16_set = generic_set;
inline const InstructionSet& amx_set = generic_set;
#endif

bool has_avx2();
bool has_avx512();
bool has_avx512_bf16();
/// The first call asks Linux to let this process use AMX.
bool has_amx();
bool is_intel();

/// For the operations that have no kernel table, and so no `kernel=`.
const InstructionSet& best_instruction_set();

}  // namespace turnout::cpu
