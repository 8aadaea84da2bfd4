#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "api/engine_impl.hpp"
#include "inspection/layers.hpp"
#include "inspection/roofline.hpp"
#include "kiln/inspection.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// A size that the data decides counts as nothing.
double count_of(const Shape& shape, const Bindings& sizes) {
  double count = 1;
  for (const Dim& dim : shape) count *= static_cast<double>(dim.try_evaluate(sizes).value_or(0));
  return count;
}

double multiply_adds(const Node& node, const Bindings& sizes) {
  const auto count = [&](Value value) { return count_of(value.shape(), sizes); };
  const auto size = [&](Value value, int axis) { return std::max(count_of({value.dim(axis)}, sizes), 1.0); };
  const std::vector<Value>& in = node.inputs;
  if (node.op.is<op::Conv>()) return count(node.output()) * count(in[1]) / size(in[1], 0);
  if (node.op.is<op::ConvTranspose>()) return count(in[0]) * count(in[1]) / size(in[0], -1);
  if (node.op.is<op::MatMul>()) return count(node.output()) * size(in[0], -1);
  if (node.op.is<op::Recurrent>()) return count(in[0]) * size(in[1], -1);
  return node.op.is<op::Attention>() ? (count(in[0]) + count(node.output())) * size(in[1], 1) : 0;
}

void add_cost(const Step& step, const Bindings& sizes, Roofline* roofline, LayerWork& work) {
  const auto count = [&](const Operand& operand) {
    return std::min(count_of(operand.shape, sizes), count_of(operand.buffer.shape(), sizes));
  };
  const double results = count(step.outputs[0]);
  const bool gathers = step.nodes[0]->op.is<op::Gather>();
  for (const Operand& operand : step.inputs) {
    work.bytes +=
        std::min(count(operand), gathers ? results : HUGE_VAL) * static_cast<double>(size_of(operand.dtype()));
  }
  for (const Operand& operand : step.outputs)
    work.bytes += count(operand) * static_cast<double>(size_of(operand.dtype()));
  work.bytes += static_cast<double>(step.kernel->weight_bytes());

  double multiplying_ms = 0;
  for (const Node* node : step.nodes) {
    const double operations = 2 * multiply_adds(*node, sizes);
    work.operations += operations;
    if (operations > 0 && roofline)
      multiplying_ms += roofline->milliseconds_to_multiply(operations, node->inputs[0].dtype());
  }
  work.operations = std::max(work.operations, results);
  if (roofline) work.roofline_ms = std::max(multiplying_ms, roofline->milliseconds_to_move(work.bytes));
}

Bindings sizes_at(const std::shared_ptr<const Compiled>& compiled, const Engine& engine, const InputShapes& shapes) {
  Session session(compiled);
  for (std::size_t index = 0; index < engine.inputs().size(); ++index) {
    const TensorSpec& input = engine.inputs()[index];
    if (!shapes.contains(input.name)) refuse("the shape of the input '{}' is missing", printable(input.name));
    session.set_input(index, shapes.at(input.name), {});
  }
  return session.symbols();
}

template <class T>
void add_once(std::vector<T>& items, const T& item) {
  if (std::ranges::find(items, item) == items.end()) items.push_back(item);
}

}  // namespace

std::vector<LayerWork> layer_work(const Engine& engine, const InputShapes& shapes) {
  const std::shared_ptr<const Compiled> compiled = engine.impl().compiled();
  const Graph& graph = *compiled->plan->graph;
  const Bindings sizes = sizes_at(compiled, engine, shapes);
  Roofline roofline(*compiled);
  std::unordered_map<Value, std::vector<std::size_t>> writers;
  std::vector<LayerWork> layers;
  for (const auto [segment, step] : planned_layers(*compiled)) {
    std::vector<Operand> reads, writes;
    LayerWork& work = layers.emplace_back();
    if (step) {
      reads = step->inputs;
      writes = step->outputs;
      if (!step->kernel->is_idle(sizes))
        add_cost(*step, sizes, segment->place == Place::kDevice ? &roofline : nullptr, work);
    } else {
      for (const Value value : segment->sizing->inputs) reads.push_back(dense(value));
      for (const Value value : segment->sizing->outputs()) writes.push_back(whole(value));
    }
    for (const Operand& read : reads) {
      for (const std::size_t writer : writers[read.buffer]) add_once(work.producers, writer);
      for (const Port& port : graph.inputs()) {
        if (port.value == read.buffer) add_once(work.inputs, port.name);
      }
    }
    for (const Operand& write : writes) {
      writers[write.buffer].push_back(layers.size() - 1);
      for (const Port& port : graph.outputs()) {
        if (dense(port.value).buffer == write.buffer) add_once(work.outputs, port.name);
      }
    }
    if (writes.empty()) continue;
    for (const Dim& dim : writes[0].shape) work.shape.push_back(dim.try_evaluate(sizes).value_or(-1));
  }
  return layers;
}

}  // namespace kiln
