#include "ir/requirement.hpp"

#include <algorithm>

#include "ir/compose.hpp"

namespace kiln {
namespace {

/// The op of the Gather's source node, whose name is the reason. Engine files hold it.
constexpr std::string_view kRequirementOp = "Require";

}  // namespace

Value required(Builder& b, Value x, Value holds, const std::string& reason) {
  const Value index = cast(b, unary(b, UnaryFn::kNot, reshape(b, holds, {})), DType::kInt64),
              only_row = unsqueeze(b, x, {0});
  const std::vector<SourceNode> sources = b.sources();
  b.set_sources({{reason, std::string(kRequirementOp)}});
  const Value checked = gather(b, only_row, index, 0);
  b.set_sources(sources);
  return checked;
}

const std::string* requirement_of(const Node& node) {
  const auto source = std::ranges::find(node.sources, kRequirementOp, &SourceNode::op);
  return node.op.is<op::Gather>() && source != node.sources.end() ? &source->name : nullptr;
}

}  // namespace kiln
