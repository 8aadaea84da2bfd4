#include "ir/steps.hpp"

#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

double elements_in(std::span<const Dim> shape) {
  double count = 1;
  for (const Dim& size : shape) count *= static_cast<double>(size.value());
  return count;
}

/// The terms behind each element of the result.
double terms_of_result(const Op& op, std::span<const Value> operands) {
  if (op.is<op::MatMul>()) return static_cast<double>(operands[0].dim(-1).value());
  if (is_product(op)) return elements_in(std::span(operands[1].shape()).subspan(1));
  if (const auto* pool = op.as<op::Pool>()) return elements_in(to_shape(pool->kernel));
  if (op.is<op::Attention>()) return 2 * static_cast<double>(operands[1].dim(1).value());
  if (op.is<op::Recurrent>()) return static_cast<double>(operands[1].dim(1).value());
  if (const auto* resize = op.as<op::Resize>(); resize && resize->interpolation != Interpolation::kNearest) return 16;
  if (op.is<op::GridSample>()) return std::pow(4, operands[0].rank() - 2);
  if (op.is<op::SelectBoxes>()) return elements_in(std::span(operands[1].shape()).subspan(1));
  // Its boxes may decide how many samples it takes.
  return op.is<op::RoiAlign>() ? HUGE_VAL : 1;
}

}  // namespace

double steps_of(const Op& op, std::span<const Value> operands, std::span<const TensorType> results) {
  if (op.is<op::Constant>()) return 0;
  const bool reads_a_part = op.is<op::Slice>() || op.is<op::Gather>();
  double read = 0, written = 1;
  for (const Value operand : operands) read += reads_a_part ? 0 : elements_in(operand.shape());
  for (const TensorType& result : results) written += elements_in(result.shape);
  return std::max(read, written * std::max(terms_of_result(op, operands), 1.0));
}

}  // namespace kiln
