// Sharing tasks among the pool's threads.
#pragma once
#include <atomic>

#include "pool.h"

constexpr int64_t kMostThreads = 512;

// Calls run(task, thread) once for each task. A thread first works through a run of neighbouring
// tasks, which share data, and then helps with the others' runs: so a thread that loses its core
// to an image decoder holds up little.
template <class Run>
void for_each_task(int64_t tasks, int64_t threads, Run run) {
  if (threads == 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(task, 0);
    return;
  }
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  } shares[kMostThreads];
  for (int64_t thread = 0; thread < threads; ++thread) {
    shares[thread].next.store(tasks * thread / threads, std::memory_order_relaxed);
    shares[thread].end = tasks * (thread + 1) / threads;
  }
  ThreadPool::of_this_process().share(threads, [&](int thread) {
    for (int64_t step = 0; step < threads; ++step) {
      Share& share = shares[(thread + step) % threads];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) run(task, thread);
      }
    }
  });
}
