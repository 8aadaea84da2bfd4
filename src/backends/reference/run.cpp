// From an op to the code that computes it.
#include "backends/reference/kernels.hpp"
#include "backends/reference/reference.hpp"
#include "ir/compose.hpp"
#include "support/format.hpp"

namespace kiln::reference {
namespace {

std::vector<TensorView> views_of(std::span<const Tensor> tensors) {
  std::vector<TensorView> views;
  for (const Tensor& tensor : tensors) views.push_back(tensor.view());
  return views;
}

/// Runs the op's decomposition in float64, and so rounds only once.
void run_composite(const Op& op, std::span<const TensorView> operands, const TensorView& result) {
  Builder builder(evaluate);
  std::vector<Value> inputs;
  for (const TensorView& operand : operands) {
    inputs.push_back(builder.input(format("x{}", inputs.size()), {DType::kFloat64, to_shape(operand.shape)}));
  }
  builder.output("y", decompose(builder, op, inputs));
  const Graph graph = std::move(builder).finish();

  std::vector<Tensor> values(graph.value_count());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    Tensor& widened = values[graph.inputs()[i].value.id()] = Tensor(DType::kFloat64, operands[i].shape);
    convert_view(operands[i], widened.view());
  }
  std::vector<std::size_t> reads(graph.value_count());
  for (const Node* node : graph.nodes()) {
    if (node->op.is<op::Input>()) continue;
    std::vector<Tensor> arguments;
    for (const Value input : node->inputs) {
      arguments.push_back(values[input.id()]);
      if (++reads[input.id()] == graph.users(input).size() && !graph.is_output(input)) values[input.id()] = {};
    }
    values[node->output().id()] = evaluate(node->op, arguments, {&node->output().type(), 1})[0];
  }
  convert_view(values[graph.outputs()[0].value.id()].view(), result);
}

void run_cached_attention(op::Attention attention, std::span<const TensorView> operands, const TensorView& result) {
  std::vector<TensorView> used(operands.begin(), operands.end() - 1);
  const std::int64_t keys = used[1].shape[1] - *operands.back().as<std::int64_t>();
  for (TensorView& view : used) view.strides = strides_of(view);
  used[1].shape[1] = used[2].shape[1] = keys;
  if (used.size() > 3) used[3].shape.back() = keys;
  attention.cached = false;
  run_composite(attention, used, result);
}

TensorView narrowed(TensorView view, std::size_t axis, std::int64_t first, std::int64_t count) {
  view.strides = strides_of(view);
  view.data = view.as<std::byte>() + first * view.strides[axis] * static_cast<std::int64_t>(size_of(view.dtype));
  view.shape[axis] = count;
  return view;
}

void run_attention_in_spans(op::Attention attention, std::span<const TensorView> operands, const TensorView& result) {
  const Ints spans = Tensor::copy_of(operands[4]).to_ints(),
             scores = {1, result.shape[2], result.shape[1], operands[1].shape[1]};
  const TensorView bias{operands[3].data, operands[3].dtype, scores, broadcast_strides(operands[3], scores)};
  attention.longest_span = 0;
  for (std::int64_t query = 0; query < result.shape[1]; ++query) {
    const std::int64_t end = spans[2 * query + 1], first = std::min(spans[2 * query], end), keys = end - first;
    const TensorView used[] = {narrowed(operands[0], 1, query, 1), narrowed(operands[1], 1, first, keys),
                               narrowed(operands[2], 1, first, keys),
                               narrowed(narrowed(bias, 2, query, 1), 3, first, keys)};
    run_composite(attention, used, narrowed(result, 1, query, 1));
  }
}

}  // namespace

void run(const Op& op, const Bindings& symbols, std::span<const TensorView> operands,
         std::span<const TensorView> results) {
  if (!results.empty() && results[0].size() == 0) return;
  const auto* attention = op.as<op::Attention>();
  if (attention && attention->cached) return run_cached_attention(*attention, operands, results[0]);
  if (attention && attention->has_spans()) return run_attention_in_spans(*attention, operands, results[0]);
  if (is_composite(op) && !op.is<op::Recurrent>()) return run_composite(op, operands, results[0]);
  if (is_elementwise(op)) {
    std::vector<DType> types;
    for (const TensorView& operand : operands) types.push_back(operand.dtype);
    return run_program(to_program(op, types), operands, results[0]);
  }
  const Invocation call{symbols, operands, results};
  op.visit([&](const auto& attributes) {
    if constexpr (requires { compute(attributes, call); }) {
      compute(attributes, call);
    } else {
      fail("{} is the runtime's to run, not a back end's", op.name());
    }
  });
}

std::vector<Tensor> evaluate(const Op& op, std::span<const Tensor> operands, std::span<const TensorType> results) {
  if (const auto* constant = op.as<op::Constant>()) return {constant->data};
  if (op.is<op::NonZero>() || op.is<op::NonMaxSuppression>()) return {run_sized_by_data(op, views_of(operands))};
  if (op.is<op::Reshape>()) return {operands[0].reshaped(static_sizes(results[0].shape))};
  std::vector<Tensor> tensors;
  for (const TensorType& type : results) tensors.emplace_back(type.dtype, static_sizes(type.shape));
  run(op, {}, views_of(operands), views_of(tensors));
  return tensors;
}

Tensor run_sized_by_data(const Op& op, std::span<const TensorView> operands) {
  if (const auto* suppression = op.as<op::NonMaxSuppression>()) return suppress_boxes(*suppression, operands);
  if (!op.is<op::NonZero>()) fail("the size of {}'s result does not depend on its data", op.name());
  return find_nonzero(operands[0]);
}

}  // namespace kiln::reference
