#include "backends/cpu/fusion.hpp"

#include "backends/cpu/depthwise.hpp"
#include "backends/cpu/lower.hpp"
#include "backends/cpu/winograd.hpp"

namespace kiln::cpu {
namespace {

/// A smaller tensor stays in the second-level caches anyway, and larger weights would not if read for every row.
constexpr Index kWorthFusingBytes = 384 << 10, kFusableWeightBytes = 128 << 10;
/// Threads that share rows each make them again, so a prologue must be cheap.
constexpr std::size_t kMostPrologueLines = 12;

std::optional<Product> convolution_of(const Node& node) {
  return node.op.is<op::Conv>() ? product_of(node) : std::nullopt;
}

bool is_light(const Product& conv) { return conv.weights && 4 * conv.weights->size() <= kFusableWeightBytes; }

bool is_pointwise(const Product& conv) {
  if (conv.groups != 1 || element_count(conv.kernel) != 1) return false;
  const Window &window = conv.conv->window, plain = Window::plain(static_cast<int>(conv.kernel.size()));
  return window.strides == plain.strides && window.pads_begin == plain.pads_begin && window.pads_end == plain.pads_end;
}

/// To making the result of a convolution row by row, for `reader` alone.
Objection objection_to_rows(const Fuser& fuser, const Node& reader, const Device& device) {
  const Value image = reader.inputs[0];
  if (image.rank() != 4 || image.dtype() != DType::kFloat32 || image.input(0).dtype() != DType::kFloat32) {
    return "the kernel takes two-dimensional float convolutions";
  }
  if (std::ranges::count(reader.inputs, image) > 1) return "the epilogue reads its result too";
  if (const Objection why = fuser.objection_to_hiding(image); !why.empty()) return why;
  const Ints shape = evaluate(image.shape(), fuser.lowering().shapes[0]);
  if (4 * element_count(shape) < kWorthFusingBytes || shape[2] < 12) return "its result is small enough for the cache";
  return shape[0] * shape[1] < 6 * device.pool.threads() ? "its result has too few rows for the threads" : "";
}

void offer_expansion(Fuser& fuser, const Node& depthwise, const Device& device) {
  const Node& node = depthwise.inputs[0].node();
  const std::optional<Product> expand = convolution_of(node);
  if (!expand) return;
  fuser.offer(node, depthwise, [&]() -> Objection {
    if (expand->groups != 1) return "it has groups";
    if (!is_light(*expand)) return "its weights would not stay in the cache";
    if (suits_winograd(*expand, whole(node.output()), device.routines.lanes))
      return "it is quicker by Winograd's method";
    return objection_to_rows(fuser, depthwise, device);
  });
}

}  // namespace

void fuse_depthwise_chain(Fuser& fuser, const Device& device) {
  const Node& root = fuser.root();
  const std::optional<Product> last = convolution_of(root);
  if (!last) return;
  if (suits_depthwise(*last, device)) return offer_expansion(fuser, root, device);
  const Node& node = root.inputs[0].node();
  const std::optional<Product> depthwise = is_pointwise(*last) ? convolution_of(node) : std::nullopt;
  if (!depthwise || !suits_depthwise(*depthwise, device)) return;
  const bool is_fused = fuser.offer(node, root, [&] {
    return is_light(*last) ? objection_to_rows(fuser, root, device) : "the later weights would not stay in the cache";
  });
  if (is_fused) offer_expansion(fuser, node, device);
}

void fuse_prologue(Fuser& fuser, const Device& device) {
  const Node& root = fuser.root();
  if (!root.op.is<op::Conv>() || !is_elementwise(root.inputs[0].node().op)) return;
  const std::optional<Product> conv = product_of(root);
  if (!conv || suits_depthwise(*conv, device)) return;
  const Value left = root.inputs[0];
  fuser.offer(left.node(), root, [&]() -> Objection {
    if (!is_pointwise(*conv) || !conv->weights || left.dtype() != DType::kFloat32) {
      return "only a pointwise float convolution by constant weights takes a prologue";
    }
    if (std::ranges::count(root.inputs, left) > 1) return "the epilogue reads its result too";
    if (const Objection why = fuser.objection_to_hiding(left); !why.empty()) return why;
    const ElementwiseWork work = elementwise_work(left.node())[0];
    const std::optional<Microcode> code = microcode_of(work, device);
    if (!code || code->lines.size() > kMostPrologueLines) return "it is too costly to repeat";
    const bool has_rows = !work.inputs.empty() && std::ranges::all_of(work.inputs, &Operand::has_dense_rows);
    return has_rows ? "" : "its operands do not lie in rows";
  });
}

}  // namespace kiln::cpu
