// The passes that change where and when a kernel writes its result.
#include <algorithm>

#include "backends/cuda/fusion/fusion.hpp"
#include "backends/cuda/ops/families.hpp"
#include "backends/cuda/ops/gemm/sm90/plan.hpp"
#include "ir/packed_weights.hpp"
#include "passes/match.hpp"

namespace kiln::cuda {
namespace {

/// Products are left out, as they come with their epilogues.
bool takes_follower(const Node& node) { return works_on_rows(node) || node.op.is<op::Attention>(); }

/// Whether `input` is a whole buffer, read in its own order for a result of this shape.
bool is_read_in_order(const Operand& input, const Shape& result) {
  const Dim count = product(result);
  return input.is_dense() && input.offset == 0 && product(input.shape) == count &&
         product(input.buffer.shape()) == count;
}

bool is_only_reader(const Fuser& fuser, Value value, const Node& node) {
  const Node* user = fuser.graph().only_user(value);
  while (user != nullptr && user->op.is<op::Reshape>()) user = fuser.graph().only_user(user->output());
  return user == &node && !fuser.lowering().is_needed(value);
}

/// Whether the wgmma kernel may take this product, if it writes a buffer of its own.
bool may_have_faster_kernel(const Node& node, const Device& device) {
  return device.properties().uses_warpgroups() && is_product(node.op) && !node.op.is<op::ConvTranspose>() &&
         !is_depthwise(node) && !packed_weight_of(node) && uses_tensor_cores(node.inputs[0].dtype(), device.config());
}

Objection objection_to_writing_part(const Fuser& fuser, const std::vector<ElementwiseWork>& copies,
                                    const ElementwiseWork& copy, const Device& device) {
  const Value value = copy.inputs[0].buffer;
  const Node& producer = value.node();
  const auto reads_it = [&](const ElementwiseWork& other) { return other.inputs[0].buffer == value; };
  if (!is_only_reader(fuser, value, fuser.root())) return "another node reads its result";
  if (!is_read_in_order(copy.inputs[0], copy.output.shape) || std::ranges::count_if(copies, reads_it) > 1) {
    return "the Concat does not take its result once and in order";
  }
  const bool is_slower = may_have_faster_kernel(producer, device) &&
                         !hopper::make_plan(producer, {fuser.with(producer, fuser.root()), fuser.lowering(), device});
  return is_slower ? "the wgmma kernel cannot write that window" : "";
}

}  // namespace

bool is_first_read_by_root(const Fuser& fuser, Value value, const std::function<bool(const Node&)>& looks_through) {
  return std::ranges::all_of(fuser.graph().users(value), [&](const Node* user) {
    return user->position >= fuser.root().position ||
           (looks_through(*user) && !fuser.lowering().is_needed(user->output()) &&
            is_first_read_by_root(fuser, user->output(), looks_through));
  });
}

void fuse_concat_output(Fuser& fuser, const Device& device) {
  const Node& concat = fuser.root();
  if (!concat.op.is<op::Concat>()) return;
  const std::vector<ElementwiseWork> copies = elementwise_work(concat);
  std::vector<std::pair<const Node*, Objection>> parts;
  std::size_t in_place = 0;
  for (const ElementwiseWork& copy : copies) {
    const Node& producer = copy.inputs[0].buffer.node();
    if ((!takes_follower(producer) && !is_product(producer.op)) || !fuser.owns(producer)) continue;
    parts.emplace_back(&producer, objection_to_writing_part(fuser, copies, copy, device));
    in_place += parts.back().second.empty();
  }
  const Objection to_all = in_place + 1 < copies.size() ? "one kernel that copies would become several" : "";
  for (const auto& part : parts) {
    fuser.offer(*part.first, concat, [&] { return part.second.empty() ? to_all : part.second; });
  }
}

void fuse_follower(Fuser& fuser, const Device& /*device*/) {
  const Node& follower = fuser.root();
  if (!is_elementwise(follower.op)) return;
  const ElementwiseWork work = elementwise_work(follower)[0];
  for (const Operand& input : work.inputs) {
    const Value value = input.buffer;
    const auto objection = [&]() -> Objection {
      if (!is_read_in_order(input, work.output.shape) || std::ranges::count(work.inputs, value, &Operand::buffer) > 1) {
        return "its result is not read once and in order";
      }
      const auto is_reshape = [](const Node& user) { return user.op.is<op::Reshape>(); };
      const bool is_stored_too = fuser.lowering().is_needed(value) && is_first_read_by_root(fuser, value, is_reshape);
      return is_stored_too || is_only_reader(fuser, value, follower) ? "" : "an earlier node reads its result";
    };
    if (takes_follower(value.node()) && fuser.offer(value.node(), follower, objection)) return;
  }
}

void fuse_residual(Fuser& fuser, const Device& /*device*/) {
  for (const Node* norm : fuser.region().nodes()) {
    if (!norm->op.is<op::Norm>()) continue;
    const Value sum = norm->inputs[0];
    if (!is_elementwise(sum.node().op) || !fuser.lowering().is_needed(sum)) continue;
    fuser.offer(sum.node(), *norm, [&]() -> Objection {
      if (std::ranges::count(norm->inputs, sum) > 1) return "its result is also the scale or the bias";
      // The kernel runs where the root stands, which may be well after the Norm.
      const auto comes_first = [&](const Node* user) {
        return user != norm && user->position <= fuser.root().position;
      };
      return std::ranges::any_of(fuser.graph().users(sum), comes_first) ? "an earlier node reads its result" : "";
    });
  }
}

void fuse_appends(Fuser& fuser, const Device& /*device*/) {
  const Node& attention = fuser.root();
  if (!attention.op.is<op::Attention>()) return;
  std::vector<Value> buffers;
  for (const Value input : attention.inputs) {
    buffers.push_back((buffers.size() < 3 ? attention_heads(input) : strided(input)).buffer);
  }
  const auto needs_no_step = [&](const Node& user) {
    return is_view(user.op) && std::ranges::count(buffers, user.output()) == 0;
  };
  const auto offer = [&](Value buffer, bool is_private) {
    fuser.offer(buffer.node(), attention, [&]() -> Objection {
      if (is_private && fuser.lowering().is_needed(buffer)) return "another node reads its result";
      return is_first_read_by_root(fuser, buffer, needs_no_step) ? "" : "an earlier node reads its result";
    });
  };
  for (const Value buffer : buffers) {
    if (buffer.as<op::Append>() && !fuser.region().contains(buffer.node())) offer(buffer, false);
  }
  const Value queries = buffers[0];
  if (!fuser.region().members().empty() && is_elementwise(queries.node().op) && queries.rank() > 0)
    offer(queries, true);
}

}  // namespace kiln::cuda
