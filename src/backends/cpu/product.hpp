// A Conv or a MatMul, as the kernels see it.
#pragma once

#include <optional>

#include "backends/cpu/epilogue.hpp"
#include "backends/cpu/excess.hpp"

namespace kiln::cpu {

/// How a filter slides over one axis of the left operand. Batch and matrix rows are axes with a filter of one tap.
struct Slide {
  Index in, out, kernel = 1, stride = 1, dilation = 1, pad = 0;

  /// The positions that the filter covers, padding included.
  Index extent() const { return (out - 1) * stride + (kernel - 1) * dilation + 1; }
  bool is_inside(Index position, Index tap) const {
    const Index at = position * stride + tap * dilation - pad;
    return at >= 0 && at < in;
  }
  bool reads_padding() const { return pad > 0 || extent() - pad > in; }
};

/// Whether a widely dilated filter finds mostly padding, so that taps are better skipped than read from a padded copy.
bool is_mostly_padding(const std::vector<Slide>& slides);
constexpr Index kMaxSkippableTaps = 64;

/// With fewer terms in a sum, the padding to a whole step costs more than BF16 saves.
constexpr Index kFewestBFloatTerms = 24;
/// Whether a processor with BF16 instructions can run this node on an image that is stored as BF16.
bool takes_bfloat_images(const Node& node);

struct Product {
  /// Empty if no kernel here takes the node's types.
  static std::optional<Product> of(const Node& node);

  const Node* node = nullptr;
  std::optional<op::Conv> conv;
  Ints kernel;
  Index groups = 1;
  Program epilogue;
  /// The left operand, and then the epilogue's inputs from 1 on.
  std::vector<Operand> inputs;
  /// What makes the left operand of a pointwise convolution, if no other step does.
  std::optional<ElementwiseWork> prologue;
  /// [..., cols, taps * depth], where the leading axes are a MatMul's batch or a Conv's groups.
  Operand right;
  /// `right` if it is constant, and the tensor that holds it.
  std::optional<TensorView> weights;
  Tensor weights_owner;
  /// Whether it is computed as pairing.hpp describes.
  bool paired = false;
  /// Whether AMX multiplies its floats as sums of BF16 parts.
  bool splits = false;
  /// Whether its left operand is rounded to BF16, which its weights are.
  bool rounds = false;
  /// Set once its weights are packed as `Word::kSmallBytes`.
  std::shared_ptr<const ExcessWeights> excess;

  DType left_type() const { return inputs[0].dtype(); }
  DType sum_type() const { return accumulator_type(left_type()); }
  /// How many BF16 stand for each float, if it splits. Two are enough for a 16-bit layer whose results become bytes.
  Index parts() const { return weights && is_half(weights->dtype) && is_8bit(node->output().dtype()) ? 2 : 3; }
  /// "fp32 (fp16 weights)" where the weights are widened.
  std::string precision() const;
  /// One for each axis but the last.
  std::vector<Slide> slides(const Ints& left, const Ints& output, const Bindings& symbols) const;
  /// Empty unless it is a TileGemm.
  std::optional<TileKind> tile_kind(const Device& device, const Ints& right_shape) const;
  PanelLayout layout(const Device& device, const Ints& right_shape) const;
};

}  // namespace kiln::cpu
