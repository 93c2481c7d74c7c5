// What must not change a single bit of a CPU kernel's output. A last rounding to 16 bits would hide most
// changes in the order of a sum, so these layers have outputs that cancel to little but their rounding
// errors.
#include <omp.h>

#include <cfenv>
#include <thread>

#include "layer.h"

namespace turnout::test {
namespace {

using CpuBits = OnEachCpuKernel;
TURNOUT_ON_EACH_CPU_KERNEL(CpuBits);

/// Each token chooses one expert twice, with gates of g and of the next float after -g. Its output is then a
/// difference of two roundings, which follows the last bits of the expert's output.
Batch cancelling(const Batch& batch) {
  const int64_t tokens = batch.ids.size();
  const Buffer ids(DType::int32, {tokens, 2});
  const Buffer gates(DType::fp32, {tokens, 2});
  for (int64_t slot = 0; slot < 2 * tokens; ++slot) {
    const auto gate = static_cast<float>(batch.gates.get(slot / 2));
    ids.set(slot, batch.ids.get(slot / 2));
    gates.set(slot, slot % 2 == 0 ? gate : std::nextafter(-gate, 0.0F));
  }
  return {batch.x, ids, gates};
}

TEST_P(CpuBits, TheThreadCount) {
  for (const Storage storage : {Storage::mxfp4, Storage::bf16_transposed}) {
    const Experts experts =
        random.experts({.gate_up = storage, .experts = 2, .hidden = 288, .intermediate = 160});
    const Batch batch = cancelling(random.batch_with_counts(experts, {1, 9}));
    const Buffer expected = run(experts, batch);
    for (const int threads : {1, 3, 8}) {
      const ThreadCount count(threads);
      EXPECT_TRUE(rows_agree(run(experts, batch), expected, 0)) << threads;
    }
  }
}

TEST_P(CpuBits, TheRestOfTheBatch) {
  options.batch_invariant = true;
  for (const Storage storage : all_storages()) {
    for (const auto& [hidden, intermediate] : {std::pair{1088, 64}, {64, 64 + size_multiple(storage)}}) {
      const Experts experts =
          random.experts({.gate_up = storage, .experts = 1, .hidden = hidden, .intermediate = intermediate});
      const Batch batch = cancelling(random.batch(experts, 50, 1));
      const Buffer whole = run(experts, batch);
      for (const int tokens : {1, 2, 5}) {
        EXPECT_TRUE(
            rows_agree(run(experts, batch.rows(50 - tokens, tokens)), whole.rows(50 - tokens, tokens), 0))
            << name_of(storage) << ", " << tokens << " tokens";
      }
    }
  }
}

TEST_P(CpuBits, NanInOtherRows) {
  for (const auto& [storage, precision] : {std::pair{Storage::nvfp4, InputPrecision::native},
                                           {Storage::nvfp4, InputPrecision::fp8},
                                           {Storage::nvfp4, InputPrecision::int8},
                                           {Storage::mxfp4, InputPrecision::int8}}) {
    const int size = 3 * size_multiple(storage);
    LayerSpec spec{.gate_up = storage, .experts = 2, .hidden = size, .intermediate = size};
    spec.options.input_precision = precision;
    const Experts experts = random.experts(spec);
    const Batch batch = cancelling(random.batch(experts, 8, 1));
    const Buffer before = run(experts, batch);
    for (int64_t token = 5; token < 8; ++token) batch.x.set(token * size + token, NAN);
    const Buffer after = run(experts, batch);
    EXPECT_TRUE(rows_agree(after.rows(0, 5), before.rows(0, 5), 0));
    for (const double value : after.rows(5, 3).values()) EXPECT_TRUE(std::isnan(value));
  }
}

TEST_P(CpuBits, TheCallersRoundingMode) {
  const Experts experts = random.experts({});
  const Batch batch = cancelling(random.batch(experts, 4, 1));
  const Buffer expected = run(experts, batch);
  std::fesetround(FE_UPWARD);
  const Buffer out = run(experts, batch);
  const int mode_after = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(rows_agree(out, expected, 0));
  EXPECT_EQ(mode_after, FE_UPWARD);
}

TEST_P(CpuBits, OtherCallersAtTheSameTime) {
  const Experts experts = random.experts({.gate_up = Storage::mxfp4, .hidden = 128});
  const std::array batches{cancelling(random.batch(experts, 30, 1)), cancelling(random.batch(experts, 7, 1))};
  const std::array expected{run(experts, batches[0]), run(experts, batches[1])};
  const auto call = [&](int which) {
    for (int i = 0; i < 5; ++i)
      EXPECT_TRUE(rows_agree(run(experts, batches.at(which)), expected.at(which), 0));
  };
  std::thread other(call, 1);
  call(0);
  other.join();
#pragma omp parallel num_threads(2)
  call(omp_get_thread_num());
}

}  // namespace
}  // namespace turnout::test
