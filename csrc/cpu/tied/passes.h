// A tied layer's two passes. A thread makes the features of a chunk of inputs and a panel of rows
// in its cache, and multiplies them at once. None is kept, so the backward makes them again.
#pragma once

#include "columns.h"
#include "features.h"
#include "few_rows.h"
#include "left_out.h"

namespace kstgp::KSTGP_TARGET {

// More outputs at a time would outgrow the level-2 cache, which costs more than their features.
constexpr Index kMostPassOutputs = 256;
// The backward pass takes half as many, since it has more panels to keep in the cache.
constexpr Index kChunkFeatures = 192;
// Few rows are bound by memory, and the hardware follows runs of coefficients that are this long.
constexpr Index kFewRowsChunkFeatures = 3072;

// What both passes need for one tile.
template <class T>
class TiedPass {
 protected:
  using V = Vec<T>;

  TiedPass(const cpu::TiedShape& shape, const cpu::TiedTensors& tensors, Tile tile, bool backward,
           Scratch& scratch)
      : shape_(shape),
        tensors_(tensors),
        tile_(tile),
        outputs_(tile.outputs.size()),
        per_input_(shape.features()),
        leaves_one_out_(shape.set == cpu::FeatureSet::kAllButOne),
        has_few_rows_(!leaves_one_out_ && tile.rows.size() <= FewRowProducts<T>::kMostRows),
        chunk_inputs_(smaller((has_few_rows_ ? kFewRowsChunkFeatures
                               : backward    ? kChunkFeatures / 2
                                             : kChunkFeatures) /
                                  shape.coefficients(),
                              tile.inputs.size())),
        panel_rows_(smaller(kMostPanelRows, tile.rows.size())),
        y_grid_{shape.outputs, {1, 1, 1, 1}, {shape.x.positions(), 1, 1, 1}},
        maker_({tensors.basis, shape.points, shape.points, shape.cauchy, shape.set, shape.order},
               panel_rows_, backward, scratch),
        x_(Panel<T>::take(scratch, chunk_inputs_, panel_rows_)),
        factors_(Panel<T>::take(scratch, tensors.factors ? chunk_inputs_ : 0, panel_rows_)),
        features_(Panel<T>::take(scratch, chunk_inputs_ * per_input_, panel_rows_)),
        y_(Panel<T>::take(scratch, outputs_, panel_rows_)),
        coefficients_(
            Panel<T>::take(scratch, has_few_rows_ ? 0 : outputs_, chunk_inputs_ * per_input_ + 3)),
        few_rows_(panel_rows_, outputs_, coefficient_stride(), chunk_inputs_ * per_input_,
                  scratch) {}

  Index coefficient_stride() const { return shape_.inputs() * shape_.coefficients(); }

  T* first_coefficient(Address array, Index input) const {
    return pointer<T>(array) + tile_.outputs.begin * coefficient_stride() +
           input * shape_.coefficients();
  }

  // Copies a chunk's coefficients to coefficients_, and calls add_level(output, what they add).
  template <class AddLevel>
  KSTGP_LOOP void pack_coefficients(Range chunk, AddLevel add_level) const {
    const T* first = first_coefficient(tensors_.coefficients, chunk.begin);
    const Index stride = coefficient_stride();
    if (!leaves_one_out_)
      return pack(first, stride, coefficients_, outputs_, chunk.size() * per_input_);
    T totals[kChunkFeatures];
    for (Index i = 0; i < chunk.size(); ++i) totals[i] = maker_.total(chunk.begin + i);
    for (Index o = 0; o < outputs_; ++o) {
      T* target = coefficients_[o]->lanes();
      add_level(o, leave_out(first + o * stride, totals, chunk.size(), shape_.points,
                             chunk.end == shape_.inputs(), target));
    }
  }

  // The hardware does not follow one short run for each output. So while the features of a chunk's
  // input number i are made, a share of those runs is fetched, for this chunk or a later one.
  KSTGP_INLINE void prefetch_share(Address array, Range chunk, Index i, Index chunks_ahead) const {
    const Index input = chunk.begin + chunks_ahead * chunk_inputs_;
    if (!array || has_few_rows_ || input >= tile_.inputs.end) return;
    const T* first = first_coefficient(array, input);
    const Index stride = coefficient_stride(), run = chunk.size() * shape_.coefficients();
    for (Index o = i; o < outputs_; o += chunk.size()) {
      for (Index k = 0; k < run; k += 64 / sizeof(T))
        __builtin_prefetch(first + o * stride + k, 0, 2);
    }
  }

  void read_inputs(const PatchRows<T>& rows, Range chunk) const {
    rows.read(tensors_.x, chunk, x_);
    if (tensors_.factors) rows.read(tensors_.factors, chunk, factors_);
  }

