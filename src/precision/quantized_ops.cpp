#include "precision/quantized_ops.hpp"

#include "support/numeric.hpp"

namespace kiln {

Value float_literal(Builder& b, const std::vector<double>& numbers) {
  return b.literal(
      Tensor::from_doubles(DType::kFloat32, numbers.size() == 1 ? Ints{} : Ints{std::ssize(numbers)}, numbers));
}

Value quantized(Builder& b, Value x, const Encoding& encoding) {
  std::vector<double> inverses;
  for (const double scale : encoding.scales) inverses.push_back(1 / scale);
  std::vector<Value> operands = {x, float_literal(b, inverses)};
  Program p;
  const int real = p.input(0, x.dtype());
  int steps = p.binary(BinaryFn::kMul, real, p.input(1, DType::kFloat32));
  if (encoding.zero != 0) {
    // Ties go to the even step, and an odd zero point would send them to the odd one.
    if (encoding.zero % 2 != 0) steps = p.unary(UnaryFn::kRound, steps);
    operands.push_back(float_literal(b, {static_cast<double>(encoding.zero)}));
    steps = p.binary(BinaryFn::kAdd, steps, p.input(2, DType::kFloat32));
  }
  is_fp8(encoding.dtype) ? p.cast(steps, encoding.dtype) : p.saturate(steps, encoding.dtype);
  return b.add(op::Map{p}, operands);
}

Value dequantized(Builder& b, Value stored, const Encoding& encoding) {
  std::vector<Value> operands = {stored, float_literal(b, encoding.scales)};
  Program p;
  int steps = p.cast(p.input(0, stored.dtype()), DType::kFloat32);
  if (encoding.zero != 0) {
    operands.push_back(float_literal(b, {static_cast<double>(encoding.zero)}));
    steps = p.binary(BinaryFn::kSub, steps, p.input(2, DType::kFloat32));
  }
  p.binary(BinaryFn::kMul, steps, p.input(1, DType::kFloat32));
  return b.add(op::Map{p}, operands);
}

bool works_on_stored(const Op& op) {
  if (const auto* pool = op.as<op::Pool>()) return pool->fn == PoolFn::kMax;
  if (const auto* resize = op.as<op::Resize>()) {
    return resize->interpolation == Interpolation::kNearest && resize->coordinates != ResizeCoordinates::kCropAndResize;
  }
  return is_view(op) || op.is<op::Concat>();
}

bool has_layer_form(const Node& node) {
  if (!is_bare_product(node.op) || is_quantized_type(node.inputs[0].dtype())) return false;
  if (compute_type(node.output().dtype()) != DType::kFloat32) return false;
  const Shape& weights = node.inputs[1].shape();
  if (!is_static(weights) || product(weights) == 0) return false;
  if (product(weights).value() / weights[output_axis(node)].value() > kDeepestIntegerSum) return false;
  return node.op.is<op::Conv>() || (node.op.is<op::MatMul>() && weights.size() == 2);
}

bool is_weighted_layer(const Node& node) { return has_layer_form(node) && node.inputs[1].constant(); }

std::vector<Value> activations_of(const Node& product) {
  const Value left = product.inputs[0], right = product.inputs[1];
  if (right.constant()) return {left};
  return left.constant() ? std::vector{right} : std::vector{left, right};
}

bool pads_input(const Node& product) {
  const auto* conv = product.op.as<op::Conv>();
  if (!conv) return false;
  const Shape none(conv->window.strides.size(), 0);
  return conv->window.pads_begin != none || conv->window.pads_end != none;
}

Value per_output_channel(Builder& b, ReduceFn fn, const Node& product, Value weights) {
  Ints axes = axis_range(0, weights.rank());
  axes.erase(axes.begin() + output_axis(product));
  return fold_reshape(b, b.fold(op::Reduce{fn, axes}, {weights})[0], {weights.dim(output_axis(product))});
}

Value stored_sums(Builder& b, const Node& product, Value x, std::int64_t zero, Value weights) {
  if (!pads_input(product)) return b.add(product.op, {x, weights});
  op::Conv conv = *product.op.as<op::Conv>();
  conv.pad_value = zero;
  return b.add(conv, {x, weights});
}

Value rescaled(Builder& b, Value sums, Value scale, Value offset) {
  Program p;
  const int floats = p.cast(p.input(0, sums.dtype()), DType::kFloat32);
  const int scaled = p.binary(BinaryFn::kMul, floats, p.input(1, DType::kFloat32));
  if (!offset) return b.add(op::Map{p}, {sums, scale});
  p.binary(BinaryFn::kAdd, scaled, p.input(2, DType::kFloat32));
  return b.add(op::Map{p}, {sums, scale, offset});
}

Value without_zero_point(Builder& b, const Node& product, Value weights, std::int64_t zero, Value scale, Value offset) {
  if (zero == 0) return offset;
  const Value totals = per_output_channel(b, ReduceFn::kSum, product, fold_cast(b, weights, DType::kFloat32));
  const Value shift = fold_binary(
      b, BinaryFn::kMul, fold_binary(b, BinaryFn::kMul, totals, float_literal(b, {-static_cast<double>(zero)})), scale);
  return offset ? fold_binary(b, BinaryFn::kAdd, offset, shift) : shift;
}

Value bias_of(const Graph& graph, const Node& product) {
  const Node* user = graph.only_user(product.output());
  if (!user || !user->op.is<op::Binary>()) return {};
  for (const auto& [sums, bias] : either_order(user->output(), BinaryFn::kAdd)) {
    if (bias.constant() && is_per_channel(bias, sums)) return bias;
  }
  return {};
}

}  // namespace kiln
