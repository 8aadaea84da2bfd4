#pragma once

#include <map>
#include <span>
#include <string>

#include "backends/cuda/driver/queue.hpp"
#include "backends/cuda/tune/tunable.hpp"

namespace kiln::cuda {

/// Runs variants on random inputs of its own, and compares a few hundred elements, borders included, with the host's.
class Verifier {
 public:
  explicit Verifier(StreamQueue& queue) : queue_(queue) {}

  /// What is wrong with each of `choices` that is wrong. `baseline` stands in for a kernel with no host form.
  std::vector<std::string> faults(const TunableKernel& kernel, std::span<const TunableKernel::Choice> choices,
                                  const TunableKernel::Choice& baseline, Arguments arguments, const Bindings& symbols);

 private:
  /// Device memory that repeats a short run of elements.
  struct Pattern {
    Tensor period;
    std::vector<double> values;
    Resource memory;
    std::size_t bytes = 0;
  };

  std::byte* random_elements(DType dtype, std::size_t bytes);
  void fill(std::byte* memory, std::size_t bytes, const Tensor& period);

  StreamQueue& queue_;
  std::map<DType, Pattern> patterns_;
};

}  // namespace kiln::cuda
