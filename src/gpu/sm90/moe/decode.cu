// Decode: few slots an expert, so memory bounds it and every weight is read once.
//
// One launch for each product, one block of 12 warps on each SM, and an equal run of row tiles for each
// block. A tile is 16 rows, the mma's A operand, by up to 8 slots. Warps split its columns. Each streams its
// own slices through its own three-deep ring, keeps its inputs in registers, and meets the others only to add
// up a tile, one tile late. A block takes 106 KB, so the down product's block fits beside gate_up's, and
// fills its rings while that one drains.
#include "gpu/common/decoders.cuh"
#include "gpu/common/fast_activation.cuh"
#include "gpu/portable/steps.h"
#include "gpu/runtime/launch.h"
#include "gpu/sm90/moe/decode_plan.h"
#include "gpu/sm90/ptx/copy.cuh"
#include "gpu/sm90/ptx/mma.cuh"

namespace turnout::gpu::sm90::decode {
namespace {

constexpr int stages = 3;
constexpr int half_rows = tile_rows / 2;
constexpr int slice_vectors = slice_bytes / 16;
constexpr int window_bytes = 32;

enum class Epilogue : uint8_t { gated, ungated, down };

struct Product {
  WeightData weight;
  Array2d bias;
  /// Present under `gate_input`, for gate_up.
  Array2d input_gates;
  FastActivation activation;
  SortedSlots sorted;
  /// gate_up reads rows by token; down reads them by position. Both write by position.
  TokenRows in;
  TokenRows out;
  Epilogue epilogue;
  int top_k;
  Split split;
  /// Row i of half h of tile n is the weight's row n * tile_step + i * row_step + h * half_step. The halves
  /// are a gate and its up, or neighbouring rows.
  int tile_step;
  int row_step;
  int half_step;
  int row_tiles;
  int row_groups;

  [[nodiscard]] __device__ int weight_row(int tile, int index) const {
    return tile * tile_step + index % half_rows * row_step + index / half_rows * half_step;
  }
};

/// Vector v of row r lies at v ^ (r % 8), which keeps every read free of bank conflicts.
struct alignas(128) Slice {
  uint4 values[tile_rows][slice_vectors];
  uint32_t scales[tile_rows][window_bytes / 4];
  /// The aligned word that holds each row's bias.
  uint32_t biases[tile_rows];
};

struct Finish {
  int first;
  int count;
  int row_tile;
};

struct SharedStorage {
  Slice rings[warps][stages];
  float4 sums[2][warps][warp_size];
  Finish finishes[2][warps];
  Barrier summed[warps];
};

/// Which of the tiles side by side a warp works on, and which part of its columns.
struct Role {
  int side;
  int part;
};

/// Walks a block's work: rounds within a group of row tiles, within a tile of slots.
struct Cursor {
  int slot_tile;
  int row_group;
  int round;
  int remaining;

  static __device__ Cursor start(const Product& product) {
    const int64_t groups = int64_t{__ldcg(&product.sorted.header->count)} * product.row_groups;
    const int share = static_cast<int>(groups) / static_cast<int>(gridDim.x);
    const int longer = static_cast<int>(groups) % static_cast<int>(gridDim.x);
    const int block = static_cast<int>(blockIdx.x);
    const int first = block * share + min(block, longer);
    return {first / product.row_groups, first % product.row_groups, 0,
            (share + (block < longer ? 1 : 0)) * product.split.rounds};
  }

  /// True if it moved to another tile of slots.
  __device__ bool advance(const Product& product) {
    --remaining;
    if (++round < product.split.rounds) return false;
    round = 0;
    if (++row_group < product.row_groups) return false;
    row_group = 0;
    ++slot_tile;
    return remaining > 0;
  }

