// Runs the tables of several inputs over a slab of rows: panels of outputs, then blocks of rows,
// then the inputs. A block's panel of y stays in the level-2 cache while all the inputs sweep it.
#pragma once

#include <initializer_list>

#include "nodes.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kChunkInputs = 64;
constexpr int kPrefetchedRows = 16;

// A slab of rows, cut into even blocks.
struct Blocks {
  Index rows, count, size;

  explicit Blocks(Index all)
      : rows(all), count(ceil_div(all, kBlockRows)), size(ceil_div(all, count)) {}

  Range operator[](Index b) const { return {b * size, smaller((b + 1) * size, rows)}; }
};

// One input's grid for a slab. Behind it lie its nodes' positions, and each block's sorted rows.
struct alignas(64) InputPlan {
  Grid grid;

  static Index bytes(const Grid& grid, Blocks blocks) {
    if (!grid.cells) return sizeof(InputPlan);
    return sizeof(InputPlan) + position_bytes(grid) +
           blocks.count * SortedRows::bytes(blocks.size, grid.cells);
  }

  // `values` holds the slab's rows in the grid's variable.
  void fill(const Grid& planned, Blocks blocks, const float* values) {
    grid = planned;
    if (!grid.cells) return;
    grid.place_nodes(positions());
    for (Index b = 0; b < blocks.count; ++b) {
      sort_rows(grid, values + blocks[b].begin, blocks[b].size(), sorted(blocks, b));
    }
  }

  float* positions() { return reinterpret_cast<float*>(this + 1); }

  SortedRows& sorted(Blocks blocks, Index b) {
    char* first = reinterpret_cast<char*>(this + 1) + position_bytes(grid);
    return *reinterpret_cast<SortedRows*>(first + b * SortedRows::bytes(blocks.size, grid.cells));
  }

 private:
  static Index position_bytes(const Grid& grid) { return ceil_div(grid.room(), 16) * 64; }
};

template <bool Backward>
class TableBatch {
 public:
  TableBatch(const EvaluateArgs& args, Tile chunk, Scratch scratch)
      : args_(args),
        rows_(chunk.rows),
        outputs_(chunk.outputs),
        blocks_(rows_.size()),
        width_(panel_width(blocks_.size, ceil_div(outputs_.size(), kFloatLanes))),
        nodes_(args, scratch),
        panel_(scratch.take<Floats>(blocks_.size * width_)),
        shared_values_(scratch.take<Floats>(NodePass::kMostRoom * width_)),
        shared_grads_(scratch.take<Floats>(NodePass::kMostRoom * width_)),
        partial_(scratch.take<Float4>(blocks_.size + kFloatLanes)),
        scales_(scratch.take<float>(outputs_.size() + kFloatLanes)),
        empty_scratch_(scratch),
        scratch_(scratch) {}

  Blocks blocks() const { return blocks_; }
  Scratch spare_scratch() const { return scratch_; }

  // Runs the inputs so far if this one would leave less than `spare` bytes of scratch. Returns
  // room for its plan, unless the caller has some.
  InputPlan* make_room(const Grid& grid, InputPlan* callers, Index spare) {
    const Index bytes = callers ? 0 : InputPlan::bytes(grid, blocks_);
    if (bytes + own_values(grid) * Index(sizeof(Floats)) + spare > scratch_.left()) run();
    return callers ? callers : reinterpret_cast<InputPlan*>(scratch_.take<char>(bytes));
  }

  // In the backward, `column` must hold zeros. It collects this input's gradient from the table.
  void add(Index index, InputPlan& plan, float* column, const float* factors) {
    const Index own = own_values(plan.grid);
    Floats* values = own ? scratch_.take<Floats>(own) : shared_values_;
    inputs_[count_++] = {index, &plan, column, factors, {values, plan.grid.room()}};
    leave_to_exact(index, plan);
  }

