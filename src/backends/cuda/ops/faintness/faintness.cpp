#include "backends/cuda/ops/faintness/faintness.hpp"

#include <algorithm>
#include <numeric>

#include "backends/cuda/ops/faintness/faintness_parameters.cuh"
#include "support/numeric.hpp"

namespace kiln::cuda {

KernelSource faintness_source() { return {"find_faint_rows", "#include \"ops/faintness/faintness.cuh\"\n"}; }

bool launch_faintness(Queue& queue, const Function& function, std::span<const TensorView> inputs, double least_peak) {
  if (inputs.size() > kFaintnessInputs) return false;
  FaintnessParameters p{
      .rows = inputs[0].shape[0], .least_peak = static_cast<float>(least_peak), .fault_sink = {queue.fault_word(), 0}};
  for (const TensorView& input : inputs) {
    p.inputs[p.count] = input.as<float>();
    p.lengths[p.count++] = input.shape[1];
  }
  constexpr std::int64_t kElementsOfABlock = 1 << 15, kMostBlocks = 128;
  const std::int64_t elements = std::accumulate(p.lengths, p.lengths + p.count, std::int64_t{1});
  const auto blocks = static_cast<unsigned>(p.rows > 1 ? ceil_div(p.rows * 32, kFaintnessThreads)
                                                       : std::min(ceil_div(elements, kElementsOfABlock), kMostBlocks));
  launch(queue, function, {{blocks, 1, 1}, {kFaintnessThreads, 1, 1}}, p);
  return true;
}

}  // namespace kiln::cuda
