#include "backends/cuda/tune/heats.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln::cuda {

OpenHeats::OpenHeats(std::span<Step* const> steps, std::size_t shape) {
  for (Step* step : steps) {
    const auto* kernel = dynamic_cast<const TunableKernel*>(step->kernel.get());
    if (!kernel || !kernel->rivalry) continue;
    const auto heat = std::ranges::find(kernel->rivalry->heats, shape, &Heat::shape);
    if (heat == kernel->rivalry->heats.end() || heat->routes.size() < 2) continue;
    const auto route = std::ranges::find(heat->routes, kernel->route);
    if (route == heat->routes.end()) continue;
    // The steps of one rivalry stand together.
    if (entries_.empty() || entries_.back().heat != &*heat) {
      entries_.push_back({kernel->rivalry.get(), &*heat, std::vector<std::vector<Step*>>(heat->routes.size())});
    }
    entries_.back().steps[route - heat->routes.begin()].push_back(step);
  }
}

std::size_t OpenHeats::turns() const {
  std::size_t most = 1;
  for (const Entry& entry : entries_) most = std::max(most, entry.steps.size());
  return most;
}

std::vector<const Step*> OpenHeats::give_turn(std::size_t turn, Race& race) const {
  std::vector<const Step*> resting;
  for (const Entry& entry : entries_) {
    for (std::size_t i = 0; i < entry.steps.size(); ++i) {
      const bool rests = i != turn % entry.steps.size();
      for (const Step* step : entry.steps[i]) race.rest(*step, rests);
      if (rests) resting.insert(resting.end(), entry.steps[i].begin(), entry.steps[i].end());
    }
  }
  return resting;
}

void OpenHeats::decide(Race* race, const ChoiceCache& cache, const Reporter& reporter) {
  constexpr int kRounds = 15;
  if (race) give_turn(0, *race);
  for (const auto& [rivalry, heat, steps] : entries_) {
    std::vector<std::string> names;
    for (const std::size_t route : heat->routes) names.push_back(rivalry->names[route]);
    // A region like this one may have just been raced.
    std::size_t winner = std::ranges::find(names, cache.find(heat->key).value_or("")) - names.begin();
    if (winner == names.size() && race) {
      const std::vector<double> times = race->time_routes(steps, kRounds);
      winner = std::ranges::min_element(times) - times.begin();
      std::string line = format("{}, us among its neighbours by route:", rivalry->root->describe());
      for (std::size_t i = 0; i < times.size(); ++i) line += format(" {} {:.2f}", names[i], times[i]);
      reporter.debug(line);
    }
    winner %= names.size();
    for (std::size_t i = 0; race && i < steps.size(); ++i) {
      for (const Step* step : steps[i]) race->rest(*step, i != winner);
    }
    heat->routes = {heat->routes[winner]};
    cache.keep(heat->key, names[winner], race != nullptr);
  }
  entries_.clear();
}

}  // namespace kiln::cuda
