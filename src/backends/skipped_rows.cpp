#include "backends/skipped_rows.hpp"

#include <algorithm>

namespace kiln {

std::optional<Dim> skipped_rows_of(const Graph& graph) {
  for (const Node* node : graph.nodes()) {
    const auto* read = node->op.as<op::ReadDims>();
    if (read != nullptr && read->counts_skipped_rows) return read->symbols.at(0);
  }
  return std::nullopt;
}

bool depends_on_symbol(const Shape& shape, const Dim& symbol) {
  return std::ranges::any_of(shape, [&](const Dim& size) { return std::ranges::count(size.symbols(), symbol) > 0; });
}

std::optional<Dim> items_per_token(const Dim& items, const Shape& result, const std::optional<Dim>& skipped) {
  const auto tokens = std::ranges::find_if(result, [](const Dim& size) { return size != 1; });
  if (!skipped || tokens == result.end() || !depends_on_symbol({*tokens}, *skipped)) return std::nullopt;
  if (depends_on_symbol({tokens + 1, result.end()}, *skipped)) return std::nullopt;
  return exact_div(items, *tokens);
}

}  // namespace kiln
