// Sequences and optionals. A sequence is a list of values while its length is known, and is packed once it is not.
#include "ir/limits.hpp"
#include "ir/size_arithmetic.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

Dim sequence_length(const Item& item) { return item.packed ? item.packed->length() : std::ssize(*item.sequence); }

/// Input `index` as a position from 0 to the length less `margin`, which is also the default.
Dim sequence_position(Builder& b, const Call& c, std::size_t index, int margin) {
  const Dim length = sequence_length(c.sequence(0)), given = c.optional(index) ? c.dim(index) : length - margin;
  const Dim position = given + length * max(min(-given, 1), 0);
  const std::string reason = format("position {} must lie in a sequence of {}", to_string(given), to_string(length));
  b.require(0, Relation::kLessEqual, position, reason);
  b.require(position, Relation::kLessEqual, length - margin, reason);
  return position;
}

Value sequence_at_op(Builder& b, const Call& c) {
  const Item& item = c.sequence(0);
  if (item.sequence && b.known_value(c[1])) return (*item.sequence)[sequence_position(b, c, 1, 1).value()];
  return item_at(b, item.as_packed(b), cast(b, c.scalar(1), DType::kInt64));
}

Items sequence_insert_op(Builder& b, const Call& c) {
  const Item& item = c.sequence(0);
  const Dim position = item.is_empty_list() ? 0 : sequence_position(b, c, 2, 0);
  if (item.sequence && position.is_constant()) {
    Values values = *item.sequence;
    values.insert(values.begin() + position.value(), c[1]);
    return {Item::sequence_of(values)};
  }
  const PackedSequence all = item.as_packed(b), added = pack(b, {c[1]});
  if (!c.optional(2)) return {appended(b, all, added)};
  const PackedSequence front = appended(b, subsequence(b, all, 0, position), added);
  return {appended(b, front, subsequence(b, all, position, all.length() - position))};
}

Items sequence_erase_op(Builder& b, const Call& c) {
  const Item& item = c.sequence(0);
  const Dim position = sequence_position(b, c, 1, 1);
  if (item.sequence && position.is_constant()) {
    Values values = *item.sequence;
    values.erase(values.begin() + position.value());
    return {Item::sequence_of(values)};
  }
  const PackedSequence all = item.as_packed(b), front = subsequence(b, all, 0, position);
  return {appended(b, front, subsequence(b, all, position + 1, all.length() - position - 1))};
}

Items split_to_sequence_op(Builder& b, const Call& c) {
  const Value x = c[0];
  const int axis = c.axis(x.rank(), 0);
  // The spec ignores keepdims beside `split`, but PyTorch's unbind counts on ONNX Runtime heeding it beside a scalar 1.
  const bool keeps_axis = c.flag("keepdims", true) || (c.optional(1) && (c[1].rank() > 0 || c.dim(1, 1) != 1));
  const auto is_few = [](const Dim& count, std::int64_t most) { return count.is_constant() && count.value() <= most; };
  Shape sizes;
  if (c.optional(1) && c[1].rank() > 0) {
    expect_rank(c[1], 1, "split");
    if (!is_few(c[1].dim(0), b.known_dims(c[1]) ? kMaxResults : kMostTrackedElements)) {
      return {split_packed(b, x, axis, cast(b, c[1], DType::kInt64))};
    }
    sizes = c.dims(1, 0);
  } else {
    const Dim each = c.optional(1) ? c.dim(1, 1) : 1, &total = x.dim(axis), count = ceil_div(total, each);
    b.require(1, Relation::kLessEqual, each, "the parts of a split must not be empty");
    if (!is_few(count, kMaxResults)) {
      if (each == 1) return {unstack(b, move_axis(b, keeps_axis ? unsqueeze(b, x, {axis + 1}) : x, axis, 0))};
      const Value left = sub(b, dim_scalar(b, total), mul(b, counting(b, count), dim_scalar(b, each)));
      return {split_packed(b, x, axis, minimum(b, left, dim_scalar(b, each)))};
    }
    sizes.assign(static_cast<std::size_t>(count.value()), each);
    if (!sizes.empty()) sizes.back() = total - each * (count - 1);
  }
  Values parts = split(b, x, axis, sizes);
  for (Value& part : parts) part = keeps_axis ? part : squeeze(b, part, {axis});
  return {Item::sequence_of(parts)};
}

Value concat_from_sequence_op(Builder& b, const Call& c) {
  const Item& item = c.sequence(0);
  if (item.sequence) return (c.flag("new_axis") ? stack : concat)(b, *item.sequence, c.integer("axis"));
  return (c.flag("new_axis") ? stack_items : concat_items)(b, *item.packed, c.integer("axis"));
}

bool holds_element(const Call& c) { return !c.items().empty() && (c.items()[0].tensor || c.items()[0].is_sequence()); }

Items optional_get_op(Builder&, const Call& c) {
  if (!holds_element(c)) refuse("the optional is empty");
  return {c.items()[0]};
}

}  // namespace

Rules sequence_rules() {
  return {
      {"SequenceEmpty", [](Builder&, const Call&) { return Items{Item::sequence_of({})}; }, "dtype"},
      {"SequenceConstruct", [](Builder&, const Call& c) { return Items{Item::sequence_of(c.tensors())}; }},
      {"SequenceLength", [](Builder& b, const Call& c) { return dim_scalar(b, sequence_length(c.sequence(0))); }},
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
