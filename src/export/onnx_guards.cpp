// ONNX has no assertion, so a broken condition becomes an index out of range, in a node that is named after it.
#include <set>

#include "export/onnx_writer.hpp"
#include "support/format.hpp"

namespace kiln::onnx {
namespace {

class Assertions {
 public:
  explicit Assertions(GraphText& text) : text_(text) {}

  void require(const std::string& a, Relation relation, const std::string& b, const std::string& reason) {
    text_.set_label("guard");
    std::string holds = text_.node(relation == Relation::kLessEqual ? "LessOrEqual" : "Equal", {a, b});
    if (relation == Relation::kEqualOrOne) holds = text_.node("Or", {holds, text_.node("Equal", {a, text_.list({1})})});
    const std::string index = text_.cast(text_.node("Not", {holds}), DType::kBool, DType::kInt64);
    text_.set_label(format("guard: {}", reason));
    const std::string checked = text_.node("Gather", {text_.list({0}), index});
    text_.set_label("guard");
    zero = zero.empty() ? checked : text_.node("Add", {zero, checked});
  }

  void require(const Guard& guard) {
    require(text_.sizes({guard.a}), guard.relation, text_.sizes({guard.b}), guard.reason);
  }

  /// The passes may have relied on a symbol's range.
  void require_range(const Dim& symbol, std::int64_t least_possible) {
    const std::string name = to_string(symbol);
    if (symbol.min() > least_possible) {
      require({Relation::kLessEqual, symbol.min(), symbol, format("{} must be at least {}", name, symbol.min())});
    }
    if (symbol.max() != Dim::kUnbounded) {
      require({Relation::kLessEqual, symbol, symbol.max(), format("{} must be at most {}", name, symbol.max())});
    }
  }

  std::string zero;

 private:
  GraphText& text_;
};

}  // namespace

std::string GraphWriter::write_guards(bool is_main) {
  Assertions assertions(text_);
  std::set<std::string_view> seen;
  for (const Port& port : std::span(graph_.inputs()).first(is_main ? graph_.inputs().size() : 0)) {
    for (std::int64_t axis = 0; axis < port.value.rank(); ++axis) {
      const Dim& symbol = port.value.dim(axis);
      if (symbol.is_constant()) continue;
      if (seen.insert(symbol.symbol_name()).second) {
        assertions.require_range(symbol, 0);
        continue;
      }
      const std::string size = text_.node("Shape", {names_.at(port.value)}, {{"start", axis}, {"end", axis + 1}});
      assertions.require(size, Relation::kEqual, text_.sizes({symbol}),
                         format("axis {} of '{}' must be {}", axis, port.name, to_string(symbol)));
    }
  }
  for (const Node* node : graph_.nodes()) {
    const auto* read = node->op.as<op::ReadDims>();
    for (const Dim& symbol : read ? read->symbols : Shape()) assertions.require_range(symbol, -Dim::kUnbounded);
  }
  for (const Guard& guard : graph_.guards()) assertions.require(guard);
  return assertions.zero;
}

}  // namespace kiln::onnx