  // Makes the features of a chunk's input number i.
  KSTGP_INLINE void evaluate(Range chunk, Index i, int vectors, Panel<T> features) {
    maker_.evaluate(chunk.begin + i, x_[i], vectors, features,
                    tensors_.factors ? factors_[i] : nullptr);
  }

  void report(Range rows, Range chunk) const {
    cpu::report_progress(rows.size() * chunk.size() * per_input_ * (1 + outputs_ / 16));
  }

  const cpu::TiedShape& shape_;
  const cpu::TiedTensors& tensors_;
  const Tile tile_;
  const Index outputs_, per_input_;
  const bool leaves_one_out_, has_few_rows_;
  const Index chunk_inputs_, panel_rows_;
  const cpu::PatchGrid y_grid_;
  Features<T> maker_;
  const Panel<T> x_, factors_, features_, y_;  // Their lanes run along the rows.
  const Panel<T> coefficients_;
  const FewRowProducts<T> few_rows_;
};

// y[r, o] += bias[o] + sum over the tile's i and j of coefficients[o, i, j] feature_ij(x[r, i])
template <class T>
struct TiedForward : TiedPass<T> {
  TiedForward(const cpu::TiedShape& shape, const cpu::TiedTensors& tensors, Tile tile,
              Scratch scratch)
      : TiedPass<T>(shape, tensors, tile, false, scratch),
        levels_(scratch.take<double>(this->outputs_)) {}

  void run(Address y) {
    const T* bias = this->tile_.inputs.begin ? nullptr : pointer<T>(this->tensors_.bias);
    for (Index o = 0; o < this->outputs_; ++o) {
      levels_[o] = bias ? bias[this->tile_.outputs.begin + o] : 0;
    }
    for_pieces(this->tile_.rows, this->panel_rows_, [&](Range rows) {
      const PatchRows<T> x_rows(this->shape_.x, rows);
      const int vectors = ceil_div(rows.size(), kLanes<T>);
      for_pieces(this->tile_.inputs, this->chunk_inputs_, [&](Range chunk) {
        this->read_inputs(x_rows, chunk);
        for (Index i = 0; i < chunk.size(); ++i) {
          this->prefetch_share(this->tensors_.coefficients, chunk, i, 0);
          this->evaluate(chunk, i, vectors, this->features_.from(i * this->per_input_));
        }
        add_product(chunk, vectors, rows.begin == this->tile_.rows.begin);
        this->report(rows, chunk);
      });
      add_levels(vectors);
      PatchRows<T>(this->y_grid_, rows).add(this->y_, y, this->tile_.outputs);
    });
  }

 private:
  // The first panel of rows also finds the levels, which are the same for all.
  void add_product(Range chunk, int vectors, bool is_first_panel) const {
    const T* first = this->first_coefficient(this->tensors_.coefficients, chunk.begin);
    const Index lines = chunk.size() * this->per_input_;
    const bool adds = chunk.begin != this->tile_.inputs.begin;
    if (this->has_few_rows_) {
      for (Index o = 0; !adds && o < this->outputs_; ++o) *this->y_[o] = Vec<T>(0);
      return this->few_rows_.add_outputs(first, this->features_, lines, this->y_);
    }
    Factors<T> factors{first, this->coefficient_stride(), 1};
    if (this->leaves_one_out_) {
      is_first_panel ? this->pack_coefficients(chunk, [&](Index o, T part) { levels_[o] += part; })
                     : this->pack_coefficients(chunk, [](Index, T) {});
      factors = Factors<T>::of(this->coefficients_);
    }
    multiply(factors, this->features_, this->y_, this->outputs_, vectors, lines, adds);
  }

  void add_levels(int vectors) const {
    for (Index o = 0; o < this->outputs_; ++o) {
      const Vec<T> level = T(levels_[o]);
      for (int v = 0; v < vectors; ++v) this->y_[o][v] += level;
    }
  }

  double* const levels_;
};

// With g the gradient of y,
//   feature_ij~[r] = sum over o of coefficients[o, i, j] g[r, o]
//   coefficients~[o, i, j] = sum over r of g[r, o] feature_ij(x[r, i])
// and Features takes the first on to x and the basis. A thread finishes all rows for a slab of
// inputs whose sums fit in its scratch block, and then goes on to the next slab.
template <class T>
class TiedBackward : TiedPass<T> {
 public:
  using V = Vec<T>;

