#include "readers/tensorflow/messages.hpp"

#include <algorithm>
#include <cstring>

#include "ir/limits.hpp"
#include "support/format.hpp"

namespace kiln::tensorflow {
namespace {

/// The elements that a TensorProto lists one by one, as a vector.
Tensor listed_elements(const Message& tensor, DType dtype) {
  const auto vector_of = [](const auto& values, DType type) {
    Tensor result(type, {std::ssize(values)});
    if (!values.empty()) std::memcpy(result.data(), values.data(), result.bytes());
    return result;
  };
  const auto integers = [&](int field, DType type) {
    return vector_of(tensor.integers(field), DType::kInt64).cast(type);
  };
  switch (dtype) {
    case DType::kFloat32:
      return vector_of(tensor.float32s(5), dtype);
    case DType::kFloat64:
      return vector_of(tensor.float64s(6), dtype);
    case DType::kInt64:
      return integers(10, dtype);
    case DType::kBool:
      return integers(11, dtype);
    case DType::kUInt32:
      return integers(16, dtype);
    case DType::kUInt64:
      return integers(17, dtype);
    case DType::kFloat16:
    case DType::kBFloat16: {
      const Tensor bits = integers(13, DType::kUInt16);
      return Tensor::copy_of({bits.data(), dtype, bits.shape()});
    }
    default:
      return integers(7, dtype);
  }
}

Body read_body(const std::vector<Message>& nodes) {
  Body body;
  for (const Message& message : nodes) {
    NodeDef node{message.text(1), message.text(2), message.texts(3), {}};
    for (const Message& entry : message.messages(5)) node.attributes.emplace_back(entry.text(1), entry.message(2));
    if (!body.positions.emplace(node.name, static_cast<int>(body.nodes.size())).second) {
      refuse("two nodes are named '{}'", printable(node.name));
    }
    body.nodes.push_back(std::move(node));
  }
  return body;
}

Body read_function(const Message& function) {
  Body body = read_body(function.messages(3));
  body.is_function = true;
  const Message signature = function.message(1);
  for (const Message& argument : signature.messages(2)) body.arguments.push_back(argument.text(1));
  std::unordered_map<std::string_view, std::string_view> returned;
  for (const Message& entry : function.messages(4)) returned[entry.text(1)] = entry.text(2);
  for (const Message& result : signature.messages(3)) {
    body.result_names.push_back(result.text(1));
    body.results.push_back(returned[result.text(1)]);
  }
  for (const Message& entry : function.messages(6)) body.effects.push_back(entry.text(2));
  std::sort(body.effects.begin(), body.effects.end());  // a map's order changes from one export to the next
  return body;
}

}  // namespace

std::optional<DType> find_dtype(std::int64_t code) {
  constexpr std::pair<int, DType> kCodes[] = {
      {1, DType::kFloat32},  {2, DType::kFloat64}, {3, DType::kInt32},  {4, DType::kUInt8},     {5, DType::kInt16},
      {6, DType::kInt8},     {9, DType::kInt64},   {10, DType::kBool},  {14, DType::kBFloat16}, {17, DType::kUInt16},
      {19, DType::kFloat16}, {22, DType::kUInt32}, {23, DType::kUInt64}};
  for (const auto& [known, dtype] : kCodes) {
    if (code == known || code == known + 100) return dtype;  // a reference to the type adds 100
  }
  return {};
}

DType read_dtype(std::int64_t code) {
  if (const auto dtype = find_dtype(code)) return *dtype;
  if (code == 7) refuse("strings are not supported; name a numeric tensor in 'inputs' or 'outputs' to cut them off");
  if (code == 8 || code == 18) refuse("complex numbers are not supported");
  refuse("TensorFlow's element type {} is not supported", code);
}

std::optional<Ints> read_shape(const Message& shape) {
  if (shape.integer(3) != 0) return {};
  Ints sizes;
  for (const Message& dim : shape.messages(2)) sizes.push_back(std::max<std::int64_t>(dim.integer(1), -1));
  return sizes;
}

Tensor read_tensor(const Message& tensor, const Bytes& file, std::int64_t& repeated_bytes) {
  const DType dtype = read_dtype(tensor.integer(1));
  const Ints shape = read_shape(tensor.message(2)).value_or(Ints{-1});
  const std::int64_t count = element_count(shape);
  if (const auto content = tensor.text(4); !content.empty()) return file.slice(content).as_tensor(dtype, shape);

  const Tensor listed = listed_elements(tensor, dtype);
  if (listed.size() == count) return listed.reshaped(shape);
  const auto width = static_cast<std::int64_t>(size_of(dtype));
  if (listed.size() > count) refuse("a constant of shape {} lists {} elements", to_string(shape), listed.size());
  if (count > (kMaxImpliedBytes - repeated_bytes) / width) {
    refuse("a constant of shape {} repeats one element past the limit of {}", to_string(shape),
           format_bytes(kMaxImpliedBytes));
  }
  repeated_bytes += count * width;
  Tensor result = Tensor::zeros(dtype, shape);
  if (listed.size() == 0) return result;
  auto* bytes = result.as<char>();
  std::memcpy(bytes, listed.data(), listed.bytes());
  for (auto i = static_cast<std::int64_t>(listed.bytes()); i < count * width; ++i) bytes[i] = bytes[i - width];
  return result;
}

bool NodeDef::has(std::string_view attribute) const { return !this->attribute(attribute).encoded().empty(); }

Message NodeDef::attribute(std::string_view attribute) const {
  for (const auto& [key, value] : attributes) {
    if (key != attribute) continue;
    if (value.has(9)) refuse("attribute '{}' is left to the function's caller, which is not supported", attribute);
    return value;
  }
  return {};
}

std::int64_t NodeDef::integer(std::string_view attribute, std::int64_t fallback) const {
  return this->attribute(attribute).integer(3, fallback);
}

float NodeDef::real(std::string_view attribute, float fallback) const {
  return this->attribute(attribute).float32(4, fallback);
}

bool NodeDef::flag(std::string_view attribute, bool fallback) const {
  return this->attribute(attribute).integer(5, fallback ? 1 : 0) != 0;
}

std::string_view NodeDef::text(std::string_view attribute, std::string_view fallback) const {
  return has(attribute) ? this->attribute(attribute).text(2) : fallback;
}

Ints NodeDef::integers(std::string_view attribute, const Ints& fallback) const {
  return has(attribute) ? this->attribute(attribute).message(1).integers(3) : fallback;
}

DType NodeDef::dtype(std::string_view attribute, std::optional<DType> fallback) const {
  if (has(attribute)) return read_dtype(type_code(attribute));
  if (!fallback) refuse("attribute '{}' is missing", attribute);
  return *fallback;
}

GraphDef::GraphDef(const Message& graph) : body(read_body(graph.messages(1))), producer(graph.message(4).integer(1)) {
  for (const Message& entry : graph.message(2).messages(1)) functions[entry.message(1).text(1)] = read_function(entry);
}

std::int64_t GraphDef::nodes_called_by(const NodeDef& node, int depth) const {
  // Recursion is refused when it is met, which it is not in a branch that is never taken.
  if (depth > kMaxCallDepth) return 0;
  std::vector<std::string_view> callees = {node.op};
  for (const auto& [key, value] : node.attributes) {
    // A loop's functions are built twice.
    const std::size_t uses = key == "body" || key == "cond" ? 2 : key == "f" || key.ends_with("_branch") ? 1 : 0;
    if (uses > 0) callees.insert(callees.end(), uses, value.message(10).text(1));
  }
  std::int64_t total = 0;
  for (const std::string_view name : callees) {
    const auto callee = functions.find(name);
    if (callee == functions.end()) continue;
    if (expanded_sizes_.emplace(name, 0).second) {
      std::int64_t size = 0;
      for (const NodeDef& inner : callee->second.nodes) size += 1 + nodes_called_by(inner, depth + 1);
      expanded_sizes_[name] = std::min(size, kMaxNodes + 1);
    }
    total += expanded_sizes_[name];
  }
  return total;
}

const Body& GraphDef::function(std::string_view name) const {
  const auto found = functions.find(name);
  if (found == functions.end()) refuse("the model lacks the function '{}'", printable(name));
  return found->second;
}

}  // namespace kiln::tensorflow
