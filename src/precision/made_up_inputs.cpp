#include "precision/made_up_inputs.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ir/compose.hpp"
#include "ir/requirement.hpp"
#include "passes/match.hpp"
#include "precision/id_uses.hpp"
#include "support/format.hpp"
#include "support/hash.hpp"

namespace kiln {
namespace {

const Input* declaration_of(const Graph& graph, std::size_t index, const Config& config) {
  for (std::size_t i = 0; i < config.inputs.size(); ++i) {
    const Input& given = config.inputs[i];
    if (given.name.empty() ? i == index : names_tensor(given.name, graph.inputs()[index].name)) return &given;
  }
  return nullptr;
}

std::optional<ValueRange> range_of_samples(const std::vector<Tensor>& samples) {
  ValueRange range{HUGE_VAL, -HUGE_VAL};
  for (const Tensor& sample : samples) {
    if (!sample.memory().is_host()) continue;
    for (const double element : sample.to_doubles()) {
      if (std::isfinite(element)) range = {std::min(range.low, element), std::max(range.high, element)};
    }
  }
  // Constant samples are there for their shape alone.
  return range.low < range.high ? std::optional(range) : std::nullopt;
}

ValueRange range_of_pixels(const Preprocess& steps) {
  const auto prepared = [&](double pixel) {
    return (pixel * steps.scale - (steps.mean.empty() ? 0 : steps.mean[0])) / (steps.std.empty() ? 1 : steps.std[0]);
  };
  return {std::min(prepared(0), prepared(255)), std::max(prepared(0), prepared(255))};
}

/// Whether integers made from `input` are checked as the model runs, as the mask of a cache that takes no padding is.
bool is_checked_mask(const Graph& graph, Value input) {
  std::vector<bool> follows(graph.value_count());
  follows[input.id()] = true;
  for (const Node* node : graph.nodes()) {
    const auto passes_it_on = [&](Value operand) { return follows[operand.id()] && !is_float(operand.dtype()); };
    if (std::ranges::none_of(node->inputs, passes_it_on)) continue;
    // A model's own assertion stands before an output, or before the condition of another.
    if (requirement_of(*node) && passes_it_on(node->inputs[0]) && node->inputs[0].dtype() != DType::kBool) return true;
    for (const Value result : node->outputs()) follows[result.id()] = true;
  }
  return false;
}

std::optional<ValueRange> known_range(const Graph& graph, std::size_t index, const Config& config, const IdUses& uses) {
  const DType dtype = graph.inputs()[index].value.dtype();
  const Input* declared = declaration_of(graph, index, config);
  if (declared && declared->value_range) return ValueRange{declared->value_range->first, declared->value_range->second};
  if (is_checked_mask(graph, graph.inputs()[index].value)) return ValueRange{1, 1};
  if (uses.table_rows > 0) return std::nullopt;
  if (uses.divides) return ValueRange{1, 8};
  // Short integers are pixels or sound. Long ones are masks, lengths and the like, for which 0 and 1 are safe.
  if (dtype == DType::kBool || (!is_float(dtype) && size_of(dtype) > 2)) return ValueRange{0, 1};
  if (!is_float(dtype)) return ValueRange{lowest_of(dtype), highest_of(dtype)};
  if (config.preprocess && graph.inputs().size() == 1) return range_of_pixels(*config.preprocess);
  return declared ? range_of_samples(declared->samples) : std::nullopt;
}

std::vector<double> made_up_ids(DType dtype, const Ints& shape, std::int64_t rows, const Draw& draw,
                                std::uint64_t seed) {
  rows = static_cast<std::int64_t>(std::min(static_cast<double>(rows), highest_of(dtype)));
  if (draw.ids == Draw::Ids::kSmallest) rows = std::min<std::int64_t>(rows, 2);
  const auto table = static_cast<double>(rows);
  std::vector<double> ids = Input{.shape = shape}.generate(seed)[0].to_doubles();
  if (draw.ids == Draw::Ids::kAsInText) {
    for (double& id : ids) id = std::min(std::floor(std::pow(table + 1, id)), table) - 1;
  } else {
    // The golden ratio spreads any stretch of the walk evenly. It starts at the last row, where tokens get added.
    auto step = static_cast<std::int64_t>(table / std::numbers::phi);
    while (std::gcd(step, rows) != 1) ++step;
    std::int64_t at = draw.round * std::ssize(ids);
    for (double& id : ids) id = static_cast<double>(rows - 1 - at++ % rows * step % rows);
  }
  return ids;
}

double elements_at(std::span<const Dim> shape, const Bindings& sizes) {
  double count = 1;
  for (const Dim& size : shape) count *= static_cast<double>(size.try_evaluate(sizes).value_or(1));
  return count;
}

}  // namespace

MadeUpInputs::MadeUpInputs(const Graph& graph, const Config& config) {
  for (const Port& port : graph.inputs()) {
    const IdUses uses = find_id_uses(graph, port.value);
    inputs_.push_back(
        {port.value.type(), known_range(graph, inputs_.size(), config, uses), uses.table_rows, uses.column_rows});
  }
}

Tensor MadeUpInputs::make(std::size_t input, const Ints& shape, const Draw& draw) const {
  const Known& known = inputs_[input];
  const DType dtype = known.type.dtype;
  const std::uint64_t seed = mix_hash(input, draw.round);
  if (element_count(shape) == 0) return {dtype, shape};
  if (!known.range && known.table_rows > 0) {
    const std::vector<std::int64_t> tables = known.column_rows.empty() ? Ints{known.table_rows} : known.column_rows;
    const Ints column_shape = {element_count(shape) / std::ssize(tables)};
    std::vector<double> ids(element_count(shape));
    for (std::size_t column = 0; column < tables.size(); ++column) {
      const std::vector<double> own = made_up_ids(dtype, column_shape, tables[column], draw, seed + column);
      for (std::size_t row = 0; row < own.size(); ++row) ids[row * tables.size() + column] = own[row];
    }
    return Tensor::from_doubles(dtype, shape, ids);
  }
  const ValueRange range = known.range.value_or(draw.floats);
  if (range.low == range.high) return Tensor::from_doubles(dtype, shape, {range.low});
  Tensor made = Input{.shape = shape, .dtype = dtype, .value_range = {{range.low, range.high}}}.generate(seed)[0];
  if (is_float(dtype) || range.low != 0 || range.high != 1) return made;
  // A mask must let something through, and in every other round it hides nothing.
  std::vector<double> mask = made.to_doubles();
  std::fill_n(mask.begin(), draw.round % 2 == 0 && draw.ids != Draw::Ids::kSmallest ? mask.size() : 1, 1);
  return Tensor::from_doubles(dtype, shape, mask);
}

Feed MadeUpInputs::feed(const Bindings& sizes, const Draw& draw) const {
  Feed feed;
  for (const Known& known : inputs_) feed.push_back(make(feed.size(), evaluate(known.type.shape, sizes), draw));
  return feed;
}

std::int64_t MadeUpInputs::ids_to_cover(std::size_t input) const {
  const Known& known = inputs_[input];
  if (known.range) return 0;
  return known.column_rows.empty() ? known.table_rows
                                   : std::ranges::max(known.column_rows) * std::ssize(known.column_rows);
}

bool MadeUpInputs::has_free_floats() const {
  return std::ranges::any_of(inputs_, [](const Known& known) { return !known.range && known.table_rows == 0; });
}

std::vector<bool> needs_custom_op(const Graph& graph) {
  std::vector<bool> needs(graph.nodes().size());
  const auto follows_one = [&](Value value) -> bool { return needs[value.node().position]; };
  const auto holds_one = [](const auto& inner) {
    return std::ranges::any_of(needs_custom_op(*inner), std::identity());
  };
  for (const Node* node : graph.nodes()) {
    needs[node->position] = node->op.is<op::Opaque>() || std::ranges::any_of(node->inputs, follows_one) ||
                            std::ranges::any_of(subgraphs_of(node->op), holds_one);
  }
  return needs;
}

Value shortened_limit(Builder& b, const op::Loop& loop, Value limit) {
  constexpr double kMostIterations = 4;
  const auto known = b.known_dims(limit);
  const bool is_relied_on =
      loop.carried < std::ssize(loop.results) && known && (*known)[0] == loop.results[loop.carried].shape[0];
  return is_relied_on ? limit : minimum(b, limit, kMostIterations);
}

double work_of(const Node& node, const Bindings& sizes) {
  if (node.results.empty() || node.inputs.empty() || is_view(node.op)) return 0;
  double inner = 0;
  for (const auto& subgraph : subgraphs_of(node.op)) inner += work_of(*subgraph, sizes);
  if (const auto* loop = node.op.as<op::Loop>(); loop && loop->carried < std::ssize(loop->results)) {
    return inner * elements_at(std::span(loop->results[loop->carried].shape).first(1), sizes);
  }
  // An element that goes through memory costs about as much as this many multiplications in a product.
  double terms = 32;
  if (node.op.is<op::MatMul>()) {
    terms += elements_at({&node.inputs[0].dim(-1), 1}, sizes);
  } else if (is_product(node.op)) {
    terms += elements_at(std::span(node.inputs[1].shape()).subspan(1), sizes);
  } else if (node.op.is<op::Recurrent>()) {
    terms += elements_at({&node.inputs[1].dim(1), 1}, sizes);
  } else if (node.op.is<op::Attention>()) {
    terms += 2 * elements_at({&node.inputs[1].dim(1), 1}, sizes);
  }
  return inner + terms * elements_at(node.output().shape(), sizes);
}

double work_of(const Graph& graph, const Bindings& sizes) {
  double work = 0;
  for (const Node* node : graph.nodes()) work += work_of(*node, sizes);
  return work;
}

}  // namespace kiln
