#include "readers/tensorflow/assertions.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <unordered_set>

#include "ir/requirement.hpp"
#include "ir/size_arithmetic.hpp"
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

/// Whether a run computes `value` from floats, which an engine may round or skip.
bool depends_on_floats(Value value) {
  std::unordered_set<Value> seen = {value};
  for (std::vector pending = {value}; !pending.empty();) {
    const Value next = pending.back();
    pending.pop_back();
    if (is_float(next.dtype()) && !next.constant()) return true;
    std::ranges::copy_if(next.node().inputs, std::back_inserter(pending),
                         [&](Value operand) { return seen.insert(operand).second; });
  }
  return false;
}

bool rounds_floats(const Config& config) {
  return config.precision.value_or(Precision::kFp32) != Precision::kFp32 || !config.layer_precisions.empty() ||
         !config.weight_precision.empty();
}

Assertion build_assertion(Converter& converter, Builder& b, const FlatNode& node) {
  if (node.is_conditional) refuse("it lies in a branch between Switch and Merge nodes");
  if (node.inputs.empty()) refuse("it has no input");
  const Value x = with_context([] { return "its condition needs what the engine does not compute"; },
                               [&] { return converter.value(node.inputs[0]); });
  b.set_sources({{node.name, std::string(node.op)}});
  const bool checks_numbers = node.op == "CheckNumerics";
  const Value holds = all_true(b, checks_numbers ? is_finite(b, x) : cast(b, x, DType::kBool));
  const Config& config = converter.model().context().config;
  if (!config.padding_mask.empty() && depends_on_floats(holds)) refuse("it might read padding, which is skipped");
  if (checks_numbers) {
    return {holds,
            format("the model's check '{}' found a NaN or an infinity: {}", node.name, node.def->text("message"))};
  }
  if (rounds_floats(config) && depends_on_floats(holds)) refuse("rounding to a lower precision might break it");
  return {holds, format("the model's assertion '{}' fails", node.name)};
}

std::vector<Assertion> build_assertions(Converter& converter, Builder& b, const std::vector<int>& nodes) {
  const GraphDef& library = converter.model().graph();
  std::vector<Assertion> assertions;
  for (const int id : nodes) {
    const FlatNode& node = converter.graph().node(id);
    const bool is_skipped_call = (node.op == "If" || node.op == "While") && !converter.is_built(id);
    try {
      if (is_assertion(node.op) || guards_assertion(library, converter.graph(), node)) {
        assertions.push_back(build_assertion(converter, b, node));
      } else if (std::set<const Body*> seen; is_skipped_call && calls_assertion(library, *node.def, seen)) {
        refuse("it is a branch or a loop that no output depends on");
      }
    } catch (const ValueError& error) {
      converter.model().leave_out_assertion(node.name, error.what());
    }
  }
  return assertions;
}

}  // namespace

Value after_assertions(Converter& converter, Builder& b, const std::vector<int>& nodes, Value result) {
  std::vector<Assertion> assertions = build_assertions(converter, b, nodes);
  b.set_sources({});
  // Each check on data guards the condition of the next, so that the result is copied only once.
  std::optional<Assertion> pending;
  for (Assertion& each : assertions) {
    // One that is false whatever the sizes may lie in a branch that no run takes, so it must not fail the build.
    if (const auto truth = tracked_elements(each.holds); truth && truth->front() != 0) {
      b.require(truth->front(), Relation::kEqual, 1, printable(each.reason));
      continue;
    }
    if (pending) each.holds = required(b, each.holds, pending->holds, pending->reason);
    pending = each;
  }
  return pending ? required(b, result, pending->holds, pending->reason) : result;
}

}  // namespace kiln::tensorflow
