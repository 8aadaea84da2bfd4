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

std::optional<Product> Product::of(const Node& node) {
  const Value left = node.inputs[0], right = node.inputs[1];
  if (left.dtype() != DType::kFloat32 && !(is_8bit(left.dtype()) && is_8bit(right.dtype()))) return std::nullopt;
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

PanelLayout Product::layout(const Device& device, const Ints& right_shape) const {
  const bool dots = device.set.has_byte_dots() && right.dtype() == DType::kInt8;
  // Less than half a tile deep, VNNI is faster.
  const Word bytes = device.set.amx && right_shape.back() >= 2 * kTileWords ? Word::kTileBytes : Word::kBytes;
  const Word integers = dots ? bytes : excess ? Word::kSmallBytes : Word::kShorts;
  const Index taps = element_count(kernel);
  return {.routines = &device.routines,
          .word = left_type() == DType::kFloat32 ? Word::kFloat : integers,
          .cols = right_shape[right_shape.size() - 2],
          .taps = taps,
          .depth = right_shape.back() / taps,
          .shifted = integers != Word::kShorts && left_type() == (kSignedDots ? DType::kUInt8 : DType::kInt8),
          .paired = paired};
}

}  // namespace kiln::cpu
