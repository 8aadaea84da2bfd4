#include "random_graphs/generator.hpp"

#include <algorithm>
#include <unordered_set>

#include "support/format.hpp"

namespace kiln::harness {
namespace {

Kind kind_at(std::int64_t percentile) {
  using enum Kind;
  constexpr std::pair<std::int64_t, Kind> kEnds[] = {{49, kAny},      {71, kNetwork}, {74, kLargeImage},
                                                     {83, kSequence}, {94, kStream},  {100, kPaddedTokens}};
  return std::ranges::find_if(kEnds, [&](const auto& end) { return percentile < end.first; })->second;
}

bool is_image(Kind kind) { return kind == Kind::kNetwork || kind == Kind::kLargeImage; }
bool is_sequence(Kind kind) { return kind != Kind::kAny && !is_image(kind); }

}  // namespace

Generator::Generator(Model& model, DType float_type, std::uint64_t seed, bool exact_inputs)
    : m(model),
      dtype(float_type),
      random_(seed),
      exact_inputs_(exact_inputs),
      kind_(kind_at(between(0, 99))),
      most_elements_(kind_ == Kind::kLargeImage ? 200000
                     : kind_ != Kind::kAny      ? 16000
                     : chance(0.1)              ? 40000
                                                : 4000) {
  packs_weights = chance(is_sequence(kind_) ? 0.25 : 0.05);
  if (!is_sequence(kind_) || packs_weights || !chance(0.15)) return;
  m.config.weight_precision = one_of({"int4", "int8"});
  allowed_error = m.config.weight_precision == "int4" ? 0.4 : 0.1;
}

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
  if (is_sequence(kind_)) return one_of({16, 24, 32, 33, 64, 64, 96, 128, 128});
  return is_image(kind_) ? one_of({3, 16, 16, 24, 32, 32, 48})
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
    if (own == runs_.end() || is_real || !chance(0.3)) continue;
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

Value Generator::maybe_keep(Value value) {
  if (chance(0.15)) keep(value);
  return value;
}

bool Generator::has_tokens(Value x) const {
  const Value first = items_[0].value;
  return is_sequence(kind_) && x.rank() >= 3 && x.dim(0) == first.dim(0) && x.dim(1) == first.dim(1);
}

Dim Generator::total() {
  if (runs_.contains("total")) return Dim::symbol("total", runs_["total"][0]);
  const Ints &past = runs_.at("past"), &length = runs_.at("length");
  return dynamic("total", {past[1], past[2], past[2] + length[2]});
}

void Generator::carry(Value state, Value next) {
  const std::string name = format("state{}", m.config.state.size());
  m.config.state[state.node().results[0].name] = name;
  m.output(name, next);
}

Shape Generator::first_tokens() {
  const bool is_long = has_long_tokens_ = chance(0.2);
  const std::int64_t batch = is_long ? between(1, 2) : between(1, 3),
                     first = is_long ? between(250, 300) : between(1, 40);
  if (is_long) most_elements_ = 40000;
  const std::int64_t features = is_long ? one_of({16, 32}) : width();
  if (kind_ != Kind::kStream) {
    return {chance(0.5) ? dynamic("n", {batch, 1, 2}) : Dim(batch),
            chance(0.5) ? dynamic("length", {first, between(1, 40), between(1, 20)}) : Dim(first), features};
  }
  // A cache starts with room for 256 positions.
  const Ints lengths = {is_long ? between(250, 257) : first, one_of({1, 1, 2, 5}), one_of({1, 1, 3, 20})};
  past_ = dynamic("past", {0, lengths[0], lengths[0] + lengths[1]});
  return {chance(0.5) ? dynamic("n", {batch, batch, batch}) : Dim(batch), dynamic("length", lengths), features};
}

Shape Generator::first_shape() {
  if (is_sequence(kind_)) return first_tokens();
  if (kind_ == Kind::kLargeImage) return {1, between(38, 45), between(38, 45), one_of({3, 8, 16})};
  const auto size = [&](const char* name, double often, const Ints& runs, std::int64_t fixed) {
    return chance(often) ? dynamic(name, runs) : Dim(fixed);
  };
  const std::int64_t longest = most_elements_ > 4000 ? 15 : 6;
  Shape shape = {size("n", 0.5, {between(1, 3), 1, between(0, 1) * 2}, between(1, 3))};
  const std::int64_t spatial_rank = is_image(kind_) ? 2 : one_of({0, 1, 1, 2, 2, 2, 2, 3});
  for (const char* name : {"h", "w", "d"}) {
    if (std::ssize(shape) > spatial_rank) break;
    const std::int64_t most = spatial_rank == 1 ? 4 * longest : spatial_rank == 2 ? longest : 3;
    shape.push_back(size(name, 0.3, {between(1, most), between(1, most), 1}, between(1, most)));
  }
  const std::int64_t room = most_elements_ / product(shape).evaluate(largest_);
  shape.insert(chance(0.5) ? shape.begin() + 1 : shape.end(), std::min(width(), room));
  return shape;
}

Step Generator::next_step() {
  const auto family = [&]() -> std::vector<Step> (*)() {
    if (kind_ == Kind::kLargeImage) return large_image_steps;
    if (kind_ == Kind::kNetwork && chance(0.7)) return chance(0.4) ? block_steps : network_steps;
    if (kind_ == Kind::kStream && chance(0.5)) return stream_steps;
    if (kind_ == Kind::kPaddedTokens || (is_sequence(kind_) && chance(0.7))) return token_steps;
    return one_of({arithmetic_steps, arithmetic_steps, movement_steps, movement_steps, layer_steps, layer_steps,
                   composite_steps});
  };
  const std::vector<Step> steps = family()();
  return steps[between(0, std::ssize(steps) - 1)];
}

/// What a skipped token gives is not the model's answer, so the model hides it.
void Generator::output(Value value) {
  const bool hides = is_real && has_tokens(value);
  m.output(hides ? where(m, unsqueeze(m, is_real, axis_range(2, value.rank())), value, scalar(m, dtype, 0)) : value);
}

void Generator::grow(int steps) {
  const Value first = items_.emplace_back(input(first_shape())).value;
  if (kind_ == Kind::kLargeImage) steps = std::min(steps, 2);
  if (kind_ == Kind::kPaddedTokens) {
    is_real = cast(m, m.input(one_of({kBool, kI32, kI64}), {first.dim(0), first.dim(1)}, {0, 1}), kBool);
    m.config.padding_mask = "x1";
    keep(project(*this, first, width()));
  }
  std::vector<Value> also_outputs;
  for (int done = 0, attempts = 0; done < steps && attempts < 10 * steps; ++attempts) {
    const Step step = next_step();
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
    if (!read.contains(value)) output(value);
  }
  for (const Value value : also_outputs) output(value);
  if (results_.empty()) m.output(items_[0].value);
}

}  // namespace kiln::harness
