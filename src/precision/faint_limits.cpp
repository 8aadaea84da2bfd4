#include "precision/faint_limits.hpp"

#include <algorithm>
#include <map>

#include "ir/compose.hpp"
#include "passes/match.hpp"
#include "precision/explicit_quantization.hpp"
#include "precision/made_up_inputs.hpp"
#include "precision/magnitude_estimates.hpp"
#include "precision/metrics.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

/// Half of what `kiln check` allows, since real data has more small elements than uniform noise has.
constexpr double kVisibleError = 5e-3;
/// Four of FP16's smallest steps. A graph that hardly sees such an input does not see its rounding either.
constexpr double kLeastSignal = 0x1p-22;
/// Rounding an input of the first size shows. The others are for a graph that scales its input up before that.
constexpr double kFaintPeaks[] = {0x1p-18, 0x1p-22, 0x1p-26, 0x1p-34, 0x1p-42};
constexpr double kHighestLimit = 0x1p-5;
constexpr std::size_t kMostInputsTriedAlone = 8;
/// A larger graph is not run, and neither are custom ops. They get the limit that trials find for a plain MatMul.
constexpr double kMostWorkOfOneTrial = 2e10, kUsualLimit = 0x1p-17;

/// The graph with `values` for outputs, and with loops that end on any input.
Graph computing(const Graph& graph, const std::vector<Value>& values, Evaluator evaluator) {
  const Graph part = with_outputs(graph, evaluator, [&](Rewriter& rewriter) {
    Builder& b = rewriter.builder();
    for (const Value value : values) {
      b.output(format("#{}", value.id()), cast(b, rewriter[value], compute_type(value.dtype())));
    }
  });
  const auto shorten = [](Rewriter& rewriter, const Node& node) -> Replacement {
    const auto* loop = node.op.as<op::Loop>();
    if (loop == nullptr) return {};
    std::vector<Value> operands = rewriter.operands(node);
    operands[0] = shortened_limit(rewriter.builder(), *loop, operands[0]);
    return rewriter.builder().add_multi(*loop, operands);
  };
  return transform_with_subgraphs(part, evaluator,
                                  [&](const Graph& each) { return rewrite(each, evaluator, shorten); });
}

/// Where trials can go: to those of `outputs` that need no custom op, and to what the first custom ops read.
std::vector<Value> ends_of_trials(const Graph& graph, const std::vector<bool>& is_beyond,
                                  const std::vector<Value>& outputs) {
  std::vector<Value> ends;
  const auto include = [&](Value value) {
    if (!is_beyond[value.node().position] && !value.constant() && std::ranges::count(ends, value) == 0) {
      ends.push_back(value);
    }
  };
  std::ranges::for_each(outputs, include);
  for (const Node* node : graph.nodes()) {
    if (!is_beyond[node->position] || (!node->op.is<op::Opaque>() && subgraphs_of(node->op).empty())) continue;
    for (const Value operand : node->inputs) {
      if (is_float(operand.dtype())) include(operand);
    }
  }
  return ends;
}

/// The first products that `inputs` reach, and those of `ends` that they reach without one.
std::vector<Value> first_sums(const Graph& graph, const std::vector<bool>& is_beyond, const Ints& inputs,
                              const std::vector<Value>& ends) {
  std::vector<bool> is_before(graph.value_count());
  for (const std::int64_t input : inputs) is_before[graph.inputs()[input].value.id()] = true;
  const auto comes_before = [&](Value value) -> bool { return is_before[value.id()]; };
  std::vector<Value> sums;
  for (const Node* node : graph.nodes()) {
    if (is_beyond[node->position] || std::ranges::none_of(node->inputs, comes_before)) continue;
    if (is_product(node->op)) sums.push_back(node->output());
    for (const Value result : node->outputs()) is_before[result.id()] = !is_product(node->op);
  }
  std::ranges::copy_if(ends, std::back_inserter(sums), comes_before);
  return sums;
}

/// Runs of one graph in which a group of inputs is scaled down, and the others are as `usual`.
class FaintTrials {
 public:
  FaintTrials(Graph graph, const Feed& usual, Evaluator evaluator, const PrecisionHost& host)
      : graph_(std::move(graph)),
        usual_(usual),
        evaluator_(evaluator),
        host_(host),
        meter_(graph_, {}),
        exact_(host.compile_unrounded(copy_graph(graph_, evaluator))) {}

