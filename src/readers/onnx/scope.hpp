// Turns ONNX graphs into Builder calls.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "readers/onnx/tensors.hpp"

namespace kiln::onnx {

/// What an ONNX name stands for: a tensor, a sequence whose length is known, or nothing (an empty optional). Sequences
/// and optionals exist only while the model is read.
struct Item {
  Item() = default;
  Item(Value value) : tensor(value) {}  // NOLINT(google-explicit-constructor)
  static Item sequence_of(std::vector<Value> values);

  Value tensor;
  std::optional<std::vector<Value>> sequence;
};
using Items = std::vector<Item>;

/// What all the scopes of one model share.
struct Import {
  const Model& model;
  const ReadContext& context;
  TensorReader tensors;
  std::int64_t nodes_read = 0;
  /// Subgraphs may reuse a name, but a weight's must be unique. The key is where its bytes are.
  std::map<const char*, std::string> weight_names = {};
  std::set<std::string> taken_names = {};
};

/// The named values of one graph or function body.
class Scope {
 public:
  /// Of the model's main graph.
  Scope(Import& import, Builder& builder);

  Builder& builder() const { return *builder_; }
  Import& import() const { return *import_; }

  void bind(std::string_view name, const Item& item) { items_[name] = item; }
  Item find(std::string_view name);
  /// The type that this graph states for a tensor, if any.
  std::optional<DeclaredInput> declared(std::string_view name) const;
  /// A stored tensor: a weight, unless it has one element, as the constants of formulas do.
  Value constant(std::string_view name, const Initializer& stored);
  void run(const std::vector<const NodeDef*>& nodes);

  /// Reads `graph`, a subgraph of `owner`, into `into`. `captured` stands for the owner's captures there.
  Items run_subgraph(const NodeDef& owner, const GraphDef& graph, Builder& into, const Items& arguments,
                     const Items& captured) const;

 private:
  /// Of a layer with one output or slope: its tensors of one element are weights after all.
  void take_as_weights(Items& inputs);
  Scope child(const GraphDef& graph, Builder& into) const;
  Items run_body(const Items& arguments);
  Items translate(const NodeDef& node);
  Items call_function(const NodeDef& node, const FunctionDef& function, Items arguments,
                      std::vector<Attribute> attributes) const;
  std::vector<Attribute> resolve_attributes(const NodeDef& node) const;

  Import* import_;
  Builder* builder_;
  const GraphDef* graph_;
  const Opsets* opsets_;
  int depth_ = 0;
  std::string prefix_;                 ///< The function calls that lead here.
  std::vector<Attribute> parameters_;  ///< The attributes of the innermost of those calls.
  std::unordered_map<std::string_view, Item> items_;
};

}  // namespace kiln::onnx
