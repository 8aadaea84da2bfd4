// Several ways to compute one region, such as fused and as its parts, which the tuner races.
//
// Until a race is run, the plan holds the steps of every route that might win. A build then plans again, and lowers
// only the winners. Where different routes win at different shapes, they take turns.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backends/cuda/tune/choice_cache.hpp"

namespace kiln::cuda {

struct Route {
  std::string name;
  /// A guess at its time, in any unit that its rivals share.
  std::function<double(const Bindings&)> estimate;
  /// Its steps write the same results as any rival's.
  std::function<std::vector<Step>()> lower;
};

/// The race at one of the profile's shapes.
struct Heat {
  std::string key;
  std::size_t shape = 0;
  std::int64_t size = 0;
  std::vector<std::size_t> routes;  ///< Those that may still win, the likeliest first.
};

struct Rivalry {
  const Node* root = nullptr;
  std::vector<std::string> names;  ///< Of the routes.
  std::vector<Heat> heats = {};

  /// By the heat whose result is nearest in size.
  bool takes(std::size_t route, const Bindings& symbols) const;
  bool ever_takes(std::size_t route) const;
};

/// The steps of the routes that have won or might, in the order of `routes`.
std::vector<Step> lower_rivals(const RegionJob& job, const std::vector<Route>& routes, const ChoiceCache& cache);

}  // namespace kiln::cuda
