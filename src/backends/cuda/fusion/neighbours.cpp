// The passes that join a convolution or a MatMul with its neighbours, where the tuner finds that faster.
#include <algorithm>

#include "backends/cuda/fusion/fusion.hpp"
#include "backends/cuda/ops/depthwise/separable.hpp"
#include "backends/cuda/ops/families.hpp"
#include "backends/cuda/ops/gemm/few_rows.hpp"
#include "backends/cuda/ops/gemm/sm90/ending.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

bool is_depthwise_convolution(const Node& node) { return node.op.is<op::Conv>() && is_depthwise(node); }

/// Whether the wgmma kernel would gain by taking an operand's producer, which the separable kernel cannot.
bool has_other_fusions(const Node& convolution, const Graph& graph) {
  const auto is_shortcut = [&](Value operand) { return operand.as<op::Conv>() && graph.only_user(operand); };
  return convolution.inputs[0].as<op::Concat>() ||
         std::any_of(convolution.inputs.begin() + 2, convolution.inputs.end(), is_shortcut);
}

/// Offers a GEMM to the root, whose work becomes its Ending.
void offer_to_ending(Fuser& fuser, const Node& gemm, const Device& device, Objection own_objection,
                     const std::function<bool(const hopper::Plan&)>& can_end) {
  fuser.offer(gemm, fuser.root(), [&]() -> Objection {
    if (!own_objection.empty()) return own_objection;
    const auto plan = hopper::make_plan(gemm, {fuser.with(gemm, fuser.root()), fuser.lowering(), device});
    if (!plan || may_have_few_rows(gemm, device.properties())) return "it does not always run on the wgmma kernel";
    return can_end(*plan) ? "" : "the wgmma kernel's tiles cannot hold what that needs";
  });
}

}  // namespace

void fuse_depthwise(Fuser& fuser, const Device& device) {
  const Node& root = fuser.root();
  if (!root.op.is<op::Conv>() || !fuser.region().members().empty()) return;
  SeparableBlock block{nullptr, &root, nullptr};
  const auto objection = [&](const SeparableBlock& grown, const Node& added, const Node& pointwise) -> Objection {
    if (const Objection why = fuser.objection_to_hiding(added.output()); !why.empty()) return why;
    if (std::ranges::count(fuser.graph().only_user(added.output())->inputs, added.output()) > 1)
      return "its result is also added";
    if (has_other_fusions(pointwise, fuser.graph())) return "the pointwise convolution has a shortcut or a Concat";
    return objection_to_separable(grown, device.properties());
  };
  if (!is_depthwise(root)) {
    block = {nullptr, &root.inputs[0].node(), &root};
    if (!is_depthwise_convolution(*block.depthwise)) return;
    if (!fuser.offer(*block.depthwise, root, [&] { return objection(block, *block.depthwise, root); })) return;
  }
  block.expansion = &block.depthwise->inputs[0].node();
  if (!block.expansion->op.is<op::Conv>()) return;
  fuser.offer(*block.expansion, *block.depthwise, [&] { return objection(block, *block.expansion, *block.expansion); });
}

void fuse_pool(Fuser& fuser, const Device& device) {
  const Node& pool = fuser.root();
  if (!device.properties().uses_warpgroups() || !pool.op.is<op::Pool>() || !pool.inputs[0].as<op::Conv>()) return;
  const Value x = pool.inputs[0];
  offer_to_ending(fuser, x.node(), device, fuser.objection_to_hiding(x), [&](const hopper::Plan& plan) {
    return make_pool_ending(plan, pool, device.properties()) != nullptr;
  });
}

void fuse_norm_output(Fuser& fuser, const Device& device) {
  constexpr std::int64_t kBetterChained = 128;
  const Node& norm = fuser.root();
  if (!device.properties().uses_warpgroups() || !norm.op.is<op::Norm>()) return;
  const Value sums = dense(norm.inputs[0]).buffer;
  if (!is_product(sums.node().op)) return;
  const auto is_reshape = [](const Node& user) { return user.op.is<op::Reshape>(); };
  const bool ends_chain = is_product(sums.input(0).node().op) && sums.dim(-1).max() <= kBetterChained;
  const Objection why = !is_first_read_by_root(fuser, sums, is_reshape) ? "an earlier node reads its result"
                        : ends_chain                                    ? "it is narrow enough to end a chain"
                                                                        : "";
  offer_to_ending(fuser, sums.node(), device, why,
                  [&](const hopper::Plan& plan) { return make_norm_ending(plan, norm, false, device) != nullptr; });
}

void fuse_gate(Fuser& fuser, const Device& device) {
  const Node& gemm = fuser.root();
  if (!device.properties().uses_warpgroups() || !is_product(gemm.op) || !fuser.region().members().empty()) return;
  const auto gate = std::find_if(gemm.inputs.begin() + 2, gemm.inputs.end(), [&](Value operand) {
    return operand.node().op.kind() == gemm.op.kind() && operand.input(0) == gemm.inputs[0];
  });
  if (gate == gemm.inputs.end() || !is_half(gemm.inputs[0].dtype())) return;
  fuser.offer(gate->node(), gemm, [&]() -> Objection {
    if (const Objection why = fuser.objection_to_hiding(*gate); !why.empty()) return why;
    if (may_have_few_rows(gemm, device.properties())) return "it does not always run on the wgmma kernel";
    const auto plan = hopper::make_plan(gemm, {fuser.with(gate->node(), gemm), fuser.lowering(), device});
    return plan && plan->terms.size() > 1 && plan->problem.sum_sets > 1 ? "" : "the two cannot share a K loop";
  });
}

}  // namespace kiln::cuda
