// The exact inner loops: a vector of curves applied to a block of vectors of inputs. The lanes hold
// either different curves or copies of one, so every layout shares these loops.
#pragma once

#include "scratch.h"
#include "vector_math.h"

#include "../math/solve.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kBlock = 64;      // vectors per call; also the longest plain float32 sum
constexpr int kInterleave = 4;  // dependency chains in flight

template <int K>
struct Parts {
  static constexpr int kCount = K;
};

// Calls visit(first, Parts<K>) over [0, count), kInterleave vectors at a time where it can.
template <class Visit>
KSTGP_INLINE void for_packs(int count, Visit visit) {
  int first = 0;
  for (; first + kInterleave <= count; first += kInterleave) visit(first, Parts<kInterleave>{});
  for (; first < count; ++first) visit(first, Parts<1>{});
}

#define KSTGP_PACK_LAMBDA(first, parts) [&](int first, auto parts) __attribute__((always_inline))

template <class P, class T>
KSTGP_INLINE Kernel<P> repeat(const Kernel<Vec<T>>& kernel) {
  return {P::repeat(kernel.scale), P::repeat(kernel.minus_alpha), P::repeat(kernel.log_limit)};
}

// Where one input's curves, or their gradients, lie.
template <class T>
KSTGP_INLINE T* fields_of(const EvaluateArgs& args, Address base, Index input, Index output) {
  return pointer<T>(base) + input * field_count(args.points) * args.outputs + output;
}

template <class T>
struct Curve : CurveFields<Vec<T>, kMaxPoints> {
  using V = Vec<T>;
  int points;
  Kernel<V> kernel;

  // Lane l holds the curve of outputs.begin + l. Spare lanes repeat the first.
  static Curve across(const EvaluateArgs& args, Index input, Range outputs) {
    const T* fields = fields_of<T>(args, args.curves, input, outputs.begin);
    return Curve(args.points, [&](int field) {
      const T* source = fields + field * args.outputs;
      return V::load(source, outputs.size(), *source);
    });
  }

  // Every lane holds the same curve.
  static Curve single(const EvaluateArgs& args, Index input, Index output) {
    const T* fields = fields_of<T>(args, args.curves, input, output);
    return Curve(args.points, [&](int field) { return V(fields[field * args.outputs]); });
  }

  // log[r] = log2(1 + z) between x[r] and centre j. A pass of its own halves the dependency chain.
  void log_bases(int j, const V* x, V* log, int count) const {
    const Kernel<V> local = kernel;
    const V centre = this->centre[j];
    for_packs(
        count, KSTGP_PACK_LAMBDA(r, parts) {
          using P = Vec<T, parts.kCount>;
          repeat<P>(local).log_base(P::load(x + r) - P::repeat(centre)).store(log + r);
        });
  }

  // k[r] = kernel(d[r]). Both arrays have room for whole packs, and d is defined throughout.
  KSTGP_LOOP void kernel_values(const V* d, V* k, int count) const {
    using P = Vec<T, kInterleave>;
    const Kernel<P> local = repeat<P>(kernel);
    for (int r = 0; r < count; r += kInterleave) local.log_base(P::load(d + r)).store(k + r);
    for (int r = 0; r < count; r += kInterleave) local.from_log(P::load(k + r)).store(k + r);
  }

  KSTGP_INLINE V line(V x) const { return this->level + this->slope * (x - this->centre[0]); }

  // y[r] = curve(x[r]), for count <= kBlock.
  void evaluate(const V* x, V* y, int count) const {
    const Kernel<V> local = kernel;
    V log[kBlock];
    for (int r = 0; r < count; ++r) y[r] = line(x[r]);
    for (int j = 0; j < points; ++j) {
      log_bases(j, x, log, count);
      const V weight = this->weight[j];
      for_packs(
          count, KSTGP_PACK_LAMBDA(r, parts) {
            using P = Vec<T, parts.kCount>;
            const P k = repeat<P>(local).from_log(P::load(log + r));
            (P::load(y + r) + P::repeat(weight) * k).store(y + r);
          });
    }
  }

 private:
  template <class Load>
  KSTGP_INLINE Curve(int count, Load load) : points(count) {
    this->level = load(kLevel);
    this->slope = load(kSlope);
    this->lengthscale = load(kLengthscale);
    this->alpha = load(kAlpha);
    for (int j = 0; j < points; ++j) {
      this->centre[j] = load(kCentres + j);
      this->weight[j] = load(kCentres + points + j);
    }
    kernel = Kernel<V>::from(this->lengthscale, this->alpha);
  }
};

