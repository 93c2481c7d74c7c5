// By default an idle thread spins for milliseconds. On two idle cores that makes a small layer 1.7 times as
// fast as sleeping would; beside one busy process, it makes it 1.7 times as slow. OpenMP reads its wait
// policy only as it loads, but libgomp all but stops spinning while it has more threads than there are cores
// (see GOMP_SPINCOUNT in its manual). So while the cores are wanted, a spare team sleeps. That serves
// PyTorch's operations too.
#include "cpu/threads/contention.h"

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>

namespace turnout::cpu {
namespace {

using Clock = Lateness::Clock;
using namespace std::chrono_literals;

/// Lateness is forgiven at this share of the time that passes, and counts once this much is owed.
constexpr int forgiveness = 50;
constexpr auto most_owed = 6ms;
/// Each return to spinning costs about `most_owed` if the cores are still wanted.
constexpr auto quiet_time = 500ms;

std::mutex mutex;
Clock::time_point last_report;
Clock::duration owed;
std::atomic<Clock::time_point> quiet_until;
std::atomic<bool> has_spare_team;

/// Its threads end with the thread that started them.
void keep_spare_team(int size) {
  std::atomic<int> started = 0;  // or the compiler drops the region
#pragma omp parallel num_threads(size)
  ++started;
  while (Clock::now() < quiet_until.load()) std::this_thread::sleep_until(quiet_until.load());
  has_spare_team = false;
}

}  // namespace

void Lateness::report(Clock::time_point now, Clock::duration late) noexcept {
  static const bool user_chose =
      std::getenv("OMP_WAIT_POLICY") != nullptr || std::getenv("GOMP_SPINCOUNT") != nullptr;
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (user_chose || !lock) return;
  owed =
      std::min<Clock::duration>(std::max(owed - (now - last_report) / forgiveness, {}) + late, 2 * most_owed);
  last_report = now;
  if (owed < most_owed) return;
  quiet_until = now + quiet_time;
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
