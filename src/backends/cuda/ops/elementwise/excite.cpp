#include "backends/cuda/ops/elementwise/excite.hpp"

#include <algorithm>
#include <bit>

#include "backends/cuda/jit/codegen.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// A block takes `slice` channels, and the GPU is filled with `blocks` for each SM.
struct ExciteVariant {
  std::int64_t threads = 512, slice = 64, blocks = 1;

  KILN_ATTRIBUTES(threads, slice, blocks)
};

/// Defines `name(i, sum, result)`: the epilogue of a dense layer, for one element.
void define_finish(Generator& g, std::string_view name, const Node& layer) {
  g.take_over(layer);
  const Program& epilogue = *epilogue_of(layer.op);
  std::vector<DType> types = {DType::kFloat32};
  std::string body;
  for (const Value operand : std::span(layer.inputs).subspan(2)) {
    body += format("    {0} x{1}[1];\n    {2}(i, x{1});\n", device_type(compute_type(operand.dtype())), types.size(),
                   g.read(broadcast_to(strided(operand), layer.output().shape()), 1));
    types.push_back(operand.dtype());
  }
  const std::string call = g.call_program(epilogue.empty() ? Program::cast(types[0], types[0]) : epilogue, types);
  g.config().append(
      format("  DEV void {}(u32 i, const f32* x0, f32* y) const {{\n{}    constexpr int j = 0;\n    {}{}  }}\n", name,
             body, call, g.round_result(layer, 1)));
}

/// The root's work, with the gate as the value that the kernel computes.
void define_gated_write(Generator& g, Value gate, int width) {
  const ElementwiseWork work = elementwise_work(g.node())[0];
  Program program;
  const int computed = program.input(0, DType::kFloat32);
  std::vector<Operand> others;
  std::vector<int> arguments;
  for (const Operand& input : work.inputs) {
    if (input.buffer != gate) others.push_back(input);
    arguments.push_back(input.buffer == gate ? computed
                                             : program.input(static_cast<int>(others.size()), input.dtype()));
  }
  const int last = program.call(work.program, arguments);
  if (last + 1 != std::ssize(program.code)) program.code.push_back(Instruction(program.code[last]));
  g.define_write(DType::kFloat32, std::move(program), std::move(others), work.output, width);
}

}  // namespace

std::optional<Operand> dense_weights(const Node& node) {
  if (!is_product(node.op) || !node.inputs[1].constant()) return std::nullopt;
  const auto is_real = [](Value value) { return is_half(value.dtype()) || value.dtype() == DType::kFloat32; };
  const Value x = node.inputs[0], weights = node.inputs[1], y = node.output();
  if (!is_real(x) || !is_real(y) || product(weights.shape()) == 0) return std::nullopt;
  if (const auto* matmul = node.op.as<op::MatMul>()) {
    if (weights.rank() != 2) return std::nullopt;
    return matmul->transpose_b ? whole(weights) : whole(weights).transposed({1, 0});
  }
  const auto* conv = node.op.as<op::Conv>();
  const auto is_one_pixel = [](Value image) { return product_of(image.shape(), 1) == image.dim(-1); };
  if (conv == nullptr || conv->groups != 1 || !is_one_pixel(x) || !is_one_pixel(weights) || !is_one_pixel(y) ||
      std::ranges::count(conv->window.pads_begin, Dim(0)) != x.rank() - 2) {
    return std::nullopt;
  }
  return whole(weights).reshaped({weights.dim(0), weights.dim(-1)});
}

Step lower_excitation(Generator g) {
  const Value result = g.node().output();
  const Node& gating = *g.region().fused_into(g.node(), DevicePass::kExcitationFusion);
  const Node& squeezing = *g.region().fused_into(gating, DevicePass::kExcitationFusion);
  const Operand squeezing_weights = dense_weights(squeezing).value();
  const Dim& images = result.dim(0);
  const Dim pixels = product_of(result.shape(), 1, result.shape().size() - 1);
  const std::int64_t channels = result.dim(-1).value();
  const int width = width_dividing(channels, vector_limit(result.dtype()));
  const int input_width = width_dividing(squeezing_weights.shape[1], vector_limit(squeezing_weights.dtype()));
  g.config().constant("kChannels", channels);
  g.config().constant("kHidden", squeezing_weights.shape[0].value());
  g.config().constant("kInputs", squeezing_weights.shape[1].value());
  g.config().constant("kWidth", width);
  g.config().constant("kInputWidth", input_width);
  g.define_size("pixels", pixels);
  g.name_reader("means", g.read(strided(squeezing.inputs[0]), input_width));
  g.name_reader("squeezing_weights", g.read(squeezing_weights, input_width));
  g.name_reader("gating_weights", g.read(dense_weights(gating).value(), 1));
  define_finish(g, "finish_squeezing", squeezing);
  define_finish(g, "finish_gating", gating);
  define_gated_write(g, gating.output(), width);

  const std::int64_t sm_count = g.gpu().sm_count;
  const auto candidates = [=](const Bindings& symbols) {
    const auto all = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(channels));
    std::vector<ExciteVariant> variants = {{512, std::min<std::int64_t>(all, 64), 1}};
    if (all > 64) variants.push_back({512, std::min<std::int64_t>(all, 256), 1});
    if (images.evaluate(symbols) * ceil_div(channels, 64) > sm_count) std::ranges::reverse(variants);
    if (product(result.shape()).evaluate(symbols) >= 1 << 21) variants.push_back({256, variants[0].slice, 3});
    return variants;
  };
  const auto plan = [=](const ExciteVariant& variant, const Bindings& symbols) {
    const std::int64_t blocks = images.evaluate(symbols) * ceil_div(channels, variant.slice);
    const std::int64_t turns = ceil_div(pixels.evaluate(symbols), variant.threads / (variant.slice / width));
    LaunchShape shape = launch_over(blocks * variant.threads, variant.threads);
    shape.grid[1] = static_cast<unsigned>(
        std::max<std::int64_t>(std::min(variant.blocks * sm_count / std::max<std::int64_t>(blocks, 1), turns), 1));
    return LaunchPlan{{shape}};
  };
  return std::move(g).finish(KernelFamily<ExciteVariant>{"elementwise/excite", candidates, plan});
}

}  // namespace kiln::cuda
