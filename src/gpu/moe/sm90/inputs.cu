// The work that the Hopper kernels fuse into the sort's launch. Each task is one warp's.
#include "gpu/moe/sm90/inputs.h"

#include "gpu/dequant/decoder.cuh"
#include "gpu/dequant/fp8_quantizer.cuh"
#include "gpu/dequant/widened_fp8.cuh"
#include "gpu/moe/sort/launch.cuh"

namespace turnout::gpu::sm90 {
namespace {

/// A task is a part of one row, of which a lane takes vectors of eight channels.
class InputCopy {
 public:
  /// Copies nothing.
  InputCopy() = default;

  InputCopy(const MoeCall& call, InputForm form)
      : x_(call.x),
        out_(call.region<void>(Region::inputs)),
        form_(form),
        row_bytes_(form.row_bytes(call.problem.experts->hidden)),
        rows_(call.problem.slots() / slots_per_row(call.problem)),
        row_vectors_(call.problem.experts->hidden / 8),
        // Once every SM is busy, one vector per lane leaves too few bytes in flight.
        task_vectors_(int64_t{rows_} * row_vectors_ > 512 * call.device.multiprocessors
                          ? max_in_flight * warp_size
                          : warp_size),
        row_tasks_(ceil_div(row_vectors_, task_vectors_)),
        dtype_(call.problem.dtype),
        scales_(call.problem.experts->fp8_inputs() ? call.region<float>(Region::input_scales) : nullptr),
        static_scale_(call.problem.experts->gate_up_input_scale),
        by_slot_(quantizes_by_slot(*call.problem.experts)),
        choices_(call.choices),
        map_(call.problem.experts->map),
        top_k_(call.problem.top_k) {}

  [[nodiscard]] int count() const { return rows_ * row_tasks_.value(); }
  [[nodiscard]] bool reads_choices() const { return by_slot_; }

  __device__ __forceinline__ void run(int task) const {
    const int row = row_tasks_.divide(task);
    if (row >= rows_) return;
    const int token = by_slot_ ? top_k_.divide(row) : row;
    const int expert = by_slot_ ? map_.local(choices_.id(token, row - token * top_k_.value())) : 0;
    if (expert < 0) return;
    const int first = (task - row * row_tasks_.value()) * task_vectors_;
    const int end = min(first + task_vectors_, row_vectors_);
    uint4 words[max_in_flight];
#pragma unroll
    for (int i = 0; i < max_in_flight; ++i) {
      const int vector = first + i * warp_size + lane_index();
      words[i] =
          vector < end ? load_cache_global(reinterpret_cast<const uint4*>(x_.row(token)) + vector) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < max_in_flight; ++i) {
      if (first + i * warp_size >= end) break;
      const int vector = first + i * warp_size + lane_index();
      if (scales_ != nullptr) {
        quantize(words[i], row, vector, expert);
      } else {
        permute(words[i], row, vector);
      }
    }
  }

 private:
  static constexpr int max_in_flight = 4;
  static constexpr int group_vectors = fp8_input_group / 8;

  /// Of two lanes `distance` apart, the lower gets the even words of both, and the higher the odd ones.
  static __device__ __forceinline__ uint4 deinterleave(uint4 words, int distance) {
    const bool higher = (lane_index() & distance) != 0;
    const uint32_t first = shuffle_xor(higher ? words.x : words.y, distance);
    const uint32_t second = shuffle_xor(higher ? words.z : words.w, distance);
    return higher ? uint4{first, second, words.y, words.w} : uint4{words.x, words.z, first, second};
  }

  /// Here and below, the whole warp shuffles, so `vector` may lie past the row's end.
  __device__ __forceinline__ void permute(uint4 words, int row, int vector) const {
    const uint4 permuted = form_.order == InputOrder::bytes_to_16_bits
                               ? deinterleave(words, 1)
                               : deinterleave(deinterleave(in_nibble_order(words), 1), 2);
    if (vector < row_vectors_) static_cast<uint4*>(out_)[int64_t{row} * row_vectors_ + vector] = permuted;
  }