  [[nodiscard]] __device__ int row_tile(const Product& product, Role role) const {
    return row_group * product.split.side_by_side + role.side;
  }
  [[nodiscard]] __device__ int slice(const Product& product, Role role) const {
    return round * product.split.splits + role.part;
  }
  [[nodiscard]] __device__ bool ends_tile(const Product& product) const {
    return round == product.split.rounds - 1;
  }
};

template <class Decoder>
constexpr int slice_columns = slice_bytes * 8 / Decoder::bits;

__device__ uint8_t low_bits(const void* address) { return reinterpret_cast<uintptr_t>(address) % 16; }

__device__ const uint8_t* bias_address(const Array2d& bias, int expert, int row) {
  return static_cast<const uint8_t*>(bias.data) +
         bias.index(expert, row) * (bias.dtype == DType::fp32 ? 4 : 2);
}

template <class Decoder>
__device__ void copy_slice(const Product& product, Role role, const Cursor& at, int expert, Slice& slice) {
  const WeightData& weight = product.weight;
  const int tile = at.row_tile(product, role);
  if (tile >= product.row_tiles) return;
  const int lane = lane_index();
  const int first_column = at.slice(product, role) * slice_columns<Decoder>;

  const int vector = lane % slice_vectors;
  const int row = lane / slice_vectors;
  const bool inside = first_column + vector * (slice_columns<Decoder> / slice_vectors) < weight.columns;
  const uint8_t* from = weight.values.row(expert, product.weight_row(tile, row)) +
                        (inside ? at.slice(product, role) * slice_bytes + vector * 16 : 0);
  const uint64_t policy = read_once_policy();
#pragma unroll
  for (int more = 0; more < tile_rows; more += 4) {
    stream_async(shared_address(&slice.values[row + more][vector ^ (row + more) % 8]),
                 from + product.weight_row(0, more) * weight.values.row_stride, inside, policy);
  }

  if constexpr (Decoder::scaling != Scaling::none) {
    const uint8_t* scales = weight.scales.row(expert, product.weight_row(tile, lane / 2));
    const int begin = Decoder::scale_bytes_before(min(first_column, weight.columns));
    const int end = Decoder::scale_bytes_before(min(first_column + slice_columns<Decoder>, weight.columns));
    const int piece = begin - low_bits(scales + begin) + lane % 2 * 16;
    const int valid = max(min(end - piece, 16), 0);
    copy_async<16>(shared_address(&slice.scales[lane / 2][lane % 2 * 4]),
                   valid > 0 ? scales + piece : weight.scales.data, valid);
  }

  if (role.part == 0 && at.ends_tile(product) && product.bias.data != nullptr && lane < tile_rows) {
    const uint8_t* bias = bias_address(product.bias, expert, product.weight_row(tile, lane));
    const int offset = low_bits(bias) % 4;
    copy_async<4>(shared_address(&slice.biases[lane]), bias - offset,
                  product.bias.dtype == DType::fp32 ? 4 : offset + 2);
  }
}

/// One slice's columns of a slot's input, in the order that `multiply` wants.
template <class Decoder>
struct Inputs {
  static constexpr int count = slice_columns<Decoder> / block_columns;
  uint4 vectors[count];

  /// `row` is null for a lane with no slot.
  __device__ void load(const uint16_t* row, int first_column, int columns) {
    const int t = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int column = first_column + (Decoder::bits == 16 ? 16 * t + 8 * i : block_columns * i + 8 * t);
      vectors[i] =
          row != nullptr && column < columns ? __ldca(reinterpret_cast<const uint4*>(row + column)) : uint4{};
    }
    if constexpr (Decoder::bits == 4) {
#pragma unroll
      for (uint4& vector : vectors) vector = in_nibble_order(vector);
    }
  }
};

/// Two sets of sums, so that neighbouring mmas do not wait for each other.
using Sums = float[2][4];

template <DType Type>
__device__ void multiply_dense(const Slice& slice, const Inputs<Dense<Type>>& inputs, Sums& sums) {
  const int g = lane_index() / 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int vector = (lane_index() % 4 * 2 + i) ^ g;
    const uint4 first = slice.values[g][vector];
    const uint4 second = slice.values[g + half_rows][vector];
    mma<Type>(sums[0], {first.x, second.x, first.y, second.y}, inputs.vectors[i].x, inputs.vectors[i].y);
    mma<Type>(sums[1], {first.z, second.z, first.w, second.w}, inputs.vectors[i].z, inputs.vectors[i].w);
  }
}

