// The producer_fusion pass, and what it needs to know of each kernel: the operands that it takes through readers.
#include <algorithm>

#include "backends/cuda/fusion/fusion.hpp"
#include "backends/cuda/ops/families.hpp"
#include "backends/cuda/ops/gemm/few_rows.hpp"
#include "backends/cuda/ops/gemm/sm90/plan.hpp"
#include "passes/match.hpp"

namespace kiln::cuda {
namespace {

/// These bound the size of a kernel's code and parameters.
constexpr int kMostProducers = 11, kMostLoadedOperands = 128;
/// The longest program that is worth running again for each use of its result.
constexpr std::size_t kCheapProgram = 10;

struct Read {
  Operand window;
  bool is_repeated = false;  ///< Whether an element may be read more than once.
};

Read once(Value value) { return {strided(value)}; }
Read repeatedly(Value value) { return {strided(value), true}; }

bool repeats_elements(const Operand& window) {
  for (std::size_t axis = 0; axis < window.shape.size(); ++axis) {
    if (window.strides[axis] == 0 && window.shape[axis] != 1) return true;
  }
  return false;
}

/// Of the operands from `first` on, which broadcast to the result.
std::vector<Read> broadcast_reads(const Node& node, std::size_t first) {
  std::vector<Read> reads;
  for (const Value input : std::span(node.inputs).subspan(first)) {
    reads.push_back({broadcast_to(strided(input), node.output().shape())});
  }
  return reads;
}

std::vector<Read> elementwise_reads(const Node& node) {
  std::vector<Read> reads;
  for (const ElementwiseWork& work : elementwise_work(node)) {
    if (const auto* concat = node.op.as<op::Concat>(); concat && work.output.shape[concat->axis] == 0) continue;
    for (const Operand& input : work.inputs) reads.push_back({broadcast_to(input, work.output.shape)});
  }
  return reads;
}

bool windows_overlap(const op::Pool& pool) {
  return !std::ranges::equal(pool.kernel, pool.window.strides, std::less_equal());
}

class ProducerFusion {
 public:
  ProducerFusion(Fuser& fuser, const Device& device) : fuser_(fuser), device_(device) {}

  void run() && {
    for (const Node* node : fuser_.region().nodes()) {
      producers_ = 0;
      visit(*node, fuser_.region().has(*node, DevicePass::kNormFusion));
    }
  }

 private:
  void visit(const Node& reader, bool is_repeated) {
    for (const Read& read : reads_of(reader)) {
      const Value buffer = read.window.buffer;
      const Node& producer = buffer.node();
      if (fuser_.region().contains(producer) || is_decoded_in_place(buffer)) continue;
      const bool repeats = is_repeated || read.is_repeated || repeats_elements(read.window);
      if (can_compute(producer) && fuser_.offer(producer, reader, [&] { return objection(buffer, reader, repeats); })) {
        ++producers_;
        visit(producer, repeats);
      } else {
        ++loaded_operands_;
      }
    }
  }

  Objection objection(Value buffer, const Node& reader, bool repeats) const {
    const Op& op = buffer.node().op;
    if (fuser_.lowering().is_needed(buffer)) return "its result is stored anyway";
    if (op.is<op::Iota>() || op.is<op::Dims>()) return "";
    if (producers_ >= kMostProducers || loaded_operands_ > kMostLoadedOperands) return "the kernel is large enough";
    const bool is_costly =
        is_image_op(op) || op.is<op::Concat>() ||
        (is_elementwise(op) && elementwise_work(buffer.node())[0].program.code.size() > kCheapProgram);
    if (repeats && is_costly) return "its work would be repeated for each use of an element";
    const Node* user = fuser_.graph().only_user(buffer);
    while (user != nullptr && user != &reader && is_view(user->op)) user = fuser_.graph().only_user(user->output());
    return user == &reader ? "" : "another node reads its result";
  }

  std::vector<Read> gemm_reads(const Node& gemm) const {
    const Region& region = fuser_.region();
    const bool has_matvec = &gemm == &region.root() && may_have_few_rows(gemm, device_.properties());
    // The wgmma kernel has no readers.
    if (region.has(gemm, DevicePass::kShortcutFusion) || region.has(gemm, DevicePass::kGateFusion)) return {};
    if (!has_matvec && hopper::make_plan(gemm, {region, fuser_.lowering(), device_})) return {};
    std::vector<Read> reads = broadcast_reads(gemm, 2);
    if (has_matvec) reads.insert(reads.begin(), repeatedly(gemm.inputs[0]));
    return reads;
  }

  std::vector<Read> reads_of(const Node& node) const {
    const Op& op = node.op;
    const std::vector<Value>& inputs = node.inputs;
    if (fuser_.region().has(node, DevicePass::kConcatInputFusion)) return {};
    if (fuser_.region().has(node, DevicePass::kPrologueFusion)) return {};
    if (fuser_.region().has(node, DevicePass::kBiasFusion)) return {};
    if (fuser_.region().has(node, DevicePass::kExcitationFusion)) return {};
    if (is_product(op)) return gemm_reads(node);
    if (op.is<op::Concat>() && !can_compute(node)) return {};
    if (is_elementwise(op) || is_view(op) || op.is<op::Concat>() || op.is<op::Append>()) return elementwise_reads(node);
    if (is_gather_op(op) || is_scatter(op)) {
      const Read indices = {strided(inputs[1]), elements_per_index(node) != 1};
      return {indices, is_scatter(op) ? once(inputs[2]) : repeatedly(inputs[0])};
    }
    if (op.is<op::Norm>()) {
      std::vector<Read> reads = broadcast_reads(node, 1);
      reads.push_back(once(inputs[0]));
      return reads;
    }
    if (works_on_rows(node) || op.is<op::Cumulate>()) return {once(inputs[0])};
    if (const auto* pool = op.as<op::Pool>()) return {{strided(inputs[0]), windows_overlap(*pool)}};
    if (op.is<op::Pad>()) return {once(inputs[0]), repeatedly(inputs[1])};
    if (op.is<op::SelectBoxes>()) return {repeatedly(inputs[0]), once(inputs[1])};
    if (op.is<op::TopK>() || op.is<op::Sample>() || op.is<op::Resize>()) return {repeatedly(inputs[0])};
    if (op.is<op::GridSample>()) return {repeatedly(inputs[0]), repeatedly(inputs[1])};
    if (op.is<op::RoiAlign>()) return {repeatedly(inputs[0]), repeatedly(inputs[1]), repeatedly(inputs[2])};
    return {};
  }

  Fuser& fuser_;
  const Device& device_;
  int producers_ = 0;  ///< Behind one of the nodes that the region had before.
  int loaded_operands_ = 0;
};

}  // namespace

void fuse_producers(Fuser& fuser, const Device& device) { ProducerFusion(fuser, device).run(); }

}  // namespace kiln::cuda
