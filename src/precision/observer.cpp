#include "precision/observer.hpp"

#include <set>
#include <unordered_set>

#include "passes/match.hpp"
#include "precision/feeds.hpp"
#include "support/format.hpp"

namespace kiln {
namespace {
constexpr std::string_view kMadeUp = "(tensor ";
}

Observer::Observer(const Graph& graph, const std::vector<Value>& wanted, const PassContext& context,
                   const PrecisionHost& host)
    : has_batch_axis_(has_batch_axis(graph)) {
  std::set<std::string> stored;
  for (const Graph fused = fuse(graph, context); const Node* node : fused.nodes()) {
    if (node->op.is<op::Constant>() || node->op.is<op::Unpack>() || is_view(node->op)) continue;
    for (const Value value : node->outputs()) stored.insert(value.name());
  }
  const std::unordered_set<Value> also(wanted.begin(), wanted.end());
  const Graph watched = rewrite(graph, context.evaluator, [&](Rewriter& rewriter, const Node& node) {
    Builder& b = rewriter.builder();
    const Replacement results =
        node.op.is<op::Input>() ? Replacement{rewriter[node.output()]} : b.add_multi(node.op, rewriter.operands(node));
    for (const Value old : node.outputs()) {
      if (old.dtype() != DType::kFloat32 || (!stored.contains(old.name()) && !also.contains(old))) continue;
      b.output(format("(observed {})", records_.size()), results[old.index()]);
      records_.push_back({old});
    }
    return results;
  });
  run_ = host.compile(fuse(watched, context));
}

void Observer::observe(const Feed& feed, bool calibrate) {
  const std::vector<Tensor> tensors = run_(feed);
  for (std::size_t i = 0; i < records_.size(); ++i) {
    Record& record = records_[i];
    if (calibrate) {
      record.statistics.observe(tensors[i]);
      record.headroom.observe(tensors[i], has_batch_axis_ ? feed[0].shape()[0] : 1);
    }
    record.peak =
        std::max(record.peak, calibrate ? record.statistics.extremes().peak() : largest_magnitude(tensors[i]));
  }
}

Graph with_every_value_named(const Graph& graph, Evaluator evaluator) {
  std::size_t named = 0;
  const auto name_results = [&](Rewriter& rewriter, const Node& node) -> Replacement {
    if (node.inputs.empty()) return {};
    const Replacement results = rewriter.builder().add_multi(node.op, rewriter.operands(node));
    for (const Value old : node.outputs()) {
      if (old.name().empty()) rewriter.builder().name(results[old.index()], format("{}{})", kMadeUp, named++));
    }
    return results;
  };
  return transform_with_subgraphs(graph, evaluator,
                                  [&](const Graph& part) { return rewrite(part, evaluator, name_results); });
}

bool is_made_up_name(const std::string& name) { return name.empty() || name.starts_with(kMadeUp); }

}  // namespace kiln
