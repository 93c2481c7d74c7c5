// A GPU with waves of 64 lanes, on one host thread. Each lane is a coroutine, and blocks run in turn.
//
// A wave runs as far ahead of the others as barriers let it, so a missing one shows. This checks the kernels'
// logic against AMD's documents, and says nothing of a real card's compiler, memory or speed.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "turnout/tensor.h"

namespace emulated {

inline constexpr int lanes = 64;
inline constexpr size_t max_shared_bytes = 64 << 10;

struct Index {
  unsigned x;
};

struct Place {
  Index thread, block, threads, blocks;
};

/// Of the lane that is running.
inline Place place;

void launch(int blocks, int threads, size_t shared_bytes, const std::function<void()>& kernel);

/// The launch's, exactly as large as it asked, and full of NaN at the start of each block.
void* shared_memory();
void sync_block();

/// ds_bpermute_b32: the value of the lane at `address` / 4.
int permute(int address, int value);
uint64_t ballot(bool vote);

/// v_perm_b32: each byte of `selector` names one of the eight of {high, low}.
inline uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selector) {
  uint32_t bytes = 0;
  for (int shift = 0; shift < 32; shift += 8)
    bytes |= static_cast<uint32_t>((uint64_t{high} << 32 | low) >> 8 * (selector >> shift & 7U) & 255U)
             << shift;
  return bytes;
}

/// Where an element lies: its lane, and its index among that lane's values.
struct Holder {
  int lane;
  int item;
};

/// Of D = A B + C by v_mfma_f32_16x16x16_f16 and _bf16, as AMD's Matrix Instruction Calculator gives them for
/// CDNA3 (github.com/ROCm/amd_matrix_instruction_calculator, --detail-instruction).
constexpr Holder holder_of_a(int i, int k) { return {i + 16 * (k / 4), k % 4}; }
constexpr Holder holder_of_b(int k, int j) { return {j + 16 * (k / 4), k % 4}; }
constexpr Holder holder_of_d(int i, int j) { return {j + 16 * (i / 4), i % 4}; }

using Halves = std::array<uint16_t, 4>;
using Floats = std::array<float, 4>;
Floats mfma(turnout::DType dtype, Halves a, Halves b, Floats c);

template <class Operand, class Accumulator>
Accumulator mfma(turnout::DType dtype, Operand a, Operand b, Accumulator c) {
  return __builtin_bit_cast(Accumulator, mfma(dtype, __builtin_bit_cast(Halves, a),
                                              __builtin_bit_cast(Halves, b), __builtin_bit_cast(Floats, c)));
}

}  // namespace emulated
