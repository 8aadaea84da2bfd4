#pragma once

#include <span>

#include "backends/cpu/grid.hpp"
#include "backends/cpu/kernel.hpp"
#include "backends/cpu/microcode.hpp"

namespace kiln::cpu {

/// Some rows and columns of a Grid.
struct Patch {
  Index row, rows, col, cols;
};

/// The addresses of one run. A program's input i is `inputs[i]`.
struct Addresses {
  const TensorView* inputs;
  std::byte* output;
};

/// A program bound to the shapes and strides of its operands. Tensor 0 of its grid is the output, and tensor i + 1
/// is input i.
class Pointwise {
 public:
  Pointwise() = default;
  /// The program must be one that `translate` takes.
  Pointwise(const Routines& routines, const Program& program, std::span<const DType> inputs, DType output, Grid grid);
  /// Inputs broadcast to the output, and are visited in whatever order suits memory.
  Pointwise(const Routines& routines, const Program& program, std::span<const TensorView> inputs,
            const TensorView& output);

  const Grid& grid() const { return grid_; }
  /// With `first`, input 0 is read from there instead, starting at the patch's corner.
  void run(const Addresses& addresses, Patch patch, const Slot* first = nullptr) const;
  void run_all(Device& device, const Addresses& addresses) const;

 private:
  Slot locate(std::size_t tensor, std::byte* base, Index row, Index col) const {
    return {base + grid_.offset(tensor, row) + col * grid_.step(tensor), grid_.stride(tensor), grid_.step(tensor)};
  }
  void run_block(const Addresses& addresses, const Patch& block, const Slot* first) const;
  void look_up(const Addresses& addresses, const Patch& patch, const std::uint8_t* table) const;

  const Routines* routines_ = nullptr;
  Microcode code_;
  Grid grid_;
  Index lanes_ = 1, capacity_ = 0, max_width_ = 0;
  /// Whether `run_all` computes only the 256 results that the bytes of input 0 can have, and looks the rest up.
  bool uses_table_ = false;
};

std::vector<DType> dtypes_of(std::span<const TensorView> views);
/// The grid of a program's operands, in the output's own order.
Grid operand_grid(std::span<const TensorView> inputs, const TensorView& output, bool reordered);

}  // namespace kiln::cpu
