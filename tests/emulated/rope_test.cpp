// The HIP code of the norms and the rotation in cache writes, against float64.
#include <span>

#include "../cpp/paged.h"

namespace turnout::test {
namespace {

constexpr float epsilon = 0.125F;

struct Angles {
  Buffer table;
  Buffer positions;
  bool interleaved;

  [[nodiscard]] Rope rope() const { return {table.view(), positions.view(), interleaved}; }
};

Angles angles_of(DType dtype, int dim, bool interleaved) {
  return {Random().fill(Buffer(dtype, {7, dim}), -1, 1), Buffer::of(DType::int64, {3}, {6, 0, 3}),
          interleaved};
}

/// Each row of `rows`, whose first axis is the tokens, normalised and then rotated, where those are given.
Buffer prepared(const Buffer& rows, const std::optional<Buffer>& norm, const Angles* angles, DType dtype) {
  const TensorView& view = rows.view();
  const int64_t dim = view.shape[view.rank - 1];
  Buffer out(dtype, {view.shape.begin(), view.shape.begin() + view.rank});
  std::vector<double> all = rows.values();
  for (int64_t first = 0; first < rows.size(); first += dim) {
    const std::span row(&all[first], dim);
    double squares = 0;
    for (const double value : row) squares += value * value;
    for (int i = 0; norm && i < dim; ++i)
      row[i] *= norm->get(i) / std::sqrt(squares / static_cast<double>(dim) + epsilon);
    const int64_t pairs = angles != nullptr ? angles->table.view().shape[1] / 2 : 0;
    for (int64_t i = 0; i < pairs; ++i) {
      const auto at =
          static_cast<int64_t>(angles->positions.get(first * view.shape[0] / rows.size())) * 2 * pairs;
      const double cosine = angles->table.get(at + i);
      const double sine = angles->table.get(at + pairs + i);
      double& x = row[angles->interleaved ? 2 * i : i];
      double& y = row[angles->interleaved ? 2 * i + 1 : pairs + i];
      std::tie(x, y) = std::pair{x * cosine - y * sine, y * cosine + x * sine};
    }
    for (int i = 0; i < dim; ++i) out.set(first + i, row[i]);
  }
  return out;
}

TEST(EmulatedRope, AttentionOfNormalisedAndRotatedHeads) {
  int turn = 0;
  // A norm over part of a warp, over lanes that the row does not fill, and over more than a warp.
  for (const auto& [dim, rotary] : {std::pair{64, 64}, {80, 48}, {128, 16}, {272, 272}}) {
    for (const bool interleaved : {false, true}) {
      SCOPED_TRACE(testing::Message() << dim << (interleaved ? " interleaved" : ""));
      const DType dtype = token_dtypes[turn++ / 2 % 2];
      const Angles angles = angles_of(turn % 3 == 0 ? dtype : DType::fp32, rotary, interleaved);
      const Pages pages({{3, 3}}, 4);
      const Buffer slots = pages.seen_slots();
      const Buffer q = noise(dtype, {3, 6, dim}, 2);
      const Buffer k = noise(dtype, {3, 3, dim}, 2, 2);
      const Buffer v = noise(dtype, {3, 3, 32}, 2, 3);
      const auto q_norm = turn != 1 ? std::optional(noise(dtype, {dim}, 2, 4)) : std::nullopt;
      const auto k_norm = turn != 2 ? std::optional(noise(dtype, {dim}, 2, 5)) : std::nullopt;
      const NewTokens tokens{k.view(),        v.view(),        slots.view(), angles.rope(),
                             view_of(q_norm), view_of(k_norm), epsilon};
      const Buffer keys(dtype, {pages.count, 4, 3, dim});
      const Buffer values(dtype, {pages.count, 4, 3, 32});
      const AttentionOptions options{.scale = 0.1F};
      const Buffer workspace = workspace_for(
          explain_rope_attention(q.view(), tokens, keys.view(), values.view(), pages.batch(), options));
      const Attended out(dtype, 3, 6, 32);
      rope_attention(q.view(), tokens, keys.view(), values.view(), pages.batch(), out.output(),
                     workspace.view(), options);

      const Buffer written(DType::fp64, {3, 3, dim});
      for (int i = 0; i < written.size(); ++i)
        written.set(i, keys.get(pages.slot(0, i / (3 * dim)) * 3 * dim + i % (3 * dim)));
      EXPECT_TRUE(rows_agree(written, prepared(k, k_norm, &angles, DType::fp64), cpu_tolerance(dtype)));
      write_kv_cache(prepared(k, k_norm, &angles, dtype).view(), v.view(), keys.view(), values.view(),
                     slots.view());
      const Attended expected(dtype, 3, 6, 32);
      attention(prepared(q, q_norm, &angles, dtype).view(), keys.view(), values.view(), pages.batch(),
                expected.output(), workspace.view(), options);
      EXPECT_TRUE(rows_agree(out.values, expected.values, cpu_tolerance(dtype)));
    }
  }
}

TEST(EmulatedRope, MlaRowsWithAnUnusedSlotAndAPositionOutsideTheTable) {
  for (const DType cache_dtype : {DType::bf16, DType::uint8}) {
    const Angles angles = angles_of(DType::fp32, 64, cache_dtype == DType::bf16);
    const Buffer q = noise(DType::bf16, {3, 5, 64}, 2);
    const Buffer latent = noise(DType::bf16, {3, 512}, 2, 2);
    const Buffer rope = noise(DType::bf16, {3, 64}, 2, 3);
    const Buffer norm = noise(DType::bf16, {512}, 2, 4);
    const Buffer slots = Buffer::of(DType::int32, {3}, {3, -1, 0});
    const Buffer cache(cache_dtype, {2, 2, cache_dtype == DType::bf16 ? 576 : 656});
    const Buffer expected(cache_dtype, {2, 2, cache.view().shape[2]});
    const Buffer out(DType::bf16, {3, 5, 64});
    const auto write = [&] {
      rope_write_mla(q.view(), latent.view(), rope.view(), cache.view(), slots.view(), angles.rope(),
                     out.view(), {.norm = norm.view(), .epsilon = epsilon});
    };
    write();
    write_mla_cache(prepared(latent, norm, nullptr, DType::bf16).view(),
                    prepared(rope, {}, &angles, DType::bf16).view(), expected.view(), slots.view());
    EXPECT_TRUE(same_bytes(cache, expected));
    EXPECT_TRUE(rows_agree(out, prepared(q, {}, &angles, DType::fp64), 0x1p-8));

    angles.positions.set(1, 7);
    write();
    for (int i = 0; i < out.size(); ++i) ASSERT_EQ(std::isnan(out.get(i)), i / (5 * 64) == 1) << i;
  }
}

}  // namespace
}  // namespace turnout::test
