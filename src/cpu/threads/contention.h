// Stops OpenMP's idle threads from spinning while other processes want the cores.
#pragma once

#include <atomic>
#include <chrono>

namespace turnout::cpu {

/// Times how long a team's threads take to run after a barrier releases them. That is long only if they had
/// to wait for a core.
class WakeLatency {
 public:
  using Clock = std::chrono::steady_clock;

  /// Each thread calls this before it waits for the others. The last call marks their release.
  void arrive() { released_.store(Clock::now(), std::memory_order_relaxed); }

  /// Each thread calls this after the wait.
  void depart() const {
    // Waking a sleeping thread takes some 50 us, and a time slice 3 ms.
    constexpr std::chrono::microseconds min_latency(500);
    const Clock::time_point now = Clock::now();
    if (const auto latency = now - released_.load(std::memory_order_relaxed); latency > min_latency)
      report(now, latency);
  }

 private:
  static void report(Clock::time_point now, Clock::duration latency) noexcept;

  alignas(64) std::atomic<Clock::time_point> released_ = Clock::now();
};

}  // namespace turnout::cpu
