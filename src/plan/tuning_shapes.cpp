#include "plan/tuning_shapes.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <unordered_set>

#include "kiln/error.hpp"
#include "plan/symbols.hpp"
#include "support/numeric.hpp"

namespace kiln {
namespace {

constexpr int kPointsAcrossRange = 5;
constexpr std::size_t kMostTuningShapes = 8;
constexpr std::int64_t kGuessedSize = 16;
/// Corners of a profile can be far larger than anything that is really run. Its `opt` may be all that a GPU takes.
constexpr double kMostTunedElements = 0x1p30, kMostOptimalElements = 0x1p31;

/// A size that overflows breaks the guard.
bool holds_at(const Guard& guard, const Bindings& sizes) {
  try {
    return guard.holds(guard.a.evaluate(sizes), guard.b.evaluate(sizes));
  } catch (const ValueError&) {
    return false;
  }
}

/// Sizes to try in place of `size`, the nearest first: every one nearby, and then ever larger and smaller ones.
Ints sizes_around(std::int64_t size) {
  constexpr std::int64_t kNearby = 512, kLargest = std::int64_t{1} << 30;
  size = std::min(size, kLargest);
  Ints choices;
  for (std::int64_t step = 1; step <= kNearby; ++step) choices.insert(choices.end(), {size + step, size - step});
  for (std::int64_t up = size + kNearby, down = size; up < kLargest || down > 1;) {
    up = std::min(up + up / 8, kLargest);
    down = down * 7 / 8;
    choices.insert(choices.end(), {up, down});
  }
  return choices;
}

/// Moves one symbol of a broken guard, other than the `fixed` ones, to a size that mends it, if there is one.
void mend(const Guard& guard, Bindings& sizes, const Bindings& fixed) {
  SymbolSet involved;
  add_symbols(Shape{guard.a, guard.b}, involved);
  for (const auto& [name, symbol] : involved) {
    if (fixed.find(name)) continue;
    const std::int64_t before = symbol.evaluate(sizes);
    Ints choices = sizes_around(before);
    for (const Dim& side : {guard.b, guard.a}) {
      if (side.is_constant() || !side.symbol_name().empty()) choices.insert(choices.begin(), side.evaluate(sizes));
    }
    for (const std::int64_t choice : choices) {
      if (choice < std::max<std::int64_t>(symbol.min(), 1) || choice > symbol.max()) continue;
      sizes.set(name, choice);
      if (holds_at(guard, sizes)) return;
    }
    sizes.set(name, before);
  }
}

/// Whether all of them hold in the end.
bool satisfy(std::span<const Guard> guards, Bindings& sizes, const Bindings& fixed = {}) {
  constexpr int kRounds = 4;
  const auto holds = [&](const Guard& guard) { return holds_at(guard, sizes); };
  for (int round = 0; round < kRounds; ++round) {
    if (std::ranges::all_of(guards, holds)) return true;
    for (const Guard& guard : guards) {
      if (!holds(guard)) mend(guard, sizes, fixed);
    }
  }
  return std::ranges::all_of(guards, holds);
}

class Constraints {
 public:
  explicit Constraints(const Graph& graph) { add(graph); }

  SymbolSet symbols;
  /// The branches that sizes choose between. No shape suits both, so each has constraints of its own.
  std::vector<const Graph*> alternatives;

  /// Moves `sizes` to where the model runs. Whether it then does, and is small enough to time.
  bool repair(Bindings& sizes, double most_elements = kMostTunedElements) const {
    return satisfy(with_guards(sizes_at_least(0)), sizes) && is_small(sizes, most_elements);
  }

  /// Leaves the `fixed` sizes alone, and moves the others to where no tensor is empty or huge, if it can.
  void improve(Bindings& sizes, const Bindings& fixed) const {
    Bindings better = sizes;
    for (bool shrunk = true; shrunk && !is_small(better);) shrunk = halve(better, fixed);
    if (satisfy(with_guards(sizes_at_least(1)), better, fixed)) sizes = std::move(better);
  }

  /// Kernels are chosen even for sizes that break a guard, but cannot be for a negative size.
  void make_natural(Bindings& sizes) const { satisfy(sizes_at_least(0), sizes); }

  const std::vector<Shape>& dynamic_shapes() const { return dynamic_shapes_; }

 private:
  void add(const Graph& graph) {
    for (const Guard& guard : graph.guards()) add_symbols(Shape{guard.a, guard.b}, symbols);
    guards_.insert(guards_.end(), graph.guards().begin(), graph.guards().end());
    for (const Node* node : graph.nodes()) {
      add_symbols(dims_in(node->op), symbols);
      const bool is_choice = node->op.is<op::If>() && node->inputs[0].as<op::Dims>() != nullptr;
      for (const auto& subgraph : subgraphs_of(node->op)) {
        is_choice ? alternatives.push_back(subgraph.get()) : add(*subgraph);
      }
      for (const Value result : node->outputs()) {
        if (is_static(result.shape())) continue;
        dynamic_shapes_.push_back(result.shape());
        for (const Dim& size : result.shape()) {
          if (size.is_constant() || !seen_.insert(size).second) continue;
          dynamic_sizes_.push_back(size);
          add_symbols({&size, 1}, symbols);
        }
      }
    }
  }

  std::vector<Guard> sizes_at_least(std::int64_t least) const {
    std::vector<Guard> guards;
    for (const Dim& size : dynamic_sizes_) guards.push_back({Relation::kLessEqual, least, size});
    return guards;
  }

