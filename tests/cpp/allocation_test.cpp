// A run does not allocate. Counting in malloc sees OpenMP's allocations as well as those of `new`.
#include <omp.h>

#include <atomic>

#include "paged.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(__clang__) || !defined(__GLIBC__)
#define TURNOUT_COUNTS_MALLOC 0
#else
#define TURNOUT_COUNTS_MALLOC 1
#endif

namespace {
std::atomic<int> allocations = 0;
}  // namespace

#if TURNOUT_COUNTS_MALLOC
extern "C" void* __libc_malloc(size_t bytes);
extern "C" void* __libc_memalign(size_t alignment, size_t bytes);
extern "C" void* malloc(size_t bytes) noexcept {
  ++allocations;
  return __libc_malloc(bytes);
}
extern "C" void* memalign(size_t alignment, size_t bytes) noexcept {
  ++allocations;
  return __libc_memalign(alignment, bytes);
}
#endif

namespace turnout::test {
namespace {

/// On a busy machine, one run may start a spare team: see cpu/threads/contention.cpp.
int fewest(const auto& allocations_of_a_run) {
  int count = allocations_of_a_run();
  for (int tries = 0; tries < 5 && count > 0; ++tries) count = allocations_of_a_run();
  return count;
}

using CpuAllocation = OnEachCpuKernel;
TURNOUT_ON_EACH_CPU_KERNEL(CpuAllocation);

TEST_P(CpuAllocation, NoneOnceTheThreadsHaveStarted) {
  if (TURNOUT_COUNTS_MALLOC == 0)
    GTEST_SKIP() << "malloc is counted only with GCC and glibc, and no sanitizer";
  const int at_start = allocations;
  const Experts experts = random.experts({.gate_up = Storage::mxfp4, .experts = 16});
  ASSERT_GT(allocations, at_start);
  const int threads_before = omp_get_max_threads();
  for (const auto& [tokens, threads] : {std::pair{1, 2}, {300, 2}, {300, 1}}) {
    omp_set_num_threads(threads);
    const Batch batch = random.batch(experts, tokens, 2);
    const Buffer logits = random.fill(Buffer(DType::fp32, {tokens, 16}), -1, 1);
    const Buffer out(DType::bf16, {tokens, 64});
    const Buffer workspace = workspace_for(experts, batch, options);
    const auto allocations_of_a_run = [&] {
      const int before = allocations;
      moe_from_logits(batch.x.view(), experts, logits.view(), 2, out.view(), workspace.view(), {}, options);
      return allocations - before;
    };
    allocations_of_a_run();
    EXPECT_EQ(fewest(allocations_of_a_run), 0) << tokens << " tokens, " << threads << " threads";
  }
  omp_set_num_threads(threads_before);
}

TEST_P(CpuAllocation, NoneInLinearOrItsInputSteps) {
  if (TURNOUT_COUNTS_MALLOC == 0)
    GTEST_SKIP() << "malloc is counted only with GCC and glibc, and no sanitizer";
  const Weight weight = random.weight(Storage::mxfp4, {.experts = 1}, 67, 128, false);
  const Buffer x = noise(DType::bf16, {70, 128}, 1);
  const Buffer gate_up = noise(DType::bf16, {70, 256}, 2);
  const Buffer norm = noise(DType::bf16, {128}, 3);
  const Buffer out(DType::bf16, {70, 67});
  const LinearOptions normed{.norm = Norm{norm.view()}, .kernel = options.kernel};
  const LinearOptions gated{.activation = Activation::silu, .kernel = options.kernel};
  const Buffer workspace = workspace_for(explain_linear(x.view(), weight, normed));
  const auto allocations_of_a_run = [&] {
    const int before = allocations;
    linear(x.view(), weight, out.view(), workspace.view(), normed);
    linear(gate_up.view(), weight, out.view(), workspace.view(), gated);
    return allocations - before;
  };
  allocations_of_a_run();
  EXPECT_EQ(fewest(allocations_of_a_run), 0);
}

TEST_P(CpuAllocation, NoneInAttentionOrTheIndexer) {
  if (TURNOUT_COUNTS_MALLOC == 0)
    GTEST_SKIP() << "malloc is counted only with GCC and glibc, and no sanitizer";
  const AttentionCase dense({.requests = {{3, 600}}});
  const Attended out(DType::bf16, 3, 8, 64);
  const Buffer workspace = workspace_for(dense.plan(options.kernel));
  const IndexerCase index({});
  const IndexerOptions choice{false, options.kernel};
  const Buffer chosen(DType::int32, {index.pages.tokens, 16});
  const Buffer scores = workspace_for(explain_index_top_k(index.q.view(), index.weights.view(), index.cache(),
                                                          index.pages.batch(), 16, choice));
  const Buffer keys = noise(DType::bf16, {1, 128}, 1);
  const Buffer slots = Buffer::of(DType::int32, {1}, {0});
  const auto allocations_of_a_run = [&] {
    const int before = allocations;
    dense.run_into(out, workspace, options.kernel);
    merge_attention(out.output(), out.output(), out.output());
    write_index_cache(keys.view(), index.cache(), slots.view());
    index_top_k(index.q.view(), index.weights.view(), index.cache(), index.pages.batch(), chosen.view(),
                scores.view(), choice);
    return allocations - before;
  };
  allocations_of_a_run();
  EXPECT_EQ(fewest(allocations_of_a_run), 0);
}

}  // namespace
}  // namespace turnout::test
