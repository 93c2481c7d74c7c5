// Runs the steps of a call on a team of OpenMP threads, which take tasks from one atomic counter.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cfenv>

#include "base/base.h"
#include "cpu/threads/contention.h"

namespace turnout::cpu {

/// Below this many multiply-adds, waking other threads costs more than it saves.
inline constexpr int64_t min_threaded_work = 1 << 18;

/// One thread of a team. While it lives, the thread rounds to nearest and keeps subnormals. A caller may have
/// changed that on some threads only (`torch.set_flush_denormal` does), and bits would then depend on which
/// thread took a task.
class TeamThread {
 public:
  /// `latency` is null for a lone thread.
  TeamThread(std::atomic<int>& counter, int threads, WakeLatency* latency = nullptr)
      : counter_(counter), latency_(latency), threads_(threads) {
    std::fegetenv(&callers_fenv_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~TeamThread() { std::fesetenv(&callers_fenv_); }
  TeamThread(const TeamThread&) = delete;
  TeamThread& operator=(const TeamThread&) = delete;
  TeamThread(TeamThread&&) = delete;
  TeamThread& operator=(TeamThread&&) = delete;

  [[nodiscard]] int threads() const { return threads_; }

  /// One step, which every thread calls. It waits for the step before, then gives each task to a free thread.
  template <class Run>
  void parallel_for(int tasks, Run run) {
    if (threads_ > 1 && step_start_ > 0) {
      latency_->arrive();
#pragma omp barrier
      latency_->depart();
    }
    for (int task = next_task(); task < tasks; task = next_task()) run(task);
    step_start_ += tasks + threads_;  // each thread counts once past the last task
  }

 private:
  int next_task() { return counter_.fetch_add(1, std::memory_order_relaxed) - step_start_; }

  std::atomic<int>& counter_;
  WakeLatency* latency_;
  int threads_;
  int step_start_ = 0;
  std::fenv_t callers_fenv_{};
};

/// Calls `work(TeamThread&)` on each of OpenMP's threads. A lone thread stays out of OpenMP, which reuses its
/// teams but allocates anew for a team of one.
template <class Work>
void run_team(bool worth_threads, Work work) {
  alignas(64) std::atomic<int> counter = 0;
  if (!worth_threads || omp_get_max_threads() == 1 || omp_in_parallel() != 0) {
    TeamThread thread(counter, 1);
    return work(thread);
  }
  WakeLatency latency;
#pragma omp parallel
  {
    latency.depart();
    TeamThread thread(counter, omp_get_num_threads(), &latency);
    work(thread);
    latency.arrive();
  }
  latency.depart();
}

/// Calls `run(row)` for each of `rows` rows, which touch `row_values` values each and need no order.
template <class Run>
void parallel_rows(int rows, int row_values, Run run) {
  constexpr int task_values = 1 << 15;
  const int task_rows = ceil_div(task_values, row_values);
  const int tasks = ceil_div(rows, task_rows);
  run_team(tasks > 2, [&](TeamThread& thread) {
    thread.parallel_for(tasks, [&](int task) {
      for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) run(row);
    });
  });
}

}  // namespace turnout::cpu
