// Kernel tails underflow all the time, and denormals are slow on x86, so the kernels flush them.
#pragma once

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace kstgp::cpu {

// Sets this thread's floating-point mode, and restores the earlier one at the end of the scope.
class DenormalMode {
 public:
  explicit DenormalMode(unsigned mode) : saved_(current()) { set(mode); }
  ~DenormalMode() { set(saved_); }

  static unsigned flushing() { return current() | 0x8040; }

#if defined(__SSE2__)
  static unsigned current() { return _mm_getcsr(); }
  static void set(unsigned mode) { _mm_setcsr(mode); }
#else
  static unsigned current() { return 0; }
  static void set(unsigned) {}
#endif

 private:
  unsigned saved_;
};

}  // namespace kstgp::cpu
