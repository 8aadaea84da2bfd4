#include "backends/cuda/ops/lower.hpp"

#include <algorithm>

#include "backends/cuda/jit/codegen.hpp"
#include "backends/cuda/ops/elementwise/excite.hpp"
#include "backends/cuda/ops/families.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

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
  g.config().type("Computed", compute_type(result.dtype()));
  g.name_reader("read", read);
  g.define_kept_size("count", count);
  g.config().constant("kWidth", width);
  g.define_write(compute_type(result.dtype()), result, width);
  const auto plan = [count, width](std::int64_t threads, const Bindings& symbols) {
    return LaunchPlan{{launch_over(count.evaluate(symbols) / width, threads)}};
  };
  // A GPU starts only about one block a nanosecond, which smaller ones would be bound by.
  return std::move(g).finish(untuned_family("elementwise/elementwise", 256, plan));
}

Step write_transposed(Generator& g, const ElementwiseWork& work, std::size_t axis) {
  const Shape& shape = work.output.shape;
  const Operand input = broadcast_to(work.inputs[0], shape);
  std::size_t first = axis;
  while (first > 0 && input.strides[first - 1] == product_of(shape, first, axis + 1)) --first;
  const Dim rows = product_of(shape, first, axis + 1), columns = product_of(shape, axis + 1);
  const Dim tiles = product_of(shape, 0, first) * ceil_div(rows, Dim(32)) * ceil_div(columns, Dim(32));
  g.config().type("Computed", compute_type(work.output.dtype()));
  g.name_reader("read", g.compute(work, 1));
  g.define_size("rows", rows);
  g.define_size("columns", columns);
  g.define_write(compute_type(work.output.dtype()), work.output, 1);
  const auto plan = [tiles](std::int64_t threads, const Bindings& symbols) {
    return LaunchPlan{{launch_over(tiles.evaluate(symbols) * threads, threads)}};
  };
  return std::move(g).finish(untuned_family("elementwise/transpose", 128, plan));
}

Step lower_work(Generator g, const ElementwiseWork& work) {
  if (const auto axis = transposed_axis(work)) return write_transposed(g, work, *axis);
  const int width = contiguous_width(work.output, vector_limit(work.output.dtype()));
  return write_elements(g, work.output, width, g.compute(work, width));
}

/// A product, an op along axes or an Attention.
Step lower_heavy(Generator g, const Node& node) {
  if (is_product(node.op)) return is_depthwise(node) ? lower_depthwise(std::move(g)) : lower_product(std::move(g));
  return node.op.is<op::Attention>() ? lower_attention(std::move(g), node) : lower_rows(std::move(g), node);
}

/// The kernel that computes operand `slot` of the root's `work`, and ends by doing that work.
Step lower_followed(const ElementwiseWork& work, std::size_t slot, const RegionJob& job) {
  const Value value = work.inputs[slot].buffer;
  Generator g(value.node(), job);
  g.follow_with(job.region.root(), {work, slot, job.lowering.is_needed(value)});
  return lower_heavy(std::move(g), value.node());
}

/// A step for each part: the kernel that makes it, if that is in the region, and else a copy.
std::vector<Step> lower_concat_parts(const RegionJob& job, hopper::Products& wgmma) {
  std::vector<Step> steps;
  for (const ElementwiseWork& copy : elementwise_work(job.region.root())) {
    const Node& producer = copy.inputs[0].buffer.node();
    if (!job.region.has(producer, DevicePass::kConcatOutputFusion)) {
      steps.push_back(lower_elementwise(copy, job));
    } else if (std::optional<Step> step = wgmma.lower(producer, job)) {
      steps.push_back(std::move(*step));
    } else {
      steps.push_back(lower_followed(copy, 0, job));
    }
  }
  return steps;
}

/// The kernels that an FP8 build needs: those that multiply, convert or only move elements.
bool takes_fp8(const Node& node, const DeviceProperties& gpu) {
  return gpu.has_fp8() && (is_product(node.op) || (can_compute(node) && !node.op.is<op::Unpack>()));
}

