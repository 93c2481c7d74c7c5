// A prefill consumer's epilogue: bias, activation, and stores from registers or through an output stage.
//
// Each width has its own copy of the two usual epilogues, down's and gated SiLU's: if several widths flow
// into shared code, ptxas serialises the wgmmas. The rest go through local memory to one rolled loop.
#pragma once

#include "gpu/moe/sm90/prefill/consumer.cuh"
#include "gpu/moe/sm90/prefill/quantize.cuh"

namespace turnout::gpu::sm90::prefill {

template <class Decoder>
class Epilogue {
  using Halves = Pair<Decoder::dtype>;

 public:
  /// A thread's four accumulators for each of its slots, in local memory.
  using LocalCopy = prefill::LocalCopy<Decoder>;

  __device__ Epilogue(const Params& params, SharedStorage<Decoder>& shared, const WorkTile& work,
                      int row_tile, int warp)
      : params_(params),
        shared_(shared),
        work_(work),
        gemm_(params.gemms[uniform(work_.gemm)]),
        row_tile_(row_tile),
        warp_(warp) {
    if constexpr (Decoder::has_global_scale) global_scales_ = {work.global_scales[0], work.global_scales[1]};
  }

  /// Comes before the mainloop, which can spare one register: each lane of a quad loads one of its rows'.
  __device__ __forceinline__ void fetch_biases() {
    const int gemm_index = uniform(work_.gemm);
    gemm_.biases.load(bias_bits_, work_.expert, [&](int) TURNOUT_INLINE {
      return gemm_.weight_row(row_tile_, tile_row<Decoder>(gemm_index, warp_, quad(), lane_index() % 4));
    });
  }

  /// What the accumulators of each of this thread's rows count in.
  __device__ void set_units(float4 units) { units_ = units; }

  /// Stores the results, or returns false and leaves the accumulators in `local` for `store_generic`.
  template <int Width>
  __device__ __forceinline__ bool try_store(MainloopBase<Decoder>& mainloop, Accumulators<Width>& acc,
                                            LocalCopy& local) const {
    if (work_.gemm == down_gemm) {
      if constexpr (!Config<Decoder>::has_output_stages) {
        store_down<Width>(acc);
      } else if constexpr (Width > output_stage_slots) {
        store_unscaled_down<Width, output_stage_slots>(acc, mainloop.acquire_output());
      } else {
        store_unscaled_down<Width, 0>(acc, 0);
      }
      return true;
    }
    if constexpr (Decoder::bits == 16) {
      if (params_.plain_silu) {
        store_plain_silu<Width>(acc);
        return true;
      }
    }
    if (gemm_.gated && params_.activation.is_swish() && params_.input_gates.data == nullptr) {
      store_swish<Width>(acc);
      return true;
    }
#pragma unroll
    for (int n = 0; n < Width / 4; ++n) local[n] = slot_acc<Width>(acc, n);
    return false;
  }

  /// Any activation, gated or not, and `gate_input`.
  __device__ __forceinline__ void store_generic(LocalCopy& local) const {
    if constexpr (Decoder::fp8_inputs) {
      store_quantized(local);
    } else {
      const float4 biases = own_biases();
#pragma unroll 1
      for (int n = 0; slot_of(n) < work_.count; ++n) {
        const float4 values = activated(local[n], n, biases);
        auto* out = reinterpret_cast<uint32_t*>(out_row(slot_of(n)));
        for_each_half(values, [&](int half, float2 pair) {
          const int column = channel_pair() + half * half_rows;
          if (column < gemm_.rows) out[column / 2] = pack_unswizzled(pair.x, pair.y);
        });
      }
    }
  }

 private:
  /// The intermediate of this thread's n-th slot: two channels of each half, or two in all if gated.
  [[nodiscard]] __device__ __forceinline__ float4 activated(float4 acc, int n, float4 biases) const {
    const FastActivation& activation = params_.activation;
    float gate = 1.0F;
    if (params_.input_gates.data != nullptr)
      gate = input_gate(params_, work_.first + min(slot_of(n), work_.count - 1));
    const float4 values = biased(acc, gate, biases);
    if (gemm_.gated && activation.is_swish())
      return {activation.gated_swish(values.x, values.z), activation.gated_swish(values.y, values.w), 0, 0};
    const float first = activation.ungated(values.x);
    const float second = activation.ungated(values.y);
    if (gemm_.gated)
      return {first * activation.up_factor(values.z), second * activation.up_factor(values.w), 0, 0};
    return {first, second, activation.ungated(values.z), activation.ungated(values.w)};
  }

  template <class Body>
  __device__ __forceinline__ void for_each_half(float4 values, Body body) const {
    body(0, float2{values.x, values.y});
    if (!gemm_.gated) body(1, float2{values.z, values.w});
  }

  [[nodiscard]] __device__ __forceinline__ TileQuantizer<Decoder> make_quantizer() const {
    return {params_.gemms[gate_up_gemm], shared_, work_, row_tile_, warp_, reread_thread_index() & 31};
  }

