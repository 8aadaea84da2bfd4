// Which kernel runs a node.
#include "backends/cuda/ops/lower.hpp"

#include <algorithm>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/families.hpp"
#include "ir/packed_weights.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

bool works_on_rows(const Node& node) {
  const Op& op = node.op;
  return op.is<op::Softmax>() || op.is<op::Norm>() || op.is<op::Reduce>() || op.is<op::ArgReduce>() ||
         is_global_pool(node);
}

bool is_scatter(const Op& op) { return op.is<op::ScatterElements>() || op.is<op::ScatterND>(); }

/// The axis of the result along which its only large input lies in memory, if that is far from the last one.
std::optional<std::size_t> transposed_axis(const ElementwiseWork& work) {
  constexpr std::int64_t kWorthTiling = 16;
  const Shape& shape = work.output.shape;
  if (work.inputs.empty() || shape.size() < 2) return std::nullopt;
  const Operand input = broadcast_to(work.inputs[0], shape);
  if (input.strides.back() == 0 || input.strides.back().max() < kWorthTiling) return std::nullopt;
  for (std::size_t axis = 0; axis + 1 < shape.size(); ++axis) {
    if (input.strides[axis] == 1 && shape[axis].max() >= kWorthTiling / 2 &&
        product_of(shape, axis + 1).max() >= kWorthTiling)
      return axis;
  }
  return std::nullopt;
}

/// A kernel that writes what the reader `read` gives.
Step write_elements(Generator& g, const Operand& result, int width, const std::string& read) {
  const Dim count = product(result.shape);
  g.define_type("Computed", compute_type(result.dtype()));
  g.define("READ", read);
  g.define("COUNT", count);
  g.define("WIDTH", width);
  g.define_write(compute_type(result.dtype()), result, width);
  // A GPU starts only about one block a nanosecond, which smaller ones would be bound by.
  const auto candidates = [](const Bindings&) { return std::vector<Ints>{{256}}; };
  const auto plan = [count, width](const Ints& variant, const Bindings& symbols) {
    return LaunchPlan{{launch_over(count.evaluate(symbols) / width, variant[0])}};
  };
  return std::move(g).finish({"elementwise/elementwise", {"THREADS"}, candidates, plan});
}

Step write_transposed(Generator& g, const ElementwiseWork& work, std::size_t axis) {
  const Shape& shape = work.output.shape;
  const Operand input = broadcast_to(work.inputs[0], shape);
  std::size_t first = axis;
  while (first > 0 && input.strides[first - 1] == product_of(shape, first, axis + 1)) --first;
  const Dim rows = product_of(shape, first, axis + 1), columns = product_of(shape, axis + 1);
  const Dim tiles = product_of(shape, 0, first) * ceil_div(rows, Dim(32)) * ceil_div(columns, Dim(32));
  g.define_type("Computed", compute_type(work.output.dtype()));
  g.define("READ", g.compute(work, 1));
  g.define("ROWS", rows);
  g.define("COLUMNS", columns);
  g.define_write(compute_type(work.output.dtype()), work.output, 1);
  return std::move(g).finish({"elementwise/transpose",
                              {"THREADS"},
                              [](const Bindings&) { return std::vector<Ints>{{128}}; },
                              [tiles](const Ints& variant, const Bindings& symbols) {
                                return LaunchPlan{{launch_over(tiles.evaluate(symbols) * variant[0], variant[0])}};
                              }});
}

Step lower_work(Generator g, const ElementwiseWork& work) {
  if (const auto axis = transposed_axis(work)) return write_transposed(g, work, *axis);
  const int width = contiguous_width(work.output, vector_limit(work.output.dtype()));
  return write_elements(g, work.output, width, g.compute(work, width));
}

/// Products are left out, as they come with their epilogues.
bool takes_follower(const Node& node) { return works_on_rows(node) || node.op.is<op::Attention>(); }

/// A product, an op along axes or an Attention.
Step lower_heavy(Generator g, const Node& node) {
  if (is_product(node.op)) return is_depthwise(node) ? lower_depthwise(std::move(g)) : lower_product(std::move(g));
  return node.op.is<op::Attention>() ? lower_attention(std::move(g), node) : lower_rows(std::move(g), node);
}

