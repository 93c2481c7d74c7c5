// A prefill consumer's results: bias, activation, and stores straight from registers.
//
// Each width has its own copy of the two usual epilogues: where the sums of many widths flow into shared
// code, ptxas fails to place them and serialises the wgmmas. The rest go through local memory to one rolled
// loop.
#pragma once

#include "gpu/moe/sm90/prefill/consumer.cuh"
#include "gpu/moe/sm90/prefill/quantize.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class Epilogue {
  using Halves = Pair<Decoder::dtype>;

 public:
  /// A thread's four sums for each of its slots.
  using Stash = float4[Config<Decoder>::width / 4];

  __device__ Epilogue(const Arguments& arguments, SharedStorage<Decoder>& shared, const Ticket& ticket,
                      int row_tile, int warp)
      : arguments_(arguments),
        shared_(shared),

        job_(ticket),
        product_(arguments.products[uniform(job_.product)]),
        row_tile_(row_tile),
        warp_(warp) {
    if constexpr (Decoder::has_global_scale)
      global_scales_ = {ticket.global_scales[0], ticket.global_scales[1]};
  }

  /// Comes before `store`: long before, where four registers can be spared.
  __device__ __forceinline__ void fetch_biases() {
    const int product_index = uniform(job_.product);
    product_.biases.load(bias_bits_, job_.expert, [&](int i) TURNOUT_INLINE {
      return product_.weight_row(row_tile_, tile_row<Decoder>(product_index, warp_, quad(), i));
    });
  }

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
  __device__ __forceinline__ void store_stashed(Stash& stash) const {
    if constexpr (Decoder::fp8_inputs) {
      store_rounded(stash);
    } else {
      const float4 biases = own_biases();
#pragma unroll 1
      for (int n = 0; slot_of(n) < job_.count; ++n) {
        const float4 values = activated(stash[n], n, biases);
        auto* out = reinterpret_cast<uint32_t*>(out_row(slot_of(n)));
        for_each_half(values, [&](int half, float2 pair) {
          const int column = channel_pair() + half * half_rows;
          if (column < product_.rows) out[column / 2] = straight_pair(pair.x, pair.y);
        });
      }
    }
  }

 private:
  /// The intermediate of this thread's n-th slot: two channels of each half, or two in all if gated.
  [[nodiscard]] __device__ __forceinline__ float4 activated(float4 sums, int n, float4 biases) const {
    const FastActivation& activation = arguments_.activation;
    float gate = 1.0F;
    if (arguments_.input_gates.data != nullptr) {
      const int slot = arguments_.sorted.order[job_.first + min(slot_of(n), job_.count - 1)];
      gate = float_of(arguments_.input_gates, slot / arguments_.top_k, slot % arguments_.top_k);
    }
    const float4 values = biased(sums, gate, biases);
    if (product_.gated && activation.is_swish()) {
      return {activation.gated_swish(values.x, values.z), activation.gated_swish(values.y, values.w), 0, 0};
    }
    const float first = activation.ungated(values.x);
    const float second = activation.ungated(values.y);
    if (product_.gated)
      return {first * activation.clamped(values.z), second * activation.clamped(values.w), 0, 0};
    return {first, second, activation.ungated(values.z), activation.ungated(values.w)};
  }

  template <class Body>
  __device__ __forceinline__ void for_each_half(float4 values, Body body) const {
    body(0, float2{values.x, values.y});
    if (!product_.gated) body(1, float2{values.z, values.w});
  }

  [[nodiscard]] __device__ __forceinline__ IntermediateRounder<Decoder> make_rounder() const {
    return {arguments_, shared_, job_, row_tile_, warp_, channel_pair(), quad() / 4 != 0};
  }

  __device__ __forceinline__ void store_rounded(Stash& stash) const {
    const IntermediateRounder<Decoder> rounder = make_rounder();
    const float4 biases = own_biases();
#pragma unroll 1
    for (int n = 0; n < ceil_div(job_.count, 8) * 2; ++n) {
      stash[n] = activated(stash[n], n, biases);
      for_each_half(stash[n], [&](int half, float2 pair) { rounder.note(half, slot_of(n), pair); });
    }
    rounder.agree();
#pragma unroll 1
    for (int n = 0; slot_of(n) < job_.count; ++n) {
      for_each_half(stash[n], [&](int half, float2 pair) {
        rounder.store(half, slot_of(n), true, out_row(slot_of(n)), pair);
      });
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint8_t* out_row(int slot) const {
    return product_.out.data + (job_.first + slot) * product_.out.row_bytes;
  }

  static __device__ int quad() { return lane_index() / 4; }

  /// A thread's n-th slot is `first_slot() + slot_offset(n)`.
  static __device__ int first_slot() { return lane_index() % 4 * 2; }
  static constexpr __device__ int slot_offset(int n) { return n / 2 * 8 + n % 2; }

  static __device__ int slot_of(int n) { return first_slot() + slot_offset(n); }

  template <int Width>
  static __device__ __forceinline__ float4 sums_of(const Sums<Width>& sums, int n) {
    const int at = n / 2 * 4 + n % 2;
    return {sums[0][at], sums[0][at + 2], sums[1][at], sums[1][at + 2]};
  }

  [[nodiscard]] __device__ __forceinline__ float4 own_biases() const {
    const auto bias = [&](int index) { return product_.biases.value(bias_bits_[index]); };
    return {bias(0), bias(1), bias(2), bias(3)};
  }

  [[nodiscard]] __device__ __forceinline__ float4 biased(float4 sums, float gate, float4 biases) const {
    const float first = gate * Decoder::output_factor * global_scales_.x;
    const float second = gate * Decoder::output_factor * global_scales_.y;
    return {fmaf(sums.x, first, biases.x), fmaf(sums.y, first, biases.y), fmaf(sums.z, second, biases.z),
            fmaf(sums.w, second, biases.w)};
  }

  /// Stores `convert(values)` at `column` of each of this thread's slots, by `put(address, those)`.
  template <int Width, class Convert, class Put>
  __device__ __forceinline__ void store_slots(const Sums<Width>& sums, int column, Convert convert,
                                              Put put) const {
    if (column >= product_.rows) return;
    const float4 biases = own_biases();
    const int stride = static_cast<int>(product_.out.row_bytes);
    const int slots = job_.count - first_slot();
    uint8_t* out = out_row(first_slot()) + 2 * column;
#pragma unroll
    for (int n = 0; n < Width / 4; ++n) {
      const auto packed = convert(biased(sums_of<Width>(sums, n), 1.0F, biases));
      // The width is the narrowest that holds the slots, so only its last step can be short.
      if (slot_offset(n) < Width - width_step || slot_offset(n) < slots)
        put(out + slot_offset(n) * stride, packed);
    }
  }

  template <int Width>
  __device__ __forceinline__ void store_down(const Sums<Width>& sums) const {
    const int column = product_.first_row(row_tile_) + down_row(warp_, quad(), 0) / 4 * 4;
    const uint64_t policy = arguments_.holds_outputs ? evict_last_policy() : evict_normal_policy();
    const uint32_t twist = quad() / 2 * 0x2222U;
    store_slots<Width>(
        sums, column,
        [&](float4 values) {
          const uint32_t low = Halves::pack(values.x, values.y);
          const uint32_t high = Halves::pack(values.z, values.w);
          return uint2{__byte_perm(low, high, 0x3210U ^ twist), __byte_perm(low, high, 0x7654U ^ twist)};
        },
        [policy](uint8_t* to, uint2 words) { store_with_policy(policy, to, words); });
  }

  /// Where this thread's two channels of the first half go.
  [[nodiscard]] __device__ __forceinline__ int channel_pair() const {
    return product_.first_row(row_tile_) +
           stored_column(gate_up_channel(warp_, quad(), 0, Config<Decoder>::order), Config<Decoder>::order) /
               2 * 2;
  }

  static __device__ __forceinline__ uint32_t straight_pair(float first, float second) {
    return __byte_perm(Halves::pack(first, second), 0, 0x3210U ^ quad() / 4 * 0x2222U);
  }

  template <int Width>
  __device__ __forceinline__ void store_swish(const Sums<Width>& sums) const {
    const FastActivation& activation = arguments_.activation;
    const auto swish = [&](float4 values) {
      return float2{activation.gated_swish(values.x, values.z), activation.gated_swish(values.y, values.w)};
    };
    if constexpr (Decoder::fp8_inputs) {
      const IntermediateRounder<Decoder> rounder = make_rounder();
      const float4 biases = own_biases();
      float2 pairs[Width / 4];
#pragma unroll
      for (int n = 0; n < Width / 4; ++n) pairs[n] = swish(biased(sums_of<Width>(sums, n), 1.0F, biases));
#pragma unroll
      for (int n = 0; n < Width / 4; ++n) rounder.note(0, slot_of(n), pairs[n]);
      rounder.agree();
      const int count = job_.count;
      const int stride = static_cast<int>(product_.out.row_bytes);
      uint8_t* out = out_row(first_slot());
#pragma unroll
      for (int n = 0; n < Width / 4; ++n)
        rounder.store(0, slot_of(n), slot_of(n) < count, out + slot_offset(n) * stride, pairs[n]);
    } else {
      store_slots<Width>(
          sums, channel_pair(),
          [&](float4 values) {
            const float2 pair = swish(values);
            return straight_pair(pair.x, pair.y);
          },
          [](uint8_t* to, uint32_t word) { *reinterpret_cast<uint32_t*>(to) = word; });
    }
  }

  const Arguments& arguments_;
  SharedStorage<Decoder>& shared_;

  const Job& job_;
  const Gemm& product_;
  int row_tile_;
  int warp_;

  uint32_t bias_bits_[4] = {};
  float2 global_scales_{1.0F, 1.0F};
};

}  // namespace turnout::gpu::sm90::prefill
