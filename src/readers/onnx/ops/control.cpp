// If, Loop and Scan.
#include <algorithm>

#include "readers/onnx/ops/common.hpp"
#include "readers/subgraphs.hpp"

namespace kiln::onnx {
namespace {

/// A loop that builds a sequence is written out, up to this many iterations.
constexpr std::int64_t kMostUnrolled = 10'000;

Values as_tensors(const Items& items) {
  Values values;
  for (const Item& item : items) {
    if (!item.tensor) refuse("a sequence or optional cannot depend on a condition that only the run decides");
    values.push_back(item.tensor);
  }
  return values;
}

/// The values that a node's subgraphs take from around them.
class Captures {
 public:
  explicit Captures(const Call& call) : call_(call) {
    for (const std::string_view name : call.node().captures) items_.push_back(call.scope().find(name));
  }

  Values tensors() const {
    Values values;
    for (const Item& item : items_) {
      const Values held = item.sequence.value_or(Values{item.tensor});
      values.insert(values.end(), held.begin(), held.end());
    }
    return values;
  }

  /// Reads a subgraph as part of the graph around it.
  Items run_inline(std::string_view graph, const Items& arguments) const {
    return call_.scope().run_subgraph(call_.node(), call_.graph(graph), call_.scope().builder(), arguments, items_);
  }

  /// Reads a subgraph into `inner`, where `seen` starts with what stands for `tensors()`.
  Values run_inside(Builder& inner, const Values& seen, std::string_view graph, const Items& arguments) const {
    Items items = items_;
    auto next = seen.begin();
    for (Item& item : items) {
      for (Value& value : item.sequence ? std::span(*item.sequence) : std::span(&item.tensor, 1)) value = *next++;
    }
    return as_tensors(call_.scope().run_subgraph(call_.node(), call_.graph(graph), inner, arguments, items));
  }

