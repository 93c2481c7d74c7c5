// Cache writes store the reference's bytes, and no others.
#include <cstring>

#include "ops/cache/internal.h"
#include "paged.h"

namespace turnout::test {
namespace {

/// Of six tokens, in a cache of 3 pages of 4: two are stored.
Buffer some_slots(DType dtype) {
  return Buffer::of(dtype, {6}, {11, -1, 12, 2, dtype == DType::int64 ? 0x1p32 : INT32_MAX, -5});
}

/// Its first row holds values that saturate, underflow or are NaN.
Buffer awkward(DType dtype, const std::vector<int64_t>& shape, int seed) {
  Buffer values = noise(dtype, shape, 3, seed);
  for (int i = 0; const double value : {60000.0, 1e-6, -0.0, double{NAN}}) {
    if (i < values.size()) values.set(i++, value);
  }
  return values;
}

TEST(CpuCacheWrites, KeysAndValuesInterleavedInOneBuffer) {
  for (const DType dtype : token_dtypes) {
    for (const DType format : {dtype, DType::e4m3}) {
      const Buffer k = awkward(dtype, {6, 2, 48}, 1);
      const Buffer v = awkward(dtype, {6, 2, 32}, 2);
      const Buffer slots = some_slots(dtype == DType::bf16 ? DType::int64 : DType::int32);
      std::optional<Buffer> k_scale;
      if (format == DType::e4m3) k_scale = Buffer::of(DType::fp32, {2}, {0.011, 3});
      const std::array pools{Buffer(format, {3, 4, 2, 80}), Buffer(format, {3, 4, 2, 80})};
      for (const Buffer& pool : pools) {
        TensorView keys = pool.view();
        TensorView values = pool.view();
        keys.shape[3] = 48;
        values.shape[3] = 32;
        values.data = pool.address(48);
        if (&pool == pools.data()) {
          write_kv_cache(k.view(), v.view(), keys, values, slots.view(), view_of(k_scale));
        } else {
          reference_write_kv_cache(k.view(), v.view(), keys, values, slots.view(), view_of(k_scale));
        }
      }
      EXPECT_TRUE(same_bytes(pools[0], pools[1]));
      const double stored = pools[0].get((2 * 2 + 1) * 80 + 5) * (k_scale ? 3 : 1);
      EXPECT_NEAR(stored, k.get((3 * 2 + 1) * 48 + 5), k_scale ? 0.13 : 0);
      EXPECT_TRUE(std::isnan(pools[0].get(0)));
    }
  }
}

TEST(CpuCacheWrites, TheWidestKeysAndValuesInFp8) {
  const Buffer k = awkward(DType::bf16, {6, 1, 576}, 1);
  const Buffer v = awkward(DType::bf16, {6, 1, 512}, 2);
  const Buffer slots = some_slots(DType::int32);
  const std::array keys{Buffer(DType::e4m3, {3, 4, 1, 576}), Buffer(DType::e4m3, {3, 4, 1, 576})};
  const std::array values{Buffer(DType::e4m3, {3, 4, 1, 512}), Buffer(DType::e4m3, {3, 4, 1, 512})};
  write_kv_cache(k.view(), v.view(), keys[0].view(), values[0].view(), slots.view());
  reference_write_kv_cache(k.view(), v.view(), keys[1].view(), values[1].view(), slots.view());
  EXPECT_TRUE(same_bytes(keys[0], keys[1]));
  EXPECT_TRUE(same_bytes(values[0], values[1]));
  EXPECT_NEAR(keys[0].get(2 * 576 + 575), k.get(3 * 576 + 575), 0.13);
}

TEST(CpuCacheWrites, MlaRows) {
  const Buffer slots = some_slots(DType::int64);
  const Buffer scale = Buffer::of(DType::fp32, {}, {0.02});
  for (const DType dtype : token_dtypes) {
    for (const DType format : {dtype, DType::e4m3, DType::uint8}) {
      for (const int rope_dim : {0, 64}) {
        const Buffer latent = awkward(dtype, {6, 512}, 1);
        for (int i = 0; i < 128; ++i) latent.set(3 * 512 + 128 + i, 0);
        const Buffer rope = awkward(dtype, {6, rope_dim}, 2);
        const std::vector<int64_t> shape{3, 4, format == DType::uint8 ? 528 + 2 * rope_dim : 512 + rope_dim};
        const Buffer cache(format, shape);
        const Buffer expected(format, shape);
        const auto given = format == DType::e4m3 ? std::optional(scale.view()) : std::nullopt;
        write_mla_cache(latent.view(), rope.view(), cache.view(), slots.view(), given);
        reference_write_mla_cache(latent.view(), rope.view(), expected.view(), slots.view(), given);
        EXPECT_TRUE(same_bytes(cache, expected));
        EXPECT_FALSE(same_bytes(cache, Buffer(format, shape)));
      }
    }
  }
}

TEST(CpuCacheWrites, RowsOf584Bytes) {
  const Buffer slots = some_slots(DType::int64);
  for (const DType dtype : token_dtypes) {
    const Buffer rows = awkward(dtype, {6, 512}, 1);
    for (int i = 0; i < 64; ++i) rows.set(3 * 512 + 64 + i, 0);
    rows.set(3 * 512 + 128, INFINITY);
    const Buffer rope(dtype, {6, 0});
    const std::array caches{Buffer(DType::uint8, {3, 4, 584}), Buffer(DType::uint8, {3, 4, 584})};
    write_mla_cache(rows.view(), rope.view(), caches[0].view(), slots.view());
    reference_write_mla_cache(rows.view(), rope.view(), caches[1].view(), slots.view());
    EXPECT_TRUE(same_bytes(caches[0], caches[1]));
    const uint8_t* scales = caches[0].address(4 * 576 + 2 * 8);
    EXPECT_EQ(std::vector(scales, scales + 8), (std::vector<uint8_t>{120, 105, 255, 120, 120, 120, 120, 0}));
  }
}

TEST(CpuCacheWrites, IndexKeysAndTheirScales) {
  const Buffer keys = awkward(DType::bf16, {3, 48}, 1);
  for (int i = 48; i < 3 * 48; ++i) keys.set(i, i == 50 ? -7 : 0);
  const Buffer slots = Buffer::of(DType::int32, {3}, {0, 5, 2});
  for (const bool round_scales : {false, true}) {
    const std::array caches{Buffer(DType::e4m3, {2, 4, 48}), Buffer(DType::e4m3, {2, 4, 48})};
    const std::array scales{Buffer(DType::fp32, {2, 4}), Buffer(DType::fp32, {2, 4})};
    write_index_cache(keys.view(), {caches[0].view(), scales[0].view()}, slots.view(), round_scales);
    reference_write_index_cache(keys.view(), {caches[1].view(), scales[1].view()}, slots.view(),
                                round_scales);
    EXPECT_TRUE(same_bytes(caches[0], caches[1]) && same_bytes(scales[0], scales[1]));
    EXPECT_EQ(scales[0].get(5), 0x1p-6);
    EXPECT_EQ(scales[0].get(2), round_scales ? 0x1p-22F : 1e-4F / 448);
    EXPECT_EQ(caches[0].get(5 * 48 + 2), -448);
  }
}

using CpuConversion = OnEachCpuKernel;
TURNOUT_ON_EACH_CPU_KERNEL(CpuConversion);

TEST_P(CpuConversion, GivesTheScalarCodeAtAndAroundEveryTie) {
  const cpu::TileOps& ops = instructions_of(options.kernel).tile_ops;
  // Every sign, exponent and first three bits of mantissa, with low bits at the ties of each format.
  constexpr std::array<uint32_t, 16> lows{0,       1,       0xFFF,   0x1000,  0x1001,  0x3000,
                                          0x7FFF,  0x8000,  0x8001,  0x18000, 0x7FFFF, 0x80000,
                                          0x80001, 0xFEFFF, 0xFF000, 0xFFFFF};
  for (uint32_t high = 0; high < 1U << 12; ++high) {
    std::array<float, 16> values{};
    for (size_t i = 0; i < lows.size(); ++i) values[i] = float_from_bits(high << 20 | lows[i]);
    std::array<uint8_t, 32> bytes{};
    for (const DType dtype : {DType::bf16, DType::fp16, DType::e4m3}) {
      ops.from_float(values.data(), {dtype, 16}, bytes.data());
      for (size_t i = 0; i < lows.size(); ++i) {
        const bool fp8 = dtype == DType::e4m3;
        ASSERT_EQ(fp8 ? bytes[i] : bytes[2 * i] | bytes[2 * i + 1] << 8,
                  fp8 ? e4m3_code(values[i]) : half_code(values[i], dtype))
            << values[i] << " in dtype " << int(dtype);
      }
    }
  }
}

}  // namespace
}  // namespace turnout::test
