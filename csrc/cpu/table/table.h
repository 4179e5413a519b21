// The table method's loop nest: slabs of rows, chunks of inputs, panels of outputs, blocks of rows.
#pragma once

#include <initializer_list>

#include "nodes.h"

namespace kstgp::KSTGP_TARGET {

constexpr int kChunkInputs = 64;
constexpr Index kSlabOutputs = 1 << 14;

// target[c][r] = source[r][c], or += .
template <bool Add>
void transpose(const float* source, Index source_stride, Index rows, Index columns, float* target,
               Index target_stride) {
  const auto one = [&](Index r, Index c) {
    float& element = target[c * target_stride + r];
    element = Add ? element + source[r * source_stride + c] : source[r * source_stride + c];
  };
  // 16 x 16 tiles use whole cache lines on both sides.
  for_pieces({0, rows}, 16, [&](Range tile_rows) {
    for_pieces({0, columns}, 16, [&](Range tile_columns) {
      Index r = tile_rows.begin;
      for (; r + 4 <= tile_rows.end; r += 4) {
        Index c = tile_columns.begin;
        for (; c + 4 <= tile_columns.end; c += 4) {
          Float4 quad[4];
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) {
            quad[k] = load4(source + (r + k) * source_stride + c);
          }
          transpose4(quad);
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) {
            float* place = target + (c + k) * target_stride + r;
            store4(place, Add ? load4(place) + quad[k] : quad[k]);
          }
        }
        for (; c < tile_columns.end; ++c) {
          KSTGP_UNROLL for (int k = 0; k < 4; ++k) one(r + k, c);
        }
      }
      for (; r < tile_rows.end; ++r) {
        for (Index c = tile_columns.begin; c < tile_columns.end; ++c) one(r, c);
      }
    });
  });
}

// A chunk of x, transposed. Each column is followed by a vector of NaN.
struct Columns {
  float* data;
  Index stride;

  Columns(const EvaluateArgs& args, Tile chunk, Scratch& scratch)
      : stride((ceil_div(chunk.rows.size(), 16) + 1) * 16) {
    data = scratch.take<float>(stride * chunk.inputs.size());
    transpose<false>(pointer<float>(args.x) + chunk.rows.begin * args.inputs + chunk.inputs.begin,
                     args.inputs, chunk.rows.size(), chunk.inputs.size(), data, stride);
    for (Index c = 0; c < chunk.inputs.size(); ++c) {
      Floats(__builtin_nanf("")).store(data + c * stride + chunk.rows.size());
    }
  }
};

// Splits a tile so that a chunk's columns take a quarter of the scratch, and the sorted rows of any
// one input fit beside them. A table is built once per slab, so slabs are long.
template <class Visit>
void for_chunks(Tile tile, const Scratch& scratch, Visit visit) {
  const Index slabs = ceil_div(tile.rows.size(), smaller(scratch.left() / 256, 1 << 18));
  const Index slab_rows = ceil_div(tile.rows.size(), slabs);
  const Index widest = smaller(scratch.left() / 16 / slab_rows, kChunkInputs);
  const Index chunk_inputs = ceil_div(tile.inputs.size(), ceil_div(tile.inputs.size(), widest));
  for_pieces(tile.rows, slab_rows, [&](Range rows) {
    for_pieces(tile.outputs, kSlabOutputs, [&](Range outputs) {
      for_pieces(tile.inputs, ceil_div(chunk_inputs, 4) * 4,
                 [&](Range inputs) { visit(Tile{rows, inputs, outputs}); });
    });
  });
}

// The inputs of a chunk whose sorted rows and tables are in scratch at one time.
template <bool Backward>
class TableBatch {
 public:
  TableBatch(const EvaluateArgs& args, Tile chunk, Scratch scratch)
      : args_(args),
        rows_(chunk.rows),
        outputs_(chunk.outputs),
        blocks_(ceil_div(rows_.size(), kBlockRows)),
        block_rows_(ceil_div(rows_.size(), blocks_)),
        width_(even_width(ceil_div(outputs_.size(), kFloatLanes))),
        nodes_(args, scratch),
        panel_(scratch.take<Floats>((block_rows_ + 1) * width_)),
        // With one block a table is used up at once, and one buffer stays in cache for all.
        shared_table_(blocks_ == 1 ? scratch.take<Cubic>(kMaxCells * width_) : nullptr),
        scales_(scratch.take<float>(outputs_.size() + kFloatLanes)),
        empty_scratch_(scratch),
        scratch_(scratch) {}

  Scratch spare_scratch() const { return scratch_; }

