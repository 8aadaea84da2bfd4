#pragma once

#include <span>
#include <string>

#include "backends/cuda/tune/test_data.hpp"
#include "backends/cuda/tune/tunable.hpp"

namespace kiln::cuda {

/// Runs variants on test data, and compares a few hundred elements of each output, borders included, with the Oracle's.
/// Given several variants, it also compares their whole outputs with each other.
class Verifier {
 public:
  Verifier(StreamQueue& queue, const Config& config) : memory_(queue), config_(config) {}

  /// What is wrong with each of `choices` that is wrong. `baseline` stands in where the Oracle has no answer.
  std::vector<std::string> faults(const TunableKernel& kernel, std::span<const Choice> choices, const Choice& baseline,
                                  const Bindings& symbols);

 private:
  RandomMemory memory_;
  const Config& config_;
};

}  // namespace kiln::cuda
