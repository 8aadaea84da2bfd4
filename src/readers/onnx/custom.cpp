#include "readers/onnx/custom.hpp"

#include <nlohmann/json.hpp>
#include <protozero/pbf_writer.hpp>
#include <string>
#include <vector>

#include "kiln/custom_op.hpp"
#include "support/format.hpp"

// The field numbers are those of onnx.proto.
namespace kiln::onnx {
namespace {

std::string_view op_type(const NodeDef& node) {
  return std::string_view(node.op).substr(node.domain.empty() ? 0 : node.domain.size() + 1);
}

std::string custom_name(const NodeDef& node) {
  return node.domain.empty() ? node.op : format("{}::{}", node.domain, op_type(node));
}

/// Tensors become flat lists. Graphs and types are only in the node's ONNX form.
std::string attributes_as_json(const Call& call) {
  nlohmann::json all = nlohmann::json::object();
  for (const Attribute& attribute : call.attributes()) {
    const std::string name(attribute.name);
    const std::int64_t kind = attribute.proto.integer(kAttributeKind);
    if (kind == kFloatKind) all[name] = call.real(name);
    if (kind == kIntKind) all[name] = call.integer(name);
    if (kind == kTextKind) all[name] = call.text(name);
    if (kind == kFloatsKind) all[name] = call.reals(name);
    if (kind == kIntsKind) all[name] = call.integers(name);
    if (kind == kTextsKind) all[name] = call.texts(name);
    if (kind == kTensorKind) {
      const Tensor data = call.scope().import().tensors.read(call.stored_tensor(name));
      all[name] = is_float(data.dtype()) ? nlohmann::json(data.to_doubles()) : nlohmann::json(data.to_ints());
    }
  }
  return all.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// Within a function an attribute's value comes from the caller, under the caller's name for it.
std::string renamed_attribute(const Attribute& attribute) {
  std::string encoded(attribute.proto.encoded());
  protozero::pbf_writer(encoded).add_string(1, std::string(attribute.name));
  return encoded;
}

/// The type and rank that the model declares for a result, since a runtime may be unable to infer them.
std::string encode_result(const std::string& name, const std::optional<DeclaredInput>& declared) {
  if (!declared) return encode_value_info(name, std::nullopt, std::nullopt);
  DeclaredInput open = *declared;
  if (open.shape) open.shape->assign(open.shape->size(), {});
  return encode_value_info(name, open.dtype, open.shape);
}

/// A model that holds the node alone. Its inputs are appended to `operands`.
std::string lone_model(const Call& call, const Opsets& opsets, std::vector<Value>& operands) {
  const NodeDef& node = call.node();
  std::string encoded_node, graph, model;
  protozero::pbf_writer node_writer(encoded_node), graph_writer(graph), model_writer(model);
  const auto add_input = [&](const std::string& name, Value value) {
    if (!value) refuse("a custom op takes only tensors");
    graph_writer.add_message(11, encode_value_info(name, value.type()));
    operands.push_back(value);
  };
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    const std::string name = call.optional(i) ? format("kiln_input_{}", i) : "";
    node_writer.add_string(1, name);
    if (!name.empty()) add_input(name, call[i]);
  }
  for (const std::string_view name : node.captures) add_input(std::string(name), call.scope().find(name).tensor);
  for (std::size_t i = 0; i < node.outputs.size(); ++i) {
    const std::string name = call.wants(i) ? format("kiln_output_{}", i) : "";
    node_writer.add_string(2, name);
    if (!name.empty()) graph_writer.add_message(12, encode_result(name, call.scope().declared(node.outputs[i])));
  }
  node_writer.add_string(3, std::string(node.name));
  node_writer.add_string(4, std::string(op_type(node)));
  for (const Attribute& attribute : call.attributes()) node_writer.add_message(5, renamed_attribute(attribute));
  node_writer.add_string(7, std::string(node.domain));
  graph_writer.add_message(1, encoded_node);
  graph_writer.add_string(2, "node");

  model_writer.add_int64(1, kWrittenIrVersion);
  model_writer.add_message(7, graph);
  for (const auto& [domain, version] : opsets) {
    protozero::pbf_writer opset(model_writer, 8);
    opset.add_string(1, std::string(domain));
    opset.add_int64(2, version);
  }
  return model;
}

}  // namespace

bool is_custom(const ReadContext& context, const NodeDef& node) {
  return context.is_custom && context.is_custom(custom_name(node));
}

Items add_custom_node(const Call& call, const Opsets& opsets) {
  const ReadContext& context = call.scope().import().context;
  std::vector<Value> operands;
  const CustomNode custom{custom_name(call.node()), attributes_as_json(call), lone_model(call, opsets, operands)};
  const std::vector<Value> values = context.add_custom(call.scope().builder(), custom, operands);
  Items results(call.node().outputs.size());
  std::size_t used = 0;
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (!call.wants(i)) continue;
    if (used == values.size()) refuse("it has more outputs than the {} that its shape rule gives", values.size());
    results[i] = values[used++];
  }
  return results;
}

}  // namespace kiln::onnx
