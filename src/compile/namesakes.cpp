#include "compile/namesakes.hpp"

#include <algorithm>
#include <set>
#include <vector>

#include "plan/symbols.hpp"

namespace kiln {
namespace {

/// Disjoint sets of symbols, each known by one member.
class SymbolGroups {
 public:
  std::string leader(std::string name) const {
    for (auto next = links_.find(name); next != links_.end(); next = links_.find(name)) name = next->second;
    return name;
  }
  void merge(const std::string& kept, const std::string& other) {
    if (leader(kept) != leader(other)) links_[leader(other)] = leader(kept);
  }

 private:
  std::map<std::string, std::string> links_;
};

void collect_equalities(const Graph& graph, std::vector<const Guard*>& guards) {
  for (const Guard& guard : graph.guards()) {
    if (guard.relation != Relation::kLessEqual) guards.push_back(&guard);
  }
  for (const Node* node : graph.nodes()) {
    for (const auto& subgraph : subgraphs_of(node->op)) collect_equalities(*subgraph, guards);
  }
}

/// The leaders of the groups whose size changes the gap between a guard's two sides. Many guards mention a size that
/// cancels out, as those of reshapes do.
std::set<std::string> deciding_groups(const Guard& guard, const SymbolGroups& groups) {
  constexpr std::int64_t kUsual = 64, kLarger = 4096;
  SymbolSet symbols;
  add_symbols(Shape{guard.a, guard.b}, symbols);
  std::map<std::string, std::vector<std::string_view>> members;
  Bindings usual_sizes;
  for (const auto& [name, symbol] : symbols) {
    members[groups.leader(name)].push_back(name);
    usual_sizes.set(name, kUsual);
  }
  const auto gap = [&](const std::vector<std::string_view>& enlarged) {
    Bindings sizes = usual_sizes;
    for (const std::string_view name : enlarged) sizes.set(name, kLarger);
    return (Dim(guard.a.evaluate(sizes)) - guard.b.evaluate(sizes)).value();
  };
  const std::int64_t usual = gap({});
  std::set<std::string> deciding;
  for (const auto& [leader, names] : members) {
    if (gap(names) != usual) deciding.insert(leader);
  }
  return deciding;
}

}  // namespace

std::map<std::string, std::string> tie_namesakes(const Graph& graph, const Namesakes& split) {
  const std::map<std::string, std::string> names(split.begin(), split.end());
  const auto model_name = [&](const std::string& name) { return names.contains(name) ? names.at(name) : name; };
  std::vector<const Guard*> guards;
  collect_equalities(graph, guards);

  // First those that one guard compares, such as two batch sizes, which then no longer disturb the other guards.
  SymbolGroups tied;
  for (const Guard* guard : guards) {
    std::map<std::string, std::string> firsts;
    for (const std::string& name : deciding_groups(*guard, tied)) {
      tied.merge(firsts.emplace(model_name(name), name).first->second, name);
    }
  }
  // Then those that meet through a third size, as each layer's past does through the mask.
  SymbolGroups linked = tied;
  const auto is_tied = [&](const auto& pair) { return tied.leader(pair.first) == tied.leader(pair.second); };
  if (std::ranges::all_of(split, is_tied)) guards.clear();
  for (const Guard* guard : guards) {
    const std::set<std::string> deciding = deciding_groups(*guard, tied);
    for (const std::string& name : deciding) linked.merge(*deciding.begin(), name);
  }

  std::map<std::pair<std::string, std::string>, std::string> firsts;
  std::map<std::string, std::string> symbols;
  for (const auto& [own, name] : split) {
    firsts.emplace(std::pair(name, linked.leader(name)), name);
    symbols[own] = firsts.emplace(std::pair(name, linked.leader(own)), own).first->second;
  }
  return symbols;
}

}  // namespace kiln