  bool notices(const Ints& group) const {
    return meter_.worst_l2({exact_(scaled(group, kLeastSignal))}, {exact_(scaled(group, 0))}) > kVisibleError;
  }

  std::optional<FaintLimit> limit_of(const Ints& group, bool has_independent_rows) {
    results_.clear();
    const double visible = std::max(kVisibleError, 4 * error_at(group, {1}));
    const auto is_lost = [&](double peak) { return error_at(group, {peak}) > visible; };
    const auto* lost = std::ranges::find_if(kFaintPeaks, is_lost);
    if (lost == std::end(kFaintPeaks)) return std::nullopt;
    double limit = 2 * *lost;
    while (limit < kHighestLimit && is_lost(limit)) limit *= 2;
    return FaintLimit{group, limit, has_independent_rows && error_at(group, {1, limit / 32}) > visible,
                      group.size() == 1 && error_with_faint_vectors(group[0], limit / 32) > visible};
  }

 private:
  struct Results {
    std::vector<Tensor> exact, rounded;
  };

  Feed scaled(const Ints& group, double peak) const {
    Feed feed = usual_;
    for (const std::int64_t input : group) {
      const Input faint{.shape = feed[input].shape(), .value_range = {{0, peak}}};
      feed[input] = peak == 0 ? Tensor::zeros(DType::kFloat32, *faint.shape) : faint.generate(input)[0];
    }
    return feed;
  }

  /// Of a batch with a sample of each size.
  double error_at(const Ints& group, std::initializer_list<double> peaks) {
    if (!rounded_) rounded_ = host_.compile(copy_graph(graph_, evaluator_));
    RunResults exact, rounded;
    for (const double peak : peaks) {
      if (!results_.contains(peak)) {
        const Feed feed = scaled(group, peak);
        results_[peak] = {exact_(feed), rounded_(feed)};
      }
      exact.push_back(results_[peak].exact);
      rounded.push_back(results_[peak].rounded);
    }
    return meter_.worst_l2(exact, rounded);
  }

  /// Of an input whose every other vector is faint. Those of a matrix are its samples, which have their own trial.
  double error_with_faint_vectors(std::int64_t input, double peak) const {
    Feed feed = scaled({input}, 1);
    const Ints shape = feed[input].shape();
    if (shape.size() < 3) return 0;
    std::vector<double> elements = feed[input].to_doubles();
    for (std::size_t i = 0; i < elements.size(); ++i) elements[i] *= i / shape.back() % 2 == 0 ? 1 : peak;
    feed[input] = Tensor::from_doubles(DType::kFloat32, shape, elements);
    return meter_.worst_l2({exact_(feed)}, {rounded_(feed)});
  }

  Graph graph_;
  const Feed& usual_;
  Evaluator evaluator_;
  const PrecisionHost& host_;
  ErrorMeter meter_;
  Runner exact_, rounded_;
  std::map<double, Results> results_;  ///< By peak, for one group.
};

bool has_fp16_result(const Node& node) {
  const auto in_graph = [](const auto& graph) {
    return std::ranges::any_of(graph->nodes(), [](const Node* inner) { return has_fp16_result(*inner); });
  };
  return (!node.results.empty() && node.output().dtype() == DType::kFloat16) ||
         std::ranges::any_of(subgraphs_of(node.op), in_graph);
}

/// Whether, by the graph's constants, a tensor in FP16 shrinks along with these inputs, and an output does too, or
/// two things that do are divided.
bool seems_to_scale_with(const Graph& graph, const Ints& group, const std::vector<Value>& outputs) {
  constexpr double kNextToNothing = 0x1p-100;
  const auto known = [&](Value value) {
    const auto is_it = [&](std::int64_t input) { return graph.inputs()[input].value == value; };
    return std::ranges::any_of(group, is_it) ? kNextToNothing : 0;
  };
  const std::vector<double> magnitudes = estimate_magnitudes(graph, known, Purpose::kFaintInputs);
  const auto shrinks = [&](Value value) { return magnitudes[value.id()] > 0 && magnitudes[value.id()] < 0x1p-40; };
  const auto is_rounded = [&](const Node* node) { return has_fp16_result(*node) && shrinks(node->output()); };
  const auto normalises = [&](const Node* node) {
    if (!is_elementwise(node->op) || std::ranges::count_if(node->inputs, shrinks) < 2) return false;
    return std::ranges::any_of(program_of(*node).code, [](const Instruction& step) {
      return step.code == Opcode::kBinary && step.binary == BinaryFn::kDiv;
    });
  };
  return std::ranges::any_of(graph.nodes(), is_rounded) &&
         (std::ranges::any_of(outputs, shrinks) || std::ranges::any_of(graph.nodes(), normalises));
}

