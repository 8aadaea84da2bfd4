#include "backends/cuda/ops/gemm/sm90/terms.hpp"

#include <algorithm>
#include <numeric>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/gemm/sm90/parameters.cuh"
#include "support/numeric.hpp"

namespace kiln::cuda::hopper {
namespace {

// What an im2col tensor map can express.
constexpr std::int64_t kLargestStride = 8, kLargestReach = 127, kLargestVolumeReach = 15;

bool fits_tensor_map(const Axis& axis, bool is_volume) {
  const std::int64_t reach = is_volume ? kLargestVolumeReach : kLargestReach;
  const auto small = [&](const Dim& pad) { return pad.min() >= 0 && pad.max() <= reach; };
  return axis.stride <= kLargestStride && (axis.taps - 1) * axis.dilation <= reach && small(axis.pad_begin) &&
         small(axis.pad_end);
}

const Tensor* weights_of(const Plan& plan, const Node& node) {
  return plan.grouped_weights ? plan.grouped_weights.get() : node.inputs[1].constant();
}

// Adds or inserts axes of size 1, to make [N, H, W, C] of a rank-3 convolution's operand or of one that broadcasts.
Operand as_image(Operand operand, std::size_t rank) {
  const auto insert = [&](std::ptrdiff_t axis) {
    operand.shape.insert(operand.shape.begin() + axis, 1);
    operand.strides.insert(operand.strides.begin() + axis, 0);
  };
  while (operand.shape.size() < rank) insert(0);
  while (operand.shape.size() < 4) insert(rank == 2 ? 0 : 1);
  return operand;
}

// Reads `x`, or the operands of a prologue that lies behind it and its transposes.
void plan_repack_inputs(Plan& plan, Term& term, Value x, const Region& region) {
  const auto rank = static_cast<std::size_t>(x.rank());
  Ints perm(rank);
  std::iota(perm.begin(), perm.end(), 0);
  Value source = x;
  for (; source.as<op::Transpose>(); source = source.input(0)) {
    for (std::int64_t& axis : perm) axis = source.as<op::Transpose>()->perm[static_cast<std::size_t>(axis)];
  }
  const Node& node = source.node();
  if (region.has(node, DevicePass::kPrologueFusion)) {
    std::vector<DType> types;
    for (const Value input : node.inputs) types.push_back(input.dtype());
    term.repack = to_program(node.op, types);
    term.input_count = types.size();
    plan.nodes.push_back(&node);
    for (const Value input : node.inputs) {
      Operand operand = strided(input);
      operand.strides.insert(operand.strides.begin(), rank - operand.shape.size(), 0);
      operand.shape.insert(operand.shape.begin(), rank - operand.shape.size(), 1);
      plan.inputs.push_back(as_image(operand.transposed(perm), rank));
    }
  } else {
    term.repack = Program::cast(x.dtype(), x.dtype());
    plan.inputs.push_back(as_image(strided(x), rank));
  }
}

// Folding a stride into the channels turns a 7x7 stride-2 filter on 3 channels into a 4x4 one on 12.
bool plan_repack_layout(const Plan& plan, Term& term) {
  const std::int64_t element_bytes = plan.element_bytes();
  std::int64_t channels = term.channels();
  for (Axis& axis : term.axes) {
    const bool wanted = term.channels() * element_bytes < 64 || axis.stride > kLargestStride;
    if (wanted && axis.dilation == 1 && term.groups == 1) axis.fold = axis.stride;
    channels *= axis.fold;
    if (!fits_tensor_map({axis.folded_taps(), axis.stride / axis.fold, axis.dilation}, term.is_volume())) return false;
  }
  term.packed_channels = round_up(channels, 16 / element_bytes);
  const auto& [y, x] = term.axes;
  if (x.folded_taps() > 1) {  // With x outermost, what a window does not reach of its last pixel need not be read.
    term.packed_strides = {term.channels(), y.fold * term.channels(), 1};
  } else if (plan.inputs[term.first_input].strides.end()[-2] ==
             1) {  // Patches keep the order in which they lie in memory.
    term.packed_strides = {x.fold, 1, y.fold * x.fold};
  } else {
    term.packed_strides = {x.fold * term.channels(), term.channels(), 1};
  }
  term.merges_columns = term.groups == 1 && term.axes[1].dilation == 1;
  return true;
}

// The fewest groups that fill a K step and a whole number of pieces, or else the most that stay within a step.
bool merge_groups(Term& term, std::int64_t outputs, std::int64_t element_bytes) {
  const std::int64_t in = term.channels() / term.groups, out = outputs / term.groups;
  if (in == 1) return false;  // Depthwise: nearly every product would be with a zero.
  term.merged_groups = 0;
  for (std::int64_t count = 1; count <= term.groups && (count == 1 || count * in * element_bytes <= 256); ++count) {
    const bool whole = count == term.groups || (count * out % 32 == 0 && count * in * element_bytes % 16 == 0);
    if (term.groups % count || !whole) continue;
    term.merged_groups = count;
    if (count * in * element_bytes >= 128) break;
  }
  return term.merged_groups > 0;
}

bool add_convolution(Plan& plan, Term& term, const op::Conv& conv, Value x, const Region& region) {
  const auto rank = static_cast<std::size_t>(x.rank());
  if (rank < 3 || rank > 5) return false;
  bool pointwise = true, direct = true, padded = false;
  for (std::size_t i = 0; i + 2 < rank; ++i) {
    const Window& window = conv.window;
    const std::int64_t taps = term.weights->shape()[i + 1];
    Axis& axis = i + 5 == rank ? term.z : term.axes[i + 4 - rank];
    axis = {taps, window.strides[i], taps > 1 ? window.dilations[i] : 1, window.pads_begin[i], window.pads_end[i]};
    if (i + 3 == rank) axis.stride *= plan.pixels;
    padded = padded || axis.pad_begin != 0 || axis.pad_end != 0;
    pointwise = pointwise && taps == 1 && axis.stride == 1 && !padded;
    direct = direct && fits_tensor_map(axis, rank == 5);
  }
  term.input_shape = as_image(whole(x), rank).shape;
  term.groups = conv.groups;
  term.pad_value = padded ? conv.pad_value : 0;
  if (term.groups > 1 && !merge_groups(term, plan.channels(), plan.element_bytes())) return false;

  // A repack leaves the depth as it is.
  const bool pads_depth = term.z.pad_begin != 0 || term.z.pad_end != 0;
  if (!fits_tensor_map(term.z, true) || (pads_depth && term.pad_value != 0)) return false;

  // Bulk copies pad with zeros alone, and waste most of a K step on a narrow pixel.
  const std::int64_t pixel_bytes = term.channels() * plan.element_bytes();
  if (!direct || term.pad_value != 0 || pixel_bytes % 16 || (pixel_bytes < 32 && !pointwise)) {
    plan_repack_inputs(plan, term, x, region);
    return plan_repack_layout(plan, term);
  }
  Operand input = suits_bulk_copies(strided(x)) ? strided(x) : dense(x);
  if (const auto matrix = as_matrix(input); matrix && pointwise) {
    term.is_matrix = true;
    input = as_image(*matrix, 2);
    term.input_shape = input.shape;
  }
  plan.inputs.push_back(as_image(input, input.shape.size()));
  return true;
}

bool add_matrix_product(Plan& plan, Term& term, const Node& node) {
  const Value a = node.inputs[0];
  term.weights_transposed = !node.op.as<op::MatMul>()->transpose_b;
  std::optional<Operand> matrix = as_matrix(strided(a));
  if (!matrix || !suits_bulk_copies(*matrix)) matrix = as_matrix(dense(a));
  if (!matrix) return false;
  plan.inputs.push_back(as_image(*matrix, 2));
  term.input_shape = plan.inputs.back().shape;
  term.is_matrix = true;
  if (term.channels() * plan.element_bytes() % 16 == 0) return true;
  term.repack = Program::cast(a.dtype(), a.dtype());
  return plan_repack_layout(plan, term);
}

// Adds one operand of a batch as [batch, batch, rows, K]. Says whether its rows, rather than K, are contiguous.
std::optional<bool> add_batch_operand(Plan& plan, Value value, bool has_k_last) {
  const Ints swap = {0, 1, 3, 2};
  for (const Operand& stored : {strided(value), dense(value)}) {
    Operand operand = as_image(stored, plan.output.shape.size());
    if (!has_k_last) operand = operand.transposed(swap);
    const bool transposed = !suits_bulk_copies(operand);
    // Tensor cores transpose only 16-bit elements.
    if (transposed && (plan.element_bytes() != 2 || !suits_bulk_copies(operand.transposed(swap)))) continue;
    plan.inputs.push_back(operand);
    return transposed;
  }
  return std::nullopt;
}

bool add_batch_product(Plan& plan, Term& term, const Node& node) {
  constexpr std::int64_t kSmallest = 32;  // Below this, most of a tile would be padding.
  const Value a = node.inputs[0];
  if (plan.output.shape.size() > 4 || std::min({a.dim(-2).max(), a.dim(-1).value(), plan.channels()}) < kSmallest) {
    return false;
  }
  const std::optional<bool> left = add_batch_operand(plan, a, true);
  const std::optional<bool> right = add_batch_operand(plan, node.inputs[1], node.op.as<op::MatMul>()->transpose_b);
  if (!left || !right) return false;
  term.weights = nullptr;
  term.input_transposed = *left;
  term.weights_transposed = *right;
  term.input_shape = as_image(plan.output, plan.output.shape.size()).shape;
  term.input_shape[3] = a.dim(-1);
  return true;
}

// One term for each part of a fused Concat.
bool add_concat_parts(Plan& plan, const Node& node, const Region& region) {
  const auto* conv = node.op.as<op::Conv>();
  const Node* concat = region.fused_into(node, DevicePass::kConcatInputFusion);
  if (!concat || conv->groups != 1 || !node.inputs[1].constant()) return false;
  Plan split = plan;
  std::int64_t first_weight = 0;
  for (const Value part : concat->inputs) {
    if (!part.dim(-1).is_constant() || part.dim(-1) == 0 || part.dim(-1).value() * plan.element_bytes() % 64)
      return false;
    Term term{.first_input = split.inputs.size(), .weights = weights_of(plan, node), .first_weight = first_weight};
    if (!add_convolution(split, term, *conv, part, region) || !term.repack.empty()) return false;
    first_weight += term.channels();
    split.terms.push_back(std::move(term));
  }
  split.nodes.push_back(concat);
  plan = std::move(split);
  return true;
}

bool add_operands(Plan& plan, Term& term, const Node& node, const Region& region) {
  if (node.op.is<op::Conv>())
    return term.weights && add_convolution(plan, term, *node.op.as<op::Conv>(), node.inputs[0], region);
  const bool shared = term.weights && term.weights->size() == node.inputs[0].dim(-1).value() * plan.channels();
  return shared ? add_matrix_product(plan, term, node) : add_batch_product(plan, term, node);
}

}  // namespace

std::int64_t Term::tap_channels() const {
  if (groups != merged_groups) return channels() / groups * merged_groups;
  if (repack.empty()) return channels();
  const Axis& x = axes[1];
  const std::int64_t whole = x.folded_taps() - 1;
  if (!merges_columns || whole == 0) return packed_channels;
  return whole * packed_channels + (x.taps - whole * x.fold) * packed_strides[1];
}

Shape packed_shape(const Term& term, const Shape& output) {
  if (term.is_matrix) return {1, 1, term.input_shape[2], term.packed_channels};
  const auto extent = [](const Axis& axis, const Dim& positions) {
    return (positions - 1) * (axis.stride / axis.fold) + (axis.folded_taps() - 1) * axis.dilation + 1;
  };
  Shape shape = {output[0], extent(term.axes[0], output.size() >= 4 ? output.end()[-3] : 1),
                 extent(term.axes[1], output.end()[-2]), term.packed_channels};
  if (term.is_volume()) shape.insert(shape.begin() + 1, term.input_shape[1]);
  return shape;
}

bool suits_bulk_copies(const Operand& operand) {
  const auto vector = static_cast<std::int64_t>(16 / size_of(operand.dtype()));
  const auto aligned = [&](const Dim& elements) { return exact_div(elements, vector).has_value(); };
  for (std::size_t axis = 0; axis + 1 < operand.shape.size(); ++axis) {
    const Dim& stride = operand.strides[axis];
    if (operand.shape[axis] != 1 && (stride == 0 || stride.min() < 0 || !aligned(stride))) return false;
  }
  return operand.has_dense_rows() && aligned(operand.offset) && aligned(operand.shape.back());
}

bool add_term(Plan& plan, const Node& node, const Region& region) {
  const Value x = node.inputs[0];
  Term term{.first_input = plan.inputs.size(), .weights = weights_of(plan, node)};
  if (product(node.inputs[1].shape()) == 0 || !x.dim(-1).is_constant() || x.dtype() != plan.input_type ||
      node.inputs[1].dtype() != plan.weight_type) {
    return false;
  }
  plan.nodes.push_back(&node);
  if (add_concat_parts(plan, node, region)) return true;
  if (!add_operands(plan, term, node, region)) return false;
  // Less than one K step does not repay a second kernel; the portable one reads such rows as they are.
  const bool pointwise = term.taps() == 1;
  if (!term.repack.empty() && pointwise && term.channels() * plan.element_bytes() < 128) return false;
  plan.terms.push_back(std::move(term));
  return true;
}

}  // namespace kiln::cuda::hopper