  // In the backward, `column` then collects this input's gradient from the table.
  void add(Index index, const Grid& grid, float* column) {
    const Index slots = slot_capacity(block_rows_, grid.cells);
    const Index table_size = Index(grid.cells) * width_;
    const int own_tables = !shared_table_ + Backward;
    const Index bytes = blocks_ * (slots * sizeof(Slot) + sizeof(SortedRows)) +
                        grid.outliers * sizeof(std::int32_t) +
                        own_tables * table_size * sizeof(Cubic);
    if (bytes + kPlannerBytes > scratch_.left()) run();

    Input& input = inputs_[count_++];
    input = {index,
             grid,
             column,
             scratch_.take<SortedRows>(blocks_),
             shared_table_ ? shared_table_ : scratch_.take<Cubic>(table_size),
             nullptr};
    Slot* all_slots = scratch_.take<Slot>(blocks_ * slots);
    std::int32_t* outliers = scratch_.take<std::int32_t>(grid.outliers);
    std::int32_t* next_outlier = outliers;
    Index longest_sum = 0;
    for (Index b = 0; b < blocks_; ++b) {
      input.sorted[b] = sort_rows(grid, column, block(b), all_slots + b * slots, next_outlier);
      longest_sum += input.sorted[b].fullest_cell;
    }
    if (Backward && longest_sum > kLongestPlainSum) input.totals = scratch_.take<Cubic>(table_size);
    if (Backward) __builtin_memset(column, 0, rows_.size() * sizeof(float));
    leave_to_exact(index, grid, outliers);
  }

  void run() {
    if (!count_) return;
    for_pieces(outputs_, width_ * kFloatLanes, [&](Range panel) {
      if constexpr (Backward) backward(panel);
      if constexpr (!Backward) forward(panel);
    });
    count_ = 0;
    scratch_ = empty_scratch_;
  }

 private:
  static constexpr Index kPlannerBytes = kSlabOutputs * Spacing::kBytesPerOutput + 4096;

  struct Input {
    Index index;
    Grid grid;
    float* column;
    SortedRows* sorted;  // [blocks]
    Cubic* table;        // [cells, width]
    Cubic* totals;       // like `table`, where the moments are long sums; otherwise null
  };

  static int even_width(Index vectors) {
    return ceil_div(vectors, ceil_div(vectors, kWidestPanel));
  }

  Range block(Index b) const {
    return {b * block_rows_, smaller((b + 1) * block_rows_, rows_.size())};
  }

  void leave_to_exact(Index input, const Grid& grid, const std::int32_t* outliers) {
    if (grid.outliers) {
      exact_across<float, Backward>(args_, {rows_.begin, grid.outliers, outliers}, input, outputs_,
                                    grid);
    }
    if (!grid.sharp_neurons) return;
    squared_scales(args_, input, outputs_, scales_);
    for (Index o = 0; o < outputs_.size(); ++o) {
      if (!(grid.finest <= scales_[o])) {
        exact_column<float, Backward>(args_, rows_, input, outputs_.begin + o);
      }
    }
  }

  // Visits a block's part of y beside the packed panel, which has no power-of-two stride to
  // collide in the cache.
  template <class Visit>
  KSTGP_INLINE void for_panel(Range rows, Range panel, Visit visit) {
    Floats* packed = panel_;
    const int whole = panel.size() / kFloatLanes, rest = panel.size() % kFloatLanes;
    for (Index r = rows.begin; r < rows.end; ++r) {
      float* y = pointer<float>(args_.y) + (rows_.begin + r) * args_.outputs + panel.begin;
      for (int v = 0; v < whole; ++v) visit(*packed++, y + v * kFloatLanes, kFloatLanes);
      if (rest) visit(*packed++, y + whole * kFloatLanes, rest);
    }
  }

  void forward(Range panel) {
    const int width = ceil_div(panel.size(), kFloatLanes);
    for (Index b = 0; b < blocks_; ++b) {
      __builtin_memset(static_cast<void*>(panel_), 0, (block_rows_ + 1) * width * sizeof(Floats));
      for (Input* input = inputs_; input < inputs_ + count_; ++input) {
        if (b == 0) nodes_.fill_values(input->grid, input->index, panel, input->table);
        with_width(width, [&](auto w) {
          interpolate_values<w.kCount>(input->sorted[b], panel_, input->table);
        });
        cpu::report_progress(block_rows_ * panel.size());
      }
      for_panel(block(b), panel, [](Floats& sum, float* y, int count) { sum.add_to(y, count); });
    }
  }

  void load_gradients(Index b, Range panel, int width) {
    for (int v = 0; v < width; ++v) panel_[block(b).size() * width + v] = 0.0f;
    for_panel(block(b), panel, [](Floats& packed, const float* g, int count) {
      packed = count == kFloatLanes ? Floats::load(g) : Floats(0);
      for (int lane = 0; count < kFloatLanes && lane < count; ++lane)
        packed.lanes()[lane] = g[lane];
    });
  }

