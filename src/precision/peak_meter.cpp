#include "precision/peak_meter.hpp"

#include <algorithm>
#include <cmath>

#include "passes/match.hpp"
#include "precision/made_up_inputs.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {

bool is_watched(Value value) {
  const Op& op = value.node().op;
  return compute_type(value.dtype()) == DType::kFloat32 && !op.is<op::Constant>() && !op.is<op::Unpack>() &&
         !is_view(op);
}

/// In the order in which `PeakOutputs` gives their peaks.
void list_watched(const Graph& graph, std::vector<std::string>& names) {
  const std::vector<bool> skipped = needs_custom_op(graph);
  for (const Node* node : graph.nodes()) {
    if (skipped[node->position]) continue;
    for (const auto& inner : subgraphs_of(node->op)) list_watched(*inner, names);
    for (const Value value : node->outputs()) {
      if (is_watched(value)) names.push_back(source_name(value));
    }
  }
}

std::size_t watched_count(const Graph& graph) {
  std::vector<std::string> names;
  list_watched(graph, names);
  return names.size();
}

Value largest_of(Builder& b, Value x) { return reduce(b, ReduceFn::kMax, x, axis_range(0, x.rank()), false); }

Value peak_of(Builder& b, Value x) {
  Program p;
  const int magnitude = p.unary(UnaryFn::kAbs, p.input(0, x.dtype()));
  const int is_finite = p.binary(BinaryFn::kLess, magnitude, p.literal(DType::kFloat32, HUGE_VAL));
  p.where(is_finite, magnitude, p.literal(DType::kFloat32, 0));
  return largest_of(b, b.add(op::Map{p}, {x}));
}

class PeakOutputs {
 public:
  explicit PeakOutputs(Evaluator evaluator) : evaluator_(evaluator) {}

  /// The graph's first `kept` outputs, and then a scalar for each watched value, between two runs of zeros.
  Graph add_to(const Graph& graph, std::size_t kept, std::size_t zeros_before = 0, std::size_t zeros_after = 0) {
    const std::vector<bool> skipped = needs_custom_op(graph);
    std::vector<Value> peaks(zeros_before);
    const auto watch = [&](Rewriter& rewriter, const Node& node) -> Replacement {
      if (skipped[node.position]) return {};
      Replacement results = copy(rewriter, node);
      for (std::size_t i = node.results.size(); i < results.size(); ++i) {
        peaks.push_back(largest_of(rewriter.builder(), results[i]));
      }
      results.resize(node.results.size());
      for (const Value old : node.outputs()) {
        if (is_watched(old)) peaks.push_back(peak_of(rewriter.builder(), results[old.index()]));
      }
      return results;
    };
    return rewrite(graph, evaluator_, watch, [&](Rewriter& rewriter) {
      Builder& b = rewriter.builder();
      rewriter.keep_outputs(kept);
      peaks.resize(peaks.size() + zeros_after);
      for (std::size_t i = 0; i < peaks.size(); ++i) {
        b.output(format("(peak {})", i), peaks[i] ? peaks[i] : scalar(b, DType::kFloat32, 0));
      }
    });
  }

 private:
  /// An If or a Loop gets the peaks of its subgraphs as further results.
  Replacement copy(Rewriter& rewriter, const Node& node) {
    Builder& b = rewriter.builder();
    if (node.op.is<op::Input>()) return {rewriter[node.output()]};
    std::vector<Value> operands = rewriter.operands(node);
    const auto watched = [&](const Graph& inner, std::size_t before, std::size_t after) {
      return std::make_shared<const Graph>(add_to(inner, inner.outputs().size(), before, after));
    };
    if (const auto* old = node.op.as<op::If>()) {
      const std::size_t first = watched_count(*old->then_branch), second = watched_count(*old->else_branch);
      op::If both = *old;
      both.then_branch = watched(*old->then_branch, 0, second);
      both.else_branch = watched(*old->else_branch, first, 0);
      both.results.resize(both.results.size() + first + second);
      return b.add_multi(both, operands);
    }
    if (const auto* old = node.op.as<op::Loop>()) {
      op::Loop loop = *old;
      loop.body = watched(*old->body, 0, 0);
      if (old->joined > 0) join_peaks(loop, old->body->outputs().size());
      const TensorType one_each{DType::kFloat32, {Dim::symbol(format("(watched iterations {})", loops_++))}};
      loop.results.resize(loop.results.size() + watched_count(*old->body), one_each);
      operands[0] = shortened_limit(b, *old, operands[0]);
      return b.add_multi(loop, operands);
    }
    return b.add_multi(node.op, operands);
  }

  /// A loop's last results must all be joined if some are.
  void join_peaks(op::Loop& loop, std::size_t own_outputs) const {
    const std::span peaks = std::span(loop.body->outputs()).subspan(own_outputs);
    loop.joined += static_cast<int>(peaks.size());
    loop.body = std::make_shared<const Graph>(with_outputs(*loop.body, evaluator_, [&](Rewriter& rewriter) {
      rewriter.keep_outputs(own_outputs);
      Builder& b = rewriter.builder();
      for (const Port& peak : peaks) b.output(peak.name, reshape(b, rewriter[peak.value], {1}));
    }));
  }

  Evaluator evaluator_;
  int loops_ = 0;
};

}  // namespace

PeakMeter::PeakMeter(const Graph& graph, Evaluator evaluator, const PrecisionHost& host) {
  list_watched(graph, names_);
  if (!names_.empty()) run_ = host.compile_unrounded(PeakOutputs(evaluator).add_to(graph, 0));
}

void PeakMeter::measure(const Feed& feed, Peaks& peaks) const {
  if (names_.empty()) return;
  const std::vector<Tensor> found = run_(feed);
  for (std::size_t i = 0; i < names_.size(); ++i) {
    double& peak = peaks[names_[i]];
    peak = std::max(peak, double{*found[i].as<float>()});
  }
}

}  // namespace kiln
