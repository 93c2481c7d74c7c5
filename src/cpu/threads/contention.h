// Stops OpenMP's idle threads from spinning while other processes want the cores.
#pragma once

#include <atomic>
#include <chrono>

namespace turnout::cpu {

/// Times how long a team's threads take to run once they are free to. That is long only if they had no core.
class Lateness {
 public:
  using Clock = std::chrono::steady_clock;

  /// Each thread calls this before it waits for the others. The last call frees them all.
  void arrive() { freed_.store(Clock::now(), std::memory_order_relaxed); }

  /// And this after.
  void depart() const {
    // Waking a sleeping thread takes some 50 us, and a time slice 3 ms.
    constexpr std::chrono::microseconds least(500);
    const Clock::time_point now = Clock::now();
    if (const auto late = now - freed_.load(std::memory_order_relaxed); late > least) report(now, late);
  }

 private:
  static void report(Clock::time_point now, Clock::duration late) noexcept;

  alignas(64) std::atomic<Clock::time_point> freed_ = Clock::now();
};

}  // namespace turnout::cpu
