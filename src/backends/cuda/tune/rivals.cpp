#include "backends/cuda/tune/rivals.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cuda/jit/compiler.hpp"
#include "backends/cuda/tune/tunable.hpp"
#include "support/format.hpp"

namespace kiln::cuda {
namespace {

/// By optimization level: a route is timed if its estimate is less than this many times the lowest.
constexpr double kWorthTiming[] = {1, 1.05, 1.15, 1.3, 4, HUGE_VAL};

/// The same for regions that are alike at these shapes, and in every process.
std::string region_key(const Region& region, const std::vector<std::string>& routes, const Bindings& symbols) {
  std::string text = join(routes);
  for (const Node* node : region.nodes()) {
    text += to_string(node->op);
    for (const Value input : node->inputs)
      text += format(" {}{}", to_string(input.dtype()), to_string(evaluate(input.shape(), symbols)));
  }
  return hash_text(text);
}

std::int64_t result_size(const Node& root, const Bindings& symbols) {
  return product(root.output().shape()).evaluate(symbols);
}

std::vector<std::size_t> entrants(const std::string& key, const std::vector<Route>& routes, const Bindings& symbols,
                                  const ChoiceCache& cache) {
  const auto known = std::ranges::find(routes, cache.find(key).value_or(""), &Route::name);
  if (known != routes.end()) return {static_cast<std::size_t>(known - routes.begin())};
  std::vector<double> estimates;
  for (const Route& route : routes) estimates.push_back(route.estimate(symbols));
  std::vector<std::size_t> order(routes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t route) { return estimates[route]; });
  while (order.size() > 1 && estimates[order.back()] >= estimates[order[0]] * kWorthTiming[cache.level()]) {
    order.pop_back();
  }
  return order;
}

}  // namespace

bool Rivalry::takes(std::size_t route, const Bindings& symbols) const {
  const auto distance = [size = result_size(*root, symbols)](const Heat& heat) {
    return std::abs(std::log(static_cast<double>(size + 1) / static_cast<double>(heat.size + 1)));
  };
  return std::ranges::count(std::ranges::min_element(heats, {}, distance)->routes, route) > 0;
}

bool Rivalry::ever_takes(std::size_t route) const {
  return std::ranges::any_of(heats, [&](const Heat& heat) { return std::ranges::count(heat.routes, route) > 0; });
}

std::vector<Step> lower_rivals(const RegionJob& job, const std::vector<Route>& routes, const ChoiceCache& cache) {
  const auto rivalry = std::make_shared<Rivalry>(Rivalry{&job.region.root()});
  for (const Route& route : routes) rivalry->names.push_back(route.name);
  for (std::size_t shape = 0; shape < job.lowering.shapes.size(); ++shape) {
    const Bindings& symbols = job.lowering.shapes[shape];
    Heat heat{region_key(job.region, rivalry->names, symbols), shape, result_size(*rivalry->root, symbols)};
    if (std::ranges::count(rivalry->heats, heat.size, &Heat::size) > 0) continue;
    heat.routes = entrants(heat.key, routes, symbols, cache);
    if (heat.size == 0) heat.routes.resize(1);
    if (heat.routes.size() == 1) cache.keep(heat.key, routes[heat.routes[0]].name, false);
    rivalry->heats.push_back(std::move(heat));
  }
  std::vector<Step> steps;
  for (std::size_t route = 0; route < routes.size(); ++route) {
    if (!rivalry->ever_takes(route)) continue;
    const auto is_sure = [&](const Heat& heat) { return heat.routes == std::vector{route}; };
    for (Step& step : routes[route].lower()) {
      auto& kernel = dynamic_cast<TunableKernel&>(*steps.emplace_back(std::move(step)).kernel);
      if (!std::ranges::all_of(rivalry->heats, is_sure)) kernel.rivalry = rivalry;
      kernel.route = route;
    }
  }
  return steps;
}

}  // namespace kiln::cuda
