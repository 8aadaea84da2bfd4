// How far a graph's outputs are from those in FP32, and how far they may be.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.hpp"
#include "kiln/config.hpp"

namespace kiln {

/// The outputs of each of several runs.
using RunResults = std::vector<std::vector<Tensor>>;

/// Whether an output has elements, but none that an error can be measured on.
bool is_never_finite(std::size_t output, const RunResults& expected);

/// The relative L2 error that rounding may cost a whole network, by the narrowest type in `config` and in `graph`.
double usual_error(const Graph& graph, const Config& config);

class ErrorMeter {
 public:
  /// An output with no `tolerance` has the limit `usual_error`. Refuses an unknown metric, and a tolerance for an
  /// output that `model` lacks.
  ErrorMeter(const Graph& model, const Config& config);

  /// One error for each output, by the configured metric.
  std::vector<double> errors(const RunResults& expected, const RunResults& actual) const;
  /// The largest relative L2 error of any output, which ranks choices more finely than any other metric.
  double worst_l2(const RunResults& expected, const RunResults& actual) const;

  /// Whether every output is within its limit. Under a `tolerance`, the margin for fresh data counts too.
  bool tolerates(const RunResults& expected, const RunResults& actual) const;
  /// "'logits' 0.031 (tolerance 0.02)"
  std::string describe(const RunResults& expected, const RunResults& actual) const;
  /// Refuses a `tolerance` that so few samples could not show to hold, even with no error in any of them.
  void require_enough_samples(std::int64_t held_out, const RunResults& all) const;

 private:
  struct Output {
    std::string name;
    double limit;
    bool has_tolerance = false;
    bool has_rows = false;  ///< Its first axis is the batch.
    bool holds_ids = false;
    bool is_selected = false;
    /// The parts that a final Concat joins are judged apart: boxes would hide the error of scores.
    int axis = 0;
    Ints part_ends = {};
  };
  /// An error on the samples, and what it is unlikely to exceed on fresh ones.
  struct Estimate {
    double error = 0, bound = 0;
  };

  Estimate l2(std::size_t output, const RunResults& expected, const RunResults& actual) const;
  Estimate by_metric(std::size_t output, const RunResults& expected, const RunResults& actual) const;
  /// What the output's limit applies to.
  Estimate limited(std::size_t output, const RunResults& expected, const RunResults& actual) const;

  std::vector<Output> outputs_;
  std::string metric_;
  MetricFunction function_;
};

}  // namespace kiln
