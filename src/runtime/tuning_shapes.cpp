#include "runtime/tuning_shapes.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "runtime/symbols.hpp"

namespace kiln {
namespace {

constexpr int kPointsAcrossRange = 5;
constexpr std::size_t kMostTuningShapes = 8;
constexpr std::int64_t kGuessedSize = 16;
/// Corners of a profile can be far larger than anything that is really run.
constexpr double kMostTunedElements = 1 << 30;

struct Constraints {
  SymbolSet symbols;
  std::vector<const Guard*> guards;
  std::vector<Shape> dynamic_shapes;
  /// The branches that sizes choose between. No shape suits both, so each has constraints of its own.
  std::vector<const Graph*> alternatives;

  void add(const Graph& graph) {
    for (const Guard& guard : graph.guards()) guards.push_back(&guard);
    for (const Node* node : graph.nodes()) {
      symbols.merge(symbols_of(*node));
      const bool is_choice = node->op.is<op::If>() && node->inputs[0].as<op::Dims>() != nullptr;
      for (const auto& subgraph : subgraphs_of(node->op)) {
        is_choice ? alternatives.push_back(subgraph.get()) : add(*subgraph);
      }
      for (const Value result : node->outputs()) {
        if (!is_static(result.shape())) dynamic_shapes.push_back(result.shape());
      }
    }
    for (const Guard* guard : guards) add_symbols(Shape{guard->a, guard->b}, symbols);
  }

  static bool holds(const Guard& guard, const Bindings& sizes) {
    return guard.holds(guard.a.evaluate(sizes), guard.b.evaluate(sizes));
  }

  bool accept(const Bindings& sizes) const {
    const auto is_sane = [&](const Shape& shape) {
      double elements = 1;
      for (const Dim& dim : shape)
        elements = std::min(elements, kMostTunedElements + 1) * static_cast<double>(dim.evaluate(sizes));
      return elements >= 0 && elements <= kMostTunedElements;
    };
    return std::ranges::all_of(guards, [&](const Guard* guard) { return holds(*guard, sizes); }) &&
           std::ranges::all_of(dynamic_shapes, is_sane);
  }

  /// Moves one symbol of a broken guard to a nearby size that mends it, if there is one.
  static void mend(const Guard& guard, Bindings& sizes) {
    SymbolSet involved;
    add_symbols(Shape{guard.a, guard.b}, involved);
    for (const auto& [name, symbol] : involved) {
      const std::int64_t before = symbol.evaluate(sizes);
      Ints choices{guard.a.evaluate(sizes), guard.b.evaluate(sizes)};
      for (std::int64_t step = 1; step <= 64; ++step) choices.insert(choices.end(), {before + step, before - step});
      for (const std::int64_t choice : choices) {
        if (choice < std::max<std::int64_t>(symbol.min(), 1) || choice > symbol.max()) continue;
        sizes.set(name, choice);
        if (holds(guard, sizes)) return;
      }
      sizes.set(name, before);
    }
  }

  bool repair(Bindings& sizes) const {
    for (int round = 0; round < 3 && !accept(sizes); ++round) {
      for (const Guard* guard : guards) {
        if (!holds(*guard, sizes)) mend(*guard, sizes);
      }
    }
    return accept(sizes);
  }
};

/// Whether each of the alternatives, and each of theirs, can run at `sizes` or near them.
bool can_repair_alternatives(const Constraints& outer, const Bindings& sizes) {
  return std::ranges::all_of(outer.alternatives, [&](const Graph* branch) {
    Constraints inner;
    inner.add(*branch);
    Bindings near = sizes;
    return inner.repair(near) && can_repair_alternatives(inner, near);
  });
}

bool is_bounded(const Dim& symbol) { return symbol.max() != Dim::kUnbounded; }

/// Midway through a range; without one, a batch of 1, an image side of 224, or a length of 128.
std::int64_t usual_size(const Port& port, int axis) {
  const Dim& symbol = port.value.dim(axis);
  if (is_bounded(symbol)) return std::midpoint(symbol.max(), symbol.min());
  const Shape& shape = port.value.shape();
  const bool is_image =
      shape.size() == 4 && std::ranges::count_if(shape, [](const Dim& dim) { return !dim.is_constant(); }) > 2;
  return std::max<std::int64_t>(symbol.min(), axis == 0                                                    ? 1
                                              : is_image || port.format == "nchw" || port.format == "nhwc" ? 224
                                                                                                           : 128);
}

Bindings optimal_sizes(const Model& model, const Constraints& constraints) {
  Bindings sizes = model.preferred_shapes.empty() ? Bindings() : model.preferred_shapes[0];
  for (const Port& port : model.graph->inputs()) {
    for (int axis = 0; axis < port.value.rank(); ++axis) {
      const std::string_view name = port.value.dim(axis).symbol_name();
      if (!name.empty() && !sizes.find(name)) sizes.set(name, usual_size(port, axis));
    }
  }
  for (const auto& [name, symbol] : constraints.symbols) {
    if (!sizes.find(name)) sizes.set(name, std::clamp(kGuessedSize, symbol.min(), symbol.max()));
  }
  return sizes;
}

/// The ends of a range, and powers of two evenly between them.
std::int64_t point_in_range(const Dim& symbol, int point) {
  const std::int64_t low = std::min(std::max<std::int64_t>(symbol.min(), 1), symbol.max());
  if (point == 0 || low == 0) return low;
  if (point == kPointsAcrossRange - 1) return symbol.max();
  const double share = static_cast<double>(point) / (kPointsAcrossRange - 1);
  const double power = std::lerp(std::log2(low), std::log2(symbol.max()), share);
  return std::clamp(std::int64_t{1} << std::min<std::int64_t>(std::llround(power), 62), low, symbol.max());
}

}  // namespace

TuningShapes choose_tuning_shapes(const Model& model) {
  Constraints constraints;
  constraints.add(*model.graph);
  Bindings optimal = optimal_sizes(model, constraints);
  if (!constraints.repair(optimal)) return {{optimal}, false, false};

  TuningShapes chosen{{optimal}, true, can_repair_alternatives(constraints, optimal)};
  const auto offer = [&](Bindings sizes) {
    if (chosen.shapes.size() == kMostTuningShapes || !constraints.repair(sizes)) return;
    if (std::ranges::count(chosen.shapes, sizes) == 0) chosen.shapes.push_back(std::move(sizes));
  };
  for (const Bindings& sample : model.preferred_shapes) {
    Bindings sizes = optimal;
    for (const auto& [name, size] : sample.entries()) sizes.set(name, size);
    offer(std::move(sizes));
  }
  for (int point = 0; point < kPointsAcrossRange; ++point) {
    Bindings sizes = optimal;
    for (const auto& [name, symbol] : input_symbols(*model.graph)) {
      if (is_bounded(symbol)) sizes.set(name, point_in_range(symbol, point));
    }
    offer(std::move(sizes));
  }
  return chosen;
}

std::vector<Bindings> shapes_for_subgraph(const Graph& subgraph, const std::vector<Bindings>& outer) {
  Constraints constraints;
  constraints.add(subgraph);
  std::vector<Bindings> shapes;
  for (Bindings sizes : outer) {
    const bool suits = constraints.repair(sizes) && can_repair_alternatives(constraints, sizes);
    if (suits && std::ranges::count(shapes, sizes) == 0) shapes.push_back(std::move(sizes));
  }
  return shapes.empty() ? outer : shapes;
}

}  // namespace kiln