template <class Decoder, class Span>
__device__ void multiply_block(const Span& span, const uint32_t (&words)[2], int block, uint4 input,
                               Sums& sums) {
  uint32_t pairs[2][4];
  span.decode(words, block, pairs);
  const auto multiply_into = [&](float(&first)[4], float(&second)[4]) {
    mma<Decoder::dtype>(first, {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}, input.x, input.y);
    mma<Decoder::dtype>(second, {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]}, input.z, input.w);
  };
  if constexpr (Decoder::scaling == Scaling::folded) {
    multiply_into(sums[0], sums[1]);
  } else {
    float bare[4] = {};
    multiply_into(bare, bare);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[0][i] = fmaf(bare[i], span.factor(i / 2, block), sums[0][i]);
  }
}

template <class Decoder>
__device__ void multiply_packed(const Product& product, int expert, int tile, int first_column,
                                const Slice& slice, const Inputs<Decoder>& inputs, Sums& sums) {
  const int lane = lane_index();
  ScaleWindow windows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + half * half_rows;
    windows[half] = {slice.scales[row],
                     low_bits(product.weight.scales.row(expert, product.weight_row(tile, row)) +
                              Decoder::scale_bytes_before(first_column))};
  }
#pragma unroll
  for (int first = 0; first < Inputs<Decoder>::count; first += span_blocks) {
    if (first_column + first * block_columns >= product.weight.columns) break;
    const typename Decoder::template Span<2> span(windows);
#pragma unroll
    for (int block = 0; block < span_blocks; block += 2) {
      uint32_t words[4];
      load_matrices(
          words,
          shared_address(&slice.values[lane % tile_rows][(first + block + lane / tile_rows) ^ lane % 8]));
      multiply_block<Decoder>(span, {words[0], words[1]}, block, inputs.vectors[first + block], sums);
      multiply_block<Decoder>(span, {words[2], words[3]}, block + 1, inputs.vectors[first + block + 1], sums);
    }
#pragma unroll
    for (ScaleWindow& window : windows)
      window.offset += Decoder::scale_bytes_before(span_blocks * block_columns);
  }
}

/// This warp's share of a tile's result, with all that is linear applied.
template <class Decoder>
__device__ float4 share_of(const Product& product, Role role, const SlotTile& slots, int tile,
                           const Slice& slice, const Sums& sums) {
  const int lane = lane_index();
  float share[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) share[i] = (sums[0][i] + sums[1][i]) * Decoder::output_factor;
  if (product.input_gates.data != nullptr) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int slot = product.sorted.order[slots.first + min(lane % 4 * 2 + i, slots.count - 1)];
      const float gate = product.input_gates.at(slot / product.top_k, slot % product.top_k);
      share[i] *= gate;
      share[i + 2] *= gate;
    }
  }
  if (role.part == 0 && product.bias.data != nullptr) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane / 4 + half * half_rows;
      const int offset =
          low_bits(bias_address(product.bias, slots.expert, product.weight_row(tile, row))) % 4;
      const float bias = load_float(&slice.biases[row], product.bias.dtype, offset / 2);
      share[2 * half] += bias;
      share[2 * half + 1] += bias;
    }
  }
  return {share[0], share[1], share[2], share[3]};
}