  TiedBackward(const cpu::TiedShape& shape, const cpu::TiedTensors& tensors,
               const cpu::TiedTensors& grads, bool kernel_grads, Tile tile, Scratch scratch)
      : TiedPass<T>(shape, tensors, tile, true, scratch),
        grads_(grads),
        kernel_grads_(kernel_grads),
        longest_sum_(shape.set == cpu::FeatureSet::kTerms ? kLongestSumOfTerms : this->panel_rows_),
        slab_inputs_(inputs_per_slab()),
        staged_outputs_(this->has_few_rows_ ? 0 : this->outputs_),
        grad_x_(Panel<T>::take(scratch, this->chunk_inputs_, this->panel_rows_)),
        grad_features_(
            Panel<T>::take(scratch, this->chunk_inputs_ * this->per_input_, this->panel_rows_)),
        g_by_rows_(Panel<T>::take(scratch, this->panel_rows_, this->outputs_)),
        part_(Panel<T>::take(scratch, this->chunk_inputs_ * shape.coefficients(), staged_outputs_)),
        totals_(Panel<T>::take(scratch, slab_inputs_ * this->per_input_, staged_outputs_)),
        lost_(Panel<T>::take(scratch, slab_inputs_ * this->per_input_, staged_outputs_)),
        basis_sums_(scratch.take<double>(slab_inputs_ * this->maker_.sum_count())),
        bias_sums_(scratch.take<double>(this->outputs_)) {}

  void run(Address grad_y) {
    const Tile& tile = this->tile_;
    const Index sum_count = this->maker_.sum_count();
    for (Index o = 0; o < this->outputs_; ++o) bias_sums_[o] = 0;
    for_pieces(tile.inputs, slab_inputs_, [&](Range slab) {
      for (Index k = 0; k < slab.size() * sum_count; ++k) basis_sums_[k] = 0;
      for_pieces(tile.rows, this->panel_rows_, [&](Range rows) {
        if (!has_one_panel() || slab.begin == tile.inputs.begin) read_gradient(grad_y, rows);
        const bool sums_rows = grads_.bias || grads_.coefficients;
        if (sums_rows && slab.begin == tile.inputs.begin) add_to_bias_sums(rows);
        const PatchRows<T> x_rows(this->shape_.x, rows);
        for_pieces(slab, this->chunk_inputs_,
                   [&](Range chunk) { run_chunk(x_rows, rows, chunk, chunk.begin - slab.begin); });
      });
      for (Index i = 0; grads_.basis && i < slab.size(); ++i) {
        this->maker_.store(basis_sums_ + i * sum_count, grads_.basis, slab.begin + i);
      }
      if (grads_.coefficients && !this->has_few_rows_) store_coefficient_sums(slab);
    });
    for (Index o = 0; grads_.bias && !tile.inputs.begin && o < this->outputs_; ++o) {
      pointer<T>(grads_.bias)[tile.outputs.begin + o] += T(bias_sums_[o]);
    }
  }

 private:
  // The rounding in a sum of terms is later multiplied by up to 1 / noise, so those sums are short.
  static constexpr Index kLongestSumOfTerms = 32;
  static constexpr Index kSlabBytes = 2 << 20;

  bool has_one_panel() const { return this->tile_.rows.size() == this->panel_rows_; }

  // One panel's gradient stays in the cache, so small slabs then cost nothing.
  Index inputs_per_slab() const {
    const Index line = (ceil_div(this->outputs_ * sizeof(T), 64) | 1) * 64;
    const Index bytes = 2 * this->per_input_ * line + this->maker_.sum_count() * sizeof(double);
    const Index chunks = has_one_panel() ? 1 : larger(kSlabBytes / bytes / this->chunk_inputs_, 1);
    return smaller(chunks * this->chunk_inputs_, this->tile_.inputs.size());
  }

  void read_gradient(Address grad_y, Range rows) const {
    PatchRows<T>(this->y_grid_, rows).read(grad_y, this->tile_.outputs, this->y_);
    if (!grads_.coefficients) return;
    if (const Index stride = this->shape_.outputs; this->y_grid_.pixels() == 1) {
      const T* first = pointer<T>(grad_y) + rows.begin * stride + this->tile_.outputs.begin;
      return pack(first, stride, g_by_rows_, rows.size(), this->outputs_);
    }
    for (Index r = 0; r < rows.size(); ++r) g_by_rows_[r][(this->outputs_ - 1) / V::kSize] = V(0);
    transpose<false>(this->y_.elements(), this->y_.element_stride(), g_by_rows_.elements(),
                     g_by_rows_.element_stride(), this->outputs_, rows.size());
  }

  void add_to_bias_sums(Range rows) const {
    for (Index o = 0; o < this->outputs_; ++o) {
      V sum(0);
      for (Index v = 0; v * V::kSize < rows.size(); ++v) sum += this->y_[o][v];
      bias_sums_[o] += sum_lanes(sum);
    }
  }

