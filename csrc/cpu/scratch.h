// A bump allocator over one thread's scratch block. Passing it by value frees on return.
#pragma once

#include "kernels.h"
#include "simd.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace kstgp::KSTGP_TARGET {

using cpu::Range;
using cpu::Tile;

class Scratch {
 public:
  explicit Scratch(cpu::ScratchBlock block) : next_(block.data), left_(block.bytes) {}

  Index left() const { return left_; }

  template <class T>
  T* take(Index count) {
    const Index wanted = count * sizeof(T), bytes = ceil_div(wanted, 64) * 64 + kGuardBytes;
    if (bytes > left_) __builtin_trap();  // Kernels size their blocks by left().
    T* taken = reinterpret_cast<T*>(next_);
#ifdef __SANITIZE_ADDRESS__
    __asan_poison_memory_region(next_, bytes);
    __asan_unpoison_memory_region(next_, wanted);
#endif
    next_ += bytes;
    left_ -= bytes;
    return taken;
  }

 private:
  // Lets AddressSanitizer see an overrun, and staggers the arrays in the cache.
  static constexpr Index kGuardBytes = 64;

  char* next_;
  Index left_;
};

// Calls visit(piece) on consecutive pieces of `range`, each of at most `size`.
template <class Visit>
KSTGP_INLINE void for_pieces(Range range, Index size, Visit visit) {
  for (Index begin = range.begin; begin < range.end; begin += size) {
    visit(Range{begin, smaller(begin + size, range.end)});
  }
}

template <class T>
KSTGP_INLINE T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// Asks for memory that will soon be needed, as far as the level-2 cache. It may lie out of bounds.
KSTGP_INLINE void prefetch_bytes(const void* first, Index bytes) {
  for (Index k = 0; k < bytes; k += 64)
    __builtin_prefetch(static_cast<const char*>(first) + k, 0, 2);
}

}  // namespace kstgp::KSTGP_TARGET
