// How threads share the steps of a call.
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

/// One thread's part in a team. While it lives, the thread rounds to nearest and keeps subnormals: a caller
/// may have changed that on some threads only (`torch.set_flush_denormal` does), and bits would then depend
/// on which thread took a task.
class Member {
 public:
  /// A lone thread has no `lateness`.
  Member(std::atomic<int>& tickets, int threads, Lateness* lateness = nullptr)
      : tickets_(tickets), lateness_(lateness), threads_(threads) {
    std::fegetenv(&callers_mode_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~Member() { std::fesetenv(&callers_mode_); }
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;
  Member(Member&&) = delete;
  Member& operator=(Member&&) = delete;

  [[nodiscard]] int threads() const { return threads_; }

  /// One step, which every member calls: after the last step has ended, each task goes to a free thread.
  template <class Run>
  void share(int tasks, Run run) {
    if (threads_ > 1 && first_ticket_ > 0) {
      lateness_->arrive();
#pragma omp barrier
      lateness_->depart();
    }
    for (int task = take(); task < tasks; task = take()) run(task);
    first_ticket_ += tasks + threads_;  // each member takes one ticket too many
  }

 private:
  int take() { return tickets_.fetch_add(1, std::memory_order_relaxed) - first_ticket_; }

  std::atomic<int>& tickets_;
  Lateness* lateness_;
  int threads_;
  int first_ticket_ = 0;
  std::fenv_t callers_mode_{};
};

/// Calls `work(Member&)` on each of OpenMP's threads. A lone thread stays out of OpenMP, which reuses its
/// teams but allocates anew for a team of one.
template <class Work>
void run_team(bool worth_threads, Work work) {
  alignas(64) std::atomic<int> tickets = 0;
  if (!worth_threads || omp_get_max_threads() == 1 || omp_in_parallel() != 0) {
    Member member(tickets, 1);
    return work(member);
  }
  Lateness lateness;
#pragma omp parallel
  {
    lateness.depart();
    Member member(tickets, omp_get_num_threads(), &lateness);
    work(member);
    lateness.arrive();
  }
  lateness.depart();
}

/// Calls `run(row)` for each of `rows` rows, which touch `row_values` values each and need no order.
template <class Run>
void share_rows(int rows, int row_values, Run run) {
  constexpr int task_values = 1 << 15;
  const int task_rows = ceil_div(task_values, row_values);
  const int tasks = ceil_div(rows, task_rows);
  run_team(tasks > 2, [&](Member& member) {
    member.share(tasks, [&](int task) {
      for (int row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); ++row) run(row);
    });
  });
}

}  // namespace turnout::cpu
