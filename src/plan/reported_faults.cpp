#include "plan/reported_faults.hpp"

#include <algorithm>
#include <atomic>

#include "backends/faults.hpp"
#include "passes/match.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

/// A report is the address of a Step plus a Fault.
constexpr std::uint64_t kFaultBits = 7;
static_assert(alignof(Step) > kFaultBits);

bool may_cause(Fault fault, const Node& node) {
  const Op& op = node.op;
  if (fault == Fault::kIndex) {
    return op.is<op::Gather>() || op.is<op::GatherElements>() || op.is<op::GatherND>() || op.is<op::RoiAlign>() ||
           op.is<op::ScatterElements>() || op.is<op::ScatterND>();
  }
  if (fault == Fault::kDivision)
    return is_elementwise(op) && std::ranges::any_of(program_of(node).code, divides_integers);
  if (fault == Fault::kRoundedNan) return is_quantized_type(node.output().dtype());
  return fault == Fault::kSpreadNan ? is_product(op) || op.is<op::Attention>()
                                    : !is_view(op) && is_half(node.output().dtype());
}

/// One kernel may do the work of several nodes.
std::string suspects(Fault fault, const Step& step) {
  std::vector<std::string> names;
  for (const Node* node : step.nodes) {
    if (may_cause(fault, *node)) names.push_back(node->describe());
  }
  return names.empty() ? step.nodes[0]->describe() : join(names, " or ");
}

}  // namespace

void listen_for_faults(std::span<Call> calls, const Queue& queue) {
  for (Call& call : calls) {
    call.arguments.fault_word = queue.fault_word();
    call.arguments.fault_tag = reinterpret_cast<std::uintptr_t>(call.step);
  }
}

void raise_reported_fault(Queue& queue, std::string_view when) {
  if (queue.fault_word() == nullptr) return;
  const std::atomic_ref word(*queue.fault_word());
  if (word.load() == 0 || queue.is_captured()) return;
  queue.synchronize();  // Kernels that are still running would report it again.
  const std::uint64_t report = word.exchange(0);
  const auto fault = static_cast<Fault>(report & kFaultBits);
  const auto* step = reinterpret_cast<const Step*>(report & ~kFaultBits);  // NOLINT(performance-no-int-to-ptr)
  if (fault == Fault::kIndex) refuse_if_requirement(step->nodes, when);
  with_context([&] { return format("{}{}", when, step ? suspects(fault, *step) : "the check of the inputs"); },
               [&] { refuse_fault(fault); });
}

}  // namespace kiln
