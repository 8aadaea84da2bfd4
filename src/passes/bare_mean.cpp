#include "passes/bare_mean.hpp"

namespace kiln {

Value bare_mean(Value value) {
  if (!value.as<op::Where>()) return value;
  const Value mean = value.input(1);
  const auto* condition = value.input(0).as<op::Dims>();
  const auto* reduce = mean.as<op::Reduce>();
  if (!condition || !reduce || reduce->fn != ReduceFn::kMean || mean.type() != value.type()) return value;
  Dim fewest = 1;
  for (const std::int64_t axis : reduce->axes) fewest = min(fewest, mean.input(0).dim(axis));
  return condition->values == Shape{fewest} ? mean : value;
}

}  // namespace kiln
