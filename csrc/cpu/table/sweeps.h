// The table method's work for each row. A sweep walks one input's sorted rows, with the cubics of
// the present cell in registers for a panel of Width vectors of outputs.
#pragma once

#include "../interleave.h"
#include "sort.h"
#include "stencil.h"

namespace kstgp::KSTGP_TARGET {

// The cubics of this many vectors fill half of AVX-512's and NEON's registers.
constexpr int kWidestPanel = 4;

// One input's values at the nodes, or their gradients, as [vectors of a panel, room].
struct NodeValues {
  Floats* data;
  Index room;

  KSTGP_INLINE Floats* of(int vector) const { return data + vector * room; }
};

// What a sweep multiplies each row of a block by.
struct RowFactors {
  const float* factors;

  KSTGP_INLINE Floats times(Index row, Floats value) const { return Floats(factors[row]) * value; }
};

struct NoFactors {
  KSTGP_INLINE Floats times(Index, Floats value) const { return value; }
};

// Turns a width of 1 to kWidestPanel vectors into a constant, so that the loops over it unroll.
template <int Width = kWidestPanel, class Visit>
KSTGP_INLINE void with_width(int width, Visit visit) {
  if constexpr (Width > 1) {
    if (width < Width) return with_width<Width - 1>(width, visit);
  }
  visit(Count<Width>{});
}

#define KSTGP_EACH_VECTOR(v) KSTGP_UNROLL for (int v = 0; v < Width; ++v)

// Calls visit_run(cell, for_rows) for each run. for_rows(visit) then calls visit(place among the
// sorted rows, row, t, the row's vectors in the panel), where the panel is [rows, Width].
template <int Width, class VisitRun>
KSTGP_INLINE void for_runs(SortedRows& sorted, Floats* panel, VisitRun visit_run) {
  const float* t = sorted.t();
  const std::uint16_t* row = sorted.row();
  const Run *run = sorted.runs(), *last = run + sorted.run_count;
  for (Index place = 0; run < last; ++run) {
    const Index first = place;
    place += run->rows;
    visit_run(
        run->cell, KSTGP_LAMBDA(auto visit) {
          Index k = first;
          do {
            const Index own = row[k];
            visit(k, own, Floats(t[k]), panel + own * Width);
          } while (++k < place);
        });
  }
}

// y[row] += the row's factor times the cubic through the values, at the row
template <int Width, class Factors>
KSTGP_LOOP void interpolate_values(SortedRows& sorted, Factors factors, Floats* y,
                                   NodeValues values) {
  for_runs<Width>(
      sorted, y, KSTGP_LAMBDA(int cell, auto for_rows) {
        Cubic cubics[Width];
        KSTGP_EACH_VECTOR(v) cubics[v] = Cubic::through(values.of(v) + cell);
        for_rows(KSTGP_LAMBDA(Index, Index row, Floats t, Floats * own) {
          Floats sums[Width];
          KSTGP_EACH_VECTOR(v) sums[v] = own[v] + factors.times(row, cubics[v].at(t));
          KSTGP_EACH_VECTOR(v) own[v] = sums[v];
        });
      });
}

// The adjoint of interpolate_values. It sums g t^p over each run, and adds to the nodes' gradients.
template <int Width, class Factors>
KSTGP_LOOP void gather_moments(SortedRows& sorted, Factors factors, Floats* g, NodeValues grads) {
  // With few registers a run is swept twice, since a sum that spills is slow.
  constexpr int kAtOnce = kVectorRegisters < 32 && Width == 4 ? 2 : Width;
  for_runs<Width>(
      sorted, g, KSTGP_LAMBDA(int cell, auto for_rows) {
        KSTGP_UNROLL for (int first = 0; first < Width; first += kAtOnce) {
          Cubic moments[kAtOnce] = {};
          for_rows(KSTGP_LAMBDA(Index, Index row, Floats t, const Floats* own) {
            const Floats squared = t * t;
            KSTGP_UNROLL for (int v = 0; v < kAtOnce; ++v) {
              Floats* m = moments[v].coefficient;
              // The barriers load g once, and keep two of the sums off the multiply-add units.
              const Floats term = unfused(factors.times(row, own[first + v])),
                           once = unfused(term * t);
              m[0] += term, m[1] += once, m[2] += term * squared, m[3] += once * squared;
            }
          });
          KSTGP_UNROLL for (int v = 0; v < kAtOnce; ++v) moments[v].spread_onto(
              grads.of(first + v) + cell);
        }
      });
}

// partial[place] = four numbers that add up to the sum over the outputs of g times the slope
template <int Width>
KSTGP_LOOP void interpolate_slopes(SortedRows& sorted, Floats* g, NodeValues slopes,
                                   Float4* partial) {
  for_runs<Width>(
      sorted, g, KSTGP_LAMBDA(int cell, auto for_rows) {
        Cubic cubics[Width];
        KSTGP_EACH_VECTOR(v) cubics[v] = Cubic::through(slopes.of(v) + cell);
        for_rows(KSTGP_LAMBDA(Index place, Index, Floats t, const Floats* own) {
          Floats sum;
          KSTGP_EACH_VECTOR(v) sum = v ? sum + own[v] * cubics[v].at(t) : own[v] * cubics[v].at(t);
          partial[place] = fold_to_16_bytes(sum);
        });
      });
}

// totals[place] += the sum of partial[place]. Both arrays have room for whole vectors of places.
KSTGP_LOOP void add_partial_sums(Float4* partial, int count, float* totals) {
  for (int place = count; place < count + kFloatLanes; ++place) partial[place] = Float4{};
  const auto pair_sums = [](Floats a, Floats b) __attribute__((always_inline)) {
    return shuffle<Woven<2, 0, false>>(a, b) + shuffle<Woven<2, 1, false>>(a, b);
  };
  for (int place = 0; place < count; place += kFloatLanes) {
    const auto quarter = KSTGP_LAMBDA(int k) {
      return Floats::load(partial + place + k * kFloatLanes / 4);
    };
    const Floats sums =
        pair_sums(pair_sums(quarter(0), quarter(1)), pair_sums(quarter(2), quarter(3)));
    sums.add_to(totals + place, kFloatLanes);
  }
}

}  // namespace kstgp::KSTGP_TARGET