  void run() {
    for_pieces(count_ ? outputs_ : Range{}, width_ * kFloatLanes, [&](Range panel) {
      with_width(ceil_div(panel.size(), kFloatLanes), [&](auto width) {
        if constexpr (Backward) backward<width.kCount>(panel);
        if constexpr (!Backward) forward<width.kCount>(panel);
      });
    });
    for (int k = 0; Backward && args_.grad_x && k < count_; ++k) restore_order(inputs_[k]);
    count_ = 0;
    scratch_ = empty_scratch_;
  }

 private:
  struct Input {
    Index index;
    InputPlan* plan;
    float* column;         // x's gradient, in the order of each block's sorted rows
    const float* factors;  // in the rows' own order, or null
    NodeValues values;     // In the backward these are the nodes' gradients, and then their slopes.
  };

  // A panel takes half of a usual level-2 cache, and the panels are as even as they can be.
  static int panel_width(Index rows, Index vectors) {
    const Index widest = smaller(larger(8192 / rows, 2), kWidestPanel);
    return ceil_div(vectors, ceil_div(vectors, widest));
  }

  // With one block an input's node values are used up at once, and one buffer serves all inputs.
  Index own_values(const Grid& grid) const { return blocks_.count > 1 ? grid.room() * width_ : 0; }

  void leave_to_exact(Index input, InputPlan& plan) {
    const Grid& grid = plan.grid;
    for (Index b = 0; grid.outliers && b < blocks_.count; ++b) {
      SortedRows& sorted = plan.sorted(blocks_, b);
      const Rows outliers{rows_.begin + blocks_[b].begin, sorted.rows - sorted.served,
                          sorted.row() + sorted.served};
      if (outliers.count) exact_across<float, Backward>(args_, outliers, input, outputs_, grid);
    }
    if (!grid.sharp_neurons) return;
    squared_scales(args_, input, outputs_, scales_);
    for (Index o = 0; o < outputs_.size(); ++o) {
      if (!(grid.finest <= scales_[o])) {
        const Index output = outputs_.begin + o;
        exact_column<float, Backward>(args_, {args_, input, output}, rows_, input, output);
      }
    }
  }

  // Visits a block's part of y beside the packed panel, which has no power-of-two stride to
  // collide in the cache.
  template <int Width, class Visit>
  KSTGP_INLINE void for_panel(Range rows, Range panel, Visit visit) {
    const int last = panel.size() - (Width - 1) * kFloatLanes;
    const Index stride = args_.outputs;
    float* y = pointer<float>(args_.y) + (rows_.begin + rows.begin) * stride + panel.begin;
    for (Floats *packed = panel_, *end = packed + rows.size() * Width; packed < end; y += stride) {
      KSTGP_EACH_VECTOR(v) {
        __builtin_prefetch(y + kPrefetchedRows * stride + v * kFloatLanes);
        visit(*packed++, y + v * kFloatLanes, v < Width - 1 ? kFloatLanes : last);
      }
    }
  }

  void place_nodes(const Input& input, Range panel) {
    // The next input's plan is too short for the hardware to find its streams in time.
    if (&input + 1 < inputs_ + count_) {
      prefetch_bytes((&input + 1)->plan, smaller(SortedRows::bytes(blocks_.size, 0) + 512, 4096));
    }
    nodes_.place(input.plan->grid, input.plan->positions(), input.index, panel);
  }

  template <class Sweep>
  KSTGP_INLINE void with_factors(const Input& input, Index b, Sweep sweep) const {
    input.factors ? sweep(RowFactors{input.factors + blocks_[b].begin}) : sweep(NoFactors{});
  }

  static void clear(Floats* values, Index count) {
    __builtin_memset(static_cast<void*>(values), 0, count * sizeof(Floats));
  }

