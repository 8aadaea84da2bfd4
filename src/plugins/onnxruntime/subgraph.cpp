// The field numbers are those of onnx.proto.
#include "plugins/onnxruntime/subgraph.hpp"

#include <algorithm>
#include <protozero/pbf_writer.hpp>
#include <set>

#include "plugins/onnxruntime/values.hpp"
#include "support/format.hpp"

namespace kiln::ort {
namespace {

using protozero::pbf_writer;

/// Without `with_data`, only its type and shape.
std::string encode_tensor(const std::string& name, Ort::ConstValue value, bool with_data) {
  const Ort::TensorTypeAndShapeInfo type = value.GetTensorTypeAndShapeInfo();
  std::string encoded;
  pbf_writer tensor(encoded);
  for (const std::int64_t size : type.GetShape()) tensor.add_int64(1, size);
  tensor.add_int32(2, type.GetElementType());
  tensor.add_string(8, name);
  if (with_data && type.GetElementType() != ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    tensor.add_bytes(9, static_cast<const char*>(value.GetTensorRawData()), value.GetTensorSizeInBytes());
  }
  return encoded;
}

std::string encode_value(const std::string& name, const ValueType& type) {
  std::string encoded, tensor, shape, holder;
  pbf_writer(encoded).add_string(1, name);
  if (!type.is_tensor) return encoded;
  pbf_writer(tensor).add_int32(1, type.element);
  for (std::size_t axis = 0; axis < type.dim_names.size(); ++axis) {
    std::string dim;
    const std::int64_t size = (*type.shape)[axis];
    size >= 0 ? pbf_writer(dim).add_int64(1, size) : pbf_writer(dim).add_string(2, type.dim_names[axis]);
    pbf_writer(shape).add_message(1, dim);
  }
  if (type.shape) pbf_writer(tensor).add_message(2, shape);
  pbf_writer(holder).add_message(1, tensor);
  pbf_writer(encoded).add_message(2, holder);
  return encoded;
}

template <class T>
T value_of(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <class T>
std::vector<T> values_of(Ort::ConstOpAttr attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  return values;
}

std::string encode_attribute(Ort::ConstOpAttr attribute) {
  constexpr int kKind = 20;
  std::string encoded;
  pbf_writer writer(encoded);
  writer.add_string(1, attribute.GetName());
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_FLOAT:
      writer.add_enum(kKind, 1);
      writer.add_float(2, value_of<float>(attribute));
      break;
    case ORT_OP_ATTR_INT:
      writer.add_enum(kKind, 2);
      writer.add_int64(3, value_of<std::int64_t>(attribute));
      break;
    case ORT_OP_ATTR_STRING:
      writer.add_enum(kKind, 3);
      writer.add_string(4, value_of<std::string>(attribute));
      break;
    case ORT_OP_ATTR_TENSOR: {
      Ort::Value tensor;
      Ort::ThrowOnError(attribute.GetTensorAttributeAsOrtValue(tensor));
      writer.add_enum(kKind, 4);
      writer.add_message(5, encode_tensor("", tensor.GetConst(), true));
      break;
    }
    case ORT_OP_ATTR_FLOATS:
      writer.add_enum(kKind, 6);
      for (const float value : values_of<float>(attribute)) writer.add_float(7, value);
      break;
    case ORT_OP_ATTR_INTS:
      writer.add_enum(kKind, 7);
      for (const std::int64_t value : values_of<std::int64_t>(attribute)) writer.add_int64(8, value);
      break;
    default:
      writer.add_enum(kKind, 8);
      for (const std::string& value : values_of<std::string>(attribute)) writer.add_string(9, value);
  }
  return encoded;
}

Ort::ConstValue initializer_of(Ort::ConstValueInfo value) {
  Ort::ConstValue data;
  Ort::ThrowOnError(value.GetInitializer(data));
  return data;
}

std::string encode_node(Ort::ConstNode node, const Options& options);

std::string encode_body(Ort::ConstGraph body, const Options& options) {
  std::string encoded;
  pbf_writer graph(encoded);
  for (const Ort::ConstNode& node : body.GetNodes()) graph.add_message(1, encode_node(node, options));
  for (const Ort::ConstValueInfo& value : body.GetInitializers()) {
    if (!value.IsFromOuterScope()) graph.add_message(5, encode_tensor(value.GetName(), initializer_of(value), true));
  }
  for (const auto& [field, values] : {std::pair(11, body.GetInputs()), std::pair(12, body.GetOutputs())}) {
    for (const Ort::ConstValueInfo& value : values) {
      graph.add_message(field, encode_value(value.GetName(), type_of(value, options.host_knows_ranks)));
    }
  }
  return encoded;
}

std::string encode_node(Ort::ConstNode node, const Options& options) {
  std::string encoded;
  pbf_writer writer(encoded);
  for (const Ort::ConstValueInfo& value : node.GetInputs()) writer.add_string(1, value ? value.GetName() : "");
  for (const Ort::ConstValueInfo& value : node.GetOutputs()) writer.add_string(2, value ? value.GetName() : "");
  writer.add_string(3, name_of(node));
  writer.add_string(4, node.GetOperatorType());
  writer.add_string(7, node.GetDomain());
  for (const Ort::ConstOpAttr& attribute : node.GetAttributes()) {
    if (attribute.GetType() != ORT_OP_ATTR_GRAPH) writer.add_message(5, encode_attribute(attribute));
  }
  for (const auto& [name, body] : node.GetSubgraphs()) {
    pbf_writer attribute(writer, 5);
    attribute.add_string(1, name);
    attribute.add_message(6, encode_body(body, options));
  }
  return encoded;
}

/// Large weights are not copied into the model: it is only told their types, and `config` points at them.
void add_constants(const Subgraph& part, pbf_writer& graph, Config& config) {
  constexpr std::size_t kMostBytesCopied = 1024;
  std::set<std::string> added;
  for (const Ort::ConstNode& node : part.nodes) {
    for (const Ort::ConstValueInfo& value : values_read_by(node)) {
      const std::string name = value.GetName();
      if (!value.IsConstantInitializer() || !added.insert(name).second) continue;
      const Ort::ConstValue data = initializer_of(value);
      const bool is_shared =
          data.GetTensorSizeInBytes() > kMostBytesCopied && dtype_of(data.GetTensorTypeAndShapeInfo().GetElementType());
      graph.add_message(5, encode_tensor(name, data, !is_shared));
      if (!is_shared) continue;
      const TensorView view = view_of(data);
      config.param_arrays[name] = Tensor(view.dtype, view.shape, {view.data, [](void*) {}});
    }
  }
}

/// Settings that name nodes or the model's inputs apply only where the part has those.
Config settings_for(const Subgraph& part, const std::vector<std::string>& model_inputs, const Options& options) {
  Config config = options.config;
  config.exclude.clear();
  config.disable_passes.emplace_back("cache_appending");  // The caches are ONNX Runtime's, in its layout.
  std::erase_if(config.layer_precisions, [&](const auto& entry) { return !names_any(entry.first, part.nodes); });
  std::set<std::string> names, dims;
  for (const Ort::ConstValueInfo& value : part.inputs) {
    names.insert(value.GetName());
    for (const std::string& dim : type_of(value, options.host_knows_ranks).dim_names) dims.insert(dim);
  }
  std::erase_if(config.inputs, [&](const Input& input) { return !names.contains(input.name); });
  std::erase_if(config.dims, [&](const auto& dim) { return !dims.contains(dim.first); });
  if (names == std::set(model_inputs.begin(), model_inputs.end())) return config;
  config.max_batch_size.reset();
  if (config.calibration.path == "live" || (config.calibration.empty() && config.validation.empty())) return config;
  refuse(
      "ONNX Runtime runs part of this model, so data for the model's inputs do not fit the engine that starts at "
      "node '{}'. Set `calibration` to live, or name a `calibration_cache`",
      printable(name_of(part.nodes.front())));
}

}  // namespace

SubgraphModel model_of(const Subgraph& part, const std::vector<Ort::OperatorSet>& opsets,
                       const std::vector<std::string>& model_inputs, const Options& options) {
  SubgraphModel model{{}, settings_for(part, model_inputs, options)};
  std::string encoded_graph;
  pbf_writer graph(encoded_graph), writer(model.onnx);
  for (const Ort::ConstNode& node : part.nodes) graph.add_message(1, encode_node(node, options));
  add_constants(part, graph, model.config);
  for (const Ort::ConstValueInfo& value : part.inputs) {
    ValueType type = type_of(value, options.host_knows_ranks);
    // ONNX Runtime lets sizes of one name differ, and exporters rely on that. Only `dims` promises that they are equal.
    std::ranges::replace_if(
        type.dim_names, [&](const std::string& name) { return !model.config.dims.contains(name); }, "");
    graph.add_message(11, encode_value(value.GetName(), type));
  }
  for (const Ort::ConstValueInfo& value : part.outputs) graph.add_message(12, encode_value(value.GetName(), {}));

  constexpr int kIrVersion = 10;
  writer.add_int64(1, kIrVersion);
  writer.add_message(7, encoded_graph);
  for (const auto& [domain, version] : opsets) {
    pbf_writer opset(writer, 8);
    opset.add_string(1, domain);
    opset.add_int64(2, version);
  }
  return model;
}

}  // namespace kiln::ort
