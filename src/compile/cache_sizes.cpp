#include "compile/cache_sizes.hpp"

#include <algorithm>

#include "plan/symbols.hpp"

namespace kiln {
namespace {

/// The symbols on the caches' axes, the batch aside.
SymbolSet cache_symbols(const Graph& graph) {
  SymbolSet symbols;
  for (const Port& port : graph.inputs()) {
    if (port.name.starts_with("past_key_values.") && port.value.rank() > 1) {
      add_symbols(std::span(port.value.shape()).subspan(1), symbols);
    }
  }
  return symbols;
}

bool share_a_guard(const Graph& graph, const std::string& first, const std::string& second) {
  const auto compares_them = [&](const Guard& guard) {
    SymbolSet symbols;
    add_symbols(Shape{guard.a, guard.b}, symbols);
    return symbols.contains(first) && symbols.contains(second);
  };
  const auto has_one_inside = [&](const Node* node) {
    return std::ranges::any_of(subgraphs_of(node->op),
                               [&](const auto& inner) { return share_a_guard(*inner, first, second); });
  };
  return std::ranges::any_of(graph.guards(), compares_them) || std::ranges::any_of(graph.nodes(), has_one_inside);
}

}  // namespace

void tie_cache_sizes(const Graph& graph, const Namesakes& split, std::map<std::string, std::string>& ties) {
  const SymbolSet caches = cache_symbols(graph);
  if (caches.empty()) return;
  for (const auto& [own, name] : split) {
    if (ties.at(own) != own) continue;
    const bool is_batch = own.ends_with(".dim0");
    if (!is_batch && !(caches.contains(own) && caches.contains(name) && share_a_guard(graph, own, name))) continue;
    for (auto& [axis, symbol] : ties) {
      if (symbol == own) symbol = name;
    }
  }
}

Config with_fixed_cache_sizes(const Graph& graph, const std::map<std::string, std::string>& ties, Config config) {
  const SymbolSet caches = cache_symbols(graph);
  for (const Guard& guard : graph.guards()) {
    if (guard.relation != Relation::kEqual || !guard.b.is_constant()) continue;
    const std::string name(guard.a.symbol_name());
    const std::int64_t size = guard.b.value();
    if (!caches.contains(name)) continue;
    config.dims.try_emplace(ties.contains(name) ? ties.at(name) : name, DimRange{size, size, size});
  }
  return config;
}

}  // namespace kiln
