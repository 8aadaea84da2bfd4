#include "backends/cuda/ops/gemm/few_rows.hpp"

#include <algorithm>

#include "backends/cuda/ops/gemm/matvec.hpp"

namespace kiln::cuda {
namespace {

Dim row_count(Value value) { return product_of(value.shape(), 0, value.shape().size() - 1); }

/// The products that take `value`, reshaped or not, as their left operand alone. Empty if anything else reads it.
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

TunableKernel& tunable_of(const Step& step) { return dynamic_cast<TunableKernel&>(*step.kernel); }

void keep_for_rows(const Step& step, const Dim& rows, std::int64_t limit, bool few) {
  tunable_of(step).idles_at = [=](const Bindings& symbols) { return (rows.evaluate(symbols) <= limit) != few; };
}

}  // namespace

const Node* FewRowProducts::fusable_norm(const Node& product, const Lowering& lowering) const {
  const Value left = dense(product.inputs[0]).buffer;
  const bool is_cast = left.as<op::Cast>() != nullptr && lowering.graph.only_user(left.input(0)) != nullptr;
  const Node& norm = (is_cast ? left.input(0) : left).node();
  if (!fits_matvec_norm(norm) || !lowering.owns(norm)) return nullptr;
  const std::vector<const Node*> readers = products_reading(lowering.graph, left);
  const auto could_fuse = [&](const Node* reader) { return most_matvec_rows(*reader, device_.properties()) > 0; };
  return !readers.empty() && std::ranges::all_of(readers, could_fuse) ? &norm : nullptr;
}

void FewRowProducts::idle_if_fused(const Node& node, const Lowering& lowering, std::vector<Step>& steps) const {
  // A step with a second result, such as the sum before the Norm, must still run.
  if (node.results.size() != 1 || steps.size() != 1 || steps[0].outputs.size() != 1) return;
  std::int64_t limit = 0;
  for (const Node* reader : products_reading(lowering.graph, node.output())) {
    if (!normalizing_.contains(reader)) return;
    limit = limit == 0 ? normalizing_.at(reader) : std::min(limit, normalizing_.at(reader));
  }
  if (limit > 0) keep_for_rows(steps[0], row_count(node.output()), limit, false);
}

std::vector<Step> FewRowProducts::lower(const Node& node, const Lowering& lowering,
                                        const std::function<std::vector<Step>()>& lower_plainly) {
  const std::int64_t limit = most_matvec_rows(node, device_.properties());
  if (limit == 0 || row_count(node.output()).min() > limit) {
    std::vector<Step> steps = lower_plainly();
    if (node.op.is<op::Norm>() || node.op.is<op::Cast>()) idle_if_fused(node, lowering, steps);
    return steps;
  }
  const Dim rows = row_count(node.output());
  std::vector<Step> steps = rows.max() > limit ? lower_plainly() : std::vector<Step>();
  const std::optional<SharedMatrix> matrix = steps.empty() ? SharedMatrix() : tunable_of(steps[0]).matrix();
  if (!matrix || steps.size() > 1) return steps;
  const Node* norm = fusable_norm(node, lowering);
  if (norm != nullptr) normalizing_[&node] = limit;
  steps.push_back(lower_matvec(Generator(node, &lowering, device_), *matrix, norm));
  if (steps.size() == 1) return steps;
  steps[1].precision = steps[0].precision;
  keep_for_rows(steps[0], rows, limit, false);
  keep_for_rows(steps[1], rows, limit, true);
  return steps;
}

}  // namespace kiln::cuda
