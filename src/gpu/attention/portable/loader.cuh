// Moves keys or values from a cache of any format, through registers, to 16-bit rows in shared memory.
#pragma once

#include "gpu/attention/portable/plan.h"
#include "gpu/dequant/e4m3_pairs.cuh"
#include "gpu/runtime/device.cuh"

namespace turnout::gpu::portable {

/// A thread's part of `Keys` rows, in vectors of eight values. What is skipped or past `dim` becomes zeros.
template <DType Type, int Threads, int Keys, int Columns, bool IsMla>
class RowLoader {
 public:
  using SmemRows = uint16_t[Keys][Columns + FlashShape::row_padding];
  /// Of the group scales. The stored values take only their powers of two, and so stay exact.
  using Significands = float[IsMla ? GroupedRow::latent / GroupedRow::group : 1][IsMla ? Keys : 1];

  /// Only an `E8m0Row` needs `page_size`.
  __device__ __forceinline__ void load(const PagedRows& cache, CacheFormat format, int head, int dim,
                                       const KeyLocation (&locations)[Keys], int page_size = 0) {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const KeyLocation location = locations[key(pass)];
      const uint8_t* row = cache.row(location.page, location.offset, head);
      const auto load_row = [&](auto read) TURNOUT_INLINE {
#pragma unroll
        for (int i = 0; i < row_vectors; ++i) {
          vectors_[pass][i] = uint4{};
          if (location.page >= 0 && column(i) < dim) read(column(i), vectors_[pass][i]);
        }
      };
      if (format == CacheFormat::plain) {
        load_row([&](int at, uint4& vector) { vector = *reinterpret_cast<const uint4*>(row + 2 * at); });
      } else if (!IsMla || is_all_fp8(format)) {
        load_row([&](int at, uint4& vector) { read_codes(row + at, vector); });
      } else if (format == CacheFormat::e4m3_groups) {
        load_row([&](int at, uint4& vector) { read_grouped(row, at, vector); });
      } else {
        const uint8_t* scales = E8m0Row::scales_of(row, location.offset, page_size);
        load_row([&](int at, uint4& vector) { read_e8m0(row, scales, at, vector); });
      }
    }
  }

  __device__ __forceinline__ void store(CacheFormat format, SmemRows& rows) const {
    const auto store_all = [&](auto decode) TURNOUT_INLINE {
#pragma unroll
      for (int pass = 0; pass < passes; ++pass) {
#pragma unroll
        for (int i = 0; i < row_vectors; ++i) {
          if (Columns % (8 * row_threads) == 0 || column(i) < Columns)
            *reinterpret_cast<uint4*>(&rows[key(pass)][column(i)]) = decode(column(i), vectors_[pass][i]);
        }
      }
    };
    if (format == CacheFormat::plain) {
      store_all([](int, uint4 vector) { return vector; });
    } else if (format == CacheFormat::e4m3fnuz) {
      store_all([](int, uint4 vector) { return e4m3_pairs<Type, DType::e4m3fnuz>(vector.x, vector.y); });
    } else if (!IsMla || format == CacheFormat::e4m3) {
      store_all([](int, uint4 vector) { return e4m3_pairs<Type>(vector.x, vector.y); });
    } else if (format == CacheFormat::e4m3_groups) {
      store_all([](int at, uint4 vector) {
        return at < GroupedRow::latent ? scaled(vector, float_from_bits(vector.z & ~mantissa_bits))
                                       : from_bf16(vector);
      });
    } else {
      store_all([](int at, uint4 vector) {
        return at < E8m0Row::codes ? scaled(vector, e8m0_value(vector.z)) : from_bf16(vector);
      });
    }
  }

  __device__ __forceinline__ void store_significands(CacheFormat format, Significands& significands) const {
    if (format != CacheFormat::e4m3_groups) return;
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
#pragma unroll
      for (int i = 0; i < row_vectors; ++i) {
        if (column(i) < GroupedRow::latent && column(i) % GroupedRow::group == 0) {
          significands[column(i) / GroupedRow::group][key(pass)] =
              float_from_bits((vectors_[pass][i].z & mantissa_bits) | bits_of(1.0F));
        }
      }
    }
  }

 private:
  static constexpr uint32_t mantissa_bits = 0x007FFFFFU;
  static constexpr int row_threads = Threads / Keys > 8 ? Threads / Keys : 8;
  static constexpr int passes = Keys * row_threads / Threads;
  static constexpr int row_vectors = ceil_div(Columns, 8 * row_threads);

  static __device__ int key(int pass) {
    return thread_index() / row_threads + pass * (Threads / row_threads);
  }
  static __device__ int column(int i) { return 8 * (thread_index() % row_threads + i * row_threads); }

  static __device__ void read_codes(const uint8_t* codes, uint4& vector) {
    const uint2 words = *reinterpret_cast<const uint2*>(codes);
    vector.x = words.x;
    vector.y = words.y;
  }

  static __device__ void read_grouped(const uint8_t* row, int at, uint4& vector) {
    if (at >= GroupedRow::latent) {
      vector = *reinterpret_cast<const uint4*>(row + GroupedRow::rope_offset + 2 * (at - GroupedRow::latent));
      return;
    }
    read_codes(row + at, vector);
    vector.z = reinterpret_cast<const uint32_t*>(row + GroupedRow::scales_offset)[at / GroupedRow::group];
  }

  static __device__ void read_e8m0(const uint8_t* row, const uint8_t* scales, int at, uint4& vector) {
    if (at >= E8m0Row::codes) {
      vector = *reinterpret_cast<const uint4*>(row + 2 * at - E8m0Row::codes);
      return;
    }
    read_codes(row + at, vector);
    vector.z = scales[at / E8m0Row::group];
  }

  static __device__ uint32_t pack(float2 values, float scale) {
    return Pair<Type>::pack(values.x * scale, values.y * scale);
  }

  static __device__ uint4 from_bf16(uint4 vector) {
    if constexpr (Type == DType::bf16) return vector;
    const auto recast = [](uint32_t pair) { return pack(Pair<DType::bf16>::unpack(pair), 1.0F); };
    return {recast(vector.x), recast(vector.y), recast(vector.z), recast(vector.w)};
  }

  static __device__ uint4 scaled(uint4 vector, float scale) {
    return {pack(e4m3_values(vector.x, 0), scale), pack(e4m3_values(vector.x, 1), scale),
            pack(e4m3_values(vector.y, 0), scale), pack(e4m3_values(vector.y, 1), scale)};
  }

  uint4 vectors_[passes][row_vectors];
};

}  // namespace turnout::gpu::portable
