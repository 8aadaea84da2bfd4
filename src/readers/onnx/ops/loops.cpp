// Loop and SequenceMap.
#include <algorithm>

#include "readers/onnx/ops/captures.hpp"
#include "readers/onnx/ops/common.hpp"

namespace kiln::onnx {
namespace {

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

/// A loop written out, so that its sequences keep known lengths. Nothing unless its iterations are known, and few.
std::optional<Items> unrolled_loop(Builder& b, const Call& c, Value limit, Value condition, Items carried) {
  const Captures captures(c);
  const std::optional<Tensor> count = b.known_value(limit);
  const std::int64_t& nodes_read = c.scope().import().nodes_read;
  std::vector<Values> stacked;
  for (std::int64_t i = 0; !count || i < count->to_ints()[0]; ++i) {
    const std::optional<bool> go_on = known_truth(b, condition);
    if (!count || !go_on || i >= kMostUnrolled) return std::nullopt;
    if (!*go_on) break;
    const std::int64_t read_before = nodes_read;
    const Items results =
        captures.run_inline("body", loop_arguments(b, c.graph("body"), dim_scalar(b, i), condition, carried));
    if (results.size() <= carried.size()) refuse("its body returns fewer values than it carries");
    const auto rest = results.begin() + 1 + std::ssize(carried);
    const Value next = as_tensors({results[0]})[0];
    // Where the count alone ends the loop, one iteration tells what the rest will take.
    const std::int64_t to_come = count->to_ints()[0] - i - 1;
    if (next == condition &&
        (to_come >= kMostUnrolled || nodes_read + to_come * (nodes_read - read_before) > kMaxNodes)) {
      return std::nullopt;
    }
    condition = next;
    carried.assign(results.begin() + 1, rest);
    const Values scanned = as_tensors({rest, results.end()});
    stacked.resize(scanned.size());
    for (std::size_t k = 0; k < scanned.size(); ++k) stacked[k].push_back(scanned[k]);
  }
  for (const Values& parts : stacked) carried.emplace_back(stack(b, parts, 0));
  return carried;
}

/// Whether the body does nothing with the sequence that it carries at `index` but add to its end.
bool only_appends(const GraphDef& body, std::size_t index) {
  if (index + 2 >= body.inputs.size() || index + 1 >= body.outputs.size()) return false;
  std::string_view name = body.inputs[index + 2];
  int insertions = 0;
  for (const NodeDef* node : schedule(body, body.outputs)) {
    if (std::ranges::count(node->inputs, name) + std::ranges::count(node->captures, name) == 0) continue;
    const bool appends = node->op == "SequenceInsert" && (node->inputs.size() == 2 || node->inputs.back().empty());
    const auto reads_it = [&](const NodeDef& other) {
      return &other != node && std::ranges::count(other.inputs, name) + std::ranges::count(other.captures, name) > 0;
    };
    if ((!appends && node->op != "Identity") || node->outputs.size() != 1) return false;
    if (std::ranges::any_of(body.nodes, reads_it) || std::ranges::count(body.outputs, name) > 0) return false;
    insertions += appends ? 1 : 0;
    name = node->outputs[0];
  }
  return insertions > 0 && name == body.outputs[index + 1];
}

/// Gathers what each iteration adds to some sequences. The loop stacks their tables and joins their elements, which
/// takes linear time where carrying them would take quadratic.
class Additions {
 public:
  /// Appends the tables, and then the elements, to the results of a body.
  void give(Builder& inner, const std::vector<Values>& added, Values& results) {
    sequences_.clear();
    for (const Values& items : added) results.push_back(sequences_.emplace_back(pack(inner, items)).table);
    for (const PackedSequence& sequence : sequences_) results.push_back(sequence.elements);
  }

  /// Takes them off the results of the loop.
  std::vector<PackedSequence> take(Builder& b, const OuterSizes& outer, Values& results) && {
    const std::size_t first = results.size() - 2 * sequences_.size();
    for (std::size_t i = 0; i < sequences_.size(); ++i) {
      const Value tables = results[first + i];
      sequences_[i].table = flatten(b, tables, 2);
      sequences_[i].elements = results[first + sequences_.size() + i];
      sequences_[i].keep_common(outer);
    }
    results.resize(first);
    return std::move(sequences_);
  }

 private:
  std::vector<PackedSequence> sequences_;
};

/// A Loop that stays one in the graph.
class RolledLoop {
 public:
  RolledLoop(Builder& b, const Call& c, Items initial) : b_(b), c_(c), captures_(c), initial_(std::move(initial)) {
    outer_.add(values_in(initial_));
    outer_.add(captures_.tensors());
    for (const Item& item : initial_) {
      const bool is_added_to = item.is_sequence() && only_appends(c.graph("body"), carried_.size());
      if (is_added_to) added_to_.push_back(carried_.size());
      carried_.push_back(is_added_to                                   ? Item::sequence_of({})
                         : item.is_sequence() && !item.is_empty_list() ? Item(item.as_packed(b))
                                                                       : item);
    }
  }

  Items read(Value limit, Value condition) && {
    const auto body = [&](Builder& inner, const Iteration& step) { return read_body(inner, step); };
    Values results;
    for (bool is_built = false; !is_built;) {
      try {
        results = build_loop(b_, limit, condition, values_in(carried_), captures_.tensors(), body,
                             static_cast<int>(added_to_.size()));
        is_built = true;
      } catch (const Widened&) {  // NOLINT(bugprone-empty-catch): the next reading has the wider form.
      }
    }
    const std::vector<PackedSequence> added = std::move(additions_).take(b_, outer_, results);
    Items items = with_values(carried_, results);
    for (std::size_t i = 0; i < added.size(); ++i) {
      const Item& first = initial_[added_to_[i]];
      items[added_to_[i]] = first.is_empty_list() ? added[i] : appended(b_, first.as_packed(b_), added[i]);
    }
    items.insert(items.end(), results.begin() + std::ssize(values_in(carried_)), results.end());
    return items;
  }

