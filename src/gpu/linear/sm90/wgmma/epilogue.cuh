// Adds a cluster's partial sums in the order of its blocks, and stores them.
//
// A piece is a warp's 16 rows by 8 tokens, and the cluster's blocks take the pieces in turn. So a warp trades
// only with the warps that have its rows. It reads a piece transposed: a lane has four rows of one token.
#pragma once

#include "gpu/linear/sm90/wgmma/storage.cuh"
#include "gpu/ptx/cluster.cuh"
#include "gpu/ptx/wgmma.cuh"

namespace turnout::gpu::sm90::linear_wgmma {

/// If `wanted`, stores to block `rank`. Only another block's store counts on its `barrier`. It is predicated,
/// since branches would cost more than the stores.
__device__ inline void st_async_if(bool wanted, uint32_t to, float4 values, const Mbarrier& barrier, int rank,
                                   int own_rank) {
  asm volatile(
      "{ .reg .pred wanted, own, other; setp.ne.u32 wanted, %7, 0; setp.eq.and.u32 own|other, %8, %9, wanted;"
      " @other st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%1], {%2, %3, %4, %5}, "
      "[%6];"
      " @own st.shared.v4.f32 [%0], {%2, %3, %4, %5}; }" ::"r"(to),
      "r"(mapa(to, rank)), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w),
      "r"(mapa(barrier.address(), rank)), "r"(static_cast<int>(wanted)), "r"(rank), "r"(own_rank)
      : "memory");
}

template <class C>
class Epilogue {
 public:
  /// Starts the loads of the global scales and the first biases.
  __device__ Epilogue(const Params& params, SharedStorage& shared, const WorkTile& work, int warp)
      : params_(params), shared_(shared), work_(work), warp_(warp) {
    load_biases(own_token(first_own()));
    if constexpr (C::Decoder::has_global_scale) {
      const Array2d& scales = params.weight.global_scale;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        global_scales_[half] = static_cast<const float*>(scales.data)[scales.index(work.matrix, half)];
    }
  }

  __device__ __forceinline__ void run(const float (&acc)[C::width / 2]) {
    if (work_.first_row + warp_ * warp_rows >= end_row()) return;
    send(acc);
    if (first_own() >= pieces()) return;
    __syncwarp();
    if (const int splits = params_.tiling.splits; splits > 1 && lane_index() == 0) {
      const int own = (pieces() - first_own() + splits - 1) >> params_.split_bits;
      shared_.summed[warp_].arrive_expect_tx(own * (splits - 1) * warp_size * sizeof(float4));
    }
    // A warp has its scheduler almost to itself here, so each instruction costs several cycles.
    if (params_.out_is_plain) return finish<true>();
    finish<false>();
  }