/// Adds the warps' shares in a fixed order, and writes the tile.
template <DType Type>
__device__ void finish_tile(const Product& product, const Finish& finish, const float4 (*shares)[warp_size]) {
  const int lane = lane_index();
  float4 sum = shares[0][lane];
#pragma unroll 4
  for (int part = 1; part < product.split.splits; ++part) {
    const float4 share = shares[part][lane];
    sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
  }
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    const int column = lane % 4 * 2 + i;
    if (column >= finish.count) break;
    float first = i == 0 ? sum.x : sum.y;
    float second = i == 0 ? sum.z : sum.w;
    uint16_t* out = product.out.row(finish.first + column);
    const int index = finish.row_tile * half_rows + lane / 4;
    if (product.epilogue != Epilogue::down) first = product.activation.ungated(first);
    if (product.epilogue == Epilogue::gated) {
      out[index] = static_cast<uint16_t>(Pair<Type>::pack(first * product.activation.clamped(second), 0.0F));
      continue;
    }
    if (product.epilogue == Epilogue::ungated) second = product.activation.ungated(second);
    reinterpret_cast<uint32_t*>(out)[index] = Pair<Type>::pack(first, second);
  }
}

/// The warps of one side pass shares through two buffers. A tile is finished by each warp in turn, after its
/// next share is ready, when the others have most likely arrived already.
template <DType Type>
class Adder {
 public:
  __device__ void add(const Product& product, Role role, SharedStorage& shared, const Finish& finish,
                      float4 share) {
    finish_last(product, role, shared);
    shared.sums[tiles_ % 2][role.side * product.split.splits + role.part][lane_index()] = share;
    if (role.part == 0 && lane_index() == 0) shared.finishes[tiles_ % 2][role.side] = finish;
    __syncwarp();
    if (lane_index() == 0) shared.summed[role.side].arrive();
    ++tiles_;
    if (++turn_ == product.split.splits) turn_ = 0;
  }

  __device__ void finish_last(const Product& product, Role role, SharedStorage& shared) const {
    if (tiles_ == 0) return;
    const uint32_t last = (tiles_ - 1) % 2;
    shared.summed[role.side].wait(last);
    if (turn_ != role.part) return;
    finish_tile<Type>(product, shared.finishes[last][role.side],
                      shared.sums[last] + role.side * product.split.splits);
  }

 private:
  uint32_t tiles_ = 0;
  int turn_ = 0;
};

__device__ SlotTile load_tile(const Product& product, int index) {
  const int4 bits = __ldcg(reinterpret_cast<const int4*>(product.sorted.tiles() + index));
  SlotTile tile;
  memcpy(&tile, &bits, sizeof tile);
  return tile;
}

/// The input row of this lane's slot, or null.
__device__ const uint16_t* input_row(const Product& product, const SlotTile& slots) {
  const int column = lane_index() / 4;
  if (column >= slots.count) return nullptr;
  const int position = slots.first + column;
  return product.in.row(product.epilogue == Epilogue::down
                            ? position
                            : __ldcg(product.sorted.order + position) / product.top_k);
}

