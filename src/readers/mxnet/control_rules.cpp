// The ops that hold subgraphs. Their "_locs" attributes say which operand goes to which input of a subgraph.
#include <utility>

#include "readers/mxnet/rules.hpp"
#include "readers/subgraphs.hpp"

namespace kiln::mxnet {
namespace {

std::size_t checked_position(std::int64_t position, std::size_t count) {
  if (position < 0 || std::cmp_greater_equal(position, count)) refuse("its position {} is out of range", position);
  return static_cast<std::size_t>(position);
}

Values picked(const Values& values, const Ints& positions) {
  Values chosen;
  for (const std::int64_t position : positions) chosen.push_back(values[checked_position(position, values.size())]);
  return chosen;
}

/// The captured values, which a cut may put there, and then the operands.
Values shared_values(const Call& c) {
  Values shared = c.captured;
  std::ranges::copy(c.all(), std::back_inserter(shared));
  return shared;
}

Values operands_among(const Call& c, const Values& shared) {
  return {shared.begin() + std::ssize(c.captured), shared.end()};
}

Value test_condition(Builder& b, const Call& c, const Values& shared, const Values& operands) {
  return truth_of(b, picked(c.build_block(0, b, shared, picked(operands, c.integers("cond_input_locs"))), {0})[0]);
}

/// A body gives its rows and then its states, and the core's loop takes them the other way round.
Values states_first(Values values, std::int64_t rows) {
  std::rotate(values.begin(), values.begin() + static_cast<std::ptrdiff_t>(checked_position(rows, values.size() + 1)),
              values.end());
  return values;
}

Values rows_first(const Values& values, std::int64_t rows) { return states_first(values, std::ssize(values) - rows); }

Values cond_rule(Builder& b, const Call& c) {
  const Values shared = shared_values(c);
  return build_if(b, test_condition(b, c, shared, c.all()), shared,
                  [&](Builder& inner, const Values& seen, bool taken) {
                    const Ints positions = c.integers(taken ? "then_input_locs" : "else_input_locs");
                    return c.build_block(taken ? 1 : 2, inner, seen, picked(operands_among(c, seen), positions));
                  });
}

Values while_loop_rule(Builder& b, const Call& c) {
  const Ints inputs = c.integers("func_input_locs"), variables = c.integers("func_var_locs");
  const std::int64_t rows = c.integer("num_out_data"), limit = c.integer("max_iterations");
  const Values shared = shared_values(c), initial = picked(picked(c.all(), inputs), variables);
  const auto body = [&](Builder& inner, const Iteration& step) {
    Values operands = operands_among(c, step.shared), arguments = picked(operands, inputs);
    for (std::size_t i = 0; i < variables.size(); ++i) arguments[variables[i]] = step.carried[i];
    Values next = states_first(c.build_block(1, inner, step.shared, arguments), rows);
    if (std::ssize(next) != rows + std::ssize(variables)) refuse("its body does not give each of its variables");
    for (std::size_t i = 0; i < variables.size(); ++i) operands[inputs[variables[i]]] = next[i];
    next.insert(next.begin(), test_condition(inner, c, step.shared, operands));
    return next;
  };
  const Value starts = test_condition(b, c, shared, c.all());
  Values results = rows_first(build_loop(b, dim_scalar(b, limit), starts, initial, shared, body), rows);
  // MXNet always gives `max_iterations` rows, and leaves those after the last iteration undefined.
  for (Value& stacked : std::span(results).first(static_cast<std::size_t>(rows))) {
    Shape widths(2 * stacked.shape().size());
    widths[1] = limit - stacked.dim(0);
    stacked = pad_axes(b, stacked, widths, PadMode::kConstant, scalar(b, stacked.dtype(), 0));
  }
  return results;
}

/// Its operands are the data, the states and then the rest.
Values foreach_rule(Builder& b, const Call& c) {
  Ints positions = c.integers("in_data_locs");
  const std::int64_t data = std::ssize(positions), states = std::ssize(c.integers("in_state_locs"));
  for (const char* list : {"in_state_locs", "remain_locs"})
    std::ranges::copy(c.integers(list), std::back_inserter(positions));
  if (positions.size() != c.all().size()) refuse("it does not place each of its operands");
  const std::int64_t rows = c.integer("num_out_data");
  const Dim count = c[0].dim(0);
  for (const Value x : picked(c.all(), axis_range(0, data))) b.unify(x.dim(0), count, "its data must have one length");
  const auto body = [&](Builder& inner, const Iteration& step) {
    Values operands = operands_among(c, step.shared), arguments(operands.size());
    for (std::int64_t i = 0; i < data; ++i) {
      operands[i] = gather(inner, operands[i], step.index, 0);
      if (operands[i].rank() == 0) operands[i] = reshape(inner, operands[i], {1});
    }
    std::ranges::copy(step.carried, operands.begin() + data);
    for (std::size_t i = 0; i < operands.size(); ++i)
      arguments[checked_position(positions[i], operands.size())] = operands[i];
    if (std::ranges::count(arguments, Value()) > 0) refuse("it does not place each of its operands");
    return states_first(c.build_block(0, inner, step.shared, arguments), rows);
  };
  const Values initial = picked(c.all(), axis_range(data, data + states));
  return rows_first(build_counted_loop(b, count, initial, shared_values(c), body), rows);
}

}  // namespace

std::vector<Rule> control_rules() {
  return {{"_cond", cond_rule}, {"_while_loop", while_loop_rule}, {"_foreach", foreach_rule}};
}

}  // namespace kiln::mxnet
