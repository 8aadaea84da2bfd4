// Makes INT8 layers from ranges.
#pragma once

#include <map>
#include <unordered_map>

#include "precision/int8_plan.hpp"
#include "precision/integer_ops.hpp"
#include "precision/statistics.hpp"

namespace kiln {

/// What is known of a tensor. The channels' entries are empty without data.
struct TensorRange {
  Interval range;
  std::vector<Interval> channels = {};
  std::vector<double> means = {};
};
using TensorRanges = std::unordered_map<Value, TensorRange>;

struct QuantizerOptions {
  /// How much of the spread between an input's channels moves into the weights: from 0, none, to 1. A depthwise
  /// convolution takes all of it at no cost.
  double equalization = 0;
  /// Adds to the bias what rounding the weights takes from the mean result.
  bool bias_correction = false;
};

class Quantizer {
 public:
  Quantizer(const Graph& graph, Evaluator evaluator) : graph_(graph), evaluator_(evaluator) {}

  Graph run(const Int8Plan& plan, const TensorRanges& ranges, const QuantizerOptions& options);

  /// Constants with recipes, so that a refit quantises new weights alike.
  struct Weights {
    op::Constant values, scales;
    std::optional<op::Constant> mean_error;
  };
  /// The weights of `layer` for an input whose channels are divided by `factors`, which may be empty.
  const Weights& weights(const Node& layer, const std::vector<double>& factors, const std::vector<double>& means);

 private:
  const Graph& graph_;
  Evaluator evaluator_;
  /// A search builds many graphs from the same few sets of weights.
  std::map<std::pair<std::size_t, std::vector<double>>, Weights> weights_;
};

}  // namespace kiln
