// The chain_fusion pass.
#include <algorithm>

#include "backends/cuda/fusion/fusion.hpp"
#include "backends/cuda/ops/gemm/few_rows.hpp"
#include "backends/cuda/ops/gemm/sm90/chain_tiles.hpp"

namespace kiln::cuda {
namespace {

/// To writing `value` in the kernel of the root, which reads it as its first operand.
Objection objection_to_late_store(const Fuser& fuser, Value value) {
  const Node& root = fuser.root();
  const auto is_fused_later = [&](const Node& user) {
    return user.results.size() == 1 && std::ranges::count(root.inputs, user.output()) == 0;
  };
  const bool is_late_enough =
      std::ranges::count(root.inputs, value) == 1 && is_first_read_by_root(fuser, value, is_fused_later);
  return is_late_enough ? "" : "an earlier node reads its result";
}

class ChainFusion {
 public:
  ChainFusion(Fuser& fuser, const Device& device) : fuser_(fuser), device_(device) {}

  // The root is a tail if it can be, with the GEMM before it as the body. Otherwise it is the body.
  void run() && {
    const Node& root = fuser_.root();
    const Node* before = gemm_before(root);
    const std::optional<hopper::Plan> last = before ? plan_of(root, fuser_.region()) : std::nullopt;
    if (!last || !last->terms[0].is_matrix) return;
    const std::optional<hopper::Plan> middle = plan_of(*before, fuser_.with(*before, root));
    Objection as_body = middle ? objection_to_late_store(fuser_, before->output()) : kNotTaken;
    if (as_body.empty()) as_body = hopper::objection_to_chain({{nullptr, &*middle, &*last}}, device_.properties());
    fuser_.offer(*before, root, [&] {
      const bool is_hidden = fuser_.objection_to_hiding(before->output()).empty();
      return as_body.empty() || !is_hidden ? as_body : objection_to_head(*before, root, *last, nullptr);
    });
    const Node* first = gemm_before(*before);
    if (!first || !as_body.empty() || !fuser_.region().contains(*before)) return;
    fuser_.offer(*first, *before, [&] { return objection_to_head(*first, *before, *middle, &*last); });
  }

 private:
  static constexpr Objection kNotTaken = "it does not always run on the wgmma kernel";

  static const Node* gemm_before(const Node& node) {
    return is_product(node.op) && is_product(node.inputs[0].node().op) ? &node.inputs[0].node() : nullptr;
  }

  std::optional<hopper::Plan> plan_of(const Node& gemm, const Region& region) const {
    if (may_have_few_rows(gemm, device_.properties())) return std::nullopt;
    return hopper::make_plan(gemm, {region, fuser_.lowering(), device_});
  }

  Objection objection_to_head(const Node& node, const Node& reader, const hopper::Plan& body,
                              const hopper::Plan* tail) const {
    if (const Objection why = fuser_.objection_to_hiding(node.output()); !why.empty()) return why;
    if (std::ranges::count(reader.inputs, node.output()) > 1) return "its result is also added";
    const std::optional<hopper::Plan> head = plan_of(node, fuser_.with(node, reader));
    return head ? hopper::objection_to_chain({{&*head, &body, tail}}, device_.properties()) : kNotTaken;
  }

  Fuser& fuser_;
  const Device& device_;
};

}  // namespace

void fuse_chain(Fuser& fuser, const Device& device) {
  if (device.properties().uses_warpgroups()) ChainFusion(fuser, device).run();
}

}  // namespace kiln::cuda
