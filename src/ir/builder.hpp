#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/graph.hpp"

namespace kiln {

/// Computes an op's results from host tensors, given their types. The reference back end supplies it.
using Evaluator = std::vector<Tensor> (*)(const Op& op, std::span<const Tensor> operands,
                                          std::span<const TensorType> results);

/// Makes a Graph. It infers each node's types, refuses operands that do not fit, and records as guards whatever it
/// cannot prove. Arithmetic on sizes never becomes a node: it is done here, on Dims. compose.hpp has the shorthands.
class Builder {
 public:
  explicit Builder(Evaluator evaluator);
  Builder(Builder&& other) noexcept;
  ~Builder();

  /// A builder for a subgraph, whose fresh symbols differ from this one's.
  Builder nested() const;
  Evaluator evaluator() const;

  /// The source nodes that the next nodes stand for.
  void set_sources(std::vector<SourceNode> sources);
  void add_sources(std::span<const SourceNode> sources);
  const std::vector<SourceNode>& sources() const;

  Value input(std::string name, TensorType type, std::string format = {});
  Value literal(Tensor data);
  /// A named weight of the source. Floats become Params, which keep their identity; other types become literals.
  Value weight(std::string name, Tensor data);

  /// Adds a node with one result. It may return an existing value instead, as for a Reshape that changes nothing.
  Value add(const Op& op, std::vector<Value> operands = {});
  std::vector<Value> add_multi(const Op& op, std::vector<Value> operands);
  /// Computes `op` on constant operands now. A result that depends on a weight is a weight, with its recipe.
  std::vector<Value> fold(const Op& op, const std::vector<Value>& operands);

  /// Gives a value its name in the source, unless it has one.
  void name(Value value, const std::string& name);
  void output(std::string name, Value value, std::string format = {});

  /// Says that the model was exported at the batch size `fixed`, and is being read for `batch` instead.
  void replace_fixed_batch(std::int64_t fixed, Dim batch);
  /// That batch size and its replacement, if there is one.
  const std::optional<std::pair<std::int64_t, Dim>>& replaced_batch() const;

  /// A new symbol, for a size that the inputs' shapes do not decide.
  Dim fresh_symbol(const std::string& hint, std::int64_t min = 0, std::int64_t max = Dim::kUnbounded);
  /// A number that no other call gives, in this graph or those around it.
  int fresh_number();
  /// Refuses the model now if the relation cannot hold, and otherwise any input shape for which it does not.
  void require(const Dim& a, Relation relation, const Dim& b, const std::string& reason);
  /// Requires `a == b` and returns the simpler of the two.
  Dim unify(const Dim& a, const Dim& b, const std::string& reason);
  /// The shape to which all of these broadcast.
  Shape broadcast_shapes(std::span<const Shape> shapes);

  /// The elements of `value`, if they follow from constants alone. Pins the Params that they depend on.
  std::optional<Tensor> known_value(Value value);
  /// The elements of a small integer tensor, if they follow from constants and the inputs' shapes.
  std::optional<Shape> known_dims(Value value);
  /// The same, but elements that depend on data become fresh symbols, no less than `min`, which are read at run time.
  Shape dims(Value value, std::int64_t min = -Dim::kUnbounded);
  /// Requires a bool to be true throughout. If it depends on data, a run stops there to see it.
  void require(Value condition, const std::string& reason);
  /// Marks the Params behind a constant as not refittable.
  void pin(Value constant);
  /// Takes over the guards and pins of a graph that is being rewritten.
  void inherit(const Graph& graph);
  void inherit(std::span<const Guard> guards, std::span<const std::string> pinned_params);

  /// Ends the graph. Nodes that lead neither to an output nor to one of `also_keep` are dropped.
  Graph finish_pruned(std::span<const Value> also_keep = {}) &&;
  /// Ends the graph with every node that was added.
  Graph finish() &&;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kiln