 private:
  template <bool Plain>
  __device__ __forceinline__ void finish() {
    const LinearOutput& out = params_.out;
    const int splits = params_.tiling.splits;
    uint32_t end = own_row() < end_row() ? end_token() : 0;
    uint32_t token = own_token(first_own());
    int64_t index = out.index(token, work_.matrix, own_row());
    uint32_t from = partials(first_own(), work_.split) + transposed_place();
    float factors[4];
    float biases[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors[i] = 2 * (own_row() + i) >= params_.weight.rows ? global_scales_[1] : global_scales_[0];
      biases[i] = float_of(biases_[i], out.bias.dtype);
    }
    // These are worked out while the sums travel.
    fence_operand(from);
    fence_operand(end);
    if (splits > 1) shared_.summed[warp_].wait(0);
#pragma unroll 1
    for (; token < end; token += 8 * splits, index += 8 * splits * out.token_stride) {
      float values[4] = {};
      add_partials(from, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] *= C::Decoder::output_factor;
        values[i] = fmaf(values[i], C::Decoder::has_global_scale ? factors[i] : 1.0F,
                         Plain ? biases[i] : float_of(biases_[i], out.bias.dtype));
      }
      if constexpr (Plain) {
        using Halves = Pair<C::Decoder::dtype>;
        *reinterpret_cast<uint2*>(static_cast<uint16_t*>(out.data) + index) = {
            Halves::pack(values[0], values[1]), Halves::pack(values[2], values[3])};
      } else {
        if (out.bias.row_stride != 0) load_biases(token + 8 * splits);
        store(index, values);
      }
    }
  }

  [[nodiscard]] __device__ int pieces() const { return params_.tiling.tokens >> 3; }
  [[nodiscard]] __device__ int end_row() const {
    return min(work_.first_row + params_.tiling.rows, params_.weight.rows);
  }
  [[nodiscard]] __device__ int end_token() const {
    return min(work_.first_token + params_.tiling.tokens, params_.tokens);
  }
  [[nodiscard]] __device__ int own_row() const {
    return work_.first_row + warp_ * warp_rows + lane_index() % 4 * 4;
  }
  [[nodiscard]] __device__ int own_token(int piece) const {
    return work_.first_token + 8 * piece + lane_index() / 4;
  }

  [[nodiscard]] __device__ int owner_of(int piece) const {
    return (warp_ * pieces() + piece) & (params_.tiling.splits - 1);
  }

  /// The first of this warp's pieces that this block takes.
  [[nodiscard]] __device__ int first_own() const {
    return (work_.split - warp_ * pieces()) & (params_.tiling.splits - 1);
  }

  /// In block `owner`, from the first stage: the first split's sums of a piece. The other splits' follow, and
  /// then the block's next piece.
  [[nodiscard]] __device__ int partials(int piece, int owner) const {
    return params_.layout.partials_offset + (warp_ * pieces() + piece - owner) * piece_bytes;
  }

  /// Where a lane's sums lie in a piece.
  static __device__ int place_of(int lane) { return 16 * lane + lane / 16 * 64; }

  __device__ __forceinline__ void send(const float (&acc)[C::width / 2]) const {
    const uint32_t own =
        shared_address(shared_.stages()) + work_.split * piece_bytes + place_of(lane_index());
#pragma unroll
    for (int piece = 0; piece < C::width / 8; ++piece) {
      st_async_if(piece < pieces(), own + partials(piece, owner_of(piece)),
                  {acc[4 * piece], acc[4 * piece + 1], acc[4 * piece + 2], acc[4 * piece + 3]},
                  shared_.summed[warp_], owner_of(piece), work_.split);
    }
  }

  /// Where this lane's first row lies in a piece. Each next row is with the next quad.
  static __device__ int transposed_place() {
    const int token = lane_index() / 4;
    const int quarter = lane_index() % 4;
    return quarter % 2 * place_of(16) + token / 2 * 16 + quarter / 2 * 8 + token % 2 * 4;
  }

  /// Adds one split after another, as `gemm.cu` does, and moves `from` on to the block's next piece.
  __device__ __forceinline__ void add_partials(uint32_t& from, float (&values)[4]) const {
    const int splits = params_.tiling.splits;
    int split = 0;
#pragma unroll 1
    do {
      const auto* sums = reinterpret_cast<const float*>(shared_.stages() + from) + split * (piece_bytes / 4);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = values[i] + sums[16 * i] + (splits > 1 ? sums[piece_bytes / 4 + 16 * i] : 0);
    } while ((split += 2) < splits);
    from += splits * piece_bytes;
  }

  __device__ __forceinline__ void load_biases(int token) {
    const Array2d& bias = params_.out.bias;
    if (bias.data == nullptr || token >= end_token() || own_row() >= end_row()) return;
    const int size = bias.dtype == DType::fp32 ? 4 : 2;
    const uint8_t* first = static_cast<const uint8_t*>(bias.data) + bias.index(token, own_row()) * size;
    const auto load_as = [&]<class T>(T) TURNOUT_INLINE {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (own_row() + i < end_row()) biases_[i] = reinterpret_cast<const T*>(first)[i * bias.column_stride];
    };
    if (size == 4) return load_as(uint32_t{});
    load_as(uint16_t{});
  }

  __device__ __forceinline__ void store(int64_t index, const float (&values)[4]) const {
    const LinearOutput& out = params_.out;
    const int rows = end_row() - own_row();
    if (out.dtype == DType::fp32) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (i < rows) static_cast<float*>(out.data)[index + i] = values[i];
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (i < rows)
          static_cast<uint16_t*>(out.data)[index + i] =
              static_cast<uint16_t>(Pair<C::Decoder::dtype>::pack(values[i], 0));
    }
  }

  const Params& params_;
  SharedStorage& shared_;
  const WorkTile& work_;
  int warp_;
  uint32_t biases_[4] = {};
  /// Of each half of the rows.
  float global_scales_[2] = {};
};

}  // namespace turnout::gpu::sm90::linear_wgmma