  __device__ __forceinline__ void quantize(uint4 words, int row, int vector, int expert) const {
    const auto unpack = [&](uint32_t pair) {
      return dtype_ == DType::bf16 ? Pair<DType::bf16>::unpack(pair) : Pair<DType::fp16>::unpack(pair);
    };
    const float2 values[4] = {unpack(words.x), unpack(words.y), unpack(words.z), unpack(words.w)};
    float amax = 0;
#pragma unroll
    for (const float2& pair : values) amax = fmaxf(amax, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    const float scale = fp8_input_scale(static_scale_, expert, max_over_lanes<1, group_vectors>(amax));
    if (8 * vector * form_.value_bytes >= row_bytes_) return;
    const bool widens = form_.value_bytes == 2;
    // All of a group's lanes store the same.
    scales_[int64_t{row} * ceil_div(row_vectors_, group_vectors) + vector / group_vectors] =
        widens ? WidenedFp8::scale(scale) : scale;
    const Fp8Quantizer quantizer(scale);
    const uint2 codes{quantizer.four(values[0].x, values[0].y, values[1].x, values[1].y),
                      quantizer.four(values[2].x, values[2].y, values[3].x, values[3].y)};
    const bool natural = form_.order == InputOrder::natural;
    __builtin_assume(vector >= 0);
    const int byte =
        natural ? 8 * vector * form_.value_bytes : stored_column(8 * vector, InputOrder::nibbles_to_8_bits);
    auto* out = reinterpret_cast<uint32_t*>(static_cast<uint8_t*>(out_) + (int64_t{row} * row_bytes_ + byte));
    if (widens) {
      *reinterpret_cast<uint4*>(out) = WidenedFp8::values(codes, scale);
    } else {
      out[0] = codes.x;
      out[natural ? 1 : stored_column(4, InputOrder::nibbles_to_8_bits) / 4] = codes.y;
    }
  }

  TokenRows x_;
  void* out_ = nullptr;
  InputForm form_{};
  int row_bytes_ = 0;
  int rows_ = 0;
  int row_vectors_ = 0;
  int task_vectors_ = 0;
  FastDivmod row_tasks_;
  /// The rest is for FP8 inputs.
  DType dtype_ = DType::bf16;
  float* scales_ = nullptr;
  Array2d static_scale_;
  bool by_slot_ = false;
  Choices choices_;
  ExpertMap map_;
  FastDivmod top_k_;
};

/// The first tasks fill `polled` with the sentinel, and the rest copy x.
struct FusedWork {
  static constexpr int task_vectors = 4 * warp_size;

  InputCopy copy;
  uint4* polled;
  int64_t polled_vectors;

  [[nodiscard]] TURNOUT_HOST_DEVICE int fills() const {
    return static_cast<int>(ceil_div(polled_vectors, task_vectors));
  }
  [[nodiscard]] int count() const { return fills() + copy.count(); }
  [[nodiscard]] bool reads_choices() const { return copy.reads_choices(); }

  __device__ __forceinline__ void run(int task) const {
    if (task >= fills()) return copy.run(task - fills());
#pragma unroll
    for (int i = 0; i < task_vectors; i += warp_size) {
      const int64_t at = int64_t{task} * task_vectors + i + lane_index();
      if (at < polled_vectors) polled[at] = {~0U, ~0U, ~0U, ~0U};
    }
  }
};

}  // namespace

void launch_sort_and_copy(const MoeCall& call, TileShape shape, std::optional<InputForm> form,
                          std::span<uint8_t> polled) {
  launch_sort_fused(
      call, shape,
      FusedWork{form ? InputCopy(call, *form) : InputCopy(), reinterpret_cast<uint4*>(polled.data()),
                static_cast<int64_t>(polled.size() / sizeof(uint4))});
}

}  // namespace turnout::gpu::sm90