// Kahan's sum. The solve multiplies any rounding in a curve's gradient by up to 1 / noise.
template <class V>
struct CompensatedSum {
  V total, lost;

  KSTGP_INLINE void clear() { total = lost = V(0); }

  KSTGP_INLINE void add(V term) {
    const V corrected = term - lost;
    const V next = total + corrected;
    lost = (next - total) - corrected;
    total = next;
  }
};

// Gathers the gradient of a Curve's fields over blocks of rows.
template <class T>
class CurveGradient {
 public:
  using V = Vec<T>;

  CurveGradient(const EvaluateArgs& args, const Curve<T>& curve)
      : args_(args),
        curve_(curve),
        inverse_square_(T(1) / (curve.lengthscale * curve.lengthscale)) {
    for (int field = 0; field < field_count(curve.points); ++field) sums_[field].clear();
  }

  // Adds the rows x with incoming gradients g, and sets slopes[r] = curve'(x[r]).
  void add(const V* x, const V* g, V* slopes, int count) {
    add_line(x, g, slopes, count);
    for (int j = 0; j < curve_.points; ++j) {
      if (args_.kernel_grads) {
        add_point<true>(j, x, g, slopes, count);
      } else {
        add_point<false>(j, x, g, slopes, count);
      }
    }
  }

  // The line's part of add().
  KSTGP_INLINE void add_line(const V* x, const V* g, V* slopes, int count) {
    V level(0), slope(0);
    for (int r = 0; r < count; ++r) {
      level += g[r];
      slope += g[r] * (x[r] - curve_.centre[0]);
      slopes[r] = curve_.slope;
    }
    sums_[kLevel].add(level);
    sums_[kSlope].add(slope);
  }

  // Point j adds -steepness k pull to the curve's slope.
  KSTGP_INLINE V steepness(int j) const { return curve_.weight[j] * inverse_square_; }

  // Takes point j's sums over some rows: of g k, and of g k pull.
  KSTGP_INLINE void add_sums(int j, V by_weight, V by_centre) {
    sums_[kCentres + j].add(by_centre * steepness(j));
    sums_[kCentres + curve_.points + j].add(by_weight);
  }

  // For Curve::across.
  void store_across(Index input, Range outputs) const {
    store(input, outputs.begin, [&](V grad, T* target) { grad.add_to(target, outputs.size()); });
  }

  // For Curve::single.
  void store_single(Index input, Index output) const {
    store(input, output, [](V grad, T* target) { *target += sum_lanes(grad); });
  }

 private:
  template <bool KernelGrads>
  void add_point(int j, const V* x, const V* g, V* slopes, int count) {
    V log[kBlock];
    curve_.log_bases(j, x, log, count);
    const Kernel<V> local = curve_.kernel;
    const V centre = curve_.centre[j];
    const V steepness = this->steepness(j);
    V by_weight(0), by_centre(0), by_lengthscale(0), by_alpha(0);
    for_packs(
        count, KSTGP_PACK_LAMBDA(r, parts) {
          using P = Vec<T, parts.kCount>;
          const Kernel<P> kernel = repeat<P>(local);
          const P d = P::load(x + r) - P::repeat(centre);
          const P pull = kernel.pull(d);
          const P k = kernel.from_log(P::load(log + r));
          const P incoming = P::load(g + r), pulled = pull * k;
          (P::load(slopes + r) - P::repeat(steepness) * pulled).store(slopes + r);
          by_weight += dot_parts(incoming, k);
          by_centre += dot_parts(incoming, pulled);
          if constexpr (KernelGrads) {
            by_lengthscale += dot_parts(incoming, pulled * d);
            by_alpha += dot_parts(incoming, k * kernel.gap(d, pull, P::load(log + r)));
          }
        });
    add_sums(j, by_weight, by_centre);
    if constexpr (KernelGrads) {
      sums_[kLengthscale].add(by_lengthscale * steepness / curve_.lengthscale);
      sums_[kAlpha].add(-by_alpha * curve_.weight[j]);
    }
  }

  template <class Add>
  KSTGP_INLINE void store(Index input, Index output, Add add) const {
    if (!args_.grad_curves) return;
    T* fields = fields_of<T>(args_, args_.grad_curves, input, output);
    for (int field = 0; field < field_count(curve_.points); ++field) {
      V grad = sums_[field].total;
      if (field == kCentres) grad -= curve_.slope * sums_[kLevel].total;  // The line's origin.
      add(grad, fields + field * args_.outputs);
    }
  }

  const EvaluateArgs& args_;
  const Curve<T>& curve_;
  V inverse_square_;
  CompensatedSum<V> sums_[field_count(kMaxPoints)];
};

}  // namespace kstgp::KSTGP_TARGET
