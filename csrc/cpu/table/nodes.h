// The table method's work per grid: exact values at the nodes, and each cell's cubic from them.
#pragma once

#include "rows.h"

namespace kstgp::KSTGP_TARGET {

// weight[p][k] is what node k of a cell's eight adds to the cubic's coefficient of t^p. The cubic
// is the Lagrange polynomial through the nodes less its Chebyshev terms above the third, which
// has a twentieth of the error of a cubic through four nodes.
struct Stencil {
  float weight[kCoefficients][kTaps];
};

constexpr Stencil make_stencil() {
  double chebyshev[kTaps][kTaps] = {{1}, {0, 2}};  // T_m(2 t), by powers of t
  for (int m = 2; m < kTaps; ++m) {
    for (int p = 0; p <= m; ++p) {
      chebyshev[m][p] = (p ? 4 * chebyshev[m - 1][p - 1] : 0) - chebyshev[m - 2][p];
    }
  }
  Stencil stencil{};
  for (int node = 0; node < kTaps; ++node) {
    double powers[kTaps] = {1};
    for (int other = 0; other < kTaps; ++other) {
      if (other == node) continue;
      const double root = other - (kTaps - 1) / 2.0;
      for (int p = kTaps - 1; p >= 0; --p) {
        powers[p] = ((p ? powers[p - 1] : 0) - root * powers[p]) / (node - other);
      }
    }
    for (int m = kTaps - 1; m >= kCoefficients; --m) {
      const double share = powers[m] / chebyshev[m][m];
      for (int p = 0; p <= m; ++p) powers[p] -= share * chebyshev[m][p];
    }
    for (int p = 0; p < kCoefficients; ++p) stencil.weight[p][node] = float(powers[p]);
  }
  return stencil;
}

constexpr Stencil kStencil = make_stencil();

// Even powers weigh mirrored nodes alike and odd powers oppositely, which halves the products.
KSTGP_LOOP void nodes_to_cubics(const Floats* nodes, int cells, Cubic* table, int width) {
  for (int cell = 0; cell < cells; ++cell, ++nodes, table += width) {
    Cubic cubic;
    KSTGP_UNROLL for (int k = 0; k < kTaps / 2; ++k) {
      const Floats mirrored[2] = {nodes[k] + nodes[kTaps - 1 - k], nodes[k] - nodes[kTaps - 1 - k]};
      KSTGP_UNROLL for (int p = 0; p < kCoefficients; ++p) {
        const Floats term = mirrored[p % 2] * kStencil.weight[p][k];
        cubic.coefficient[p] = k ? cubic.coefficient[p] + term : term;
      }
    }
    *table = cubic;
  }
}

// The adjoint of nodes_to_cubics.
KSTGP_LOOP void moments_to_nodes(const Cubic* moments, int width, int cells, Floats* nodes) {
  Floats window[kTaps];
  KSTGP_UNROLL for (int k = 0; k < kTaps; ++k) window[k] = 0.0f;
  for (int cell = 0; cell < cells; ++cell, moments += width) {
    const Floats* m = moments->coefficient;
    KSTGP_UNROLL for (int k = 0; k < kTaps / 2; ++k) {
      const Floats even = m[0] * kStencil.weight[0][k] + m[2] * kStencil.weight[2][k];
      const Floats odd = m[1] * kStencil.weight[1][k] + m[3] * kStencil.weight[3][k];
      window[k] += even + odd;
      window[kTaps - 1 - k] += even - odd;
    }
    nodes[cell] = window[0];
    KSTGP_UNROLL for (int k = 1; k < kTaps; ++k) window[k - 1] = window[k];
    window[kTaps - 1] = 0.0f;
  }
  KSTGP_UNROLL for (int k = 0; k < kTaps - 1; ++k) nodes[cells + k] = window[k];
}

// One input's table for a panel of outputs.
class NodePass {
 public:
  NodePass(const EvaluateArgs& args, Scratch& scratch)
      : args_(args),
        x_(scratch.take<Floats>(kRoom)),
        values_(scratch.take<Floats>(kRoom)),
        g_(scratch.take<Floats>(kRoom)) {}

  void fill_values(const Grid& grid, Index input, Range panel, Cubic* table) {
    const int nodes = place_nodes(grid), width = ceil_div(panel.size(), kFloatLanes);
    for_pieces(panel, kFloatLanes, [&](Range outputs) {
      const auto curve = Curve<float>::across(args_, input, outputs);
      if (takes_runs()) {
        Runs(curve, grid.spacing).evaluate(x_, values_, nodes);
      } else {
        const Loops<float> loops(curve);
        for_pieces({0, grid.nodes()}, kBlock, [&](Range block) {
          loops.values(x_ + block.begin, Output<float>::set(values_ + block.begin), block.size());
        });
      }
      drop_sharp(grid, curve, values_);
      nodes_to_cubics(values_, grid.cells, table++, width);
    });
  }

  // Runs the exact backward on the nodes. That also gives the curves' slopes there, whose cubics
  // replace the moments in `table`.
  void moments_to_slopes(const Grid& grid, Index input, Range panel, Cubic* table) {
    const int nodes = place_nodes(grid), width = ceil_div(panel.size(), kFloatLanes);
    for_pieces(panel, kFloatLanes, [&](Range outputs) {
      const auto curve = Curve<float>::across(args_, input, outputs);
      GradientSum<float> sum(args_.points);
      moments_to_nodes(table, width, grid.cells, g_);
      for (int k = grid.nodes(); k < nodes; ++k) g_[k] = 0.0f;
      drop_sharp(grid, curve, g_);
      if (takes_runs()) {
        Runs(curve, grid.spacing).add_gradient(sum, x_, g_, values_, nodes);
      } else {
        const Loops<float> loops(curve);
        for_pieces({0, grid.nodes()}, kBlock, [&](Range block) {
          sum.add([&](Fields<float>& sums) {
            loops.gradient<RowResult::kSlope>(x_ + block.begin, g_ + block.begin,
                                              Output<float>::set(values_ + block.begin),
                                              block.size(), args_.kernel_grads, sums);
          });
        });
      }
      sum.store_across(args_, input, outputs);
      drop_sharp(grid, curve, values_);
      if (args_.grad_x) nodes_to_cubics(values_, grid.cells, table, width);
      ++table;
    });
  }

 private:
  static constexpr int kRoom = kMaxCells + kTaps + kRun;

  // The Cauchy kernel is cheaper than a step of a run, and alpha's gradient needs every logarithm.
  bool takes_runs() const { return !args_.cauchy && !args_.kernel_grads; }

  int place_nodes(const Grid& grid) {
    const int nodes = ceil_div(grid.nodes(), kRun) * kRun;
    for (int k = 0; k < nodes; ++k) x_[k] = grid.node(k);
    cpu::report_progress(Index(nodes) * args_.points * kWidestPanel * kFloatLanes);
    return nodes;
  }

  static KSTGP_INLINE void drop_sharp(const Grid grid, const Curve<float>& curve, Floats* lanes) {
    if (!grid.sharp_neurons) return;
    const auto served = Floats(0) < grid(curve, 1.0f);
    for (int k = 0; k < grid.nodes(); ++k) lanes[k] = select(served, lanes[k], 0.0f);
  }

  const EvaluateArgs& args_;
  Floats *x_, *values_, *g_;
};

}  // namespace kstgp::KSTGP_TARGET
