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
    const auto* from = reinterpret_cast<const uint4*>(x_.row(token));
    if (scales_ != nullptr) {
      // A small batch waits for each line of instructions, so its path is the straight one.
      if (__builtin_expect(task_vectors_ == warp_size, 1)) return quantize<1>(from, row, first, expert);
      return quantize<max_in_flight>(from, row, first, expert);
    }
    const int end = min(first + task_vectors_, row_vectors_);
    uint4 words[max_in_flight];
#pragma unroll
    for (int i = 0; i < max_in_flight; ++i) words[i] = load(from, first + i * warp_size + lane_index(), end);
#pragma unroll
    for (int i = 0; i < max_in_flight; ++i) {
      if (first + i * warp_size >= end) break;
      permute(words[i], row, first + i * warp_size + lane_index());
    }
  }

 private:
  static constexpr int max_in_flight = 4;
  static constexpr int group_vectors = fp8_input_group / 8;

  static __device__ __forceinline__ uint4 load(const uint4* from, int vector, int end) {
    return vector < end ? load_cache_global(from + vector) : uint4{};
  }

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

  /// All of a lane's `Count` vectors lie in one group, since working out a scale costs as much as two of
  /// them.
  template <int Count>
  __device__ __forceinline__ void quantize(const uint4* from, int row, int first, int expert) const {
    constexpr int group_lanes = group_vectors / Count;
    const int own = first + lane_index() / group_lanes * group_vectors + lane_index() % group_lanes;
    uint4 words[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) words[i] = load(from, own + i * group_lanes, row_vectors_);
    if (__builtin_expect(dtype_ == DType::bf16, 1))
      return store_quantized<DType::bf16>(words, row, own, expert);
    store_quantized<DType::fp16>(words, row, own, expert);
  }

  /// `own` is the place of the first of `words` in their row.
  template <DType Type, int Count>
  __device__ __forceinline__ void store_quantized(const uint4 (&words)[Count], int row, int own,
                                                  int expert) const {
    constexpr int group_lanes = group_vectors / Count;
    __builtin_assume(own >= 0);
    const float amax = max_over_lanes<1, group_lanes>(largest_magnitude<Type>(words));
    const float scale = fp8_input_scale(static_scale_, expert, amax);
    const auto has_room = [&](int vector) { return 8 * vector * form_.value_bytes < row_bytes_; };
    if (!has_room(own)) return;
    const bool widens = form_.value_bytes == 2;
    // All of a group's lanes store the same.
    scales_[int64_t{row} * ceil_div(row_vectors_, group_vectors) + own / group_vectors] =
        widens ? WidenedFp8::scale(scale) : scale;
    const Fp8Quantizer quantizer(scale);
    const auto four = [&](uint32_t low, uint32_t high) TURNOUT_INLINE {
      const float2 values[2] = {Pair<Type>::unpack(low), Pair<Type>::unpack(high)};
      return quantizer.four(values[0].x, values[0].y, values[1].x, values[1].y);
    };
    uint32_t codes[2][Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      codes[0][i] = four(words[i].x, words[i].y);
      codes[1][i] = four(words[i].z, words[i].w);
    }
    uint8_t* out = static_cast<uint8_t*>(out_) + int64_t{row} * row_bytes_;
    if (form_.order == InputOrder::nibbles_to_8_bits) {
      // This order makes neighbours of channels that are 32 apart, as a lane's vectors are.
      static_assert(Count == 1 || 8 * group_lanes == 32);
      using Words = std::conditional_t<Count == 1, uint32_t, uint4>;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Words run;
        memcpy(&run, codes[half], sizeof run);
        *reinterpret_cast<Words*>(out + stored_column(8 * own + 4 * half, InputOrder::nibbles_to_8_bits)) =
            run;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int vector = own + i * group_lanes;
      if (!has_room(vector)) break;
      if (widens) {
        reinterpret_cast<uint4*>(out)[vector] = WidenedFp8::values({codes[0][i], codes[1][i]}, scale);
      } else {
        reinterpret_cast<uint2*>(out)[vector] = {codes[0][i], codes[1][i]};
      }
    }
  }

  /// Passes over NaN, as `fmaxf` does.
  template <DType Type, int Count>
  static __device__ __forceinline__ float largest_magnitude(const uint4 (&words)[Count]) {
    auto largest = Pair<Type>::native(0);
#pragma unroll
    for (const uint4& vector : words) {
      const uint32_t pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (const uint32_t pair : pairs) largest = __hmax2(largest, __habs2(Pair<Type>::native(pair)));
    }
    const float2 both = Pair<Type>::unpack(Pair<Type>::bits(largest));
    return fmaxf(both.x, both.y);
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
