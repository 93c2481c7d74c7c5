// By default an idle thread spins for milliseconds. On two idle cores that makes a small layer 1.7 times as
// fast as sleeping would; beside one busy process, it makes it 1.7 times as slow. OpenMP reads its wait
// policy only as it loads, but libgomp all but stops spinning while it has more threads than there are cores
// (see GOMP_SPINCOUNT in its manual). So while other processes want the cores, a spare team of sleeping
// threads is kept. That helps PyTorch's operations too.
#include "cpu/threads/contention.h"

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>

namespace turnout::cpu {
namespace {

using Clock = WakeLatency::Clock;
using namespace std::chrono_literals;

/// A leaky bucket: latency adds up, drains at 1 / `drain_divisor` of real time, and means contention once it
/// reaches `max_backlog`.
constexpr int drain_divisor = 50;
constexpr auto max_backlog = 6ms;
/// Each return to spinning costs about `max_backlog` if the contention goes on.
constexpr auto no_spin_time = 500ms;

std::mutex mutex;
Clock::time_point last_report;
Clock::duration backlog;
std::atomic<Clock::time_point> no_spin_until;
std::atomic<bool> has_spare_team;

/// Its threads end with the thread that started them.
void keep_spare_team(int size) {
  std::atomic<int> started = 0;  // or the compiler drops the region
#pragma omp parallel num_threads(size)
  ++started;
  while (Clock::now() < no_spin_until.load()) std::this_thread::sleep_until(no_spin_until.load());
  has_spare_team = false;
}

}  // namespace

void WakeLatency::report(Clock::time_point now, Clock::duration latency) noexcept {
  static const bool user_chose =
      std::getenv("OMP_WAIT_POLICY") != nullptr || std::getenv("GOMP_SPINCOUNT") != nullptr;
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (user_chose || !lock) return;
  backlog = std::min<Clock::duration>(std::max(backlog - (now - last_report) / drain_divisor, {}) + latency,
                                      2 * max_backlog);
  last_report = now;
  if (backlog < max_backlog) return;
  no_spin_until = now + no_spin_time;
  const int threads = omp_get_max_threads();
  const int unused_cores = omp_get_num_procs() - threads;
  // PyTorch takes at least half the cores unless it is told otherwise, and very many threads might not start.
  if (unused_cores < 0 || unused_cores > threads || has_spare_team.exchange(true)) return;
  try {
    std::thread(keep_spare_team, unused_cores + 2).detach();
  } catch (const std::system_error&) {
    has_spare_team = false;
  }
}

}  // namespace turnout::cpu
