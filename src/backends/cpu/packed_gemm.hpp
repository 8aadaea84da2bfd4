#pragma once

#include "backends/cpu/epilogue.hpp"
#include "backends/cpu/packed_matrix.hpp"

namespace kiln::cpu {

/// Whether the kernels for rounded rows take these weights.
bool can_round_rows(const PackedLayout& layout);

/// A MatMul by a PackedMatrix, bound to its shapes. A few rows decode the weights in registers as these stream in from
/// memory. Many rows share panels that are widened once, in the cache. Both ways give the same bits.
class PackedGemm {
 public:
  /// The inputs are the left operand, with dense rows, and then the epilogue's.
  PackedGemm(Device& device, const PackedMatrix& matrix, bool rounds_rows, const Program& epilogue,
             const Arguments& shapes, Workspace& workspace);

  void run(const Arguments& arguments) const;

 private:
  /// Neighbouring panels, and those to fetch meanwhile.
  struct Block {
    Index first, count;
    const std::byte *panels, *next;
  };

  void divide_work();
  Index first_row(Index strip) const { return rows_ * strip / strips_; }
  const float* row_at(const Arguments& arguments, Index row) const;
  void round_strip(const Arguments& arguments, Index strip) const;
  void run_part(const Arguments& arguments, Index row_part, Index col_part, int thread) const;
  void multiply_strip(const Arguments& arguments, const Block& block, Index strip, Index ahead_bytes,
                      float* sums) const;
  void finish_strip(const Arguments& arguments, const Block& block, Index strip, float* sums) const;

  Device* device_;
  const PackedRoutines* routines_;
  const PackedMatrix* matrix_;
  bool rounds_, widens_ = false;
  PackedLayout layout_;  ///< Of what is multiplied, unless that is floats.
  Epilogue epilogue_;
  Grid left_;
  Index rows_, strips_ = 1, groups_, panel_bytes_ = 0, block_panels_ = 1, row_parts_ = 1, col_parts_ = 1;
  Workspace::Part rounded_, widened_, sums_;
};

}  // namespace kiln::cpu
