// Sums across blocks. Each block writes its share to the workspace, and a second kernel adds the
// shares in a fixed order: unlike atomics, that gives the same bits every time.
#pragma once

#include "storage.cuh"

namespace kstgp::gpu {

// A block of a row-major result.
template <class T>
struct Region {
  Stored<T> array;
  Index first, pitch, rows, columns;
  bool accumulate;  // adds to what is there

  KSTGP_HOST_DEVICE Index size() const { return rows * columns; }

  KSTGP_INLINE void write(Index offset, double value) const {
    array.store(first + offset, T(accumulate ? value + array.load(first + offset) : value));
  }
};

// Writes the sum of shares [count, result.rows, result.columns].
template <class T>
void sum_shares(const T* shares, int count, const Region<T>& result, const Context& context);

// Where a kernel writes `count` shares of a result. A single share goes straight to the result.
template <class T>
class Shares {
 public:
  // The elements of workspace that it takes.
  static Index room(Index count, Index size) { return count > 1 ? count * size : 0; }

  Shares(Region<T> result, int count, T* workspace)
      : result_(result), target_(result), count_(count) {
    if (count > 1) {
      target_ = {
          Stored<T>::plain(workspace), 0, result.columns, result.rows, result.columns, false};
    }
  }

  Shares(Region<T> result, int count, const Context& context)
      : Shares(result, count,
               allocate<T>(result.array.data ? room(count, result.size()) : 0, context)) {}

  KSTGP_HOST_DEVICE bool wanted() const { return result_.array.data != 0; }

  KSTGP_INLINE Region<T> operator[](int share) const {
    Region<T> region = target_;
    region.first += share * target_.size();
    return region;
  }

  // Call after the kernel that writes the shares.
  void sum(const Context& context) const {
    if (count_ == 1 || !wanted()) return;
    sum_shares(reinterpret_cast<const T*>(target_.array.data), count_, result_, context);
  }

 private:
  Region<T> result_, target_;
  int count_;
};

// The most shares of `size` elements that fit in `bytes`.
template <class T>
Index shares_within(Index bytes, Index size) {
  return bytes / (std::max<Index>(size, 1) * Index(sizeof(T)));
}

// The gradient of some inputs' curves.
template <class T>
Region<T> curves_region(const EvaluateArgs& args, Range inputs, bool accumulate = false) {
  const Index pitch = field_count(args.points) * args.outputs;
  const Stored<T> array{args.grad_curves, Storage::kCompute};
  return {array, inputs.begin * pitch, pitch, inputs.size(), pitch, accumulate};
}

}  // namespace kstgp::gpu
