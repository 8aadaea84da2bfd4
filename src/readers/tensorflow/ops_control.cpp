// Constants, variables, branches and loops.
#include <algorithm>
#include <limits>
#include <utility>

#include "readers/subgraphs.hpp"
#include "readers/tensorflow/converter.hpp"
#include "readers/tensorflow/ops_lists.hpp"
#include "readers/tensorflow/prune.hpp"

namespace kiln::tensorflow {
namespace {

Value first_input(Call& c) { return c.in(0); }

Value convert_const(Call& c) {
  const Tensor value = c.converter.model().constant(c.def);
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

Value refuse_stray_frame_node(Call&) { refuse("it is not part of a whole loop"); }
Value refuse_open_branch(Call&) { refuse("it is not part of a conditional with two branches"); }

/// TensorFlow's truth: a scalar is true unless it is zero, and any other tensor unless it is empty.
Value truth_of(Builder& b, Value x) {
  return cast(b, x.rank() == 0 ? x : dim_scalar(b, product(x.shape())), DType::kBool);
}

std::vector<Value> call_attribute(Call& c, std::string_view attribute, Builder& builder,
                                  const std::vector<Value>& args) {
  if (const Frame* frame = c.node.frame.get()) {
    const std::vector<Edge> results = attribute == "body" ? frame->next : std::vector{frame->condition};
    return c.converter.call_part(c.converter.graph(), frame->variables, results, builder, args);
  }
  return c.converter.call_function(c.def.function(attribute), format("{}/{}/", c.node.name, attribute), builder, args);
}

Value convert_merges(Call& c, const Merges& merges, Value condition, const Values& captured) {
  const auto branch = [&](Builder& inner, const Values& seen, bool taken) {
    try {
      return c.converter.call_branch(merges, taken, inner, seen);
    } catch (const ValueError& error) {
      refuse("{}{}", error.what(), pinning_remedy(c.converter.graph(), c.node.inputs[0]));
    }
  };
  Values outputs;
  for (const Value merged : build_if(c.b, condition, captured, branch)) {
    const Value is_second = merges.is_true_first[outputs.size() / 2] ? logical_not(c.b, condition) : condition;
    outputs.insert(outputs.end(), {merged, cast(c.b, is_second, DType::kInt32)});
  }
  return c.several(outputs);
}

Value convert_if(Call& c) {
  const Value condition = truth_of(c.b, c.in(0));
  const std::vector<Value> arguments(c.inputs.begin() + 1, c.inputs.end());
  if (c.node.merges) return convert_merges(c, *c.node.merges, condition, arguments);
  return c.several(build_if(c.b, condition, arguments, [&](Builder& inner, const Values& seen, bool taken) {
    return call_attribute(c, taken ? "then_branch" : "else_branch", inner, seen);
  }));
}

std::vector<std::size_t> differing(FlatGraph& graph, const std::vector<Edge>& before, const std::vector<Edge>& after) {
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < after.size(); ++i) {
    if (graph.source(after[i], true) != before[i]) positions.push_back(i);
  }
  return positions;
}

/// The positions of the loop variables that the body changes.
std::vector<std::size_t> changing_variables(const Call& c) {
  if (c.node.frame) return differing(c.converter.graph(), c.node.frame->variables, c.node.frame->next);
  const GraphDef& library = c.converter.model().graph();
  FlatGraph body(library, library.function(c.def.function("body")));
  const std::vector<Edge> results = body.results();
  if (results.size() != c.inputs.size() || body.arguments().size() != c.inputs.size()) {
    refuse("its body does not take and give its {} variables", c.inputs.size());
  }
  return differing(body, body.arguments(), results);
}

/// Gives each list that the body fills its type and shape, which only a trace of the body shows.
void fill_lists(Call& c, Values& state, const std::vector<std::size_t>& changing) {
  if (std::ranges::none_of(changing, [&](std::size_t i) { return state[i].dtype() == kUnfilledList; })) return;
  Builder inner = c.b.nested();
  Values variables = enter_subgraph(inner, state);
  for (const std::size_t i : changing) variables[i] = inner.input(format("variable{}", i), state[i].type());
  const Values next = call_attribute(c, "body", inner, variables);
  for (const std::size_t i : changing) {
    if (state[i].dtype() == kUnfilledList && next[i].dtype() != kUnfilledList) {
      state[i] = full(c.b, next[i].dtype(), next[i].shape(), 0);
    }
  }
}

Value convert_while(Call& c) {
  const std::vector<std::size_t> changing = changing_variables(c);
  const auto goes_on = [&](Builder& builder, const Values& variables) {
    const Values results = call_attribute(c, "cond", builder, variables);
    if (results.size() != 1) refuse("its condition gives {} results", results.size());
    return truth_of(builder, results[0]);
  };
  Values state = c.inputs;
  fill_lists(c, state, changing);
  Values carried, unchanging = state;
  for (const std::size_t i : changing) carried.push_back(std::exchange(unchanging[i], {}));
  const auto body = [&](Builder& inner, const Iteration& step) {
    Values variables = step.shared;
    for (std::size_t k = 0; k < changing.size(); ++k) variables[changing[k]] = step.carried[k];
    const Values next = call_attribute(c, "body", inner, variables);
    Values results = {goes_on(inner, next)};
    for (const std::size_t i : changing) results.push_back(next[i]);
    return results;
  };
  const Value no_limit = c.b.literal(Tensor::from_ints(DType::kInt64, {}, {std::numeric_limits<std::int64_t>::max()}));
  const Values finals = build_loop(c.b, no_limit, goes_on(c.b, state), carried, unchanging, body);
  for (std::size_t k = 0; k < changing.size(); ++k) state[changing[k]] = finals[k];
  return c.several(state);
}

constexpr OpRule kControlRules[] = {
    {"CheckNumerics", first_input},
    {"Const", convert_const},
    {"DeepCopy", first_input},
    {"EnsureShape", convert_ensure_shape},
    {"Enter", refuse_stray_frame_node},
    {"Exit", refuse_stray_frame_node},
    {"GuaranteeConst", first_input},
    {"Identity", first_input},
    {"IdentityN", [](Call& c) { return c.several(c.inputs); }},
    {"If", convert_if},
    {"LoopCond", refuse_stray_frame_node},
    {"Merge", refuse_open_branch, 0, "output, value_index"},
    {"NextIteration", refuse_stray_frame_node},
    {"NoOp", [](Call&) { return Value(); }},
    {"PartitionedCall", [](Call& c) { return c.several(c.inputs); }},
    {"Placeholder", [](Call&) -> Value { refuse("it is not fed"); }},
    {"PlaceholderV2", [](Call&) -> Value { refuse("it is not fed"); }},
    {"PlaceholderWithDefault", first_input},
    {"PreventGradient", first_input},
    {"Print", first_input},
    {"ReadVariableOp", first_input},
    {"RefIdentity", first_input},
    {"Snapshot", first_input},
    {"StatefulPartitionedCall", [](Call& c) { return c.several(c.inputs); }},
    {"StatelessIf", convert_if},
    {"StatelessWhile", convert_while},
    {"StopGradient", first_input},
    {"Switch", refuse_open_branch, 0, "output_false, output_true"},
    {"VarHandleOp", convert_variable},
    {"Variable", convert_variable},
    {"VariableV2", convert_variable},
    {"While", convert_while},
};

}  // namespace

std::span<const OpRule> control_rules() { return kControlRules; }

}  // namespace kiln::tensorflow
