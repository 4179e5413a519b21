// The cost model, which chooses between the loops and shares a call among threads. Its unit is the
// time of one vector of kernel values, and its constants are each loop's measured overhead.
#pragma once

#include <cstdlib>

#include "simd.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kTaps = 8;  // So many nodes of a table shape one cell's cubic.
constexpr int kRun = 8;   // A table's nodes are computed in runs of this length.
constexpr Index kFewestTableRows = 16;
constexpr Index kMostFusedRows = 1024;
constexpr int kMostFusedPoints = 16;

inline double solve_cost(const SolveArgs& args, Index neurons) {
  const int lanes = args.dtype == Dtype::kFloat32 ? kLanes<float> : kLanes<double>;
  return (20 + args.points * args.points * (1 + args.points / 100.0)) * neurons / lanes;
}

// The exact method with lanes along the outputs.
template <class T>
double across_cost(double rows, Index outputs, int points) {
  return ceil_div(outputs, kLanes<T>) * (rows + 3) * (points + 0.4);
}

// The exact method with lanes along the rows.
template <class T>
double column_cost(Index rows, Index outputs, int points) {
  return outputs * (ceil_div(rows, kLanes<T>) + 5.0) * (points + 0.2 * kLanes<T>);
}

// How many of the last outputs are better served along rows.
template <class T>
Index column_count(const EvaluateArgs& args, Index rows, Index outputs) {
  if (args.inner > 1) return outputs;
  const Index rest = outputs % kLanes<T>;
  const bool cheaper =
      column_cost<T>(rows, rest, args.points) < across_cost<T>(rows, rest, args.points);
  return cheaper ? rest : 0;
}

template <class T>
double exact_cost(const EvaluateArgs& args, Index rows, Index outputs) {
  const Index columns = column_count<T>(args, rows, outputs);
  return across_cost<T>(rows, outputs - columns, args.points) +
         column_cost<T>(rows, columns, args.points);
}

// The table method sorts and interpolates the rows, and computes the nodes and their cubics.
inline double table_cost(Index rows, Index outputs, int points, int nodes) {
  const double vectors = ceil_div(outputs, kLanes<float>);
  return 140 + rows * (0.8 + 0.22 * vectors) +
         vectors * (25 + ceil_div(nodes, kRun) * kRun * (0.6 * points + 1.4));
}

// Points that span the rows, with lengthscales of their spacing, need a table of about this cost.
inline double usual_table_cost(const EvaluateArgs& args, Index rows, Index outputs) {
  return table_cost(rows, outputs, args.points, kTaps + 4 * args.points);
}

// This is false where the shapes alone rule a table out, which saves looking at the data.
inline bool table_may_serve(const EvaluateArgs& args, Index rows, Index outputs) {
  if (args.layout != Layout::kSummed || args.method == Method::kExact ||
      args.dtype != Dtype::kFloat32 || rows < kFewestTableRows) {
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
  return outputs * ceil_div(inputs, kLanes<float>) * (shape.rows + 4) * (shape.points + 0.4);
}

// Whether the fused pass beats a solve followed by the method that would most likely serve.
inline bool should_fuse(const LayerShape& shape) {
  if (shape.dtype != Dtype::kFloat32 || shape.layout != Layout::kSummed || !shape.rows ||
      !shape.inputs || shape.rows > kMostFusedRows || shape.points > kMostFusedPoints) {
    return false;
  }
  if (const char* forced = getenv("KSTGP_FUSE")) return forced[0] == '1';
  const EvaluateArgs args = evaluate_args(shape, 0, 0, 0);
  if (shape.method == Method::kTable && table_may_serve(args, shape.rows, shape.outputs))
    return false;
  const double apart = shape.inputs * (input_cost(args, shape.rows, shape.outputs) +
                                       40.0 * ceil_div(shape.outputs, kLanes<float>));
  return fused_cost(shape, shape.inputs, shape.outputs) < apart;
}

}  // namespace kstgp::KSTGP_TARGET
