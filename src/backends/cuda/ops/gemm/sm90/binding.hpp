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
};

class GemmBinding {
 public:
  /// The first inputs of `shapes` are the plan's, and `output` is not empty.
  GemmBinding(const Layer& layer, const Tile& tile, bool reverse, const Arguments& shapes, const TensorView& output,
              const Bindings& symbols);

  /// An operand with no address is left out. A repacked input is in the workspace.
  ProductParameters& at(const Arguments& arguments, void* output);

 private:
  void bind_batch_operand(std::size_t side, TensorView view, bool transposed, int rows);
  void bind_term(std::size_t index, const Arguments& shapes, const Bindings& symbols);
  void bind_epilogue(const Problem& problem, const Arguments& shapes, const TensorView& result);

  ProductParameters p_{};
  const Plan& plan_;
  Tile tile_;
  MapLayout inputs_[2], output_, residual_;
};

/// The distance between the rows of a view that can be seen as a matrix.
std::int64_t row_pitch(const TensorView& view);
Strided strided_over(const TensorView& view, const Ints& shape);
/// Refuses a size that the kernels' ints cannot hold.
int narrow_size(std::int64_t size);

}  // namespace kiln::cuda::hopper
