// The core's threads. Whoever has a loop of tasks opens it here and works on it, and threads with
// nothing to do join in. Loops may be open side by side, or within the tasks of another. Nobody
// waits for a thread that has not joined, so there is no barrier across the pool.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <system_error>
#include <thread>

#include "system.h"

constexpr int kMostThreads = 512;

// The next loop is usually microseconds away, so a thread looks for a while before it sleeps.
class Patience {
 public:
  bool spin() const {
    std::this_thread::yield();  // to a decoder, or to the thread that is being waited for
    return std::chrono::steady_clock::now() < end;
  }

 private:
  std::chrono::steady_clock::time_point end = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
};

// One thread sleeps here until another thread makes its condition true.
class Sleeper {
 public:
  template <class Ready>
  void sleep_until(Ready ready) {
    std::unique_lock lock(mutex);
    asleep = true;
    woken.wait(lock, ready);
    asleep = false;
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

struct Loop {
  // Takes tasks until none is left. Each thread that joins has a seat of its own; the owner has 0.
  void (*work)(void* context, int seat, int thread);
  void* context;
  int seats;
  int threads;       // only threads with a lower number may join
  const void* call;  // the call from Python that the loop is part of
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

  // Returns when every task is done. The pool's threads are numbered from 1, and every caller from
  // outside is 0. With `has_loops_within`, the owner helps with those while it waits.
  void run(const Loop& loop, int thread, bool has_loops_within) {
    grow(loop.threads);
    Slot* const slot = open(loop);
    loop.work(loop.context, 0, thread);
    if (!slot) return;
    slot->state &= ~kOpen;
    const auto done = [=] { return slot->state == kTaken; };
    for (Patience patience; !done();) {
      const uint64_t seen = openings;
      if (has_loops_within && help(thread, loop.call)) {
        patience = {};
      } else if (!patience.spin()) {
        if (has_loops_within) idle_owner = slot;
        slot->owner.sleep_until([&] { return done() || (has_loops_within && openings != seen); });
        patience = {};
      }
    }
    slot->state = 0;
  }

 private:
  static constexpr uint32_t kOpen = 1u << 30, kTaken = 1u << 31;  // the lower bits count visitors

  struct alignas(64) Slot {
    std::atomic<uint32_t> state = 0;
    std::atomic<int> next_seat = 0;
    Loop loop;
    Sleeper owner;
  };

  // Null if there are so many loops that the owner must work alone.
  Slot* open(const Loop& loop) {
    for (int index = 0; index < kMostThreads; ++index) {
      Slot& slot = slots[index];
      uint32_t free = 0;
      if (slot.state != free || !slot.state.compare_exchange_strong(free, kTaken)) continue;
      for (int used = slots_used; used <= index && !slots_used.compare_exchange_weak(used, index + 1);) {
      }
      slot.loop = loop;
      slot.next_seat = 1;
      slot.state = kTaken | kOpen;
      ++openings;
      if (Slot* const idle = idle_owner ? idle_owner.exchange(nullptr) : nullptr) idle->owner.wake();
      wake_one(loop.threads);
      return &slot;
    }
    return nullptr;
  }

  // Works on one open loop, of `call` unless that is null. Returns whether there was one.
  bool help(int thread, const void* call) {
    const int used = slots_used;
    for (int step = 0; step < used; ++step) {
      Slot& slot = slots[(thread + step) % used];
      uint32_t state = slot.state;
      while (state & kOpen && !slot.state.compare_exchange_weak(state, state + 1)) {
      }
      if (!(state & kOpen)) continue;
      const Loop& loop = slot.loop;
      const bool joins = thread < loop.threads && (!call || call == loop.call);
      if (joins) {
        const int seat = slot.next_seat++;
        if (seat + 1 >= loop.seats) slot.state &= ~kOpen;
        // Each wakes two more, so that the owner need not wake them all.
        for (int more = std::min(2, loop.seats - 2 * seat); more > 0; --more) wake_one(loop.threads);
        if (seat < loop.seats) loop.work(loop.context, seat, thread);
        slot.state &= ~kOpen;
      }
      if (--slot.state == kTaken) slot.owner.wake();
      if (joins) return true;
    }
    return false;
  }

  void wake_one(int threads) {
    for (int word = 0; word * 64 < threads; ++word)
      while (const uint64_t bits = sleeping[word]) {
        const uint64_t lowest = bits & -bits;
        const int thread = word * 64 + __builtin_ctzll(bits);
        if (thread >= threads) return;
        if (sleeping[word].fetch_and(~lowest) & lowest) return workers[thread].wake();
      }
  }

  void serve(int thread) {
    std::atomic<uint64_t>& word = sleeping[thread / 64];
    const uint64_t bit = uint64_t(1) << thread % 64;
    uint64_t seen = 0;
    for (Patience patience;;) {
      if (const uint64_t now = openings; now != seen) {
        seen = now;
        while (help(thread, nullptr)) patience = {};
      }
      if (patience.spin()) continue;
      word |= bit;
      if (openings == seen) workers[thread].sleep_until([&] { return !(word & bit); });
      if (!(word.fetch_and(~bit) & bit)) patience = {};
    }
  }

  void grow(int threads) {
    if (started >= threads) return;
    std::lock_guard lock(growing);
    try {
      for (; started < threads; ++started) std::thread([this, thread = int(started)] { serve(thread); }).detach();
    } catch (const std::system_error&) {  // a limit on threads: those that exist do the work
    }
  }

  static inline std::atomic<ThreadPool*> current = nullptr;
  __attribute__((used)) static inline const int forgets_at_fork = after_fork_in_child([] { current = nullptr; });

  Slot slots[kMostThreads];
  Sleeper workers[kMostThreads];
  alignas(64) std::atomic<uint64_t> openings = 0;
  alignas(64) std::atomic<uint64_t> sleeping[kMostThreads / 64] = {};
  std::atomic<Slot*> idle_owner = nullptr;  // the last that fell asleep and could help
  std::atomic<int> slots_used = 0, started = 1;
  std::mutex growing;
};
