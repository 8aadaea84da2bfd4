#include "backends/cpu/lower.hpp"

#include "backends/cpu/depthwise.hpp"
#include "backends/cpu/joining.hpp"
#include "backends/cpu/product_kernel.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/cpu/winograd.hpp"
#include "backends/reference/reference.hpp"

namespace kiln::cpu {
namespace {

/// A smaller tensor stays in the second-level caches anyway, and larger weights would not if read for every row.
constexpr Index kWorthFusingBytes = 384 << 10, kFusableWeightBytes = 128 << 10;
/// Threads that share rows each make them again, so a prologue must be cheap.
constexpr std::size_t kMostPrologueLines = 12;

class Lowerer {
 public:
  Lowerer(const DevicePointer& device, const Lowering& lowering) : device_(device), lowering_(lowering) {}

  std::optional<Step> product_or_map(const Node& node) const {
    if (is_elementwise(node.op)) return map_step(node, elementwise_work(node)[0]);
    std::optional<Product> product = product_of(node);
    if (!product) return std::nullopt;
    if (suits_depthwise(*product, *device_)) return chain_step(std::move(*product), std::nullopt);
    if (is_pointwise(*product) && is_light(*product)) {
      std::optional<Product> before = fusable_producer(node);
      if (before && suits_depthwise(*before, *device_)) return chain_step(std::move(*before), std::move(product));
    }
    take_prologue(*product);
    return product_step(device_, std::move(*product));
  }

  /// `join_parts` drops most of these copies later.
  std::vector<Step> concat(const Node& node) const {
    std::vector<Step> steps;
    for (const ElementwiseWork& copy : concat_copies(node, lowering_)) steps.push_back(map_step(node, copy).value());
    return steps;
  }

  std::optional<Step> map_step(const Node& node, const ElementwiseWork& work) const {
    const std::optional<Microcode> code = translated(work);
    if (!code) return std::nullopt;
    return make_step(
        node, device_, code->is_copy() ? "copy" : "map", work.inputs, {work.output},
        [program = work.program](Device& device, const Arguments& shapes, const Bindings&) -> Runner {
          return {[&device, map = Pointwise(device.routines, program, shapes.inputs, shapes.outputs[0])](
                      const Arguments& arguments) {
            map.run_all(device, {arguments.inputs.data(), address(arguments.outputs[0])});
          }};
        },
        Windows::kYes);
  }

 private:
  std::optional<Microcode> translated(const ElementwiseWork& work) const {
    std::vector<DType> dtypes;
    for (const Operand& input : work.inputs) dtypes.push_back(input.dtype());
    return translate(device_->routines, work.program, dtypes, work.output.dtype());
  }

  static std::optional<Product> product_of(const Node& node) {
    if (!(node.op.is<op::Conv>() || node.op.is<op::MatMul>()) || !has_quick_epilogue(node)) return std::nullopt;
    return Product::of(node);
  }
  static bool is_light(const Product& product) {
    return product.conv && product.weights && 4 * product.weights->size() <= kFusableWeightBytes;
  }
  static bool is_pointwise(const Product& product) {
    if (!product.conv || product.groups != 1 || element_count(product.kernel) != 1) return false;
    const Window &window = product.conv->window, plain = Window::plain(static_cast<int>(product.kernel.size()));
    return window.strides == plain.strides && window.pads_begin == plain.pads_begin &&
           window.pads_end == plain.pads_end;
  }

  bool can_take_over(Value value, const Node& reader) const {
    return lowering_.graph.users(value).size() == 1 && lowering_.graph.only_user(value) == &reader &&
           lowering_.owns(value.node()) && !lowering_.is_needed(value);
  }

