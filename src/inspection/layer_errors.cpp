#include <algorithm>
#include <map>
#include <unordered_map>

#include "api/engine_impl.hpp"
#include "backends/reference/reference.hpp"
#include "backends/skipped_rows.hpp"
#include "execute/feed.hpp"
#include "inspection/layers.hpp"
#include "inspection/tensor_error.hpp"
#include "ir/rewrite.hpp"
#include "kiln/inspection.hpp"
#include "passes/match.hpp"
#include "precision/metrics.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// Finds the baseline's tensor for a step: by name, or else as the last result of the source's nodes that it covers.
class Counterparts {
 public:
  explicit Counterparts(const Graph& baseline) {
    for (const Node* node : baseline.nodes()) {
      for (const Value value : node->outputs()) {
        if (value.name().empty() || value.constant()) continue;
        by_name_[source_name(value)] = value;
        for (const SourceNode& source : node->sources) by_source_[source.name] = value;
      }
    }
  }

  /// Bytes may stand for floats. Ids, sizes and masks are compared only with their like.
  Value find(const Step& step) const {
    const Value found = find_by_origin(step);
    const DType dtype = step.outputs[0].dtype();
    const bool is_alike =
        found && (found.dtype() == dtype || (is_float(found.dtype()) && (is_float(dtype) || is_8bit(dtype))));
    return is_alike ? found : Value();
  }

 private:
  Value find_by_origin(const Step& step) const {
    const Operand& result = step.outputs[0];
    if (const auto named = by_name_.find(source_name(result.buffer)); named != by_name_.end()) {
      if (product(result.shape) == product(result.buffer.shape())) return named->second;
    }
    // A conversion that the compiler added goes by the name of the node that it serves, not by its result.
    if (step.nodes[0]->op.is<op::Cast>()) return {};
    Value last;
    for (const Node* node : step.nodes) {
      for (const SourceNode& source : node->sources) {
        const auto found = by_source_.find(source.name);
        if (found != by_source_.end() && (!last || found->second.id() > last.id())) last = found->second;
      }
    }
    return last;
  }

  std::map<std::string, Value> by_name_, by_source_;
};

bool holds_halves(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node* node) {
    return (!node->results.empty() && is_half(node->output().dtype())) ||
           std::ranges::any_of(subgraphs_of(node->op), [](const auto& inner) { return holds_halves(*inner); });
  });
}

/// A device without FP8 holds such a result in wider floats, so the model's own graph must tell.
bool gives_fp8(const Step& step, const Graph& model) {
  return std::ranges::any_of(model.nodes(), [&](const Node* origin) {
    if (origin->sources.empty() || origin->results.empty() || !is_fp8(origin->output().dtype())) return false;
    return std::ranges::any_of(step.nodes, [&](const Node* node) { return node->sources == origin->sources; });
  });
}

/// What the baseline computes for each of `wanted`.
std::vector<Tensor> baseline_tensors(const Compiled& baseline, const std::vector<Value>& wanted,
                                     const InputViews& inputs) {
  Graph graph = with_outputs(*baseline.model.graph, reference::evaluate, [&](Rewriter& rewriter) {
    for (std::size_t i = 0; i < wanted.size(); ++i) rewriter.builder().output(format("#{}", i), rewriter[wanted[i]]);
  });
  return Engine(std::make_shared<Engine::Impl>(compile_like(baseline, std::move(graph), 0))).run(inputs).tensors;
}

class StepComparer final : public OutputSink {
 public:
  struct Expected {
    Tensor tensor;
    bool same_order = false, is_fp8 = false;
    std::optional<double> error = {};
  };

  Address reserve(std::size_t /*index*/, const Ints& /*shape*/, std::size_t /*bytes*/) override { return {}; }

  void after_step(const Call& call, Queue& queue) override {
    const auto found = steps.find(call.step);
    const TensorView& result = call.arguments.outputs[0];
    if (found == steps.end() || found->second.tensor.size() != result.size()) return;
    Expected& expected = found->second;
    expected.error = tensor_error(expected.tensor, host_copy(result, queue), expected.same_order, expected.is_fp8);
  }

  std::unordered_map<const Step*, Expected> steps;
};

}  // namespace

std::vector<std::optional<double>> layer_errors(const Engine& engine, const Engine& baseline,
                                                const InputViews& inputs) {
  const std::shared_ptr<const Compiled> compiled = engine.impl().compiled(), plain = baseline.impl().compiled();
  const std::vector<PlannedLayer> layers = planned_layers(*compiled);
  const Counterparts counterparts(*plain->model.graph);
  const std::optional<Dim> skipped = skipped_rows_of(*compiled->plan->graph);
  std::vector<const Step*> steps;
  std::vector<Value> wanted;
  for (const PlannedLayer& layer : layers) {
    // Packed tokens lie in another order, even where there are as many.
    if (!layer.step || (skipped && depends_on_symbol(layer.step->outputs[0].shape, *skipped))) continue;
    if (const Value value = counterparts.find(*layer.step)) {
      steps.push_back(layer.step);
      wanted.push_back(value);
    }
  }
  std::vector<std::optional<double>> errors(layers.size());
  if (wanted.empty()) return errors;

  StepComparer comparer;
  const std::vector<Tensor> tensors = baseline_tensors(*plain, wanted, inputs);
  for (std::size_t index = 0; index < steps.size(); ++index) {
    const std::string& name = steps[index]->outputs[0].buffer.name();
    comparer.steps[steps[index]] = {tensors[index], name == wanted[index].name() && name == source_name(wanted[index]),
                                    gives_fp8(*steps[index], *compiled->model.graph)};
  }
  Session session(compiled);
  std::vector<Tensor> feeds;
  for (const TensorSpec& input : engine.inputs()) {
    if (!inputs.contains(input.name)) refuse("the input '{}' is missing", printable(input.name));
    feeds.push_back(converted(host_copy(inputs.at(input.name), session.queue()), input.dtype, input.name));
    session.set_input(feeds.size() - 1, feeds.back().shape(), {feeds.back().data()});
  }
  std::vector<double> times;
  session.run(comparer, &times);
  for (std::size_t index = 0; index < layers.size(); ++index) errors[index] = comparer.steps[layers[index].step].error;
  return errors;
}

std::vector<double> output_errors(const Engine& engine, std::span<const Outputs> expected,
                                  std::span<const Outputs> actual) {
  const auto in_order = [&](std::span<const Outputs> runs) {
    RunResults results;
    for (const Outputs& run : runs) {
      results.emplace_back();
      for (const TensorSpec& output : engine.outputs()) results.back().push_back(run[output.name]);
    }
    return results;
  };
  return ErrorMeter(*engine.impl().compiled()->model.graph, {}).errors(in_order(expected), in_order(actual));
}

double usual_error(const Engine& engine) {
  const std::shared_ptr<const Compiled> compiled = engine.impl().compiled();
  return usual_error(*compiled->model.graph, compiled->model.config);
}

std::optional<Engine> rounding_as_gpu(const Engine& engine) {
  const std::shared_ptr<const Compiled> compiled = engine.impl().compiled();
  Model model = compiled->model;
  if (compiled->kernels.device != "cpu" || model.config.strict_types || !holds_halves(*model.graph))
    return std::nullopt;
  model.config.device = "cpu";
  model.config.strict_types = true;
  model.config.optimization_level = 0;
  return Engine(std::make_shared<Engine::Impl>(std::make_shared<const Compiled>(std::move(model))));
}

}  // namespace kiln
