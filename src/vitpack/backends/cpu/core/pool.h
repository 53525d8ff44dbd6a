// The core's threads. They spin briefly after a job, since the next is usually microseconds away,
// and then sleep.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "system.h"

// One thread waits here until another thread makes its condition true.
class Waiter {
 public:
  template <class Ready>
  void wait_until(Ready ready) {
    const auto patience = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (!ready()) {
      if (std::chrono::steady_clock::now() < patience) {
        std::this_thread::yield();  // to a decoder, or to the thread that is being waited for
        continue;
      }
      std::unique_lock lock(mutex);
      asleep = true;
      woken.wait(lock, ready);
      asleep = false;
      return;
    }
  }

  void wake() {
    if (!asleep) return;
    { std::lock_guard lock(mutex); }
    woken.notify_one();
  }

 private:
  std::atomic<bool> asleep = false;
  std::mutex mutex;
  std::condition_variable woken;
};

class ThreadPool {
 public:
  // A forked child has none of its parent's threads, and perhaps a lock that one of them held, so
  // it starts a pool of its own. None is ever freed, as its threads outlive main().
  static ThreadPool& of_this_process() {
    ThreadPool* pool = current;
    if (pool) return *pool;
    ThreadPool* const fresh = new ThreadPool;
    if (current.compare_exchange_strong(pool, fresh)) return *fresh;
    delete fresh;
    return *pool;
  }

  // Calls work(0) here, and work(thread) on each other thread that is free before that returns.
  // So work(0) must leave nothing undone. Callers take turns.
  template <class Work>
  void share(int threads, Work work) {
    std::lock_guard turn(caller);
    grow(threads - 1);
    const int count = std::min<int>(threads - 1, workers.size());
    job = {[](void* context, int thread) { (*static_cast<Work*>(context))(thread); }, &work};
    for (int i = 0; i < count; ++i) {
      workers[i].state = kInvited;
      workers[i].waiter.wake();
    }
    work(0);
    for (int i = 0; i < count; ++i) {
      Worker& worker = workers[i];
      State invited = kInvited;
      if (!worker.state.compare_exchange_strong(invited, kIdle))
        finished.wait_until([&] { return worker.state == kIdle; });
    }
  }

 private:
  enum State { kIdle, kInvited, kWorking };

  struct alignas(64) Worker {
    std::atomic<State> state = kIdle;
    Waiter waiter;
  };

  void grow(size_t count) {
    while (workers.size() < count) {
      Worker& worker = workers.emplace_back();
      try {
        std::thread([this, &worker, thread = int(workers.size())] { serve(worker, thread); }).detach();
      } catch (const std::system_error&) {  // a limit on threads: those that exist do the work
        return workers.pop_back();
      }
    }
  }

  void serve(Worker& worker, int thread) {
    for (;;) {
      worker.waiter.wait_until([&] { return worker.state == kInvited; });
      State invited = kInvited;
      if (!worker.state.compare_exchange_strong(invited, kWorking)) continue;
      job.run(job.context, thread);
      worker.state = kIdle;
      finished.wake();
    }
  }

  static inline std::atomic<ThreadPool*> current = nullptr;
  __attribute__((used)) static inline const int forgets_at_fork = after_fork_in_child([] { current = nullptr; });

  std::mutex caller;
  std::deque<Worker> workers;
  Waiter finished;
  struct {
    void (*run)(void* context, int thread);
    void* context;
  } job;
};
