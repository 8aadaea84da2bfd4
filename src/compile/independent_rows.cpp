#include "compile/independent_rows.hpp"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <unordered_map>
#include <vector>

#include "ir/dim_terms.hpp"
#include "ir/requirement.hpp"
#include "plan/symbols.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// Where the rows lie in a tensor: along `axis`, whose size is a multiple of the batch, `run` elements at a time.
struct RowAxis {
  int axis;
  Dim run;

  bool operator==(const RowAxis&) const = default;
};
/// One for each of some values; empty where a value is the same whatever the batch.
using RowAxes = std::vector<std::optional<RowAxis>>;

/// Whether a node works on each position along the given axes of its operands by itself.
bool keeps_rows_apart(const Node& node, const RowAxes& operands) {
  const Op& op = node.op;
  const auto axis_of = [&](std::size_t index) { return operands[index] ? operands[index]->axis : -1; };
  const int first = axis_of(0);
  const auto spares = [&](const auto& attributes) {
    if constexpr (requires { attributes.axes; }) return std::ranges::count(attributes.axes, first) == 0;
    if constexpr (requires { attributes.axis; }) return attributes.axis != first;
    return false;
  };
  const auto all_have = [&](int axis) {
    return std::ranges::all_of(operands, [&](const auto& rows) { return rows && rows->axis == axis; });
  };
  switch (op.kind()) {
    using enum OpKind;
    case kReshape:
    case kTranspose:
    case kExpand:
    case kBitCast:
    case kMatMul:
      return true;
    case kConcat:
    case kGather:
    case kReduce:
    case kArgReduce:
    case kCumulate:
    case kTopK:
    case kSoftmax:
    case kNorm:
      return op.visit(spares);
    case kGatherElements:
    case kScatterElements:
      return all_have(first) && op.visit(spares);
    case kGatherND:
      return first < 0 || first < op.as<op::GatherND>()->batch_dims;
    case kSlice:
      return op.as<op::Slice>()->starts[first] == 0 && op.as<op::Slice>()->steps[first] == 1;
    case kPad:
      return first >= 0 && op.as<op::Pad>()->begin[first] == 0 && op.as<op::Pad>()->end[first] == 0;
    case kResize: {
      const op::Resize& resize = *op.as<op::Resize>();
      return resize.roi.empty() && (resize.scales[first] == 0 || resize.scales[first] == 1);
    }
    case kConv:
    case kConvTranspose:
      return first == 0 && !operands[1];
    case kPool:
    case kGridSample:
    case kSelectBoxes:
      return all_have(0);
    case kAttention:  // Along the batch or the heads, but not along either sequence.
      return (first == 0 || first == 2) && axis_of(1) != 1 && axis_of(2) != 1;
    case kRecurrent:
      return first == 1 && !operands[1] && !operands[2] && axis_of(3) == 1;
    default:
      return is_elementwise(op);
  }
}

/// Marks, by position, the nodes that do more than feed a requirement, which can fail a batch but changes no row.
std::vector<bool> nodes_that_matter(const Graph& graph) {
  std::vector<bool> matters(graph.nodes().size());
  for (const Port& port : graph.outputs()) matters[port.value.node().position] = true;
  for (const Node* node : graph.nodes() | std::views::reverse) {
    if (!matters[node->position] && !decides_sizes(node->op)) continue;
    matters[node->position] = true;
    for (const Value operand : std::span(node->inputs).first(requirement_of(*node) ? 1 : node->inputs.size())) {
      matters[operand.node().position] = true;
    }
  }
  return matters;
}

class RowTracker {
 public:
  /// The symbols in `batches` stand for one size.
  explicit RowTracker(const Shape& batches) : batch_(batches.at(0)) {
    for (const Dim& symbol : batches) names_.emplace(symbol.symbol_name());
  }

  /// What stood in the way of the last call that gave nothing.
  std::string obstacle;

  /// The rows of the outputs, given those of the inputs.
  std::optional<RowAxes> follow(const Graph& graph, const RowAxes& inputs) {
    for (const Guard& guard : graph.guards()) {
      if ((has_batch(guard.a) || has_batch(guard.b)) && unified(guard.a) != unified(guard.b)) {
        obstacle = guard.reason;
        return std::nullopt;
      }
    }
    RowAxes rows(graph.value_count());
    for (std::size_t i = 0; i < inputs.size(); ++i) rows[graph.inputs().at(i).value.id()] = inputs[i];
    const std::vector<bool> matters = nodes_that_matter(graph);
    for (const Node* node : graph.nodes()) {
      if (!matters[node->position]) continue;
      RowAxes operands;
      for (const Value operand : node->inputs) operands.push_back(rows[operand.id()]);
      const auto results = node->op.is<op::Input>() ? RowAxes{rows[node->output().id()]} : follow(*node, operands);
      if (!results || !std::ranges::equal(node->outputs(), *results, [&](Value result, const auto& found) {
            rows[result.id()] = found;
            return lies_only_at(result, found);
          })) {
        if (obstacle.empty()) obstacle = format("{}, which may mix samples", node->describe());
        return std::nullopt;
      }
    }
    RowAxes outputs;
    for (const Port& port : graph.outputs()) outputs.push_back(rows[port.value.id()]);
    return outputs;
  }

  /// For an input, or a constant that is broadcast to the batch.
  std::optional<RowAxis> rows_by_shape(Value value) {
    const Shape shape = unified(value.shape());
    const auto found = std::ranges::find(shape, batch_);
    return found == shape.end() ? std::nullopt : std::optional(RowAxis{static_cast<int>(found - shape.begin()), 1});
  }

  bool is_batch(const Dim& size) { return unified(size) == batch_; }

