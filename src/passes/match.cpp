#include "passes/match.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace kiln {
namespace {
constexpr std::string_view kRearranged = " (rearranged)";
}

Program program_of(const Node& node) {
  if (is_product(node.op)) {
    Program epilogue = *epilogue_of(node.op);
    if (epilogue.empty()) epilogue.input(0, accumulator_type(node.inputs[0].dtype()));
    return epilogue;
  }
  return to_program(node.op, dtypes_of(node.inputs));
}

bool is(Value value, UnaryFn fn) { return value.as<op::Unary>() && value.as<op::Unary>()->fn == fn; }
bool is(Value value, BinaryFn fn) { return value.as<op::Binary>() && value.as<op::Binary>()->fn == fn; }

bool divides_integers(const Instruction& step) {
  return step.code == Opcode::kBinary && !is_float(step.type) &&
         (step.binary == BinaryFn::kDiv || step.binary == BinaryFn::kMod || step.binary == BinaryFn::kRem);
}

std::vector<std::pair<Value, Value>> either_order(Value value, BinaryFn fn) {
  if (!is(value, fn)) return {};
  return {{value.input(0), value.input(1)}, {value.input(1), value.input(0)}};
}

bool is_view(const Op& op) {
  return op.is<op::Reshape>() || op.is<op::Transpose>() || op.is<op::Slice>() || op.is<op::Expand>();
}

bool is_bare_product(const Op& op) { return is_product(op) && epilogue_of(op)->empty(); }

int output_axis(const Node& product) {
  const auto* matmul = product.op.as<op::MatMul>();
  return matmul ? product.inputs[1].rank() - (matmul->transpose_b ? 2 : 1) : 0;
}

bool is_per_channel(Value value, Value result) {
  if (value.rank() > result.rank()) return false;
  const Dim count = product(value.shape());
  return count == 1 || (count == value.dim(-1) && count == result.dim(-1));
}

double largest_magnitude(const Tensor& tensor, bool finite_only) {
  const Tensor floats = tensor.dtype() == DType::kFloat32 ? tensor : tensor.cast(DType::kFloat32);
  const std::span elements(floats.as<const float>(), static_cast<std::size_t>(floats.size()));
  if (!finite_only && !std::ranges::all_of(elements, [](float x) { return std::isfinite(x); })) return HUGE_VAL;
  return largest_finite_magnitude(elements);
}

std::optional<double> Facts::number(Value value) {
  while (value.as<op::Expand>() || value.as<op::Reshape>()) value = value.input(0);
  const Tensor* data = value.constant();
  // A weight of several elements that happen to be equal is still a weight.
  if (!data || data->size() == 0 || (data->size() > 1 && value.is_weight())) return std::nullopt;
  const std::size_t width = size_of(data->dtype());
  if (std::memcmp(data->data(), data->as<char>() + width, data->bytes() - width) != 0) return std::nullopt;
  used_.push_back(value);
  return Tensor::copy_of({data->data(), data->dtype(), {}}).to_doubles()[0];
}

std::optional<std::pair<Value, double>> Facts::scaled(Value value) {
  if (!is_float(value.dtype())) return std::nullopt;
  auto pairs = either_order(value, BinaryFn::kMul);
  const bool divides = is(value, BinaryFn::kDiv);
  if (divides) pairs = {{value.input(0), value.input(1)}};
  for (const auto& [x, factor] : pairs) {
    if (x.type() != value.type()) continue;
    const auto c = number(factor);
    if (c && std::isnormal(*c)) return std::pair{x, divides ? 1 / *c : *c};
  }
  return std::nullopt;
}

void Facts::pin(Rewriter& rewriter) const {
  for (const Value value : used_) {
    if (value.is_weight()) rewriter.builder().pin(rewriter[value]);
  }
}

Graph copy_graph(const Graph& graph, Evaluator evaluator) {
  return rewrite(graph, evaluator, [](Rewriter&, const Node&) { return Replacement{}; });
}

Value copy_constant(Builder& b, Value constant) { return b.add(constant.node().op); }

Value add_or_fold(Builder& b, const Op& op, const std::vector<Value>& operands) {
  const bool constant = std::all_of(operands.begin(), operands.end(), [](Value v) { return v.constant(); });
  return constant ? b.fold(op, operands)[0] : b.add(op, operands);
}

Value fold_reshape(Builder& b, Value constant, const Shape& shape) {
  return constant.shape() == shape ? constant : add_or_fold(b, op::Reshape{shape}, {constant});
}

Value fold_cast(Builder& b, Value constant, DType to) {
  return constant.dtype() == to ? constant : add_or_fold(b, op::Cast{to}, {constant});
}

Value fold_binary(Builder& b, BinaryFn fn, Value x, Value y) { return b.fold(op::Binary{fn}, {x, y})[0]; }

void name_rearranged(Builder& b, Value value, Value old) {
  if (!old.name().empty()) b.name(value, source_name(old).append(kRearranged));
}

std::string source_name(Value value) {
  const std::string& name = value.name();
  return name.ends_with(kRearranged) ? name.substr(0, name.size() - kRearranged.size()) : name;
}

}  // namespace kiln
