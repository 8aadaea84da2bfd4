#include "precision/half_range.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "passes/match.hpp"
#include "precision/hazards.hpp"
#include "precision/layer_rules.hpp"
#include "precision/magnitude_estimates.hpp"
#include "precision/observer.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// A later factor of this size brings a faint channel's rounding error up to that of the others.
constexpr double kRestoringGain = 256;

bool is_faint(double peak) { return peak > 0 && peak < kFaintForHalf; }

/// Whether all the weights at some position on `axis` are faint.
bool has_faint_channel(const Tensor& weights, int axis) {
  const Tensor floats = weights.dtype() == DType::kFloat32 ? weights : weights.cast(DType::kFloat32);
  const std::int64_t channels = weights.shape()[axis], inner = dense_strides(weights.shape())[axis];
  std::vector<double> peaks(channels);
  for (std::int64_t at = 0, size = floats.size(); at < size; at += inner) {
    double& peak = peaks[at / inner % channels];
    if (peak < kFaintForHalf)
      peak = std::max<double>(peak, largest_finite_magnitude({floats.as<float>() + at, std::size_t(inner)}));
  }
  return std::ranges::any_of(peaks, is_faint);
}

/// Whether some of its elements are those of an input.
bool holds_raw_features(Value value) {
  const auto origin = [](Value x) {
    while (is_view(x.node().op) || x.as<op::Cast>()) x = x.input(0);
    return x;
  };
  const auto is_input = [&](Value x) { return origin(x).as<op::Input>() != nullptr; };
  return is_input(value) ||
         (origin(value).as<op::Concat>() && std::ranges::any_of(origin(value).node().inputs, is_input));
}

/// The largest constant that a node's element-wise work may multiply by.
double largest_factor(const Node& node) {
  const Program program = program_of(node);
  const auto constant_at = [&](int at) {
    const Instruction& step = program.code[at];
    const Value operand = step.code == Opcode::kInput ? program_operand(node, step.a) : Value();
    return operand && operand.constant() ? largest_magnitude(*operand.constant()) : std::abs(step.real);
  };
  double factor = 1;
  for (const Instruction& step : program.code) {
    if (step.code != Opcode::kBinary || !is_float(step.type)) continue;
    if (step.binary == BinaryFn::kMul) factor = std::max({factor, constant_at(step.a), constant_at(step.b)});
    if (step.binary == BinaryFn::kDiv && constant_at(step.b) > 0) factor = std::max(factor, 1 / constant_at(step.b));
  }
  return factor;
}

/// By value, the largest constant that multiplies it up to and in the next product.
std::vector<double> later_gains(const Graph& graph) {
  std::vector<double> gains(graph.value_count(), 1);
  for (auto it = graph.nodes().rbegin(); it != graph.nodes().rend(); ++it) {
    const Node& node = **it;
    if (node.results.empty() || is_composite(node.op)) continue;
    const bool has_program = is_elementwise(node.op) || is_product(node.op);
    const double passed_on = gains[node.output().id()] * (has_program ? largest_factor(node) : 1);
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      double gain = passed_on;
      if (is_product(node.op) && i < 2) {
        const Tensor* weights = node.inputs[1 - i].constant();
        gain = weights && is_float(weights->dtype()) && !is_fp8(weights->dtype()) ? largest_magnitude(*weights) : 1;
      }
      gains[node.inputs[i].id()] = std::max(gains[node.inputs[i].id()], gain);
    }
  }
  return gains;
}

class HalfRange {
 public:
  explicit HalfRange(Peaks peaks) : peaks_(std::move(peaks)) {}

  void inspect(const Graph& graph) {
    estimate_unmeasured(graph);
    const std::vector<double> gains = later_gains(graph);
    for (const Node* node : graph.nodes()) {
      for (const auto& inner : subgraphs_of(node->op)) inspect(*inner);
      for (const Value value : node->outputs()) {
        const double peak = peak_of(value);
        if (peak <= kLargestForHalf && !is_faint(peak)) continue;
        kept.tensors.insert(source_name(value));
        strays[&graph].push_back(value);
      }
      if (is_product(node->op) && loses_weights(graph, *node, gains[node->output().id()])) {
        kept.layers.insert(layer_name(*node));
        kept.tensors.insert(source_name(node->output()));
      }
    }
  }

  double peak_of(Value value) const {
    const auto found = peaks_.find(source_name(value));
    return found == peaks_.end() || value.constant() ? 0 : found->second;
  }

  KeptWide kept;
  std::map<const Graph*, std::vector<Value>> strays;

 private:
  /// An estimate may keep a tensor from vanishing. One that overflows is an error at run time, and needs no guess.
  void estimate_unmeasured(const Graph& graph) {
    const std::vector<double> estimates = estimate_magnitudes(graph, [&](Value value) { return peak_of(value); });
    for (const Node* node : graph.nodes()) {
      if (is_view(node->op) || node->op.is<op::Constant>()) continue;
      for (const Value value : node->outputs()) {
        if (peak_of(value) == 0) peaks_[source_name(value)] = std::min(kLargestForHalf, estimates[value.id()]);
      }
    }
  }

  /// Trained networks have dead channels, and layers that add next to nothing. Those may round to zero.
  bool loses_weights(const Graph& graph, const Node& product, double gain) const {
    const bool is_left = product.inputs[0].constant() != nullptr;
    const Value weights = product.inputs[is_left ? 0 : 1], result = product.output();
    Value x = product.inputs[is_left ? 1 : 0];
    if (!weights.constant() || !is_float(weights.dtype()) || is_fp8(weights.dtype())) return false;
    while (is_view(x.node().op)) x = x.input(0);
    const int last = weights.rank() - 1, outputs = is_left ? last - 1 : output_axis(product);
    const int inputs = product.op.is<op::MatMul>() && outputs == last ? last - 1 : last;
    // Nothing is known of the size of each of an input's features.
    if (holds_raw_features(x) && has_faint_channel(*weights.constant(), inputs)) return true;
    const auto is_constant = [](Value operand) { return operand.constant() != nullptr; };
    const bool is_shown =
        graph.is_output(result) && std::ranges::all_of(product.inputs | std::views::drop(2), is_constant);
    const bool shrinks = peak_of(result) > 0 && peak_of(result) < 2 * kFaintForHalf * peak_of(x);
    return (is_shown || shrinks || gain * largest_factor(product) > kRestoringGain) &&
           has_faint_channel(*weights.constant(), outputs);
  }

  Peaks peaks_;
};

}  // namespace

KeptWide beyond_half_range(const Graph& graph, const Peaks& peaks, const Reporter& reporter) {
  HalfRange range(peaks);
  range.inspect(graph);
  std::vector<std::string> names;
  for (const auto& [part, values] : range.strays) {
    // What the rules keep wide anyway is no news.
    const std::vector<Hazard> hazards = find_hazards(*part, DType::kFloat16);
    for (const Value value : values) {
      if (hazards[value.id()] != Hazard::kNone || part->is_output(value)) continue;
      const std::string name = is_made_up_name(source_name(value)) ? layer_name(value.node()) : source_name(value);
      names.push_back(format("'{}' ({:.3g})", name, range.peak_of(value)));
    }
  }
  if (!names.empty()) {
    reporter.warn(format("these tensors could overflow or vanish in FP16, and stay FP32: {}", listed(names)));
  }
  if (!range.kept.layers.empty()) {
    reporter.warn(format("these layers have weights that are too small for FP16, and stay FP32: {}",
                         listed({range.kept.layers.begin(), range.kept.layers.end()})));
  }
  return std::move(range.kept);
}

}  // namespace kiln
