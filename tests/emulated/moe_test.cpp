// The portable MoE kernel's HIP code against the reference.
#include "../cpp/paged.h"
#include "gpu/moe/sort/plan.h"
#include "ops/access.h"
#include "ops/route/internal.h"

namespace turnout::test {
namespace {

testing::AssertionResult matches(const Experts& experts, const Batch& batch, const MoeOptions& options = {}) {
  const double tolerance =
      (batch.x.view().dtype == DType::bf16 ? 6e-3 : 1.5e-3) * (experts.hidden() < 128 ? 2 : 1);
  return rows_agree(run_moe(experts, batch, options), run_reference(experts, batch, options.gate_input),
                    Access::data(experts).fp8_inputs() ? 2e-2 : tolerance);
}

bool on_tensor_cores(const Experts& experts, DType dtype) {
  return explain(experts, 1, 1, dtype).description.find("MFMA") != std::string::npos;
}

TEST(EmulatedMoe, EachFormatInNarrowAndWideTiles) {
  Random random;
  int turn = 0;
  int scalar = 0;
  for (const Storage storage : all_storages()) {
    for (const DType dtype : token_dtypes) {
      LayerSpec spec{.gate_up = storage, .experts = 2, .hidden = 320, .intermediate = 192};
      spec.options.gate_layout = gate_layouts[turn % 3];
      spec.options.activation = activations[turn++ % 5];
      const Experts experts = random.experts(spec);
      SCOPED_TRACE(testing::Message() << name_of(storage) << " with dtype " << int(dtype));
      EXPECT_TRUE(matches(experts, random.batch_with_counts(experts, {1, 9}, dtype)));
      if (on_tensor_cores(experts, dtype)) {
        EXPECT_TRUE(matches(experts, random.batch_with_counts(experts, {0, 35}, dtype)));
      } else {
        ++scalar;
      }
    }
  }
  EXPECT_EQ(scalar, 10) << "fp32, scattered, and dense in the other dtype";
}

TEST(EmulatedMoe, TransposedWeightsAndRaggedEdgesInEachLayout) {
  Random random;
  for (const GateLayout layout : gate_layouts) {
    for (const Storage storage : {Storage::bf16, Storage::bf16_transposed}) {
      LayerSpec spec{.gate_up = storage, .experts = 3, .hidden = 136, .intermediate = 40, .row_gap = 8};
      spec.options.gate_layout = layout;
      const Experts experts = random.experts(spec);
      ASSERT_TRUE(on_tensor_cores(experts, DType::bf16));
      EXPECT_TRUE(matches(experts, random.batch(experts, 3, 2), {.gate_input = true}));
      EXPECT_TRUE(matches(experts, random.batch_with_counts(experts, {129, 0, 17})));
    }
  }
}

TEST(EmulatedMoe, Fp8InputsWithEachKindOfScale) {
  Random random;
  for (const Storage storage : {Storage::fp8_blocks, Storage::mxfp4, Storage::bf16}) {
    for (const int scales : {0, 1, 2}) {
      LayerSpec spec{
          .gate_up = storage, .down = Storage::nvfp4, .experts = 2, .hidden = 288, .intermediate = 160};
      spec.options.input_precision = InputPrecision::fp8;
      if (scales > 0) {
        spec.options.gate_up_input_scale = random.fill(Buffer(DType::fp32, {scales}), 0.003, 0.02).view();
        spec.options.down_input_scale = random.fill(Buffer(DType::fp32, {scales}), 0.01, 0.05).view();
      }
      const Experts experts = random.experts(spec);
      const Batch batch = random.batch(experts, 6, 2, token_dtypes[scales % 2]);
      batch.ids.set(3, -1);
      EXPECT_TRUE(matches(experts, batch)) << name_of(storage) << scales;
      EXPECT_TRUE(matches(experts, batch, {.batch_invariant = true})) << name_of(storage) << scales;
    }
  }
}

TEST(EmulatedMoe, SlotOutputsPastTheRangeOfFp16) {
  Random random;
  const Experts experts = random.experts({.gate_up = Storage::fp16, .experts = 2});
  const Batch batch = random.batch(experts, 2, 2, DType::fp16);
  random.fill(batch.x, -2000, 2000);
  random.fill(batch.gates, 1e-4, 1e-3);
  EXPECT_TRUE(matches(experts, batch));
}

TEST(EmulatedMoe, Fp8InputsWithAnIntermediateWiderThanX) {
  Random random;
  LayerSpec spec{.gate_up = Storage::mxfp4, .experts = 2, .hidden = 128, .intermediate = 256};
  spec.options.input_precision = InputPrecision::fp8;
  const Experts experts = random.experts(spec);
  EXPECT_TRUE(matches(experts, random.batch(experts, 6, 2)));
}

TEST(EmulatedMoe, AnIdOutOfRangeAddsNothingWhateverItsGate) {
  Random random;
  const Experts experts = random.experts({.gate_up = Storage::mxfp4, .experts = 2});
  const Batch batch = random.batch(experts, 6, 2);
  for (const auto& [slot, id] : {std::pair{0, -1}, {5, 2}}) {
    batch.ids.set(slot, id);
    batch.gates.set(slot, NAN);
  }
  EXPECT_TRUE(matches(experts, batch));
}

TEST(EmulatedMoe, EachWayToSort) {
  Random random;
  const Experts experts = random.experts({.experts = 35, .hidden = 8, .intermediate = 8});
  // One warp, blocks that each count every slot, and blocks that share their counts.
  for (const int tokens : {1, 50, gpu::max_recounted_slots / 7 + 1}) {
    const Batch batch = random.batch(experts, tokens, 7);
    // Slots that add nothing are sorted like the others, and cost no more.
    for (int slot = 1; slot < 7 * tokens; ++slot) {
      if (tokens > 1 && slot % 41 != 0) batch.ids.set(slot, -1);
    }
    EXPECT_TRUE(matches(experts, batch)) << tokens;
  }
}

TEST(EmulatedMoe, Mxfp4ScalesTooLargeToFold) {
  Random random;
  const Buffer codes = random.fill(Buffer(DType::uint8, {1, 64, 32}), 0, 256);
  const Buffer scales = random.fill(Buffer(DType::uint8, {1, 64, 2}), 122, 128);
  for (int i = 0; i < 128; i += 37) scales.set(i, 130);
  const Weight weight = Weight::mxfp4(codes.view(), scales.view());
  const Experts experts(weight, weight, {.activation = Activation::relu2, .gate_layout = GateLayout::none});
  EXPECT_TRUE(matches(experts, random.batch(experts, 5, 1)));
  EXPECT_TRUE(matches(experts, random.batch(experts, 20, 1)));
}

TEST(EmulatedMoe, BatchInvariantRowsKeepTheirBits) {
  Random random;
  const Experts experts = random.experts({.gate_up = Storage::mxfp4, .experts = 2});
  const Batch batch = random.batch(experts, 70, 2);
  const MoeOptions options{.batch_invariant = true};
  EXPECT_TRUE(
      same_bytes(run_moe(experts, batch, options).rows(68, 1), run_moe(experts, batch.rows(68, 1), options)));
}

TEST(EmulatedRoute, GroupsAndBiasesInHalfAWave) {
  Random random;
  for (const auto& [experts, groups] : {std::pair{20, 1}, {256, 8}, {288, 6}}) {
    const Buffer logits = random.fill(Buffer(DType::bf16, {7, experts}), -4, 4);
    const Buffer bias = random.fill(Buffer(DType::fp32, {experts}), -0.1, 0.1);
    const RouteOptions options{
        groups == 1 ? Score::softmax : Score::sigmoid, true, 0, bias.view(), groups, ceil_div(groups, 2)};
    const std::array ids{Buffer(DType::int32, {7, 6}), Buffer(DType::int32, {7, 6})};
    const std::array gates{Buffer(DType::fp32, {7, 6}), Buffer(DType::fp32, {7, 6})};
    route(logits.view(), 6, ids[0].view(), gates[0].view(), options);
    reference_route(logits.view(), 6, ids[1].view(), gates[1].view(), options);
    EXPECT_EQ(ids[0].values(), ids[1].values());
    EXPECT_TRUE(rows_agree(gates[0], gates[1], 2e-6));
  }
}

}  // namespace
}  // namespace turnout::test
