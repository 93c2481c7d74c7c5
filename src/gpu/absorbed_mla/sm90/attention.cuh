// The attention kernel. A token's blocks take its tiles of keys in turn, and each leaves a partial result.
#pragma once

#include "gpu/absorbed_mla/sm90/params.cuh"
#include "gpu/dequant/pairs.cuh"
#include "gpu/pipeline/prefetch.cuh"
#include "gpu/ptx/cp_async.cuh"
#include "gpu/ptx/mma.cuh"
#include "gpu/runtime/shared_memory.cuh"

namespace turnout::gpu::sm90::absorbed_mla {

inline constexpr int stages = 2;
/// The threads that copy one row.
inline constexpr int row_threads = threads / tile_keys;

/// Rows are padded, so that eight of them lie in different banks.
struct SharedStorage {
  uint4 queries[max_heads][row_vectors + 1];
  uint4 keys[stages][tile_keys][row_vectors + 1];
  /// Over each half of the columns.
  float2 scores[2][max_heads][tile_keys / 2 + 4];
  bool seen[stages][tile_keys];
};

/// Starts the copies of this thread's part of a row, or fills it with zeros.
__device__ __forceinline__ void copy_row(uint4* to, const void* from, bool exists, uint64_t policy) {
#pragma unroll
  for (int first = 0; first < row_vectors; first += row_threads) {
    const int vector = first + thread_index() % row_threads;
    cp_async_zfill(exists, shared_address(to + vector), static_cast<const uint4*>(from) + vector, policy);
  }
}

/// A thread's key in each of the block's tiles.
class KeyLoader {
 public:
  __device__ KeyLoader(const Params& params, SharedStorage& shared, int token, int split)
      : params_(params), shared_(shared), keys_(TokenKeys::of(params, token)), split_(split) {}

  [[nodiscard]] __device__ bool has_tile(int tile) const { return first_key(tile) < keys_.count; }

  /// The block table's entry, or -1.
  [[nodiscard]] __device__ int page_of(int tile) const {
    const int position = first_key(tile) + row();
    return position < keys_.count ? FreshLoad{}(keys_.pages + params_.page_size.divide(position)) : -1;
  }

  /// Wraps around if there is no such key.
  [[nodiscard]] __device__ uint32_t slot_of(int tile, int page) const {
    return static_cast<uint32_t>(page) * params_.write.page_size + offset_of(tile);
  }

  __device__ __forceinline__ void load(int tile, int page) const {
    const bool exists = page >= 0 && page < params_.write.pages;
    copy_row(shared_.keys[tile % stages][row()],
             params_.write.parts[0].to.row(exists ? page : 0, offset_of(tile)), exists, evict_first_policy());
    if (thread_index() % row_threads == 0) shared_.seen[tile % stages][row()] = exists;
  }

 private:
  static __device__ int row() { return thread_index() / row_threads; }
  [[nodiscard]] __device__ int first_key(int tile) const {
    return (tile * params_.splits + split_) * tile_keys;
  }
  [[nodiscard]] __device__ int offset_of(int tile) const {
    const int position = first_key(tile) + row();
    return position - params_.page_size.divide(position) * params_.write.page_size;
  }

  const Params& params_;
  SharedStorage& shared_;
  TokenKeys keys_;
  int split_;
};

/// The heads are the rows of each mma. Every warp does the softmax for itself, and has 64 columns of the
/// result.
template <DType Type>
class Mainloop {
  static constexpr int warp_vectors = latent_vectors / warps;

 public:
  __device__ explicit Mainloop(SharedStorage& shared) : shared_(shared) {}

  /// A warp takes eight keys, over half of their columns.
  __device__ __forceinline__ void score(int stage, float scale) const {
    const int half = warp() / 4;
    const int first_key = warp() % 4 * 8;
    const int first_vector = half * row_vectors / 2;
    const uint32_t keys =
        shared_address(&shared_.keys[stage][first_key + lane_index() % 8][first_vector + lane_index() / 8]);
    const uint32_t queries =
        shared_address(&shared_.queries[lane_index() % 16][first_vector + lane_index() / 16]);
    float products[2][4] = {};
#pragma unroll
    for (int vector = 0; vector < row_vectors / 2; vector += 4) {
      uint32_t key[4];
      ldmatrix(key, keys + 16 * vector);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        uint32_t query[4];
        ldmatrix(query, queries + 16 * (vector + 2 * i));
        mma<Type>(products[i], query, key[2 * i], key[2 * i + 1]);
      }
    }
    const int pair = first_key / 2 + lane_index() % 4;
    const auto scaled = [&](int i) TURNOUT_INLINE {
      return shared_.seen[stage][2 * pair + i % 2] ? (products[0][i] + products[1][i]) * scale : -INFINITY;
    };
    shared_.scores[half][head_of(0)][pair] = {scaled(0), scaled(1)};
    shared_.scores[half][head_of(1)][pair] = {scaled(2), scaled(3)};
  }

