// A vector of solved curves, and the blocks of rows that the exact loops work on. The lanes hold
// either different curves or copies of one, so every layout shares those loops.
#pragma once

#include "scratch.h"
#include "short_log_kernel.h"

#include "../math/solve.h"

namespace kstgp::KSTGP_TARGET {

// A loop takes at most this many vectors of rows, which is also its longest float32 sum.
constexpr int kBlock = 64;

// Vectors that lie `stride` elements apart: an array's column, or with a stride of 0 one vector.
template <class T>
struct Lines {
  T* data;
  Index stride;

  Lines(T* first, Index apart) : data(first), stride(apart) {}
  Lines(const Vec<T>* packed) : Lines(const_cast<T*>(packed->lanes()), kLanes<T>) {}

  // Every line holds this number in all its lanes.
  template <int Number>
  static KSTGP_INLINE Lines constant() {
    static typename Native<T>::Real lanes = T(Number) + typename Native<T>::Real{};
    return {reinterpret_cast<T*>(&lanes), 0};
  }

  KSTGP_INLINE Vec<T> load(int r) const { return Vec<T>::load(data + r * stride); }
  KSTGP_INLINE void store(int r, Vec<T> value) const { value.store(data + r * stride); }
  // The hardware does not follow a walk down one column after another.
  KSTGP_INLINE void prefetch_next_column(int r) const {
    __builtin_prefetch(data + r * stride + 64 / sizeof(T));
  }
};

// A loop writes `base + its result` to `target`, which may be the same lines.
template <class T>
struct Output {
  Lines<T> base, target;

  static KSTGP_INLINE Output set(Lines<T> lines) {
    return {Lines<T>::template constant<0>(), lines};
  }
  static KSTGP_INLINE Output add(Lines<T> lines) { return {lines, lines}; }
};

// What a backward loop gives for each row: the curves' slope, or that times the incoming gradient.
enum class RowResult { kSlope, kGradient };

template <class T>
using Fields = CurveFields<Vec<T>, kMaxPoints>;

// Where one input's curves, or their gradients, lie.
template <class T>
KSTGP_INLINE T* fields_of(const EvaluateArgs& args, Address base, Index input, Index output) {
  return pointer<T>(base) + input * field_count(args.points) * args.outputs + output;
}

template <class Source, class Target>
KSTGP_INLINE void copy_fields(const Source& source, Target& target, int points) {
  target.level = source.level, target.slope = source.slope;
  target.lengthscale = source.lengthscale, target.alpha = source.alpha;
  for (int j = 0; j < points; ++j) {
    target.centre[j] = source.centre[j], target.weight[j] = source.weight[j];
  }
}

// Calls visit(field, that member of each of the Fields).
template <class Visit, class... All>
KSTGP_INLINE void for_fields(int points, Visit visit, All&... all) {
  visit(kLevel, all.level...), visit(kSlope, all.slope...);
  visit(kLengthscale, all.lengthscale...), visit(kAlpha, all.alpha...);
  for (int j = 0; j < points; ++j) {
    visit(kCentres + j, all.centre[j]...), visit(kCentres + points + j, all.weight[j]...);
  }
}

template <class T>
struct Curve : Fields<T> {
  using V = Vec<T>;
  int points;
  bool cauchy;
  int order = 0;            // The loops evaluate its derivative of this order.
  Base base = Base::kNone;  // They add this function.

  // load(field) gives each field of args.h.
  template <class Load>
  KSTGP_INLINE Curve(const EvaluateArgs& args, Load load)
      : points(args.points), cauchy(args.cauchy), order(args.order), base(args.base) {
    this->level = load(kLevel);
    this->slope = load(kSlope);
    this->lengthscale = load(kLengthscale);
    this->alpha = load(kAlpha);
    for (int j = 0; j < points; ++j) {
      this->centre[j] = load(kCentres + j);
      this->weight[j] = load(kCentres + points + j);
    }
  }

  template <int Capacity>
  KSTGP_INLINE Curve(const CurveFields<V, Capacity>& solved, int count, bool is_cauchy)
      : points(count), cauchy(is_cauchy) {
    copy_fields(solved, *this, count);
  }

  // Lane l holds the curve of outputs.begin + l. Spare lanes repeat the first.
  static Curve across(const EvaluateArgs& args, Index input, Range outputs) {
    const T* fields = fields_of<T>(args, args.curves, input, outputs.begin);
    return Curve(args, [&](int field) {
      const T* source = fields + field * args.outputs;
      return V::load(source, outputs.size(), *source);
    });
  }

  // Every lane holds the same curve.
  static Curve single(const EvaluateArgs& args, Index input, Index output) {
    const T* fields = fields_of<T>(args, args.curves, input, output);
    return Curve(args, [&](int field) { return V(fields[field * args.outputs]); });
  }

  KSTGP_INLINE Kernel<V> kernel() const { return Kernel<V>::from(this->lengthscale, this->alpha); }

  KSTGP_INLINE V line(V x) const { return this->level + this->slope * (x - this->centre[0]); }
};

}  // namespace kstgp::KSTGP_TARGET
