#include "backends/cpu/lower.hpp"

#include "backends/cpu/depthwise.hpp"
#include "backends/cpu/product_kernel.hpp"
#include "backends/cpu/steps.hpp"
#include "backends/reference/reference.hpp"

namespace kiln::cpu {
namespace {

std::optional<Step> map_step(const Node& node, const ElementwiseWork& work, const DevicePointer& device) {
  const std::optional<Microcode> code = microcode_of(work, *device);
  if (!code) return std::nullopt;
  return make_step(
      node, device, code->is_copy() ? "copy" : "map", work.inputs, {work.output},
      [program = work.program](Device& bound, const Arguments& shapes, const Bindings&) -> Runner {
        return {[&bound, map = Pointwise(bound.routines, program, shapes.inputs, shapes.outputs[0])](
                    const Arguments& arguments) {
          map.run_all(bound, {arguments.inputs.data(), address(arguments.outputs[0])});
        }};
      },
      Windows::kYes);
}

std::optional<Step> gemm_step(const Region& region, const DevicePointer& device) {
  const Node& root = region.root();
  std::optional<Product> last = product_of(root);
  if (!last || (is_half(last->left_type()) && !device->set.bfloat_dots)) return std::nullopt;
  const auto before = [&](const Product& reader) {
    const Node* node = region.fused_into(*reader.node, DevicePass::kDepthwiseFusion);
    return node != nullptr ? product_of(*node) : std::nullopt;
  };
  if (suits_depthwise(*last, *device)) return depthwise_step(device, {before(*last), std::move(*last), std::nullopt});
  if (std::optional<Product> depthwise = before(*last)) {
    return depthwise_step(device, {before(*depthwise), std::move(*depthwise), std::move(last)});
  }
  if (const Node* prologue = region.fused_into(root, DevicePass::kPrologueFusion)) {
    last->prologue = elementwise_work(*prologue)[0];
  }
  return product_step(device, std::move(*last));
}

std::optional<Step> single_step(const Region& region, const DevicePointer& device) {
  const Node& node = region.root();
  // clang-format off
  switch (node.op.kind()) {
    case OpKind::kReshape: case OpKind::kTranspose: case OpKind::kSlice: case OpKind::kExpand:
      return map_step(node, elementwise_work(node)[0], device);
    case OpKind::kConv: case OpKind::kMatMul: return gemm_step(region, device);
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
    default: return is_elementwise(node.op) ? map_step(node, elementwise_work(node)[0], device) : std::nullopt;
  }
  // clang-format on
}

}  // namespace

std::optional<Product> product_of(const Node& node) {
  return has_quick_epilogue(node) ? Product::of(node) : std::nullopt;
}

std::optional<Microcode> microcode_of(const ElementwiseWork& work, const Device& device) {
  std::vector<DType> dtypes;
  for (const Operand& input : work.inputs) dtypes.push_back(input.dtype());
  return translate(device.routines, work.program, dtypes, work.output.dtype());
}

std::vector<Step> lower_region(const Region& region, const DevicePointer& device) {
  const Node& node = region.root();
  if (node.op.is<op::Append>()) return append_steps(node, device);
  if (node.op.is<op::Concat>()) {
    std::vector<Step> steps;
    for (const ElementwiseWork& copy : concat_copies(node)) steps.push_back(map_step(node, copy, device).value());
    return steps;
  }
  std::optional<Step> step = single_step(region, device);
  return {step ? std::move(*step) : reference::make_step(node)};
}

}  // namespace kiln::cpu
