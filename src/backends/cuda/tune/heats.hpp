#pragma once

#include <span>
#include <vector>

#include "backends/cuda/tune/race.hpp"
#include "backends/cuda/tune/rivals.hpp"

namespace kiln::cuda {

/// The races between routes that are still open at one of the profile's shapes.
class OpenHeats {
 public:
  OpenHeats(std::span<Step* const> steps, std::size_t shape);

  bool empty() const { return entries_.empty(); }
  /// How many turns it takes for every route to have had one.
  std::size_t turns() const;
  /// Lets one route of each heat run in the race's network, and returns the steps that rest.
  std::vector<const Step*> give_turn(std::size_t turn, Race& race) const;
  /// Leaves the fastest route of each, or without a race the likeliest.
  void decide(Race* race, const ChoiceCache& cache, const Reporter& reporter);

 private:
  struct Entry {
    const Rivalry* rivalry;
    Heat* heat;
    std::vector<std::vector<Step*>> steps;  ///< Of each of the heat's routes.
  };

  std::vector<Entry> entries_;
};

}  // namespace kiln::cuda
