#include "backends/cuda/ops/gemm/few_rows.hpp"

#include <algorithm>

#include "backends/cuda/ops/gemm/matvec.hpp"

namespace kiln::cuda {
namespace {

Dim row_count(Value value) { return product_of(value.shape(), 0, value.shape().size() - 1); }

TunableKernel& tunable_of(const Step& step) { return dynamic_cast<TunableKernel&>(*step.kernel); }

void keep_for_rows(const Step& step, const Dim& rows, std::int64_t limit, bool few) {
  tunable_of(step).idles_at = [=](const Bindings& symbols) { return (rows.evaluate(symbols) <= limit) != few; };
}

}  // namespace

bool may_have_few_rows(const Node& node, const DeviceProperties& gpu) {
  const std::int64_t limit = most_matvec_rows(node, gpu);
  return limit > 0 && row_count(node.output()).min() <= limit;
}

std::vector<const Node*> products_reading(const Graph& graph, Value value) {
  std::vector<const Node*> products;
  if (graph.is_output(value)) return {};
  for (const Node* user : graph.users(value)) {
    if (user->op.is<op::Reshape>() && user->output().rank() > 0 && user->output().dim(-1) == value.dim(-1)) {
      const std::vector<const Node*> further = products_reading(graph, user->output());
      if (further.empty()) return {};
      products.insert(products.end(), further.begin(), further.end());
    } else if (user->op.is<op::MatMul>() && user->inputs[0] == value && std::ranges::count(user->inputs, value) == 1) {
      products.push_back(user);
    } else {
      return {};
    }
  }
  return products;
}

void FewRowProducts::idle_if_fused(const Node& node, const Graph& graph, std::vector<Step>& steps) const {
  // A step with a second result, such as the sum before the Norm, must still run.
  if (node.results.size() != 1 || steps.size() != 1 || steps[0].outputs.size() != 1) return;
  std::int64_t limit = 0;
  for (const Node* reader : products_reading(graph, node.output())) {
    if (!normalizing_.contains(reader)) return;
    limit = limit == 0 ? normalizing_.at(reader) : std::min(limit, normalizing_.at(reader));
  }
  if (limit > 0) keep_for_rows(steps[0], row_count(node.output()), limit, false);
}

std::vector<Step> FewRowProducts::lower(const RegionJob& job, const std::function<std::vector<Step>()>& lower_plainly) {
  const Node& node = job.region.root();
  if (!may_have_few_rows(node, job.device.properties())) {
    std::vector<Step> steps = lower_plainly();
    if (node.op.is<op::Norm>() || node.op.is<op::Cast>()) idle_if_fused(node, job.lowering.graph, steps);
    return steps;
  }
  const std::int64_t limit = most_matvec_rows(node, job.device.properties());
  const Dim rows = row_count(node.output());
  std::vector<Step> steps = rows.max() > limit ? lower_plainly() : std::vector<Step>();
  const std::optional<SharedMatrix> matrix = steps.empty() ? SharedMatrix() : tunable_of(steps[0]).matrix();
  if (!matrix || steps.size() > 1) return steps;
  if (job.region.fused_into(node, DevicePass::kNormFusion)) normalizing_[&node] = limit;
  Generator g(node, job);
  g.keep_all_rows();
  steps.push_back(lower_matvec(std::move(g), *matrix));
  if (steps.size() == 1) return steps;
  steps[1].precision = steps[0].precision;
  keep_for_rows(steps[0], rows, limit, false);
  keep_for_rows(steps[1], rows, limit, true);
  return steps;
}

}  // namespace kiln::cuda
