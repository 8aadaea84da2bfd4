#include "readers/tensorflow/assertions.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <set>

#include "ir/requirement.hpp"
#include "readers/formulas.hpp"

namespace kiln::tensorflow {
namespace {

struct Assertion {
  Value holds;
  std::string reason;
};

/// TensorFlow 2 wraps an Assert in an If on the same condition, so that its message is made only when it fails.
bool guards_assertion(const GraphDef& library, FlatGraph& graph, const FlatNode& node) {
  if (node.op != "If" || node.merges) return false;
  const Body& failing = library.function(node.def->function("else_branch"));
  if (failing.arguments.size() + 1 != node.inputs.size()) return false;
  return std::ranges::any_of(failing.nodes, [&](const NodeDef& inner) {
    if (inner.op != "Assert" || inner.inputs.empty()) return false;
    const auto argument = std::ranges::find(failing.arguments, inner.inputs[0]);
    if (argument == failing.arguments.end()) return false;
    const Edge given = node.inputs[1 + (argument - failing.arguments.begin())];
    return graph.source(given, true) == graph.source(node.inputs[0], true);
  });
}

bool calls_assertion(const GraphDef& library, const NodeDef& node, std::set<const Body*>& seen, int depth = 0) {
  if (depth > kMaxCallDepth) return false;
  return std::ranges::any_of(std::array{"f", "cond", "body", "then_branch", "else_branch"}, [&](const char* attribute) {
    const auto callee = library.functions.find(node.function(attribute));
    if (callee == library.functions.end() || !seen.insert(&callee->second).second) return false;
    return std::ranges::any_of(callee->second.nodes, [&](const NodeDef& inner) {
      return is_assertion(inner.op) || calls_assertion(library, inner, seen, depth + 1);
    });
  });
}

Assertion build_assertion(Converter& converter, Builder& b, const FlatNode& node) {
  if (node.is_conditional) refuse("it lies in a branch of a TensorFlow 1 conditional");
  if (node.inputs.empty()) refuse("it has no input");
  const Value x = converter.value(node.inputs[0]);
  b.set_sources({{node.name, std::string(node.op)}});
  const bool checks_numbers = node.op == "CheckNumerics";
  const Value holds = all_true(b, checks_numbers ? is_finite(b, x) : cast(b, x, DType::kBool));
  if (!checks_numbers) return {holds, format("the model's assertion '{}' fails", node.name)};
  return {holds, format("the model's check '{}' found a NaN or an infinity: {}", node.name, node.def->text("message"))};
}

/// Hands `keep` each assertion among `nodes`.
void visit_assertions(Converter& converter, Builder& b, const std::vector<int>& nodes,
                      const std::function<void(const Assertion&)>& keep) {
  const GraphDef& library = converter.model().graph();
  for (const int id : nodes) {
    const FlatNode& node = converter.graph().node(id);
    const bool is_skipped_call = (node.op == "If" || node.op == "While") && !converter.is_built(id);
    try {
      if (is_assertion(node.op) || guards_assertion(library, converter.graph(), node)) {
        keep(build_assertion(converter, b, node));
      } else if (std::set<const Body*> seen; is_skipped_call && calls_assertion(library, *node.def, seen)) {
        refuse("it is a branch or a loop that no output depends on");
      }
    } catch (const ValueError& error) {
      converter.model().leave_out_assertion(node.name, error.what());
    }
  }
}

}  // namespace

Value after_assertions(Converter& converter, Builder& b, const std::vector<int>& nodes, Value output) {
  std::vector<Assertion> assertions;
  visit_assertions(converter, b, nodes, [&](const Assertion& each) { assertions.push_back(each); });
  b.set_sources({});
  // Each check on data guards the condition of the next, so that the output is copied only once.
  std::optional<Assertion> pending;
  for (Assertion& each : assertions) {
    if (b.known_dims(cast(b, each.holds, DType::kInt64))) {
      b.require(each.holds, printable(each.reason));
      continue;
    }
    if (pending) each.holds = required(b, each.holds, pending->holds, pending->reason);
    pending = each;
  }
  return pending ? required(b, output, pending->holds, pending->reason) : output;
}

void require_assertions(Converter& converter, Builder& b, const std::vector<int>& nodes) {
  visit_assertions(converter, b, nodes, [&](const Assertion& each) { b.require(each.holds, printable(each.reason)); });
}

}  // namespace kiln::tensorflow
