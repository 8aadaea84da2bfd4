// Runs a graph without rounding, and finds the largest magnitude of each float tensor that it stores.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "precision/precision.hpp"

namespace kiln {

/// By `source_name`. Infinities and NaN are left out.
using Peaks = std::map<std::string, double>;

class PeakMeter {
 public:
  /// Looks into Ifs, and into the first iterations of Loops. It runs no custom op, and so nothing that follows one.
  PeakMeter(const Graph& graph, Evaluator evaluator, const PrecisionHost& host);

  /// Raises each of `peaks` to what this feed gives.
  void measure(const Feed& feed, Peaks& peaks) const;

 private:
  std::vector<std::string> names_;
  Runner run_;
};

}  // namespace kiln