  __device__ __forceinline__ void accumulate(int stage) {
    uint32_t probs[tile_keys / 16][4];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float2 scores[tile_keys / 8];
      float largest = max_[row];
#pragma unroll
      for (int i = 0; i < tile_keys / 8; ++i) {
        const float2 first = shared_.scores[0][head_of(row)][4 * i + lane_index() % 4];
        const float2 second = shared_.scores[1][head_of(row)][4 * i + lane_index() % 4];
        scores[i] = {first.x + second.x, first.y + second.y};
        largest = fmaxf(largest, fmaxf(scores[i].x, scores[i].y));
      }
      largest = max_over_lanes<1, 4>(largest);
      const float rescale = fast_exp2(max_[row] - largest);
      max_[row] = largest;
      sum_[row] *= rescale;
#pragma unroll
      for (int i = 0; i < 2 * warp_vectors; ++i) acc_[i / 2][2 * row + i % 2] *= rescale;
#pragma unroll
      for (int i = 0; i < tile_keys / 8; ++i) {
        const float first = fast_exp2(scores[i].x - largest + max_offset<Type>);
        const float second = fast_exp2(scores[i].y - largest + max_offset<Type>);
        sum_[row] += first + second;
        probs[i / 2][i % 2 * 2 + row] = Pair<Type>::pack(first, second);
      }
    }
#pragma unroll
    for (int step = 0; step < tile_keys / 16; ++step) {
      const uint32_t values = shared_address(
          &shared_.keys[stage][16 * step + lane_index() % 16][warp() * warp_vectors + lane_index() / 16]);
#pragma unroll
      for (int vector = 0; vector < warp_vectors; vector += 2) {
        uint32_t words[4];
        ldmatrix_trans(words, values + 16 * vector);
        mma<Type>(acc_[vector], probs[step], words[0], words[1]);
        mma<Type>(acc_[vector + 1], probs[step], words[2], words[3]);
      }
    }
  }

  __device__ __forceinline__ void store(const Params& params, int token, int split) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = sum_over_lanes<1, 4>(sum_[row]);
      if (head_of(row) >= params.problem.heads) continue;
      const int index = params.partial_index(token, head_of(row), split);
      const float factor = sum == 0 ? 0 : fast_reciprocal(sum);
      auto* to =
          reinterpret_cast<uint32_t*>(params.partials + index * latent_vectors + warp() * warp_vectors);
#pragma unroll
      for (int vector = 0; vector < warp_vectors; ++vector) {
        to[4 * vector + lane_index() % 4] =
            Pair<Type>::pack(acc_[vector][2 * row] * factor, acc_[vector][2 * row + 1] * factor);
      }
      if (warp() == 0 && lane_index() % 4 == 0)
        params.lses[index] = max_[row] - max_offset<Type> + __log2f(sum);
    }
  }

 private:
  static __device__ int warp() { return thread_index() / warp_size; }
  static __device__ int head_of(int row) { return 8 * row + lane_index() / 4; }

  SharedStorage& shared_;
  float acc_[warp_vectors][4] = {};
  float max_[2] = {lowest_score, lowest_score};
  /// Over this lane's keys only.
  float sum_[2] = {};
};

template <DType Type>
__global__ void __launch_bounds__(threads, 2) attention_kernel(const __grid_constant__ Params params) {
  auto& shared = tile_storage<SharedStorage>();
  griddepcontrol_launch_dependents();
  // The tokens alternate, so that the blocks that have keys start first.
  const int split = static_cast<int>(blockIdx.x) / params.problem.tokens;
  const int token = static_cast<int>(blockIdx.x) - split * params.problem.tokens;
  // Its low word is enough to know which rows may yet change.
  const auto new_slot = load_relaxed<uint32_t>(
      address_of(params.write.slots, 0, min(thread_index() % row_threads, params.problem.tokens - 1)));
  static_assert(max_tokens <= row_threads);
  const KeyLoader loader(params, shared, token, split);
  if (!loader.has_tile(0)) {
    // The end of this kernel must imply that of the one before.
    if (blockIdx.x == 0) griddepcontrol_wait();
    return;
  }
  const int pages[stages] = {loader.page_of(0), loader.page_of(1)};
  bool is_new[stages];
#pragma unroll
  for (int tile = 0; tile < stages; ++tile) {
    const uint32_t matches = ballot(loader.slot_of(tile, pages[tile]) == new_slot);
    is_new[tile] = (matches >> lane_index() / row_threads * row_threads) % (1U << row_threads) != 0;
    if (loader.has_tile(tile) && !is_new[tile]) loader.load(tile, pages[tile]);
  }
  int next_page = loader.page_of(stages);
  griddepcontrol_wait();
  if (const int head = thread_index() / row_threads; head < max_heads) {
    copy_row(shared.queries[head], params.query(token, min(head, params.problem.heads - 1)), true,
             evict_normal_policy());
  }
#pragma unroll
  for (int tile = 0; tile < stages; ++tile)
    if (loader.has_tile(tile) && is_new[tile]) loader.load(tile, pages[tile]);
  cp_async_commit();
  cp_async_commit();
  Mainloop<Type> mainloop(shared);
#pragma unroll 1
  for (int tile = 0; loader.has_tile(tile); ++tile) {
    cp_async_wait<stages - 1>();
    __syncthreads();
    mainloop.score(tile % stages, params.scale);
    __syncthreads();
    mainloop.accumulate(tile % stages);
    if (loader.has_tile(tile + stages)) {
      __syncthreads();
      loader.load(tile + stages, next_page);
      next_page = loader.page_of(tile + stages + 1);
    }
    cp_async_commit();
  }
  mainloop.store(params, token, split);
}

}  // namespace turnout::gpu::sm90::absorbed_mla
