// A prefill consumer's results: bias, activation, and stores straight from registers.
//
// Each width has its own copy of the two usual epilogues: where the sums of many widths flow into shared
// code, ptxas fails to place them and serialises the wgmmas. The rest go through local memory to one rolled
// loop.
#pragma once

#include "gpu/sm90/moe/prefill_mainloop.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class Epilogue {
  using Halves = Pair<Decoder::dtype>;

 public:
  /// A thread's four sums for each of its slots.
  using Stash = float4[Config<Decoder>::width / 4];

  __device__ Epilogue(const Arguments& arguments, const Ticket& ticket, int warp)
      : arguments_(arguments),
        ticket_(ticket),
        job_(ticket),
        product_(arguments.products[job_.product]),
        warp_(warp) {}

  /// Stores the results, or returns false and leaves the sums in `stash` for `store_stashed`.
  template <int Width>
  __device__ __forceinline__ bool store(const Sums<Width>& sums, Stash& stash) const {
    if (job_.product == 1) {
      store_down<Width>(sums);
      return true;
    }
    if (product_.gated && arguments_.activation.is_swish() && arguments_.input_gates.data == nullptr) {
      store_swish<Width>(sums);
      return true;
    }
#pragma unroll
    for (int n = 0; n < Width / 4; ++n) stash[n] = sums_of<Width>(sums, n);
    return false;
  }

  /// Any activation, with or without a gate, and `gate_input`.
  __device__ __forceinline__ void store_stashed(const Stash& stash) const {
    const FastActivation& activation = arguments_.activation;
    const float4 biases = load_biases();
    const int column = channel_pair();
#pragma unroll 1
    for (int n = 0; first_slot() + slot_offset(n) < job_.count; ++n) {
      const int position = job_.first + first_slot() + slot_offset(n);
      float gate = 1.0F;
      if (arguments_.input_gates.data != nullptr) {
        const int slot = arguments_.sorted.order[position];
        gate = arguments_.input_gates.at(slot / arguments_.top_k, slot % arguments_.top_k);
      }
      const float4 values = biased(stash[n], gate, biases);
      const auto store_pair = [&](int at, float first, float second) {
        if (at < product_.rows)
          *reinterpret_cast<uint32_t*>(product_.out.row(position) + at) = straight_pair(first, second);
      };
      const float first = activation.ungated(values.x);
      const float second = activation.ungated(values.y);
      if (product_.gated) {
        store_pair(column, first * activation.clamped(values.z), second * activation.clamped(values.w));
      } else {
        store_pair(column, first, second);
        store_pair(column + half_rows, activation.ungated(values.z), activation.ungated(values.w));
      }
    }
  }

 private:
  static __device__ int quad() { return lane_index() / 4; }

  /// A thread's n-th slot is `first_slot() + slot_offset(n)`.
  static __device__ int first_slot() { return lane_index() % 4 * 2; }
  static constexpr __device__ int slot_offset(int n) { return n / 2 * 8 + n % 2; }

  template <int Width>
  static __device__ __forceinline__ float4 sums_of(const Sums<Width>& sums, int n) {
    const int at = n / 2 * 4 + n % 2;
    return {sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]};
  }

  [[nodiscard]] __device__ __forceinline__ float4 load_biases() const {
    const auto bias = [&](int index) {
      return ticket_.biases[tile_row<Decoder>(job_.product, warp_, quad(), index)];
    };
    return {bias(0), bias(1), bias(2), bias(3)};
  }

  static __device__ __forceinline__ float4 biased(float4 sums, float gate, float4 biases) {
    const float factor = gate * Decoder::output_factor;
    return {fmaf(sums.x, factor, biases.x), fmaf(sums.y, factor, biases.y), fmaf(sums.z, factor, biases.z),
            fmaf(sums.w, factor, biases.w)};
  }

  /// Stores `convert(values)` at `column` of each of this thread's slots.
  template <int Width, class Convert>
  __device__ __forceinline__ void store_slots(const Sums<Width>& sums, int column, Convert convert) const {
    if (column >= product_.rows) return;
    const float4 biases = load_biases();
    const int stride = static_cast<int>(product_.out.stride);
    const int slots = job_.count - first_slot();
    uint16_t* out = product_.out.row(job_.first + first_slot()) + column;
#pragma unroll
    for (int n = 0; n < Width / 4; ++n) {
      auto packed = convert(biased(sums_of<Width>(sums, n), 1.0F, biases));
      // The width is the narrowest that holds the slots, so only its last step can be short.
      if (slot_offset(n) < Width - width_step || slot_offset(n) < slots) {
        *reinterpret_cast<decltype(packed)*>(out + slot_offset(n) * stride) = packed;
      }
    }
  }

  template <int Width>
  __device__ __forceinline__ void store_down(const Sums<Width>& sums) const {
    const int column = product_.first_row(job_.row_tile) + down_row(warp_, quad(), 0) / 4 * 4;
    const uint32_t twist = quad() / 2 * 0x2222U;
    store_slots<Width>(sums, column, [&](float4 values) {
      const uint32_t low = Halves::pack(values.x, values.y);
      const uint32_t high = Halves::pack(values.z, values.w);
      return uint2{__byte_perm(low, high, 0x3210U ^ twist), __byte_perm(low, high, 0x7654U ^ twist)};
    });
  }

  /// Where this thread's two channels of the first half go.
  [[nodiscard]] __device__ __forceinline__ int channel_pair() const {
    return product_.first_row(job_.row_tile) +
           stored_column(gate_up_channel(warp_, quad(), 0, Decoder::bits), Decoder::bits) / 2 * 2;
  }

  static __device__ __forceinline__ uint32_t straight_pair(float first, float second) {
    return __byte_perm(Halves::pack(first, second), 0, 0x3210U ^ quad() / 4 * 0x2222U);
  }

  template <int Width>
  __device__ __forceinline__ void store_swish(const Sums<Width>& sums) const {
    const FastActivation& activation = arguments_.activation;
    store_slots<Width>(sums, channel_pair(), [&](float4 values) {
      return straight_pair(activation.gated_swish(values.x, values.z),
                           activation.gated_swish(values.y, values.w));
    });
  }

  const Arguments& arguments_;
  const Ticket& ticket_;
  const Job& job_;
  const Product& product_;
  int warp_;
};

}  // namespace turnout::gpu::sm90::prefill
