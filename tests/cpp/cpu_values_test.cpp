// Each CPU kernel against the float64 reference.
#include "cpu/moe/chunk.h"
#include "layer.h"

namespace turnout::test {
namespace {

using CpuValues = OnEachCpuKernel;
TURNOUT_ON_EACH_CPU_KERNEL(CpuValues);

/// Tokens for each expert: every streaming kernel, and every way to divide a panel's tokens into tiles.
std::vector<int> every_path() { return {1, 2, 3, 4, 5, 7, 12}; }

TEST_P(CpuValues, EveryFormatActivationLayoutAndDtype) {
  for (const Storage storage : all_storages()) {
    for (const Activation activation : activations) {
      for (const GateLayout layout : gate_layouts) {
        LayerSpec spec{
            .gate_up = storage, .experts = 2, .hidden = 64, .intermediate = size_multiple(storage)};
        spec.options.activation = activation;
        spec.options.gate_layout = layout;
        for (const DType dtype : token_dtypes) {
          spec.biases = dtype == DType::bf16;
          const Experts experts = random.experts(spec);
          EXPECT_TRUE(matches_reference(experts, random.batch_with_counts(experts, {1, 5}, dtype)))
              << name_of(storage) << " activation " << static_cast<int>(activation) << " layout "
              << static_cast<int>(layout);
        }
      }
    }
  }
}

TEST_P(CpuValues, SizesThatEndInsideABlockAKTileOrATask) {
  for (const Storage storage : all_storages()) {
    const int step = size_multiple(storage);
    for (const auto& [hidden, intermediate] :
         {std::pair{step, step}, {1024 + step, step}, {step, 1024 + step}, {64, 128 + 3 * step}}) {
      const Experts experts =
          random.experts({.gate_up = storage, .experts = 3, .hidden = hidden, .intermediate = intermediate});
      EXPECT_TRUE(matches_reference(experts, random.batch_with_counts(experts, {1, 3, 7}, DType::fp16)))
          << name_of(storage) << ' ' << hidden << " x " << intermediate;
    }
  }
}

TEST_P(CpuValues, EverySlotTileSizeWithGapsBetweenRows) {
  for (const Storage storage : all_storages()) {
    const Experts experts = random.experts({.gate_up = storage, .experts = 7, .hidden = 128, .row_gap = 3});
    EXPECT_TRUE(matches_reference(experts, random.batch_with_counts(experts, every_path(), DType::fp16)))
        << name_of(storage);
  }
}

TEST_P(CpuValues, TheTwoWeightsMayDifferInFormat) {
  constexpr std::array kinds{Storage::bf16, Storage::bf16_transposed, Storage::mxfp4, Storage::fp8_blocks};
  for (const Storage gate_up : kinds) {
    for (const Storage down : kinds) {
      const Experts experts = random.experts({.gate_up = gate_up, .down = down});
      EXPECT_TRUE(matches_reference(experts, random.batch(experts, 9, 2)))
          << name_of(gate_up) << ", " << name_of(down);
    }
  }
}

TEST_P(CpuValues, OneExpertTakesEveryToken) {
  for (const Storage storage : {Storage::mxfp4, Storage::bf16_transposed}) {
    const Experts experts =
        random.experts({.gate_up = storage, .experts = 2, .hidden = 288, .intermediate = 160});
    for (const int tokens : {cpu::max_tile_tokens, cpu::max_tile_tokens + 1, 129, cpu::max_task_slots + 1}) {
      EXPECT_TRUE(matches_reference(experts, random.batch_with_counts(experts, {0, tokens}))) << tokens;
    }
  }
}

TEST_P(CpuValues, FarMoreSlotTilesThanExperts) {
  const Experts experts = random.experts({.experts = 64, .hidden = 16, .intermediate = 8});
  std::vector counts(64, 1);
  std::fill_n(counts.begin(), 42, cpu::max_task_slots + 1);
  EXPECT_TRUE(matches_reference(experts, random.batch_with_counts(experts, counts)));
}

TEST_P(CpuValues, ABatchOfSeveralChunksInPlace) {
  const Experts experts = random.experts({.hidden = 16, .intermediate = 8});
  const Batch batch = random.batch(experts, 1001, 3);
  ASSERT_NE(explain(experts, 1001, 3).description.find("at most 341 tokens"), std::string::npos);
  const Buffer expected = run_reference(experts, batch);
  moe(batch.x.view(), experts, batch.ids.view(), batch.gates.view(), batch.x.view(),
      workspace_for(experts, batch, options).view(), options);
  EXPECT_TRUE(rows_agree(batch.x, expected, cpu_tolerance(DType::bf16)));
}

TEST_P(CpuValues, TheMostExpertsAndTheLargestTopK) {
  const Experts experts = random.experts({.experts = max_experts, .hidden = 8, .intermediate = 8});
  EXPECT_TRUE(matches_reference(experts, random.batch(experts, 40, max_top_k)));
}

TEST_P(CpuValues, ClampsApply) {
  for (const Activation activation : activations) {
    for (const GateLayout layout : gate_layouts) {
      LayerSpec spec{.experts = 1, .hidden = 32, .intermediate = 32};
      spec.options.activation = activation;
      spec.options.gate_layout = layout;
      if (activation != Activation::situ || layout != GateLayout::none) spec.options.limit = 0.5F;
      if (activation == Activation::swiglu_oai || activation == Activation::situ) spec.options.alpha = 0.75F;
      const Experts experts = random.experts(spec);
      EXPECT_TRUE(matches_reference(experts, random.batch(experts, 3, 1, DType::fp16)));
    }
  }
}

TEST_P(CpuValues, TheGateMayScaleTheInput) {
  options.gate_input = true;
  const Experts experts = random.experts({.gate_up = Storage::mxfp4});
  EXPECT_TRUE(matches_reference(experts, random.batch(experts, 11, 2)));
}

TEST_P(CpuValues, Fp8Inputs) {
  const Buffer shared = Buffer::of(DType::fp32, {1}, {0.003});  // small enough to saturate
  const Buffer each = Buffer::of(DType::fp32, {3}, {0.002, 0.011, 0.07});
  for (const Storage storage : {Storage::fp8_blocks, Storage::mxfp4, Storage::nvfp4, Storage::bf16}) {
    for (const Buffer* scales : std::vector<const Buffer*>{nullptr, &shared, &each}) {
      const int size = 128 + size_multiple(storage);
      LayerSpec spec{.gate_up = storage, .experts = 3, .hidden = size, .intermediate = size};
      spec.options.input_precision = InputPrecision::fp8;
      if (scales != nullptr)
        spec.options.gate_up_input_scale = spec.options.down_input_scale = scales->view();
      const Experts experts = random.experts(spec);
      for (const int top_k : {1, 3}) {
        options.gate_input = top_k == 1;
        const Batch batch = random.batch(experts, 5, top_k);
        batch.ids.set(0, -1);
        EXPECT_TRUE(matches_reference(experts, batch)) << name_of(storage);
      }
    }
  }
}

TEST_P(CpuValues, Int8Inputs) {
  for (const Storage storage : {Storage::mxfp4, Storage::int4_groups_of_32, Storage::int4_two_groups,
                                Storage::nvfp4, Storage::fp8_blocks, Storage::bf16_transposed}) {
    // One block, superblocks that are whole or not, and more than one K tile.
    for (const auto& [hidden, intermediate] : {std::pair{1, 1}, {8, 15}, {131, 2}}) {
      const int step = std::max(32, size_multiple(storage));
      LayerSpec spec{
          .gate_up = storage, .experts = 3, .hidden = hidden * step, .intermediate = intermediate * step};
      if (hidden > 100 && storage != Storage::mxfp4 && storage != Storage::int4_groups_of_32) continue;
      spec.row_gap = hidden == 8 ? 16 : 0;
      spec.options.input_precision = InputPrecision::int8;
      const Experts experts = random.experts(spec);
      const Batch batch = random.batch_with_counts(experts, {1, 2, 7});  // tiles of every width
      EXPECT_TRUE(matches_reference(experts, batch)) << name_of(storage) << ", " << spec.hidden;
      EXPECT_TRUE(rows_agree(run(experts, batch.rows(3, 1)), run(experts, batch).rows(3, 1), 0));
    }
  }
}

TEST_P(CpuValues, AnIdOutOfRangeAddsNothingWhateverItsGate) {
  const Experts experts = random.experts({});
  Batch batch = random.batch(experts, 3, 2);
  batch.ids = Buffer::of(DType::int64, {3, 2}, {-1, 2, 4, 0x1p32, 1, 1});
  batch.gates = Buffer::of(DType::bf16, {3, 2}, {NAN, 1, INFINITY, NAN, 0.5, 0.25});
  EXPECT_TRUE(matches_reference(experts, batch));
  EXPECT_EQ(run(experts, batch).rows(1, 1).values(), std::vector<double>(64, 0.0));
}

TEST_P(CpuValues, AnExpertMapTakesGlobalIds) {
  const Buffer map = Buffer::of(DType::int32, {6}, {-1, 1, 7, 0, -1, 1});
  LayerSpec spec{.experts = 2};
  spec.options.expert_map = map.view();
  const Experts experts = random.experts(spec);
  EXPECT_TRUE(matches_reference(experts, random.batch(experts, 20, 3)));
}

TEST_P(CpuValues, ARankWithNoIntermediateAddsItsDownBias) {
  for (const Storage storage : all_storages()) {
    LayerSpec spec{.gate_up = storage, .intermediate = 0};
    spec.options.input_precision = InputPrecision::fp8;
    const Experts experts = random.experts(spec);
    EXPECT_TRUE(matches_reference(experts, random.batch(experts, 9, 2))) << name_of(storage);
  }
}

TEST_P(CpuValues, ARankWithNoExpertsWritesZeros) {
  const Buffer map = Buffer::of(DType::int32, {2}, {-1, -1});
  LayerSpec spec{.gate_up = Storage::mxfp4, .experts = 0};
  spec.options.expert_map = map.view();
  const Experts experts = random.experts(spec);
  EXPECT_EQ(run(experts, random.batch(experts, 2, 2)).values(), std::vector<double>(128, 0.0));
}

TEST_P(CpuValues, NoTokensNeedNoMemory) {
  const Experts experts = random.experts({});
  EXPECT_EQ(explain(experts, 0, 2, DType::bf16, options).workspace_bytes, 0U);
  EXPECT_NO_THROW(static_cast<void>(run(experts, random.batch(experts, 0, 2))));
}

TEST_P(CpuValues, OffsetsPass32Bits) {
  constexpr int64_t far = (int64_t{1} << 31) + 64;
  const auto weight = [&](const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
    return Weight::dense(random.fill(Buffer(DType::bf16, shape, strides), -0.5, 0.5).view());
  };
  const Experts experts(weight({2, 64, 32}, {far, 32, 1}), weight({2, 32, 32}, {32, 1, far / 16}));
  Batch batch = random.batch_with_counts(experts, {1, 1});
  batch.x = random.fill(Buffer(DType::bf16, {2, 32}, {far, 1}), -1, 1);
  const Buffer out(DType::bf16, {2, 32}, {far, 1});
  moe(batch.x.view(), experts, batch.ids.view(), batch.gates.view(), out.view(),
      workspace_for(experts, batch, options).view(), options);
  EXPECT_TRUE(rows_agree(out, run_reference(experts, batch), cpu_tolerance(DType::bf16)));
}

TEST_P(CpuValues, FromLogitsIsRouteThenMoe) {
  const Experts experts = random.experts({.experts = 8});
  const Batch batch = random.batch(experts, 7, 3);
  const Buffer logits = random.fill(Buffer(DType::bf16, {7, 8}), -2, 2);
  route(logits.view(), 3, batch.ids.view(), batch.gates.view());
  const Buffer out(DType::bf16, {7, 64});
  moe_from_logits(batch.x.view(), experts, logits.view(), 3, out.view(),
                  workspace_for(experts, batch, options).view(), {}, options);
  EXPECT_TRUE(rows_agree(out, run(experts, batch), 0));
}

}  // namespace
}  // namespace turnout::test
