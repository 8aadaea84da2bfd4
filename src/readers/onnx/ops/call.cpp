#include "readers/onnx/ops/call.hpp"

#include <set>

#include "ir/compose.hpp"
#include "support/format.hpp"

namespace kiln::onnx {
namespace {

enum ValueField { kF = 2, kI, kS, kT, kFloats = 7, kInts, kStrings, kSparseTensor = 22 };

/// What the user can do about a value that is not known in time.
std::string remedy(Value value) {
  std::vector<const Node*> stack{&value.node()};
  std::set<const Node*> seen;
  while (!stack.empty()) {
    const Node* node = stack.back();
    stack.pop_back();
    if (!seen.insert(node).second) continue;
    if (node->op.is<op::Input>()) return format("pin input '{}' with `constants`", printable(node->output().name()));
    for (const Value input : node->inputs) stack.push_back(&input.node());
  }
  return "give the model's inputs fixed shapes, and do not derive it from large tensors";
}

}  // namespace

Value Call::optional(std::size_t index) const {
  if (index >= inputs_.size()) return {};
  if (inputs_[index].is_sequence()) refuse("input {} is a sequence, not a tensor", index);
  return inputs_[index].tensor;
}

Value Call::operator[](std::size_t index) const {
  if (!optional(index)) refuse("input {} is missing", index);
  return inputs_[index].tensor;
}

std::vector<Value> Call::tensors(std::size_t first) const {
  std::vector<Value> values{(*this)[first]};
  for (std::size_t i = first + 1; i < inputs_.size(); ++i) values.push_back((*this)[i]);
  return values;
}

const Item& Call::sequence(std::size_t index) const {
  if (index >= inputs_.size() || !inputs_[index].is_sequence()) refuse("input {} is not a sequence", index);
  return inputs_[index];
}

void Call::refuse_input(std::size_t index, std::string_view role) const {
  if (optional(index)) refuse_form(format("its input {} ({}) is not supported", index, role));
}

Value Call::scalar(std::size_t index) const { return reshape(scope_.builder(), (*this)[index], {}); }

Tensor Call::known(std::size_t index) const {
  const Value value = (*this)[index];
  if (is_static(value.shape()) && product(value.shape()) == 0) return {value.dtype(), static_sizes(value.shape())};
  if (const std::optional<Tensor> tensor = scope_.builder().known_value(value)) return *tensor;
  refuse_form(format("its input '{}' must be known when the engine is built: {}", printable(node_.inputs[index]),
                     remedy(value)));
}

std::int64_t Call::known_integer(std::size_t index) const {
  const Ints values = known(index).to_ints();
  if (values.size() != 1) refuse("input {} must have one element, not {}", index, values.size());
  return values[0];
}

Shape Call::dims(std::size_t index, std::int64_t min) const {
  Builder& b = scope_.builder();
  const Value value = (*this)[index];
  if (!is_static(value.shape())) refuse_form(format("input {} is a list of sizes, and its length is not fixed", index));
  return b.dims(is_float(value.dtype()) ? cast(b, value, DType::kInt64) : value, min);
}

Dim Call::dim(std::size_t index, std::int64_t min) const {
  const Shape values = dims(index, min);
  if (values.size() != 1) refuse("input {} must have one element, not {}", index, values.size());
  return values[0];
}

std::optional<Ints> Call::known_list(std::string_view attribute, std::size_t index) const {
  if (has(attribute)) return integers(attribute);
  if (optional(index)) return known(index).to_ints();
  return std::nullopt;
}

std::optional<Shape> Call::dims_list(std::string_view attribute, std::size_t index, std::int64_t min) const {
  if (has(attribute)) return to_shape(integers(attribute));
  if (optional(index)) return dims(index, min);
  return std::nullopt;
}

const Message* Call::find(std::string_view name, int kind, bool required) const {
  const Attribute* attribute = find_attribute(attributes_, name);
  if (attribute == nullptr) {
    if (required) refuse("the attribute '{}' is missing", name);
    return nullptr;
  }
  if (attribute->proto.integer(kAttributeKind, kind) != kind) refuse("the attribute '{}' has the wrong type", name);
  return &attribute->proto;
}

std::int64_t Call::integer(std::string_view name, std::optional<std::int64_t> fallback) const {
  const Message* proto = find(name, kIntKind, !fallback);
  return proto != nullptr ? proto->integer(kI) : *fallback;
}

std::int64_t Call::positive(std::string_view name, std::optional<std::int64_t> fallback) const {
  const std::int64_t value = integer(name, fallback);
  if (value < 1 || value > INT32_MAX) refuse("the attribute '{}' must be a positive size, not {}", name, value);
  return value;
}

int Call::axis(int rank, std::optional<std::int64_t> fallback) const {
  return normalize_axis(integer("axis", fallback), rank);
}

double Call::real(std::string_view name, std::optional<double> fallback) const {
  const Message* proto = find(name, kFloatKind, !fallback);
  return proto != nullptr ? proto->float32(kF) : static_cast<float>(*fallback);
}

std::string_view Call::text(std::string_view name, std::optional<std::string_view> fallback) const {
  const Message* proto = find(name, kTextKind, !fallback);
  return proto != nullptr ? proto->text(kS) : *fallback;
}

int Call::choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const std::string_view given = text(name, "");
  int position = 0;
  for (const std::string_view each : choices) {
    if (given.empty() || lowercase(each) == lowercase(given)) return position;
    ++position;
  }
  refuse("{} '{}' is not supported; the choices are {}", name, printable(given),
         join(std::vector<std::string>(choices.begin(), choices.end())));
}

DType Call::dtype(std::string_view name, std::optional<DType> fallback) const {
  return fallback && integer(name, 0) == 0 ? *fallback : element_type(integer(name));
}

Ints Call::integers(std::string_view name, const std::optional<Ints>& fallback) const {
  const Message* proto = find(name, kIntsKind, !fallback);
  return proto != nullptr ? proto->integers(kInts) : *fallback;
}

std::vector<double> Call::reals(std::string_view name) const {
  const Message* proto = find(name, kFloatsKind, false);
  const std::vector<float> values = proto != nullptr ? proto->float32s(kFloats) : std::vector<float>();
  return {values.begin(), values.end()};
}

Names Call::texts(std::string_view name) const {
  const Message* proto = find(name, kTextsKind, false);
  return proto != nullptr ? proto->texts(kStrings) : Names();
}

Initializer Call::stored_tensor(std::string_view name) const {
  const Attribute* attribute = find_attribute(attributes_, name);
  if (attribute != nullptr && attribute->proto.has(kSparseTensor))
    return {attribute->proto.message(kSparseTensor), true};
  return {find(name, kTensorKind, true)->message(kT)};
}

const GraphDef& Call::graph(std::string_view name) const {
  const Attribute* attribute = find_attribute(attributes_, name);
  if (attribute == nullptr || !attribute->graph) refuse("the graph attribute '{}' is missing", name);
  return *attribute->graph;
}

}  // namespace kiln::onnx
