// The field numbers are those of op_def.proto and attr_value.proto.
#include "readers/tensorflow/custom.hpp"

#include <algorithm>

#include "kiln/custom_op.hpp"
#include "readers/tensorflow/converter.hpp"
#include "support/json.hpp"

namespace kiln::tensorflow {
namespace {

enum ValueField { kList = 1, kText, kInteger, kReal, kFlag, kType, kShape };

Json type_as_json(std::int64_t code) {
  const std::optional<DType> dtype = find_dtype(code);
  return dtype ? Json(to_string(*dtype)) : Json();
}

/// The values in an AttrValue or in its list, whose fields have the same numbers.
Json values_as_json(const Message& holder) {
  Json values = Json::array();
  for (const std::string_view text : holder.texts(kText)) values.push_back(text);
  for (const std::int64_t integer : holder.integers(kInteger)) values.push_back(integer);
  for (const float real : holder.float32s(kReal)) values.push_back(real);
  for (const std::int64_t flag : holder.integers(kFlag)) values.push_back(flag != 0);
  for (const std::int64_t code : holder.integers(kType)) values.push_back(type_as_json(code));
  for (const Message& shape : holder.messages(kShape)) {
    const std::optional<Ints> sizes = read_shape(shape);
    values.push_back(sizes ? Json(*sizes) : Json());
  }
  return values;
}

/// A SavedModel leaves out attributes that have their default, but keeps the op's definition.
std::string custom_attributes(const NodeDef& node, const Message& op_def) {
  Json all = Json::object();
  const auto add = [&](std::string_view name, const Message& value) {
    const Json values = values_as_json(value.has(kList) ? value.message(kList) : value);
    if (name.starts_with('_') || (values.empty() && !value.has(kList))) return;
    all[std::string(name)] = value.has(kList) ? values : values[0];
  };
  for (const Message& attribute : op_def.messages(4)) add(attribute.text(1), attribute.message(3));
  for (const auto& [name, value] : node.attributes) add(name, value);
  return all.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

std::optional<int> first_output_in(const Message& op_def, const NodeDef& node, std::string_view output_name) {
  std::int64_t first = 0;
  for (const Message& output : op_def.messages(3)) {
    if (output.text(1) == output_name) return static_cast<int>(std::min(first, kMaxResults));
    const std::int64_t count = output.has(5) ? node.integer(output.text(5), 1)
                               : output.has(6)
                                   ? std::ssize(node.attribute(output.text(6)).message(kList).integers(kType))
                                   : 1;
    first += std::clamp<std::int64_t>(count, 0, kMaxResults);
  }
  return std::nullopt;
}

std::vector<Value> add_custom_node(const Call& call) {
  const Model& model = call.converter.model();
  const auto op_def = model.graph().op_defs.find(call.node.op);
  const bool is_defined = op_def != model.graph().op_defs.end();
  const CustomNode custom{std::string(call.node.op),
                          custom_attributes(call.def, is_defined ? op_def->second : Message())};
  std::vector<Value> results = model.context().add_custom(call.b, custom, call.inputs);
  // A function names the outputs that it reads, and only the definition gives their order.
  if (results.size() > 1 && !is_defined && !model.graph().body.positions.contains(call.node.name)) {
    refuse("a custom op with several outputs, inside a function, needs its definition: build the SavedModel");
  }
  return results;
}

}  // namespace kiln::tensorflow
