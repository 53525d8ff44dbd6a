// Sharing an operation's tasks among the pool's threads.
#pragma once
#include <atomic>

#include "abi.h"
#include "pool.h"

// The scratch memory that an operation needs: for each thread, and once for all of them.
struct Scratch {
  int64_t own = 0, shared = 0;
};

// The threads and the memory that an operation runs on.
struct Team {
  const Workspace& workspace;
  int64_t own_bytes;
  char* shared;
  int64_t size;  // the threads to cut the work for. Any other that is idle may help too.
  int thread;    // the one that runs the operation

  char* own(int thread) const { return workspace.data + thread * own_bytes; }
  bool is_stopped() const { return __atomic_load_n(&workspace.stop, __ATOMIC_RELAXED); }
};

// A thread's place in one loop.
struct Seat {
  int number, thread;
  int64_t held = -1;  // for a task to note what it leaves in the thread's memory for the next
};

// Calls run(task, seat) once for each task. A thread first works through a run of neighbouring
// tasks, which share data, and then helps with the others' runs: so a thread that loses its core
// to an image decoder holds up little.
template <bool HasLoopsWithin = false, class Run>
void for_each_task(int64_t tasks, const Team& team, Run run) {
  if (team.workspace.threads == 1 || tasks <= 1) {
    Seat seat{0, team.thread};
    for (int64_t task = 0; task < tasks && !team.is_stopped(); ++task) run(task, seat);
    return;
  }
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  } shares[kMostThreads];
  const int64_t count = std::min(team.size, tasks);
  for (int64_t share = 0; share < count; ++share) {
    shares[share].next.store(tasks * share / count, std::memory_order_relaxed);
    shares[share].end = tasks * (share + 1) / count;
  }
  auto work = [&](Seat seat) {
    for (int64_t step = 0; step < count; ++step) {
      Share& share = shares[(seat.number + step) % count];
      while (share.next.load(std::memory_order_relaxed) < share.end && !team.is_stopped()) {
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) run(task, seat);
      }
    }
  };
  const int threads = team.workspace.threads;
  const Loop loop{[](void* context, int seat, int thread) { (*static_cast<decltype(work)*>(context))({seat, thread}); },
                  &work, int(std::min<int64_t>(threads, tasks)), threads, &team.workspace};
  ThreadPool::of_this_process().run(loop, team.thread, HasLoopsWithin);
}

// Calls run(team) if the workspace is large enough, and returns what Workspace describes.
template <class Run>
int64_t with_scratch(Scratch scratch, const Workspace& workspace, Run run) {
  const int64_t own = (scratch.own + 63) / 64 * 64, needed = workspace.threads * own + scratch.shared;
  if (workspace.bytes < needed) return needed;
  run(Team{workspace, own, workspace.data + workspace.threads * own, workspace.threads, 0});
  return 0;
}
