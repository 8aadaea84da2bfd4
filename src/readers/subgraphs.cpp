#include "readers/subgraphs.hpp"

#include <algorithm>

#include "support/format.hpp"

namespace kiln {
namespace {

Values with_passed(Values operands, const Values& shared) {
  std::copy_if(shared.begin(), shared.end(), std::back_inserter(operands), is_passed);
  return operands;
}

std::shared_ptr<const Graph> finish_with(Builder& outer, Builder inner, const Values& results) {
  for (std::size_t i = 0; i < results.size(); ++i) inner.output(format("result{}", i), results[i]);
  auto graph = std::make_shared<const Graph>(std::move(inner).finish_pruned());
  outer.inherit({}, graph->pinned_params());
  return graph;
}

void expect_same_kind(const TensorType& a, const TensorType& b, std::string_view what) {
  if (a.dtype != b.dtype || a.shape.size() != b.shape.size()) {
    refuse("{} is {} and {}, but its rank and element type must not change", what, to_string(a), to_string(b));
  }
}

/// Gives a symbol of its own to each carried size that an iteration changes. Returns whether there was one.
bool loosen(Builder& b, std::vector<TensorType>& types, const Values& initial, const Values& results) {
  bool changed = false;
  for (std::size_t i = 0; i < types.size(); ++i) {
    const Value next = results[i + 1];
    expect_same_kind(types[i], next.type(), "a value that the loop carries");
    for (std::size_t axis = 0; axis < types[i].shape.size(); ++axis) {
      Dim& size = types[i].shape[axis];
      if (size == next.shape()[axis] || size != initial[i].shape()[axis]) continue;
      size = b.fresh_symbol("carried");
      changed = true;
    }
  }
  return changed;
}

}  // namespace

void OuterSizes::add(const Values& values) {
  for (const Value value : values) {
    if (!value) continue;
    for (const Dim& size : value.as<op::Dims>() ? value.as<op::Dims>()->values : value.shape()) {
      for (const Dim& symbol : size.symbols()) names_.emplace(symbol.symbol_name());
    }
  }
}

bool OuterSizes::has(const Dim& size) const {
  return std::ranges::all_of(size.symbols(),
                             [&](const Dim& symbol) { return names_.contains(std::string(symbol.symbol_name())); });
}

bool is_passed(Value value) { return value && !value.as<op::Constant>() && !value.as<op::Dims>(); }

Values enter_subgraph(Builder& inner, const Values& shared) {
  Values seen;
  for (const Value value : shared) {
    seen.push_back(!value             ? value
                   : is_passed(value) ? inner.input(value.name(), value.type())
                                      : inner.add(value.node().op));
  }
  return seen;
}

bool is_same_kind(Value a, Value b) { return a.dtype() == b.dtype() && a.rank() == b.rank(); }

Dim is_one(Builder& b, const Dim& size) { return b.dims(equal_to(b, dim_scalar(b, size), 1.0))[0]; }

Branches::Branches(Builder& outer, Value condition, Values shared)
    : outer_(outer), condition_(condition), shared_(std::move(shared)), builders_{outer.nested(), outer.nested()} {
  outer_sizes_.add({condition});
  outer_sizes_.add(shared_);
  for (const bool taken : {true, false}) seen_[taken] = enter_subgraph(builders_[taken], shared_);
}

bool Branches::is_same_known(Value a, Value b) const {
  if (is_passed(a) || is_passed(b)) return false;
  // Each branch that reads a weight from the file has a Param of its own for it.
  if (a.is_weight() && b.is_weight()) return a.as<op::Constant>()->recipe->param == b.as<op::Constant>()->recipe->param;
  const Op& op = a.node().op;
  return op == b.node().op && std::ranges::all_of(dims_in(op), [&](const Dim& size) { return outer_sizes_.has(size); });
}

Dim Branches::merged_size(const Dim& if_not, const Dim& if_so) {
  if (!outer_sizes_.has(if_not)) return outer_.fresh_symbol("branch");
  if (if_not == if_so) return if_not;
  // After a squeeze, one branch has 1 where the other has the size that the condition compares with 1.
  const auto* condition = condition_.as<op::Dims>();
  const std::optional<Dim> factor = exact_div(if_not, if_so);
  return condition && factor && condition->values[0] == is_one(outer_, *factor) ? if_not
                                                                                : outer_.fresh_symbol("branch");
}

Values Branches::finish(const std::array<Values, 2>& results) && {
  if (results[0].size() != results[1].size()) refuse("its branches give different numbers of results");
  Values merged;
  std::array<Values, 2> passed;
  op::If choice;
  for (std::size_t i = 0; i < results[0].size(); ++i) {
    const Value if_not = results[0][i], if_so = results[1][i];
    if (!if_not || !if_so) refuse("a branch lacks its result {}", i);
    merged.push_back(is_same_known(if_not, if_so) ? outer_.add(if_so.node().op) : Value());
    if (merged.back()) continue;
    expect_same_kind(if_so.type(), if_not.type(), "in the two branches, an output");
    TensorType& type = choice.results.emplace_back(TensorType{if_so.dtype(), {}});
    for (int axis = 0; axis < if_so.rank(); ++axis)
      type.shape.push_back(merged_size(if_not.dim(axis), if_so.dim(axis)));
    passed[0].push_back(if_not);
    passed[1].push_back(if_so);
  }
  choice.then_branch = finish_with(outer_, std::move(builders_[1]), passed[1]);
  choice.else_branch = finish_with(outer_, std::move(builders_[0]), passed[0]);
  for (const Value result : outer_.add_multi(choice, with_passed({condition_}, shared_))) {
    *std::ranges::find(merged, Value()) = result;
  }
  return merged;
}

std::optional<bool> known_truth(Builder& b, Value condition) {
  const std::optional<Shape> known = b.known_dims(condition);
  if (!known || known->size() != 1 || !(*known)[0].is_constant()) return std::nullopt;
  return (*known)[0] != 0;
}

Values build_if(Builder& b, Value condition, const Values& shared, const Branch& branch) {
  if (const std::optional<bool> taken = known_truth(b, condition)) return branch(b, shared, *taken);
  Branches branches(b, condition, shared);
  std::array<Values, 2> results;
  for (const bool taken : {true, false}) results[taken] = branch(branches.builder(taken), branches.seen(taken), taken);
  return std::move(branches).finish(results);
}

Values build_loop(Builder& b, Value limit, Value condition, const Values& carried, const Values& shared,
                  const LoopBody& body, int joined) {
  std::vector<TensorType> types;
  for (const Value value : carried) types.push_back(value.type());
  op::Loop loop{nullptr, static_cast<int>(carried.size()), {}, joined};
  bool runs_to_limit = false;
  while (!loop.body) {
    Builder inner = b.nested();
    Iteration step{inner.input("iteration", {DType::kInt64, {}}), inner.input("condition", {DType::kBool, {}}), {}, {}};
    for (const TensorType& type : types)
      step.carried.push_back(inner.input(format("carried{}", step.carried.size()), type));
    step.shared = enter_subgraph(inner, shared);
    const Values results = body(inner, step);
    if (results.size() <= carried.size()) refuse("its body returns fewer values than it carries");
    if (loosen(b, types, carried, results)) continue;
    runs_to_limit = condition.scalar() == 1 && (results[0] == step.condition || results[0].scalar() == 1);
    loop.body = finish_with(b, std::move(inner), results);
  }

  OuterSizes outer;
  outer.add(carried);
  outer.add(shared);
  const std::optional<Shape> known_limit = runs_to_limit ? b.known_dims(limit) : std::nullopt;
  const Dim count = known_limit ? max((*known_limit)[0], 0) : b.fresh_symbol("iterations");
  for (std::size_t i = 0; i + 1 < loop.body->outputs().size(); ++i) {
    TensorType type = i < types.size() ? types[i] : loop.body->outputs()[i + 1].value.type();
    for (Dim& size : type.shape) {
      if (!outer.has(size)) size = b.fresh_symbol("looped");
    }
    if (i + 1 + static_cast<std::size_t>(joined) >= loop.body->outputs().size()) {
      type.shape = {b.fresh_symbol("joined")};
    } else if (i >= types.size()) {
      type.shape.insert(type.shape.begin(), count);
    }
    loop.results.push_back(type);
  }
  Values operands{limit, condition};
  operands.insert(operands.end(), carried.begin(), carried.end());
  return b.add_multi(loop, with_passed(operands, shared));
}

Values build_counted_loop(Builder& b, const Dim& count, const Values& carried, const Values& shared,
                          const LoopBody& body, int joined) {
  return build_loop(
      b, dim_scalar(b, count), scalar(b, DType::kBool, 1), carried, shared,
      [&](Builder& inner, const Iteration& step) {
        Values results = body(inner, step);
        results.insert(results.begin(), step.condition);
        return results;
      },
      joined);
}

}  // namespace kiln
