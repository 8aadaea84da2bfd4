#include "backends/cpu/pointwise.hpp"

#include <cstdlib>
#include <numeric>

namespace kiln::cpu {
namespace {

/// Room for the longest program at one vector a register. Shorter ones use less, to share the cache.
constexpr Index kRegisterFileBytes = Microcode::kMaxValues * kMaxLanes * 8;
constexpr Index kPreferredRegisterBytes = 12 << 10;
constexpr Index kTransposingWidth = 32;
constexpr Index kTableEntries = 256;

/// Whether the output is many bytes that depend on nothing but those of input 0 and on single numbers.
bool suits_table(const Grid& grid, std::span<const DType> inputs, DType output) {
  if (inputs.empty() || !is_8bit(inputs[0]) || !is_8bit(output) || grid.step(0) != 1 || grid.step(1) != 1) return false;
  for (std::size_t t = 2; t <= inputs.size(); ++t) {
    if (!grid.is_even(t) || grid.stride(t) != 0 || grid.step(t) != 0) return false;
  }
  return grid.rows() * grid.cols() >= 2 * kTableEntries;
}

}  // namespace

std::vector<DType> dtypes_of(std::span<const TensorView> views) {
  std::vector<DType> dtypes;
  for (const TensorView& view : views) dtypes.push_back(view.dtype);
  return dtypes;
}

Grid operand_grid(std::span<const TensorView> inputs, const TensorView& output, bool reordered) {
  std::vector<Ints> strides = {byte_strides(output, output.shape)};
  for (const TensorView& input : inputs) strides.push_back(byte_strides(input, output.shape));
  return reordered ? Grid::reordered(output.shape, strides) : Grid(output.shape, strides);
}

Pointwise::Pointwise(const Routines& routines, const Program& program, std::span<const DType> inputs, DType output,
                     Grid grid)
    : routines_(&routines),
      code_(translate(routines, program, inputs, output).value()),
      grid_(std::move(grid)),
      lanes_(routines.lanes) {
  const Index elements = kPreferredRegisterBytes / (code_.registers * code_.widest_lane);
  max_width_ = capacity_ = std::clamp<Index>(elements / kMaxLanes, 1, 64) * kMaxLanes;
  for (std::size_t t = 0; t <= inputs.size(); ++t) {
    const bool transposed = grid_.stride(t) != 0 && std::abs(grid_.stride(t)) < std::abs(grid_.step(t));
    if (transposed)
      max_width_ =
          std::min(max_width_, std::max(kTransposingWidth, capacity_ / grid_.even_rows(0) / kMaxLanes * kMaxLanes));
  }
  uses_table_ = code_.lines.size() > 1 && suits_table(grid_, inputs, output) && !may_fault(program);
}

Pointwise::Pointwise(const Routines& routines, const Program& program, std::span<const TensorView> inputs,
                     const TensorView& output)
    : Pointwise(routines, program, dtypes_of(inputs), output.dtype, operand_grid(inputs, output, true)) {}

void Pointwise::run_block(const Addresses& addresses, const Patch& block, const Slot* first) const {
  using Kind = Microcode::Line::Kind;
  const auto input = [&](int index) {
    if (index == 0 && first != nullptr) return *first;
    return locate(static_cast<std::size_t>(index) + 1, address(addresses.inputs[index]), block.row, block.col);
  };
  const Slot out = locate(0, addresses.output, block.row, block.col);
  if (code_.is_copy()) {
    const Slot in = input(code_.lines[0].a);
    return code_.store(out, in, in, in, block.rows, block.cols);
  }

  alignas(64) std::byte registers[kRegisterFileBytes];
  Slot slots[Microcode::kMaxValues];
  const Index width = (block.cols + lanes_ - 1) & -lanes_;
  // Arithmetic touches whole vectors, so it may work on the operands' own memory only where rows end with one.
  const bool whole = width == block.cols;
  Slot* slot = slots;
  for (const Microcode::Line& line : code_.lines) {
    const Index lane = line.lane_bytes;
    *slot = {registers + line.block * capacity_ * code_.widest_lane, width * lane, lane};
    if (line.kind == Kind::kOperation) {
      const bool writes_output = &line == &code_.lines.back() && whole && !code_.store_converts && out.step == lane;
      line.operation(writes_output ? out : *slot, slots[line.a], slots[line.b], slots[line.c], block.rows, block.cols);
      if (writes_output) return;
    } else if (line.kind == Kind::kConstant) {
      *slot = {reinterpret_cast<std::byte*>(const_cast<std::int32_t*>(code_.constants[line.a].words)), 0, 0};
    } else if (const Slot in = input(line.a); whole && !line.converts && in.step == lane) {
      *slot = in;
    } else {
      if (code_.lines.size() == 1 && !code_.store_converts)
        return line.operation(out, in, in, in, block.rows, block.cols);
      const Index rows = in.stride == 0 ? 1 : block.rows;
      slot->stride = in.stride == 0 ? 0 : in.step == 0 ? lanes_ * lane : slot->stride;
      line.operation(*slot, in, in, in, rows, in.step == 0 ? 1 : block.cols);
      if (in.step == 0 && lane == 4) code_.splat(*slot, *slot, *slot, *slot, rows, 1);
      if (in.step == 0) slot->step = 0;
    }
    ++slot;
  }
  code_.store(out, slot[-1], slot[-1], slot[-1], block.rows, block.cols);
}

void Pointwise::run(const Addresses& addresses, Patch patch, const Slot* first) const {
  const bool is_copy = code_.is_copy();
  const Index widest = std::min(patch.cols, max_width_);
  const Index height = is_copy ? patch.rows : capacity_ / ((widest + lanes_ - 1) & -lanes_);
  for (Index done = 0, rows = 0; done < patch.rows; done += rows) {
    rows = std::min({patch.rows - done, height, grid_.even_rows(patch.row + done)});
    for (Index col = 0, cols = 0; col < patch.cols; col += cols) {
      cols = is_copy ? patch.cols : std::min(patch.cols - col, widest);
      if (!is_copy && cols > 4 * lanes_) cols &= -lanes_;
      Slot corner = {};
      if (first != nullptr)
        corner = {first->data + done * first->stride + col * first->step, first->stride, first->step};
      run_block(addresses, {patch.row + done, rows, patch.col + col, cols}, first != nullptr ? &corner : nullptr);
    }
  }
}

void Pointwise::look_up(const Addresses& addresses, const Patch& patch, const std::uint8_t* table) const {
  for (Index row = patch.row, rows = 0; row < patch.row + patch.rows; row += rows) {
    rows = std::min(patch.row + patch.rows - row, grid_.even_rows(row));
    routines_->look_up(table, locate(0, addresses.output, row, patch.col),
                       locate(1, address(addresses.inputs[0]), row, patch.col), rows, patch.cols);
  }
}

void Pointwise::run_all(Device& device, const Addresses& addresses) const {
  std::uint8_t table[kTableEntries];
  if (uses_table_) {
    std::uint8_t codes[kTableEntries];
    std::iota(std::begin(codes), std::end(codes), 0);
    const Slot every_code = {reinterpret_cast<std::byte*>(codes), kTableEntries, 1};
    // As a job, for the floating-point mode of one.
    device.pool.run(1, [&](Index /*task*/, int /*thread*/) {
      run({addresses.inputs, reinterpret_cast<std::byte*>(table)}, {0, 1, 0, kTableEntries}, &every_code);
    });
  }
  constexpr Index kColumnUnit = 4 * kMaxLanes;
  const Index rows = grid_.rows(), cols = grid_.cols(), units = ceil_div(cols, kColumnUnit);
  const Index wanted = device.tasks_for(rows * cols * (uses_table_ ? 2 : std::ssize(code_.lines)) / 4);
  // A few long rows are cut across instead.
  const Index row_parts = rows < 4 * wanted && units >= wanted ? 1 : std::min(rows, wanted);
  const Index col_parts = std::min(units, wanted / row_parts);
  device.pool.run(row_parts * col_parts, [&](Index task, int /*thread*/) {
    const Index r = task / col_parts, c = task % col_parts;
    const Index row = rows * r / row_parts, col = units * c / col_parts * kColumnUnit;
    const Index col_end = std::min(cols, units * (c + 1) / col_parts * kColumnUnit);
    const Patch part = {row, rows * (r + 1) / row_parts - row, col, col_end - col};
    uses_table_ ? look_up(addresses, part, table) : run(addresses, part);
  });
}

}  // namespace kiln::cpu
