// A GEMM's parameters, for one set of shapes.
#pragma once

#include <vector>

#include "backends/cuda/ops/gemm/sm90/plan.hpp"
#include "backends/cuda/ops/gemm/sm90/tensor_map.hpp"

namespace kiln::cuda::hopper {

/// One GEMM with its packed weights, which all its kernels and launches share.
struct Layer {
  Plan plan;
  DeviceProperties device;
  PackedWeights weights;
  std::vector<unsigned> scalars;

  Problem problem_at(const Ints& output) const;
};

class GemmBinding {
 public:
  /// `shapes` are those of the plan's operands, with an output that is not empty.
  GemmBinding(const Layer& layer, const Tile& tile, bool reverse, const Arguments& shapes, const Bindings& symbols);

  /// An operand with no address is left out. A repacked input is in the workspace.
  const ProductParameters& at(const Arguments& arguments);

 private:
  void bind_batch_operand(std::size_t side, TensorView view, bool transposed, int rows);
  void bind_term(std::size_t index, const Arguments& shapes, const Bindings& symbols);
  void bind_epilogue(const Problem& problem, const Arguments& shapes);

  ProductParameters p_{};
  const Plan& plan_;
  Tile tile_;
  MapLayout inputs_[2], output_, residual_;
};

Strided strided_over(const TensorView& view, const Ints& shape);
/// Refuses a size that the kernels' ints cannot hold.
int narrow_size(std::int64_t size);

}  // namespace kiln::cuda::hopper
