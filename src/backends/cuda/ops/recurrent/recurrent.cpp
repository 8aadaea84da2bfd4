// A Recurrent op as one kernel for the whole sequence.
#include <algorithm>

#include "backends/cuda/ops/families.hpp"
#include "ir/recurrence.hpp"
#include "support/format.hpp"
#include "support/numeric.hpp"

namespace kiln::cuda {
namespace {

/// As recurrent.cuh divides the work.
struct RecurrentLayout {
  static constexpr std::int64_t kWarps = 8, kThreads = 32 * kWarps, kSequences = 8, kChunkBytes = 64;
  /// Of a thread's 255 registers. Weights beyond them would spill to memory.
  static constexpr std::int64_t kWeightRegisters = 128;

  explicit RecurrentLayout(const Node& node)
      : gates(gate_count(node.op.as<op::Recurrent>()->cell)),
        padded_hidden(round_up(node.inputs[1].dim(2).value(), 32)),
        element_bytes(static_cast<std::int64_t>(size_of(node.inputs[1].dtype()))),
        directions(node.inputs[1].dim(0).value()),
        batch(node.inputs[0].dim(1)),
        steps(node.inputs[0].dim(0)) {}

  std::int64_t team_blocks(std::int64_t units) const { return padded_hidden / units; }
  std::int64_t jobs(const Bindings& symbols) const {
    return directions * ceil_div(batch.evaluate(symbols), kSequences);
  }
  std::int64_t teams(std::int64_t units, const DeviceProperties& gpu, const Bindings& symbols) const {
    return std::clamp<std::int64_t>(gpu.sm_count / team_blocks(units), 1, std::max<std::int64_t>(jobs(symbols), 1));
  }

  /// The numbers of units a block with which the weights fit in registers, and a team on the GPU.
  Ints fitting_units(const DeviceProperties& gpu) const {
    const std::int64_t chunks = ceil_div(padded_hidden * element_bytes, kChunkBytes * kWarps);
    Ints fitting;
    for (const std::int64_t units : {8, 16, 32}) {
      const std::int64_t rows = round_up(gates * units, element_bytes == 2 ? 16 : 32);
      if (rows * chunks / 2 <= kWeightRegisters && team_blocks(units) <= gpu.sm_count) fitting.push_back(units);
    }
    return fitting;
  }

  std::int64_t gates, padded_hidden, element_bytes, directions;
  Dim batch, steps;
};

/// The hidden units of one block.
struct RecurrentVariant {
  std::int64_t units = 8;

  KILN_ATTRIBUTES(units)
};

/// Defines `name(i, j, ...)` as an element of the operand.
void define_element(Generator& g, std::string_view name, Value value) {
  const Operand operand = strided(value);
  std::vector<std::string> indices, terms;
  for (const Dim& stride : operand.strides) {
    terms.push_back(format("i{} * {}", indices.size(), g.size(stride)));
    indices.push_back(format("int i{}", indices.size()));
  }
  g.config().function(format("{}({})", name, join(indices)), format("({})[{}]", g.input(operand), join(terms, " + ")));
}

}  // namespace

bool fits_recurrent(const Node& node, const DeviceProperties& gpu) {
  const auto is_double = [](Value value) { return value.dtype() == DType::kFloat64; };
  const Dim& hidden = node.inputs[1].dim(2);
  return std::ranges::none_of(node.inputs, is_double) && hidden.is_constant() && hidden != 0 &&
         !RecurrentLayout(node).fitting_units(gpu).empty();
}

Step lower_recurrent(Generator g) {
  const Node& node = g.node();
  const op::Recurrent& recurrent = *node.op.as<op::Recurrent>();
  const RecurrentLayout layout(node);
  g.config().type("Gate", node.inputs[0].dtype());
  g.config().type("T", node.inputs[1].dtype());
  g.config().type("Result", node.output().dtype());
  g.config().constant("kGates", layout.gates);
  g.config().constant("kRectifies", recurrent.cell == RecurrentCell::kRelu);
  g.config().constant("kReverse", recurrent.reverse);
  g.define_size("steps", layout.steps);
  g.define_size("batch", layout.batch);
  g.config().constant("kDirections", layout.directions);
  g.config().constant("kHidden", node.inputs[1].dim(2).value());
  define_element(g, "from_input", node.inputs[0]);
  g.config().function("matrices()", g.input(dense(node.inputs[1])));
  define_element(g, "bias", node.inputs[2]);
  define_element(g, "initial", node.inputs[3]);
  if (node.inputs.size() > 4) {
    define_element(g, "length", node.inputs[4]);
  } else {
    g.config().function("length(int)", g.size(layout.steps));
  }
  g.config().function("result()", g.output(whole(node.output())));

  const auto candidates = [layout, gpu = g.gpu()](const Bindings& symbols) {
    Ints units = layout.fitting_units(gpu);
    std::ranges::stable_sort(units, {}, [&](std::int64_t count) {
      return ceil_div(layout.jobs(symbols), layout.teams(count, gpu, symbols));
    });
    std::vector<RecurrentVariant> variants;
    for (const std::int64_t count : units) variants.push_back({count});
    return variants;
  };
  const auto plan = [layout, gpu = g.gpu()](const RecurrentVariant& variant, const Bindings& symbols) {
    constexpr std::int64_t kThreads = RecurrentLayout::kThreads;
    const std::int64_t rows = (layout.steps * layout.batch).evaluate(symbols) * layout.directions;
    const std::int64_t bytes = rows * layout.padded_hidden * layout.element_bytes;
    const std::int64_t blocks = layout.teams(variant.units, gpu, symbols) * layout.team_blocks(variant.units);
    LaunchShape sequence = launch_over(blocks * kThreads, kThreads);
    sequence.cooperative = true;
    return LaunchPlan{{launch_over(bytes / 16, kThreads), sequence}, static_cast<std::size_t>(bytes)};
  };
  return std::move(g).finish(KernelFamily<RecurrentVariant>{"recurrent/recurrent", candidates, plan});
}

}  // namespace kiln::cuda
