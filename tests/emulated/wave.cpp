// The checked longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE  // NOLINT(bugprone-reserved-identifier)

#include "wave.h"

#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

#include "../cpp/buffer.h"

namespace emulated {
namespace {

constexpr int max_threads = 1024;
constexpr size_t stack_bytes = 64 << 10;

/// Where a wave's lanes have diverged, those that wait at an earlier one of these run first, to catch up.
enum class Wait : uint8_t { nothing, permute, ballot, mfma, barrier, next_block };

struct Lane {
  std::jmp_buf context;
  Wait wait;
  int source;
  uint64_t given;
  uint64_t result;
  turnout::DType dtype;
  Halves a, b;
  Floats acc;
};

std::jmp_buf scheduler;
std::array<Lane, max_threads> all_lanes;
const std::function<void()>* current_kernel;
void* current_shared_memory;

Lane& own_lane() { return all_lanes[place.thread.x]; }

/// Unlike swapcontext, these make no system call.
void wait_for(Wait wait) {
  own_lane().wait = wait;
  if (_setjmp(own_lane().context) == 0) _longjmp(scheduler, 1);
}

void resume(Lane& lane) {
  place.thread.x = &lane - all_lanes.data();
  if (_setjmp(scheduler) == 0) _longjmp(lane.context, 1);
}

void run_lane() {
  for (;;) {
    wait_for(Wait::next_block);
    (*current_kernel)();
  }
}

void start_lane(unsigned index, char* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, stack_bytes};
  makecontext(&context, run_lane, 0);
  place.thread.x = index;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

void require(bool condition, const char* fault) {
  if (!condition) throw std::logic_error(fault);
}

void multiply(std::span<Lane> wave) {
  require(std::ranges::count(wave, Wait::mfma, &Lane::wait) == lanes, "an MFMA lacks some of its lanes");
  float a[16][16];
  float b[16][16];
  for (int k = 0; k < 16; ++k) {
    for (int i = 0; i < 16; ++i) {
      const Holder of_a = holder_of_a(i, k);
      const Holder of_b = holder_of_b(k, i);
      a[i][k] = turnout::load_float(wave[of_a.lane].a.data(), wave[0].dtype, of_a.item);
      b[k][i] = turnout::load_float(wave[of_b.lane].b.data(), wave[0].dtype, of_b.item);
    }
  }
  for (int i = 0; i < 16; ++i) {
    float row[16] = {};
    for (int k = 0; k < 16; ++k) {
      for (int j = 0; j < 16; ++j) row[j] += a[i][k] * b[k][j];
    }
    for (int j = 0; j < 16; ++j) wave[holder_of_d(i, j).lane].acc[holder_of_d(i, j).item] += row[j];
  }
}

/// Until each of its lanes is at a barrier or has ended.
void run_wave(std::span<Lane> wave) {
  const auto earliest = [&] { return std::ranges::min_element(wave, {}, &Lane::wait)->wait; };
  for (Wait due = earliest(); due < Wait::barrier; due = earliest()) {
    if (due == Wait::mfma) multiply(wave);
    uint64_t active = 0;
    uint64_t votes = 0;
    for (size_t i = 0; i < wave.size(); ++i) {
      active |= uint64_t{wave[i].wait == due} << i;
      votes |= uint64_t{wave[i].wait == due && wave[i].given != 0} << i;
    }
    for (Lane& lane : wave) {
      if (lane.wait != due) continue;
      require(due != Wait::permute || (active >> lane.source & 1U) != 0, "a shuffle reads an inactive lane");
      lane.result = due == Wait::permute ? wave[lane.source].given : votes;
    }
    for (size_t i = 0; i < wave.size(); ++i) {
      if ((active >> i & 1U) != 0) resume(wave[i]);
    }
  }
}

/// Runs the waves first to last, or last to first.
void run_block(std::span<Lane> block, bool backwards) {
  const size_t waves = turnout::ceil_div(block.size(), lanes);
  for (Lane& lane : block) lane.wait = Wait::barrier;
  while (std::ranges::count(block, Wait::barrier, &Lane::wait) > 0) {
    for (Lane& lane : block) {
      if (lane.wait == Wait::barrier) lane.wait = Wait::nothing;
    }
    for (size_t turn = 0; turn < waves; ++turn) {
      const size_t first = (backwards ? waves - 1 - turn : turn) * lanes;
      run_wave(block.subspan(first, std::min<size_t>(lanes, block.size() - first)));
    }
  }
}

}  // namespace

void launch(int blocks, int threads, size_t shared_bytes, const std::function<void()>& kernel) {
  require(blocks > 0 && threads > 0 && threads <= max_threads && int64_t{blocks} * threads < int64_t{1} << 32,
          "HIP cannot launch this grid");
  require(shared_bytes <= max_shared_bytes, "the launch takes more shared memory than there is");
  static const auto stacks = [] {
    auto made = std::make_unique_for_overwrite<char[]>(max_threads * stack_bytes);
    for (int lane = 0; lane < max_threads; ++lane) start_lane(lane, made.get() + lane * stack_bytes);
    return made;
  }();
  const turnout::test::Buffer shared(turnout::DType::uint8, {static_cast<int64_t>(shared_bytes)}, {}, 16);
  current_shared_memory = shared.view().data;
  current_kernel = &kernel;
  place.threads.x = threads;
  place.blocks.x = blocks;
  for (place.block.x = 0; place.block.x < place.blocks.x; ++place.block.x) {
    std::fill_n(static_cast<uint8_t*>(current_shared_memory), shared_bytes, 0xFF);
    run_block(std::span(all_lanes).first(threads), place.block.x % 2 == 1);
  }
}

void* shared_memory() { return current_shared_memory; }

void sync_block() { wait_for(Wait::barrier); }

int permute(int address, int value) {
  own_lane().source = address / 4 % lanes;
  own_lane().given = static_cast<uint32_t>(value);
  wait_for(Wait::permute);
  return static_cast<int>(own_lane().result);
}

uint64_t ballot(bool vote) {
  own_lane().given = vote ? 1 : 0;
  wait_for(Wait::ballot);
  return own_lane().result;
}

Floats mfma(turnout::DType dtype, Halves a, Halves b, Floats c) {
  Lane& lane = own_lane();
  lane.dtype = dtype;
  lane.a = a;
  lane.b = b;
  lane.acc = c;
  wait_for(Wait::mfma);
  return lane.acc;
}

}  // namespace emulated
