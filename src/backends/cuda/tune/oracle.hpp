// What a step should compute: its own nodes, run by the reference back end on a few elements.
#pragma once

#include <optional>
#include <vector>

#include "backends/backend.hpp"
#include "backends/reference/excerpts.hpp"

namespace kiln::cuda {

class Oracle {
 public:
  static constexpr std::int64_t kLargestBudget = 8 << 20;

  /// `inputs` gives the step's inputs and the graph's constants.
  Oracle(const Step& step, reference::Excerpts::Source inputs, const Bindings& symbols, const Config& config);

  /// Elements of an output, by row-major index. Nothing if the data is invalid for an op, or if that would read more
  /// than `budget` elements.
  std::optional<std::vector<double>> expected(const Operand& output, const Ints& indices,
                                              std::int64_t budget = kLargestBudget) const {
    return evaluate(output, indices, budget, 0);
  }
  /// Whether two results of this type differ by no more than rounding, among elements of a `typical` magnitude.
  bool are_close(double got, double wanted, double typical, DType dtype) const;
  /// Whether rounding could lead to `got` all the same, as it can near a step, a pole or a tie.
  bool is_within_reach(double got, const Operand& output, std::int64_t index, double typical) const;

 private:
  /// Each odd `shake` moves every float by about one rounding, and the even one after it moves them the other way.
  std::optional<std::vector<double>> evaluate(const Operand& output, const Ints& indices, std::int64_t budget,
                                              int shake) const;

  reference::Excerpts::Source inputs_;
  const Bindings& symbols_;
  double limit_ = 0;  ///< Of the relative error, by the narrowest type that the step computes in.
};

}  // namespace kiln::cuda