 private:
  bool has_batch(const Dim& size) {
    return !size.is_constant() && std::ranges::count(unified(size).symbols(), batch_) > 0;
  }

  /// With one symbol for the batch.
  Dim unified(const Dim& size) {
    if (size.is_constant() || names_.size() == 1) return size;
    if (const auto known = unified_.find(size); known != unified_.end()) return known->second;
    Dim sum = 0;
    for (const Term& term : terms_of(size)) {
      Dim product = term.coefficient;
      for (const auto& atom : term.factors) {
        product = product * (atom->kind != AtomKind::kSymbol ? apply_atom(atom->kind, unified(atom->operands))
                             : names_.contains(atom->name)   ? batch_
                                                             : from_terms({{1, {atom}}}));
      }
      sum = sum + product;
    }
    return unified_[size] = sum;
  }

  Shape unified(Shape shape) {
    for (Dim& size : shape) size = unified(size);
    return shape;
  }

  bool lies_only_at(Value value, const std::optional<RowAxis>& rows) {
    for (int axis = 0; axis < value.rank(); ++axis) {
      if (has_batch(value.dim(axis)) != (rows && rows->axis == axis)) return false;
    }
    return !rows || (rows->axis < value.rank() && exact_div(unified(value.dim(rows->axis)), rows->run * batch_));
  }

  std::optional<RowAxes> follow(const Node& node, const RowAxes& operands) {
    if (const auto* loop = node.op.as<op::Loop>()) return follow_loop(*loop, operands);
    if (const auto* choice = node.op.as<op::If>()) return follow_if(*choice, operands);
    const auto uses = std::ranges::count_if(dims_in(node.op), [&](const Dim& size) { return has_batch(size); });
    const auto carrier = std::ranges::find_if(operands, [](const auto& rows) { return rows.has_value(); });
    if (carrier == operands.end()) {
      if (uses == 0) return RowAxes(node.results.size());
      return node.op.is<op::Expand>() ? std::optional(RowAxes{rows_by_shape(node.output())}) : std::nullopt;
    }
    // The batch's size may give the result's shape, but must not steer the work.
    const bool names_shape =
        node.op.is<op::Reshape>() || node.op.is<op::Expand>() || node.op.is<op::Slice>() || node.op.is<op::Resize>();
    if (uses > (names_shape ? 1 : 0) || !keeps_rows_apart(node, operands)) return std::nullopt;

    const RowAxis from = **carrier;
    const Value source = node.inputs[carrier - operands.begin()];
    const Dim length = unified(source.dim(from.axis));
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const auto& other = operands[i];
      if (other && (other->run != from.run || unified(node.inputs[i].dim(other->axis)) != length)) return std::nullopt;
    }
    RowAxes results;
    for (const Value result : node.outputs()) {
      const Shape shape = unified(result.shape());
      const auto found = std::ranges::find_if(shape, [&](const Dim& size) { return has_batch(size); });
      if (found == shape.end()) return std::nullopt;
      const auto axis = static_cast<int>(found - shape.begin());
      std::optional<Dim> run = *found == length ? std::optional(from.run) : std::nullopt;
      if (node.op.is<op::Reshape>()) {
        run = exact_div(from.run * dense_strides(unified(source.shape()))[from.axis], dense_strides(shape)[axis]);
      }
      if (!run) return std::nullopt;
      results.emplace_back(RowAxis{axis, *run});
    }
    return results;
  }

  std::optional<RowAxes> follow_if(const op::If& choice, const RowAxes& operands) {
    if (operands[0]) return std::nullopt;
    const RowAxes inputs(operands.begin() + 1, operands.end());
    const auto results = follow(*choice.then_branch, inputs);
    return results == follow(*choice.else_branch, inputs) ? results : std::nullopt;
  }

  std::optional<RowAxes> follow_loop(const op::Loop& loop, const RowAxes& operands) {
    auto results = operands[0] || operands[1] ? std::nullopt : follow(*loop.body, operands);
    if (!results || results->front()) return std::nullopt;
    results->erase(results->begin());
    if (!std::equal(results->begin(), results->begin() + loop.carried, operands.begin() + 2)) return std::nullopt;
    for (auto& scanned : std::span(*results).subspan(loop.carried)) {
      if (scanned) ++scanned->axis;
    }
    return results;
  }

  Dim batch_;
  std::set<std::string> names_;
  std::unordered_map<Dim, Dim> unified_;
};

}  // namespace

void require_independent_samples(const Graph& graph, const Dim& batch) {
  RowTracker tracker({batch});
  RowAxes inputs;
  for (const Port& port : graph.inputs()) inputs.push_back(tracker.rows_by_shape(port.value));
  if (!tracker.follow(graph, inputs)) refuse("the model's batch size is fixed by {}", tracker.obstacle);
}

std::string batching_problem(const Graph& graph) {
  Shape batches;
  for (const Port& port : graph.inputs()) {
    if (port.value.rank() == 0 || port.value.dim(0).is_constant()) {
      return format("the input '{}' has no batch of varying size on its first axis", printable(port.name));
    }
    batches.push_back(port.value.dim(0));
  }
  if (batches.empty()) return "the model has no input";
  const RowAxis first{0, 1};
  RowTracker tracker(batches);
  const auto outputs = tracker.follow(graph, RowAxes(batches.size(), first));
  if (!outputs) return format("the rows of a batch are tied by {}", tracker.obstacle);
  for (std::size_t i = 0; i < outputs->size(); ++i) {
    const Port& port = graph.outputs()[i];
    if ((*outputs)[i] != first || !tracker.is_batch(port.value.dim(0))) {
      return format("the output '{}' does not have the batch on its first axis", printable(port.name));
    }
  }
  return {};
}

}  // namespace kiln
