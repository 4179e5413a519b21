// For a sum across blocks, each block writes its partial sum to the workspace, and a second kernel
// adds them in a fixed order. Unlike atomics, that gives the same bits every time.
#pragma once

#include "storage.cuh"

namespace kstgp::gpu {

// A Region is a rectangle within a row-major result.
template <class T>
struct Region {
  StoredArray<T> array;
  Index first, pitch, rows, columns;
  bool accumulate;  // If this is set, a write adds to what is there.

  KSTGP_HOST_DEVICE Index size() const { return rows * columns; }

  KSTGP_INLINE void write(Index offset, double value) const {
    array.store(first + offset, T(accumulate ? value + array.load(first + offset) : value));
  }
};

// Writes the sum of partials [count, result.rows, result.columns].
template <class T>
void sum_partials(const T* partials, int count, const Region<T>& result, const Context& context);

// Gives a kernel the places for `count` partial sums. A single one goes straight to the result.
template <class T>
class PartialSums {
 public:
  // Returns how many elements of workspace the partial sums take.
  static Index workspace_size(Index count, Index size) { return count > 1 ? count * size : 0; }

  PartialSums(Region<T> result, int count, T* workspace)
      : result_(result), target_(result), count_(count) {
    if (count > 1) {
      target_ = {StoredArray<T>::of_compute_type(workspace),
                 0,
                 result.columns,
                 result.rows,
                 result.columns,
                 false};
    }
  }

  PartialSums(Region<T> result, int count, const Context& context)
      : PartialSums(
            result, count,
            allocate<T>(result.array.data ? workspace_size(count, result.size()) : 0, context)) {}

  KSTGP_HOST_DEVICE bool wanted() const { return result_.array.data != 0; }

  KSTGP_INLINE Region<T> operator[](int partial) const {
    Region<T> region = target_;
    region.first += partial * target_.size();
    return region;
  }

  // Adds up the partial sums. It must follow the kernel that writes them.
  void sum(const Context& context) const {
    if (count_ == 1 || !wanted()) return;
    sum_partials(reinterpret_cast<const T*>(target_.array.data), count_, result_, context);
  }

 private:
  Region<T> result_, target_;
  int count_;
};

// Returns how many partial sums of `size` elements fit in `bytes`.
template <class T>
Index partials_within(Index bytes, Index size) {
  return bytes / (std::max<Index>(size, 1) * Index(sizeof(T)));
}

// Returns the region that holds the gradient of some inputs' curves.
template <class T>
Region<T> curves_region(const EvaluateArgs& args, Range inputs, bool accumulate = false) {
  const Index pitch = field_count(args.points) * args.outputs;
  const StoredArray<T> array{args.grad_curves, Storage::kCompute};
  return {array, inputs.begin * pitch, pitch, inputs.size(), pitch, accumulate};
}

}  // namespace kstgp::gpu
