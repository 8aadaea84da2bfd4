// Sequences and optionals. They leave no trace in the graph, so their lengths and positions must be known.
#include "ir/limits.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

/// Input `index` as a position from 0 to `last`, which is also the default.
std::ptrdiff_t sequence_position(const Call& c, std::size_t index, std::ptrdiff_t last) {
  const std::int64_t length = std::ssize(c.sequence(0)), given = c.optional(index) ? c.known_integer(index) : last;
  const std::int64_t position = given < 0 ? given + length : given;
  if (position < 0 || position > last) refuse("position {} is outside a sequence of {}", given, length);
  return position;
}

Value sequence_at_op(Builder& b, const Call& c) {
  if (!b.known_value(c[1])) return gather(b, stack(b, c.sequence(0), 0), c.scalar(1), 0);
  return c.sequence(0)[sequence_position(c, 1, std::ssize(c.sequence(0)) - 1)];
}

Items sequence_insert_op(Builder&, const Call& c) {
  std::vector<Value> values = c.sequence(0);
  values.insert(values.begin() + sequence_position(c, 2, std::ssize(values)), c[1]);
  return {Item::sequence_of(values)};
}

Items sequence_erase_op(Builder&, const Call& c) {
  std::vector<Value> values = c.sequence(0);
  values.erase(values.begin() + sequence_position(c, 1, std::ssize(values) - 1));
  return {Item::sequence_of(values)};
}

Items split_to_sequence_op(Builder& b, const Call& c) {
  const int axis = c.axis(c[0].rank(), 0);
  Shape sizes = c.optional(1) ? c.dims(1, 0) : Shape{1};
  if (!c.optional(1) || c[1].rank() == 0) {
    const Dim each = sizes[0], total = c[0].dim(axis), count = ceil_div(total, each);
    if (!count.is_constant() || count.value() < 0 || count.value() > kMaxResults) {
      refuse("it would make {} parts, but the number must be fixed and at most {}", to_string(count), kMaxResults);
    }
    sizes.assign(static_cast<std::size_t>(count.value()), each);
    if (!sizes.empty()) sizes.back() = total - each * (count - 1);
  }
  std::vector<Value> parts = split(b, c[0], axis, sizes);
  if (!c.optional(1) && !c.flag("keepdims", true)) {
    for (Value& part : parts) part = squeeze(b, part, {axis});
  }
  return {Item::sequence_of(parts)};
}

Value concat_from_sequence_op(Builder& b, const Call& c) {
  return (c.flag("new_axis") ? stack : concat)(b, c.sequence(0), c.integer("axis"));
}

bool holds_element(const Call& c) { return !c.items().empty() && (c.items()[0].tensor || c.items()[0].sequence); }

Items optional_get_op(Builder&, const Call& c) {
  if (!holds_element(c)) refuse("the optional is empty");
  return {c.items()[0]};
}

}  // namespace

Rules sequence_rules() {
  return {
      {"SequenceEmpty", [](Builder&, const Call&) { return Items{Item::sequence_of({})}; }, "dtype"},
      {"SequenceConstruct", [](Builder&, const Call& c) { return Items{Item::sequence_of(c.tensors())}; }},
      {"SequenceLength", [](Builder& b, const Call& c) { return dim_scalar(b, std::ssize(c.sequence(0))); }},
      {"SequenceAt", sequence_at_op},
      {"SequenceInsert", sequence_insert_op},
      {"SequenceErase", sequence_erase_op},
      {"SplitToSequence", split_to_sequence_op, "axis keepdims"},
      {"ConcatFromSequence", concat_from_sequence_op, "axis new_axis"},
      {"Optional", [](Builder&, const Call& c) { return Items{holds_element(c) ? c.items()[0] : Item()}; }, "type"},
      {"OptionalHasElement",
       [](Builder& b, const Call& c) { return scalar(b, DType::kBool, holds_element(c) ? 1 : 0); }},
      {"OptionalGetElement", optional_get_op},
  };
}

}  // namespace kiln::onnx
