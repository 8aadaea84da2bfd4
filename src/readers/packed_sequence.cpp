#include "readers/packed_sequence.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln {
namespace {

Value all_elements(Builder& b, Value x) { return reshape(b, x, {product(x.shape())}); }

/// The shape of every item, if that is known.
std::optional<Shape> common_shape(const PackedSequence& sequence) {
  Shape shape;
  for (const std::optional<Dim>& size : sequence.common) {
    if (!size) return std::nullopt;
    shape.push_back(*size);
  }
  return shape;
}

Dim sum_of_sizes(Builder& b, Value sizes) { return b.dims(reduce(b, ReduceFn::kSum, sizes, {0}, false), 0)[0]; }

/// How many elements the items from `first` on have, `count` of them.
Dim elements_in_items(Builder& b, const PackedSequence& sequence, const Dim& first, const Dim& count) {
  if (const std::optional<Shape> shape = common_shape(sequence)) return count * product(*shape);
  return count == 0 ? 0 : sum_of_sizes(b, narrow(b, slice_at(b, sequence.table, 1, 0), 0, first, count));
}

/// The size that the items must share on `axis`.
Dim shared_size(Builder& b, const PackedSequence& sequence, int axis) {
  if (sequence.common[axis]) return *sequence.common[axis];
  const Value sizes = slice_at(b, sequence.table, 1, 1 + axis);
  const Value largest = maximum(b, reduce(b, ReduceFn::kMax, sizes, {0}, false), 0.0);
  b.require(equal_to(b, sizes, largest), format("the items of a sequence must agree on axis {}", axis));
  return b.dims(largest, 0)[0];
}

/// A tensor [outer, total, ...] is cut on its second axis into parts of these `lengths`, which are laid end to end.
/// Gives the place there of each of its outer * total rows.
Value places_in_parts(Builder& b, Value lengths, const Dim& outer, const Dim& total) {
  const Value ends = b.add(op::Cumulate{}, {lengths});
  const Value borders = b.add(op::ScatterElements{0, ScatterFn::kAdd},
                              {full(b, DType::kInt64, {total + 1}, 0), ends, full(b, DType::kInt64, ends.shape(), 1)});
  const Value part = narrow(b, b.add(op::Cumulate{}, {borders}), 0, 0, total);
  const Value length = gather(b, lengths, part, 0), start = sub(b, gather(b, ends, part, 0), length);
  const Value in_first_row = add(b, mul(b, start, dim_scalar(b, outer - 1)), counting(b, total));
  return all_elements(b, add(b, in_first_row, mul(b, counting(b, outer, 0, 2), length)));
}

Value table_row(Builder& b, const Shape& shape) {
  return unsqueeze(b, dims_tensor(b, joined({product(shape)}, shape)), {0});
}

}  // namespace

void PackedSequence::keep_common(const CommonSizes& other) {
  if (other.size() != common.size()) refuse("a sequence holds tensors of ranks {} and {}", common.size(), other.size());
  for (std::size_t axis = 0; axis < common.size(); ++axis) {
    if (common[axis] != other[axis]) common[axis].reset();
  }
}

void PackedSequence::keep_common(const OuterSizes& outer) {
  for (std::optional<Dim>& size : common) {
    if (size && !outer.has(*size)) size.reset();
  }
}

PackedSequence pack(Builder& b, const Values& items) {
  if (items.empty()) refuse("the sequence is empty");
  PackedSequence sequence{{}, {}, {items[0].shape().begin(), items[0].shape().end()}};
  Values elements, rows;
  for (const Value item : items) {
    sequence.keep_common(PackedSequence::CommonSizes(item.shape().begin(), item.shape().end()));
    elements.push_back(all_elements(b, item));
    rows.push_back(table_row(b, item.shape()));
  }
  sequence.elements = concat(b, elements, 0);
  sequence.table = concat(b, rows, 0);
  return sequence;
}

PackedSequence empty_like(Builder& b, DType dtype, const PackedSequence::CommonSizes& common) {
  return {full(b, dtype, {0}, 0), full(b, DType::kInt64, {0, 1 + std::ssize(common)}, 0), common};
}

PackedSequence unstack(Builder& b, Value x) {
  const Shape item = sizes_between(x, 1, x.rank());
  return {all_elements(b, x), expand(b, table_row(b, item), {x.dim(0), 1}), {item.begin(), item.end()}};
}

