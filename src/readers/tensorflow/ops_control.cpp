// Constants, variables, branches and loops.
#include <limits>
#include <memory>

#include "readers/tensorflow/converter.hpp"

namespace kiln::tensorflow {
namespace {

Value first_input(Call& c) { return c.in(0); }

Value convert_const(Call& c) {
  const Tensor value = read_tensor(c.def.attribute("value").message(8), c.converter.model().file());
  // Scalars are the epsilons and factors of formulas, which passes must be free to rely on.
  return value.shape().empty() ? c.b.literal(value) : c.b.weight(c.node.name, value);
}

Value convert_variable(Call& c) {
  auto [name, value] = c.converter.model().variable(c.def);
  return c.b.weight(std::move(name), std::move(value));
}

Value convert_ensure_shape(Call& c) {
  const auto sizes = read_shape(c.def.attribute("shape").message(7));
  if (!sizes) return c.in(0);
  Shape shape = c.in(0).shape();
  if (shape.size() != sizes->size()) refuse("it wants {}, but gets {}", to_string(*sizes), to_string(shape));
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if ((*sizes)[i] >= 0) shape[i] = c.b.unify(shape[i], (*sizes)[i], "the model demands this size");
  }
  return reshape(c.b, c.in(0), shape);
}

Value refuse_open_branch(Call&) { refuse("its condition must be a constant; pin it with 'constants'"); }

// A tensor list is held as one tensor, whose axis 0 is the list. Until an element is stored its shape may be unknown;
// such a list is an empty tensor of a type that no TensorFlow tensor has here.
constexpr DType kUnfilledList = DType::kUInt4;

Value convert_list_reserve(Call& c) {
  return c.b.add(op::Expand{{c.exact_dims(1, 1, 0)[0], 0}}, {c.b.literal(Tensor::zeros(kUnfilledList, {1, 0}))});
}

Value filled_list(Value list) {
  if (list.dtype() == kUnfilledList) refuse("it reads a list in which nothing is stored");
  return list;
}

Value convert_list_set(Call& c) {
  Value list = c.in(0);
  const Value item = unsqueeze(c.b, c.in(2), {0});
  if (c.def.flag("resize_if_index_out_of_bounds")) refuse("a list that grows is not supported");
  if (list.dtype() == kUnfilledList) {
    Shape shape = item.shape();
    shape[0] = list.dim(0);
    list = full(c.b, item.dtype(), shape, 0);
  }
  return c.b.add(op::ScatterND{}, {list, reshape(c.b, c.in(1), {1, 1}), item});
}

/// TensorFlow's truth: a scalar is true unless it is zero, and any other tensor unless it is empty.
Value truth_of(Builder& b, Value x) {
  return cast(b, x.rank() == 0 ? x : dim_scalar(b, product(x.shape())), DType::kBool);
}

std::vector<Value> call_attribute(Call& c, std::string_view attribute, Builder& builder,
                                  const std::vector<Value>& args) {
  return c.converter.call_function(c.def.function(attribute), format("{}/{}/", c.node.name, attribute), builder, args);
}

/// Whether a subgraph can have its own copy of a value, so that weights and sizes stay known inside it.
bool is_portable(Value x) { return x.as<op::Constant>() != nullptr || x.as<op::Dims>() != nullptr; }

Value pass_in(Builder& inner, Value x, std::size_t position) {
  return is_portable(x) ? inner.add(x.node().op) : inner.input(format("argument{}", position), x.type());
}

std::shared_ptr<const Graph> finish_subgraph(Builder& inner, const std::vector<Value>& results) {
  for (std::size_t i = 0; i < results.size(); ++i) inner.output(format("result{}", i), results[i]);
  return std::make_shared<const Graph>(std::move(inner).finish_pruned());
}

Value convert_if(Call& c) {
  const Value condition = truth_of(c.b, c.in(0));
  const std::vector<Value> arguments(c.inputs.begin() + 1, c.inputs.end());
  if (const auto known = c.b.known_value(condition)) {
    return c.several(call_attribute(c, known->to_doubles()[0] != 0 ? "then_branch" : "else_branch", c.b, arguments));
  }
  const auto branch = [&](std::string_view attribute) {
    Builder inner = c.b.nested();
    std::vector<Value> passed;
    for (const Value x : arguments) passed.push_back(pass_in(inner, x, passed.size()));
    return finish_subgraph(inner, call_attribute(c, attribute, inner, passed));
  };
  op::If choice{branch("then_branch"), branch("else_branch"), {}};
  const auto &first = choice.then_branch->outputs(), &second = choice.else_branch->outputs();
  if (first.size() != second.size()) refuse("its branches give different numbers of results");
  for (std::size_t i = 0; i < first.size(); ++i) {
    TensorType type = first[i].value.type();
    if (first[i].value.rank() != second[i].value.rank()) refuse("its branches give results of different ranks");
    for (int axis = 0; axis < first[i].value.rank(); ++axis) {
      if (type.shape[axis] != second[i].value.dim(axis)) type.shape[axis] = c.b.fresh_symbol("branch");
    }
    choice.results.push_back(type);
  }
  std::vector<Value> operands = {condition};
  for (const Value x : arguments) {
    if (!is_portable(x)) operands.push_back(x);
  }
  return c.several(c.b.add_multi(choice, operands));
}

/// The positions of the loop variables that the body changes.
std::vector<std::size_t> changing_variables(const Call& c) {
  const GraphDef& library = c.converter.model().graph();
  FlatGraph body(library, library.function(c.def.function("body")));
  const std::vector<Edge> results = body.results();
  if (results.size() != c.inputs.size())
    refuse("its body gives {} results for {} variables", results.size(), c.inputs.size());
  std::vector<std::size_t> changing;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (body.source(results[i], true) != Edge{static_cast<int>(i), 0}) changing.push_back(i);
  }
  return changing;
}

