// How a Conv or MatMul maps onto gemm.cuh.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "backends/backend.hpp"
#include "backends/cuda/ops/gemm/sm90/tiles.hpp"

namespace kiln::cuda::hopper {

/// One spatial axis of a filter.
struct Axis {
  std::int64_t taps = 1, stride = 1, dilation = 1;
  Dim pad_begin = 0, pad_end = 0;
  std::int64_t fold = 1;  ///< Input positions in one repacked pixel.

  std::int64_t folded_taps() const { return (taps + fold - 1) / fold; }
};

/// One product whose sums go into the result, seen as a convolution in two dimensions, or in three.
struct Term {
  /// The step's inputs from `first_input` on, each as [N, H, W, C] or [N, D, H, W, C]: one, unless `repack` combines
  /// several.
  std::size_t first_input = 0, input_count = 1;
  Shape input_shape;
  std::array<Axis, 2> axes;  ///< y, x
  Axis z = {};
  /// Null for a batch of products, whose inputs are [batch, batch, M, K] and [batch, batch, N, K].
  const Tensor* weights = nullptr;
  bool weights_transposed = false;  ///< They lie in memory as [K, N].
  bool input_transposed = false;    ///< Only in a batch: it lies in memory as [K, M].
  std::int64_t first_weight = 0;    ///< The first of the filter's input channels that are this term's.
  std::int64_t groups = 1, pad_value = 0;
  /// Narrow groups run this many at a time, as one group whose weights are block-diagonal.
  std::int64_t merged_groups = 1;
  bool is_matrix = false;  ///< The input is [1, 1, rows, C], and there is no window.
  /// If not empty, repack.cuh first writes this function of the inputs to the workspace.
  Program repack = {};
  std::int64_t packed_channels = 0;
  std::array<std::int64_t, 3> packed_strides = {0, 0, 1};  ///< Of y, x and the channel, within one repacked pixel.
  /// The kernel reads a row of repacked taps as the channels of one pixel, through a view that overlaps itself.
  bool merges_columns = false;

  std::int64_t channels() const { return input_shape.back().value(); }
  bool is_volume() const { return input_shape.size() == 5; }
  std::int64_t taps() const { return z.taps * axes[0].taps * axes[1].taps; }
  /// What the kernel reads for one tap.
  std::int64_t tap_channels() const;
  std::int64_t taps_x() const { return merges_columns ? 1 : axes[1].folded_taps(); }
};

/// Where the epilogue finds one of its inputs.
struct EpilogueInput {
  enum Kind { kSum, kSecondSum, kConstant, kScalar, kResidual, kStrided } kind = kSum;
  DType dtype = DType::kFloat32;
  int slot = 0;                    ///< Among those of its kind.
  const Tensor* values = nullptr;  ///< Of a constant, which varies by channel, or a scalar.
  bool in_vectors = false;         ///< A strided operand whose channels can be read four at a time.
  std::size_t step_input = 0;      ///< Of the residual, which is [rows, channels], or a strided operand.
};

/// It points into the graph's constants.
struct Plan {
  std::vector<const Node*> nodes;
  std::vector<Operand> inputs;
  Operand output;
  DType input_type = DType::kFloat16, weight_type = DType::kFloat16;
  std::vector<Term> terms;
  Program epilogue;
  std::vector<EpilogueInput> epilogue_inputs;
  Problem problem;          ///< With no rows yet.
  std::int64_t pixels = 1;  ///< Of the node's, in one of `output`'s: see pixel_groups.hpp.
  std::shared_ptr<const Tensor> grouped_weights = {};
  bool reports_overflow = false;  ///< In the epilogue's last rounding.
  std::int64_t token_rows = 0;    ///< If it skips rows: how many go with each token.

  /// Whether the two terms are the parts of one convolution's input.
  bool reads_concat() const { return terms.back().first_weight > 0; }
  /// Whether some of the zeros that pad the weights multiply elements of the input.
  bool spreads_nan() const;
  int element_bytes() const { return static_cast<int>(size_of(input_type)); }
  std::int64_t channels() const { return output.shape.back().value(); }
  /// For an output of this shape, or of these rows and channels.
  Problem problem_at(const Ints& shape) const;
  /// K steps for one tap, and in all.
  int chunks(const Term& term) const;
  int steps(const Term& term) const;
};

struct Request {
  const Region& region;
  const Lowering& lowering;
  const Device& device;
};

/// Empty if the kernel cannot compute `node`: the region's root, a GEMM whose result goes on to it, or a part of the
/// Concat that is the root. Of the nodes that were fused into it, the plan lists those that the kernel can do.
std::optional<Plan> make_plan(const Node& node, const Request& request);

/// The size of a term's repacked input: [N, H, W, packed channels], or with D.
Shape packed_shape(const Term& term, const Shape& output);

}  // namespace kiln::cuda::hopper
