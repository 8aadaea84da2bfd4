// Turns ONNX graphs into Builder calls.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "kiln/error.hpp"
#include "readers/onnx/item.hpp"
#include "readers/onnx/tensors.hpp"

namespace kiln::onnx {

/// Refuses what ONNX allows and we do not read, and names ONNX Runtime as the remedy.
[[noreturn]] void refuse_form(std::string_view what);
/// Whether `error` comes from that, rather than from operands that no runtime would take.
bool is_refused_form(const ValueError& error);

/// Thrown by a node that cannot be read until it is known whether `condition` is 1 or 0. Its scope then forks.
struct Undecided {
  Dim condition;
  bool is_data = false;  ///< Whether it is the model's own data, rather than a test on sizes.
};

/// What all the scopes of one model share.
struct Import {
  const Model& model;
  const ReadContext& context;
  TensorReader tensors;
  std::int64_t nodes_read = 0;
  /// Subgraphs may reuse a name, but a weight's must be unique. The key is where its bytes are.
  std::map<const char*, std::string> weight_names = {};
  std::set<std::string> taken_names = {}, warnings = {};
  /// The tensors that are the integers of quantised weights, which a refit may change as it does floats.
  std::set<std::string_view> weight_codes = {};
  Shape cache_lengths = {};  ///< The symbols on the axes of the inputs `past_key_values.*`, the batch aside.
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
  /// Reads `nodes`, which are in order, and returns `outputs`.
  Items run(const std::vector<const NodeDef*>& nodes, const Names& outputs);

  /// The value of a condition on sizes, if it is constant or a fork has settled it.
  std::optional<bool> settled(const Dim& condition) const;
  /// The same, but throws Undecided if there is none.
  bool decide(const Dim& condition) const;

  /// Reads `graph`, a subgraph of `owner`, into `into`. `captured` stands for the owner's captures there.
  Items run_subgraph(const NodeDef& owner, const GraphDef& graph, Builder& into, const Items& arguments,
                     const Items& captured) const;

 private:
  friend class Fork;

  struct Schedule {
    const std::vector<const NodeDef*>& nodes;
    const Names& outputs;
  };

  /// Reads the node at `position`, and more if it forks. Returns the next position.
  std::size_t step(const Schedule& schedule, std::size_t position);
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
  std::vector<std::pair<Dim, bool>> assumptions_;
  OuterSizes given_sizes_;  ///< Those that the scope around this one knows too.
  int open_forks_ = 0;      ///< The forks in one of whose sides it lies.
};

}  // namespace kiln::onnx