PackedSequence split_packed(Builder& b, Value x, int axis, Value lengths) {
  if (const auto each = lengths.as<op::Expand>() ? lengths.input(0).scalar() : std::nullopt) {
    const Value parts = replace_axes(b, x, axis, axis + 1, {lengths.dim(0), static_cast<std::int64_t>(*each)});
    return unstack(b, move_axis(b, parts, axis, 0));
  }
  const Dim outer = product(sizes_between(x, 0, axis)), inner = product(sizes_between(x, axis + 1, x.rank()));
  const Value is_whole = equal_to(b, reduce(b, ReduceFn::kSum, lengths, {0}, true), dim_scalar(b, x.dim(axis)));
  b.require(concat(b, {is_whole, less_than(b, -1.0, lengths)}, 0), "the parts of a split must add up to the axis");
  Value rows = reshape(b, x, {outer * x.dim(axis), inner});
  if (outer != 1) {
    rows = b.add(op::ScatterND{}, {rows, unsqueeze(b, places_in_parts(b, lengths, outer, x.dim(axis)), {1}), rows});
  }
  Values columns{mul(b, lengths, dim_scalar(b, outer * inner))};
  for (int i = 0; i < x.rank(); ++i) {
    columns.push_back(i == axis ? lengths : expand(b, dim_scalar(b, x.dim(i)), lengths.shape()));
  }
  PackedSequence sequence{all_elements(b, rows), stack(b, columns, 1), {x.shape().begin(), x.shape().end()}};
  sequence.common[axis].reset();
  return sequence;
}

Value item_at(Builder& b, const PackedSequence& sequence, Value position) {
  if (const std::optional<Shape> shape = common_shape(sequence)) {
    return gather(b, reshape(b, sequence.elements, joined({sequence.length()}, *shape)), position, 0);
  }
  const Value starts = b.add(op::Cumulate{.exclusive = true}, {narrow(b, sequence.table, 1, 0, 1)});
  const Shape found = b.dims(gather(b, concat(b, {starts, sequence.table}, 1), position, 0), 0);
  Shape shape;
  for (int axis = 0; axis < sequence.rank(); ++axis) shape.push_back(sequence.common[axis].value_or(found[2 + axis]));
  return reshape(b, narrow(b, sequence.elements, 0, found[0], product(shape)), shape);
}

PackedSequence appended(Builder& b, PackedSequence front, const PackedSequence& back) {
  front.keep_common(back.common);
  front.elements = concat(b, {front.elements, back.elements}, 0);
  front.table = concat(b, {front.table, back.table}, 0);
  return front;
}

PackedSequence subsequence(Builder& b, PackedSequence sequence, const Dim& first, const Dim& count) {
  const Dim start = elements_in_items(b, sequence, 0, first);
  sequence.elements = narrow(b, sequence.elements, 0, start, elements_in_items(b, sequence, first, count));
  sequence.table = narrow(b, sequence.table, 0, first, count);
  return sequence;
}

Value concat_items(Builder& b, const PackedSequence& sequence, std::int64_t given_axis) {
  const int axis = normalize_axis(given_axis, sequence.rank());
  if (sequence.common[axis]) {
    const Value stacked = stack_items(b, sequence, axis);
    return replace_axes(b, stacked, axis, axis + 2, {stacked.dim(axis) * stacked.dim(axis + 1)});
  }
  const Value lengths = slice_at(b, sequence.table, 1, 1 + axis);
  Shape shape;
  for (int i = 0; i < sequence.rank(); ++i) {
    shape.push_back(i == axis ? sum_of_sizes(b, lengths) : shared_size(b, sequence, i));
  }
  const Dim outer = product(std::span(shape).first(axis)), inner = product(std::span(shape).subspan(axis + 1));
  Value rows = reshape(b, sequence.elements, {outer * shape[axis], inner});
  if (outer != 1) rows = gather(b, rows, places_in_parts(b, lengths, outer, shape[axis]), 0);
  return reshape(b, rows, shape);
}

Value stack_items(Builder& b, const PackedSequence& sequence, std::int64_t axis) {
  Shape shape{sequence.length()};
  for (int i = 0; i < sequence.rank(); ++i) shape.push_back(shared_size(b, sequence, i));
  return move_axis(b, reshape(b, sequence.elements, shape), 0, axis);
}

}  // namespace kiln
