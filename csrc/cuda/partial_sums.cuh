// Sums across blocks. Each block writes its partial to the workspace, and a second kernel adds the
// partials in a fixed order: unlike atomics, that gives the same bits every time.
#pragma once

#include "storage.cuh"

namespace kstgp::gpu {

// A block of a row-major result.
template <class T>
struct Region {
  StoredArray<T> array;
  Index first, pitch, rows, columns;
  bool accumulate;  // adds to what is there

  KSTGP_HOST_DEVICE Index size() const { return rows * columns; }

  KSTGP_INLINE void write(Index offset, double value) const {
    array.store(first + offset, T(accumulate ? value + array.load(first + offset) : value));
  }
};

// Writes the sum of partials [count, result.rows, result.columns].
template <class T>
void sum_partials(const T* partials, int count, const Region<T>& result, const Context& context);

// Where a kernel writes `count` partials of a result. A single partial goes straight to the result.
template <class T>
class PartialSums {
 public:
  // The elements of workspace that it takes.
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

  // Call after the kernel that writes the partials.
  void sum(const Context& context) const {
    if (count_ == 1 || !wanted()) return;
    sum_partials(reinterpret_cast<const T*>(target_.array.data), count_, result_, context);
  }

 private:
  Region<T> result_, target_;
  int count_;
};

// The most partials of `size` elements that fit in `bytes`.
template <class T>
Index partials_within(Index bytes, Index size) {
  return bytes / (std::max<Index>(size, 1) * Index(sizeof(T)));
}

// The gradient of some inputs' curves.
template <class T>
Region<T> curves_region(const EvaluateArgs& args, Range inputs, bool accumulate = false) {
  const Index pitch = field_count(args.points) * args.outputs;
  const StoredArray<T> array{args.grad_curves, Storage::kCompute};
  return {array, inputs.begin * pitch, pitch, inputs.size(), pitch, accumulate};
}

}  // namespace kstgp::gpu
