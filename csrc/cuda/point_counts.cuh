// These types serve kernels in which one thread holds all of a curve's points.
#pragma once

#include "../args.h"

namespace kstgp::gpu {

template <class Real, int Capacity>
struct PointCount {
  using T = Real;
  static constexpr int kCapacity = Capacity;
  // There are exactly Capacity points, so loops unroll and arrays stay in registers.
  static constexpr bool kFixed = Capacity < kMaxPoints;

  static constexpr int points(int runtime_points) { return kFixed ? Capacity : runtime_points; }
};

template <class Visit>
void for_point_count(Dtype dtype, int points, Visit visit) {
  if (dtype == Dtype::kFloat64) return visit(PointCount<double, kMaxPoints>());
  if (points == 4) return visit(PointCount<float, 4>());
  if (points == 6) return visit(PointCount<float, 6>());
  if (points == 8) return visit(PointCount<float, 8>());
  visit(PointCount<float, kMaxPoints>());
}

}  // namespace kstgp::gpu