 private:
  /// Says that an iteration put into a carried sequence what its form did not allow for.
  struct Widened : std::exception {};

  Values read_body(Builder& inner, const Iteration& step) {
    const Items state = with_values(carried_, step.carried);
    Items next = captures_.run_inside(inner, step.shared, "body",
                                      loop_arguments(inner, c_.graph("body"), step.index, step.condition, state));
    if (next.size() <= state.size()) refuse("its body returns fewer values than it carries");
    next[0] = reshape(inner, as_tensors({next[0]})[0], {});
    as_tensors({next.begin() + 1 + std::ssize(state), next.end()});
    std::vector<Values> added;
    for (const std::size_t i : added_to_) added.push_back(std::exchange(next[1 + i].sequence.value(), {}));
    for (std::size_t i = 0; i < state.size(); ++i) conform(inner, carried_[i], next[1 + i]);
    Values results = values_in(next);
    additions_.give(inner, added, results);
    return results;
  }

  /// Gives `next` the form in which the loop carries it, or widens that form.
  void conform(Builder& inner, Item& carried, Item& next) {
    if (carried.is_sequence() != next.is_sequence() || !carried.tensor != !next.tensor) {
      refuse("an optional cannot be filled or emptied by a loop whose iterations only the run knows");
    }
    if (!next.is_sequence() || (carried.is_empty_list() && next.is_empty_list())) return;
    next = next.is_empty_list() ? empty_like(inner, carried.packed->elements.dtype(), carried.packed->common)
                                : next.as_packed(inner);
    const bool was_empty = carried.is_empty_list();
    if (was_empty) carried = empty_like(b_, next.packed->elements.dtype(), next.packed->common);
    const PackedSequence::CommonSizes before = carried.packed->common;
    carried.packed->keep_common(next.packed->common);
    carried.packed->keep_common(outer_);
    if (was_empty || carried.packed->common != before) throw Widened();
  }

  Builder& b_;
  const Call& c_;
  Captures captures_;
  Items initial_, carried_;
  std::vector<std::size_t> added_to_;  ///< The sequences that are not carried, since the body only appends to them.
  Additions additions_;
  OuterSizes outer_;
};

Items loop_op(Builder& b, const Call& c) {
  const Value limit = c.optional(0) ? c.scalar(0) : dim_scalar(b, INT64_MAX);
  const Value condition = c.optional(1) ? c.scalar(1) : scalar(b, DType::kBool, 1);
  const Items carried(c.items().begin() + std::min<std::ptrdiff_t>(2, std::ssize(c.items())), c.items().end());
  if (std::ranges::any_of(carried, [](const Item& item) { return !item.tensor; })) {
    if (std::optional<Items> results = unrolled_loop(b, c, limit, condition, carried)) return *results;
  }
  return RolledLoop(b, c, carried).read(limit, condition);
}

Items map_packed_sequences(Builder& b, const Call& c) {
  const Captures captures(c);
  Items inputs = c.items();
  for (Item& input : inputs) {
    if (!input.is_sequence()) continue;
    input = input.as_packed(b);
    b.require(input.packed->length(), Relation::kEqual, inputs[0].packed->length(),
              "the sequences must have one length");
  }
  Values shared = captures.tensors();
  const auto first = std::ssize(shared);
  std::ranges::copy(values_in(inputs), std::back_inserter(shared));
  Additions additions;
  const auto body = [&](Builder& inner, const Iteration& step) {
    Items arguments = with_values(inputs, {step.shared.begin() + first, step.shared.end()});
    for (Item& argument : arguments) {
      if (argument.packed) argument = item_at(inner, *argument.packed, step.index);
    }
    std::vector<Values> added;
    for (const Value item : as_tensors(captures.run_inside(inner, step.shared, "body", arguments)))
      added.push_back({item});
    expect_count(added.size(), c.node().outputs.size(), "the body's outputs");
    Values results;
    additions.give(inner, added, results);
    return results;
  };
  Values results =
      build_counted_loop(b, inputs[0].packed->length(), {}, shared, body, static_cast<int>(c.node().outputs.size()));
  OuterSizes outer;
  outer.add(shared);
  const std::vector<PackedSequence> mapped = std::move(additions).take(b, outer, results);
  return {mapped.begin(), mapped.end()};
}

Items sequence_map_op(Builder& b, const Call& c) {
  const Item& first = c.sequence(0);
  if (std::ranges::any_of(c.items(), [](const Item& item) { return item.packed.has_value(); })) {
    return map_packed_sequences(b, c);
  }
  const Captures captures(c);
  Items mapped(c.node().outputs.size(), Item::sequence_of({}));
  for (std::size_t i = 0; i < first.sequence->size(); ++i) {
    Items arguments;
    for (const Item& item : c.items()) {
      if (item.sequence) expect_count(item.sequence->size(), first.sequence->size(), "each sequence");
      arguments.emplace_back(item.sequence ? (*item.sequence)[i] : item.tensor);
    }
    const Values results = as_tensors(captures.run_inline("body", arguments));
    expect_count(results.size(), mapped.size(), "the body's outputs");
    for (std::size_t k = 0; k < results.size(); ++k) mapped[k].sequence->push_back(results[k]);
  }
  return mapped;
}

}  // namespace

Rules loop_rules() { return {{"Loop", loop_op, "body"}, {"SequenceMap", sequence_map_op, "body"}}; }

}  // namespace kiln::onnx
