// An ONNX file's structure. Every name and message is a view of the file's bytes.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/infer.hpp"
#include "ir/limits.hpp"
#include "readers/protobuf.hpp"
#include "readers/reader.hpp"

namespace kiln::onnx {

constexpr int kNewestOpset = 29;
/// Of the files that we write.
constexpr int kWrittenIrVersion = 10;

using Names = std::vector<std::string_view>;
/// Versions by domain. The standard's own domain is "".
using Opsets = std::map<std::string_view, int>;

struct GraphDef;

/// The field of an AttributeProto that says what it holds, and its values.
constexpr int kAttributeKind = 20;
enum AttributeKind { kFloatKind = 1, kIntKind, kTextKind, kTensorKind, kFloatsKind = 6, kIntsKind, kTextsKind };

struct Attribute {
  std::string_view name;
  std::string_view reference;  ///< In a function: the caller's attribute that supplies the value.
  Message proto;
  std::shared_ptr<const GraphDef> graph;
};

const Attribute* find_attribute(const std::vector<Attribute>& attributes, std::string_view name);

struct NodeDef {
  std::string_view name;  ///< Its first output's, if it has none.
  /// Prefixed with its domain unless that is the standard's: "Conv", "com.microsoft.Gelu".
  std::string op;
  std::string_view domain, overload;
  Names inputs, outputs;
  Names captures;  ///< The values that its subgraphs take from around them.
  std::vector<Attribute> attributes;
  Message proto;

  /// "node 'conv1' (Conv)"
  std::string describe() const;
};

struct Initializer {
  Message proto;
  bool sparse = false;
};

struct GraphDef {
  std::vector<NodeDef> nodes;
  Names inputs, outputs;
  std::map<std::string_view, Initializer> initializers;
  std::map<std::string_view, Message> types;  ///< The TypeProtos of the values that declare one.
};

struct FunctionDef {
  GraphDef body;
  std::vector<Attribute> defaults;
  Opsets opsets;
};

struct Model {
  GraphDef graph;
  Opsets opsets;
  std::map<std::pair<std::string, std::string_view>, FunctionDef> functions;  ///< By op and overload.

  const FunctionDef* function_for(const NodeDef& node) const;
};

bool looks_like_model(std::string_view bytes);
Model parse_model(std::string_view bytes);

/// The nodes that `wanted` depends on, in an order in which they can run and otherwise in the file's. The search stops
/// at `given`. Refuses a cycle.
std::vector<const NodeDef*> schedule(const GraphDef& graph, const Names& wanted, const Names& given = {});

}  // namespace kiln::onnx
