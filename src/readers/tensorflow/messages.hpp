// TensorFlow's graph messages, as views of the model's bytes.
#pragma once

#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "readers/protobuf.hpp"
#include "support/files.hpp"

namespace kiln::tensorflow {

/// Empty for strings, resources and the other types that an engine cannot hold.
std::optional<DType> find_dtype(std::int64_t code);
DType read_dtype(std::int64_t code);
/// A TensorShapeProto, with -1 for an unknown size. Empty if the rank is unknown.
std::optional<Ints> read_shape(const Message& shape);
/// A TensorProto that lies inside `file`. A few bytes can describe one of any size by repeating its last element, so
/// the model's total of those is kept in `repeated_bytes`.
Tensor read_tensor(const Message& tensor, const Bytes& file, std::int64_t& repeated_bytes);

/// A NodeDef. SavedModels leave out every attribute that has its default value, so each getter takes that value.
struct NodeDef {
  std::string_view name, op;
  std::vector<std::string_view> inputs;
  std::vector<std::pair<std::string_view, Message>> attributes;

  bool has(std::string_view attribute) const;
  /// The AttrValue; an empty one if it is absent.
  Message attribute(std::string_view attribute) const;
  std::int64_t integer(std::string_view attribute, std::int64_t fallback = 0) const;
  float real(std::string_view attribute, float fallback = 0) const;
  bool flag(std::string_view attribute, bool fallback = false) const;
  std::string_view text(std::string_view attribute, std::string_view fallback = {}) const;
  Ints integers(std::string_view attribute, const Ints& fallback = {}) const;
  std::int64_t type_code(std::string_view attribute) const { return this->attribute(attribute).integer(6); }
  DType dtype(std::string_view attribute, std::optional<DType> fallback = {}) const;
  /// A function's name.
  std::string_view function(std::string_view attribute) const { return this->attribute(attribute).message(10).text(1); }
};

/// The nodes of a graph or of a function.
struct Body {
  std::vector<NodeDef> nodes;
  std::unordered_map<std::string_view, int> positions;

  bool is_function = false;
  std::vector<std::string_view> arguments, result_names;
  std::vector<std::string_view> results;  ///< The tensor behind each of `result_names`.
  std::vector<std::string_view> effects;  ///< Nodes that run on every call.
};

constexpr int kMaxCallDepth = 64;

struct GraphDef {
  explicit GraphDef(const Message& graph);
  /// Refuses a function that the library lacks.
  const Body& function(std::string_view name) const;
  /// How many nodes the functions of a call, branch or loop come to, with all that they call.
  std::int64_t nodes_called_by(const NodeDef& node, int depth = 0) const;

  Body body;
  std::unordered_map<std::string_view, Body> functions;
  /// The OpDefs that a SavedModel or a checkpoint lists, by op.
  std::unordered_map<std::string_view, Message> op_defs;
  std::int64_t producer = 0;

 private:
  mutable std::unordered_map<std::string_view, std::int64_t> expanded_sizes_;
};

}  // namespace kiln::tensorflow