Step lower_followed(const Node& node, Follower follower, const Lowering& lowering, Device& device) {
  const Node& producer = follower.work.inputs[follower.slot].buffer.node();
  Generator g(producer, &lowering, device);
  g.follow_with(node, std::move(follower));
  return lower_heavy(std::move(g), producer);
}

/// Whether input `slot` is a whole buffer, read once and in its own order.
bool reads_in_order(const ElementwiseWork& work, std::size_t slot) {
  const Operand& input = work.inputs[slot];
  const Dim count = product(work.output.shape);
  const auto reads_it = [&](const Operand& other) { return other.buffer == input.buffer; };
  return input.is_dense() && input.offset == 0 && product(input.shape) == count &&
         product(input.buffer.shape()) == count && std::count_if(work.inputs.begin(), work.inputs.end(), reads_it) == 1;
}

bool is_only_reader(const Graph& graph, Value value, const Node& node) {
  const Node* user = graph.only_user(value);
  while (user != nullptr && user->op.is<op::Reshape>()) user = graph.only_user(user->output());
  return user == &node;
}

/// Whether no node before `node` reads `value`, other than to reshape it.
bool is_first_reader(const Lowering& lowering, Value value, const Node& node) {
  const auto users = lowering.graph.users(value);
  return std::all_of(users.begin(), users.end(), [&](const Node* user) {
    return user->position >= node.position || (user->op.is<op::Reshape>() && !lowering.is_needed(user->output()) &&
                                               is_first_reader(lowering, user->output(), node));
  });
}

/// Lowers element-wise `node` as the end of the kernel that computes one of its operands, if there is one to take it.
std::optional<Step> lower_as_follower(const Node& node, const Lowering& lowering, Device& device) {
  const ElementwiseWork work = elementwise_work(node)[0];
  for (std::size_t slot = 0; slot < work.inputs.size(); ++slot) {
    const Value value = work.inputs[slot].buffer;
    if (!takes_follower(value.node()) || !lowering.owns(value.node()) || !reads_in_order(work, slot)) continue;
    const bool alone = is_only_reader(lowering.graph, value, node) && !lowering.is_needed(value);
    if (alone || (lowering.is_needed(value) && is_first_reader(lowering, value, node))) {
      return lower_followed(node, {work, slot, !alone}, lowering, device);
    }
  }
  return std::nullopt;
}

/// Whether the Hopper template may take this product, once it is lowered by itself.
bool may_have_faster_kernel(const Node& node, const Device& device) {
  return device.properties().uses_warpgroups() && !node.op.is<op::ConvTranspose>() && !is_depthwise(node) &&
         !packed_weight_of(node) && uses_tensor_cores(node.inputs[0].dtype(), device.config());
}

/// Kernels whose results only a Concat reads write straight into its result. That pays unless it breaks one copy into
/// many; if it would, this gives nothing.
std::vector<Step> lower_concat_in_place(const Node& node, const Lowering& lowering, Device& device) {
  const std::vector<ElementwiseWork> copies = elementwise_work(node);
  const auto goes_in_place = [&](const ElementwiseWork& copy) {
    const Value value = copy.inputs[0].buffer;
    const Node& producer = value.node();
    const auto shares_it = [&](const ElementwiseWork& other) { return other.inputs[0].buffer == value; };
    return (takes_follower(producer) || (is_product(producer.op) && !may_have_faster_kernel(producer, device))) &&
           lowering.owns(producer) && !lowering.is_needed(value) && is_only_reader(lowering.graph, value, node) &&
           reads_in_order(copy, 0) && std::count_if(copies.begin(), copies.end(), shares_it) == 1;
  };
  const auto in_place = std::count_if(copies.begin(), copies.end(), goes_in_place);
  if (in_place == 0 || in_place + 1 < std::ssize(copies)) return {};
  std::vector<Step> steps;
  for (const ElementwiseWork& copy : copies) {
    steps.push_back(goes_in_place(copy) ? lower_followed(node, {copy}, lowering, device)
                                        : lower_work(Generator(node, &lowering, device), copy));
  }
  return steps;
}

std::optional<std::string> unsuitable_tensor(Value value) {
  if (!has_device_type(value.dtype())) return format("GPU kernels have no type {}", to_string(value.dtype()));
  if (product(value.shape()).min() > kMaxElements)
    return format("GPU kernels take at most {} elements a tensor", kMaxElements);
  return std::nullopt;
}

}  // namespace

