// If and Scan.
#include <algorithm>

#include "readers/onnx/ops/captures.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

const char* branch_name(bool taken) { return taken ? "then_branch" : "else_branch"; }

/// Nothing if the branches' results do not match, or if one branch cannot take its operands.
std::optional<Items> read_both_branches(Builder& b, const Captures& captures, Value condition) {
  Branches branches(b, condition, captures.tensors());
  std::array<Items, 2> results;
  for (const bool taken : {true, false}) {
    try {
      results[taken] = captures.run_inside(branches.builder(taken), branches.seen(taken), branch_name(taken), {});
    } catch (const ValueError& error) {
      if (is_refused_form(error) && is_passed(condition)) throw;
      return std::nullopt;
    }
  }
  if (results[0].size() != results[1].size()) refuse("its branches give different numbers of results");
  if (!std::ranges::equal(results[0], results[1], can_merge)) return std::nullopt;
  return merge_branches(std::move(branches), std::move(results));
}

Items if_op(Builder& b, const Call& c) {
  const Value condition = c.scalar(0);
  const Captures captures(c);
  const std::optional<Shape> on_sizes = b.known_dims(condition);
  if (const std::optional<bool> taken = on_sizes ? c.scope().settled((*on_sizes)[0]) : std::nullopt) {
    return captures.run_inline(branch_name(*taken), {});
  }
  if (std::optional<Items> results = read_both_branches(b, captures, condition)) return *results;
  if (on_sizes) throw Undecided{(*on_sizes)[0]};  // NOLINT(hicpp-exception-baseclass)
  // A fork needs the condition as a size, and will read this node again.
  const Dim flag = b.fresh_symbol("condition", 0, 1);
  b.add_multi(op::ReadDims{{flag}, true}, {cast(b, condition, DType::kInt64)});
  c.scope().bind(c.node().inputs[0], b.add(op::Dims{DType::kBool, Ints(c[0].shape().size(), 1), {flag}}));
  throw Undecided{flag, true};  // NOLINT(hicpp-exception-baseclass)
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
        return as_tensors(captures.run_inside(inner, step.shared, "body", arguments));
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

}  // namespace

Rules control_rules() {
  return {
      {"If", if_op, "then_branch else_branch"},
      {"Scan", scan_op,
       "body num_scan_inputs directions scan_input_axes scan_input_directions scan_output_axes scan_output_directions"},
  };
}

}  // namespace kiln::onnx