  template <int Width>
  void forward(Range panel) {
    for (Index b = 0; b < blocks_.count; ++b) {
      clear(panel_, blocks_.size * Width);
      for (Input* input = inputs_; input < inputs_ + count_; ++input) {
        if (b == 0) place_nodes(*input, panel), nodes_.fill_values(input->values);
        with_factors(*input, b, [&](auto factors) {
          interpolate_values<Width>(input->plan->sorted(blocks_, b), factors, panel_,
                                    input->values);
        });
        cpu::report_progress(blocks_.size * panel.size());
      }
      for_panel<Width>(blocks_[b], panel,
                       [](Floats& sum, float* y, int count) { sum.add_to(y, count); });
    }
  }

  template <int Width>
  void load_gradients(Index b, Range panel) {
    for_panel<Width>(blocks_[b], panel, [](Floats& packed, const float* g, int count) {
      packed = Floats::load(g, count);
    });
  }

  // Returns the nodes' gradients from all the blocks up to this one.
  template <int Width>
  NodeValues gather_gradients(const Input& input, Index b) {
    const NodeValues grads{shared_grads_, input.values.room};
    const Index size = grads.room * Width;
    clear(grads.data, size);
    if (!args_.grad_curves) return grads;
    with_factors(input, b, [&](auto factors) {
      gather_moments<Width>(input.plan->sorted(blocks_, b), factors, panel_, grads);
    });
    for (Index k = 0; b > 0 && k < size; ++k) grads.data[k] += input.values.data[k];
    for (Index k = 0; b < blocks_.count - 1 && k < size; ++k) input.values.data[k] = grads.data[k];
    return grads;
  }

  template <int Width>
  void add_input_gradient(const Input& input, Index b) {
    SortedRows& sorted = input.plan->sorted(blocks_, b);
    interpolate_slopes<Width>(sorted, panel_, input.values, partial_);
    add_partial_sums(partial_, sorted.served, input.column + blocks_[b].begin);
    cpu::report_progress(blocks_.size * Width * kFloatLanes);
  }

  // The slopes come with the nodes' backward, after every block's gradients are in. So all blocks
  // but the last are loaded twice. One sweep for both would need the slopes first, and is no
  // faster, since the multiply-adds bound each.
  template <int Width>
  void backward(Range panel) {
    for (Index b = 0; b < blocks_.count; ++b) {
      load_gradients<Width>(b, panel);
      for (Input* input = inputs_; input < inputs_ + count_; ++input) {
        const NodeValues grads = gather_gradients<Width>(*input, b);
        cpu::report_progress(blocks_.size * panel.size());
        if (b < blocks_.count - 1) continue;
        place_nodes(*input, panel);
        nodes_.backward(grads, input->values);
        if (args_.grad_x) add_input_gradient<Width>(*input, b);
      }
    }
    for (Index b = 0; args_.grad_x && b < blocks_.count - 1; ++b) {
      load_gradients<Width>(b, panel);
      for (int k = 0; k < count_; ++k) add_input_gradient<Width>(inputs_[k], b);
    }
  }

  void restore_order(const Input& input) {
    float* in_sorted_order = reinterpret_cast<float*>(partial_);
    for (Index b = 0; b < blocks_.count; ++b) {
      SortedRows& sorted = input.plan->sorted(blocks_, b);
      float* column = input.column + blocks_[b].begin;
      const std::uint16_t* row = sorted.row();
      const int rows = sorted.rows;
      __builtin_memcpy(in_sorted_order, column, rows * sizeof(float));
      KSTGP_UNROLL for (int place = 0; place < rows; ++place) column[row[place]] =
          in_sorted_order[place];
    }
  }

  const EvaluateArgs& args_;
  Range rows_, outputs_;
  Blocks blocks_;
  int width_;
  NodePass nodes_;
  Floats *panel_, *shared_values_, *shared_grads_;
  Float4* partial_;
  float* scales_;
  Scratch empty_scratch_, scratch_;
  Input inputs_[kChunkInputs];
  int count_ = 0;
};

}  // namespace kstgp::KSTGP_TARGET
