// The core, with every loop run on one thread and each of its tasks timed.
#include <vector>

#include "parallel.h"

// Pairs of an event and its time: 0 a loop opens, 1 a task ends, 2 a loop closes.
static std::vector<double> events;
static std::mutex handing_over;

// Two batches can be in flight, so a thread keeps its events until its outermost loop closes.
static void note(int event) {
  thread_local std::vector<double> own;
  thread_local int depth = 0;
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  own.insert(own.end(), {double(event), now.tv_sec + 1e-9 * now.tv_nsec});
  depth += 1 - event;
  if (depth) return;
  std::lock_guard lock(handing_over);
  events.insert(events.end(), own.begin(), own.end());
  own.clear();
}

template <bool = false, class Run>
void time_each_task(int64_t tasks, const Team&, Run run) {
  Seat seat{0, 0};
  note(0);
  for (int64_t task = 0; task < tasks; ++task) run(task, seat), note(1);
  note(2);
}

// The seconds that two threads take to open a loop, meet in it and leave it.
VITPACK_EXPORT double barrier_seconds() {
  const Workspace workspace{nullptr, 0, 2};
  const auto start = std::chrono::steady_clock::now();
  for (int round = 0; round < 10000; ++round) {
    std::atomic<int> met = 0;
    for_each_task(2, Team{workspace, 0, nullptr, 2, 0}, [&](int64_t, Seat&) {
      for (++met; met < 2;) std::this_thread::yield();
    });
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / 10000;
}

VITPACK_EXPORT int64_t event_count() { return events.size() / 2; }

VITPACK_EXPORT void take_events(double* to) {
  std::copy(events.begin(), events.end(), to);
  events.clear();
}

#define for_each_task time_each_task
#include "core.cpp"
