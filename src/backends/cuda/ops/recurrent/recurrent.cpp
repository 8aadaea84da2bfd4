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

/// Defines NAME(i, j, ...) as an element of the operand.
void define_element(Generator& g, std::string_view name, Value value) {
  const Operand operand = strided(value);
  std::vector<std::string> indices, terms;
  for (const Dim& stride : operand.strides) {
    indices.push_back(format("i{}", indices.size()));
    terms.push_back(format("({}) * {}", indices.back(), g.size(stride)));
  }
  g.define(format("{}({})", name, join(indices)), format("({})[{}]", g.input(operand), join(terms, " + ")));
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
  g.define_type("Gate", node.inputs[0].dtype());
  g.define_type("T", node.inputs[1].dtype());
  g.define_type("Result", node.output().dtype());
  g.define("GATES", layout.gates);
  g.define("RECTIFIES", recurrent.cell == RecurrentCell::kRelu);
  g.define("REVERSE", recurrent.reverse);
  g.define("STEPS", layout.steps);
  g.define("BATCH", layout.batch);
  g.define("DIRECTIONS", layout.directions);
  g.define("HIDDEN", node.inputs[1].dim(2));
  define_element(g, "FROM_INPUT", node.inputs[0]);
  g.define("WEIGHTS", g.input(dense(node.inputs[1])));
  define_element(g, "BIAS", node.inputs[2]);
  define_element(g, "INITIAL", node.inputs[3]);
  if (node.inputs.size() > 4) {
    define_element(g, "LENGTH", node.inputs[4]);
  } else {
    g.define("LENGTH(sequence)", layout.steps);
  }
  g.define("RESULT", g.output(whole(node.output())));

  const auto candidates = [layout, gpu = g.gpu()](const Bindings& symbols) {
    Ints units = layout.fitting_units(gpu);
    std::ranges::stable_sort(units, {}, [&](std::int64_t count) {
      return ceil_div(layout.jobs(symbols), layout.teams(count, gpu, symbols));
    });
    std::vector<Ints> variants;
    for (const std::int64_t count : units) variants.push_back({count});
    return variants;
  };
  const auto plan = [layout, gpu = g.gpu()](const Ints& variant, const Bindings& symbols) {
    constexpr std::int64_t kThreads = RecurrentLayout::kThreads;
    const std::int64_t rows = (layout.steps * layout.batch).evaluate(symbols) * layout.directions;
    const std::int64_t bytes = rows * layout.padded_hidden * layout.element_bytes;
    const std::int64_t blocks = layout.teams(variant[0], gpu, symbols) * layout.team_blocks(variant[0]);
    LaunchShape sequence = launch_over(blocks * kThreads, kThreads);
    sequence.cooperative = true;
    return LaunchPlan{{launch_over(bytes / 16, kThreads), sequence}, static_cast<std::size_t>(bytes)};
  };
  return std::move(g).finish({"recurrent/recurrent", {"UNITS"}, candidates, plan});
}

}  // namespace kiln::cuda
