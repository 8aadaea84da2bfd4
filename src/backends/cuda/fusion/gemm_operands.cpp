// The passes that give a GEMM more to do with its operands.
#include <algorithm>

#include "backends/cuda/fusion/fusion.hpp"
#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/gemm/few_rows.hpp"
#include "backends/cuda/ops/gemm/matvec.hpp"
#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "backends/cuda/ops/gemm/sm90/plan.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// The products in the region that may get a wgmma kernel of their own.
std::vector<const Node*> wgmma_candidates(const Fuser& fuser, const Device& device) {
  std::vector<const Node*> nodes = fuser.region().nodes();
  std::erase_if(nodes,
                [&](const Node* node) { return !is_product(node->op) || !device.properties().uses_warpgroups(); });
  return nodes;
}

/// Offers the producer of `value`, for which the wgmma kernel of `gemm` has the last word.
bool offer_to_wgmma(Fuser& fuser, Value value, const Node& gemm, const Device& device, Objection own_objection,
                    Objection if_not_taken) {
  return fuser.offer(value.node(), gemm, [&]() -> Objection {
    if (fuser.graph().only_user(value) == nullptr) return fuser.objection_to_hiding(value);
    if (!own_objection.empty()) return own_objection;
    const auto plan = hopper::make_plan(gemm, {fuser.with(value.node(), gemm), fuser.lowering(), device});
    if (!plan) return "the wgmma kernel does not take the GEMM";
    return std::ranges::count(plan->nodes, &value.node()) > 0 ? "" : if_not_taken;
  });
}

bool fits_repack(const Node& elementwise) {
  std::vector<DType> types;
  for (const Value input : elementwise.inputs) types.push_back(input.dtype());
  return !types.empty() && types.size() <= hopper::kMaxStrided && std::ranges::all_of(types, has_device_type) &&
         has_device_types(to_program(elementwise.op, types));
}

}  // namespace

void fuse_matvec_norm(Fuser& fuser, const Device& device) {
  const Node& gemm = fuser.root();
  if (!may_have_few_rows(gemm, device.properties())) return;
  const Value left = dense(gemm.inputs[0]).buffer;
  const bool is_cast = left.as<op::Cast>() != nullptr && fuser.graph().only_user(left.input(0)) != nullptr;
  const Node& norm = (is_cast ? left.input(0) : left).node();
  if (!norm.op.is<op::Norm>()) return;
  const bool is_fused = fuser.offer(norm, gemm, [&]() -> Objection {
    if (!normalizes_rows_by_constants(norm))
      return "the kernel takes a Norm of the last axis, with a constant scale and bias";
    const std::vector<const Node*> readers = products_reading(fuser.graph(), left);
    const auto could_fuse = [&](const Node* reader) { return most_matvec_rows(*reader, device.properties()) > 0; };
    return !readers.empty() && std::ranges::all_of(readers, could_fuse) ? ""
                                                                        : "another kind of kernel reads its result";
  });
  if (is_fused && is_cast) fuser.offer(left.node(), gemm, [] { return Objection(); });
}

void fuse_concat_input(Fuser& fuser, const Device& device) {
  for (const Node* gemm : wgmma_candidates(fuser, device)) {
    const Value x = gemm->inputs[0];
    if (!gemm->op.is<op::Conv>() || !x.as<op::Concat>()) continue;
    const bool has_two_terms = x.as<op::Concat>()->axis == x.rank() - 1 && x.node().inputs.size() == 2;
    offer_to_wgmma(fuser, x, *gemm, device, has_two_terms ? "" : "it does not join two tensors by channel",
                   "the convolution has groups, or a part's channels do not fill whole K steps");
  }
}

void fuse_repack_prologue(Fuser& fuser, const Device& device) {
  for (const Node* gemm : wgmma_candidates(fuser, device)) {
    Value source = gemm->inputs[0];
    while (source.as<op::Transpose>() && fuser.graph().only_user(source)) source = source.input(0);
    if (!gemm->op.is<op::Conv>() || !is_elementwise(source.node().op)) continue;
    offer_to_wgmma(fuser, source, *gemm, device,
                   fits_repack(source.node()) ? "" : "it has too many operands, or odd types",
                   "the convolution reads its input with no copy");
  }
}

void fuse_shortcut(Fuser& fuser, const Device& device) {
  for (const Node* gemm : wgmma_candidates(fuser, device)) {
    const bool must_round = device.config().strict_types && !is_quantized_type(gemm->inputs[0].dtype());
    for (const Value operand : std::span(gemm->inputs).subspan(2)) {
      if (operand.node().op.kind() == gemm->op.kind() &&
          offer_to_wgmma(fuser, operand, *gemm, device,
                         must_round ? "strict_types asks for its result to be rounded" : "",
                         "the two cannot share accumulators and a K loop")) {
        break;
      }
    }
  }
}

}  // namespace kiln::cuda
