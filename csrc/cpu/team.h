// Runs numbered tasks on OpenMP threads, each with its scratch block.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include <pthread.h>
#include <sys/mman.h>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

#include "kernels.h"

namespace kstgp::cpu {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<char, Free>;

inline Memory allocate(std::size_t bytes) {
  return Memory(static_cast<char*>(std::aligned_alloc(64, (bytes + 63) / 64 * 64)));
}

// Kernel tails underflow all the time, and denormals are slow on x86. The caller's setting comes
// back afterwards.
class FlushDenormals {
#if defined(__SSE2__)
 public:
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};

// OpenMP's threads do not survive a fork, and a child that asks for them hangs.
inline std::atomic<bool> in_forked_child{false};
inline const int fork_handler = pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

// A thread keeps its block, since fresh pages cost more than a small call. Only the pages that a
// kernel touches become resident.
inline ScratchBlock thread_scratch(int tasks) {
  constexpr std::size_t kLargest = std::size_t{48} << 20, kShared = std::size_t{192} << 20;
  thread_local Memory memory;
  if (!memory) {
    constexpr std::size_t kHugePage = std::size_t{2} << 20;
    memory.reset(static_cast<char*>(std::aligned_alloc(kHugePage, kLargest)));
#ifdef MADV_HUGEPAGE
    // The table's panels are read in random order; small pages would collide in the cache and TLB.
    if (memory) madvise(memory.get(), kLargest, MADV_HUGEPAGE);
#endif
  }
  return {memory.get(), std::clamp(kShared / tasks / 64 * 64, kSmallestScratch, kLargest)};
}

// The results depend on the number of tasks alone, never on which thread ran which.
template <class Task>
void run_tasks(int tasks, Task task) {
  std::atomic<bool> out_of_memory{false};
  const auto run = [&](int index) {
    [[maybe_unused]] const FlushDenormals flush;
    const ScratchBlock scratch = thread_scratch(tasks);
    if (scratch.data) task(index, scratch);
    if (!scratch.data) out_of_memory = true;
  };
  if (tasks == 1 || in_forked_child) {
    for (int index = 0; index < tasks; ++index) run(index);
  } else {
#ifdef _OPENMP
#pragma omp parallel for num_threads(tasks) schedule(static, 1)
#endif
    for (int index = 0; index < tasks; ++index) run(index);
  }
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace kstgp::cpu
