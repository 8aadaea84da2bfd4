#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {

void expect_rank(Value x, int lowest, int highest, std::string_view role) {
  if (x.rank() >= lowest && x.rank() <= highest) return;
  refuse("{} is {}, but must have rank {}{}", role, to_string(x.type()), x.rank() < lowest ? lowest : highest,
         lowest == highest   ? ""
         : x.rank() < lowest ? " or more"
                             : " or less");
}

void expect_count(std::size_t count, std::size_t expected, std::string_view role) {
  if (count != expected) refuse("{} must have {} entries, not {}", role, expected, count);
}

Ints ordered_axes(const Ints& axes, int rank) {
  if (normalize_axes(axes, rank).size() != axes.size()) refuse("the axes {} repeat one", to_string(axes));
  Ints ordered;
  for (const std::int64_t axis : axes) ordered.push_back(normalize_axis(axis, rank));
  return ordered;
}

Shape sub_shape(Value x, int first, int last) { return {x.shape().begin() + first, x.shape().begin() + last}; }

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Dim split_evenly(Builder& b, const Dim& total, const Dim& parts, std::string_view role) {
  const Dim each = floor_div(total, parts);
  b.require(each * parts, Relation::kEqual, total, format("{} must be a multiple of {}", role, to_string(parts)));
  return each;
}

Value widen(Builder& b, Value x) { return cast(b, x, compute_type(x.dtype())); }

Value add_optional(Builder& b, Value x, Value y) { return y ? add(b, x, y) : x; }

Value scaled(Builder& b, Value x, double factor) { return factor == 1 ? x : mul(b, x, factor); }

Value select(Builder& b, Value condition, Value x, double otherwise) {
  return where(b, condition, x, scalar(b, x.dtype(), otherwise));
}

Value positions(Builder& b, const Dim& count, std::int64_t axis, int rank) {
  return along_axis(b, b.add(op::Iota{count}), axis, rank);
}

Value take(Builder& b, Value x, std::int64_t axis, const Dim& index) {
  return squeeze(b, narrow(b, x, axis, index, 1), {axis});
}

Value pad_constant(Builder& b, Value x, const Shape& begin, const Shape& end, Value fill) {
  return b.add(op::Pad{PadMode::kConstant, begin, end}, {x, fill});
}

}  // namespace kiln::onnx
