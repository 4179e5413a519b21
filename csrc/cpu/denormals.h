// Kernel tails underflow all the time, and denormals are slow on x86, so the kernels flush them.
// The solve relies on that to refuse a denormal lengthscale.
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

#if defined(__SSE2__)
  static unsigned flushing() { return current() | 0x8040; }
  static unsigned current() { return _mm_getcsr(); }
  static void set(unsigned mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static unsigned flushing() { return current() | 1u << 24; }
  static unsigned current() {
    unsigned long mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(unsigned long mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static unsigned flushing() { return 0; }
  static unsigned current() { return 0; }
  static void set(unsigned) {}
#endif

 private:
  unsigned saved_;
};

}  // namespace kstgp::cpu
