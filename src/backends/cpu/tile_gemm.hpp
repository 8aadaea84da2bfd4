#pragma once

#include "backends/cpu/bound_product.hpp"

namespace kiln::cpu {

/// Whether this product of floats, with these many rows in each matrix, is quicker on AMX as sums of BF16 parts.
bool suits_splitting(const Product& product, const Device& device, Index rows, const Ints& right_shape);

/// A product that `Product::tile_kind` gives a kind. Each task passes blocks of weights over its spans of rows, which
/// it reads in place where it can, and otherwise gathers. Deep sums are made a stretch of steps at a time, so that both
/// fit the cache. That changes no bit.
class TileGemm : public BoundProduct {
 public:
  TileGemm(Device& device, const Product& product, std::span<const TensorView> inputs, const Ints& right_shape,
           const TensorView& output, const Bindings& symbols, Workspace& workspace);

  void run_all(const Operands& operands) const;

 private:
  struct Range {
    Index first, end;
    Index size() const { return end - first; }
    Range part(Index index, Index parts) const {
      return {first + size() * index / parts, first + size() * (index + 1) / parts};
    }
    /// At most `most`, from `start` on.
    Range from(Index start, Index most) const { return {start, std::min(start + most, end)}; }
  };
  struct Task {
    const Operands& operands;
    const Head& head;
    Matrix matrix;
    Range spans, panels;
    int thread;
  };

  void choose_spans();
  void list_pieces();
  void list_offsets();
  Index stretch_steps(Index spans) const;
  double task_cycles(Index spans, Index panels, bool shares_rows) const;
  void divide_work();
  void reserve(Workspace& workspace, bool has_prologue);

  /// The first row of a matrix that is in no earlier span.
  Index fresh_row(Index span) const { return span / line_spans_ * line_ + span % line_spans_ * height_; }
  Range rows_of(const Task& task, Range spans) const;
  void gather(const Task& task, Range rows, Range steps) const;
  /// Lists the spans for `multiply`, once their rows are readable.
  void prepare(const Task& task, Range spans, Range steps) const;
  Runs weights_of(const Task& task, Range panels, Range steps) const;
  /// Floats are split first.
  TileBlock block_of(const Task& task, Range panels, Range steps) const;
  void multiply(const Task& task, TileBlock& block, Range spans, Index first_panel) const;
  void run_blocks(const Task& task) const;
  void run_one_block(const Task& task) const;

  TileKind kind_;
  TileRoutines routines_;
  Index parts_;
  Index step_words_;  ///< Of the left operand, before it is gathered.
  Index steps_, step_bytes_;
  bool is_in_place_ = false;
  /// Rows come in lines that are evenly spaced. The last span of each overlaps the one before, so as to be whole.
  Index line_ = 0, line_spans_ = 0, height_ = 0, spans_ = 0;
  std::vector<Piece> pieces_;
  Ints first_pieces_, offsets_;  ///< Of each step.
  Index row_parts_ = 1, col_parts_ = 1, stretch_ = 1, block_panels_ = 1;
  /// With only one block of weights, a task prepares this many spans at a time, just before their use. Else 0.
  Index batch_spans_ = 0;
  Index gathered_stride_ = 0;
  Workspace::Part listed_, gathered_, made_, split_, partial_, results_;
};

}  // namespace kiln::cpu