  // After the last block, the input's table holds the moments of all its rows.
  void add_moments(const Input& input, Index b, int width) {
    const Index size = Index(input.grid.cells) * width;
    for (Cubic* sums : {input.table, input.totals}) {
      if (b == 0 && sums) __builtin_memset(static_cast<void*>(sums), 0, size * sizeof(Cubic));
    }
    if (!args_.grad_curves) return;
    with_width(width, [&](auto w) {
      if (!input.totals) return gather_moments<w.kCount>(input.sorted[b], panel_, input.table);
      gather_long_moments<w.kCount>(input.sorted[b], panel_, input.table, input.totals);
    });
    cpu::report_progress(block_rows_ * width * kFloatLanes);
    if (!input.totals || b < blocks_ - 1) return;
    for (Index k = 0; k < size; ++k) {
      for (int p = 0; p < kCoefficients; ++p) {
        input.table[k].coefficient[p] += input.totals[k].coefficient[p];
      }
    }
  }

  void add_input_gradient(const Input& input, Index b, int width) {
    cpu::report_progress(block_rows_ * width * kFloatLanes);
    float* grad_x = input.column + block(b).begin;
    const float after_block = grad_x[block(b).size()];  // The spare slots land here.
    with_width(width, [&](auto w) {
      interpolate_slopes<w.kCount>(input.sorted[b], panel_, input.table, grad_x);
    });
    grad_x[block(b).size()] = after_block;
  }

  // The slopes exist only once every block's moments are in, so all blocks but the last are
  // loaded twice.
  void backward(Range panel) {
    const int width = ceil_div(panel.size(), kFloatLanes);
    for (Index b = 0; b < blocks_; ++b) {
      load_gradients(b, panel, width);
      for (Input* input = inputs_; input < inputs_ + count_; ++input) {
        add_moments(*input, b, width);
        if (b < blocks_ - 1) continue;
        nodes_.moments_to_slopes(input->grid, input->index, panel, input->table);
        if (args_.grad_x) add_input_gradient(*input, b, width);
      }
    }
    for (Index b = 0; args_.grad_x && b < blocks_ - 1; ++b) {
      load_gradients(b, panel, width);
      for (int k = 0; k < count_; ++k) add_input_gradient(inputs_[k], b, width);
    }
  }

  const EvaluateArgs& args_;
  Range rows_, outputs_;
  Index blocks_, block_rows_;
  int width_;
  NodePass nodes_;
  Floats* panel_;
  Cubic* shared_table_;
  float* scales_;
  Scratch empty_scratch_, scratch_;
  Input inputs_[kChunkInputs];
  int count_ = 0;
};

template <bool Backward>
void table(const EvaluateArgs& args, Tile tile, Scratch all_scratch) {
  for_chunks(tile, all_scratch, [&](Tile chunk) {
    Scratch scratch = all_scratch;
    const Columns columns(args, chunk, scratch);
    const Index rows = chunk.rows.size();
    TableBatch<Backward> batch(args, chunk, scratch);
    for (Index input = chunk.inputs.begin; input < chunk.inputs.end; ++input) {
      float* column = columns.data + (input - chunk.inputs.begin) * columns.stride;
      const Grid grid =
          plan_grid(args, Backward, column, rows, input, chunk.outputs, batch.spare_scratch());
      if (grid.cells) {
        batch.add(input, grid, column);
      } else {
        exact<float, Backward>(args, {chunk.rows, {input, input + 1}, chunk.outputs});
        __builtin_memset(column, 0, rows * sizeof(float));
      }
    }
    batch.run();
    if (Backward && args.grad_x) {
      transpose<true>(
          columns.data, columns.stride, chunk.inputs.size(), rows,
          pointer<float>(args.grad_x) + chunk.rows.begin * args.inputs + chunk.inputs.begin,
          args.inputs);
    }
  });
}

// Plans the forward pass of one thread without running it.
inline TableReport report_table(const EvaluateArgs& args, cpu::ScratchBlock block) {
  TableReport report{};
  report.exact_cost = args.inputs * exact_cost<float>(args, args.rows, args.outputs);
  report.table_cost = report.exact_cost;
  if (!table_may_serve(args, args.rows, args.outputs)) return report;
  const Tile whole{{0, args.rows}, {0, args.inputs}, {0, args.outputs}};
  for_chunks(whole, Scratch(block), [&](Tile chunk) {
    Scratch scratch(block);
    const Columns columns(args, chunk, scratch);
    const Index rows = chunk.rows.size(), outputs = chunk.outputs.size();
    const double share = double(rows) * outputs / args.rows / args.outputs;
    for (Index input = chunk.inputs.begin; input < chunk.inputs.end; ++input) {
      const float* column = columns.data + (input - chunk.inputs.begin) * columns.stride;
      const Grid grid = plan_grid(args, false, column, rows, input, chunk.outputs, scratch);
      if (!grid.cells) continue;
      report.tabled_pairs += double(rows - grid.outliers) * (outputs - grid.sharp_neurons);
      report.tabled_inputs += share;
      report.grid_nodes += share * grid.nodes();
      report.outliers += double(grid.outliers) * outputs / args.outputs;
      report.sharp_neurons += double(grid.sharp_neurons) * rows / args.rows;
      report.table_cost += grid.cost - exact_cost<float>(args, rows, outputs);
    }
  });
  return report;
}

}  // namespace kstgp::KSTGP_TARGET