std::vector<FaintLimit> limits_by_trial(const Graph& graph, const std::vector<bool>& is_beyond,
                                        const std::vector<Value>& outputs, std::vector<Ints> groups,
                                        const CallersPorts& ports, const Feed& usual, Evaluator evaluator,
                                        const PrecisionHost& host) {
  const std::vector<Value> ends = ends_of_trials(graph, is_beyond, outputs);
  std::optional<FaintTrials> trials;
  // The first layers clear most graphs, at little cost.
  for (const std::vector<Value>& watched : {first_sums(graph, is_beyond, groups.back(), ends), ends}) {
    if (watched.empty()) return {};
    trials.emplace(computing(graph, watched, evaluator), usual, evaluator, host);
    std::erase_if(groups, [&](const Ints& group) { return !trials->notices(group); });
    if (groups.empty()) return {};
  }
  std::vector<FaintLimit> limits;
  for (const Ints& group : groups) {
    if (const auto limit = trials->limit_of(group, ports.has_independent_rows)) limits.push_back(*limit);
  }
  return limits;
}

/// All inputs together, for a graph that adds them, and each alone, for one that multiplies them.
std::vector<Ints> groups_of(const Ints& inputs) {
  std::vector<Ints> groups;
  if (inputs.size() > 1 && inputs.size() <= kMostInputsTriedAlone) {
    for (const std::int64_t input : inputs) groups.push_back({input});
  }
  groups.push_back(inputs);
  return groups;
}

}  // namespace

bool covers(const std::vector<FaintLimit>& checked, const std::vector<FaintLimit>& needed) {
  return std::ranges::all_of(needed, [&](const FaintLimit& need) {
    const auto check = std::ranges::find(checked, need.inputs, &FaintLimit::inputs);
    return check != checked.end() && check->peak >= need.peak && check->by_row >= need.by_row &&
           check->by_vector >= need.by_vector;
  });
}

std::vector<FaintLimit> find_faint_limits(const Graph& graph, const CallersPorts& ports, const Config& config,
                                          Evaluator evaluator, const PrecisionHost& host) {
  Ints inputs = ports.inputs;
  std::erase_if(inputs, [&](std::int64_t input) { return graph.inputs()[input].value.dtype() != DType::kFloat32; });
  // Calibrated ranges, not FP16, bound what an 8-bit layer can tell apart.
  if (inputs.empty() || has_quantized_products(graph)) return {};
  const std::optional<Bindings> sizes = host.small_sizes(graph);
  std::vector<Value> outputs;
  for (const std::int64_t output : ports.outputs) {
    const Value value = graph.outputs()[output].value;
    if (std::ranges::count(outputs, value) == 0) outputs.push_back(value);
  }
  const std::vector<Ints> groups = groups_of(inputs);
  std::vector<FaintLimit> limits;
  if (sizes && work_of(graph, *sizes) <= kMostWorkOfOneTrial) {
    const Feed usual = MadeUpInputs(graph, config).feed(*sizes, {.ids = Draw::Ids::kSmallest});
    const std::vector<bool> is_beyond = needs_custom_op(graph);
    try {
      limits = limits_by_trial(graph, is_beyond, outputs, groups, ports, usual, evaluator, host);
      if (std::ranges::none_of(is_beyond, std::identity())) return limits;
    } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): made-up inputs need not suit a model.
    }
  }
  for (const Ints& group : groups) {
    if (std::ranges::count(limits, group, &FaintLimit::inputs) == 0 && seems_to_scale_with(graph, group, outputs)) {
      limits.push_back({group, kUsualLimit});
    }
  }
  return limits;
}

}  // namespace kiln
