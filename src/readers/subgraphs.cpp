#include "readers/subgraphs.hpp"

#include <algorithm>
#include <set>

#include "support/format.hpp"

namespace kiln {
namespace {

/// Constants and sizes are made again inside a subgraph, so that it can use their elements. Other values are passed.
bool is_passed(Value value) { return value && !value.as<op::Constant>() && !value.as<op::Dims>(); }

Values enter(Builder& inner, const Values& shared) {
  Values seen;
  for (const Value value : shared) {
    seen.push_back(!value             ? value
                   : is_passed(value) ? inner.input(value.name(), value.type())
                                      : inner.add(value.node().op));
  }
  return seen;
}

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

/// Tells the sizes that have a meaning outside a subgraph from those that only it knows.
class OuterSizes {
 public:
  void add(const Values& values) {
    for (const Value value : values) {
      if (!value) continue;
      for (const Dim& size : value.as<op::Dims>() ? value.as<op::Dims>()->values : value.shape()) {
        for (const Dim& symbol : size.symbols()) names_.emplace(symbol.symbol_name());
      }
    }
  }

  bool has(const Dim& size) const {
    const Shape symbols = size.symbols();
    return std::all_of(symbols.begin(), symbols.end(),
                       [&](const Dim& symbol) { return names_.contains(std::string(symbol.symbol_name())); });
  }

 private:
  std::set<std::string> names_;
};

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

Values build_if(Builder& b, Value condition, const Values& shared, const Branch& branch) {
  const auto build = [&](bool taken) {
    Builder inner = b.nested();
    const Values results = branch(inner, enter(inner, shared), taken);
    return finish_with(b, std::move(inner), results);
  };
  op::If choice{build(true), build(false), {}};
  if (choice.then_branch->outputs().size() != choice.else_branch->outputs().size()) {
    refuse("its branches give different numbers of results");
  }
  OuterSizes outer;
  outer.add(shared);
  for (std::size_t i = 0; i < choice.then_branch->outputs().size(); ++i) {
    TensorType type = choice.then_branch->outputs()[i].value.type();
    const TensorType& other = choice.else_branch->outputs()[i].value.type();
    expect_same_kind(type, other, "in the two branches, an output");
    for (std::size_t axis = 0; axis < type.shape.size(); ++axis) {
      Dim& size = type.shape[axis];
      if (size != other.shape[axis] || !outer.has(size)) size = b.fresh_symbol("branch");
    }
    choice.results.push_back(type);
  }
  return b.add_multi(choice, with_passed({condition}, shared));
}

Values build_loop(Builder& b, Value limit, Value condition, const Values& carried, const Values& shared,
                  const LoopBody& body) {
  std::vector<TensorType> types;
  for (const Value value : carried) types.push_back(value.type());
  op::Loop loop{nullptr, static_cast<int>(carried.size()), {}};
  bool runs_to_limit = false;
  while (!loop.body) {
    Builder inner = b.nested();
    Iteration step{inner.input("iteration", {DType::kInt64, {}}), inner.input("condition", {DType::kBool, {}}), {}, {}};
    for (const TensorType& type : types)
      step.carried.push_back(inner.input(format("carried{}", step.carried.size()), type));
    step.shared = enter(inner, shared);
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
    if (i >= types.size()) type.shape.insert(type.shape.begin(), count);
    loop.results.push_back(type);
  }
  Values operands{limit, condition};
  operands.insert(operands.end(), carried.begin(), carried.end());
  return b.add_multi(loop, with_passed(operands, shared));
}

Values build_counted_loop(Builder& b, const Dim& count, const Values& carried, const Values& shared,
                          const LoopBody& body) {
  return build_loop(b, dim_scalar(b, count), scalar(b, DType::kBool, 1), carried, shared,
                    [&](Builder& inner, const Iteration& step) {
                      Values results = body(inner, step);
                      results.insert(results.begin(), step.condition);
                      return results;
                    });
}

}  // namespace kiln
