// How small an FP16 graph's inputs may get. Most graphs add a bias to a faint input, and rightly lose it. Those that
// scale with their input, or normalise it, give wrong answers instead.
#pragma once

#include <vector>

#include "ir/attributes.hpp"
#include "precision/precision.hpp"

namespace kiln {

/// The answers are wrong if these inputs, unless they are all zeros, have no element as large as `peak`.
struct FaintLimit {
  Ints inputs;
  double peak = 0;
  /// It holds for each sample, since the graph magnifies a faint one's error to the size of the others' answers.
  bool by_row = false;
  /// The same for each vector along the last axis of the one input, such as a token.
  bool by_vector = false;
  bool operator==(const FaintLimit&) const = default;
  KILN_ATTRIBUTES(inputs, peak, by_row, by_vector)
};

/// Whether `checked` catches every input that `needed` does.
bool covers(const std::vector<FaintLimit>& checked, const std::vector<FaintLimit>& needed);

/// The inputs and outputs of a graph that its caller gives and takes.
struct CallersPorts {
  Ints inputs, outputs;
  bool has_independent_rows = false;
};

/// Runs a graph whose precisions are decided on ever fainter inputs, with its roundings and without.
std::vector<FaintLimit> find_faint_limits(const Graph& graph, const CallersPorts& ports, const Config& config,
                                          Evaluator evaluator, const PrecisionHost& host);

}  // namespace kiln