 private:
  const Call& call_;
  Items items_;
};

std::optional<bool> known_truth(Builder& b, Value condition) {
  const std::optional<Shape> known = b.known_dims(condition);
  if (!known || known->size() != 1 || !(*known)[0].is_constant()) return std::nullopt;
  return (*known)[0] != 0;
}

/// The value of a condition on sizes when none of them is 0 or 1.
bool usual_truth(const Dim& condition) {
  Bindings usual;
  for (const Dim& symbol : condition.symbols()) {
    usual.set(symbol.symbol_name(), std::min(std::max<std::int64_t>(symbol.min(), 64), symbol.max()));
  }
  return condition.evaluate(usual) != 0;
}

Items if_op(Builder& b, const Call& c) {
  const Value condition = c.scalar(0);
  const Captures captures(c);
  const auto branch_name = [](bool taken) { return taken ? "then_branch" : "else_branch"; };
  if (const std::optional<bool> taken = known_truth(b, condition)) return captures.run_inline(branch_name(*taken), {});
  try {
    const Values results =
        build_if(b, condition, captures.tensors(), [&](Builder& inner, const Values& seen, bool taken) {
          return captures.run_inside(inner, seen, branch_name(taken), {});
        });
    return {results.begin(), results.end()};
  } catch (const ValueError& error) {
    // PyTorch writes squeeze() of a dynamic axis as an If whose branches differ in rank. An engine can hold one of
    // them, and refuse the shapes that need the other.
    const std::optional<Shape> on_sizes = b.known_dims(condition);
    if (!on_sizes) throw;
    const bool taken = usual_truth((*on_sizes)[0]);
    const std::string reason = format("only its {} is in the engine, because {}", branch_name(taken), error.what());
    c.scope().import().context.reporter.warn(format("node '{}' (If): {}", printable(c.node().name), reason));
    b.require((*on_sizes)[0], Relation::kEqual, taken ? 1 : 0, reason);
    return captures.run_inline(branch_name(taken), {});
  }
}

/// The body's inputs. Some exporters declare the counter and the condition as vectors of one.
Items loop_arguments(Builder& b, const GraphDef& body, Value index, Value condition, const Items& carried) {
  Items arguments{index, condition};
  for (std::size_t i = 0; i < 2 && i < body.inputs.size(); ++i) {
    const auto type = body.types.find(body.inputs[i]);
    if (type == body.types.end() || type->second.encoded().empty()) continue;
    const DeclaredInput declared = parse_type(body.inputs[i], type->second);
    if (declared.shape) arguments[i] = reshape(b, arguments[i].tensor, Shape(declared.shape->size(), 1));
  }
  arguments.insert(arguments.end(), carried.begin(), carried.end());
  return arguments;
}

Items unrolled_loop(Builder& b, const Call& c, Value limit, Value condition, Items carried) {
  const Captures captures(c);
  const std::optional<Tensor> count = b.known_value(limit);
  const std::int64_t& nodes_read = c.scope().import().nodes_read;
  std::vector<Values> stacked;
  for (std::int64_t i = 0; !count || i < count->to_ints()[0]; ++i) {
    const std::optional<bool> go_on = known_truth(b, condition);
    if (!count || !go_on || i >= kMostUnrolled) {
      refuse("a loop that carries a sequence must have a fixed number of iterations, at most {}", kMostUnrolled);
    }
    if (!*go_on) break;
    const std::int64_t read_before = nodes_read;
    const Items results =
        captures.run_inline("body", loop_arguments(b, c.graph("body"), dim_scalar(b, i), condition, carried));
    if (results.size() <= carried.size()) refuse("its body returns fewer values than it carries");
    const auto rest = results.begin() + 1 + std::ssize(carried);
    // Where the count alone ends the loop, one iteration tells what the rest will take.
    const std::int64_t to_come = std::min(count->to_ints()[0], kMostUnrolled) - i - 1;
    if (results[0].tensor == condition && nodes_read + to_come * (nodes_read - read_before) > kMaxNodes) {
      refuse("the model expands to more than {} nodes", kMaxNodes);
    }
    condition = as_tensors({results[0]})[0];
    carried.assign(results.begin() + 1, rest);
    const Values scanned = as_tensors({rest, results.end()});
    stacked.resize(scanned.size());
    for (std::size_t k = 0; k < scanned.size(); ++k) stacked[k].push_back(scanned[k]);
  }
  for (const Values& parts : stacked) carried.emplace_back(stack(b, parts, 0));
  return carried;
}

Items loop_op(Builder& b, const Call& c) {
  const Value limit = c.optional(0) ? c.scalar(0) : dim_scalar(b, INT64_MAX);
  const Value condition = c.optional(1) ? c.scalar(1) : scalar(b, DType::kBool, 1);
  const Items carried(c.items().begin() + std::min<std::ptrdiff_t>(2, std::ssize(c.items())), c.items().end());
  if (std::any_of(carried.begin(), carried.end(), [](const Item& item) { return !item.tensor; })) {
    return unrolled_loop(b, c, limit, condition, carried);
  }
  const Captures captures(c);
  const Values results = build_loop(
      b, limit, condition, as_tensors(carried), captures.tensors(), [&](Builder& inner, const Iteration& step) {
        const Items state(step.carried.begin(), step.carried.end());
        Values next = captures.run_inside(inner, step.shared, "body",
                                          loop_arguments(inner, c.graph("body"), step.index, step.condition, state));
        if (!next.empty()) next[0] = reshape(inner, next[0], {});
        return next;
      });
  return {results.begin(), results.end()};
}

Values scan(Builder& b, const Call& c, const Values& inputs) {
  const auto count = static_cast<std::size_t>(c.positive("num_scan_inputs"));
  if (count > inputs.size()) refuse("num_scan_inputs is {}, but it has {} inputs", count, inputs.size());
  const Values state(inputs.begin(), inputs.end() - static_cast<std::ptrdiff_t>(count));
  const auto setting = [&](std::string_view name, std::size_t i) {
    const Ints values = c.integers(name, Ints());
    return i < values.size() ? values[i] : 0;
  };
  const auto reversed_if = [&](bool reverse, Value x) { return reverse ? slice(b, x, 0, {}, {}, -1) : x; };
  const Captures captures(c);
  Values shared = captures.tensors();
  const std::size_t first = shared.size();
  for (std::size_t i = 0; i < count; ++i) {
    const Value by_step = move_axis(b, inputs[state.size() + i], setting("scan_input_axes", i), 0);
    shared.push_back(reversed_if(setting(c.opset() < 9 ? "directions" : "scan_input_directions", i) != 0, by_step));
    b.require(by_step.dim(0), Relation::kEqual, shared[first].dim(0), "scanned inputs must have one length");
  }
  Values results =
      build_counted_loop(b, shared[first].dim(0), state, shared, [&](Builder& inner, const Iteration& step) {
        Items arguments(step.carried.begin(), step.carried.end());
        for (std::size_t i = 0; i < count; ++i)
          arguments.emplace_back(gather(inner, step.shared[first + i], step.index, 0));
        return captures.run_inside(inner, step.shared, "body", arguments);
      });
  for (std::size_t i = 0; state.size() + i < results.size(); ++i) {
    Value& result = results[state.size() + i];
    result =
        move_axis(b, reversed_if(setting("scan_output_directions", i) != 0, result), 0, setting("scan_output_axes", i));
  }
  return results;
}

Items scan_op(Builder& b, const Call& c) {
  if (c.opset() >= 9) {
    const Values results = scan(b, c, c.tensors());
    return {results.begin(), results.end()};
  }
  // Opset 8 scans each entry of a batch.
  c.refuse_input(0, "sequence_lens");
  if (c[1].dim(0).max() > kMostUnrolled) refuse("the batch size must be fixed, and at most {}", kMostUnrolled);
  std::vector<Values> entries(c.node().outputs.size());
  for (std::int64_t i = 0; i < c[1].dim(0).value(); ++i) {
    Values inputs = c.tensors(1);
    for (Value& input : inputs) input = slice_at(b, input, 0, i);
    const Values results = scan(b, c, inputs);
    expect_count(results.size(), entries.size(), "the body's outputs");
    for (std::size_t k = 0; k < results.size(); ++k) entries[k].push_back(results[k]);
  }
  Items results;
  for (const Values& parts : entries) results.emplace_back(stack(b, parts, 0));
  return results;
}

Items sequence_map_op(Builder&, const Call& c) {
  const Captures captures(c);
  Items mapped(c.node().outputs.size(), Item::sequence_of({}));
  for (std::size_t i = 0; i < c.sequence(0).size(); ++i) {
    Items arguments;
    for (const Item& item : c.items()) {
      if (item.sequence) expect_count(item.sequence->size(), c.sequence(0).size(), "each sequence");
      arguments.emplace_back(item.sequence ? (*item.sequence)[i] : item.tensor);
    }
    const Values results = as_tensors(captures.run_inline("body", arguments));
    expect_count(results.size(), mapped.size(), "the body's outputs");
    for (std::size_t k = 0; k < results.size(); ++k) mapped[k].sequence->push_back(results[k]);
  }
  return mapped;
}

}  // namespace

Rules control_rules() {
  return {
      {"If", if_op, "then_branch else_branch"},
      {"Loop", loop_op, "body"},
      {"Scan", scan_op,
       "body num_scan_inputs directions scan_input_axes scan_input_directions scan_output_axes scan_output_directions"},
      {"SequenceMap", sequence_map_op, "body"},
  };
}

}  // namespace kiln::onnx
