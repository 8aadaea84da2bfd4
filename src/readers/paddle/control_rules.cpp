// Branches, loops, and the tensor arrays that they fill. An array is a tensor, with its items along axis 0.
#include <algorithm>

#include "readers/paddle/rules.hpp"
#include "readers/subgraphs.hpp"

namespace kiln::paddle {
namespace {

/// The type of an array that is still empty, or of a variable that is not assigned yet. No Paddle tensor has it.
constexpr DType kUnset = DType::kUInt4;

bool is_unset(Value x) { return x.dtype() == kUnset; }

Value filled_array(Value array) {
  if (is_unset(array)) refuse("it reads an array in which nothing is stored");
  return array;
}

/// What stands for `x` where control flow joins it with `other`. Paddle gives a variable that only one path assigns
/// either nothing or a number of any type; `x` then takes the other's type and rank.
Value conformed(Builder& b, Value x, Value other, const OuterSizes& outer) {
  if (is_same_kind(x, other) || is_unset(other) || (!is_unset(x) && product(x.shape()) != 1)) return x;
  Shape shape = other.shape();
  std::ranges::replace_if(shape, [&](const Dim& size) { return !outer.has(size); }, 1);
  if (!is_unset(x)) return expand(b, cast(b, reshape(b, x, {}), other.dtype()), shape);
  if (x.rank() > 0 && !shape.empty()) shape[0] = 0;
  return full(b, other.dtype(), shape, 0);
}

/// Higher for a value that is less likely to be a mere stand-in.
int assignedness(Value x) { return is_unset(x) ? 0 : product(x.shape()) != 1 ? 3 : is_passed(x) ? 2 : 1; }

Values choose(Builder& b, Value condition, const Values& shared, const Branch& branch) {
  if (const std::optional<bool> taken = known_truth(b, condition)) return branch(b, shared, *taken);
  Branches branches(b, condition, shared);
  std::array<Values, 2> results;
  for (const bool taken : {true, false}) results[taken] = branch(branches.builder(taken), branches.seen(taken), taken);
  for (std::size_t i = 0; i < std::min(results[0].size(), results[1].size()); ++i) {
    const bool side = assignedness(results[1][i]) < assignedness(results[0][i]);
    results[side][i] = conformed(branches.builder(side), results[side][i], results[!side][i], branches.outer_sizes());
  }
  return std::move(branches).finish(results);
}

Values if_rule(Builder& b, const Call& c) {
  return choose(b, truth_of(b, c[0]), c.captured, [&](Builder& inner, const Values& seen, bool taken) {
    return c.build_block(taken ? 0 : 1, inner, seen, {});
  });
}

Values select_input_rule(Builder& b, const Call& c) {
  if (c.list(0).size() != 2) unsupported("a choice among more than two tensors");
  return choose(b, truth_of(b, c[1]), c.list(0),
                [](Builder&, const Values& seen, bool taken) { return Values{seen[taken]}; });
}

/// Its operands are the condition and the variables, and its block gives the next of each.
Values while_rule(Builder& b, const Call& c) {
  Values initial = c.all();
  initial.erase(initial.begin());
  const auto body = [&](Builder& inner, const Iteration& step) {
    Values next = c.build_block(0, inner, step.shared, step.carried);
    if (next.size() != initial.size() + 1) refuse("its body does not give each of its variables");
    next[0] = truth_of(inner, next[0]);
    return next;
  };
  // A first reading only shows the types of the variables.
  Builder trial = b.nested();
  Iteration first{.carried = enter_subgraph(trial, initial), .shared = enter_subgraph(trial, c.captured)};
  const Values next = body(trial, first);
  OuterSizes outer;
  outer.add(initial);
  outer.add(c.captured);
  for (std::size_t i = 0; i < initial.size(); ++i) initial[i] = conformed(b, initial[i], next[i + 1], outer);
  return build_loop(b, dim_scalar(b, INT64_MAX), truth_of(b, c[0]), initial, c.captured, body);
}

Value array_write_rule(Builder& b, const Call& c) {
  const Value array = c[0], item = unsqueeze(b, c[1], {0});
  const Dim at = b.dims(reshape(b, c[2], {}), 0)[0];
  b.require(at, Relation::kLessEqual, is_unset(array) ? 0 : array.dim(0), "an array must be written without gaps");
  return is_unset(array) ? item : concat(b, {narrow(b, array, 0, 0, at), item, slice(b, array, 0, at + 1, {})}, 0);
}

Values array_to_tensor_rule(Builder& b, const Call& c) {
  const Value array = filled_array(c[0]);
  if (c.flag("use_stack")) return {move_axis(b, array, 0, c.integer("axis", 0))};
  const int axis = normalize_axis(c.integer("axis", 0), array.rank() - 1);
  const Value joined =
      replace_axes(b, move_axis(b, array, 0, axis), axis, axis + 2, {array.dim(0) * array.dim(axis + 1)});
  return {joined, expand(b, dim_scalar(b, array.dim(axis + 1), DType::kInt32), {array.dim(0)})};
}

}  // namespace

std::vector<Rule> control_rules() {
  using B = Builder&;
  using C = const Call&;
  return {
      {"if|conditional_block", if_rule},
      {"while", while_rule},
      {"select_input", select_input_rule, "X Mask"},
      {kUnassigned, [](B b, C) { return b.literal(Tensor::zeros(kUnset, {})); }},
      {"create_array", [](B b, C) { return b.literal(Tensor(kUnset, {0})); }},
      {"array_length|lod_array_length", [](B b, C c) { return dims_tensor(b, {is_unset(c[0]) ? 0 : c[0].dim(0)}); }},
      {"array_write|write_to_array", array_write_rule, "Array X I"},
      {"array_read|read_from_array|slice_array_dense",
       [](B b, C c) { return gather(b, filled_array(c[0]), reshape(b, c[1], {}), 0); }, "X I"},
      {"array_to_tensor|tensor_array_to_tensor", array_to_tensor_rule, "X > Out OutIndex"},
  };
}

}  // namespace kiln::paddle