Value convert_while(Call& c) {
  const std::vector<std::size_t> changing = changing_variables(c);
  std::vector<Value> state = c.inputs;
  const auto goes_on = [&](Builder& builder, const std::vector<Value>& variables) {
    const std::vector<Value> results = call_attribute(c, "cond", builder, variables);
    if (results.size() != 1) refuse("its condition gives {} results", results.size());
    return truth_of(builder, results[0]);
  };
  // A first trace may only show the shapes of the lists that the body fills.
  for (int trace = 0; trace < 2; ++trace) {
    Builder inner = c.b.nested();
    inner.input("iteration", {DType::kInt64, {}});
    inner.input("condition", {DType::kBool, {}});
    std::vector<Value> variables(state.size()), operands;
    for (const std::size_t i : changing) {
      variables[i] = inner.input(format("argument{}", i), state[i].type());
      operands.push_back(state[i]);
    }
    for (std::size_t i = 0; i < state.size(); ++i) {
      if (variables[i]) continue;
      variables[i] = pass_in(inner, state[i], i);
      if (!is_portable(state[i])) operands.push_back(state[i]);
    }
    std::vector<Value> next = call_attribute(c, "body", inner, variables);

    op::Loop loop{nullptr, static_cast<int>(changing.size()), {}};
    bool settled = true;
    for (const std::size_t i : changing) {
      if (state[i].dtype() == kUnfilledList && next[i].dtype() != kUnfilledList) {
        state[i] = full(c.b, next[i].dtype(), next[i].shape(), 0);
        settled = false;
      }
      if (next[i].rank() != state[i].rank()) refuse("variable {} changes its rank in the loop", i);
      for (int axis = 0; axis < next[i].rank(); ++axis) {
        inner.require(next[i].dim(axis), Relation::kEqual, state[i].dim(axis),
                      "a loop's variables must keep their shapes");
      }
      next[i] = reshape(inner, next[i], state[i].shape());
      loop.results.push_back(state[i].type());
    }
    if (!settled) continue;
    std::vector<Value> results = {goes_on(inner, next)};
    for (const std::size_t i : changing) results.push_back(next[i]);
    loop.body = finish_subgraph(inner, results);
    const Value no_limit =
        c.b.literal(Tensor::from_ints(DType::kInt64, {}, {std::numeric_limits<std::int64_t>::max()}));
    operands.insert(operands.begin(), {no_limit, goes_on(c.b, state)});
    const std::vector<Value> finals = c.b.add_multi(loop, operands);
    for (std::size_t i = 0; i < changing.size(); ++i) state[changing[i]] = finals[i];
    return c.several(state);
  }
  refuse("the shapes of its lists cannot be told");
}

constexpr OpRule kControlRules[] = {
    {"CheckNumerics", first_input},
    {"Const", convert_const},
    {"DeepCopy", first_input},
    {"EnsureShape", convert_ensure_shape},
    {"Identity", first_input},
    {"IdentityN", [](Call& c) { return c.several(c.inputs); }},
    {"If", convert_if},
    {"Merge", refuse_open_branch, 0, "output, value_index"},
    {"NoOp", [](Call&) { return Value(); }},
    {"PartitionedCall", [](Call& c) { return c.several(c.inputs); }},
    {"Placeholder", [](Call&) -> Value { refuse("it is not fed"); }},
    {"PlaceholderV2", [](Call&) -> Value { refuse("it is not fed"); }},
    {"PlaceholderWithDefault", first_input},
    {"PreventGradient", first_input},
    {"ReadVariableOp", first_input},
    {"Snapshot", first_input},
    {"StatefulPartitionedCall", [](Call& c) { return c.several(c.inputs); }},
    {"StatelessIf", convert_if},
    {"StatelessWhile", convert_while},
    {"StopGradient", first_input},
    {"Switch", refuse_open_branch, 0, "output_false, output_true"},
    {"TensorListFromTensor", first_input},
    {"TensorListGather", [](Call& c) { return gather(c.b, filled_list(c.in(0)), c.in(1), 0); }},
    {"TensorListGetItem", [](Call& c) { return gather(c.b, filled_list(c.in(0)), c.in(1), 0); }},
    {"TensorListLength", [](Call& c) { return dim_scalar(c.b, c.in(0).dim(0), DType::kInt32); }},
    {"TensorListReserve", convert_list_reserve},
    {"TensorListSetItem", convert_list_set},
    {"TensorListStack", [](Call& c) { return filled_list(c.in(0)); }},
    {"VarHandleOp", convert_variable},
    {"Variable", convert_variable},
    {"VariableV2", convert_variable},
    {"While", convert_while},
};

}  // namespace

std::span<const OpRule> control_rules() { return kControlRules; }

}  // namespace kiln::tensorflow
