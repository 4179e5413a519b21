// Runs numbered tasks on OpenMP threads, each with its scratch block.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>

#include <pthread.h>
#include <sys/mman.h>

#include "interruption.h"
#include "kernels.h"

#ifdef KSTGP_HAS_OPENMP
// GNU's entry points, which LLVM's and Intel's runtimes have too, so they reach whichever torch
// loaded. Clang's pragmas would bring a second runtime, whose threads would fight with torch's.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
}
#endif

namespace kstgp::cpu {

// Calls body(thread, threads) on each thread of a team, which may be smaller than was wanted.
template <class Body>
void on_team([[maybe_unused]] int wanted, Body body) {
#ifdef KSTGP_HAS_OPENMP
  const auto enter = [](void* data) {
    (*static_cast<Body*>(data))(omp_get_thread_num(), omp_get_num_threads());
  };
  GOMP_parallel(enter, &body, wanted, 0);
#else
  body(0, 1);
#endif
}

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<char, Free>;

inline Memory allocate(std::size_t bytes) {
  return Memory(static_cast<char*>(std::aligned_alloc(64, (bytes + 63) / 64 * 64)));
}

// OpenMP's threads do not survive a fork, and a child that asks for them hangs.
inline std::atomic<bool> in_forked_child{false};
inline const int fork_handler = pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

// A thread keeps its scratch memory, since fresh pages cost more than a small call. Only the pages
// that a kernel touches become resident. A task borrows it, so that a signal handler which calls a
// layer in the middle of a kernel gets memory of its own.
class BorrowedScratch {
 public:
  BorrowedScratch() : memory_(std::move(kept_)) {
    if (memory_) return;
    constexpr std::size_t kHugePage = std::size_t{2} << 20;
    memory_.reset(static_cast<char*>(std::aligned_alloc(kHugePage, kLargest)));
    if (!memory_) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    // The table's panels are read in random order; small pages would collide in the cache and TLB.
    madvise(memory_.get(), kLargest, MADV_HUGEPAGE);
#endif
  }
  ~BorrowedScratch() { kept_ = std::move(memory_); }

  ScratchBlock block(int tasks) const {
    return {memory_.get(), std::clamp(kShared / tasks / 64 * 64, kSmallestScratch, kLargest)};
  }

 private:
  static constexpr std::size_t kLargest = std::size_t{48} << 20, kShared = std::size_t{192} << 20;
  static inline thread_local Memory kept_;
  Memory memory_;
};

// The task that this thread is running, for report_progress.
class TaskProgress {
 public:
  explicit TaskProgress(Interruption& call) : call_(call), outer_(std::exchange(current_, this)) {}
  ~TaskProgress() { current_ = outer_; }

  static void add(Index kernel_values) {
    TaskProgress& task = *current_;
    if ((task.since_poll_ += kernel_values) < kValuesPerPoll) return;
    task.since_poll_ = 0;
    task.call_.poll();
  }

 private:
  static constexpr Index kValuesPerPoll = 1 << 20;  // It makes reading the clock cost nothing.
  static inline thread_local TaskProgress* current_ = nullptr;
  Interruption& call_;
  TaskProgress* outer_;
  Index since_poll_ = 0;
};

// The results depend on the number of tasks alone, never on which thread ran which.
template <class Task>
void run_tasks(int tasks, Task task) {
  Interruption call;
  std::atomic<int> unfinished{tasks};
  // No exception may leave an OpenMP region.
  const auto guarded = [&](auto action) {
    try {
      action();
    } catch (const std::exception&) {
      call.fail(std::current_exception());
    } catch (Interruption::Stopped) {
    }
  };
  const auto run = [&](int index) {
    guarded([&] {
      const DenormalMode flush(DenormalMode::flushing());
      TaskProgress progress(call);
      task(index, BorrowedScratch().block(tasks));
    });
    --unfinished;
  };
  if (tasks == 1 || in_forked_child) {
    for (int index = 0; index < tasks; ++index) run(index);
  } else {
    on_team(tasks, [&](int thread, int threads) {
      for (int index = thread; index < tasks; index += threads) run(index);
      guarded([&] { call.listen_until(unfinished); });
    });
  }
  call.rethrow();
}

// So many tasks take whole members, by alone(member, scratch). Those that are left over go to
// together(member), which may use all threads.
template <class Alone, class Together>
void share_members(Index members, int tasks, Alone alone, Together together) {
  const Index whole = members - members % tasks;
  run_tasks(tasks, [&](int task, ScratchBlock scratch) {
    for (Index member = task; member < whole; member += tasks) alone(member, scratch);
  });
  for (Index member = whole; member < members; ++member) together(member);
}

}  // namespace kstgp::cpu
