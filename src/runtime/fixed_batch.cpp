#include "runtime/fixed_batch.hpp"

#include <algorithm>
#include <optional>
#include <vector>

#include "support/format.hpp"

namespace kiln {
namespace {

/// Where the samples lie in a tensor: along `axis`, whose size is a multiple of the batch, `run` elements at a time.
struct SampleAxis {
  int axis;
  Dim run;
};

/// The axes along which an op combines or moves elements of its first operand.
Ints working_axes(const Node& node) {
  const Op& op = node.op;
  if (const auto* slice = op.as<op::Slice>()) {
    Ints axes;
    for (std::size_t i = 0; i < slice->starts.size(); ++i) {
      if (slice->starts[i] != 0 || slice->steps[i] != 1) axes.push_back(static_cast<std::int64_t>(i));
    }
    return axes;
  }
  return op.visit([](const auto& attributes) -> Ints {
    if constexpr (requires { attributes.axes; }) return attributes.axes;
    if constexpr (requires { attributes.axis; }) return {attributes.axis};
    return {};
  });
}

class SampleTracker {
 public:
  SampleTracker(const Graph& graph, Dim batch) : batch_(std::move(batch)), axes_(graph.value_count()) {}

  bool depends_on_batch(const Dim& dim) const { return std::ranges::count(dim.symbols(), batch_) > 0; }

  bool follow(const Node& node) {
    const auto carrier =
        std::ranges::find_if(node.inputs, [&](Value operand) { return axes_[operand.id()].has_value(); });
    if (carrier == node.inputs.end()) return start(node);
    const SampleAxis from = *axes_[carrier->id()];
    if (decides_sizes(node.op) || node.op.is<op::GatherND>() || node.op.is<op::ScatterND>() ||
        node.op.is<op::RoiAlign>())
      return false;
    if (carrier == node.inputs.begin() && std::ranges::count(working_axes(node), from.axis) > 0) return false;
    for (const Value operand : node.inputs) {
      const auto& other = axes_[operand.id()];
      if (other && (other->run != from.run || operand.dim(other->axis) != carrier->dim(from.axis))) return false;
    }
    return std::ranges::all_of(node.outputs(), [&](Value result) {
      const std::optional<int> axis = only_batch_axis(result);
      if (!axis) return false;
      if (node.op.is<op::Reshape>()) return follow_reshape(*carrier, from, result, *axis);
      axes_[result.id()] = {*axis, from.run};
      return result.dim(*axis) == carrier->dim(from.axis);
    });
  }

 private:
  std::optional<int> only_batch_axis(Value value) const {
    const auto has_batch = [&](const Dim& dim) { return depends_on_batch(dim); };
    if (std::ranges::count_if(value.shape(), has_batch) != 1) return std::nullopt;
    return std::ranges::find_if(value.shape(), has_batch) - value.shape().begin();
  }

  /// An input, or a constant that is broadcast to the batch.
  bool start(const Node& node) {
    if (std::ranges::none_of(dims_in(node.op), [&](const Dim& dim) { return depends_on_batch(dim); })) return true;
    if (!node.op.is<op::Input>() && !node.op.is<op::Expand>()) return false;
    const std::optional<int> axis = only_batch_axis(node.output());
    if (axis) axes_[node.output().id()] = {*axis, 1};
    return axis && node.output().dim(*axis) == batch_;
  }

  bool follow_reshape(Value source, const SampleAxis& from, Value result, int axis) {
    const Dim distance = from.run * dense_strides(source.shape())[from.axis];
    const std::optional<Dim> run = exact_div(distance, dense_strides(result.shape())[axis]);
    if (!run || !exact_div(result.dim(axis), *run * batch_)) return false;
    axes_[result.id()] = {axis, *run};
    return true;
  }

  Dim batch_;
  std::vector<std::optional<SampleAxis>> axes_;
};

}  // namespace

void require_independent_samples(const Graph& graph, const Dim& batch) {
  SampleTracker tracker(graph, batch);
  for (const Guard& guard : graph.guards()) {
    if (tracker.depends_on_batch(guard.a) || tracker.depends_on_batch(guard.b)) {
      refuse("the model's batch size is fixed by {}", guard.reason);
    }
  }
  for (const Node* node : graph.nodes()) {
    if (!tracker.follow(*node))
      refuse("the model's batch size is fixed by {}, which may mix samples", node->describe());
  }
}

}  // namespace kiln