  void store_coefficient_sums(Range slab) const {
    const int count = this->shape_.coefficients();
    const auto store = [&](Panel<T> sums, Range inputs) {
      transpose<false>(sums.elements(), sums.element_stride(),
                       this->first_coefficient(grads_.coefficients, inputs.begin),
                       this->coefficient_stride(), inputs.size() * count, this->outputs_);
    };
    if (!this->leaves_one_out_) return store(totals_, slab);
    const Index vectors = ceil_div(this->outputs_, V::kSize);
    V of_levels[kMostPassOutputs / V::kSize];
    of_levels[vectors - 1] = V(0);
    for (Index o = 0; o < this->outputs_; ++o) of_levels->lanes()[o] = T(bias_sums_[o]);
    for_pieces(slab, this->chunk_inputs_, [&](Range chunk) {
      for (Index input = chunk.begin; input < chunk.end; ++input) {
        restore_left_out(totals_.from((input - slab.begin) * this->per_input_),
                         this->maker_.total(input), of_levels, count, vectors,
                         part_.from((input - chunk.begin) * count));
      }
      store(part_, chunk);
    });
  }

  // The chunk's first input is number `place` of its slab.
  void run_chunk(const PatchRows<T>& x_rows, Range rows, Range chunk, Index place) {
    const int vectors = ceil_div(rows.size(), V::kSize);
    const Index per_input = this->per_input_, lines = chunk.size() * per_input;
    const bool goes_on = grads_.x || grads_.basis;
    if (goes_on) find_feature_gradient(chunk, vectors);
    this->read_inputs(x_rows, chunk);
    for (Index i = 0; i < chunk.size(); ++i) {
      const Panel<T> own = grads_.coefficients ? this->features_.from(i * per_input) : Panel<T>{};
      if (has_one_panel()) this->prefetch_share(grads_.coefficients, chunk, i, 0);
      this->evaluate(chunk, i, vectors, own);
      if (!goes_on) continue;
      this->prefetch_share(this->tensors_.coefficients, chunk, i, 1);
      double* sums = grads_.basis ? basis_sums_ + (place + i) * this->maker_.sum_count() : nullptr;
      this->maker_.backward(grad_features_.from(i * per_input), grad_x_[i], sums, kernel_grads_);
    }
    if (grads_.x) x_rows.add(grad_x_, grads_.x, chunk);
    if (grads_.coefficients && this->has_few_rows_) {
      this->few_rows_.coefficient_gradient(
          this->y_, this->features_, lines,
          this->first_coefficient(grads_.coefficients, chunk.begin));
    } else if (grads_.coefficients) {
      add_to_coefficient_sums(rows, place * per_input, lines);
    }
    this->report(rows, chunk);
  }

  void find_feature_gradient(Range chunk, int vectors) const {
    const T* first = this->first_coefficient(this->tensors_.coefficients, chunk.begin);
    const Index lines = chunk.size() * this->per_input_;
    if (this->has_few_rows_)
      return this->few_rows_.feature_gradient(first, this->y_, lines, grad_features_);
    // In place, the outputs' lines could all fall in a few sets of the cache.
    this->pack_coefficients(chunk, [](Index, T) {});
    multiply(Factors<T>::of(this->coefficients_).transposed(), this->y_, grad_features_, lines,
             vectors, this->outputs_);
  }

  // Short sums over rows are added up by Kahan's method, since equal rows all round the same way.
  void add_to_coefficient_sums(Range rows, Index first_line, Index lines) const {
    const Index vectors = ceil_div(this->outputs_, V::kSize);
    const Panel<T> totals = totals_.from(first_line), lost = lost_.from(first_line);
    for_pieces({0, rows.size()}, longest_sum_, [&](Range some) {
      const Index earlier = rows.begin + some.begin - this->tile_.rows.begin;
      multiply(Factors<T>::of(this->features_).from(0, some.begin), g_by_rows_.from(some.begin),
               earlier ? part_ : totals, lines, vectors, some.size());
      if (!earlier) return;
      const bool is_second = earlier == longest_sum_;
      for (Index line = 0; line < lines; ++line) {
        V *total = totals[line], *error = lost[line], *part = part_[line];
        for (Index v = 0; v < vectors; ++v) {
          const V corrected = is_second ? part[v] : part[v] - error[v], next = total[v] + corrected;
          error[v] = (next - total[v]) - corrected;
          total[v] = next;
        }
      }
    });
  }

  const cpu::TiedTensors& grads_;
  const bool kernel_grads_;
  const Index longest_sum_, slab_inputs_;
  const Index staged_outputs_;  // Few rows need no copy of the coefficients or their sums.
  const Panel<T> grad_x_, grad_features_;            // Their lanes run along the rows.
  const Panel<T> g_by_rows_, part_, totals_, lost_;  // Their lanes run along the outputs.
  double *const basis_sums_, *const bias_sums_;
};

}  // namespace kstgp::KSTGP_TARGET
