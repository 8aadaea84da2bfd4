#include "passes/fused_program.hpp"

#include <algorithm>

namespace kiln {
namespace {

/// Scales and zero points stay operands, so that one compiled kernel serves every layer and every calibration.
bool takes_immediates(const Node& node) { return node.op.is<op::Binary>() || node.op.is<op::Where>(); }

bool is_immediate(Value value) { return value.scalar() && (is_float(value.dtype()) || is_integer(value.dtype())); }

}  // namespace

bool is_widening(const Node& node) {
  if (!is_elementwise(node.op) || !is_quantized_type(node.inputs[0].dtype())) return false;
  if (!is_float(node.output().dtype()) || is_fp8(node.output().dtype())) return false;
  return node.inputs.size() <= 3 && node.inputs[0].shape() == node.output().shape() &&
         std::all_of(node.inputs.begin() + 1, node.inputs.end(), [](Value v) { return v.constant(); });
}

std::size_t added_operands(const Node& node) {
  std::size_t count = 0;
  for (const Value input : node.inputs) {
    if (is_widening(input.node())) {
      count += input.node().inputs.size();
    } else if (!takes_immediates(node) || !is_immediate(input)) {
      ++count;
    }
  }
  return count - std::min<std::size_t>(count, 1);
}

void FusedProgram::start_with_product(const Node& product) {
  first_input_ = 1;
  std::vector<int> inputs = {program_.input(0, accumulator_type(product.inputs[0].dtype()))};
  for (std::size_t i = 2; i < product.inputs.size(); ++i) inputs.push_back(read(product.inputs[i], false));
  const Program& epilogue = *epilogue_of(product.op);
  computed_[product.output()] = epilogue.empty() ? inputs[0] : program_.call(epilogue, inputs);
}

void FusedProgram::append(const Node& node) {
  // A kernel needs at least one operand to take its shape from.
  const bool immediates = takes_immediates(node) && !std::all_of(node.inputs.begin(), node.inputs.end(), is_immediate);
  std::vector<int> inputs;
  for (const Value input : node.inputs) inputs.push_back(read(input, immediates));
  Program own = to_program(node.op, dtypes_of(node.inputs));
  // Between fused ops a 16-bit float is not rounded, unless the model asks for that with a Cast.
  const Instruction& last = own.code.back();
  const bool rounds = last.code == Opcode::kCast && last.type != compute_type(last.type) &&
                      last.a + 2 == std::ssize(own.code) && own.code[last.a].type == DType::kFloat32;
  if (rounds && (node.op.is<op::Unary>() || takes_immediates(node))) own.code.pop_back();
  rewriter_.absorb(node);
  computed_[node.output()] = program_.call(own, inputs);
}

Program FusedProgram::finish(Value result) && {
  const int last = computed_.at(result);
  if (program_.code[last].type != result.dtype() || last + 1 != std::ssize(program_.code)) {
    program_.code.push_back({.code = Opcode::kCast, .type = result.dtype(), .a = last});
  }
  return std::move(program_);
}

int FusedProgram::read(Value old, bool may_inline) {
  if (!computed_.contains(old) && is_widening(old.node())) append(old.node());
  if (const auto found = computed_.find(old); found != computed_.end()) return found->second;
  if (may_inline && is_immediate(old)) {
    return is_float(old.dtype()) ? program_.literal(compute_type(old.dtype()), *old.scalar())
                                 : program_.integer_literal(old.dtype(), old.constant()->to_ints()[0]);
  }
  operands_.push_back(rewriter_[old]);
  return computed_[old] = program_.input(first_input_ + static_cast<int>(operands_.size()) - 1, old.dtype());
}

}  // namespace kiln
