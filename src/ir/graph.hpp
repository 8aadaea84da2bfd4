#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/op.hpp"

namespace kiln {

struct Node;

/// One result of a node; valid while its graph lives. A default one stands for "none".
class Value {
 public:
  Value() = default;
  Value(const Node* node, int index) : node_(node), index_(index) {}

  explicit operator bool() const { return node_ != nullptr; }
  const Node& node() const { return *node_; }
  int index() const { return index_; }
  /// Numbers the graph's values from 0, for tables indexed by value.
  std::size_t id() const;

  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  /// A negative axis counts from the end. Refuses one that is out of range.
  const Dim& dim(std::int64_t axis) const;
  /// The source model's name for a tensor with these very elements; may be empty.
  const std::string& name() const;

  /// The producer's attributes, or null if it is another op.
  template <class T>
  const T* as() const;
  /// Operand `index` of the producer.
  Value input(std::size_t index) const;
  /// The elements of a literal or a weight; else null.
  const Tensor* constant() const;
  /// Whether it is a constant that a refit may change. A rewrite that relies on its elements must pin it.
  bool is_weight() const;
  /// The value of a literal with one element.
  std::optional<double> scalar() const;

  bool operator==(const Value&) const = default;

 private:
  const Node* node_ = nullptr;
  int index_ = 0;
};

/// A node of the model as its author wrote it.
struct SourceNode {
  std::string name, op;

  bool operator==(const SourceNode&) const = default;
  KILN_ATTRIBUTES(name, op)
};

struct Node {
  struct Result {
    TensorType type;
    std::string name;
  };

  Op op;
  std::vector<Value> inputs;
  std::vector<Result> results;
  std::vector<SourceNode> sources;
  std::size_t position = 0;  ///< In Graph::nodes().
  std::size_t first_value = 0;

  Value output(int index = 0) const { return {this, index}; }
  std::vector<Value> outputs() const;
  /// "node 'conv1' (Conv)", in the source's terms.
  std::string describe() const;
};

inline const TensorType& Value::type() const { return node_->results[static_cast<std::size_t>(index_)].type; }
inline std::size_t Value::id() const { return node_->first_value + static_cast<std::size_t>(index_); }
template <class T>
const T* Value::as() const {
  return node_->op.as<T>();
}

std::vector<DType> dtypes_of(std::span<const Value> values);

KILN_NAMED_ENUM(Relation, kEqual, kLessEqual, kEqualOrOne)

/// A condition on sizes that could not be proved, checked whenever its symbols are bound.
struct Guard {
  Relation relation = Relation::kEqual;  ///< EqualOrOne: `a` is `b` or 1.
  Dim a, b;
  std::string reason;

  bool holds(std::int64_t a_value, std::int64_t b_value) const;
  KILN_ATTRIBUTES(relation, a, b, reason)
};

/// An input or output of a graph.
struct Port {
  std::string name;
  Value value;
  std::string format = {};  ///< "nchw", "nhwc" or empty.
};

/// Nodes in an order in which they can run. Only a Builder makes one, and it never changes afterwards.
class Graph {
 public:
  Graph();
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph&& other) noexcept;
  ~Graph();

  const std::vector<const Node*>& nodes() const { return order_; }
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }
  const std::vector<Guard>& guards() const { return guards_; }
  /// The Params whose elements a rewrite relied on, sorted; a refit must refuse them.
  const std::vector<std::string>& pinned_params() const { return pinned_params_; }

  std::size_t value_count() const { return users_.size(); }
  /// One entry for each operand that reads `value`.
  std::span<const Node* const> users(Value value) const { return users_[value.id()]; }
  bool is_output(Value value) const { return is_output_[value.id()]; }
  /// The one node that reads `value`, if there is no other and it is not an output; else null.
  const Node* only_user(Value value) const;

 private:
  friend class Builder;
  std::vector<std::unique_ptr<Node>> storage_;
  std::vector<const Node*> order_;
  std::vector<Port> inputs_, outputs_;
  std::vector<Guard> guards_;
  std::vector<std::string> pinned_params_;
  std::vector<std::vector<const Node*>> users_;
  std::vector<bool> is_output_;
};

/// The text form: one line a node.
std::string to_string(const Graph& graph);
std::string to_string(const Node& node);
/// The same, with other text for each node.
std::string to_string(const Graph& graph, const std::function<std::string(const Node&)>& node_text);

}  // namespace kiln

template <>
struct std::hash<kiln::Value> {
  std::size_t operator()(const kiln::Value& value) const noexcept { return value.id(); }
};