std::optional<std::string> declines_layer(const Node& node, const DeviceProperties& gpu) {
  const Op& op = node.op;
  for (const std::vector<Value>& values : {node.inputs, node.outputs()}) {
    for (const Value value : values) {
      if (auto reason = unsuitable_tensor(value)) return reason;
    }
  }
  const Program* program = op.is<op::Map>() ? &op.as<op::Map>()->program : epilogue_of(op);
  if (program != nullptr && !has_device_types(*program)) return "GPU kernels have no 4-bit types or 8-bit floats";
  if (const auto* resize = op.as<op::Resize>()) {
    if (resize->interpolation != Interpolation::kNearest && !is_float(node.output().dtype()))
      return "the GPU interpolates only floats";
  }
  if (op.is<op::Attention>()) {
    if (fits_attention(node)) {
      if (attention_fits_shared_memory(node, gpu)) return std::nullopt;
      return "the fused kernel would need more shared memory than this GPU has";
    }
    return "the fused kernel takes 16- and 32-bit floats, with fixed head sizes that are multiples of 8 up to 256";
  }
  if (op.is<op::Recurrent>()) {
    if (fits_recurrent(node, gpu)) return std::nullopt;
    return "the kernel takes 16- and 32-bit floats, with weights that fit in the GPU's registers";
  }
  if (can_compute(node) || works_on_rows(node) || is_product(op) || is_scatter(op) || op.is<op::Concat>() ||
      op.is<op::Cumulate>() || op.is<op::TopK>() || op.is<op::Random>() || op.is<op::BitCast>() ||
      op.is<op::SelectBoxes>() || op.is<op::Append>() || op.is<op::Sample>()) {
    return std::nullopt;
  }
  return format("there is no GPU kernel for {}", op.name());
}

Step lower_elementwise(const Node& node, const ElementwiseWork& work, Device& device) {
  return lower_work(Generator(node, nullptr, device), work);
}

std::vector<Step> lower_layer(const Node& node, const Lowering& lowering, Device& device) {
  const Op& op = node.op;
  Generator g(node, &lowering, device);
  if (op.is<op::Attention>()) {
    Step attention = lower_attention(std::move(g), node);
    std::optional<Step> operands = lower_operands_together(attention, lowering, device);
    return operands ? std::vector{std::move(*operands), std::move(attention)} : std::vector{std::move(attention)};
  }
  if (is_product(op) || takes_follower(node)) return {lower_heavy(std::move(g), node)};
  if (op.is<op::Recurrent>()) return {lower_recurrent(std::move(g))};
  if (op.is<op::Cumulate>()) return {lower_cumulate(std::move(g))};
  if (op.is<op::TopK>()) return {lower_top_k(std::move(g))};
  if (op.is<op::Random>()) return {lower_random(std::move(g))};
  if (op.is<op::BitCast>()) return {lower_bit_cast(std::move(g))};
  if (op.is<op::SelectBoxes>()) return {lower_select_boxes(std::move(g))};
  if (op.is<op::Sample>()) return {lower_sample(std::move(g))};
  if (op.is<op::Append>()) return {lower_append(std::move(g))};
  const Value result = node.output();
  if (is_scatter(op)) {
    const ElementwiseWork copy{Program::cast(result.dtype(), result.dtype()), {strided(node.inputs[0])}, whole(result)};
    return {lower_elementwise(node, copy, device), lower_scatter(std::move(g))};
  }
  if (is_elementwise(op)) {
    if (std::optional<Step> step = lower_as_follower(node, lowering, device)) return {std::move(*step)};
  }
  if (op.is<op::Concat>()) {
    if (std::vector<Step> steps = lower_concat_in_place(node, lowering, device); !steps.empty()) return steps;
  }
  const std::vector<ElementwiseWork> works = elementwise_work(node);
  if (!works.empty() && !op.is<op::Concat>()) return {lower_work(std::move(g), works[0])};
  if (can_compute(node)) {
    const int limit = size_of(result.dtype()) == 1 ? 16 : vector_limit(result.dtype());
    const int width = width_dividing(result.rank() > 0 ? result.dim(-1) : Dim(1), limit);
    return {write_elements(g, whole(result), width, g.compute(node, width))};
  }
  std::vector<Step> copies;
  for (const ElementwiseWork& work : works) copies.push_back(lower_elementwise(node, work, device));
  return copies;
}

}  // namespace kiln::cuda
