// Softmax and Norm, over rows. `prepare` turns those over other axes into reductions and element-wise work.
#include "backends/cpu/grid.hpp"
#include "backends/cpu/steps.hpp"

namespace kiln::cpu {
namespace {

Runner plan_softmax(Device& device, const op::Softmax& op, const Arguments& shapes) {
  const AxisSplit split(shapes.outputs[0].shape, op.axis, op.axis);
  const SoftmaxKind kind = op.log ? SoftmaxKind::kLog : SoftmaxKind::kPlain;
  return {[&device, split, kind](const Arguments& arguments) {
    device.for_ranges(split.outer, 2 * split.count + 50, [&](Index first, Index end, int /*thread*/) {
      for (Index at = first * split.count; at < end * split.count; at += split.count) {
        device.routines.softmax(kind, arguments.inputs[0].as<float>() + at, 1, nullptr, 0,
                                arguments.outputs[0].as<float>() + at, split.count);
      }
    });
  }};
}

Runner plan_norm(Device& device, const op::Norm& op, const Arguments& shapes) {
  const AxisSplit split(shapes.outputs[0].shape, op.axes.front(), op.axes.back());
  return {[&device, split, op](const Arguments& arguments) {
    const auto parameter = [&](std::size_t i) {
      return i < arguments.inputs.size() ? arguments.inputs[i].as<float>() : nullptr;
    };
    device.for_ranges(split.outer, split.count / 2 + 60, [&](Index first, Index end, int /*thread*/) {
      for (Index at = first * split.count; at < end * split.count; at += split.count) {
        device.routines.normalize(arguments.inputs[0].as<float>() + at, parameter(1), parameter(2),
                                  arguments.outputs[0].as<float>() + at, split.count, static_cast<float>(op.epsilon),
                                  op.rms);
      }
    });
  }};
}

}  // namespace

bool is_row_softmax(const Node& node) {
  const Value x = node.inputs[0];
  return x.dtype() == DType::kFloat32 &&
         product(std::span(x.shape()).subspan(node.op.as<op::Softmax>()->axis + 1)) == 1;
}

std::optional<Step> softmax_step(const Node& node, const DevicePointer& device) {
  const op::Softmax op = *node.op.as<op::Softmax>();
  if (!is_row_softmax(node)) return std::nullopt;
  return make_step(node, device, "softmax", {dense(node.inputs[0])}, {whole(node.output())},
                   [op](Device& on, const Arguments& shapes, const Bindings&) { return plan_softmax(on, op, shapes); });
}

bool is_row_norm(const Node& node) {
  const Ints& axes = node.op.as<op::Norm>()->axes;
  const Value x = node.inputs[0];
  if (x.dtype() != DType::kFloat32 || axes.empty() || axes.front() + std::ssize(axes) != x.rank()) return false;
  const std::span<const Dim> row = std::span(x.shape()).last(axes.size());
  return std::all_of(node.inputs.begin() + 1, node.inputs.end(), [&](Value parameter) {
    const std::span<const Dim> shape = parameter.shape();
    return parameter.dtype() == DType::kFloat32 && product(shape) == product(row) &&
           product(shape.last(std::min(shape.size(), row.size()))) == product(row);
  });
}

std::optional<Step> norm_step(const Node& node, const DevicePointer& device) {
  if (!is_row_norm(node)) return std::nullopt;
  std::vector<Operand> inputs;
  for (const Value input : node.inputs) inputs.push_back(dense(input));
  return make_step(node, device, "norm", std::move(inputs), {whole(node.output())},
                   [op = *node.op.as<op::Norm>()](Device& on, const Arguments& shapes, const Bindings&) {
                     return plan_norm(on, op, shapes);
                   });
}

}  // namespace kiln::cpu
