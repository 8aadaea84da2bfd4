#include "random_graphs/generator.hpp"

#include <algorithm>
#include <unordered_set>

namespace kiln::harness {

Generator::Generator(Model& model, DType float_type, std::uint64_t seed, bool exact_inputs)
    : m(model),
      dtype(float_type),
      random_(seed),
      exact_inputs_(exact_inputs),
      is_network_(chance(0.2)),
      most_elements_(is_network_   ? 16000
                     : chance(0.1) ? 40000
                                   : 4000) {}

std::int64_t Generator::between(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
}

bool Generator::chance(double probability) { return static_cast<double>(between(0, 999)) < 1000 * probability; }

Ints Generator::axes_of(Value x) {
  const int first = axis_of(x);
  Ints axes;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis == first || chance(0.3)) axes.push_back(axis);
  }
  return axes;
}

std::int64_t Generator::width() {
  return is_network_ ? one_of({3, 16, 16, 24, 32, 32, 48})
                     : one_of({1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 17, 24, 32, 33, 64});
}

Item Generator::input(const Shape& shape) { return {m.input(dtype, shape, {-2, 2}), exact_inputs_}; }

Value Generator::weight(const Ints& shape, double magnitude) {
  Value& last = weights_[{shape, magnitude}];
  if (!last || chance(0.5)) last = m.weight(dtype, shape, {-magnitude, magnitude});
  return last;
}

Item Generator::partner(Value x) {
  const auto fits = [&](const Item& item) {
    const Shape &own = item.value.shape(), &whole = x.shape();
    const auto broadcasts = [](const Dim& a, const Dim& b) { return a == b || a == 1; };
    return own.size() <= whole.size() && std::equal(own.rbegin(), own.rend(), whole.rbegin(), broadcasts);
  };
  std::vector<Item> earlier = items_;
  std::erase_if(earlier, [&](const Item& item) { return !fits(item); });
  if (!earlier.empty() && chance(0.4)) return earlier[between(0, std::ssize(earlier) - 1)];
  if (x.rank() == 0 || chance(0.25)) return {scalar(m, dtype, number()), true};

  const bool is_input = chance(0.3);
  const Ints axes = is_input && chance(0.5) ? axis_range(0, x.rank()) : chance(0.7) ? Ints{axis_of(x)} : axes_of(x);
  Shape shape(x.rank() - axes[0], 1);
  for (const std::int64_t axis : axes) {
    // An input's dynamic size must be a symbol of its own.
    const Dim& size = x.dim(axis);
    if (size.is_constant() || (is_input && largest_.find(size.symbol_name()))) shape[axis - axes[0]] = size;
  }
  return is_input ? input(loosened(shape)) : Item{weight(static_sizes(shape))};
}

/// Sometimes gives a dynamic size another name, under which it is 1 in some runs and must then broadcast.
Shape Generator::loosened(Shape shape) {
  for (Dim& size : shape) {
    const auto own = runs_.find(size.symbol_name());
    if (own == runs_.end() || !chance(0.3)) continue;
    Ints runs = own->second;
    runs[between(0, 2)] = 1;
    size = dynamic(own->first + std::to_string(runs_.size()), runs);
  }
  return shape;
}

Dim Generator::dynamic(const std::string& name, const Ints& runs) {
  runs_[name] = runs;
  largest_.set(name, *std::max_element(runs.begin(), runs.end()));
  return m.dynamic(name, runs);
}

bool Generator::is_small(Value value) const {
  const std::optional<std::int64_t> count = product(value.shape()).try_evaluate(largest_);
  return value.rank() <= 6 && count && *count <= most_elements_;
}

void Generator::keep(Value value, bool exact) {
  results_.push_back(value);
  if (value.dtype() == dtype && value.rank() > 0 && is_small(value)) items_.push_back({value, exact && exact_inputs_});
}

Shape Generator::first_shape() {
  const auto size = [&](const char* name, double often, const Ints& runs, std::int64_t fixed) {
    return chance(often) ? dynamic(name, runs) : Dim(fixed);
  };
  const std::int64_t longest = most_elements_ > 4000 ? 15 : 6;
  Shape shape = {size("n", 0.5, {between(1, 3), 1, between(0, 1) * 2}, between(1, 3))};
  const std::int64_t spatial_rank = is_network_ ? 2 : one_of({0, 1, 1, 2, 2, 2, 2, 3});
  for (const char* name : {"h", "w", "d"}) {
    if (std::ssize(shape) > spatial_rank) break;
    const std::int64_t most = spatial_rank == 1 ? 4 * longest : spatial_rank == 2 ? longest : 3;
    shape.push_back(size(name, 0.3, {between(1, most), between(1, most), 1}, between(1, most)));
  }
  const std::int64_t room = most_elements_ / product(shape).evaluate(largest_);
  shape.insert(chance(0.5) ? shape.begin() + 1 : shape.end(), std::min(width(), room));
  return shape;
}

void Generator::grow(int steps) {
  const std::vector<Step> families[] = {arithmetic_steps(), movement_steps(), layer_steps(), composite_steps(),
                                        network_steps()};
  items_.push_back(input(first_shape()));
  std::vector<Value> also_outputs;
  for (int done = 0, attempts = 0; done < steps && attempts < 10 * steps; ++attempts) {
    const std::vector<Step>& family = families[is_network_ && chance(0.7) ? 4 : one_of({0, 0, 1, 1, 2, 2, 3})];
    const Step step = family[between(0, std::ssize(family) - 1)];
    const Item x = chance(0.7) ? items_.back() : items_[between(0, std::ssize(items_) - 1)];
    const std::size_t before = results_.size();
    step(*this, x);
    // A twin: the same step on the same operand, with other attributes.
    if (chance(0.15)) step(*this, x);
    if (results_.size() == before) continue;
    ++done;
    if (chance(0.15)) also_outputs.push_back(x.value);
  }

  std::unordered_set<Value> read;
  const auto visit = [&](const auto& self, Value value) -> void {
    for (const Value operand : value.node().inputs) {
      if (read.insert(operand).second) self(self, operand);
    }
  };
  for (const Value value : results_) visit(visit, value);
  for (const Value value : results_) {
    if (!read.contains(value)) m.output(value);
  }
  for (const Value value : also_outputs) m.output(value);
  if (results_.empty()) m.output(items_[0].value);
}

}  // namespace kiln::harness
