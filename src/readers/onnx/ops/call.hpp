#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "readers/onnx/scope.hpp"

namespace kiln::onnx {

/// One node, as its rule sees it. An accessor with no fallback refuses the node if what it asks for is absent.
class Call {
 public:
  Call(Scope& scope, const NodeDef& node, int opset, Items inputs, std::vector<Attribute> attributes)
      : scope_(scope), node_(node), opset_(opset), inputs_(std::move(inputs)), attributes_(std::move(attributes)) {}

  Scope& scope() const { return scope_; }
  const NodeDef& node() const { return node_; }
  int opset() const { return opset_; }
  /// Whether the node names this output.
  bool wants(std::size_t output) const { return output < node_.outputs.size() && !node_.outputs[output].empty(); }

  // Inputs.
  Value operator[](std::size_t index) const;
  /// None if it is absent.
  Value optional(std::size_t index) const;
  std::vector<Value> tensors(std::size_t first = 0) const;
  const Item& sequence(std::size_t index) const;
  const Items& items() const { return inputs_; }
  /// Refuses an input that the rule has no use for.
  void refuse_input(std::size_t index, std::string_view role) const;
  /// An input with one element, as a tensor of rank 0.
  Value scalar(std::size_t index) const;
  /// The elements of an input that must be known while the engine is built.
  Tensor known(std::size_t index) const;
  std::int64_t known_integer(std::size_t index) const;
  /// An input's elements as sizes, which may be read at run time.
  Shape dims(std::size_t index, std::int64_t min = -Dim::kUnbounded) const;
  Dim dim(std::size_t index, std::int64_t min = -Dim::kUnbounded) const;
  /// A list that old opsets give as an attribute and new ones as an input.
  std::optional<Ints> known_list(std::string_view attribute, std::size_t index) const;
  std::optional<Shape> dims_list(std::string_view attribute, std::size_t index,
                                 std::int64_t min = -Dim::kUnbounded) const;

  // Attributes.
  const std::vector<Attribute>& attributes() const { return attributes_; }
  bool has(std::string_view name) const { return find_attribute(attributes_, name) != nullptr; }
  std::int64_t integer(std::string_view name, std::optional<std::int64_t> fallback = {}) const;
  std::int64_t positive(std::string_view name, std::optional<std::int64_t> fallback = {}) const;
  bool flag(std::string_view name, bool fallback = false) const { return integer(name, fallback ? 1 : 0) != 0; }
  /// The attribute "axis", from 0.
  int axis(int rank, std::optional<std::int64_t> fallback = {}) const;
  double real(std::string_view name, std::optional<double> fallback = {}) const;
  std::string_view text(std::string_view name, std::optional<std::string_view> fallback = {}) const;
  /// The position of a text among `choices`; the first is the default.
  int choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  DType dtype(std::string_view name, std::optional<DType> fallback = {}) const;
  Ints integers(std::string_view name, const std::optional<Ints>& fallback = {}) const;
  /// Empty if absent.
  std::vector<double> reals(std::string_view name) const;
  Names texts(std::string_view name) const;
  Initializer stored_tensor(std::string_view name) const;
  const GraphDef& graph(std::string_view name) const;

 private:
  /// Null if the attribute is absent and not `required`. `kind` is its AttributeProto.AttributeType.
  const Message* find(std::string_view name, int kind, bool required) const;

  Scope& scope_;
  const NodeDef& node_;
  int opset_;
  Items inputs_;
  std::vector<Attribute> attributes_;
};

}  // namespace kiln::onnx
