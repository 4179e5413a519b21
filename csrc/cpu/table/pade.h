// Curves on evenly spaced nodes, at under half the cost of fitted_loops.h.
//
// Only one node in each run of eight takes a log2 and an exp2. Its neighbours follow from
//   k(next) / k(this) = ((1 - s) / (1 + s))^alpha,   s = (z_next - z_this) / (2 + z_next + z_this),
// whose [2/2] Pade form in t = 2 alpha s is (1 - t/2 + b t^2) / (1 + t/2 + b t^2), with
// b = (1 - alpha^-2) / 12. That is exact for alpha = 1 and 2, and within t^5 / 720 for large alpha;
// the grid's spacing keeps t small wherever k is not.
#pragma once

#include "grid.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kAnchor = 3;  // the node of a run that is computed directly

class PadeRuns {
 public:
  using V = Vec<float>;

  PadeRuns(const Curve<float>& curve, float spacing) : curve_(curve), kernel_(curve.kernel()) {
    const V step = spacing / curve.lengthscale;
    const V inverse_alpha = 1.0f / curve.alpha;
    per_distance_ = step / curve.lengthscale;
    per_node_ = step * step;
    flat_ = 1.0f + kernel_.scale * (0.25f * spacing * spacing);
    bend_ = 0.5f * inverse_alpha / per_node_;
    pade_ = (1.0f - inverse_alpha * inverse_alpha) * (1.0f / 12);
    // Further out the ratio is 1, or k has underflowed, and the squares below would overflow.
    farthest_ = at_most(1e7f * step * at_most(curve.alpha, 1.0f), 1e7f);
  }

  // y[m] = curve(x[m]), for whole runs of nodes x.
  KSTGP_LOOP void evaluate(const V* x, V* y, int nodes) const {
    for_chunks(x, nodes, [&](Range chunk, const V* d, const V* k) {
      for (Index first = chunk.begin; first < chunk.end; first += kPadeRun) {
        V sums[kPadeRun];
        KSTGP_UNROLL for (int m = 0; m < kPadeRun; ++m) sums[m] = curve_.line(x[first + m]);
        for (int j = 0; j < curve_.points; ++j, ++d, ++k) {
          walk(*d, *k * curve_.weight[j], [&](int m, V term) { sums[m] += term; });
        }
        KSTGP_UNROLL for (int m = 0; m < kPadeRun; ++m) y[first + m] = sums[m];
      }
    });
  }

  // Adds the gradient of the curve's fields but the kernel's, and sets the slopes at the nodes.
  KSTGP_LOOP void add_gradient(GradientSum<float>& sum, const V* x, const V* g, V* slopes,
                               int nodes) const {
    const int points = curve_.points;
    const Kernel<V> kernel = kernel_;
    const V inverse_square = 1.0f / (curve_.lengthscale * curve_.lengthscale);
    for_chunks(x, nodes, [&](Range chunk, const V* d, const V* k) {
      sum.add([&](Fields<float>& sums) {
        line_gradient(curve_, x + chunk.begin, g + chunk.begin, slopes + chunk.begin, chunk.size(),
                      sums);
        for (int j = 0; j < points; ++j) {
          const V steepness = curve_.weight[j] * inverse_square, centre = curve_.centre[j];
          V values[kBlock];
          for (Index first = 0, r = j; first < chunk.size(); first += kPadeRun, r += points) {
            walk(d[r], k[r], [&](int m, V value) { values[first + m] = value; });
          }
          using P = Vec<float, kInterleave>;
          V by_weight(0), by_centre(0);
          for (Index m = chunk.begin; m < chunk.end; m += kInterleave) {
            const P value = P::load(values + (m - chunk.begin));
            const P pulled =
                repeat<kInterleave>(kernel).pull(P::load(x + m) - P::repeat(centre)) * value;
            (P::load(slopes + m) - P::repeat(steepness) * pulled).store(slopes + m);
            by_weight += dot_parts(P::load(g + m), value);
            by_centre += dot_parts(P::load(g + m), pulled);
          }
          sums.weight[j] = by_weight, sums.centre[j] = by_centre * steepness;
        }
        sums.centre[0] -= curve_.slope * sums.level;
      });
    });
  }

 private:
  // Visits up to kBlock nodes with their anchors' distances and kernel values, [runs, points].
  template <class Visit>
  KSTGP_INLINE void for_chunks(const V* x, int nodes, Visit visit) const {
    const int runs = smaller(kBlock / kPadeRun, kAnchorRoom / curve_.points);
    for_pieces({0, nodes}, runs * kPadeRun, [&](Range chunk) {
      V d[kAnchorRoom + kInterleave], k[kAnchorRoom + kInterleave];
      int count = 0;
      for (Index first = chunk.begin; first < chunk.end; first += kPadeRun) {
        for (int j = 0; j < curve_.points; ++j) d[count++] = x[first + kAnchor] - curve_.centre[j];
      }
      Vec<float, kInterleave>(0).store(d + count);
      kernel_values(kernel_, d, k, count);
      visit(chunk, d, k);
    });
  }

  // Calls visit(m, value) over a run, given its anchor's distance and any multiple of its k.
  // With t = v / e, where v = spacing d / lengthscale^2 and e = 1 + (z_next + z_this) / 2 are taken
  // midway between two nodes, a step costs one division.
  template <class Visit>
  KSTGP_INLINE void walk(V distance, V anchor, Visit visit) const {
    const V at_anchor = at_least(at_most(distance * per_distance_, farthest_), -farthest_);
    const auto change = [&](V v, float direction) __attribute__((always_inline)) {
      const V square = v * v;
      const V e = square * bend_ + flat_;
      const V product = v * e;
      return product / (e * e + (product * (0.5f * direction) + square * pade_));
    };
    visit(kAnchor, anchor);
    V ahead = at_anchor + 0.5f * per_node_, behind = at_anchor - 0.5f * per_node_;
    V right = anchor, left = anchor;
    KSTGP_UNROLL for (int step = 1; step < kPadeRun - kAnchor; ++step) {
      right -= right * change(ahead, 1);
      visit(kAnchor + step, right);
      ahead += per_node_;
      if (step > kAnchor) continue;
      left += left * change(behind, -1);
      visit(kAnchor - step, left);
      behind -= per_node_;
    }
  }

  static constexpr int kAnchorRoom = 2 * kMaxPoints;
  const Curve<float>& curve_;
  Kernel<V> kernel_;
  V per_distance_, per_node_, flat_, bend_, pade_, farthest_;
};

}  // namespace kstgp::KSTGP_TARGET
