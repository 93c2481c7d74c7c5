// A thread writes eight channels of a row, or of a few. These kernels need nothing of the sort, and run
// beside it, unless by slot.
#include "gpu/sm90/moe/inputs.h"

#include "gpu/common/fp8_rounding.cuh"
#include "gpu/common/pairs.cuh"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/launch.h"
#include "gpu/sm90/ptx/copy.cuh"

namespace turnout::gpu::sm90 {
namespace {

constexpr int threads = 128;
constexpr int group_vectors = fp8_input_group / 8;

struct Copy {
  TokenRows x;
  void* out;
  InputOrder order;
  int row_vectors;
  unsigned row_blocks;
  /// The rest is for FP8 inputs.
  float* scales;
  Array2d static_scale;
  bool by_slot;
  Choices choices;
  ExpertMap map;
  int top_k;

  int rows;
  int block_rows;

  [[nodiscard]] __device__ int first_row() const {
    return static_cast<int>(blockIdx.x / row_blocks) * block_rows;
  }
  /// It may pass the row's end.
  [[nodiscard]] __device__ int vector() const {
    return static_cast<int>(blockIdx.x % row_blocks * threads + threadIdx.x);
  }
};

__device__ void reorder(const Copy& copy, int row) {
  const int vector = copy.vector();
  if (vector >= copy.row_vectors) return;
  const auto* words = reinterpret_cast<const uint32_t*>(copy.x.row(row));
  const auto pair = [&](int t) {
    if (copy.order == InputOrder::bytes_to_16_bits) return __ldg(words + vector / 2 * 8 + 2 * t + vector % 2);
    const uint32_t* first = words + vector / 4 * 16 + 4 * t + vector % 4 / 2;
    return __byte_perm(__ldg(first), __ldg(first + 2), vector % 2 == 0 ? 0x5410 : 0x7632);
  };
  static_cast<uint4*>(copy.out)[int64_t{row} * copy.row_vectors + vector] = {pair(0), pair(1), pair(2),
                                                                             pair(3)};
}

template <DType Type>
__device__ void round_to_fp8(const Copy& copy, int row) {
  const int vector = copy.vector();
  const int token = copy.by_slot ? row / copy.top_k : row;
  int expert = 0;
  if (copy.by_slot) {
    wait_for_previous_kernel();
    expert = copy.map.local(copy.choices.id(token, row % copy.top_k));
    if (expert < 0) return;
  }
  const bool inside = vector < copy.row_vectors;
  const uint4 codes = inside ? __ldg(reinterpret_cast<const uint4*>(copy.x.row(token)) + vector) : uint4{};
  const float2 values[4] = {Pair<Type>::unpack(codes.x), Pair<Type>::unpack(codes.y),
                            Pair<Type>::unpack(codes.z), Pair<Type>::unpack(codes.w)};
  float largest = 0;
#pragma unroll
  for (const float2& pair : values) largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  const float scale =
      copy.static_scale.at_or(expert, 0, fp8_input_scale(max_over_lanes<1, group_vectors>(largest)));
  if (!inside) return;
  const Fp8Rounding rounding(scale);
  uint32_t* out = static_cast<uint32_t*>(copy.out) + int64_t{row} * copy.row_vectors * 2;
  const bool natural = copy.order == InputOrder::natural;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int column = 8 * vector + 4 * i;
    out[(natural ? column : stored_column(column, InputOrder::nibbles_to_8_bits)) / 4] =
        rounding.four(values[2 * i].x, values[2 * i].y, values[2 * i + 1].x, values[2 * i + 1].y);
  }
  if (vector % group_vectors == 0)
    copy.scales[int64_t{row} * ceil_div(copy.row_vectors, group_vectors) + vector / group_vectors] = scale;
}

template <void (*Body)(const Copy&, int)>
__global__ void __launch_bounds__(threads) copy_kernel(const __grid_constant__ Copy copy) {
  let_next_kernel_start();
  const int end = min(copy.first_row() + copy.block_rows, copy.rows);
  if (!copy.by_slot && copy.vector() < copy.row_vectors) {
    for (int row = copy.first_row() + 1; row < end; ++row)
      prefetch_to_l2(copy.x.row(row) + 8 * copy.vector());
  }
  for (int row = copy.first_row(); row < end; ++row) Body(copy, row);
  // The products wait for this kernel alone, so it must not end before the sort.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

}  // namespace

void launch_inputs(const MoeCall& call, InputOrder order) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  const int row_blocks = ceil_div(experts.hidden / 8, threads);
  const int rows = problem.slots() / row_slots(problem);
  // A full card has too few bytes in flight with one vector a thread.
  const int block_rows = int64_t{rows} * row_blocks > 32 * call.device.multiprocessors ? 4 : 1;
  const Copy copy{call.x,
                  call.region<void>(Region::inputs),
                  order,
                  experts.hidden / 8,
                  static_cast<unsigned>(row_blocks),
                  call.region<float>(Region::input_scales),
                  experts.gate_up_input_scale,
                  rounds_by_slot(experts),
                  call.choices,
                  experts.map,
                  problem.top_k,
                  rows,
                  block_rows};
  const Launch shape{ceil_div(rows, block_rows) * row_blocks, threads, 0, call.stream, Start::early};
  constexpr const char* what = "launching the copy of x";
  if (!experts.fp8_inputs()) return launch<copy_kernel<reorder>>(what, shape, copy);
  if (problem.dtype == DType::bf16) return launch<copy_kernel<round_to_fp8<DType::bf16>>>(what, shape, copy);
  launch<copy_kernel<round_to_fp8<DType::fp16>>>(what, shape, copy);
}

}  // namespace turnout::gpu::sm90