  /// Element-wise work that only a pointwise convolution reads is done on each strip of rows, just before its use.
  void take_prologue(Product& product) const {
    const Value left = product.node->inputs[0];
    if (!is_pointwise(product) || !product.weights || left.dtype() != DType::kFloat32 ||
        !is_elementwise(left.node().op) || !can_take_over(left, *product.node) ||
        std::ranges::count(product.node->inputs, left) != 1) {
      return;
    }
    ElementwiseWork work = elementwise_work(left.node())[0];
    const std::optional<Microcode> code = translated(work);
    if (code && code->lines.size() <= kMostPrologueLines && !work.inputs.empty() &&
        std::ranges::all_of(work.inputs, &Operand::has_dense_rows)) {
      product.prologue = std::move(work);
    }
  }

  /// The float convolution that makes `reader`'s input, if that image is worth keeping in the cache row by row.
  std::optional<Product> fusable_producer(const Node& reader) const {
    const Value value = reader.inputs[0];
    if (value.as<op::Conv>() == nullptr || value.rank() != 4 || value.dtype() != DType::kFloat32 ||
        value.input(0).dtype() != DType::kFloat32 || !can_take_over(value, reader)) {
      return std::nullopt;
    }
    const Ints shape = evaluate(value.shape(), lowering_.shapes[0]);
    const bool feeds_all_threads = shape[0] * shape[1] >= 6 * device_->pool.threads();
    if (4 * element_count(shape) < kWorthFusingBytes || shape[2] < 12 || !feeds_all_threads) return std::nullopt;
    return product_of(value.node());
  }

  Step chain_step(Product depthwise, std::optional<Product> project) const {
    std::optional<Product> expand = fusable_producer(*depthwise.node);
    if (expand && (expand->groups != 1 || !is_light(*expand) ||
                   suits_winograd(*expand, whole(expand->node->output()), device_->routines.lanes))) {
      expand.reset();
    }
    return depthwise_step(device_, {std::move(expand), std::move(depthwise), std::move(project)});
  }

  const DevicePointer& device_;
  const Lowering& lowering_;
};

std::optional<Step> single_step(const Node& node, const DevicePointer& device, const Lowerer& lowerer) {
  // clang-format off
  switch (node.op.kind()) {
    case OpKind::kReshape: case OpKind::kTranspose: case OpKind::kSlice: case OpKind::kExpand:
      return lowerer.map_step(node, elementwise_work(node)[0]);
    case OpKind::kAttention: return attention_step(node, device);
    case OpKind::kSoftmax: return softmax_step(node, device);
    case OpKind::kNorm: return norm_step(node, device);
    case OpKind::kPool: return pool_step(node, device);
    case OpKind::kReduce: return reduce_step(node, device);
    case OpKind::kArgReduce: return arg_reduce_step(node, device);
    case OpKind::kCumulate: return cumulate_step(node, device);
    case OpKind::kTopK: return top_k_step(node, device);
    case OpKind::kGather: return gather_step(node, device);
    case OpKind::kGatherElements: return gather_elements_step(node, device);
    case OpKind::kGatherND: return gather_nd_step(node, device);
    case OpKind::kScatterND: case OpKind::kScatterElements: return scatter_step(node, device);
    case OpKind::kPad: return pad_step(node, device);
    case OpKind::kResize: return resize_step(node, device);
    case OpKind::kGridSample: return grid_sample_step(node, device);
    case OpKind::kRoiAlign: return roi_align_step(node, device);
    case OpKind::kSelectBoxes: return select_boxes_step(node, device);
    case OpKind::kRandom: return random_step(node, device);
    case OpKind::kIota: case OpKind::kDims: return sizes_step(node, device);
    default: return node.results.size() == 1 ? lowerer.product_or_map(node) : std::nullopt;
  }
  // clang-format on
}

}  // namespace

std::vector<Step> lower_node(const Node& node, const DevicePointer& device, const Lowering& lowering) {
  const Lowerer lowerer(device, lowering);
  if (node.op.is<op::Concat>()) return lowerer.concat(node);
  if (node.op.is<op::Append>()) return append_steps(node, device);
  std::optional<Step> step = single_step(node, device, lowerer);
  return {step ? std::move(*step) : reference::make_step(node)};
}

}  // namespace kiln::cpu
