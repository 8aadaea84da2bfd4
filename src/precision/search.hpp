// Chooses among precisions by building them and measuring their error.
#pragma once

#include <functional>
#include <set>

#include "precision/calibration.hpp"
#include "precision/narrowing.hpp"
#include "precision/weight_packer.hpp"

namespace kiln {

class PrecisionSearch {
 public:
  explicit PrecisionSearch(Calibration& calibration);
  DecidedGraph run();
  const std::string& method() const { return best_.method; }

 private:
  struct Choice {
    std::string method;
    QuantizerOptions options;
    std::vector<const Node*> quantized_layers;
    KeptWide kept;
    WiderWeights wider_weights = {};
  };
  /// Layers that may be narrow or wide. `with_wide` builds the graph in which the flagged ones are wide.
  struct Layers {
    std::vector<std::string> names;
    std::string narrow, wide;
    std::function<Choice(const std::vector<bool>& wide)> with_wide;
    /// Whether each one's effect is measured with the other floats narrow.
    bool narrow_floats = false;
  };

  QuantizationPlan plan(const Choice& choice);
  Graph build(const Choice& choice, bool narrow, const PassContext& context);
  RunResults results(Graph graph, const std::vector<Feed>& feeds) const;
  /// On data that calibration saw, or on the first `count` feeds of it.
  double seen_error(const Choice& choice, bool narrow, std::size_t count);
  bool meets_limits(const Choice& choice);

  void compute_expected_results();
  void keep_beyond_half_range_wide();
  void drop_layers_without_range();
  void warn_of_wide_layers() const;
  void choose_method();
  /// Widens layers until the error is within the tolerance, or else the usual limit, and notes it in the report.
  void meet_limits();
  void widen_layers();
  /// Makes the fewest layers wide that meet the limits. Returns false, with all of them wide, if none do.
  bool widen_fewest(const Layers& layers);
  Layers quantized_layers();
  Layers half_layers();
  /// Those with weights of `bits` bits, which widen from 4 to 8, and from 8 to floats.
  Layers packed_layers(int bits);

  Calibration& known_;
  const Config& config_;
  const Reporter& reporter_;
  Quantizer quantizer_;
  WeightPacker packer_;
  std::map<std::string, TensorRanges> ranges_;
  std::vector<Feed> seen_, judged_, calibrated_;
  RunResults seen_expected_, judged_expected_;
  RunResults pooled_expected_;  ///< Of `judged_` and then `calibrated_`.
  Choice best_;
  PrecisionReport report_;
};

}  // namespace kiln
