// Makes INT8 or FP8 layers from ranges.
#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "precision/encodings.hpp"

namespace kiln {

struct QuantizerOptions {
  /// Moves part of the spread between an input's channels into the weights, where that promises less error.
  Equalization equalization = Equalization::kNone;
  /// Adds to the bias what rounding the weights takes from the mean result.
  bool bias_correction = false;
};

class Quantizer {
 public:
  Quantizer(const Graph& graph, Evaluator evaluator, DType weight_type)
      : graph_(graph), evaluator_(evaluator), weight_type_(weight_type) {}

  Graph run(const QuantizationPlan& plan, const TensorRanges& ranges, const QuantizerOptions& options);

  /// Constants with recipes, so that a refit quantises new weights alike.
  struct Weights {
    op::Constant values, scales;
    std::optional<op::Constant> mean_error;
  };
  /// The weights of `layer` for an input whose channels are divided by `factors`, which may be empty.
  const Weights& weights(const Node& layer, const std::vector<double>& factors,
                         const std::vector<ChannelStatistics>& channels);
  /// The constant operand of a MatMul that is no weighted layer: its left one, or a batch of matrices. There is a scale
  /// for each row or column of the result, in a shape that broadcasts over it.
  const Weights& matrices(const Node& product);
  /// The group's equalising factors, which do not depend on how `ranges` clips.
  const std::vector<double>& factors(const TensorGroup& group, const TensorRanges& ranges, Equalization mode);
  /// Call when the statistics have changed.
  void forget();

 private:
  const Graph& graph_;
  Evaluator evaluator_;
  DType weight_type_;
  /// A search builds many graphs from the same few sets of weights.
  std::map<std::pair<std::size_t, std::vector<double>>, Weights> weights_;
  std::map<std::vector<std::size_t>, std::vector<double>> factors_;
};

}  // namespace kiln