template <class Decoder>
__global__ void __launch_bounds__(warps* warp_size, 2)
    product_kernel(const __grid_constant__ Product product) {
  extern __shared__ uint4 shared_bytes[];
  auto& shared = *reinterpret_cast<SharedStorage*>(shared_bytes);
  const int warp = warp_index();
  const Role role{warp / product.split.splits, warp % product.split.splits};
  if (threadIdx.x < warps) shared.summed[threadIdx.x].initialize(product.split.splits);
  __syncthreads();
  // The down product starts after gate_up has seen the sort end, so only its inputs need waiting for.
  const bool down = product.epilogue == Epilogue::down;
  if (!down) wait_for_previous_kernel();

  Cursor at = Cursor::start(product);
  if (role.side >= product.split.side_by_side) at.remaining = 0;
  SlotTile slots = at.remaining > 0 ? load_tile(product, at.slot_tile) : SlotTile{};
  Cursor ahead = at;
  int expert_ahead = slots.expert;
  const auto copy_next = [&](Slice& slice) {
    if (ahead.remaining > 0) {
      copy_slice<Decoder>(product, role, ahead, expert_ahead, slice);
      if (ahead.advance(product)) expert_ahead = load_tile(product, ahead.slot_tile).expert;
    }
    commit_copies();
  };
#pragma unroll 1
  for (Slice& slice : shared.rings[warp]) copy_next(slice);
  if (down) wait_for_previous_kernel();

  const uint16_t* row = input_row(product, slots);
  Inputs<Decoder> inputs;
  bool inputs_loaded = false;
  Sums sums = {};
  Adder<Decoder::dtype> adder;
  for (int stage = 0; at.remaining > 0; stage = stage + 1 < stages ? stage + 1 : 0) {
    if (ahead.remaining == 0) let_next_kernel_start();
    const int first_column = at.slice(product, role) * slice_columns<Decoder>;
    if (!inputs_loaded) inputs.load(row, first_column, product.weight.columns);
    inputs_loaded = product.split.rounds == 1;
    Slice& slice = shared.rings[warp][stage];
    wait_copies<stages - 1>();
    __syncwarp();

    const int tile = at.row_tile(product, role);
    const bool ends_tile = at.ends_tile(product) && tile < product.row_tiles;
    float4 share{};
    if (tile < product.row_tiles) {
      if constexpr (Decoder::scaling == Scaling::none) {
        multiply_dense(slice, inputs, sums);
      } else {
        multiply_packed<Decoder>(product, slots.expert, tile, first_column, slice, inputs, sums);
      }
      if (ends_tile) share = share_of<Decoder>(product, role, slots, tile, slice, sums);
    }
    __syncwarp();
    copy_next(slice);
    if (ends_tile) {
      adder.add(product, role, shared, {slots.first, slots.count, tile}, share);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] = 0;
    }
    if (at.advance(product)) {
      slots = load_tile(product, at.slot_tile);
      row = input_row(product, slots);
      inputs_loaded = false;
    }
  }
  adder.finish_last(product, role, shared);
}

Product describe_product(const MoeCall& call, bool down) {
  const MoeProblem& problem = call.problem;
  const ExpertsData& experts = *problem.experts;
  const TokenRows intermediate{call.region<uint16_t>(Region::intermediate), experts.intermediate};
  Product product{};
  product.weight = down ? experts.down : experts.gate_up;
  product.bias = down ? experts.down_bias : experts.gate_up_bias;
  if (problem.gate_input && !down) product.input_gates = call.choices.gates;
  product.activation = FastActivation(experts.activation);
  product.sorted = SortedSlots::of(call);
  product.in = down ? intermediate : call.x;
  product.out = down ? TokenRows{call.region<uint16_t>(Region::slot_outputs), experts.hidden} : intermediate;
  product.epilogue = experts.gated() ? Epilogue::gated : Epilogue::ungated;
  if (down) product.epilogue = Epilogue::down;
  product.top_k = problem.top_k;
  product.split = Split::of(product.weight.row_bytes());
  const bool separated = !down && experts.gate_layout == GateLayout::separated;
  product.tile_step = separated ? half_rows : tile_rows;
  product.row_step = separated ? 1 : 2;
  product.half_step = separated ? experts.intermediate : 1;
  product.row_tiles = product.weight.rows / tile_rows;
  product.row_groups = ceil_div(product.row_tiles, product.split.side_by_side);
  return product;
}

}  // namespace

void run(const MoeCall& call) {
  launch_sort(call, tile_shape);
  for (const bool down : {false, true}) {
    // Two blocks of one product on an SM would double its time. gate_up's are spread by starting on an idle
    // GPU; down's, by asking for more than half of an SM's shared memory.
    const Launch shape{call.device.multiprocessors, warps * warp_size,
                       down ? std::max<size_t>(call.device.shared_bytes / 2 + 1024, sizeof(SharedStorage)) : sizeof(SharedStorage),
                       call.stream, down ? Start::early : Start::after_previous};
    const Product product = describe_product(call, down);
    with_decoder(product.weight.format, call.problem.dtype, [&]<class Decoder>(Decoder) {
      launch<product_kernel<Decoder>>("launching the decode kernel", shape, product);
    });
  }
  launch_combine(call);
}

}  // namespace turnout::gpu::sm90::decode
