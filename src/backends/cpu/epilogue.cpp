#include "backends/cpu/epilogue.hpp"

#include <cmath>

namespace kiln::cpu {
namespace {

/// The one instruction that reads `index`, or -1.
int only_reader(const Program& program, const std::vector<int>& uses, int index) {
  for (int i = index + 1; uses[index] == 1 && i < std::ssize(program.code); ++i) {
    const Instruction& step = program.code[i];
    const int count = step.operand_count();
    if ((count > 0 && step.a == index) || (count > 1 && step.b == index) || (count > 2 && step.c == index)) return i;
  }
  return -1;
}

/// The one instruction that loads input 0, or -1.
int sums_instruction(const Program& program) {
  int found = -1;
  for (int i = 0; i < std::ssize(program.code); ++i) {
    if (program.code[i].code != Opcode::kInput || program.code[i].a != 0) continue;
    if (found >= 0) return -1;
    found = i;
  }
  return found;
}

}  // namespace

int Epilogue::take_head(const Program& program, int sums, const Grid& grid, std::span<const DType> inputs) {
  const std::vector<int> uses = use_counts(program);
  // The other operand, if the one reader of `at` is `fn`.
  const auto partner = [&](int at, BinaryFn fn) -> const Instruction* {
    const int reader = only_reader(program, uses, at);
    if (reader < 0) return nullptr;
    const Instruction& step = program.code[reader];
    return step.code == Opcode::kBinary && step.binary == fn ? &program.code[step.a == at ? step.b : step.a] : nullptr;
  };
  // The same, if it is an input with even, dense rows; with `one_row`, the same row everywhere. Else 0.
  const auto partner_input = [&](int at, BinaryFn fn, bool one_row) {
    const Instruction* other = partner(at, fn);
    if (other == nullptr || other->code != Opcode::kInput || inputs[other->a] != other->type) return 0;
    const auto tensor = static_cast<std::size_t>(other->a) + 1;
    return grid.step(tensor) == 4 && grid.is_even(tensor) && (!one_row || grid.stride(tensor) == 0) ? other->a : 0;
  };
  const auto bound = [&](int at, BinaryFn fn) {
    const Instruction* other = partner(at, fn);
    return other != nullptr && other->code == Opcode::kLiteral ? static_cast<float>(other->real) : NAN;
  };

  int at = sums;
  if (inputs[0] == DType::kInt32) {
    offsets_ = partner_input(at, BinaryFn::kAdd, true);
    if (offsets_ != 0) at = only_reader(program, uses, at);
    const int cast = only_reader(program, uses, at);
    if (cast < 0 || program.code[cast].code != Opcode::kCast || program.code[cast].type != DType::kFloat32) return at;
    scales_ = partner_input(cast, BinaryFn::kMul, true);
    if (scales_ == 0) return at;
    at = only_reader(program, uses, cast);
  }
  for (int i = 0; i < 2; ++i) {
    addends_[i] = partner_input(at, BinaryFn::kAdd, false);
    if (addends_[i] == 0) break;
    head_.strides[i] = grid.stride(static_cast<std::size_t>(addends_[i]) + 1) / 4;
    at = only_reader(program, uses, at);
  }
  for (int reader = only_reader(program, uses, at); reader >= 0; reader = only_reader(program, uses, at = reader)) {
    const Instruction& step = program.code[reader];
    const float low = step.code == Opcode::kUnary && step.unary == UnaryFn::kRelu ? 0 : bound(at, BinaryFn::kMax);
    const float high = bound(at, BinaryFn::kMin);
    if (low <= head_.high) {
      head_.low = std::max(head_.low, low);
    } else if (high >= head_.low) {
      head_.high = std::min(head_.high, high);
    } else {
      break;
    }
  }
  return at;
}

Epilogue::Epilogue(const Routines& routines, const Program& program, DType sums, std::span<const TensorView> inputs,
                   const TensorView& output) {
  std::vector<TensorView> operands(inputs.begin(), inputs.end());
  operands[0] = dense_view(sums, {});
  std::vector<DType> dtypes;
  for (const TensorView& operand : operands) dtypes.push_back(operand.dtype);
  Grid grid = operand_grid(operands, output, false);
  holds_sums_ = size_of(output.dtype) == 4 && grid.is_even(0) && (grid.step(0) == 4 || grid.cols() == 1);

  head_.low = -HUGE_VALF;
  head_.high = HUGE_VALF;
  Program tail = program.empty() ? Program::cast(sums, output.dtype) : program;
  int covered = sums_instruction(tail);
  if (covered >= 0) {
    covered = take_head(tail, covered, grid, dtypes);
    dtypes[0] = tail.code[covered].type;
    tail.code[covered] = {.code = Opcode::kInput, .type = dtypes[0]};
  }
  has_tail_ = covered != std::ssize(tail.code) - 1;
  tail_ = Pointwise(routines, tail, dtypes, output.dtype, std::move(grid));
}

Head Epilogue::head_at(const Addresses& addresses, Index row, Index col) const {
  Head head = head_;
  if (offsets_ != 0) head.offsets = addresses.inputs[offsets_].as<std::int32_t>() + col;
  if (scales_ != 0) head.scales = addresses.inputs[scales_].as<float>() + col;
  for (int i = 0; i < 2 && addends_[i] != 0; ++i) {
    head.addends[i] = addresses.inputs[addends_[i]].as<float>() + row * head.strides[i] + col;
  }
  return head;
}

}  // namespace kiln::cpu
