// The cost model, which chooses between the loops and shares a call among threads. Costs are the
// cycles of a forward and a backward pass together, as measured on Zen 4 for one vector.
#pragma once

#include "short_log_kernel.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kTaps = 8;  // So many nodes of a table shape one cell's cubic.
constexpr Index kFewestTableRows = 16;
constexpr int kMostTableOrder = 4;  // The spacing rule is tested up to this derivative.
constexpr Index kMostFusedRows = 1024;
constexpr int kMostFusedPoints = 16;

// This is for one row and one vector of curves, by the exact loops.
inline double row_cost(int points, bool cauchy, int order = 0) {
  if (cauchy && !order) return 10.5 * (points + points % 2) + 4;
  return ((cauchy ? 11.0 : kHasShortLog ? 30.0 : 40.0) + 5 * order) * points + 10;
}

inline double row_cost(const EvaluateArgs& args) {
  return row_cost(args.points, args.cauchy, args.order);
}

// This is for one vector of neurons, wherever they come from.
inline double vector_solve_cost(int points, bool cauchy) {
  return 400 + (cauchy ? 20 : 45) * points * points * (1 + points / 100.0);
}

// A solve apart from the evaluation also gathers its parameters, and stores its curves.
inline double solve_cost(const SolveArgs& args, Index neurons) {
  const int lanes = args.dtype == Dtype::kFloat32 ? kLanes<float> : kLanes<double>;
  return (vector_solve_cost(args.points, !args.alpha.data) + 250 * args.points) * neurons / lanes;
}

// Lanes along the inputs read six points with a few shuffles. That is twice as fast as gathering
// them, as long as the lanes and the squares that are transposed are mostly full.
inline bool solves_along_inputs(const LayerShape& shape) {
  return shape.dtype == Dtype::kFloat32 && shape.layout == Layout::kSummed && shape.points == 6 &&
         smaller(shape.inputs, shape.outputs) >= kLanes<float>;
}

// The exact method with lanes along the outputs.
template <class T>
double across_cost(const EvaluateArgs& args, double rows, Index outputs) {
  return ceil_div(outputs, kLanes<T>) * (rows * (row_cost(args) + 15) + 600);
}

// The exact method with lanes along the rows.
template <class T>
double column_cost(const EvaluateArgs& args, Index rows, Index outputs) {
  return outputs * (ceil_div(rows, kLanes<T>) * (row_cost(args) + 6 * kLanes<T>)+900);
}

// The same for an input's neighbouring outputs. In a summed layer they share copies of the columns.
template <class T>
double shared_columns_cost(const EvaluateArgs& args, Index rows, Index outputs) {
  if (args.layout != Layout::kSummed || !outputs) return column_cost<T>(args, rows, outputs);
  const double copies = rows * (4 + 3.0 * outputs / args.inputs);
  return copies + outputs * (ceil_div(rows, kLanes<T>) * (row_cost(args) + 5) + 900);
}

// Says how many of the last outputs are better served along rows.
template <class T>
Index column_count(const EvaluateArgs& args, Index rows, Index outputs) {
  if (args.inner > 1) return outputs;
  const Index rest = outputs % kLanes<T>;
  return shared_columns_cost<T>(args, rows, rest) < across_cost<T>(args, rows, rest) ? rest : 0;
}

template <class T>
double exact_cost(const EvaluateArgs& args, Index rows, Index outputs) {
  const Index columns = column_count<T>(args, rows, outputs);
  return across_cost<T>(args, rows, outputs - columns) +
         shared_columns_cost<T>(args, rows, columns);
}

// Pade steps need even nodes. They give no logarithm for alpha's gradient and no higher derivative,
// and the Cauchy kernel is cheaper than a step.
inline bool pade_steps_serve(const EvaluateArgs& args, bool widening) {
  return !widening && !args.cauchy && !args.kernel_grads && !args.order;
}

// This is for one node of a table and one vector of curves, with its cell's cubics.
inline double node_cost(const EvaluateArgs& args, bool widening) {
  return 75 + (pade_steps_serve(args, widening) ? 25.0 * args.points : row_cost(args));
}

// The table method plans and sorts an input, and sweeps its rows for each vector of outputs.
inline double table_cost(const EvaluateArgs& args, Index rows, Index outputs, int nodes,
                         bool widening) {
  const double vectors = ceil_div(outputs, kLanes<float>);
  const int plans = args.order ? 2 : 1;  // A derivative's two passes share none.
  return plans * (4000 + rows * 20) + rows * 14 * vectors +
         vectors * (900 + nodes * node_cost(args, widening));
}

// Rows that reach somewhat beyond the points need a table of about this cost. Pade steps need more
// nodes, since their cells do not widen.
inline double usual_table_cost(const EvaluateArgs& args, Index rows, Index outputs) {
  const int per_point = pade_steps_serve(args, false) ? 7 : 5 + 3 * args.order;
  return table_cost(args, rows, outputs, kTaps + per_point * args.points, false);
}

// This is false where the shapes alone rule a table out, which saves looking at the data.
inline bool table_may_serve(const EvaluateArgs& args, Index rows, Index outputs) {
  if (args.layout != Layout::kSummed || args.method == Method::kExact ||
      args.dtype != Dtype::kFloat32 || rows < kFewestTableRows || args.order > kMostTableOrder) {
    return false;
  }
  return args.method == Method::kTable ||
         usual_table_cost(args, rows, outputs) < exact_cost<float>(args, rows, outputs);
}

// This is one input's cost by the method that will most likely serve it.
inline double input_cost(const EvaluateArgs& args, Index rows, Index outputs) {
  if (table_may_serve(args, rows, outputs)) return usual_table_cost(args, rows, outputs);
  return args.dtype == Dtype::kFloat32 ? exact_cost<float>(args, rows, outputs)
                                       : exact_cost<double>(args, rows, outputs);
}

// The fused pass of few_rows.h, for so many inputs and outputs.
inline double fused_cost(const LayerShape& shape, Index inputs, Index outputs) {
  const double per_vector = vector_solve_cost(shape.points, shape.cauchy) +
                            shape.rows * row_cost(shape.points, shape.cauchy);
  return outputs * (ceil_div(inputs, kLanes<float>) * per_vector + 8 * shape.rows);
}

// Says whether the fused pass beats a solve followed by the method that would most likely serve.
inline bool should_fuse(const LayerShape& shape) {
  if (shape.dtype != Dtype::kFloat32 || shape.layout != Layout::kSummed || !shape.rows ||
      !shape.inputs || shape.rows > kMostFusedRows || shape.points > kMostFusedPoints) {
    return false;
  }
  const EvaluateArgs args = evaluate_args(shape, 0, 0, 0);
  if (shape.method == Method::kTable && table_may_serve(args, shape.rows, shape.outputs))
    return false;
  SolveArgs solve{};
  solve.points = shape.points, solve.alpha.data = !shape.cauchy;
  // Stored curves and their gradients travel through memory, and farther once they outgrow the
  // cache.
  const Index neurons = shape.inputs * shape.outputs;
  const bool are_cached = neurons * field_count(shape.points) * sizeof(float) < 1 << 20;
  const double traffic = (are_cached ? 2500.0 : 5000.0) * neurons / 16;
  const double apart = solve_cost(solve, neurons) + traffic +
                       shape.inputs * input_cost(args, shape.rows, shape.outputs);
  return fused_cost(shape, shape.inputs, shape.outputs) < apart;
}

}  // namespace kstgp::KSTGP_TARGET
