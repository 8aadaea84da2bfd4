#include "readers/tensorflow/guess.hpp"

#include <algorithm>
#include <set>

#include "readers/tensorflow/converter.hpp"
#include "readers/tensorflow/prune.hpp"

namespace kiln::tensorflow {
namespace {

constexpr std::int64_t kStringCode = 7;

/// Whether an unread node is only part of saving, training or control flow.
bool is_bookkeeping(FlatGraph& graph, const FlatNode& node) {
  for (const std::string_view part : {"NoOp", "Assert", "Assign", "Apply", "Save", "Restore", "Summary", "Variable",
                                      "VarHandle", "VarIsInit", "Switch", "Placeholder", "Initialize"}) {
    if (node.op.find(part) != std::string_view::npos) return true;
  }
  if (node.def->type_code("T") == kStringCode || node.def->type_code("dtype") == kStringCode) return true;
  if (node.op != "Identity" || node.inputs.empty()) return false;
  return graph.node(node.inputs[0].node).op == "Switch" || node.name.ends_with("/pred_id");
}

std::int64_t output_count(const FlatNode& node) {
  if (node.op == kForward || node.op == "ShapeN") return std::ssize(node.inputs);
  if (node.op.starts_with("TopK")) return 2;
  return std::clamp<std::int64_t>(node.def->integer(node.op == "Unpack" ? "num" : "num_split", 1), 1, kMaxResults);
}

/// What a node's attributes say of one of its outputs.
GuessedType stated_type(const NodeDef& def, int output) {
  GuessedType type{DType::kFloat32, {}};
  for (const char* attribute : {"dtype", "DstT", "out_type", "output_type", "Tparams", "T"}) {
    if (!def.has(attribute)) continue;
    const Ints listed = def.attribute(attribute).message(1).integers(6);
    type.dtype = output < std::ssize(listed) ? read_dtype(listed[output]) : def.dtype(attribute);
    break;
  }
  for (const char* attribute : {"Tdense", "Tout"}) {
    const Ints listed = def.attribute(attribute).message(1).integers(6);
    if (output < std::ssize(listed) && def.integer("Nsparse", def.integer("num_sparse")) == 0) {
      type.dtype = read_dtype(listed[output]);
    }
  }
  const std::vector<Message> shapes = def.attribute("_output_shapes").message(1).messages(7);
  if (output < std::ssize(shapes)) type.shape = read_shape(shapes[output]);
  if (def.op.starts_with("Placeholder") && def.has("shape")) type.shape = read_shape(def.attribute("shape").message(7));
  return type;
}

/// The type that the first reader of an edge expects, for the results of ops whose attributes do not tell.
std::optional<DType> expected_type(FlatGraph& graph, Edge edge) {
  for (int id = 0, count = graph.size(); id < count; ++id) {
    const FlatNode& user = graph.peek(id);
    const auto position = std::find(user.inputs.begin(), user.inputs.end(), edge) - user.inputs.begin();
    if (position == std::ssize(user.inputs)) continue;
    if (position == 1 && user.def->has("Tindices")) return find_dtype(user.def->type_code("Tindices"));
    if (position > 0 || user.op.starts_with("Select") || user.op == "Split" || user.op == "Fill") continue;
    for (const char* attribute : {"SrcT", "TI", "T"}) {
      if (const auto dtype = find_dtype(user.def->type_code(attribute))) return dtype;
    }
  }
  return {};
}

/// Builds the part of the model that makes `edge`, only to see its type.
GuessedType inferred_type(Model& model, FlatGraph graph, Edge edge, const Builder& builder) {
  Builder scratch = builder.nested();
  Converter converter(model, graph, scratch);
  const Pruned nodes = prune(model, graph, {edge}, {}, scratch);
  for (const int id : nodes.read) {
    if (!is_placeholder(graph.node(id).op)) continue;
    const GuessedType stated = stated_type(*graph.node(id).def, 0);
    if (!stated.shape) refuse("its rank is unknown");
    TensorType type{stated.dtype, {}};
    for (const std::int64_t size : *stated.shape)
      type.shape.push_back(size < 0 ? scratch.fresh_symbol("size", 1) : size);
    graph.cut({id, 0});
    converter.feed({id, 0}, scratch.input(graph.node(id).name, type));
  }
  const Value value = converter.value(edge);
  Ints sizes;
  for (const Dim& dim : value.shape()) sizes.push_back(dim.is_constant() ? dim.value() : -1);
  return {value.dtype(), sizes};
}

}  // namespace

std::vector<Edge> guess_outputs(FlatGraph& graph, bool required) {
  std::set<std::string_view> read;
  bool trains = false;
  const int count = graph.size();
  for (int id = 0; id < count; ++id) {
    const NodeDef& def = *graph.peek(id).def;
    trains = trains || def.op.find("Apply") != std::string_view::npos;
    for (const std::string_view input : def.inputs)
      read.insert(input.substr(0, input.find(':')).substr(input.starts_with('^')));
  }
  std::vector<Edge> outputs, constants;
  for (int id = 0; id < count; ++id) {
    if (read.contains(graph.peek(id).def->name)) continue;
    if (!required && !graph.peek(id).op.ends_with("PartitionedCall") && graph.peek(id).op != "Identity") continue;
    const FlatNode& node = graph.node(id);
    if (is_bookkeeping(graph, node)) continue;
    const std::string_view origin = graph.node(node.op == "Identity" ? graph.source({id, 0}, true).node : id).op;
    const bool stored = origin == "Const" || origin == "Exit" || origin.starts_with("Var");
    for (int output = 0; output < output_count(node); ++output) (stored ? constants : outputs).push_back({id, output});
  }
  if (outputs.empty()) outputs = constants;
  if (required && (trains || outputs.empty())) {
    std::vector<std::string> names;
    for (const Edge edge : outputs) {
      const std::string name = printable(graph.name_of(edge));
      if (names.size() < 8 && name.find("gradients") == std::string::npos) names.push_back(name);
    }
    refuse("the outputs of this {}graph cannot be told; name them in 'outputs'{}{}", trains ? "training " : "",
           names.empty() ? "" : ". Nothing reads: ", join(names));
  }
  return outputs;
}

GuessedType guess_type(Model& model, FlatGraph& graph, Edge edge, const Builder& builder) {
  const NodeDef& def = *graph.node(edge.node).def;
  if (def.op.starts_with("Placeholder")) return stated_type(def, edge.output);
  try {
    return inferred_type(model, graph.without_cuts(), edge, builder);
  } catch (const ValueError&) {
    // Cutting off what cannot be built is the usual reason for a cut.
    const auto expected = expected_type(graph, edge);
    if (!expected) return stated_type(def, edge.output);
    const std::vector<Message> shapes = def.attribute("_output_shapes").message(1).messages(7);
    return {*expected, edge.output < std::ssize(shapes) ? read_shape(shapes[edge.output]) : std::nullopt};
  }
}

std::string guess_image_format(FlatGraph& graph, const std::vector<int>& order) {
  for (const int id : order) {
    const FlatNode& node = graph.node(id);
    if (node.op == "Transpose") break;
    if (node.op.find("Conv2") != std::string_view::npos) return lowercase(node.def->text("data_format", "NHWC"));
  }
  return {};
}

}  // namespace kiln::tensorflow