std::optional<std::string> unsuitable_tensor(Value value, bool may_be_fp8) {
  if (!has_device_type(value.dtype()) && !(may_be_fp8 && is_fp8(value.dtype())))
    return format("GPU kernels have no type {}", to_string(value.dtype()));
  if (product(value.shape()).min() > kMaxElements)
    return format("GPU kernels take at most {} elements a tensor", kMaxElements);
  return std::nullopt;
}

}  // namespace

bool works_on_rows(const Node& node) {
  const Op& op = node.op;
  return op.is<op::Softmax>() || op.is<op::Norm>() || op.is<op::Reduce>() || op.is<op::ArgReduce>() ||
         is_global_pool(node);
}

std::optional<std::string> declines_layer(const Node& node, const DeviceProperties& gpu) {
  const Op& op = node.op;
  for (const std::vector<Value>& values : {node.inputs, node.outputs()}) {
    for (const Value value : values) {
      if (auto reason = unsuitable_tensor(value, takes_fp8(node, gpu))) return reason;
    }
  }
  const Program* program = op.is<op::Map>() ? &op.as<op::Map>()->program : epilogue_of(op);
  if (program != nullptr && !has_device_types(*program)) return "GPU kernels have no 4-bit types or 8-bit floats";
  const auto rounds_to_fp8 = [](const Instruction& step) { return is_fp8(step.type); };
  if (program != nullptr && !gpu.has_fp8() && std::ranges::any_of(program->code, rounds_to_fp8)) {
    return "this GPU has no 8-bit floats";
  }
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

Step lower_elementwise(const ElementwiseWork& work, const RegionJob& job) {
  return lower_work(Generator(job.region.root(), job), work);
}

Step lower_gemm(const Node& node, const RegionJob& job, hopper::Products& wgmma) {
  const std::optional<hopper::Plan> plan = hopper::make_plan(node, {job.region, job.lowering, job.device});
  return plan ? wgmma.lower(*plan, job) : lower_heavy(Generator(node, job), node);
}

std::vector<Step> lower_region(const RegionJob& job, hopper::Products& wgmma) {
  const Node& node = job.region.root();
  const Op& op = node.op;
  if (std::optional<Step> step = wgmma.lower(node, job)) return {std::move(*step)};
  Generator g(node, job);
  if (job.region.fused_into(node, DevicePass::kExcitationFusion)) return {lower_excitation(std::move(g))};
  if (job.region.fused_into(node, DevicePass::kAppendFusion)) {
    return {lower_attention_operands(job), lower_attention(std::move(g), node)};
  }
  if (is_product(op) || works_on_rows(node) || op.is<op::Attention>()) return {lower_heavy(std::move(g), node)};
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
    return {lower_elementwise(copy, job), lower_scatter(std::move(g))};
  }
  if (op.is<op::Concat>()) {
    const bool is_by_parts = !can_compute(node) || job.region.fused_into(node, DevicePass::kConcatOutputFusion);
    if (is_by_parts) return lower_concat_parts(job, wgmma);
  } else if (const std::vector<ElementwiseWork> works = elementwise_work(node); !works.empty()) {
    const Node* followed = job.region.fused_into(node, DevicePass::kFollowerFusion);
    if (followed == nullptr) return {lower_work(std::move(g), works[0])};
    const std::vector<Operand>& inputs = works[0].inputs;
    const auto slot = std::ranges::find(inputs, followed->output(), &Operand::buffer) - inputs.begin();
    return {lower_followed(works[0], static_cast<std::size_t>(slot), job)};
  }
  const int limit = size_of(result.dtype()) == 1 ? 16 : vector_limit(result.dtype());
  const int width = width_dividing(result.rank() > 0 ? result.dim(-1) : Dim(1), limit);
  return {write_elements(g, whole(result), width, g.compute(node, width))};
}

}  // namespace kiln::cuda
