#include "readers/dataflow/call.hpp"
#include <algorithm>
#include "ir/limits.hpp"

namespace kiln::dataflow {

Value Call::operator[](std::size_t operand) const {
  if (!optional(operand)) refuse("it lacks operand {}", operand);
  return optional(operand);
}

Value Call::optional(std::size_t operand) const {
  return operand < operands_.size() && !operands_[operand].empty() ? operands_[operand][0] : Value();
}

Values Call::list(std::size_t operand) const { return operand < operands_.size() ? operands_[operand] : Values(); }

Values Call::operands() const {
  Values values;
  for (const Values& operand : operands_) values.insert(values.end(), operand.begin(), operand.end());
  return values;
}

Values Call::all() const {
  Values values = operands();
  if (values.empty()) refuse("it has no operands");
  return values;
}

const Attribute* Call::find(std::string_view names) const {
  for (const std::string_view name : words(names, '|')) {
    const auto found = operation_.attributes.find(name);
    if (found != operation_.attributes.end()) return &found->second;
  }
  return nullptr;
}

const Attribute* Call::find_number(std::string_view names, bool required) const {
  const Attribute* attribute = find(names);
  if (!attribute && required) refuse("it lacks the attribute '{}'", words(names, '|')[0]);
  if (attribute && attribute->reals.size() != 1) refuse("its attribute '{}' is not one number", words(names, '|')[0]);
  return attribute;
}

std::string Call::text(std::string_view names, std::string_view fallback) const {
  const Attribute* attribute = find(names);
  return attribute ? attribute->text : std::string(fallback);
}

int Call::choice(std::string_view names, std::string_view choices) const {
  const std::vector<std::string_view> known = words(choices, '|');
  const auto found = std::ranges::find(known, text(names, known[0]));
  if (found == known.end()) unsupported(format("{} '{}'", words(names, '|')[0], text(names)));
  return static_cast<int>(found - known.begin());
}

std::int64_t Call::integer(std::string_view names, std::optional<std::int64_t> fallback) const {
  const Attribute* attribute = find_number(names, !fallback);
  return attribute ? attribute->integers[0] : *fallback;
}

double Call::real(std::string_view names, std::optional<double> fallback) const {
  const Attribute* attribute = find_number(names, !fallback);
  return attribute ? attribute->reals[0] : *fallback;
}

std::vector<double> Call::reals(std::string_view names) const {
  const Attribute* attribute = find(names);
  if (!attribute) return {};
  if (attribute->reals.empty() && attribute->text.find_first_not_of("()[] ") != std::string::npos) {
    refuse("its attribute '{}' is '{}', not a list of numbers", words(names, '|')[0], printable(attribute->text));
  }
  return attribute->reals;
}

Ints Call::integers(std::string_view names) const { return reals(names).empty() ? Ints() : find(names)->integers; }

Ints Call::per_axis(std::string_view names, int count, std::int64_t fallback) const {
  Ints values = integers(names);
  if (std::ranges::any_of(values, [](std::int64_t value) { return value < -kMaxWindow || value > kMaxWindow; })) {
    refuse("its attribute '{}' is {}, which is out of range", words(names, '|')[0], to_string(values));
  }
  if (values.size() < 2) return Ints(count, values.empty() ? fallback : values[0]);
  if (std::ssize(values) != count) {
    refuse("its attribute '{}' is {}, which does not fit {} axes", words(names, '|')[0], to_string(values), count);
  }
  return values;
}

Shape Call::sizes(std::size_t operand, std::string_view names) const {
  if (!optional(operand)) return to_shape(integers(names));
  Shape result;
  for (const Value part : list(operand)) {
    for (const Dim& size : builder_.dims(part)) result.push_back(size);
  }
  return result;
}

Value Call::scalar(std::size_t operand, std::string_view names, DType dtype, double fallback) const {
  const Value given = optional(operand);
  if (given && !given.scalar()) return cast(builder_, reshape(builder_, given, {}), dtype);
  return kiln::scalar(builder_, dtype, given ? *given.scalar() : real(names, fallback));
}

Ints Call::fixed(std::size_t operand, std::string_view names) const {
  const Shape values = sizes(operand, names);
  if (!is_static(values)) unsupported(format("a '{}' that is known only at run time", words(names, '|')[0]));
  return static_sizes(values);
}

std::int64_t Call::fixed(std::size_t operand, std::string_view names, std::int64_t fallback) const {
  const Ints values = fixed(operand, names);
  return values.empty() ? fallback : values[0];
}

std::vector<double> Call::fixed_reals(std::size_t operand, std::string_view names) const {
  if (!optional(operand)) return reals(names);
  const std::optional<Tensor> known = builder_.known_value(optional(operand));
  if (!known) unsupported(format("a '{}' that is known only at run time", words(names, '|')[0]));
  return known->to_doubles();
}

void unsupported(std::string_view what) { refuse("{} is not supported", printable(what)); }

}  // namespace kiln::dataflow
