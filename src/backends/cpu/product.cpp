#include "backends/cpu/product.hpp"

namespace kiln::cpu {
namespace {

/// 16-bit weights are widened as they are packed.
Value before_widening(Value value) {
  return value.as<op::Cast>() != nullptr && is_half(value.input(0).dtype()) ? value.input(0) : value;
}

std::optional<TensorView> constant_view(const Operand& operand) {
  const Tensor* tensor = operand.buffer.constant();
  if (tensor == nullptr || !operand.offset.is_constant() || !is_static(operand.shape) || !is_static(operand.strides)) {
    return std::nullopt;
  }
  return TensorView{tensor->as<std::byte>() + operand.offset.value() * bytes_of(tensor->dtype()), tensor->dtype(),
                    static_sizes(operand.shape), static_sizes(operand.strides)};
}

}  // namespace

bool is_mostly_padding(const std::vector<Slide>& slides) {
  if (slides.back().dilation < 4) return false;
  double share = 1;
  Index taps = 1;
  for (const Slide& slide : slides) {
    Index inside = 0;
    for (Index i = 0; i < slide.out * slide.kernel; ++i)
      inside += slide.is_inside(i / slide.kernel, i % slide.kernel) ? 1 : 0;
    share *= static_cast<double>(inside) / static_cast<double>(slide.out * slide.kernel);
    taps *= slide.kernel;
  }
  return share < 0.65 && taps <= kMaxSkippableTaps;
}

bool takes_bfloat_images(const Node& node) {
  if (!node.op.is<op::Conv>() || node.op.as<op::Conv>()->groups != 1) return false;
  const Tensor* weights = node.inputs[1].constant();
  return weights != nullptr && weights->dtype() == DType::kBFloat16 && weights->size() > 0 &&
         weights->shape().back() % 2 == 0 && weights->size() / weights->shape()[0] >= kFewestBFloatTerms;
}

std::optional<Product> Product::of(const Node& node) {
  const Value left = node.inputs[0], right = node.inputs[1];
  const bool is_narrow = left.dtype() == DType::kBFloat16 && takes_bfloat_images(node);
  if (left.dtype() != DType::kFloat32 && !is_narrow && !(is_8bit(left.dtype()) && is_8bit(right.dtype())))
    return std::nullopt;
  Product product = {.node = &node, .epilogue = *epilogue_of(node.op), .inputs = {strided(left)}};
  for (std::size_t i = 2; i < node.inputs.size(); ++i) product.inputs.push_back(strided(node.inputs[i]));

  if (const auto* conv = node.op.as<op::Conv>()) {
    if (!is_static(right.shape()) || kiln::product(right.shape()) == 0) return std::nullopt;
    const Ints shape = static_sizes(right.shape());
    product.conv = *conv;
    product.kernel.assign(shape.begin() + 1, shape.end() - 1);
    product.groups = conv->groups;
    product.right = dense(before_widening(right));
    product.right.shape = {conv->groups, shape[0] / conv->groups, count_of(shape, 1, shape.size())};
    product.right.strides = dense_strides(product.right.shape);
  } else {
    product.right = strided(before_widening(right));
    if (!node.op.as<op::MatMul>()->transpose_b) {
      std::iter_swap(product.right.shape.end() - 2, product.right.shape.end() - 1);
      std::iter_swap(product.right.strides.end() - 2, product.right.strides.end() - 1);
    }
  }
  product.weights = constant_view(product.right);
  if (product.weights) product.weights_owner = *product.right.buffer.constant();
  return product;
}

std::string Product::precision() const {
  if (rounds) return "bf16";
  if (!is_half(right.dtype())) return {};
  return right.dtype() == DType::kFloat16 ? "fp32 (fp16 weights)" : "fp32 (bf16 weights)";
}

std::vector<Slide> Product::slides(const Ints& left, const Ints& output, const Bindings& symbols) const {
  std::vector<Slide> result;
  for (std::size_t axis = 0; axis + 1 < output.size(); ++axis) {
    if (!conv || axis == 0) {
      result.push_back({output[axis], output[axis]});
    } else {
      const Window& window = conv->window;
      result.push_back({left[axis], output[axis], kernel[axis - 1], window.strides[axis - 1],
                        window.dilations[axis - 1], window.pads_begin[axis - 1].evaluate(symbols)});
    }
  }
  return result;
}

std::optional<TileKind> Product::tile_kind(const Device& device, const Ints& right_shape) const {
  if (rounds) return device.set.amx ? TileKind::kBFloats : TileKind::kVectorBFloats;
  if (splits && right_shape.back() > 0) return parts() == 2 ? TileKind::kTwoParts : TileKind::kThreeParts;
  // Less than half a step deep, VNNI is faster.
  if (!device.set.amx || right.dtype() != DType::kInt8 || right_shape.back() < 2 * kStepWords) return std::nullopt;
  return left_type() == DType::kInt8 ? TileKind::kSignedBytes : TileKind::kUnsignedBytes;
}

PanelLayout Product::layout(const Device& device, const Ints& right_shape) const {
  const bool dots = device.set.has_byte_dots() && right.dtype() == DType::kInt8;
  const Word bytes = tile_kind(device, right_shape) ? Word::kTileBytes : Word::kBytes;
  const Word integers = dots ? bytes : excess ? Word::kSmallBytes : Word::kShorts;
  const Word floats = rounds ? Word::kTileBFloats : Word::kFloat;
  const bool takes_any_sign = integers == Word::kShorts || integers == Word::kTileBytes;
  const Index taps = element_count(kernel), depth = right_shape.back() / taps;
  // Where taps can then be read in place, the padded copy does the rounding.
  const bool stages_bfloats = taps > 1 && depth % (2 * kStepWords) == 0;
  return {.routines = &device.routines,
          .word = is_float(left_type()) ? floats : integers,
          .cols = right_shape[right_shape.size() - 2],
          .taps = taps,
          .depth = depth,
          .shifted = !takes_any_sign && left_type() == (kSignedDots ? DType::kUInt8 : DType::kInt8),
          .paired = paired,
          .float_rows = rounds && left_type() == DType::kFloat32 && !stages_bfloats};
}

}  // namespace kiln::cpu
