// Lets the tiles of several threads add to one array.
#pragma once

#include <cstring>

#include "partition.h"
#include "team.h"

namespace kstgp::cpu {

// An array [outer, middle, inner] that tiles add to. Tiles that overlap in it get a copy each, and
// the copies are added in a fixed order, so no result depends on timing.
class Accumulator {
 public:
  Accumulator(Address array, int copies, Dtype dtype, Index outer, Index middle, Index inner)
      : array_(array),
        copies_(copies),
        element_bytes_(element_bytes(dtype)),
        middle_(middle),
        inner_(inner),
        size_(outer * middle * inner) {
    if (copies <= 1) return;
    extra_ = allocate((copies - 1) * size_ * element_bytes_);
    if (!extra_) throw std::bad_alloc();
  }

  // Zeroes a tile's part of its copy, and returns that copy.
  Address open(int copy, Range outer, Range inner) const {
    if (!copies_ || !size_) return array_;
    char* base = address(copy);
    const Index first = outer.begin * middle_, last = outer.end * middle_;
    const Index lines = inner.size() == inner_ ? last - first : 1;  // cleared by one memset
    for (Index line = first; line < last; line += lines) {
      std::memset(base + (line * inner_ + inner.begin) * element_bytes_, 0,
                  lines * inner.size() * element_bytes_);
    }
    return reinterpret_cast<Address>(base);
  }

  void add_copies(int tasks) const {
    if (copies_ <= 1) return;
    run_tasks(tasks, [&](int task, ScratchBlock) {
      const Range part = share(size_, task, tasks, 16);
      element_bytes_ == 4 ? add_copies<float>(part) : add_copies<double>(part);
    });
  }

 private:
  char* address(int copy) const {
    return copy ? extra_.get() + (copy - 1) * size_ * element_bytes_
                : reinterpret_cast<char*>(array_);
  }

  template <class T>
  void add_copies(Range part) const {
    T* total = reinterpret_cast<T*>(address(0));
    for (int copy = 1; copy < copies_; ++copy) {
      const T* partial = reinterpret_cast<const T*>(address(copy));
      for (Index k = part.begin; k < part.end; ++k) total[k] += partial[k];
    }
  }

  Address array_;
  int copies_;
  Index element_bytes_, middle_, inner_, size_;
  Memory extra_;
};

}  // namespace kstgp::cpu