  std::vector<Guard> with_guards(std::vector<Guard> guards) const {
    guards.insert(guards.end(), guards_.begin(), guards_.end());
    return guards;
  }

  bool is_small(const Bindings& sizes, double most_elements = kMostTunedElements) const {
    try {
      return std::ranges::all_of(dynamic_shapes_, [&](const Shape& shape) {
        double elements = 1;
        for (const Dim& dim : shape) elements *= static_cast<double>(dim.evaluate(sizes));
        return elements <= most_elements;
      });
    } catch (const ValueError&) {
      return false;
    }
  }

  /// Whether any size could still shrink.
  bool halve(Bindings& sizes, const Bindings& fixed) const {
    const Bindings before = sizes;
    for (const auto& [name, symbol] : symbols) {
      const std::int64_t size = symbol.evaluate(sizes);
      if (size > 1 && !fixed.find(name)) sizes.set(name, std::max(size / 2, symbol.min()));
    }
    return sizes != before;
  }

  std::vector<Guard> guards_;
  std::vector<Shape> dynamic_shapes_;
  Shape dynamic_sizes_;
  std::unordered_set<Dim> seen_;
};

/// Whether each of the alternatives, and each of theirs, can run at `sizes` or near them.
bool can_repair_alternatives(const Constraints& outer, const Bindings& sizes) {
  return std::ranges::all_of(outer.alternatives, [&](const Graph* branch) {
    const Constraints inner(*branch);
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

Bindings optimal_sizes(const Graph& graph, const std::vector<Bindings>& preferred, const Constraints& constraints) {
  const Bindings given = preferred.empty() ? Bindings() : preferred[0];
  Bindings sizes = given;
  for (const Port& port : graph.inputs()) {
    for (int axis = 0; axis < port.value.rank(); ++axis) {
      const std::string_view name = port.value.dim(axis).symbol_name();
      if (!name.empty() && !sizes.find(name)) sizes.set(name, usual_size(port, axis));
    }
  }
  for (const auto& [name, symbol] : constraints.symbols) {
    if (!sizes.find(name)) sizes.set(name, std::clamp(kGuessedSize, symbol.min(), symbol.max()));
  }
  constraints.improve(sizes, given);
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
  const Constraints constraints(*model.graph);
  Bindings optimal = optimal_sizes(*model.graph, model.preferred_shapes, constraints);
  if (!constraints.repair(optimal, kMostOptimalElements)) {
    constraints.make_natural(optimal);
    return {{optimal}, false, false};
  }

  TuningShapes chosen{{optimal}, true, can_repair_alternatives(constraints, optimal)};
  const auto offer = [&](Bindings sizes) {
    if (chosen.shapes.size() == kMostTuningShapes || sizes == optimal || !constraints.repair(sizes)) return;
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

std::optional<Bindings> sizes_of_one_token(const Model& model, const StateLayout& state, const Bindings& optimal) {
  if (!state.decoder) return std::nullopt;
  const Dim& tokens = model.graph->inputs()[state.decoder->tokens].value.dim(1);
  Bindings sizes = optimal, fixed;
  if (!tokens.is_constant() && tokens.min() <= 1) {
    for (Bindings* each : {&sizes, &fixed}) each->set(tokens.symbol_name(), 1);
  }
  const Constraints constraints(*model.graph);
  constraints.improve(sizes, fixed);
  return constraints.repair(sizes) ? std::optional(sizes) : std::nullopt;
}

std::vector<Bindings> shapes_for_subgraph(const Graph& subgraph, const std::vector<Bindings>& outer) {
  const Constraints constraints(subgraph);
  std::vector<Bindings> shapes;
  for (Bindings sizes : outer) {
    const bool suits = constraints.repair(sizes) && can_repair_alternatives(constraints, sizes);
    if (suits && std::ranges::count(shapes, sizes) == 0) shapes.push_back(std::move(sizes));
  }
  if (shapes.empty()) constraints.make_natural(shapes.emplace_back(outer.at(0)));
  return shapes;
}

std::optional<Bindings> choose_small_sizes(const Graph& graph, const std::vector<Bindings>& preferred,
                                           std::int64_t longest) {
  const Constraints constraints(graph);
  Bindings optimal = optimal_sizes(graph, preferred, constraints);
  const bool is_runnable = constraints.repair(optimal);
  const auto is_emptied = [&](const Shape& shape, const Bindings& sizes) {
    return product(shape).evaluate(sizes) == 0 && (!is_runnable || product(shape).evaluate(optimal) > 0);
  };
  // A batch is on the first axis, and may be 1. Sound needs thousands of samples before it gives one frame.
  for (std::int64_t most = longest; most <= 1 << 16; most *= 2) {
    Bindings sizes = optimal;
    for (const Port& port : graph.inputs()) {
      for (int axis = 0; axis < port.value.rank(); ++axis) {
        const Dim& symbol = port.value.dim(axis);
        if (symbol.is_constant()) continue;
        std::int64_t size = axis == 0 && port.value.rank() > 1 ? ceil_div(most, 512) : most;
        if (is_runnable) size = std::min(size, symbol.evaluate(sizes));
        sizes.set(symbol.symbol_name(), std::clamp(size, symbol.min(), symbol.max()));
      }
    }
    const auto empties = [&](const Shape& shape) { return is_emptied(shape, sizes); };
    if (constraints.repair(sizes) && std::ranges::none_of(constraints.dynamic_shapes(), empties)) return sizes;
  }
  return is_runnable ? std::optional(optimal) : std::nullopt;
}

}  // namespace kiln
