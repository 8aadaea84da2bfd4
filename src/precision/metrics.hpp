// How far a graph's outputs are from those in FP32.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// The outputs of each of several runs.
using RunResults = std::vector<std::vector<Tensor>>;

class ErrorMeter {
 public:
  /// Refuses an unknown metric, and a tolerance for an output that `model` lacks.
  ErrorMeter(const Graph& model, const Config& config);

  /// One error for each output, by the configured metric.
  std::vector<double> errors(const RunResults& expected, const RunResults& actual) const;
  /// The largest relative L2 error of any output, which ranks choices more finely than any other metric.
  double worst_l2(const RunResults& expected, const RunResults& actual) const;
  bool tolerates(const std::vector<double>& errors) const;
  /// "'logits' 0.031 (tolerance 0.02)"
  std::string describe(const std::vector<double>& errors) const;

 private:
  struct Output {
    std::string name;
    double tolerance;
    /// The parts that a final Concat joins are judged apart: boxes would hide the error of scores.
    int axis = 0;
    Ints part_ends = {};
  };
  double l2(std::size_t output, const RunResults& expected, const RunResults& actual) const;

  std::vector<Output> outputs_;
  std::string metric_;
  MetricFunction function_;
};

}  // namespace kiln
