#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {

void expect_count(std::size_t count, std::size_t expected, std::string_view role) {
  if (count != expected) refuse("{} must have {} entries, not {}", role, expected, count);
}

Ints ordered_axes(const Ints& axes, int rank) {
  if (normalize_axes(axes, rank).size() != axes.size()) refuse("the axes {} repeat one", to_string(axes));
  Ints ordered;
  for (const std::int64_t axis : axes) ordered.push_back(normalize_axis(axis, rank));
  return ordered;
}

Dim equal_share(Builder& b, const Dim& total, const Dim& parts, std::string_view role) {
  const Dim each = floor_div(total, parts);
  b.require(each * parts, Relation::kEqual, total, format("{} must be a multiple of {}", role, to_string(parts)));
  return each;
}

Value widen(Builder& b, Value x) { return cast(b, x, compute_type(x.dtype())); }

Value add_optional(Builder& b, Value x, Value y) { return y ? add(b, x, y) : x; }

Value pad_constant(Builder& b, Value x, const Shape& begin, const Shape& end, Value fill) {
  return b.add(op::Pad{PadMode::kConstant, begin, end}, {x, fill});
}

}  // namespace kiln::onnx