  __device__ __forceinline__ void store_quantized(LocalCopy& local) const {
    const TileQuantizer<Decoder> quantizer = make_quantizer();
    const float4 biases = own_biases();
#pragma unroll 1
    for (int n = 0; n < ceil_div(work_.count, 8) * 2; ++n) {
      local[n] = activated(local[n], n, biases);
      for_each_half(local[n], [&](int half, float2 pair) { quantizer.record_amax(half, slot_of(n), pair); });
    }
    quantizer.compute_scales();
#pragma unroll 1
    for (int n = 0; slot_of(n) < work_.count; ++n) {
      for_each_half(local[n], [&](int half, float2 pair) {
        if (quantizer.has_room(half))
          *reinterpret_cast<uint16_t*>(out_row(slot_of(n)) + quantizer.column(half)) =
              quantizer.template codes<true>(half, slot_of(n), pair);
      });
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint8_t* out_row(int slot) const {
    return gemm_.out.data + (work_.first + slot) * gemm_.out.row_bytes;
  }

  /// A mainloop that scales its accumulators has no registers for what follows from it.
  static __device__ int quad() {
    return (Decoder::scaling == Scaling::promoted ? reread_thread_index() & 31 : lane_index()) / 4;
  }

  /// The place in the slot tile of a thread's n-th slot.
  static __device__ int slot_of(int n) { return first_slot() + slot_offset(n); }
  static __device__ int first_slot() { return lane_index() % 4 * 2; }
  static constexpr __device__ int slot_offset(int n) { return n / 2 * 8 + n % 2; }

  template <int Width>
  static __device__ __forceinline__ float4 slot_acc(const Accumulators<Width>& acc, int n) {
    const int at = n / 2 * 4 + n % 2;
    return {acc[0][at], acc[0][at + 2], acc[1][at], acc[1][at + 2]};
  }

  [[nodiscard]] __device__ __forceinline__ float4 own_biases() const {
    const uint32_t own = bits_of(gemm_.biases.value(bias_bits_[0]));
    const auto bias = [&](int index) { return float_from_bits(matrix::from_quarter(own, index)); };
    return {bias(0), bias(1), bias(2), bias(3)};
  }

  [[nodiscard]] __device__ __forceinline__ float4 biased(float4 acc, float gate, float4 biases) const {
    const float first = gate * Decoder::output_factor * global_scales_.x;
    const float second = gate * Decoder::output_factor * global_scales_.y;
    return {fmaf(acc.x, first * units_.x, biases.x), fmaf(acc.y, first * units_.y, biases.y),
            fmaf(acc.z, second * units_.z, biases.z), fmaf(acc.w, second * units_.w, biases.w)};
  }

  /// Calls `store(address, convert(values))` for `column` of each of this thread's slots.
  template <int Width, bool Biased = true, class Convert, class Store>
  __device__ __forceinline__ void store_slots(const Accumulators<Width>& acc, int column, Convert convert,
                                              Store store) const {
    const float4 biases = Biased ? own_biases() : float4{};
    if (column >= gemm_.rows) return;
    const int stride = static_cast<int>(gemm_.out.row_bytes);
    const int slots = work_.count - first_slot();
    uint8_t* out = out_row(first_slot()) + 2 * column;
#pragma unroll
    for (int n = 0; n < Width / 4; ++n) {
      const float4 values = slot_acc<Width>(acc, n);
      const auto packed = convert(Biased ? biased(values, 1.0F, biases) : values);
      if (has_slot<Width>(n, slots)) store(out + slot_offset(n) * stride, packed);
    }
  }

  /// The width is the narrowest that holds the slots, so only its last step can be short.
  template <int Width>
  static __device__ __forceinline__ bool has_slot(int n, int slots) {
    return slot_offset(n) < Width - width_step || slot_offset(n) < slots;
  }

  static __device__ __forceinline__ uint2 pack_down(float4 values, uint32_t swizzle) {
    const uint32_t low = Halves::pack(values.x, values.y);
    const uint32_t high = Halves::pack(values.z, values.w);
    return {__byte_perm(low, high, 0x3210U ^ swizzle), __byte_perm(low, high, 0x7654U ^ swizzle)};
  }

  template <int Width>
  __device__ __forceinline__ void store_down(const Accumulators<Width>& acc) const {
    const int column =
        gemm_.first_row(row_tile_) + down_row(warp_, quad(), 0, Config<Decoder>::order) / 4 * 4;
    const uint64_t policy = params_.evict_outputs_last ? evict_last_policy() : evict_normal_policy();
    const uint32_t swizzle = down_swizzle(quad(), Config<Decoder>::order) * 0x2222U;
    store_slots<Width>(
        acc, column, [&](float4 values) { return pack_down(values, swizzle); },
        [policy](uint8_t* to, uint2 words) { store_with_policy(policy, to, words); });
  }

  /// For accumulators that lack only their biases. The first `Staged` slots go to the output stage at
  /// `stage`. The others' stores take longer, and so are spread among those.
  template <int Width, int Staged>
  __device__ __forceinline__ void store_unscaled_down(Accumulators<Width>& acc, uint32_t stage) const {
    static_assert(Decoder::output_factor == 1 && !Decoder::has_global_scale);
    if (gemm_.biases.exist()) add_biases<Width>(acc);
    const int row = down_row(warp_, quad(), 0, Config<Decoder>::order) / 4 * 4;
    const int column = gemm_.first_row(row_tile_) + row;
    if (column >= gemm_.rows) return;
    const uint32_t swizzle = down_swizzle(quad(), Config<Decoder>::order) * 0x2222U;
    const auto words_of = [&](int n) TURNOUT_INLINE { return pack_down(slot_acc<Width>(acc, n), swizzle); };
    const uint64_t policy = params_.evict_outputs_last ? evict_last_policy() : evict_normal_policy();
    const int stride = static_cast<int>(gemm_.out.row_bytes);
    const int slots = work_.count - first_slot();
    uint8_t* out = out_row(first_slot()) + 2 * column;
    const uint32_t in_stage = stage + output_offset(first_slot(), row);
    constexpr int staged = Staged / 4;
    constexpr int direct = Width / 4 - staged;
#pragma unroll
    for (int i = 0; i < direct; ++i) {
      const uint2 words = words_of(staged + i);
      if (has_slot<Width>(staged + i, slots))
        store_with_policy(policy, out + slot_offset(staged + i) * stride, words);
#pragma unroll
      for (int n = 0; n < staged; ++n) {
        if (n * direct / max(staged, 1) == i)
          store_shared((in_stage ^ output_offset(n % 2, 0)) + output_offset(n / 2 * 8, 0), words_of(n));
      }
    }
  }

  template <int Width>
  __device__ __forceinline__ void add_biases(Accumulators<Width>& acc) const {
    const float4 biases = own_biases();
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      acc[0][i] += i % 4 < 2 ? biases.x : biases.y;
      acc[1][i] += i % 4 < 2 ? biases.z : biases.w;
    }
  }

  /// Where this thread's two channels of the first half go.
  [[nodiscard]] __device__ __forceinline__ int channel_pair() const {
    constexpr InputOrder order = Config<Decoder>::order;
    return gemm_.first_row(row_tile_) +
           stored_column(gate_up_channel(warp_, quad(), 0, order), order) / 2 * 2;
  }

  static __device__ __forceinline__ uint32_t pack_unswizzled(float first, float second) {
    return __byte_perm(Halves::pack(first, second), 0, 0x3210U ^ quad() / 4 * 0x2222U);
  }

  /// Half the instructions of `store_swish`.
  template <int Width>
  __device__ __forceinline__ void store_plain_silu(const Accumulators<Width>& acc) const {
    store_slots<Width, false>(
        acc, channel_pair(),
        [&](float4 values) {
          return pack_unswizzled(FastActivation::silu(values.x) * values.z,
                                 FastActivation::silu(values.y) * values.w);
        },
        [](uint8_t* to, uint32_t word) { *reinterpret_cast<uint32_t*>(to) = word; });
  }

  template <int Width>
  __device__ __forceinline__ void store_swish(const Accumulators<Width>& acc) const {
    const FastActivation& activation = params_.activation;
    const auto swish = [&](float4 values) {
      return float2{activation.gated_swish(values.x, values.z), activation.gated_swish(values.y, values.w)};
    };
    if constexpr (Decoder::fp8_inputs) {
      const TileQuantizer<Decoder> quantizer = make_quantizer();
      const float4 biases = own_biases();
      float2 pairs[Width / 4];
#pragma unroll
      for (int n = 0; n < Width / 4; ++n) pairs[n] = swish(biased(slot_acc<Width>(acc, n), 1.0F, biases));
#pragma unroll
      for (int n = 0; n < Width / 4; n += 4) quantizer.record_four_amax(slot_offset(n), pairs + n);
      quantizer.compute_scales();
      if (!quantizer.has_room(0)) return;
      const int slots = work_.count - first_slot();
      const int stride = static_cast<int>(gemm_.out.row_bytes);
      uint8_t* out = out_row(first_slot()) + quantizer.column(0);
#pragma unroll
      for (int n = 0; n < Width / 4; ++n) {
        const uint16_t codes = quantizer.template codes<false>(0, slot_of(n), pairs[n]);
        if (has_slot<Width>(n, slots)) *reinterpret_cast<uint16_t*>(out + slot_offset(n) * stride) = codes;
      }
    } else {
      store_slots<Width>(
          acc, channel_pair(),
          [&](float4 values) {
            const float2 pair = swish(values);
            return pack_unswizzled(pair.x, pair.y);
          },
          [](uint8_t* to, uint32_t word) { *reinterpret_cast<uint32_t*>(to) = word; });
    }
  }

  const Params& params_;
  SharedStorage<Decoder>& shared_;
  const WorkTile& work_;
  const Gemm& gemm_;
  int row_tile_;
  int warp_;
  uint32_t bias_bits_[1] = {};
  float2 global_scales_{1.0F, 1.0F};
  float4 units_;
};

}  // namespace turnout::gpu::sm90::prefill
