// The runs on which `kiln check` compares an engine with what is expected of it.
#pragma once

#include <string>
#include <vector>

#include "cli/feeds.hpp"

namespace kiln::cli {

/// Inputs, and the model's answer to each.
struct Trials {
  std::vector<Feeds> feeds;
  std::vector<Outputs> expected;
};

/// The given inputs; or made-up ones that read the rows of every table, and of other magnitudes if the first show
/// nothing.
Trials run_baseline(const Engine& baseline, const Engine& engine, const FeedMaker& maker);

/// Why the expected values of an output cannot tell one model from another; empty if they can.
std::string why_vacuous(const Trials& trials, const TensorSpec& output, bool is_made_up);

}  // namespace kiln::cli
