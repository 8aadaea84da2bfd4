// The setting `weight_precision`.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "kiln/config.hpp"
#include "passes/passes.hpp"

namespace kiln {

/// By layer name, more bits than the setting asks for; 0 leaves the weights floats.
using WiderWeights = std::map<std::string, int>;

/// 4 or 8; 0 without the setting.
int weight_bits(const Config& config);

/// Packs the weights of matrix products and embedding tables. It remembers them, since a search builds many graphs.
class WeightPacker {
 public:
  WeightPacker(const Config& config, Evaluator evaluator) : config_(config), evaluator_(evaluator) {}

  /// One name for each matrix that `run` would pack: that of the first layer to read it.
  std::vector<std::string> layers(const Graph& graph) const;
  void warn_if_idle(const Graph& graph, const Reporter& reporter) const;
  Graph run(const Graph& graph, const Reporter& reporter, const WiderWeights& wider = {});

 private:
  struct Packed {
    Tensor source;  ///< Keeps its address taken.
    std::vector<Op> constants;
  };

  Value packed(Builder& b, Value weights, bool transposed, int bits);

  const Config& config_;
  Evaluator evaluator_;
  std::map<std::tuple<const void*, Ints, bool, int>, Packed> known_;
};

}  // namespace kiln
